"""Decides whether an earlier output is what a plan would write."""

from zlib_ng.zlib_ng import crc32

from fp8conv.manifest.version1 import FileRecord, Manifest
from fp8conv.output.records import finished_record
from fp8conv.output.resuming import Expected, changed_source
from fp8conv.plan.jobs import Shard
from fp8conv.plan.plan import Plan
from fp8conv.runtime.executor import Executor, Progress, ShardResult


def why_stale(
    old: Manifest, plan: Plan, fingerprint: str, executor: Executor, progress: Progress | None
) -> str | None:
    """How the output that `old` describes differs from the plan's, if it does."""
    if old.fingerprint != fingerprint:
        # Releases compute fingerprints differently, so the bytes may still be the same.
        is_same = not old.fit and _has_same_outline(old, plan)
        is_same = is_same and _has_same_bytes(old, plan, executor, progress)
        return None if is_same else "of another source, recipe or options"
    checksums = {name: entry.source_crc32 for name, entry in old.tensors.items()}
    checksums |= {name: record.crc32 for name, record in old.files.items()}
    jobs = (job for shard in plan.shards + plan.side_files for job in shard.jobs)
    expected = [Expected(job, checksums.get(job.name)) for job in jobs]
    if name := changed_source(executor, expected, progress):
        return f"made before the source's {name} changed"
    return None


def _has_same_outline(old: Manifest, plan: Plan) -> bool:
    """Whether all is the same that can be told without reading a tensor."""
    same_request = old.recipe == plan.recipe and old.dtype == plan.conversion.dtype
    if not same_request or old.source.revision != plan.source.store.revision:
        return False
    documents, files = plan.documents(), plan.shards + plan.side_files
    if old.files.keys() != documents.keys() | {file.name for file in files}:
        return False
    for name, data in documents.items():
        if old.files[name] != FileRecord(len(data), crc32(data)):
            return False
    return all(old.files[file.name].size == file.layout().size for file in files)


def _has_same_bytes(
    old: Manifest, plan: Plan, executor: Executor, progress: Progress | None
) -> bool:
    """Convert again without writing, and compare the checksums."""
    differing = []

    def compare(shard: Shard, result: ShardResult) -> None:
        record = finished_record(plan, shard, result)
        if record.file != old.files[shard.name]:
            differing.append(shard.name)
        for name, entry in record.entries.items():
            if name not in old.tensors or entry.source_crc32 != old.tensors[name].source_crc32:
                differing.append(name)

    files = plan.shards + plan.side_files
    executor.prepare(files, None)
    executor.run(files, None, compare, progress)
    return not differing
