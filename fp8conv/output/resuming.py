"""Judges by content whether files written earlier still stand."""

import struct
from typing import NamedTuple

from zlib_ng.zlib_ng import crc32

from fp8conv.checkpoint.header import as_bytes
from fp8conv.manifest.version1 import FileRecord
from fp8conv.plan.jobs import Job, checksum_job
from fp8conv.runtime.executor import Executor, Progress
from fp8conv.storage.base import File, WritableStore


def source_checksum(read: dict[str, int]) -> int:
    """One number for what a job read: for a single whole tensor, its CRC-32."""
    if len(read) == 1:
        return next(iter(read.values()))
    return int(crc32(struct.pack(f"<{len(read)}I", *(read[name] for name in sorted(read)))))


class Expected(NamedTuple):
    job: Job
    source_crc32: int | None


def changed_source(
    executor: Executor, expected: list[Expected], progress: Progress | None
) -> str | None:
    """The first job whose source no longer has the expected checksum.

    An immutable file needs no reading, because its ETag or its commit is in the fingerprint.
    """
    unsure = [each for each in expected if not all(t.file.immutable for t in each.job.inputs)]
    results = executor.run_unwritten([each.job.reading_only() for each in unsure], progress)
    for each, result in zip(unsure, results, strict=True):
        if source_checksum(result.read) != each.source_crc32:
            return each.job.name
    return None


def intact_files(
    executor: Executor,
    store: WritableStore,
    records: dict[str, FileRecord],
    progress: Progress | None,
) -> dict[str, File]:
    """The files that are as recorded."""
    found = (store.file(name) for name in records)
    files = [file for file in found if file and file.size == records[file.name].size]
    results = executor.run_unwritten([checksum_job(as_bytes(f)) for f in files], progress)
    pairs = zip(files, results, strict=True)
    return {f.name: f for f, now in pairs if now.read[f.name] == records[f.name].crc32}
