"""The unit of work, and how a batch of them is done: read, kernels, write."""

import struct
from collections.abc import Iterable, Iterator

from fp8conv._native import view
from fp8conv.checkpoint.header import Output, Tensor
from fp8conv.checkpoint.weights import Weight
from fp8conv.engine.lanes import Lane, Pages, Worker
from fp8conv.engine.reading import (
    Band,
    Checksums,
    Piece,
    Rows,
    Shared,
    codec_of,
    holds_no_number,
    pieces_of,
    raise_fault,
    read,
)
from fp8conv.errors import DataError
from fp8conv.kernels import DTYPES, NON_FINITE, REPORT_BYTES, Report, codec_for
from fp8conv.planning.plan import Product
from fp8conv.planning.side_inputs import read_floats
from fp8conv.scheme import QMAX, Scheme
from fp8conv.storage.base import Bytes, File

MOST_IN_BATCH = 256
Write = tuple[int, Bytes]  # At an offset in the shard's data.


class Tally:
    """What a job's stripes have read, written and measured."""

    __slots__ = ("compared", "read", "reports", "written")

    def __init__(self) -> None:
        self.read, self.compared, self.written = Checksums(), Checksums(), Checksums()
        self.reports: list[tuple[int, int, str, Report]] = []


class Stripe:
    """`size` is its share of the source's bytes, and `load` that of a batch's memory."""

    __slots__ = ("load", "pieces", "size", "tally")
    band: Band | None = None
    needs: tuple[Shared, ...] = ()
    on_cpu = True
    needs_cpu = False  # No GPU kernel does its work.

    def __init__(self, tally: Tally, pieces: list[Piece], size: int, load: int) -> None:
        self.tally, self.pieces, self.size, self.load = tally, pieces, size, load

    def start(self, worker: Worker, lane: Lane) -> None:
        """Read, and queue the kernels."""
        raise NotImplementedError

    def finish(self) -> list[Write]:
        """Once the lane has done its queue."""
        raise NotImplementedError


class CopyStripe(Stripe):
    __slots__ = ("_host", "_product")

    def __init__(self, tally: Tally, piece: Piece, product: Product) -> None:
        super().__init__(tally, [piece], piece[2], piece[2])
        self._product = product

    def start(self, worker: Worker, lane: Lane) -> None:
        self._host = read(worker, lane, self.pieces[0], self.tally.read)

    def finish(self) -> list[Write]:
        (tensor, start, size), product = self.pieces[0], self._product
        if product.action != "checksum" and holds_no_number(tensor, self._host, size):
            report = Report(flags=NON_FINITE)
            if product.action == "copy":
                raise DataError(f"{tensor.name} {report.fault}; repair the source")
            self.tally.reports.append((0, start, product.name, report))
        return [(output.offset + start, view(self._host, size)) for output in product.outputs]


class Slice:
    """A product's part in one of its job's matrices, and where its values come from."""

    def __init__(
        self, product: Product, index: int, weight: Weight, dtype: str, checksums: Checksums
    ) -> None:
        self.product, self.index, self.weight = product, index, weight
        self.dtype, self.checksums = dtype, checksums
        self.band: Band | None = None
        self.maxima: Pages | None = None  # The grid of a first pass.
        self.needs: tuple[Shared, ...] = ()


