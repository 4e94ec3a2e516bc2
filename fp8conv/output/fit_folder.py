"""Keeps a fit's results in the work folder, a transformer block at a time, so that it can resume.

Nothing here waits for the disk. A file that a crash damaged fails its checksum, and is made again.
"""

from collections.abc import Callable
from itertools import count, takewhile

import msgspec
from msgspec import Struct
from zlib_ng.zlib_ng import crc32

from fp8conv.manifest.version1 import FileRecord
from fp8conv.output.work_folder import WorkFolder, fit_record_name
from fp8conv.plan.fitted import FittedWeight, Piece
from fp8conv.storage.base import Bytes, File, WritableStore

FILE_BYTES = 256 << 20  # A block's bytes are written once so many are waiting.
_TOKENS = "fit/tokens"


class FittedBlock(Struct):
    """`basis` is a checksum of the block's source, and of all that came before the block."""

    basis: int
    weights: dict[str, FittedWeight] = {}
    files: dict[str, FileRecord] = {}

    def identity(self) -> bytes:
        return msgspec.json.encode(self.files)


class FitFolder:
    def __init__(self, work: WorkFolder, store: WritableStore) -> None:
        from concurrent.futures import Future, ThreadPoolExecutor  # Slow to import.

        self._work, self._store = work, store
        self._pool = ThreadPoolExecutor(1)
        self._writing: list[Future[None]] = []
        self._waiting: list[Bytes] = []
        self._waiting_bytes = 0
        self._current, self._number, self._file_count = FittedBlock(basis=0), 0, 0

    def close(self) -> None:
        """Wait for the writing to end, whether or not it fails."""
        self._pool.shutdown()

    def saved_tokens(self) -> list[list[int]] | None:
        return self._work.read_record(_TOKENS, list[list[int]])

    def save_tokens(self, windows: list[list[int]]) -> None:
        self._work.record(_TOKENS, windows)

    def stored_bytes(self) -> int:
        blocks = takewhile(bool, map(self._block, count()))
        return sum(file.size for block in blocks if block for file in block.files.values())

    def finished(self, number: int, basis: int) -> FittedBlock | None:
        """The block that an earlier run left, if it has this basis and is whole."""
        block = self._block(number)
        if block is None or block.basis != basis:
            return None
        for name, record in block.files.items():
            file = self._store.file(self._work.own_file(name, "part"))
            if file is None or FileRecord(file.size, crc32(file.read())) != record:
                return None
        return block

    def _block(self, number: int) -> FittedBlock | None:
        return self._work.read_record(fit_record_name(number), FittedBlock)

    def file(self, name: str) -> File:
        self.wait()
        file = self._store.file(self._work.own_file(name, "part"))
        if file is None:
            raise self._store.taken_over()
        return file

    def start_block(self, number: int, basis: int) -> FittedBlock:
        self._number, self._current, self._file_count = number, FittedBlock(basis), 0
        self._waiting, self._waiting_bytes = [], 0
        return self._current

    def add(self, data: Bytes) -> Piece:
        """The data must stay as it is."""
        piece = Piece(self._file_name(), self._waiting_bytes, len(data))
        self._waiting.append(data)
        self._waiting_bytes += len(data)
        if self._waiting_bytes >= FILE_BYTES:
            self._flush()
        return piece

    def finish_block(self) -> None:
        self._flush()
        self._in_background(self._work.record, fit_record_name(self._number), self._current)

    def wait(self) -> None:
        while self._writing:
            self._writing.pop(0).result()

    def _file_name(self) -> str:
        return f"{fit_record_name(self._number)}/{self._file_count}"

    def _flush(self) -> None:
        if self._waiting:
            self.wait()  # So at most two files' bytes are in memory.
            self._in_background(self._write, self._current, self._file_name(), self._waiting)
            self._waiting, self._waiting_bytes = [], 0
            self._file_count += 1

    def _in_background(self, function: Callable[..., None], *arguments: object) -> None:
        self._writing.append(self._pool.submit(function, *arguments))

    def _write(self, block: FittedBlock, name: str, parts: list[Bytes]) -> None:
        checksum = 0
        for part in parts:
            checksum = crc32(part, checksum)
        self._store.write_parts(self._work.own_file(name, "part"), parts)
        block.files[name] = FileRecord(sum(map(len, parts)), checksum)
