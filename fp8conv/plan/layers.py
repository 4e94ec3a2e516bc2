"""Sums up the decisions, as a target needs them for its config."""

from collections import defaultdict

from fp8conv.architectures import experts
from fp8conv.architectures.families import Family
from fp8conv.architectures.names import LM_HEAD, is_in_plain_decoder, leaf_of
from fp8conv.architectures.parallel import LayerKind
from fp8conv.architectures.roles import Role
from fp8conv.dialects.base import Layers
from fp8conv.plan.decisions import Decision
from fp8conv.plan.selection import model_dtype
from fp8conv.recipes.recipe import LayerScheme


def splits_stacks(decisions: list[Decision], family: Family) -> bool:
    """Loaders take one form for all of a model's experts, so kept stacks are split as well."""
    if family.stays_stacked:
        return False
    return family.always_split or any(d.is_stack and d.scheme for d in decisions)


def is_split(decision: Decision, stacks_are_split: bool) -> bool:
    return stacks_are_split and decision.is_stack and decision.role is Role.LINEAR


def layers_of(decisions: list[Decision], family: Family, has_modules_json: bool) -> Layers:
    stacks_are_split = splits_stacks(decisions, family)
    quantized: dict[LayerScheme, list[str]] = defaultdict(list)
    kept, moved, kept_stacks = [], [], []
    for decision in decisions:
        role, modules = decision.role, [decision.module]
        if is_split(decision, stacks_are_split):
            modules = experts.all_single_modules(decision.weight)
        elif not decision.scheme and (decision.is_stack or role is Role.OTHER_STACK):
            # Engines build one module for all of a layer's experts, and name its parts variously.
            parent = decision.module.rpartition(".")[0].removesuffix(".experts")
            modules.append(f"{parent}.experts")
            kept_stacks.append(f"{parent}.experts.")
        if decision.scheme:
            quantized[decision.scheme] += modules
            continue
        if role.listed:
            kept += modules
        if (role.listed and role.moved) or family.renames.of(decision.module):
            moved += modules

    present = set(family.heads).intersection(decision.module for decision in decisions)
    tied_heads = [head for head in family.heads if head not in present]
    moved += tied_heads
    if kept_stacks and not any(d.scheme and experts.is_expert(d.module) for d in decisions):
        kept_stacks = ["experts."]
    if all(is_in_plain_decoder(modules[0]) for modules in quantized.values()):
        # The head of a plain language model has no prefix that a loader could change.
        moved = [module for module in moved if module != LM_HEAD]
    return Layers(
        family=family,
        quantized=quantized,
        kept=list(dict.fromkeys(kept + tied_heads)),
        moved=moved,
        kept_stacks=kept_stacks,
        kv_scales=None,
        dtype=model_dtype(decisions),
        is_called_in_parts=_is_called_in_parts(family, has_modules_json),
    )


def layer_kinds(decisions: list[Decision]) -> list[LayerKind]:
    examples = {(leaf_of(d.module), d.weight.shape, d.scheme): d for d in decisions if d.scheme}
    kinds = []
    for (leaf, _, scheme), decision in examples.items():
        if decision.is_stack:
            leaf = leaf_of(experts.single_modules(decision.weight, 0)[0])
        kinds.append(LayerKind(leaf, decision.size, scheme.format.group))
    return kinds


def _is_called_in_parts(family: Family, has_modules_json: bool) -> bool:
    """`generate` calls an encoder first, and sentence-transformers calls `forward` directly."""
    settings = family.settings
    if settings.number("vocab_size") is None:  # It is not a model of text.
        return False
    only_encodes = bool(settings.architecture) and not settings.generates
    return settings.is_encoder_decoder or only_encodes or has_modules_json
