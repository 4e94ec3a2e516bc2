"""Cuts a job into stripes, and sets up the first passes that they need."""

import math
from collections.abc import Iterator
from typing import Any

from fp8conv.checkpoint.header import Tensor, TensorRange
from fp8conv.formats.format import Format
from fp8conv.formats.method import FromAmax
from fp8conv.kernels.codec import amax_grid_bytes
from fp8conv.plan.jobs import Job
from fp8conv.plan.operations import (
    AmaxSource,
    Cast,
    Checksum,
    CompareCodes,
    CompareFloats,
    Constant,
    Copy,
    Encode,
    MatrixOperation,
    Precomputed,
    RoundTrip,
    ScanCodes,
    ScanFloats,
)
from fp8conv.plan.values import Decoded, Values
from fp8conv.runtime import matrix_stripes
from fp8conv.runtime.bands import BandMemory
from fp8conv.runtime.batches import Stripe, batches
from fp8conv.runtime.matrix_stripes import (
    AmaxStripe,
    CodesAmaxStripe,
    FindAmax,
    MatrixStripe,
    MatrixWork,
)
from fp8conv.runtime.memory import Pages
from fp8conv.runtime.rows import cut_rows
from fp8conv.runtime.shared import SharedWork
from fp8conv.runtime.tally import Tally
from fp8conv.runtime.tensor_stripes import ConstantStripe, PrecomputedStripe, TensorStripe
from fp8conv.runtime.values import Section, Sections

_STRIPES: dict[type, type[MatrixStripe[Any]]] = {
    Cast: matrix_stripes.CastStripe,
    Encode: matrix_stripes.EncodeStripe,
    RoundTrip: matrix_stripes.RoundTripStripe,
    ScanCodes: matrix_stripes.ScanCodesStripe,
    CompareCodes: matrix_stripes.CompareCodesStripe,
    CompareFloats: matrix_stripes.CompareFloatsStripe,
}
_ON_TENSORS = (Copy, Checksum, ScanFloats)
_ENCODING = (Encode, RoundTrip)


def row_step(operation: MatrixOperation) -> int:
    """The stripes of an operation must start at multiples of this."""
    if isinstance(operation, _ENCODING):
        return operation.format.row_step
    return operation.actual[0].row_step if isinstance(operation, CompareCodes) else 1


