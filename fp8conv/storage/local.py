"""Folders on this machine."""

import ctypes
import errno
import fcntl
import os
import stat
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path

from fp8conv.errors import Fp8convError, InputError, MachineError
from fp8conv.storage.base import LOCK, WORK_SUFFIX, Bytes, File, Listing, Sink, WritableStore

_WRONG_PATH = {
    errno.EACCES,
    errno.EPERM,
    errno.EROFS,
    errno.ENOTDIR,
    errno.EISDIR,
    errno.EEXIST,
    errno.ELOOP,
    errno.ENAMETOOLONG,
}
_FULL = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG}

# Python lacks these two Linux calls. They only add speed, so other systems do without.
_libc = ctypes.CDLL(None)
_start_writeback = getattr(_libc, "sync_file_range", lambda *_: 0)
_reserve = getattr(_libc, "fallocate", lambda *_: 0)
_SYNC_FILE_RANGE_WRITE = 2
_MAX_BUFFERS = 1024  # For one call of pwritev.

BROKEN_LINK = "a broken link"


def _failure(action: str, path: object, error: OSError) -> Fp8convError:
    cause = f"cannot {action} {path}: {error.strerror}"
    if error.errno in _WRONG_PATH:
        return InputError(f"{cause}; check the path and its permissions")
    remedy = "make room" if error.errno in _FULL else "check the disk"
    return MachineError(f"{cause}; {remedy}, then run the same command again")


