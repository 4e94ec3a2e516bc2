"""Gets rows of a source matrix to a lane: read, checksummed, decoded and maybe transposed."""

import threading
import weakref
from collections.abc import Callable, Iterator
from functools import partial

from zlib_ng.zlib_ng import crc32, crc32_combine

from fp8conv._native import Task, largest_magnitude, view
from fp8conv.checkpoint.header import BITS, Tensor
from fp8conv.checkpoint.weights import Weight
from fp8conv.engine.lanes import Lane, Pages, Worker
from fp8conv.errors import DataError
from fp8conv.kernels import DTYPES, OVERFLOW, REPORT_BYTES, Codec, Report, codec_for
from fp8conv.planning.plan import Matrix

Piece = tuple[Tensor, int, int]  # With a start and a size, in bytes.


class Checksums(dict[tuple[str, int], int]):
    """CRC-32s of named byte strings that arrive in pieces, in any order. A piece counts once."""

    def add(self, name: str, data: bytes | memoryview, following: int) -> None:
        """`following` is how many of the string's bytes come after `data`."""
        crc = crc32(data)
        self[name, following] = crc32_combine(crc, 0, following) if following else crc

    def totals(self) -> dict[str, int]:
        totals: dict[str, int] = {}
        for (name, _), crc in self.items():
            totals[name] = totals.get(name, 0) ^ crc
        return totals


class Shared:
    """Steps to be done once. The workers that need their result do them together."""

    def __init__(self, steps: Iterator[Callable[[Worker], None]]) -> None:
        self._steps, self._running, self._done = steps, 0, False
        self._failure: BaseException | None = None
        self._changed = threading.Condition()

    def finish(self, worker: Worker) -> None:
        while not self._done:
            with self._changed:
                step = None if self._failure else next(self._steps, None)
                if step is None:
                    self._changed.wait_for(lambda: not self._running)
                    if self._failure:
                        raise self._failure
                    self._done = True
                    return
                self._running += 1
            try:
                step(worker)
            except BaseException as error:
                self._failure = error
            with self._changed:
                self._running -= 1
                self._changed.notify_all()


