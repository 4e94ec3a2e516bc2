"""Where an output is put together, resumed and published, so that no loader sees it unfinished.

Files are made in a work folder inside the destination, under names that no loader looks for, each
with a record once it is complete. Publishing first writes down its renames, then does them: the old
config goes first and the new one comes last, and a run that is killed in between is completed by
the next.
"""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import PurePosixPath
from typing import TypeVar

import msgspec
from msgspec import Struct

from fp8conv.checkpoint.files import CONFIG, INDEX_SUFFIX
from fp8conv.checkpoint.manifest import Entry, FileRecord, Manifest, manifest_name, read_manifest
from fp8conv.errors import Fp8convError, InputError, MachineError, some
from fp8conv.storage.base import WORK_SUFFIX, require_inside
from fp8conv.storage.locate import SUFFIX, PathOrUrl, locate_destination

T = TypeVar("T")


class Finished(Struct):
    """The record of one complete file. `sources` has a checksum for each job that it rests on."""

    file: FileRecord
    entries: dict[str, Entry]
    sources: dict[str, int]


class Started(Struct):
    """Whose work the work folder holds. `in_place` files are written under their final names."""

    fingerprint: str
    in_place: list[str]


class _Publishing(Struct):
    retired: list[tuple[str, str]]
    published: list[tuple[str, str]]


class Destination:
    def __init__(self, destination: PathOrUrl, sync: bool) -> None:
        self.store, self.single_file = locate_destination(destination, sync)
        self.manifest_name = manifest_name(self.single_file)
        self.work = f".{self.single_file}{WORK_SUFFIX}" if self.single_file else WORK_SUFFIX
        self.started: Started | None = None

    def __str__(self) -> str:
        return self.store.describe(self.single_file or "")

    def has_work(self) -> bool:
        return self.store.occupied(self.work) or bool(self.store.contents(self.work))

    def manifest(self) -> Manifest | None:
        """That of the output which is there now."""
        file = self.store.file(self.manifest_name)
        return read_manifest(file) if file else None

    def present(self) -> set[str]:
        """What is in the destination, but for unfinished work."""
        if self.single_file:
            return {
                name for name in (self.single_file, self.manifest_name) if self.store.occupied(name)
            }
        ours = self.started.in_place if self.started else ()
        return {name for name in self.store.contents() if not name.startswith(f"{self.work}/")} - {
            *ours
        }

    def require_room(self, names: list[str], old: Manifest | None) -> None:
        """Refuse to write where anything but our own earlier output could be lost."""
        foreign = self.present()
        if old:  # Other files may stay, unless one lies where a new file or its folder must go.
            taken = {*names, *(folder for name in names for folder in _folders(name))}
            foreign -= {*old.files, self.manifest_name}
            foreign = {name for name in foreign if name in taken or {*names} & _folders(name)}
        if foreign:
            state = "is not empty: it holds" if not (old or self.single_file) else "would replace"
            raise InputError(
                f"{self} {state} {some(sorted(foreign), 3)}, which fp8conv did not write (so "
                "--overwrite leaves it alone); move that away or choose another destination"
            )

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Keep other runs out, and complete any publishing that was cut short."""
        with self.store.claim(self.work):
            if publishing := self._load("publishing", _Publishing):
                self._move(publishing, resuming=True)
            self.started = self._load("started", Started)
            for name in self.started.in_place if self.started else ():
                require_inside(name, f"{self}/{self.work}")
            yield

    def start(self, fingerprint: str, in_place: list[str]) -> None:
        self.discard()
        self.started = Started(fingerprint, in_place)
        self._save("started", self.started)

    def path(self, name: str) -> str:
        """Where a file of the output lies until it is published."""
        if self.started and name in self.started.in_place:
            return name
        return f"{self.work}/{_key(name)}.part"

    def record(self, name: str, finished: Finished) -> None:
        self._save(_key(name), finished)

    def finished(self, name: str) -> Finished | None:
        return self._load(_key(name), Finished)

    def has_finished_files(self) -> bool:
        return self.started is not None and any(
            name.endswith(".json") and not name.endswith("/started.json")
            for name in self.store.contents(self.work)
        )

    def discard(self) -> None:
        """Remove all unfinished work; what says whose it is goes last."""
        for name in self.started.in_place if self.started else ():
            self.store.delete(name)
        self.started = None
        for name in sorted(
            self.store.contents(self.work), key=lambda name: name.endswith("/started.json")
        ):
            self.store.delete(name)

    def publish(self, names: list[str], old: Manifest | None) -> None:
        """Give the files their names, in place of the old output's."""
        if self._load("started", Started) != self.started:
            raise MachineError(f"another run has taken over {self}; let it finish")
        present = self.present()
        retiring = (
            [name for name in (*old.files, self.manifest_name) if name in present] if old else []
        )
        publishing = _Publishing(
            [
                (name, f"{self.work}/{_key(name)}.old")
                for name in sorted(retiring, key=self._order, reverse=True)
            ],
            [
                (self.path(name), name)
                for name in sorted(names, key=self._order)
                if self.path(name) != name
            ],
        )
        self._save("publishing", publishing)
        self.store.secure(f"{self.work}/publishing.json")
        self._move(publishing, resuming=False)

    def _order(self, name: str) -> int:
        """The later a file comes, the more its presence tells a loader that the rest is there."""
        if name in (CONFIG, self.single_file):
            return 4
        if name == self.manifest_name:
            return 3
        return 2 if name.endswith(INDEX_SUFFIX) else int(name.endswith(SUFFIX))

    def _move(self, publishing: _Publishing, resuming: bool) -> None:
        store, moves = self.store, publishing.retired + publishing.published
        if resuming:
            for name in (name for move in moves for name in move):
                require_inside(name, f"{self}/{self.work}")
            staged = store.contents(self.work)
            left = [(old, new) for old, new in publishing.published if old in staged]
            # Once a new file has its name, all the old ones have gone.
            begun = len(left) < len(publishing.published)
            moves = [m for m in publishing.retired if not begun and store.file(m[0])] + left
        done: list[tuple[str, str]] = []
        try:
            for move in moves:
                if move in (moves[0], moves[-1]) or len(done) == 1:
                    store.settle()
                done.append(move)
                store.rename(*move)
            store.settle()
        except Fp8convError:
            with suppress(Fp8convError):  # If this fails too, the next run completes the moves.
                for old, new in reversed(done):
                    # The move that failed may have happened, or only its copying.
                    if store.occupied(old):
                        store.delete(new)
                    else:
                        store.rename(new, old)
                if not resuming:
                    store.delete(f"{self.work}/publishing.json")
            raise
        # Files written in place are the output now, and must not be taken for unfinished work.
        self.started = None
        store.delete(f"{self.work}/started.json")
        self.discard()
        store.settle()

    def _save(self, key: str, record: Struct) -> None:
        self.store.write(f"{self.work}/{key}.json", msgspec.json.encode(record))

    def _load(self, key: str, kind: type[T]) -> T | None:
        """A record that a kill cut short does not count. Losing one loses only time."""
        if file := self.store.file(f"{self.work}/{key}.json"):
            with suppress(ValueError):
                return msgspec.json.decode(file.read(), type=kind)
        return None


def _folders(name: str) -> set[str]:
    return set(map(str, PurePosixPath(name).parents[:-1]))


def _key(name: str) -> str:
    return hashlib.sha256(name.encode(errors="surrogateescape")).hexdigest()[:20]
