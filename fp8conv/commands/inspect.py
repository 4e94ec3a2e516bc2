"""inspect: what a checkpoint holds, from its headers and its manifest."""

from collections import Counter
from collections.abc import Mapping
from functools import cache

from msgspec import Struct

from fp8conv.architectures.families import Family
from fp8conv.architectures.names import fold
from fp8conv.checkpoint.header import byte_size
from fp8conv.checkpoint.source import Checkpoint, Problem
from fp8conv.commands.collector import paused_collector
from fp8conv.commands.results import Described, Worst, ranked
from fp8conv.dialects.base import UnreadableError
from fp8conv.dialects.reading import Contents, read_contents, unread_contents
from fp8conv.manifest.files import manifest_or_problem
from fp8conv.manifest.version1 import Entry, Manifest
from fp8conv.storage.locate import PathOrUrl


class Row(Struct):
    """Weights that differ only in the numbers of their names. `sqnr` is the worst of theirs."""

    name: str
    shape: tuple[int, ...]
    scheme: str | None
    kept: str | None
    count: int = 0
    size: int = 0
    sqnr: float | None = None


class Inspection(Struct, kw_only=True):
    path: str
    dialect: str
    revision: str | None
    has_manifest: bool
    shards: int
    bytes_by_dtype: dict[str, int]
    schemes: dict[str, int]
    kept: dict[str, int]
    activation_scales: int  # Static ones.
    kv_scales: int
    tensor_parallel: list[int] | None
    worst: list[Worst]
    rows: list[Row]
    problems: list[str]


def inspect(path: PathOrUrl, *, revision: str | None = None) -> Inspection:
    """Describe a checkpoint without reading its tensors."""
    with paused_collector():
        checkpoint = Checkpoint(path, revision)
        checkpoint.require_sound()
        try:
            contents = read_contents(checkpoint)
        except UnreadableError as error:
            contents = unread_contents(checkpoint, error.what)
            checkpoint.problems = [Problem(str(checkpoint), str(error))]
        manifest = manifest_or_problem(checkpoint)
        tensors = describe(contents, manifest, Family(checkpoint.config))
        rows, by_dtype = fold_rows(tensors), Counter[str]()
    for tensor in checkpoint.tensors.values():
        by_dtype[tensor.dtype] += tensor.size
    schemes, kept = Counter[str](), Counter[str]()
    for row in rows:
        if row.scheme:
            schemes[row.scheme] += row.count
        else:
            kept[row.kept or ""] += row.count
    return Inspection(
        path=str(checkpoint),
        dialect=contents.declaration.label,
        revision=checkpoint.store.revision,
        has_manifest=manifest is not None,
        shards=len(checkpoint.headers),
        bytes_by_dtype=dict(by_dtype.most_common()),
        schemes=dict(schemes.most_common()),
        kept=dict(kept.most_common()),
        activation_scales=len(contents.activation_scales()),
        kv_scales=len(contents.kv_scales()),
        tensor_parallel=manifest.tensor_parallel if manifest else None,
        worst=ranked(tensors)[:10],
        rows=rows,
        problems=[problem.text for problem in checkpoint.problems],
    )


def describe(contents: Contents, manifest: Manifest | None, family: Family) -> dict[str, Described]:
    """Without a manifest, the reason for keeping a weight is the one that we would have had."""
    tensors, entries, label = {}, manifest.tensors if manifest else {}, cache(str)
    for name, weight in contents.weights.items():
        described = Described(weight.shape, sum([tensor.size for tensor in weight.tensors]))
        if entry := entries.get(name):
            described.scheme, described.kept = entry.scheme, entry.kept
            described.error = entry.error
        elif weight.encoding:
            described.scheme = label(weight.encoding.format)
        else:
            reason = family.role_of(weight, contents.weights).reason
            described.kept = reason or "a linear layer, unquantized"
        tensors[name] = described
    return tensors


def describe_entries(entries: dict[str, Entry]) -> dict[str, Described]:
    """The same, from a manifest's entries alone."""
    return {
        name: Described(
            entry.shape,
            _stored_bytes(entry),
            entry.scheme,
            entry.kept,
            entry.error,
        )
        for name, entry in entries.items()
    }


def _stored_bytes(entry: Entry) -> int:
    return sum([byte_size(stored.dtype, stored.shape) for stored in entry.stored.values()])


def fold_rows(tensors: Mapping[str, Described | Entry]) -> list[Row]:
    rows: dict[tuple[object, ...], Row] = {}
    for name, tensor in tensors.items():
        folded = fold(name)
        key = folded, tensor.shape, tensor.scheme, tensor.kept
        row = rows.get(key)
        if row is None:
            row = rows[key] = Row(name, tensor.shape, tensor.scheme, tensor.kept)
        else:
            row.name = folded
        if isinstance(tensor, Described):
            row.size += tensor.size
        elif row.count and tensor.scheme:  # Our own entries of one scheme and shape have one size.
            row.size += row.size // row.count
        else:
            row.size += _stored_bytes(tensor)
        row.count += 1
        if tensor.error and tensor.error.sqnr is not None:
            row.sqnr = tensor.error.sqnr if row.sqnr is None else min(row.sqnr, tensor.error.sqnr)
    return list(rows.values())
