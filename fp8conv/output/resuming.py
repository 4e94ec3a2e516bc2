"""Judges by content whether files written earlier still stand."""

import struct

from zlib_ng.zlib_ng import crc32

from fp8conv.checkpoint.header import as_bytes
from fp8conv.checkpoint.manifest import FileRecord
from fp8conv.engine.machines import run_unwritten
from fp8conv.engine.pipeline import Engine, Progress
from fp8conv.planning.plan import Job, checksum_job
from fp8conv.storage.base import File, WritableStore


def source_checksum(read: dict[str, int]) -> int:
    """One number for what a job read: for a single whole tensor, its CRC-32."""
    if len(read) == 1:
        return next(iter(read.values()))
    return int(crc32(struct.pack(f"<{len(read)}I", *(read[name] for name in sorted(read)))))


def changed_source(
    engine: Engine, expected: list[tuple[Job, int | None]], progress: Progress | None
) -> str | None:
    """The first job whose source no longer has the expected checksum. An immutable file needs no
    reading: its ETag or its commit is in the fingerprint."""
    unsure = [(job, crc) for job, crc in expected if not all(t.file.immutable for t in job.inputs)]
    results = run_unwritten(engine, [job.reading_only() for job, _ in unsure], progress)
    pairs = zip(unsure, results, strict=True)
    return next((job.name for (job, crc), now in pairs if source_checksum(now.read) != crc), None)


def intact_files(
    engine: Engine, store: WritableStore, records: dict[str, FileRecord], progress: Progress | None
) -> dict[str, File]:
    """The files that are as recorded."""
    found = (store.file(name) for name in records)
    files = [file for file in found if file and file.size == records[file.name].size]
    results = run_unwritten(engine, [checksum_job(as_bytes(f)) for f in files], progress)
    pairs = zip(files, results, strict=True)
    return {f.name: f for f, now in pairs if now.read[f.name] == records[f.name].crc32}
