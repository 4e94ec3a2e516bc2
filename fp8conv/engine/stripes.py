"""Cuts a job into stripes, and does each: read, kernel, write."""

import math
import struct
import threading
from collections.abc import Callable, Iterator
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from fp8conv._native import view
from fp8conv.checkpoint.header import BITS, Output, Tensor
from fp8conv.engine.lanes import Lane, Pages, Worker
from fp8conv.engine.reading import (
    Band,
    Checksums,
    Reader,
    Shared,
    decode,
    new_report,
    raise_fault,
    row_ranges,
    row_step,
)
from fp8conv.kernels import REPORT_BYTES, Codec, Report, codec_for
from fp8conv.planning.plan import Job, Matrix, Product
from fp8conv.scheme import QMAX, Scheme

LARGEST_BAND = 176 << 20  # Holds the largest experts released, so that those are read once.
Write = Callable[[int, bytes | memoryview], None]


class Step(Struct, gc=False):
    run: Callable[[Worker], None]
    size: int = 0  # Its share of the source's bytes, for progress.
    band_bytes: int = 0  # Of a band that is held for the steps that follow.


class JobResult(Struct, gc=False):
    """Checksums by tensor name, and a report for each product."""

    read: dict[str, int]
    compared: dict[str, int]
    written: dict[str, int]
    reports: list[Report]


class FirstPass:
    """The largest magnitudes of groups that span stripes, or several jobs."""

    def __init__(self, jobs: list[Job], context: "Context") -> None:
        self.grids: dict[tuple[str, int], Pages] = {}
        self.runs = [JobRun(_for_maxima(job), context, None, self) for job in jobs]
        for product, i in (
            (p, i) for job in jobs for p in job.products for i in range(len(job.matrices))
        ):
            if product.scheme and (key := _grid_key(product, i)) not in self.grids:
                self.grids[key] = Pages(4 * product.scheme.grid(product.rows, product.cols)[1])
        self.shared = Shared(step.run for run in self.runs for step in run.steps())


def _grid_key(product: Product, matrix: int) -> tuple[str, int]:
    return (product.share, 0) if product.share else (product.name, matrix)


def _for_maxima(job: Job) -> Job:
    first = job.products[0]
    if first.share and not first.smoothing:  # One maximum needs no splitting or transposing.
        rows, cols = job.matrices[0][0].stored_shape
        return Job(
            job.matrices,
            (
                Product(
                    first.name, (), "maxima", (), rows, cols, scheme=first.scheme, share=first.share
                ),
            ),
        )
    return Job(job.matrices, tuple(replace(product, action="maxima") for product in job.products))


class Context:
    """What the jobs of one run have in common."""

    def __init__(self, stripe: int) -> None:
        self.stripe = stripe
        self.spare_bands: list[Pages] = []
        self.first_passes: dict[str, FirstPass] = {}
        self._lock = threading.Lock()

    def share(self, name: str, jobs: list[Job]) -> FirstPass:
        with self._lock:
            if name not in self.first_passes:
                self.first_passes[name] = FirstPass(jobs, self)
            return self.first_passes[name]


def value_dtype(matrix: Matrix, product: Product) -> str:
    """The type in which a product gets its values."""
    if matrix[0].encoding is None:
        return matrix[0].tensor.dtype
    return product.outputs[0].dtype if product.action == "values" else "F32"


def product_step(product: Product) -> int:
    """Stripes of a product start at multiples of this."""
    if product.against:
        return row_step(product.against.matrices[0])
    return (product.scheme and product.scheme.row_step) or 1