class Cutter:
    """Cuts all the jobs of one run. It is used under the scheduler's lock."""

    def __init__(self, stripe_bytes: int) -> None:
        self.stripe_bytes = stripe_bytes
        self._shared_passes: dict[str, FirstPass] = {}
        self._band_memory = BandMemory()

    def stripes(self, job: Job, tally: Tally) -> Iterator[Stripe]:
        """They may be run in any order, on any threads."""
        on_matrices: list[tuple[int, MatrixOperation]] = []
        for number, item in enumerate(job.items):
            for operation in item.operations:
                if isinstance(operation, _ON_TENSORS):
                    for part in self._cut(operation.tensor):
                        yield TensorStripe(operation, number, part, tally)
                elif isinstance(operation, Precomputed):
                    for part in (part for piece in operation.pieces for part in self._cut(piece)):
                        yield PrecomputedStripe(operation.output, part, tally)
                elif isinstance(operation, Constant):
                    yield ConstantStripe(operation, tally)
                else:
                    on_matrices.append((number, operation))
        if on_matrices:
            yield from self._matrix_stripes(job, on_matrices, tally)

    def _cut(self, tensor: Tensor) -> list[TensorRange]:
        """An empty tensor gets one range, as it has a checksum too."""
        size, step = tensor.size, self.stripe_bytes
        return [TensorRange(tensor, at, min(step, size - at)) for at in range(0, size or 1, step)]

    def sections(self, tally: Tally) -> Sections:
        return Sections(tally.read, self.stripe_bytes, self._band_memory)

    def _matrix_stripes(
        self, job: Job, operations: list[tuple[int, MatrixOperation]], tally: Tally
    ) -> Iterator[Stripe]:
        count = len(operations[0][1].matrices)
        bytes_per_matrix = job.source_bytes // (count * len(operations))
        shared_pass = self._shared_pass(job, operations[0][1])
        if shared_pass:
            tally.first_passes = shared_pass.tallies
        for index in range(count):
            sections = self.sections(tally)
            for _, operation in operations[1:]:
                sections.expect(operation.matrices[index])
            for number, operation in operations:
                values, step = operation.matrices[index], row_step(operation)
                # Unless it is written, a decoded stripe is only scratch on the device. Counting
                # it as if it were bf16 gives it as many rows as a plain source's stripe.
                is_decoded = job.sources[0].encoding and not isinstance(operation, Cast)
                buffer_per_row = 2 * values.cols if is_decoded else values.row_bytes
                first_pass = shared_pass or self._first_pass(job, operation, values, buffer_per_row)
                for section in sections.of(values, step):
                    work = MatrixWork(
                        operation=operation,
                        name=job.items[number].name,
                        item=number,
                        matrix=index,
                        section=section,
                        tally=tally,
                        progress_per_row=bytes_per_matrix // values.rows,
                        buffer_per_row=buffer_per_row,
                        needs=_needs(section),
                    )
                    if first_pass:
                        work.needs, work.amax = (first_pass.work, *work.needs), first_pass.grid
                    yield from self.cut(_STRIPES[type(operation)], work, step)

    def cut(self, kind: type[MatrixStripe[Any]], work: MatrixWork[Any], step: int) -> list[Stripe]:
        section = work.section
        step = math.lcm(step, section.row_step)
        runs = cut_rows(section.rows, work.buffer_per_row, step, self.stripe_bytes)
        return [kind(work, rows) for rows in runs]

    def _first_pass(
        self, job: Job, operation: MatrixOperation, values: Values, buffer_per_row: int
    ) -> "FirstPass | None":
        """A group that reaches beyond one stripe needs its amax before any of it is encoded."""
        if not isinstance(operation, _ENCODING):
            return None
        format, method = operation.format, operation.method
        choice = method.global_scale if format.global_scale else method.scales
        spans_all_rows = format.global_scale or format.groups_span_all_rows
        is_one_stripe = values.rows * buffer_per_row <= self.stripe_bytes
        if is_one_stripe or not spans_all_rows or not isinstance(choice, FromAmax):
            return None
        return FirstPass([AmaxSource(job.name, (values,))], format, self)

    def _shared_pass(self, job: Job, operation: MatrixOperation) -> "FirstPass | None":
        """It is kept only until its last job is cut, since each expert may have one."""
        if not isinstance(operation, _ENCODING) or operation.shared_amax is None:
            return None
        shared, passes = operation.shared_amax, self._shared_passes
        found = passes.pop(shared.name, None) or FirstPass(shared.sources, operation.format, self)
        found.jobs_to_come.discard(job.name)
        if found.jobs_to_come:
            passes[shared.name] = found
        return found


class FirstPass:
    """Finds the amax for each scale that covers all the rows of a matrix."""

    def __init__(self, sources: list[AmaxSource], format: Format, cutter: Cutter) -> None:
        self.grid = Pages(amax_grid_bytes(format, sources[0].matrices[0].cols))
        self.tallies = {source.job: Tally() for source in sources}
        self.jobs_to_come = set(self.tallies)
        stripes = _amax_stripes(sources, FindAmax(format, self.grid), self.tallies, cutter)
        self.work = SharedWork(batch.run for batch in batches(stripes, cutter.stripe_bytes))


def _amax_stripes(
    sources: list[AmaxSource], operation: FindAmax, tallies: dict[str, Tally], cutter: Cutter
) -> Iterator[Stripe]:
    for source in sources:
        for index, values in enumerate(source.matrices):
            kind: type[MatrixStripe[FindAmax]] = AmaxStripe
            buffer_per_row, has_one_scale = values.row_bytes, operation.grid.size == 4
            if has_one_scale and isinstance(values, Decoded) and not values.encoding.smoothing:
                kind, buffer_per_row = CodesAmaxStripe, values.tensor.size // values.rows
            for section in cutter.sections(tallies[source.job]).of(values, step=1):
                work = MatrixWork(
                    operation=operation,
                    name=source.job,
                    item=0,
                    matrix=index,
                    section=section,
                    tally=tallies[source.job],
                    progress_per_row=0,
                    buffer_per_row=buffer_per_row,
                    needs=_needs(section),
                )
                yield from cutter.cut(kind, work, step=1)


def _needs(section: Section) -> tuple[SharedWork, ...]:
    return (section.band.loading,) if section.band else ()
