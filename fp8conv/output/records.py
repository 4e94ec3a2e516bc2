"""Turns the result of a shard into the record from which the manifest is made."""

from fp8conv.manifest.version1 import FileRecord
from fp8conv.output.resuming import source_checksum
from fp8conv.output.work_folder import Finished
from fp8conv.plan.jobs import Shard
from fp8conv.plan.plan import Plan
from fp8conv.runtime.executor import ShardResult


def finished_record(plan: Plan, shard: Shard, result: ShardResult) -> Finished:
    sources = {name: source_checksum(read) for name, read in result.amax_sources.items()}
    entries = {}
    for job, done in zip(shard.jobs, result.jobs, strict=True):
        checksum = source_checksum(done.read)
        if sources.setdefault(job.name, checksum) != checksum:  # Its first pass read other bytes.
            raise job.inputs[0].file.changed()
        if shard.metadata is None:
            continue  # It is a side file, which has no tensors.
        for item, report in zip(job.items, done.reports, strict=True):
            error = item.error or report.figures() if item.scheme else None
            entries[item.name] = plan.entry(shard, job, item, done.written, checksum, error)
    return Finished(FileRecord(result.size, result.crc32), entries, sources)