class JobRun:
    """One job under way. Its steps may run in any order, on any threads."""

    def __init__(
        self, job: Job, context: Context, write: Write | None, first_pass: FirstPass | None
    ) -> None:
        self.job, self._context, self._write, self._first_pass = job, context, write, first_pass
        self._source, self._checked, self._written = Reader(), Reader(), Checksums()
        self._reports: list[tuple[int, int, str, Report]] = []

    def result(self) -> JobResult:
        reports = {product.name: Report() for product in self.job.products}
        for _, _, name, report in sorted(self._reports, key=lambda item: item[:2]):
            reports[name].add(report)
        read, first = self._source.checksums.totals(), self.job.products[0]
        written = dict(read) if first.action == "copy" and first.outputs else self._written.totals()
        return JobResult(read, self._checked.checksums.totals(), written, [*reports.values()])

    def run_whole(self, worker: Worker) -> None:
        for step in self.steps():
            step.run(worker)

    def steps(self) -> Iterator[Step]:
        job, stripe = self.job, self._context.stripe
        first = job.products[0]
        if first.action == "copy":
            for tensor in job.inputs:
                for start in range(0, tensor.size or 1, stripe):
                    size = min(stripe, tensor.size - start)
                    yield Step(partial(self._copy, tensor, start, size), size)
            return
        for i, matrix in enumerate(job.matrices):
            dtype, step = value_dtype(matrix, first), row_step(matrix[0])
            if len(matrix) > 1 or any(p.transposed or p.start % step for p in job.products):
                yield from self._banded_steps(i, dtype)
                continue
            for product in job.products:
                yield from self._product_steps(product, i, dtype, self._source, 0, product.rows)

    def _banded_steps(self, i: int, dtype: str) -> Iterator[Step]:
        matrix, products, context = self.job.matrices[i], self.job.products, self._context
        cols = matrix[0].stored_shape[1]
        column_bytes = sum(weight.stored_shape[0] for weight in matrix) * BITS[dtype] // 8

        def band(left: int, right: int) -> Band:
            return Band(
                self._source, matrix, dtype, left, right, context.stripe, context.spare_bands
            )

        if cols * column_bytes <= LARGEST_BAND or not any(p.transposed for p in products):
            whole = band(0, cols)
            for product in products:
                yield from self._product_steps(product, i, dtype, whole, 0, product.rows)
            return
        for product in products:
            if not product.transposed:  # The bands' reads are the ones that are checksummed.
                yield from self._product_steps(product, i, dtype, Reader(), 0, product.rows)
                continue
            step = product_step(product)
            for top, bottom in row_ranges(product.rows, column_bytes, step, LARGEST_BAND):
                part = band(product.start + top, product.start + bottom)
                yield from self._product_steps(product, i, dtype, part, top, bottom)

    def _product_steps(
        self, product: Product, i: int, dtype: str, source: Reader | Band, first: int, last: int
    ) -> Iterator[Step]:
        step = product_step(product)
        if isinstance(source, Reader):
            step = math.lcm(step, row_step(self.job.matrices[i][0]))
        ranges = row_ranges(
            last - first, product.cols * BITS[dtype] // 8, step, self._context.stripe
        )
        scheme, spans_stripes = product.scheme, len(ranges) > 1 or last - first < product.rows
        two_pass = scheme and not scheme.row_step and product.given is None and spans_stripes
        if two_pass and self._first_pass is None:
            self._first_pass = FirstPass([self.job], self._context)
        stored = sum([weight.tensor.size for weight in self.job.matrices[i]])
        row_size = stored // (product.rows * len(self.job.products))
        held = source.size if isinstance(source, Band) else 0
        for top, bottom in ranges:
            run = partial(self._stripe, product, i, dtype, source, first + top, first + bottom)
            yield Step(run, (bottom - top) * row_size, held)

    def _copy(self, tensor: Tensor, start: int, size: int, worker: Worker) -> None:
        worker.cpu.reset()
        data = self._source.read(worker, tensor, start, size, worker.cpu.host(size))
        if self._write:
            self._write(self.job.products[0].outputs[0].offset + start, data)

    def _stripe(
        self,
        product: Product,
        i: int,
        dtype: str,
        source: Reader | Band,
        top: int,
        bottom: int,
        worker: Worker,
    ) -> None:
        action, weight, rows = product.action, self.job.matrices[i][0], bottom - top
        if self._first_pass and action != "maxima":
            self._first_pass.shared.finish(worker)
        if isinstance(source, Band):
            source.loading.finish(worker)
        lane = worker.cpu if action == "maxima" else worker.lane
        lane.reset()
        report = new_report(lane)
        made: list[tuple[int, int, int]] = []  # An address, a size and an offset for each output.

        first, last = product.start + top, product.start + bottom
        if action == "scan":
            codec, codes, scales = self._source.encoded(worker, lane, weight, top, bottom)
            lane.backend.decode(codec.task("F32", rows, product.cols, 0, codes, scales, report))
        else:
            if isinstance(source, Band):
                values = source.rows(lane, first, last, product.transposed)
            else:
                values = source.values(worker, lane, weight, first, last, dtype, report)
            made = self._kernels(worker, lane, product, i, top, bottom, dtype, values, report)

        parts = [lane.download(address, size) for address, size, _ in made]
        reported = lane.download(report, REPORT_BYTES)
        lane.wait()
        measured = Report.unpack(reported)
        self._reports.append((i, top, product.name, measured))
        if action in ("scan", "compare"):
            return
        raise_fault(measured, product.name, product.outputs[0].dtype if made else dtype)
        if not made:
            return
        for output, data, (_, _, offset) in zip(product.outputs, parts, made, strict=False):
            self._emit(output, offset, data)
        if i == top == 0:
            for output in product.outputs:
                if output.data is not None:
                    self._emit(output, 0, output.data)

    def _emit(self, output: Output, offset: int, data: bytes | memoryview) -> None:
        self._written.add(output.name, data, output.size - offset - len(data))
        if self._write:
            self._write(output.offset + offset, data)

    def _kernels(
        self,
        worker: Worker,
        lane: Lane,
        product: Product,
        i: int,
        top: int,
        bottom: int,
        dtype: str,
        values: int,
        report: int,
    ) -> list[tuple[int, int, int]]:
        backend, scheme, rows, cols = lane.backend, product.scheme, bottom - top, product.cols
        row = i * product.rows + top  # In the whole output.
        if product.action == "values":
            row_bytes = cols * BITS[dtype] // 8
            return [(values, rows * row_bytes, row * row_bytes)]

        assert scheme
        codec = codec_for(scheme, product.packed)
        if product.smoothing:
            shift, smoothed = lane.upload_bytes(product.smoothing), lane.scratch(rows * cols * 4)
            backend.smooth(
                codec.task(dtype, rows, cols, values, 0, 0, report),
                smoothed,
                shift,
                shift + cols * 4,
                False,
            )
            values, dtype = smoothed, "F32"
        if product.action == "maxima":
            assert self._first_pass
            grid = self._first_pass.grids[_grid_key(product, i)]
            backend.find_max(codec.task(dtype, rows, cols, values, 0, 0, report), grid.address)
            return []
        if against := product.against:
            codec, codes, scales = self._checked.encoded(
                worker, lane, against.matrices[i], top, bottom
            )
            backend.compare(
                codec.task(dtype, rows, cols, values, codes, scales, report),
                against.clip,
                against.slack,
            )
            return []

        pitch, size = codec.pitch(cols), scheme.scale_bytes(rows, cols)
        codes, scales = lane.scratch(rows * pitch), lane.scratch(size)
        task = codec.task(dtype, rows, cols, values, codes, scales, report, measure=True)
        codec.clear_padding(backend, rows, cols, scales)
        if known := self._known_scales(product, scheme, i, top, rows):
            backend.make_scales(task, lane.upload_bytes(known[0]), known[1])
            task.given = True
        codec.quantize(backend, task, lane.scratch)

        if product.action == "fake":
            return [self._decode(lane, codec, product, rows, row, codes, scales, report)]
        made = [(codes, rows * pitch, row * pitch)] if product.action == "encode" else []
        if scheme.row_step or top == 0:
            start = scheme.scale_bytes(top, cols) if top else 0
            made.append((scales, size, i * scheme.scale_bytes(product.rows, cols) + start))
        return made

    def _known_scales(
        self, product: Product, scheme: Scheme, i: int, top: int, rows: int
    ) -> tuple[bytes | memoryview, float] | None:
        """A float32 grid for the stripe, and the code that its entries must map to."""
        if product.given is None and self._first_pass is None:
            return None
        down, across = scheme.grid(rows, product.cols)
        if product.given is None:
            assert self._first_pass
            grid = self._first_pass.grids[_grid_key(product, i)]
            return view(grid.address, 4 * across), QMAX[scheme.dtype]
        if not isinstance(product.given, bytes):
            return struct.pack("<f", product.given) * (down * across), 1.0
        first = i * scheme.grid(product.rows, product.cols)[0] + (
            top // scheme.extents[0] if scheme.row_step else 0
        )
        return product.given[4 * across * first : 4 * across * (first + down)], 1.0

    def _decode(
        self,
        lane: Lane,
        codec: Codec,
        product: Product,
        rows: int,
        row: int,
        codes: int,
        scales: int,
        report: int,
    ) -> tuple[int, int, int]:
        dtype, cols = product.outputs[0].dtype, product.cols
        row_bytes = cols * BITS[dtype] // 8
        vectors = lane.upload_bytes(product.smoothing) if product.smoothing else 0
        values = lane.scratch(rows * row_bytes)
        decode(
            lane,
            codec,
            dtype,
            rows,
            cols,
            values,
            codes,
            scales,
            report,
            [vectors, vectors + cols * 4] if vectors else [],
        )
        return values, rows * row_bytes, row * row_bytes
