"""Gives each output tensor its file and its offset."""

import re
from collections import defaultdict

from fp8conv.checkpoint.files import INDEX_SUFFIX
from fp8conv.checkpoint.header import BITS
from fp8conv.errors import InputError
from fp8conv.planning.plan import Job, Shard
from fp8conv.storage.locate import SUFFIX

# Writes to one file take turns, so a large model gets enough files to write in parallel.
FILES_WANTED = 16
SMALLEST_DEFAULT, LARGEST_DEFAULT = 512_000_000, 5_000_000_000
MOST_JOBS = 10_000  # In a shard; bounds its header, and the memory that it needs while open.


def parse_size(size: int | str) -> int:
    """Bytes, from a number or from text such as `5GB`, `500 MB` or `1.5GiB`."""
    match = re.fullmatch(r"(\d{1,15}(?:\.\d*)?)\s*(?:([kmgt])(i?))?b?", str(size).strip().lower())
    if match:
        unit = (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " ")
        if (count := int(float(match[1]) * unit)) > 0:
            return count
    raise InputError(f"--max-shard-size {size} is not a size; write it like 5GB or 500MiB")


def lay_out(
    jobs: list[Job],
    stem: str,
    metadata: dict[str, str],
    max_shard_size: int | str | None,
    single_file: str | None,
) -> list[Shard]:
    """Shards in the source's order. The result depends on the plan alone, never on the machine."""
    sizes, names = [], set()
    for job in jobs:
        size = 0
        for product in job.products:
            for output in product.outputs:
                if output.name in names:
                    raise InputError(
                        f"the output would have two tensors named {output.name}; rename the "
                        "source's, or keep that layer with a rule"
                    )
                names.add(output.name)
                size += output.size
        sizes.append(size)
    limit = min(max(sum(sizes) // FILES_WANTED, SMALLEST_DEFAULT), LARGEST_DEFAULT)
    if max_shard_size is not None:
        limit = parse_size(max_shard_size)
        if single_file:
            raise InputError("--max-shard-size is for folders, and this output is one file")

    shards = [Shard("", [], 0, metadata)]
    for job, size in zip(jobs, sizes, strict=True):
        last = shards[-1]
        full = last.size + size > limit or len(last.jobs) >= MOST_JOBS
        if full and last.jobs and not single_file:
            shards.append(last := Shard("", [], 0, metadata))
        last.jobs.append(job)
        last.size += size
    for number, shard in enumerate(shards, 1):
        numbering = f"-{number:05}-of-{len(shards):05}" if len(shards) > 1 else ""
        shard.name = single_file or f"{stem}{numbering}{SUFFIX}"
        _place(shard)
    attach_sharers(shards)
    return shards


def index_name(stem: str) -> str:
    return stem + INDEX_SUFFIX


def _place(shard: Shard) -> None:
    """In job order, so that a file can be uploaded as it is made. Tensors whose size would put
    the next one out of alignment go last, widest type first."""
    offset, odd = 0, []
    for job in shard.jobs:
        for product in job.products:
            for output in product.outputs:
                if output.size % 8:
                    odd.append(output)
                else:
                    output.offset = offset
                    offset += output.size
    for output in sorted(odd, key=lambda output: -BITS[output.dtype]):
        output.offset = offset
        offset += output.size


def attach_sharers(shards: list[Shard]) -> None:
    sharers = defaultdict(list)
    for shard in shards:
        for job in shard.jobs:
            if share := job.products[0].share:
                sharers[share].append(job)
                shard.sharers[share] = sharers[share]


def unwritten(jobs: list[Job]) -> list[Shard]:
    """Jobs that only read, in shards of a size that spreads over a cluster."""
    shards, size = [Shard("", [])], 0
    for job in jobs:
        if size > LARGEST_DEFAULT // 2 or len(shards[-1].jobs) >= MOST_JOBS:
            shards.append(Shard("", []))
            size = 0
        shards[-1].jobs.append(job)
        size += sum(tensor.size for tensor in job.inputs)
    attach_sharers(shards)
    return shards
