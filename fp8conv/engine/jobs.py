"""Cuts a job into stripes, with the first passes and the bands that they need."""

import math
from collections.abc import Iterator
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from fp8conv.checkpoint.header import BITS
from fp8conv.engine.lanes import Pages, Worker
from fp8conv.engine.reading import Band, Checksums, Shared, row_ranges, row_step
from fp8conv.engine.stripes import (
    CopyStripe,
    KernelStripe,
    Slice,
    Stripe,
    Tally,
    batches,
    run_batch,
)
from fp8conv.kernels import Report
from fp8conv.planning.plan import BYTE_ACTIONS, Job, Product

LARGEST_BAND = 176 << 20  # Holds the largest experts released, so that those are read once.


class JobResult(Struct, gc=False):
    """Checksums by tensor name, and a report for each product."""

    read: dict[str, int]
    compared: dict[str, int]
    written: dict[str, int]
    reports: list[Report]


class Context:
    """What the jobs of one run have in common. It is used under the scheduler's lock."""

    def __init__(self, stripe: int) -> None:
        self.stripe = stripe
        self.spare_bands: list[Pages] = []
        self.first_passes: dict[str, FirstPass] = {}

    def share(self, name: str, jobs: list[Job]) -> "FirstPass":
        if name not in self.first_passes:
            self.first_passes[name] = FirstPass(jobs, self)
        return self.first_passes[name]


class FirstPass:
    """The largest magnitudes of groups that span stripes, or several jobs."""

    def __init__(self, jobs: list[Job], context: Context) -> None:
        self.grids: dict[tuple[str, int], Pages] = {}
        for job in jobs:
            for product in job.products:
                for i in range(len(job.matrices)):
                    if product.scheme and (key := _grid_key(product, i)) not in self.grids:
                        self.grids[key] = Pages(4 * product.scheme.grid(1, product.cols)[1])
        self.runs = [JobRun(_for_maxima(job), context, self) for job in jobs]
        stripes = (stripe for run in self.runs for stripe in run.stripes())
        self.shared = Shared(partial(_scan, batch) for batch in batches(stripes, context.stripe))


def _scan(batch: list[Stripe], worker: Worker) -> None:
    run_batch(batch, worker)


def _grid_key(product: Product, matrix: int) -> tuple[str, int]:
    return (product.share, 0) if product.share else (product.name, matrix)


def _for_maxima(job: Job) -> Job:
    products = [replace(product, action="maxima") for product in job.products]
    if products[0].share and not products[0].smoothing:  # One maximum needs no transposing.
        rows, cols = job.matrices[0][0].stored_shape
        products = [replace(products[0], rows=rows, cols=cols, start=0, transposed=False)]
    return Job(job.matrices, tuple(products))


def product_step(product: Product) -> int:
    """Stripes of a product start at multiples of this."""
    if product.against:
        return row_step(product.against.matrices[0])
    return (product.scheme and product.scheme.row_step) or 1


class JobRun:
    """One job under way. Its stripes may run in any order, on any threads."""

    __slots__ = ("_context", "_first_pass", "_tally", "job")

    def __init__(self, job: Job, context: Context, first_pass: FirstPass | None) -> None:
        self.job, self._context, self._first_pass, self._tally = job, context, first_pass, Tally()

    def result(self) -> JobResult:
        tally, first = self._tally, self.job.products[0]
        reports = {product.name: Report() for product in self.job.products}
        for _, _, name, report in sorted(tally.reports):  # In order, so that the sums repeat.
            reports[name].add(report)
        read = tally.read.totals()
        written = read if first.action == "copy" else tally.written.totals()
        return JobResult(read, tally.compared.totals(), written, [*reports.values()])

    def stripes(self) -> Iterator[Stripe]:
        job, size, first = self.job, self._context.stripe, self.job.products[0]
        if first.action in BYTE_ACTIONS:
            for tensor in job.inputs:
                for start in range(0, tensor.size or 1, size):
                    piece = tensor, start, min(size, tensor.size - start)
                    yield CopyStripe(self._tally, piece, first)
            return
        for i, matrix in enumerate(job.matrices):
            dtype, step = matrix[0].tensor.dtype, row_step(matrix[0])
            if matrix[0].encoding:
                dtype = first.outputs[0].dtype if first.action == "values" else "F32"
            slices = [Slice(p, i, matrix[0], dtype, self._tally.read) for p in job.products]
            if len(matrix) > 1 or any(p.transposed or p.start % step for p in job.products):
                yield from self._banded(slices)
            else:
                for part in slices:
                    yield from self._cut(part, 0, part.product.rows)

    def _banded(self, slices: list[Slice]) -> Iterator[Stripe]:
        context, index, dtype = self._context, slices[0].index, slices[0].dtype
        matrix, read = self.job.matrices[index], self._tally.read
        cols = matrix[0].stored_shape[1]
        column_bytes = sum(weight.stored_shape[0] for weight in matrix) * BITS[dtype] // 8

        def band(left: int, right: int) -> Band:
            return Band(matrix, dtype, (left, right), read, context.stripe, context.spare_bands)

        fits = cols * column_bytes <= LARGEST_BAND
        whole = band(0, cols) if fits or not any(s.product.transposed for s in slices) else None
        for part in slices:
            product = part.product
            if whole or not product.transposed:
                part.band, part.checksums = whole, Checksums()  # The bands' reads are what counts.
                yield from self._cut(part, 0, product.rows)
                continue
            for top, bottom in row_ranges(
                product.rows, column_bytes, product_step(product), LARGEST_BAND
            ):
                portion = Slice(product, index, part.weight, dtype, read)
                portion.band = band(product.start + top, product.start + bottom)
                yield from self._cut(portion, top, bottom)

    def _cut(self, part: Slice, first: int, last: int) -> Iterator[Stripe]:
        product, scheme = part.product, part.product.scheme
        step = math.lcm(product_step(product), 1 if part.band else row_step(part.weight))
        row_bytes = product.cols * BITS[part.dtype] // 8
        # Unless the values are written, a decoded stripe is short-lived scratch on the device.
        load = (
            row_bytes
            if product.action == "values" or not part.weight.encoding
            else product.cols * 2
        )
        ranges = row_ranges(last - first, load, step, self._context.stripe)

        spans_stripes = len(ranges) > 1 or last - first < product.rows
        computed = scheme and product.given is None and not product.against
        if computed and scheme and not scheme.row_step and spans_stripes and not self._first_pass:
            self._first_pass = FirstPass([self.job], self._context)
        if self._first_pass:
            part.maxima = self._first_pass.grids[_grid_key(product, part.index)]
            part.needs = () if product.action == "maxima" else (self._first_pass.shared,)
        if part.band:
            part.needs += (part.band.loading,)

        stored = sum([weight.tensor.size for weight in self.job.matrices[part.index]])
        share = stored // (product.rows * len(self.job.products))
        for top, bottom in ranges:
            count = bottom - top
            yield KernelStripe(
                self._tally, part, first + top, first + bottom, count * share, count * load
            )
