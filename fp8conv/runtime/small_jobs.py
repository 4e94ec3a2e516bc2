"""Encodes a plain matrix that is no larger than a stripe, as most experts are.

Nothing has to be cut, or put together again. For many small tensors, that work would take several
times as long as the kernel.
"""

from typing import ClassVar

from fp8conv._native import view
from fp8conv.checkpoint.header import TensorRange
from fp8conv.kernels.codec import EncodeRequest, encode
from fp8conv.kernels.report import REPORT_BYTES, Report
from fp8conv.kernels.workspace import Matrix
from fp8conv.plan.jobs import Job
from fp8conv.plan.operations import Encode
from fp8conv.plan.repeats import lone_encoding
from fp8conv.plan.values import Stored
from fp8conv.runtime.batches import Stripe, Write
from fp8conv.runtime.lanes import Lane
from fp8conv.runtime.memory import ALIGNMENT
from fp8conv.runtime.rows import data_error
from fp8conv.runtime.tally import JobResult, Tally


class SmallJob(Stripe):
    """It is its job's only stripe, and its tally too."""

    first_passes: ClassVar[dict[str, Tally]] = {}

    def __init__(self, name: str, operation: Encode, values: Stored) -> None:
        self._name, self._operation, self._values = name, operation, values
        self.progress_bytes = self.buffer_bytes = values.tensor.size

    def ranges(self) -> list[TensorRange]:
        return [TensorRange(self._values.tensor, 0, self.buffer_bytes)]

    def start(self, lane: Lane) -> None:
        operation, values, tensor = self._operation, self._values, self._values.tensor
        host = lane.fetch(tensor.file, tensor.offset, tensor.size)
        self._crcs: list[int] = []  # The source's, and then each output's.
        receive = self._crcs.append
        lane.checksum(view(host, tensor.size), receive, is_result=False)
        # The report and the parts lie together, and come back from a GPU in one copy.
        size = ALIGNMENT
        for output in operation.outputs.values():
            size += output.size + -output.size % ALIGNMENT
        report = lane.scratch(size)
        lane.backend.zero(report, REPORT_BYTES)
        parts, address = {}, report + ALIGNMENT
        for part, output in operation.outputs.items():
            parts[part] = address
            address += output.size + -output.size % ALIGNMENT
        matrix = Matrix(lane.upload(host, tensor.size), values.rows, values.cols, values.dtype)
        encode(lane, EncodeRequest(matrix, operation.format, operation.method, parts, report))
        self._made = made = lane.download(report, size)
        self._writes = []
        for part, output in operation.outputs.items():
            data = made[parts[part] - report :][: output.size]
            lane.checksum(data, receive, is_result=True)
            self._writes.append(Write(output, 0, data))

    def finish(self) -> list[Write]:
        report, writes = Report.unpack(self._made), self._writes
        if report.flags:
            raise data_error(report, self._name, self._operation.outputs["codes"].dtype)
        read, *crcs = self._crcs
        written = {write.output.name: crc for write, crc in zip(writes, crcs, strict=True)}
        self._result = JobResult({self._values.tensor.name: read}, {}, written, [report])
        del self._made, self._writes, self._crcs  # The job lives until its shard is finished.
        return writes

    def result(self, job: Job) -> JobResult:
        return self._result


def small_job(job: Job, stripe_bytes: int) -> SmallJob | None:
    found = lone_encoding(job) if job.source_bytes <= stripe_bytes else None
    if found is None:
        return None
    operation, values = found
    is_whole = "codes" in operation.outputs and not values.tensor.bytes_after
    return SmallJob(job.name, operation, values) if is_whole else None
