"""What a dry run lists: the manifest's entries, without checksums and error figures."""

from fp8conv.manifest.version1 import Entry, StoredTensor
from fp8conv.plan.jobs import Item, Job, Shard
from fp8conv.plan.plan import Plan

# An entry, and its tensors by the ends of their names.
_Example = tuple[Entry, list[tuple[str, StoredTensor]]]


def take_entries(plan: Plan) -> dict[str, Entry]:
    """This empties the plan of its jobs, so that the entries can reuse their memory."""
    entries: dict[str, Entry] = {}
    plan.conversion.jobs = []  # A single file's shard shares the old list.
    for shard in plan.shards:
        _add_entries(plan, shard, entries)
        shard.jobs.clear()
    return entries


def _add_entries(plan: Plan, shard: Shard, entries: dict[str, Entry]) -> None:
    examples: dict[int, _Example] = {}
    for job in shard.jobs:
        if not job.borrows_items:
            entries |= {item.name: plan.entry(shard, job, item, {}) for item in job.items}
            continue
        if id(job.items) not in examples:
            examples[id(job.items)] = _example(plan, shard, job.items[0])
        (example, leaves), name = examples[id(job.items)], job.sources[0].name
        stem, stored = name.removesuffix("weight"), {}
        for leaf, tensor in leaves:
            stored[name if leaf == "weight" else stem + leaf] = tensor
        entries[name] = Entry(example.shape, stored, example.scheme)


def _example(plan: Plan, shard: Shard, item: Item) -> _Example:
    entry, stem = plan.entry(shard, Job((), ()), item, {}), item.name.removesuffix("weight")
    return entry, [(name.removeprefix(stem), each) for name, each in entry.stored.items()]
