"""The stripes of operations that take a tensor as bytes, whatever its shape."""

from zlib_ng.zlib_ng import crc32

from fp8conv._native import view
from fp8conv.architectures.names import may_hold_infinity
from fp8conv.checkpoint.header import Output, TensorRange
from fp8conv.kernels.floats import has_non_finite
from fp8conv.kernels.report import NON_FINITE, Report
from fp8conv.plan.operations import Checksum, Constant, Copy, TensorOperation
from fp8conv.runtime.batches import Stripe, Write
from fp8conv.runtime.lanes import Lane
from fp8conv.runtime.rows import data_error
from fp8conv.runtime.tally import StripeReport, Tally


class TensorStripe(Stripe):
    prefers_cpu = True

    def __init__(self, operation: TensorOperation, item: int, part: TensorRange, tally: Tally):
        self._operation, self._item, self._tally = operation, item, tally
        self._part = part
        self.progress_bytes = self.buffer_bytes = part.size

    def ranges(self) -> list[TensorRange]:
        return [self._part]

    def start(self, lane: Lane) -> None:
        self._address = lane.read(self._part, self._tally.read)

    def finish(self) -> list[Write]:
        operation, part = self._operation, self._part
        if isinstance(operation, Checksum):
            return []
        name, dtype = part.tensor.name, part.tensor.dtype
        is_bad = has_non_finite(self._address, part.size, dtype, may_hold_infinity(name))
        if isinstance(operation, Copy):
            if is_bad:
                raise data_error(Report(flags=NON_FINITE), name, dtype)
            return [Write(operation.output, part.start, view(self._address, part.size))]
        if is_bad:
            report = StripeReport(self._item, 0, part.start, Report(flags=NON_FINITE))
            self._tally.reports.append(report)
        return []


class PrecomputedStripe(Stripe):
    prefers_cpu = True
    progress_bytes = 0

    def __init__(self, output: Output, part: TensorRange, tally: Tally) -> None:
        self._output, self._part, self._tally = output, part, tally
        self.buffer_bytes = part.size

    def ranges(self) -> list[TensorRange]:
        return [self._part]

    def start(self, lane: Lane) -> None:
        self._address = lane.read(self._part, self._tally.written)

    def finish(self) -> list[Write]:
        part, piece = self._part, self._part.tensor
        offset = self._output.size - piece.bytes_after - piece.size + part.start
        return [Write(self._output, offset, view(self._address, part.size))]


class ConstantStripe(Stripe):
    prefers_cpu = True
    progress_bytes = buffer_bytes = 0

    def __init__(self, operation: Constant, tally: Tally) -> None:
        self._operation, self._tally = operation, tally

    def ranges(self) -> list[TensorRange]:
        return []

    def start(self, lane: Lane) -> None:
        pass

    def finish(self) -> list[Write]:
        data, name = self._operation.data, self._operation.output.name
        if not isinstance(data, bytes):
            data = data.read()
        self._tally.written.add(name, len(data), bytes_after=0, crc=crc32(data))
        return [Write(self._operation.output, 0, data)]
