"""The stripes of operations on matrices. Each class queues its operation's kernels on some rows."""

import math
import threading
from abc import abstractmethod
from functools import partial

from msgspec import Struct

from fp8conv._native import view
from fp8conv.checkpoint.header import Output, TensorRange
from fp8conv.formats.format import Format
from fp8conv.formats.method import FromFile
from fp8conv.kernels.codec import Addresses, EncodeRequest, compare_codes, decode, encode, find_amax
from fp8conv.kernels.floats import compare_floats
from fp8conv.kernels.report import REPORT_BYTES, Report
from fp8conv.kernels.workspace import Matrix, new_matrix
from fp8conv.plan.operations import Cast, CompareCodes, CompareFloats, Encode, RoundTrip, ScanCodes
from fp8conv.plan.values import Decoded, Smoothed
from fp8conv.runtime.batches import Stripe, Write
from fp8conv.runtime.lanes import Lane
from fp8conv.runtime.memory import Pages
from fp8conv.runtime.rows import data_error, decode_rows, read_parts, read_rows
from fp8conv.runtime.shared import SharedWork
from fp8conv.runtime.tally import StripeReport, Tally
from fp8conv.runtime.values import Section, upload_smoothing


class FindAmax(Struct):
    """The operation of a first pass."""

    format: Format
    grid: Pages


class MatrixWork[Op](Struct, gc=False):
    """What the stripes of one section have in common."""

    operation: Op
    name: str  # The item's.
    item: int
    matrix: int  # Its number among the operation's matrices.
    section: Section
    tally: Tally
    progress_per_row: int
    buffer_per_row: int
    needs: tuple[SharedWork, ...] = ()
    amax: Pages | None = None  # The result of a first pass, which is then among the `needs`.


