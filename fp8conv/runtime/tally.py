"""What a job's stripes have read, written and measured."""

from msgspec import Struct

from fp8conv.kernels.report import Report
from fp8conv.plan.jobs import Job
from fp8conv.plan.operations import Copy
from fp8conv.runtime.checksums import Checksums


class JobResult(Struct, gc=False):
    """The checksums are by tensor name."""

    read: dict[str, int]
    compared: dict[str, int]  # Of the tensors that were measured against those in `read`.
    written: dict[str, int]
    reports: list[Report]  # One for each item.


class StripeReport(Struct, order=True, gc=False):
    item: int
    matrix: int
    start: int
    report: Report


class Tally:
    __slots__ = ("compared", "first_passes", "read", "reports", "written")

    def __init__(self) -> None:
        self.read, self.compared, self.written = Checksums(), Checksums(), Checksums()
        self.reports: list[StripeReport] = []
        self.first_passes: dict[str, Tally] = {}  # Of each job that it shares a scale with.

    def result(self, job: Job) -> JobResult:
        reports: dict[int, Report] = {}
        for each in sorted(self.reports):  # Sums of floats repeat only if their order does.
            if each.item in reports:
                reports[each.item].add(each.report)
            else:
                reports[each.item] = each.report
        read = self.read.totals()
        is_copy = isinstance(job.items[0].operations[0], Copy)
        written = read if is_copy else self.written.totals()
        in_order = [reports.get(item) or Report() for item in range(len(job.items))]
        return JobResult(read, self.compared.totals(), written, in_order)
