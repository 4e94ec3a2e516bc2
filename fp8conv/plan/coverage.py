"""Refuses a conversion that would leave most of a model as it is."""

import math
from collections import Counter

from fp8conv.architectures.names import fold, is_in_repeated_layer, leaf_of
from fp8conv.architectures.roles import Role
from fp8conv.errors import InputError
from fp8conv.plan.decisions import Decision

MAX_KEPT_SHARE = 0.5


def repeated_matrices(decisions: list[Decision]) -> list[Decision]:
    """A model's bulk. Towers are not counted, as some engines take them only unquantized."""
    return [d for d in decisions if d.role.is_core and (d.scheme or is_in_repeated_layer(d.module))]


def count_values(decisions: list[Decision]) -> int:
    return sum([math.prod(decision.weight.shape) for decision in decisions])


def require_most_quantized(decisions: list[Decision]) -> None:
    """What the recipe's own rules keep is what its author wants."""
    kept = repeated_matrices(
        [d for d in decisions if not d.scheme and not (d.rule and d.rule.keep)]
    )
    share = count_values(kept) / count_values(repeated_matrices(decisions)) if kept else 0
    if share <= MAX_KEPT_SHARE:
        return
    largest = _examples(kept)[0]
    tail = ".".join(fold(largest.module).split(".")[-2:]).replace("#", "*")
    pattern = "**.experts.**" if ".experts." in largest.module else f"**.{tail}"
    remedy = (
        f"to convert only the rest, add rules: [{{match: '{pattern}', keep: true}}] to a recipe"
    )
    if largest.role is Role.INTERLEAVED_STACK:
        remedy = f"use -r mxfp4 or, {remedy}"
    elif largest.role.loadable and largest.role is not Role.LINEAR:
        remedy = f"if your loader takes it, add rules: [{{match: '{pattern}'}}] or, {remedy}"
    raise InputError(
        f"{share:.0%} of the repeated layers' weights would stay unquantized ({largest.module}: "
        f"{largest.kept}); {remedy}"
    )


def nothing_to_quantize(decisions: list[Decision]) -> InputError:
    reasons = "; ".join(f"{each.module}: {each.kept}" for each in _examples(decisions)[:3])
    leaf = leaf_of(next((d.module for d in decisions if d.role is Role.UNKNOWN), "NAME"))
    return InputError(
        f"nothing to quantize: every tensor is kept ({reasons or 'there are none'}). To quantize "
        f"a linear layer that fp8conv does not know, add rules: [{{match: '**.{leaf}'}}] to a "
        "recipe; with --target raw, a rule can take any matrix"
    )


def _examples(kept: list[Decision]) -> list[Decision]:
    """One weight for each reason to keep it, with the reason that keeps the most first."""
    sizes: Counter[str | None] = Counter()
    examples: dict[str | None, Decision] = {}
    for decision in kept:
        sizes[decision.kept] += math.prod(decision.weight.shape)
        examples.setdefault(decision.kept, decision)
    return [examples[reason] for reason, _ in sizes.most_common()]
