"""Holds families.yaml and renames.json against the tables of vLLM and of transformers.

engine_tables.py [VLLM_SOURCE] prints each disagreement. `vllm_check/run --source` gives its path.
"""

import ast
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from architectures import MODEL_TYPES, Saved, saved_tensors, skeleton
from renames import linear_layers
from transformers.conversion_mapping import get_model_conversion_mapping

from fp8conv.architectures.experts import DOWN
from fp8conv.architectures.families import Family, table
from fp8conv.architectures.names import fold, leaf_of
from fp8conv.architectures.roles import Role

# vLLM fuses these only in towers and indexers, which are kept whole.
KEPT_WHOLE = [
    {"gate_proj", "dense_h_to_4h"},
    {"fc1", "fc3"},
    {"wk", "weights_proj"},
    {"wkv", "wgate"},
]


def packed_modules(file: Path) -> Iterator[frozenset[str]]:
    """Each list of names in any assignment to a `packed_modules_mapping`."""
    for node in ast.walk(ast.parse(file.read_bytes())):
        if not isinstance(node, ast.Assign | ast.AnnAssign) or node.value is None:
            continue
        target = node.targets[0] if isinstance(node, ast.Assign) else node.target
        if "packed_modules_mapping" not in ast.unparse(target).lower():
            continue
        for inner in ast.walk(node.value):
            if isinstance(inner, ast.List):
                constants = (each for each in inner.elts if isinstance(each, ast.Constant))
                yield frozenset(leaf_of(str(each.value)) for each in constants)


def against_vllm(source: Path) -> Iterator[str]:
    """If vLLM fuses a layer that we quantize, we must know all the layers that it is fused with."""
    users = defaultdict(set)
    for folder in (source / "model_executor/models", source / "models"):
        for file in folder.rglob("*.py"):
            for group in packed_modules(file):
                users[group].add(file.relative_to(folder).parts[0].removesuffix(".py"))
    if not users:
        yield f"{source} has no models of vLLM's"
    ours = table()
    known = [*ours.fused, *(group for groups in ours.fused_in.values() for group in groups)]
    for group, models in users.items():
        if len(group) < 2 or group.isdisjoint(ours.linear) or group in KEPT_WHOLE:
            continue
        if not any(group.issubset(each) for each in known):
            yield f"{', '.join(sorted(models))}: vLLM fuses {sorted(group)}; add it to fused_in"


def against_transformers(model: Any, saved: dict[str, Saved]) -> Iterator[str]:
    family = Family(model.config.to_dict())
    for old, new in linear_layers(model, saved):
        role = family.layer_role(old)
        if new not in (old, *family.renames.of(old)):
            yield f"{fold(old)} becomes {fold(new)}; run scripts/renames.py"
        is_split = f"{old}.weight" in saved and saved[f"{old}.weight"].name_in_memory is None
        if is_split and role is Role.LINEAR and not family.is_split_on_loading(old):
            yield f"{fold(old)} is split or merged on loading; add it to split"

    if family.stack_forms and any(name.endswith(DOWN) for name in model.state_dict()):
        transforms = get_model_conversion_mapping(model, add_legacy=False)
        patterns = (pattern for each in transforms for pattern in each.source_patterns)
        merges = any("experts.*.down_proj" in pattern for pattern in patterns)
        has_own_rule = family.always_split or family.has_interleaved_experts
        if not merges and not family.never_split and not has_own_rule:
            yield "transformers cannot load its experts one by one; add it to never_split"


def main() -> int:
    found = list(against_vllm(Path(sys.argv[1]))) if sys.argv[1:] else []
    for model_type in MODEL_TYPES:
        if (model := skeleton(model_type)) is not None:
            texts = set(against_transformers(model, saved_tensors(model)))
            found += [f"{model_type}: {text}" for text in sorted(texts)]
    print(*found, f"{len(found)} disagreements", sep="\n")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