class KernelStripe(Stripe):
    """Rows [top, bottom) of a slice."""

    def __init__(
        self, tally: Tally, part: Slice, top: int, bottom: int, size: int, load: int
    ) -> None:
        product = part.product
        first, last = product.start + top, product.start + bottom
        self._source = [] if part.band else pieces_of(part.weight, first, last)
        self._against = product.against and product.against.matrices[part.index]
        self._checked = pieces_of(self._against, top, bottom)[:2] if self._against else []
        super().__init__(tally, self._source + self._checked, size, load)
        self._part, self._top, self._bottom = part, top, bottom
        self.band, self.needs, self.on_cpu = part.band, part.needs, product.action == "maxima"
        self.needs_cpu = bool(self._against and not self._against.encoding)

    def start(self, worker: Worker, lane: Lane) -> None:
        part, top, product = self._part, self._top, self._part.product
        rows = Rows(worker, lane, self._bottom - top, product.cols)
        made = []  # An address, a size and an offset for each output.
        if product.action == "scan":
            codes, scales = rows.upload(self._source[:2], part.checksums)
            lane.queue.decode(rows.task(codec_of(part.weight), "F32", 0, codes, scales))
        else:
            if part.band:
                first = product.start + top
                values = part.band.rows(lane, first, first + rows.count, product.transposed)
            else:
                values = rows.values(part.weight, self._source, part.checksums, part.dtype)
            if product.scheme:
                made = self._apply(rows, values, product.scheme)
            elif self._against:
                self._compare_values(rows, values, self._against)
            else:
                made = [self._as_rows(rows, values, rows.size(part.dtype))]
        self._made = [(lane.download(address, size), offset) for address, size, offset in made]
        self._report = lane.download(rows.report, REPORT_BYTES)

    def finish(self) -> list[Write]:
        part, product, report = self._part, self._part.product, Report.unpack(self._report)
        self.tally.reports.append((part.index, self._top, product.name, report))
        if report.flags and product.action not in ("scan", "compare"):
            raise_fault(
                report, product.name, product.outputs[0].dtype if self._made else part.dtype
            )
        parts: list[tuple[Output, tuple[Bytes, int]]] = list(
            zip(product.outputs, self._made, strict=False)
        )
        if self._made and part.index == self._top == 0:
            parts += [(output, (output.data, 0)) for output in product.outputs if output.data]
        for output, (data, offset) in parts:
            self.tally.written.add(output.name, data, output.size - offset - len(data))
        return [(output.offset + offset, data) for output, (data, offset) in parts]

    def _compare_values(self, rows: Rows, expected: int, weight: Weight) -> None:
        (actual,) = rows.upload(self._checked, self.tally.compared)
        dtypes = DTYPES[self._part.dtype], DTYPES[weight.tensor.dtype]
        count = rows.count * rows.cols
        rows.lane.queue.compare_values(expected, dtypes[0], actual, dtypes[1], count, rows.report)

    def _as_rows(self, rows: Rows, address: int, size: int) -> tuple[int, int, int]:
        row = self._part.index * self._part.product.rows + self._top
        return address, size, row * (size // rows.count)

    def _apply(self, rows: Rows, values: int, scheme: Scheme) -> list[tuple[int, int, int]]:
        part, product, lane = self._part, self._part.product, rows.lane
        codec, dtype, queue, cols = (
            codec_for(scheme, product.packed),
            part.dtype,
            lane.queue,
            rows.cols,
        )
        vectors = []
        if product.smoothing:
            shift, smoothed = lane.upload_bytes(product.smoothing), lane.scratch(rows.size("F32"))
            vectors = [shift, shift + 4 * cols]
            queue.smooth(rows.task(codec, dtype, values), smoothed, shift, vectors[1], False)
            values, dtype = smoothed, "F32"
        if product.action == "maxima" and part.maxima:
            queue.find_max(rows.task(codec, dtype, values), part.maxima.address)
            return []
        if product.against:
            task = rows.task(
                codec_of(product.against.matrices[0]),
                dtype,
                values,
                *rows.upload(self._checked, self.tally.compared),
            )
            queue.compare(task, product.against.clip, product.against.slack)
            return []

        code_bytes, scale_bytes = (
            rows.count * codec.pitch(cols),
            scheme.scale_bytes(rows.count, cols),
        )
        codes, scales = lane.scratch(code_bytes), lane.scratch(scale_bytes)
        task = rows.task(codec, dtype, values, codes, scales)
        codec.clear_padding(queue, rows.count, cols, scales)
        if part.maxima or product.given is not None:
            grid, qmax = self._known_scales(scheme)
            queue.make_scales(task, lane.upload_bytes(grid), qmax)
            task.given, task.fitted = True, product.given is None
        codec.quantize(queue, task, lane.scratch)

        if product.action == "fake":
            dtype = product.outputs[0].dtype
            return [
                self._as_rows(
                    rows, rows.decode(codec, [codes, scales, *vectors], dtype), rows.size(dtype)
                )
            ]
        made = [self._as_rows(rows, codes, code_bytes)] if product.action == "encode" else []
        if self._top == 0 or scheme.row_step:
            start = scheme.scale_bytes(self._top, cols) if self._top else 0
            before = part.index and part.index * scheme.scale_bytes(product.rows, cols)
            made.append((scales, scale_bytes, before + start))
        return made

    def _known_scales(self, scheme: Scheme) -> tuple[Bytes, float]:
        """A float32 grid for the stripe, and the code that its entries must map to."""
        part, product = self._part, self._part.product
        down, across = scheme.grid(self._bottom - self._top, product.cols)
        if part.maxima:
            return view(part.maxima.address, 4 * across), QMAX[scheme.dtype]
        if not isinstance(product.given, Tensor):
            return struct.pack("<f", product.given) * (down * across), 1.0
        first = part.index * scheme.grid(product.rows, product.cols)[0]
        first += self._top // scheme.extents[0] if scheme.row_step else 0
        return read_floats(product.given, across * first, across * down).tobytes(), 1.0


def batches(stripes: Iterable[Stripe], size: int) -> Iterator[list[Stripe]]:
    """Small stripes go together: each call that waits costs tens of microseconds of Python's lock
    or, on object storage, a round trip."""
    batch: list[Stripe] = []
    load = 0
    for stripe in stripes:
        if batch and (load + stripe.load > size + size // 4 or len(batch) == MOST_IN_BATCH):
            yield batch
            batch, load = [], 0
        batch.append(stripe)
        load += stripe.load
    if batch:
        yield batch


def run_batch(batch: list[Stripe], worker: Worker) -> list[Write]:
    """What to write; the bytes last until the worker's next batch."""
    for stripe in batch:
        for shared in stripe.needs:
            shared.finish(worker)
    on_cpu = all(stripe.on_cpu for stripe in batch) or any(stripe.needs_cpu for stripe in batch)
    lane = worker.cpu if on_cpu else worker.lane
    worker.reset(lane)
    if len(batch) > 1:
        worker.read_ahead(lane, _spans([piece for stripe in batch for piece in stripe.pieces]))
    for stripe in batch:
        stripe.start(worker, lane)
    if not all(type(stripe) is CopyStripe for stripe in batch):
        lane.queue.wait()
    return [write for stripe in batch for write in stripe.finish()]


def _spans(pieces: list[Piece]) -> list[tuple[File, int, int]]:
    """Runs of a file that cover the pieces, with small gaps bridged."""
    spans: list[tuple[File, int, int]] = []
    ranges = [(tensor.file, tensor.offset + start, size) for tensor, start, size in pieces if size]
    for file, start, size in sorted(ranges, key=lambda item: (id(item[0]), item[1])):
        end = start + size
        if spans and spans[-1][0] is file and start - spans[-1][2] <= 1 << 14:
            start, end = spans[-1][1], max(end, spans.pop()[2])
        spans.append((file, start, end))
    return spans
