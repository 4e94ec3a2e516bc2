"""Gives a finished output's files their names, so that no loader sees a mix of old and new.

The moves are first written down in a journal. The old config goes first and the new one comes last.
A run that fails in between undoes its moves, and one that is killed is completed by the next.
"""

import time
from contextlib import suppress

from msgspec import Struct

from fp8conv.checkpoint.files import CONFIG, INDEX_SUFFIX, MISTRAL_CONFIG
from fp8conv.errors import Fp8convError, InputError
from fp8conv.output.destination import SET_ASIDE, Destination
from fp8conv.output.work_folder import JOURNAL, WorkFolder
from fp8conv.storage.base import require_inside
from fp8conv.storage.locate import SUFFIX

# The files that an output replaces. Each has the version in which it was found to match the old
# manifest, or None. Only a file that still has that version is deleted; any other is set aside.
OldFiles = dict[str, str | None]


class Move(Struct, frozen=True):
    old: str
    new: str


class Journal(Struct):
    writer: str
    old_files: OldFiles  # In the order in which they go.
    retired_as: dict[str, str]  # Where each old file waits to be deleted.
    set_aside_in: str
    new_files: list[Move]


class Publisher:
    def __init__(self, destination: Destination, work: WorkFolder) -> None:
        self._destination, self._store, self._work = destination, destination.store, work
        self.set_aside: dict[str, str] = {}  # Where each such file is now.

    def publish(self, old_files: OldFiles) -> None:
        work, started = self._work, self._work.started
        assert started
        work.require_still_ours()
        going = sorted(old_files, key=self._order, reverse=True)
        coming = sorted(set(started.names) - started.in_place, key=lambda n: (self._order(n), n))
        journal = Journal(
            writer=started.writer,
            old_files={name: old_files[name] for name in going},
            retired_as={name: work.own_file(name, "old") for name in going},
            set_aside_in=f"{SET_ASIDE}/{time.strftime('%Y-%m-%d')}-{started.writer[:6]}",
            new_files=[Move(work.path(name), name) for name in coming],
        )
        work.save(JOURNAL, journal)
        self._store.sync_file(f"{self._destination.work}/{JOURNAL}")
        self._carry_out(journal, [*self._retirements(journal), *journal.new_files], undo=True)

    def complete_earlier(self) -> None:
        """Finish the publishing of a run that was killed, if there is one."""
        journal = self._work.load(JOURNAL, Journal)
        if journal is None:
            return
        paths = [*journal.old_files, *journal.retired_as.values(), journal.set_aside_in]
        for path in paths + [path for move in journal.new_files for path in (move.old, move.new)]:
            require_inside(path, f"{self._destination}/{self._destination.work}")
        coming = [move for move in journal.new_files if self._store.occupied(move.old)]
        # Once a new file has its name, all the old ones have gone.
        going = self._retirements(journal) if coming == journal.new_files else []
        if coming:
            self._require_clear(journal, going, coming)
        self._carry_out(journal, going + coming, undo=False)

    def _order(self, name: str) -> int:
        """The later a file comes, the more its presence tells a loader that the rest is there."""
        if name in (CONFIG, MISTRAL_CONFIG, self._destination.single_file):
            return 4
        if name == self._destination.manifest_name:
            return 3
        if name.endswith(INDEX_SUFFIX):
            return 2
        return 1 if name.endswith(SUFFIX) else 0

    def _retirements(self, journal: Journal) -> list[Move]:
        moves = []
        for name, version in journal.old_files.items():
            file = self._store.file(name)
            moved_to = journal.retired_as[name], _aside(journal, name)
            if file and self._store.writer_of(name) == journal.writer:
                continue  # In object storage a rename is a copy and a deletion. This is the copy.
            if file and file.version == version:
                moves.append(Move(name, journal.retired_as[name]))
            elif self._store.occupied(name) and not any(map(self._store.occupied, moved_to)):
                moves.append(Move(name, _aside(journal, name)))
        return moves

    def _require_clear(self, journal: Journal, going: list[Move], coming: list[Move]) -> None:
        """Refuse if someone has put files there since the kill, which would be lost or loaded."""
        started, waiting = self._work.started, {move.new for move in coming}
        names = [move.new for move in journal.new_files] + list(started.in_place if started else ())
        published = {move.new for move in journal.new_files} - waiting
        others = self._destination.present() - published - {move.old for move in going}
        foreign = {
            name
            for name in self._destination.in_the_way(others, names)
            if self._store.writer_of(name) != journal.writer
        }
        if foreign:
            raise self._destination.refusal(foreign)

    def _carry_out(self, journal: Journal, moves: list[Move], undo: bool) -> None:
        store, done = self._store, []
        try:
            for number, move in enumerate(moves):
                # The first and the last move, those of the two configs, must reach the disk alone.
                if number in (0, 1, len(moves) - 1):
                    store.sync_folders()
                if move in journal.new_files:
                    self._require_free(move.new, journal)
                done.append(move)
                store.rename(move.old, move.new)
            store.sync_folders()
        except Fp8convError:
            if undo:
                with suppress(Fp8convError):  # If this fails too, the next run completes the moves.
                    self._undo(done)
            raise
        for name in journal.old_files:
            if store.occupied(_aside(journal, name)):
                self.set_aside[name] = store.describe(_aside(journal, name))
        self._work.close()
        store.sync_folders()

    def _require_free(self, name: str, journal: Journal) -> None:
        if self._store.occupied(name) and self._store.writer_of(name) != journal.writer:
            raise InputError(
                f"{self._store.describe(name)} is in the way, and fp8conv did not write it; move "
                "it away, then run the command again"
            )

    def _undo(self, done: list[Move]) -> None:
        store = self._store
        for move in reversed(done):
            if not store.occupied(move.old):
                store.rename(move.new, move.old)
            elif store.remote:  # The move that failed may have got as far as its copy.
                store.delete(move.new)
        store.delete(f"{self._destination.work}/{JOURNAL}")


def _aside(journal: Journal, name: str) -> str:
    """The ending keeps it from programs that search subfolders for models, as ComfyUI does."""
    return f"{journal.set_aside_in}/{name}.old"