@contextmanager
def _reporting(action: str, path: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise _failure(action, path, error) from error


def _sync(path: Path) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


def _version(status: os.stat_result) -> str:
    return f"{status.st_ino}:{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


class _Opened:
    """The file that a thread read last. Each keeps only one open, however many shards there are."""

    fd = -1

    def __init__(self, file: File, path: str) -> None:
        self.file, self.fd = file, os.open(path, os.O_RDONLY)

    def __del__(self) -> None:
        if self.fd >= 0:
            os.close(self.fd)


_per_thread = threading.local()


class LocalStore(WritableStore):
    def __init__(self, path: str | os.PathLike[str], sync: bool = True) -> None:
        self.root = os.path.abspath(path)  # It is absolute so that Ray's workers find it.
        self._path, self.sync = path, sync
        self._shown = os.fsencode(os.path.normpath(path)).decode(errors="replace")
        self._unsynced_folders: set[Path] = set()

    def describe(self, name: str = "") -> str:
        return os.path.normpath(os.path.join(self._shown, name))

    def below(self, folder: str) -> "LocalStore":
        return LocalStore(os.path.join(self._path, folder))

    def parent(self) -> "LocalStore":
        return self.below(os.pardir)

    def _entries(self, folder: str) -> list[os.DirEntry[str]]:
        with _reporting("list", self.describe(folder)), suppress(FileNotFoundError):
            entries = [e for e in os.scandir(f"{self.root}/{folder}") if e.name != "lost+found"]
            return sorted(entries, key=lambda entry: entry.name)
        return []

    def list_files(self, folder: str = "") -> Listing:
        """Links to files are followed, as the Hub's cache consists of them. Hidden folders and
        links to folders are skipped: they can lead to anything, and can be listed by name."""
        listing, prefix = Listing({}), f"{folder}/" if folder else ""
        for entry in self._entries(folder):
            name = prefix + entry.name
            try:
                if not os.path.isdir(entry):
                    self._add_file(listing, name)
                elif entry.is_symlink():
                    listing.skipped[f"{name}/"] = "a link to a folder"
                elif entry.name.startswith("."):
                    listing.skipped[f"{name}/"] = "hidden"
                else:
                    below = self.list_files(name)
                    listing.files |= below.files
                    listing.skipped |= below.skipped
            except InputError:
                listing.skipped[f"{name}/" if os.path.isdir(entry) else name] = "not readable"
        return listing

    def _add_file(self, listing: Listing, name: str) -> None:
        if file := self.file(name):
            listing.files[name] = file
        elif os.path.exists(f"{self.root}/{name}"):
            listing.skipped[name] = "not a regular file"
        else:
            listing.skipped[name] = BROKEN_LINK

    def contents(self, folder: str = "") -> set[str]:
        names = set()
        for entry in self._entries(folder):
            name = f"{folder}/{entry.name}" if folder else entry.name
            names |= self.contents(name) if entry.is_dir(follow_symlinks=False) else {name}
        return names

    def occupied(self, name: str) -> bool:
        return os.path.lexists(f"{self.root}/{name}")

    def top_names(self) -> list[str]:
        return [entry.name for entry in self._entries("")]

    def file(self, name: str) -> File | None:
        with _reporting("read", self.describe(name)), suppress(FileNotFoundError):
            status = os.stat(f"{self.root}/{name}")
            if stat.S_ISREG(status.st_mode):
                return File(self, name, status.st_size, _version(status))
        return None

    def read_into(self, file: File, offset: int, into: memoryview) -> None:
        try:
            opened = getattr(_per_thread, "opened", None)
            if opened is None or opened.file is not file:
                opened = _per_thread.opened = _Opened(file, f"{self.root}/{file.name}")
            while into:
                count = os.preadv(opened.fd, [into], offset)
                if not count:
                    raise file.changed()
                into, offset = into[count:], offset + count
        except FileNotFoundError:
            raise file.changed() from None
        except OSError as error:
            raise _failure("read", file, error) from error

    def _prepare_change(self, name: str) -> Path:
        """The path of a file that is about to be added or removed. Its folders are created."""
        path = Path(self.root, name)
        for folder in path.parents:
            self._unsynced_folders.add(folder)
            if folder.exists():
                break
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def _prune(self, name: str) -> None:
        """Remove the folders that `name` has left empty, except a work folder."""
        with suppress(OSError):
            for folder in Path(name).parents[:-1]:
                if not folder.name.endswith(WORK_SUFFIX):
                    os.rmdir(Path(self.root, folder))

    def create(self, name: str, size: int, streams: int = 1) -> Sink:
        with _reporting("write", self.describe(name)):
            path = self._prepare_change(name)
            path.unlink(missing_ok=True)  # Never write through a link.
            fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        # Small files are mostly records, and freeing reserved blocks can wait on a busy disk.
        if size >= 16 << 20:
            _reserve(fd, 0, ctypes.c_int64(0), ctypes.c_int64(size))
        return _LocalSink(fd, self.describe(name), self.sync)

    def rename(self, old: str, new: str) -> None:
        with _reporting("write", self.describe(new)):
            os.rename(self._prepare_change(old), self._prepare_change(new))
        self._prune(old)

    def delete(self, name: str) -> None:
        with _reporting("remove", self.describe(name)):
            Path(self.root, name).unlink(missing_ok=True)
        self._prune(name)

    def sync_file(self, name: str) -> None:
        if self.sync:
            with _reporting("write", self.describe(name)):
                _sync(Path(self.root, name))

    def sync_folders(self) -> None:
        while self.sync and self._unsynced_folders:
            folder = self._unsynced_folders.pop()
            with _reporting("sync", folder), suppress(FileNotFoundError, PermissionError):
                try:
                    _sync(folder)
                except OSError as error:  # Some file systems cannot sync a folder.
                    if error.errno not in (errno.EINVAL, errno.ENOTSUP):
                        raise

    def require_space(self, size: int) -> None:
        with _reporting("write", self.describe()):
            disk = os.statvfs(self.root)
        free = disk.f_bavail * disk.f_frsize
        if disk.f_blocks and free < size:
            raise MachineError(
                f"not enough space: the output needs {size / 1e6:,.0f} MB and {self.describe()} "
                f"has {free / 1e6:,.0f} MB free; make room or choose another disk"
            )

    @contextmanager
    def claim(self, folder: str) -> Iterator[None]:
        path = Path(self.root, folder)
        with _reporting("write to", self.describe()):
            made = [path, *(parent for parent in path.parents if not parent.exists())]
            if path.is_symlink():
                raise InputError(f"{self.describe(folder)} is a link; remove it")
            # A file that is open for writing can be locked over NFS too, and a folder cannot.
            lock = self._prepare_change(f"{folder}/{LOCK}")
            try:
                fd = os.open(lock, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
            except FileNotFoundError:  # A run that was ending has just removed the folder.
                raise self.busy() from None
        try:
            self._lock(fd, lock)
            try:
                yield
            finally:
                with suppress(OSError):
                    lock.unlink()
                    for empty in made:
                        empty.rmdir()
        finally:
            os.close(fd)

    def _lock(self, fd: int, path: Path) -> None:
        """The kernel drops the lock with the process, so a killed run leaves none."""
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not os.path.samestat(os.fstat(fd), os.stat(path)):
                raise self.busy()
        except (BlockingIOError, FileNotFoundError):
            raise self.busy() from None
        except OSError:
            pass  # A file system without locks. The later of two runs then takes over.


class _LocalSink(Sink):
    def __init__(self, fd: int, name: str, sync: bool) -> None:
        self._fd, self._name, self._sync = fd, name, sync

    def write(self, offset: int, parts: list[Bytes]) -> None:
        done, left = 0, deque(part for part in parts if part)
        try:
            while left:
                count = os.pwritev(self._fd, list(islice(left, _MAX_BUFFERS)), offset + done)
                if not count:
                    raise OSError(errno.EIO, "nothing was written")
                done += count
                while left and count >= len(left[0]):
                    count -= len(left.popleft())
                if count:
                    left[0] = left[0][count:]
        except OSError as error:
            raise _failure("write", self._name, error) from error
        if self._sync and done >= 1 << 18:  # Keep the disk busy now, so that fsync has little left.
            span = ctypes.c_int64(offset), ctypes.c_int64(done)
            _start_writeback(self._fd, *span, _SYNC_FILE_RANGE_WRITE)

    def finish(self) -> None:
        with _reporting("write", self._name):
            fd, self._fd = self._fd, -1
            os.close(fd)

    def abandon(self) -> None:
        fd, self._fd = self._fd, -1
        with suppress(OSError):
            os.close(fd)
