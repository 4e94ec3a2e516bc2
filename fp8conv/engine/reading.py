"""Gets rows of a source matrix to a lane: read, checksummed, decoded and, if need be, transposed."""

import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial

from zlib_ng.zlib_ng import crc32, crc32_combine

from fp8conv import _native
from fp8conv._native import view
from fp8conv.checkpoint.header import BITS, Tensor
from fp8conv.checkpoint.weights import Weight
from fp8conv.engine.lanes import Lane, Pages, Worker
from fp8conv.errors import DataError
from fp8conv.kernels import DTYPES, NON_FINITE, OVERFLOW, REPORT_BYTES, Codec, Report, codec_for
from fp8conv.planning.plan import Matrix


class Checksums:
    """CRC-32s of named byte strings that arrive in pieces, in any order. A piece counts once."""

    def __init__(self) -> None:
        self._pieces: dict[tuple[str, int], int] = {}

    def add(self, name: str, data: bytes | memoryview, following: int) -> None:
        """`following` is how many of the string's bytes come after `data`."""
        crc = crc32(data)
        self._pieces[name, following] = crc32_combine(crc, 0, following) if following else crc

    def totals(self) -> dict[str, int]:
        totals: dict[str, int] = defaultdict(int)
        for (name, _), crc in self._pieces.items():
            totals[name] ^= crc
        return dict(totals)


class Shared:
    """Steps to be done once. The workers that need their result do them together."""

    def __init__(self, steps: Iterator[Callable[[Worker], None]]) -> None:
        self._steps, self._running = steps, 0
        self._failure: BaseException | None = None
        self._changed = threading.Condition()

    def finish(self, worker: Worker) -> None:
        while True:
            with self._changed:
                step = None if self._failure else next(self._steps, None)
                if step is None:
                    self._changed.wait_for(lambda: not self._running)
                    if self._failure:
                        raise self._failure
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


def new_report(lane: Lane) -> int:
    report = lane.scratch(REPORT_BYTES)
    lane.backend.zero(report, REPORT_BYTES)
    return report


def raise_fault(report: Report, name: str, dtype: str) -> None:
    if report.flags:
        wider = "use a wider dtype" if dtype == "F16" else "use other scales or repair the source"
        damaged = report.flags != OVERFLOW
        remedy = "repair the source" + ", or keep it with a rule" * (report.flags == NON_FINITE)
        raise DataError(f"{name} {report.fault}; {remedy if damaged else wider}")


class Reader:
    """Reads for one job, and keeps the checksums of what it read."""

    def __init__(self) -> None:
        self.checksums = Checksums()

    def read(self, worker: Worker, tensor: Tensor, start: int, size: int, to: int) -> memoryview:
        data = view(to, size)
        if size:
            worker.read_into(tensor.file, tensor.offset + start, data)
        self.checksums.add(tensor.name, data, tensor.size + tensor.after - start - size)
        return data

    def upload(self, worker: Worker, lane: Lane, tensor: Tensor, start: int, size: int) -> int:
        host = lane.host(size)
        self.read(worker, tensor, start, size, host)
        return lane.upload(host, size)

    def encoded(
        self, worker: Worker, lane: Lane, weight: Weight, top: int, bottom: int
    ) -> tuple[Codec, int, int]:
        """The codec, and the addresses of the codes and the scales, of stored rows."""
        encoding, cols = weight.encoding, weight.stored_shape[1]
        assert encoding
        codec, scheme = codec_for(encoding.scheme, encoding.packed), encoding.scheme
        pitch, start = codec.pitch(cols), scheme.scale_bytes(top, cols) if scheme.row_step else 0
        codes = self.upload(worker, lane, weight.tensor, top * pitch, (bottom - top) * pitch)
        size = scheme.scale_bytes(bottom - top, cols)
        return codec, codes, self.upload(worker, lane, encoding.scales, start, size)

    def values(
        self,
        worker: Worker,
        lane: Lane,
        weight: Weight,
        top: int,
        bottom: int,
        dtype: str,
        report: int,
        to: int = 0,
    ) -> int:
        """The address of stored rows as `dtype`, which for a plain weight must be its own. On the
        CPU's lane, `to` can say where."""
        rows, cols = bottom - top, weight.stored_shape[1]
        row_bytes = cols * BITS[dtype] // 8
        if weight.encoding is None:
            host = to or lane.host(rows * row_bytes)
            self.read(worker, weight.tensor, top * row_bytes, rows * row_bytes, host)
            return lane.upload(host, rows * row_bytes)
        codec, codes, scales = self.encoded(worker, lane, weight, top, bottom)
        values = to or lane.scratch(rows * row_bytes)
        vectors = [self.upload(worker, lane, v, 0, v.size) for v in weight.encoding.smoothing]
        decode(lane, codec, dtype, rows, cols, values, codes, scales, report, vectors)
        return values