class MatrixStripe[Op](Stripe):
    stops_on_fault = True

    def __init__(self, work: MatrixWork[Op], rows: range) -> None:
        self._work, self._rows = work, rows
        self.progress_bytes = len(rows) * work.progress_per_row
        self.buffer_bytes = len(rows) * work.buffer_per_row
        self.needs = work.needs
        if work.section.band:
            self.band_bytes = work.section.band.size
        self.shares = work.section.whole

    def ranges(self) -> list[TensorRange]:
        return self._work.section.ranges(self._rows)

    @abstractmethod
    def _queue(self, lane: Lane, operation: Op, report: int) -> None: ...

    def start(self, lane: Lane) -> None:
        self._writes: list[Write] = []
        report = lane.new_report()
        self._queue(lane, self._work.operation, report)
        self._report = lane.download(report, REPORT_BYTES)

    def finish(self) -> list[Write]:
        work, report = self._work, Report.unpack(self._report)
        work.tally.reports.append(StripeReport(work.item, work.matrix, self._rows.start, report))
        if report.flags and self.stops_on_fault:
            dtype = self._writes[0].output.dtype if self._writes else work.section.values.dtype
            raise data_error(report, work.name, dtype)
        return self._writes

    def _write(self, lane: Lane, output: Output, offset: int, address: int, size: int) -> None:
        data, bytes_after = lane.download(address, size), output.size - offset - size
        receive = partial(self._work.tally.written.add, output.name, size, bytes_after)
        lane.checksum(data, receive, is_result=True)
        self._writes.append(Write(output, offset, data))

    def _write_floats(self, lane: Lane, output: Output, values: Matrix) -> None:
        row = self._work.matrix * self._work.section.values.rows + self._rows.start
        size = values.size
        self._write(lane, output, row * size // values.rows, values.address, size)

    def _scan(self, lane: Lane, values: Decoded, report: int) -> None:
        parts = read_parts(lane, values, self._rows, self._work.tally.read)
        nowhere = Matrix(address=0, rows=len(self._rows), cols=values.cols, dtype="F32")
        decode(lane, values.encoding.format, parts, nowhere, report)

    def _encode(self, lane: Lane, operation: Encode | RoundTrip, report: int) -> Addresses:
        work, rows, format = self._work, self._rows, operation.format
        by_columns = format.transposed and not format.is_packed  # No kernel transposes 4 bits.
        values = work.section.load(lane, rows, report, by_columns)
        ranges = format.byte_ranges(rows, values.cols).items()
        parts = {part: lane.scratch(each.size) for part, each in ranges}
        request = EncodeRequest(values, format, operation.method, parts, report)
        if work.amax:
            request.amax = lane.upload_bytes(view(work.amax.address, work.amax.size))
        if isinstance(operation.method.scales, FromFile):
            per_matrix = math.prod(format.grid(work.section.values.rows, values.cols))
            above = format.groups_above(rows.start, values.cols)
            request.groups_before = work.matrix * per_matrix + above
        encode(lane, request)
        return parts


class CastStripe(MatrixStripe[Cast]):
    def _queue(self, lane: Lane, operation: Cast, report: int) -> None:
        values = self._work.section.load(lane, self._rows, report)
        self._write_floats(lane, operation.output, values)


class EncodeStripe(MatrixStripe[Encode]):
    def _queue(self, lane: Lane, operation: Encode, report: int) -> None:
        parts, work, rows = self._encode(lane, operation, report), self._work, self._rows
        ranges = operation.format.byte_ranges(rows, work.section.values.cols)
        for part, output in operation.outputs.items():
            if ranges[part].for_all_rows and rows.start > 0:
                continue  # The matrix's first stripe writes it.
            offset = ranges[part].start
            if work.matrix:
                offset += work.matrix * output.size // len(operation.matrices)
            self._write(lane, output, offset, parts[part], ranges[part].size)


class RoundTripStripe(MatrixStripe[RoundTrip]):
    def _queue(self, lane: Lane, operation: RoundTrip, report: int) -> None:
        parts, values = self._encode(lane, operation, report), self._work.section.values
        vectors = upload_smoothing(lane, values.smoothing) if isinstance(values, Smoothed) else None
        rounded = new_matrix(lane, len(self._rows), values.cols, operation.output.dtype)
        decode_rows(lane, operation.format, parts, vectors, rounded, report)
        self._write_floats(lane, operation.output, rounded)


class AmaxStripe(MatrixStripe[FindAmax]):
    prefers_cpu = requires_cpu = True  # The grid is in host memory.

    def _queue(self, lane: Lane, operation: FindAmax, report: int) -> None:
        values = self._work.section.load(lane, self._rows, report)
        find_amax(lane, values, operation.format, operation.grid.address, report)


class CodesAmaxStripe(MatrixStripe[FindAmax]):
    """For one amax over all of a quantized matrix. It keeps no values, so it can be long."""

    prefers_cpu = requires_cpu = True
    _raising = threading.Lock()

    def _queue(self, lane: Lane, operation: FindAmax, report: int) -> None:
        assert isinstance(self._work.section.values, Decoded)
        self._scan(lane, self._work.section.values, report)

    def finish(self) -> list[Write]:
        grid = view(self._work.operation.grid.address, 4).cast("f")
        with self._raising:
            grid[0] = max(grid[0], Report.unpack(self._report).max_value)
        return super().finish()


class ScanCodesStripe(MatrixStripe[ScanCodes]):
    stops_on_fault = False

    def _queue(self, lane: Lane, operation: ScanCodes, report: int) -> None:
        self._scan(lane, operation.matrices[self._work.matrix], report)


class CompareCodesStripe(MatrixStripe[CompareCodes]):
    stops_on_fault = False

    def ranges(self) -> list[TensorRange]:
        actual = self._work.operation.actual[self._work.matrix]
        return [*super().ranges(), *actual.part_ranges(self._rows).values()]

    def _queue(self, lane: Lane, operation: CompareCodes, report: int) -> None:
        work, actual = self._work, operation.actual[self._work.matrix]
        expected = work.section.load(lane, self._rows, report)
        parts = read_parts(lane, actual, self._rows, work.tally.compared)
        format, rounding = actual.encoding.format, operation.rounding
        compare_codes(lane, expected, format, rounding, parts, operation.tolerance, report)


class CompareFloatsStripe(MatrixStripe[CompareFloats]):
    stops_on_fault, requires_cpu = False, True

    def ranges(self) -> list[TensorRange]:
        return super().ranges() + self._work.operation.actual[self._work.matrix].ranges(self._rows)

    def _queue(self, lane: Lane, operation: CompareFloats, report: int) -> None:
        work, rows = self._work, self._rows
        expected = work.section.load(lane, rows, report)
        actual = read_rows(lane, operation.actual[work.matrix], rows, work.tally.compared, report)
        compare_floats(lane.backend, expected, actual, report)
