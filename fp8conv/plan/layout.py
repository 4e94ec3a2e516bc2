"""Divides jobs among shards."""

import re
from collections import Counter

from fp8conv.errors import InputError
from fp8conv.plan.jobs import Job, Shard
from fp8conv.plan.repeats import repeated
from fp8conv.storage.locate import SUFFIX

# Writes to one file take turns, so a large model gets enough files to write in parallel.
FILES_WANTED = 16
MIN_DEFAULT_BYTES, MAX_DEFAULT_BYTES = 512_000_000, 5_000_000_000
MAX_JOBS = 10_000  # For each shard. It bounds the header, and the memory that an open shard needs.
MAX_UNWRITTEN_JOBS = 1_000  # Shards that make no files can be many, and so hold less.

_SIZE = re.compile(r"(?P<number>\d{1,15}(\.\d*)?)\s*(?P<prefix>([kmgt]i?)?)b?")
_PREFIXES = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
_PREFIXES |= {"ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}


def parse_size(size: int | str) -> int:
    """Bytes, from a number or from text such as `5GB`, `500 MB` or `1.5GiB`."""
    match = _SIZE.fullmatch(str(size).strip().lower())
    count = int(float(match["number"]) * _PREFIXES[match["prefix"]]) if match else 0
    if count < 1:
        raise InputError(f"--max-shard-size {size} is not a size; write it like 5GB or 500MiB")
    return count


def one_file(jobs: list[Job], name: str, metadata: dict[str, str]) -> Shard:
    return Shard(name=name, jobs=jobs, data_bytes=sum(_output_sizes(jobs)), metadata=metadata)


def numbered_shards(
    jobs: list[Job], stem: str, metadata: dict[str, str], max_shard_size: int | str | None
) -> list[Shard]:
    """Shards in the source's order. The result depends on the plan alone, never on the machine."""
    sizes = _output_sizes(jobs)
    if max_shard_size is None:
        limit = min(max(sum(sizes) // FILES_WANTED, MIN_DEFAULT_BYTES), MAX_DEFAULT_BYTES)
    else:
        limit = parse_size(max_shard_size)
    runs, shards = _runs(sizes, limit, MAX_JOBS), []
    for number, run in enumerate(runs, 1):
        numbering = f"-{number:05}-of-{len(runs):05}" if len(runs) > 1 else ""
        name, size = f"{stem}{numbering}{SUFFIX}", sum(sizes[run])
        shards.append(Shard(name=name, jobs=jobs[run], data_bytes=size, metadata=metadata))
    return shards


def unwritten_shards(jobs: list[Job]) -> list[Shard]:
    """Jobs that make no file, in shards small enough to spread over a cluster."""
    runs = _runs([job.source_bytes for job in jobs], MAX_DEFAULT_BYTES // 2, MAX_UNWRITTEN_JOBS)
    return [Shard(jobs=jobs[run]) for run in runs]


def _output_sizes(jobs: list[Job]) -> list[int]:
    """The bytes that each job writes. Raises if two outputs have the same name."""
    own = [job for job in jobs if not job.borrows_items]
    names = [output.name for job in own for item in job.items for output in item.outputs]
    if len(own) < len(jobs):  # A borrower's names can clash only with others in its module.
        weights = {name.rpartition(".")[0] + ".weight" for name in names}
        exposed = (job for job in jobs if job.borrows_items and job.sources[0].name in weights)
        names += [o.name for job in exposed for o in repeated(job, job.sources[0]).items[0].outputs]
    if len(set(names)) < len(names):
        raise InputError(
            f"the output would have two tensors named {Counter(names).most_common(1)[0][0]}; "
            "rename the source's, or keep that layer with a rule"
        )
    by_items = {
        id(job.items): sum([o.size for item in job.items for o in item.outputs]) for job in own
    }
    return [by_items[id(job.items)] for job in jobs]


def _runs(sizes: list[int], limit: int, max_jobs: int) -> list[slice]:
    """Cut a list into runs whose sizes stay within the limit, unless one item alone exceeds it."""
    runs, start, total = [], 0, 0
    for index, size in enumerate(sizes):
        is_full = total + size > limit or index - start >= max_jobs
        if is_full and index > start:
            runs.append(slice(start, index))
            start, total = index, 0
        total += size
    return [*runs, slice(start, len(sizes))]