def decode(
    lane: Lane,
    codec: Codec,
    dtype: str,
    rows: int,
    cols: int,
    values: int,
    codes: int,
    scales: int,
    report: int,
    smoothing: list[int],
) -> None:
    """Fill `values`, undoing the smoothing whose two vectors lie at those addresses, if any."""
    task = codec.task(dtype, rows, cols, values, codes, scales, report)
    if not smoothing:
        return lane.backend.decode(task)
    smoothed = lane.scratch(rows * cols * 4)
    lane.backend.decode(codec.task("F32", rows, cols, smoothed, codes, scales, report))
    lane.backend.smooth(task, smoothed, smoothing[0], smoothing[1], True)


class Band:
    """Columns [left, right) of a matrix, in memory, for products that cannot stream its rows.

    It is loaded by whole rows, so that remote reads stay large. `spare` recycles the memory.
    """

    def __init__(
        self,
        reader: Reader,
        matrix: Matrix,
        dtype: str,
        left: int,
        right: int,
        stripe: int,
        spare: list[Pages],
    ) -> None:
        self._dtype, self._item, self._left = dtype, BITS[dtype] // 8, left
        self._rows, self._cols = sum(w.stored_shape[0] for w in matrix), right - left
        self.size = self._rows * self._cols * self._item
        try:
            pages = spare.pop()
            pages = pages if self.size <= pages.size <= 4 * self.size else Pages(self.size)
        except IndexError:
            pages = Pages(self.size)
        self._address = pages.address
        weakref.finalize(self, spare.append, pages)

        steps, address = [], pages.address
        for weight in matrix:
            rows, cols = weight.stored_shape
            for top, bottom in row_ranges(rows, cols * self._item, row_step(weight), stripe):
                steps.append(
                    partial(_load, reader, weight, dtype, top, bottom, left, right, address)
                )
                address += (bottom - top) * self._cols * self._item
        self.loading = Shared(iter(steps))

    def rows(self, lane: Lane, top: int, bottom: int, transposed: bool) -> int:
        """The address of rows of the matrix, or of its transpose, once `loading` has finished."""
        count, item = bottom - top, self._item
        size = count * (self._rows if transposed else self._cols) * item
        host = lane.host(size)
        if transposed:
            first = self._address + (top - self._left) * item
            _native.transpose(first, host, self._rows, count, self._cols, DTYPES[self._dtype])
        else:
            view(host, size)[:] = view(self._address + top * self._cols * item, size)
        return lane.upload(host, size)


def _load(
    reader: Reader,
    weight: Weight,
    dtype: str,
    top: int,
    bottom: int,
    left: int,
    right: int,
    to: int,
    worker: Worker,
) -> None:
    lane, cols, item = worker.cpu, weight.stored_shape[1], BITS[dtype] // 8
    lane.reset()
    report, whole = new_report(lane), right - left == cols
    values = reader.values(worker, lane, weight, top, bottom, dtype, report, to if whole else 0)
    raise_fault(Report.unpack(view(report, REPORT_BYTES)), weight.name, dtype)
    width = (right - left) * item
    for row in range(0 if whole else bottom - top):
        view(to + row * width, width)[:] = view(values + (row * cols + left) * item, width)