def row_ranges(rows: int, row_bytes: int, step: int, stripe: int) -> list[tuple[int, int]]:
    """Stripes of about `stripe` bytes that start at multiples of `step`."""
    height = max(1, stripe // (row_bytes * step)) * step
    return [(top, min(rows, top + height)) for top in range(0, rows, height)]


def row_step(weight: Weight) -> int:
    return (weight.encoding and weight.encoding.scheme.row_step) or 1


def pieces_of(weight: Weight, top: int, bottom: int) -> list[Piece]:
    """What holds these stored rows: the values, or the codes, the scales and any smoothing."""
    rows, cols = weight.stored_shape
    row_bytes, encoding = weight.tensor.size // rows, weight.encoding
    pieces = [(weight.tensor, top * row_bytes, (bottom - top) * row_bytes)]
    if encoding:
        scheme = encoding.scheme
        start = scheme.scale_bytes(top, cols) if scheme.row_step else 0
        pieces.append((encoding.scales, start, scheme.scale_bytes(bottom - top, cols)))
        pieces += [(vector, 0, vector.size) for vector in encoding.smoothing]
    return pieces


def read(worker: Worker, lane: Lane, piece: Piece, checksums: Checksums, to: int = 0) -> int:
    """The host address of a piece, which is `to` if that is given."""
    tensor, start, size = piece
    host = worker.fetch(lane, tensor.file, tensor.offset + start, size, to)
    checksums.add(tensor.name, view(host, size), tensor.size + tensor.after - start - size)
    return host


# The bits of each float type's largest magnitude that is not NaN. Where it can, that is infinity.
_BELOW_NAN = {"BF16": 0x7F80, "F16": 0x7C00, "F32": 0x7F80_0000, "F64": 0x7FF0 << 48}
_BELOW_NAN |= {"F8_E5M2": 0x7C, "F8_E4M3": 0x7E}


def holds_no_number(tensor: Tensor, address: int, size: int) -> bool:
    """Whether a piece of a tensor holds NaN or, in a layer's weight, infinity. Masks may use it."""
    limit = _BELOW_NAN.get(tensor.dtype)
    if limit is None:
        return False
    item_bytes = BITS[tensor.dtype] // 8
    largest = largest_magnitude(address, size // item_bytes, item_bytes)
    if largest == limit and tensor.dtype != "F8_E4M3":
        return tensor.name.endswith(".weight") and "mask" not in tensor.name
    return largest > limit


def raise_fault(report: Report, name: str, dtype: str) -> None:
    if report.flags == OVERFLOW:
        remedy = "use a wider dtype" if dtype == "F16" else "use other scales or repair the source"
    else:
        remedy = "repair the source"
    raise DataError(f"{name} {report.fault}; {remedy}")


class Rows:
    """Some rows of a matrix on their way through a lane, with one report for all their kernels."""

    __slots__ = ("cols", "count", "lane", "report", "worker")

    def __init__(self, worker: Worker, lane: Lane, count: int, cols: int) -> None:
        self.worker, self.lane, self.count, self.cols = worker, lane, count, cols
        self.report = lane.scratch(REPORT_BYTES)
        lane.queue.zero(self.report, REPORT_BYTES)

    def size(self, dtype: str) -> int:
        return self.count * self.cols * BITS[dtype] // 8

    def task(self, codec: Codec, dtype: str, values: int, codes: int = 0, scales: int = 0) -> Task:
        return codec.task(dtype, self.count, self.cols, values, codes, scales, self.report, True)

    def upload(self, pieces: list[Piece], checksums: Checksums) -> list[int]:
        worker, lane = self.worker, self.lane
        return [lane.upload(read(worker, lane, piece, checksums), piece[2]) for piece in pieces]

    def values(
        self, weight: Weight, pieces: list[Piece], checksums: Checksums, dtype: str, to: int = 0
    ) -> int:
        """The address of the values as `dtype`, which for a plain weight must be its own. On the
        CPU's lane, `to` can say where."""
        if weight.encoding is None:
            host = read(self.worker, self.lane, pieces[0], checksums, to)
            return self.lane.upload(host, pieces[0][2])
        return self.decode(codec_of(weight), self.upload(pieces, checksums), dtype, to)

    def decode(self, codec: Codec, parts: list[int], dtype: str, to: int = 0) -> int:
        """`parts` are the addresses of the codes, the scales and any smoothing vectors."""
        codes, scales, *smoothing = parts
        lane, values = self.lane, to or self.lane.scratch(self.size(dtype))
        decoded = lane.scratch(self.size("F32")) if smoothing else values
        lane.queue.decode(self.task(codec, "F32" if smoothing else dtype, decoded, codes, scales))
        if smoothing:
            lane.queue.smooth(
                self.task(codec, dtype, values), decoded, smoothing[0], smoothing[1], True
            )
        return values


def codec_of(weight: Weight) -> Codec:
    assert weight.encoding
    return codec_for(weight.encoding.scheme, weight.encoding.packed)


class Band:
    """Columns [left, right) of a matrix, in memory, for products that cannot stream its rows.

    It is loaded by whole rows, so that remote reads stay large. `spare` recycles the memory.
    """

    def __init__(
        self,
        matrix: Matrix,
        dtype: str,
        columns: tuple[int, int],
        checksums: Checksums,
        stripe: int,
        spare: list[Pages],
    ) -> None:
        self._dtype, self._item, self._left = dtype, BITS[dtype] // 8, columns[0]
        self._rows, self._cols = sum(w.stored_shape[0] for w in matrix), columns[1] - columns[0]
        self.size = self._rows * self._cols * self._item
        try:
            pages = spare.pop()
            pages = pages if self.size <= pages.size <= 4 * self.size else Pages(self.size)
        except IndexError:
            pages = Pages(self.size)
        self._address = address = pages.address
        weakref.finalize(self, spare.append, pages)

        steps = []
        for weight in matrix:
            rows, cols = weight.stored_shape
            for top, bottom in row_ranges(rows, cols * self._item, row_step(weight), stripe):
                steps.append(
                    partial(_load, weight, dtype, (top, bottom), columns, checksums, address)
                )
                address += (bottom - top) * self._cols * self._item
        self.loading = Shared(iter(steps))

    def rows(self, lane: Lane, top: int, bottom: int, transposed: bool) -> int:
        """The address of rows of the matrix, or of its transpose, once `loading` has finished."""
        count, item = bottom - top, self._item
        if not transposed:
            return lane.upload(self._address + top * self._cols * item, count * self._cols * item)
        size, first = count * self._rows * item, self._address + (top - self._left) * item
        host = lane.host(size)
        lane.queue.transpose(first, host, self._rows, count, self._cols, DTYPES[self._dtype])
        return lane.upload(host, size)


def _load(
    weight: Weight,
    dtype: str,
    span: tuple[int, int],
    columns: tuple[int, int],
    checksums: Checksums,
    to: int,
    worker: Worker,
) -> None:
    lane, cols, item = worker.cpu, weight.stored_shape[1], BITS[dtype] // 8
    worker.reset(lane)
    rows, width = Rows(worker, lane, span[1] - span[0], cols), (columns[1] - columns[0]) * item
    whole = width == cols * item
    values = rows.values(weight, pieces_of(weight, *span), checksums, dtype, to if whole else 0)
    for row in range(0 if whole else rows.count):
        lane.queue.copy(to + row * width, values + (row * cols + columns[0]) * item, width)
    if weight.encoding or not whole:
        lane.queue.wait()
        if (report := Report.unpack(view(rows.report, REPORT_BYTES))).flags:
            raise_fault(report, weight.name, dtype)
