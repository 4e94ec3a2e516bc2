"""Adds to renames.json the names that the installed transformers gives to a checkpoint's layers.

Run it once with each release of transformers that matters; it only ever adds. Its arguments are
the model types to look at; by default, all.
"""

import json
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from architectures import Saved, classes_of, saved_tensors, skeleton
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.models.auto import modeling_auto

import fp8conv

TABLE = Path(fp8conv.__file__).with_name("architectures") / "renames.json"
ALL_HEADS = [
    table
    for name, table in vars(modeling_auto).items()
    if name.startswith("MODEL_") and name.endswith("MAPPING_NAMES")
]
Renames = dict[str, set[str]]


def renamed(key: str, transforms: list[Any]) -> str:
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    return str(rename_source_key(key, renamings, converters)[0])


def other_parts(name: str, transforms: list[Any]) -> Iterator[str]:
    """A tensor that is split is renamed to its first part. These are the names of the others."""
    for transform in transforms:
        first, *others = transform.target_patterns
        if first in name:
            yield from (name.replace(first, other) for other in others)


def linear_layers(model: Any, saved: dict[str, Saved]) -> Iterator[tuple[str, str]]:
    """Each linear layer's name in a checkpoint, and its name in memory."""
    modules = model.named_modules(remove_duplicate=False)
    weights = {f"{name}.weight" for name, module in modules if isinstance(module, torch.nn.Linear)}
    loading = get_model_conversion_mapping(model, add_legacy=False)
    pairs = {(key, each.name_in_memory or renamed(key, loading)) for key, each in saved.items()}
    split = {(old, new) for old, new in pairs if saved[old].name_in_memory is None}
    pairs |= {(old, part) for old, new in split for part in other_parts(new, loading)}
    for old, new in pairs:
        if new in weights and ".experts." not in new:
            yield old.removesuffix(".weight"), new.removesuffix(".weight")


def with_placeholders(old: str, new: str) -> tuple[str, str]:
    """Both names, with # for the leading layer numbers on which they agree."""
    names = [old.split("."), new.split(".")]
    places = [[i for i, part in enumerate(name) if part.isdigit()] for name in names]
    for i, j in zip(*places, strict=False):
        if names[0][i] != names[1][j]:
            break
        names[0][i] = names[1][j] = "#"
    return ".".join(names[0]), ".".join(names[1])


def renames_of(model: Any) -> Renames:
    """A stack of layers that only moves gets one entry: its prefix, which ends in a dot."""
    stacks = defaultdict(set)
    for old, new in linear_layers(model, saved_tensors(model)):
        old, new = with_placeholders(old, new)
        stacks[old.partition("#")[0]].add((old, new))
    found: Renames = defaultdict(set)
    for prefix, pairs in stacks.items():
        new_prefixes = {new.partition("#")[0] for _, new in pairs}
        same_tails = all(old.partition("#")[2] == new.partition("#")[2] for old, new in pairs)
        if same_tails and len(new_prefixes) == 1:
            pairs = {(prefix, new_prefixes.pop())}
        for old, new in pairs:
            if old != new:
                found[old].add(new)
    return found


def main() -> None:
    table = json.loads(TABLE.read_text())
    for model_type in sys.argv[1:] or sorted({name for head in ALL_HEADS for name in head}):
        for model_class in classes_of(model_type, ALL_HEADS):
            model = skeleton(model_type, model_class)
            if model is None:
                continue
            if not get_model_conversion_mapping(model, add_legacy=False):
                continue
            for old, new in renames_of(model).items():
                known = table.setdefault(model_type, {})
                known[old] = sorted({*known.get(old, ()), *new})
    lines = [
        f"{json.dumps(key)}: {json.dumps(table[key], sort_keys=True)}" for key in sorted(table)
    ]
    TABLE.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
