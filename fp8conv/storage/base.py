"""The small interfaces that every kind of storage implements."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import AbstractContextManager
from itertools import accumulate
from pathlib import PurePosixPath

from msgspec import Struct

from fp8conv.errors import InputError, MachineError

WORK_SUFFIX = ".fp8conv-work"  # Ends the name of the folder where an output is put together.
LOCK = "lock"  # The file in a work folder that keeps other runs out.
_COPY_BYTES = 64 << 20
Bytes = bytes | memoryview


class File(Struct, frozen=True, eq=False):
    """A file as it was when listed.

    `version` changes when the content may have changed. If `immutable`, the same name and version
    always mean the same bytes, as with a strong ETag or a commit of the Hub.
    """

    store: "Store"
    name: str
    size: int
    version: str
    immutable: bool = False

    def __str__(self) -> str:
        return self.store.describe(self.name)

    def read(self, offset: int = 0, size: int | None = None) -> bytearray:
        data = bytearray(self.size - offset if size is None else size)
        if data:
            self.store.read_into(self, offset, memoryview(data))
        return data

    def changed(self) -> MachineError:
        return MachineError(f"{self} changed while it was being read; run again once it is at rest")

    def require_unchanged(self) -> None:
        """Raise if the file is no longer as listed. Each read of an immutable file checks that."""
        if self.immutable:
            return
        now = self.store.file(self.name)
        if now is None or now.version != self.version:
            raise self.changed()


class Listing(Struct):
    """The files in and below a folder, by their names in the store.

    `skipped` says what each other entry is, such as a broken link. A folder's name ends in a slash.
    """

    files: dict[str, File]
    skipped: dict[str, str] = {}


class Store(ABC):
    """A folder to read. Stores can be pickled, and carry no credentials."""

    remote = False  # Each request waits for a round trip.
    listable = True  # A plain URL is one file, and has no neighbours to ask for.
    revision: str | None = None

    @abstractmethod
    def describe(self, name: str = "") -> str:
        """Where a file, or the folder, is. Safe to print."""

    @abstractmethod
    def list_files(self, folder: str = "") -> Listing: ...

    @abstractmethod
    def file(self, name: str) -> File | None: ...

    @abstractmethod
    def read_into(self, file: File, offset: int, into: memoryview) -> None:
        """Fill all of `into`. Many threads call this at once."""

    def occupied(self, name: str) -> bool:
        """Whether anything at all has this name."""
        return self.file(name) is not None

    def below(self, folder: str) -> "Store":
        """One of its folders, as a store. Only those that list folders are asked."""
        raise NotImplementedError

    def parent(self) -> "Store | None":
        """The folder that it lies in, if transformers and diffusers could load from there."""
        return None


class Sink(ABC):
    """A file of known size, whose parts are written once each, from any thread, in any order."""

    backlog = 0  # Bytes held in memory until their turn comes.

    @abstractmethod
    def write(self, offset: int, parts: list[Bytes]) -> None:
        """`parts` lie one after another. The caller may reuse their memory afterwards."""

    @abstractmethod
    def finish(self) -> None: ...

    @abstractmethod
    def abandon(self) -> None: ...


class WritableStore(Store):
    """A folder to write. With `sync`, `sync_file` and `sync_folders` wait for the disk."""

    sync = True
    writer: str | None = None  # Object storage tags each new object with this.

    @abstractmethod
    def create(self, name: str, size: int, streams: int = 1) -> Sink:
        """Start a file, replacing one of ours. `streams` sinks will be open at once."""

    @abstractmethod
    def rename(self, old: str, new: str) -> None: ...

    @abstractmethod
    def delete(self, name: str) -> None:
        """Remove a file if it is there."""

    @abstractmethod
    def contents(self, folder: str = "") -> set[str]:
        """The names of everything but folders, in and below `folder`. Links are not followed."""

    @abstractmethod
    def claim(self, folder: str) -> AbstractContextManager[None]:
        """Keep other runs out of a work folder, which exists only while it holds files."""

    def writer_of(self, name: str) -> str | None:
        """The `writer` that an object was tagged with, if any."""
        return None

    def write(self, name: str, data: Bytes) -> None:
        self._fill(name, len(data), [(0, data)])

    def write_parts(self, name: str, parts: list[Bytes]) -> None:
        *starts, size = accumulate(map(len, parts), initial=0)
        self._fill(name, size, zip(starts, parts, strict=True))

    def copy_from(self, file: File, name: str) -> None:
        starts, size = range(0, file.size, _COPY_BYTES), file.size
        self._fill(name, size, ((at, file.read(at, min(_COPY_BYTES, size - at))) for at in starts))

    def _fill(self, name: str, size: int, parts: Iterable[tuple[int, Bytes | bytearray]]) -> None:
        sink = self.create(name, size)
        try:
            for offset, data in parts:
                sink.write(offset, [memoryview(data)])
            sink.finish()
        except BaseException:
            sink.abandon()
            raise

    def sync_file(self, name: str) -> None:
        """Make a file durable, whoever wrote it."""

    def sync_folders(self) -> None:
        """Make the renames and deletions so far durable."""

    def require_space(self, size: int) -> None:
        """Raise unless so many more bytes fit."""

    def busy(self) -> InputError:
        return InputError(f"another fp8conv is writing to {self.describe()}; wait for it to end")

    def taken_over(self) -> MachineError:
        return MachineError(f"another run has taken over {self.describe()}; let it finish")


def require_inside(name: str, where: str) -> str:
    """`name`, if it is a relative path that stays inside its folder."""
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts or not path.parts or "\0" in name:
        raise InputError(f"{where} names {name!r}, which is outside its folder; correct the file")
    return str(path)
