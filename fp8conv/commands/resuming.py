"""Judges by content whether files written earlier still stand."""

import struct

from zlib_ng.zlib_ng import crc32

from fp8conv.checkpoint.header import as_bytes
from fp8conv.checkpoint.manifest import FileRecord
from fp8conv.commands.machines import run_unwritten
from fp8conv.engine.pipeline import Engine, Progress
from fp8conv.planning.plan import Job, copy_job
from fp8conv.storage.base import WritableStore


def source_checksum(read: dict[str, int]) -> int:
    """One number for what a job read: for a single whole tensor, its CRC-32."""
    if len(read) == 1:
        return next(iter(read.values()))
    return int(crc32(struct.pack(f"<{len(read)}I", *(read[name] for name in sorted(read)))))


def changed_source(
    engine: Engine, expected: list[tuple[Job, int | None]], progress: Progress | None
) -> str | None:
    """The first job whose source no longer has the expected checksum. A remote source needs no
    reading: its ETags or its commit are in the fingerprint."""
    local = [(job, crc) for job, crc in expected if not job.inputs[0].file.store.remote]
    results = run_unwritten(engine, [job.reading_only() for job, _ in local], progress)
    pairs = zip(local, results, strict=True)
    return next((job.name for (job, crc), now in pairs if source_checksum(now.read) != crc), None)


def intact_files(
    engine: Engine, store: WritableStore, records: dict[str, FileRecord], progress: Progress | None
) -> set[str]:
    """The files that are as recorded. They are synced too, as their run may not have been."""
    found = (store.file(name) for name in records)
    files = [file for file in found if file and file.size == records[file.name].size]
    results = run_unwritten(engine, [copy_job(as_bytes(f), write=False) for f in files], progress)
    for file in files:
        store.secure(file.name)
    pairs = zip(files, results, strict=True)
    return {file.name for file, now in pairs if now.read[file.name] == records[file.name].crc32}
