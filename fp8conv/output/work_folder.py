"""The folder inside a destination where an output is put together.

Its files have names that no loader looks for, and each gets a record once it is complete, so that
a later run can resume.
"""

import hashlib
import re
import uuid
from contextlib import suppress

import msgspec
from msgspec import Struct

from fp8conv.manifest.version1 import Entry, FileRecord
from fp8conv.output.destination import Destination
from fp8conv.storage.base import LOCK, Store, require_inside

STARTED, JOURNAL = "started.json", "publishing.json"
_OUR_FILE = re.compile(r"[0-9a-f]{20}\.(part|json|old)")


def fit_record_name(block_number: int) -> str:
    return f"fit/{block_number}"


class Started(Struct):
    """Which conversion the work folder holds.

    Object storage has no cheap rename, so the files in `in_place` are uploaded under their final
    names. They are tagged with `writer`, which tells them from any that someone else puts there.
    """

    fingerprint: str
    writer: str
    names: list[str]
    in_place: set[str]


class Finished(Struct):
    """The record of one complete file. `sources` has a checksum for each job that it rests on."""

    file: FileRecord
    entries: dict[str, Entry]
    sources: dict[str, int]


class WorkFolder:
    """Use it only while the destination's store has claimed it."""

    def __init__(self, destination: Destination) -> None:
        self._destination, self._store = destination, destination.store
        self.started: Started | None = None

    def exists(self) -> bool:
        folder = self._destination.work
        names = [folder, *(f"{folder}/{name}" for name in (LOCK, STARTED, JOURNAL))]
        return any(map(self._store.occupied, names))

    def reopen(self) -> None:
        """Take up whatever an earlier run left."""
        self._use(self.load(STARTED, Started))
        for name in self.started.in_place if self.started else ():
            require_inside(name, f"{self._destination}/{self._destination.work}")

    def start(self, fingerprint: str, names: list[str], in_place: set[str]) -> None:
        self.discard()
        started = Started(fingerprint, uuid.uuid4().hex, names, in_place)
        self.save(STARTED, started)
        self._use(started)

    def _use(self, started: Started | None) -> None:
        self.started = started
        self._store.writer = started.writer if started else None

    def require_still_ours(self) -> None:
        """On a file system without locks, this is how a run learns that another has started."""
        if self.load(STARTED, Started) != self.started:
            raise self._store.taken_over()

    def is_visible_in(self, other: Store) -> bool:
        """Whether another store shows this very work folder."""
        file = other.file(f"{self._destination.work}/{STARTED}")
        return bool(file and self.started and self.started.writer.encode() in file.read())

    def path(self, name: str) -> str:
        """Where a file of the output lies until it is published."""
        if self.started and name in self.started.in_place:
            return name
        return self.own_file(name, "part")

    def own_file(self, name: str, extension: str) -> str:
        """A name in the work folder that only this conversion uses, for a file of the output."""
        assert self.started
        key = f"{self.started.writer}/{name}".encode(errors="surrogateescape")
        return f"{self._destination.work}/{hashlib.sha256(key).hexdigest()[:20]}.{extension}"

    def record(self, name: str, record: object) -> None:
        self._store.write(self.own_file(name, "json"), msgspec.json.encode(record))

    def read_record[T](self, name: str, kind: type[T]) -> T | None:
        return self._read(self.own_file(name, "json"), kind)

    def finished(self, name: str) -> Finished | None:
        return self.read_record(name, Finished)

    def has_finished_files(self) -> bool:
        names = [*self.started.names, fit_record_name(0)] if self.started else []
        return any(self._store.occupied(self.own_file(name, "json")) for name in names)

    def uploaded_in_place(self, present: set[str]) -> set[str]:
        """Those of the destination's files that are this conversion's unfinished work."""
        started = self.started
        if started is None:
            return set()
        planned = present & started.in_place
        return {name for name in planned if self._store.writer_of(name) == started.writer}

    def delete(self, name: str) -> None:
        """Remove what this conversion has written of one file."""
        path = self.path(name)
        if path != name or self.uploaded_in_place({name}):
            self._store.delete(path)

    def discard(self) -> None:
        """Remove all unfinished work."""
        for name in self.started.in_place if self.started else ():
            self.delete(name)
        self._delete_own_files()
        self._store.delete(f"{self._destination.work}/{STARTED}")
        self._use(None)

    def close(self) -> None:
        """Remove what is left once the output is published. The journal goes last: while it is
        there, no run takes the files that were uploaded in place for unfinished work."""
        self._delete_own_files()
        for name in (STARTED, JOURNAL):
            self._store.delete(f"{self._destination.work}/{name}")
        self._use(None)

    def _delete_own_files(self) -> None:
        destination = self._destination
        if self._store.remote and destination.single_file:  # This needs no permission to list.
            names = self.started.names if self.started else []
            paths = {self.own_file(name, end) for name in names for end in ("part", "json", "old")}
        else:
            paths = self._store.contents(destination.work)
        for path in sorted(paths):
            if _OUR_FILE.fullmatch(path.removeprefix(f"{destination.work}/")):
                self._store.delete(path)

    def save(self, name: str, record: Struct) -> None:
        self._store.write(f"{self._destination.work}/{name}", msgspec.json.encode(record))

    def load[T](self, name: str, kind: type[T]) -> T | None:
        return self._read(f"{self._destination.work}/{name}", kind)

    def _read[T](self, path: str, kind: type[T]) -> T | None:
        """A record that a kill cut short does not count. Losing one loses only time."""
        if file := self._store.file(path):
            with suppress(ValueError):
                return msgspec.json.decode(file.read(), type=kind)
        return None
