"""Decides each weight's fate from the family table, the recipe's rules and what loaders take.

It runs once for a conversion, whether that writes codes, rounded values or scales.
"""

from collections import Counter, defaultdict

from msgspec.structs import replace

from fp8conv.architectures.experts import is_expert
from fp8conv.architectures.families import Family
from fp8conv.architectures.roles import Role
from fp8conv.checkpoint.weights import Weight
from fp8conv.dialects import TARGETS
from fp8conv.dialects.base import Target
from fp8conv.errors import InputError
from fp8conv.plan.coverage import nothing_to_quantize, require_most_quantized
from fp8conv.plan.decisions import Decision, default_decisions, distinct, fusion_error
from fp8conv.plan.rules import apply_rules
from fp8conv.recipes.recipe import Recipe

MAX_UNFIT_SHARE = 0.5


def select(
    weights: dict[str, Weight], family: Family, recipe: Recipe, target: Target
) -> list[Decision]:
    decisions = requested_decisions(weights, family, recipe, target)
    selection = _Selection(decisions, family, target)
    selection.orient_stacks(weights)
    selection.unify_fused_layers()
    examples = distinct(decisions)
    reason = unsupported_reason(examples, target)
    if reason is None:
        selection.keep_unfit_layers(examples)
        _require_rules_have_effect(decisions)
    elif recipe.output == "quantized":  # Rounded values and scales alone may be of any scheme.
        alike = (other for other in TARGETS.values() if other.quantizes is Role.LINEAR)
        able = [other.name for other in alike if not unsupported_reason(examples, other)]
        remedy = f"--target {able[0]} can" if able else "change the scheme"
        raise InputError(f"{reason}; {remedy}")
    if not any(decision.scheme for decision in decisions):
        raise nothing_to_quantize(decisions)
    if target.quantizes is Role.LINEAR:
        require_most_quantized(decisions)
    selection.adapt_to_renaming()
    return decisions


def requested_decisions(
    weights: dict[str, Weight], family: Family, recipe: Recipe, target: Target
) -> list[Decision]:
    """What the recipe asks for, before the limits of loaders."""
    decisions = default_decisions(weights, family, recipe.layer_scheme(), target)
    return apply_rules(decisions, family, recipe, target) if recipe.rules else decisions


def model_dtype(decisions: list[Decision]) -> str:
    """The type that most of the quantized weights have."""
    counts = Counter(decision.weight.plain_dtype for decision in decisions if decision.scheme)
    return counts.most_common(1)[0][0]


class _Selection:
    """Each method revises the list of decisions in place."""

    def __init__(self, decisions: list[Decision], family: Family, target: Target) -> None:
        self._decisions, self._family, self._target = decisions, family, target
        self._fusions: dict[str, list[int]] = defaultdict(list)
        if target.for_engines:
            for index, decision in enumerate(decisions):
                if decision.fusion:
                    self._fusions[decision.fusion].append(index)

    def orient_stacks(self, weights: dict[str, Weight]) -> None:
        for index, decision in enumerate(self._decisions):
            if decision.is_stack and decision.scheme:
                is_transposed = self._family.is_stack_transposed(decision.weight, weights)
                self._decisions[index] = replace(decision, is_transposed=is_transposed)

    def unify_fused_layers(self) -> None:
        """Keep the layers that are fused with one that must be kept. Refuse any other mixture."""
        for indexes in self._fusions.values():
            members = [self._decisions[index] for index in indexes]
            if len({member.scheme for member in members}) == 1:
                continue
            fragile = [member for member in members if member.role is not Role.LINEAR]
            if not fragile or any(member.scheme for member in fragile):
                fates = {str(member.scheme or "kept"): member.module for member in members}
                how = " and ".join(f"{module} is {fate}" for fate, module in fates.items())
                raise fusion_error([member.module for member in members], how)
            for index, member in zip(indexes, members, strict=True):
                if member.role is Role.LINEAR:
                    reason = f"fused with a layer that is kept: {fragile[0].kept}"
                    self._decisions[index] = member.keep(reason)

    def keep_unfit_layers(self, examples: list[Decision]) -> None:
        """Keep the layers that loaders cannot take in their scheme, unless that is most of them."""
        decisions, target = self._decisions, self._target
        if target.for_engines and self._family.limits_groups:
            for index, decision in enumerate(decisions):
                if decision.scheme:
                    group = decision.scheme.format.weight_group
                    if reason := self._family.unsupported_group_reason(decision.module, group):
                        self._keep_with_fused_layers(index, reason)

        if not any(map(self._unfit_reason, examples)):
            return
        selected_bytes, example = _quantized_bytes(decisions), None
        for index, decision in enumerate(decisions):
            if reason := self._unfit_reason(decision):
                example = example or f"{decision.module} is {list(decision.size)}, and {reason}"
                self._keep_with_fused_layers(index, reason)
        unfit_share = 1 - _quantized_bytes(decisions) / selected_bytes if example else 0
        if unfit_share > MAX_UNFIT_SHARE:
            raise InputError(
                f"loaders cannot take {unfit_share:.0%} of this model's linear weights in this "
                f"scheme ({example}); use -r {target.any_shape_recipe}, which takes any shape"
            )

    def _unfit_reason(self, decision: Decision) -> str | None:
        if decision.scheme is None:
            return None
        format = decision.scheme.format
        return self._target.unsupported_shape_reason(decision.module, format, decision.size)

    def _keep_with_fused_layers(self, index: int, reason: str) -> None:
        decisions = self._decisions
        for other in self._fusions.get(decisions[index].fusion or "", ()):
            if scheme := decisions[other].scheme:
                why = f"fused with a layer that loaders cannot take as {scheme}"
                decisions[other] = decisions[other].keep(why)
        decisions[index] = decisions[index].keep(f"loaders cannot take it: {reason}")

    def adapt_to_renaming(self) -> None:
        decisions, renames = self._decisions, self._family.renames
        if not renames or not any(d.scheme and renames.of(d.module) for d in decisions):
            return
        dtype = model_dtype(decisions)
        schemes = {decision.scheme for decision in decisions if decision.scheme}
        adapted = {s: self._target.scheme_for_renamed_layers(s, dtype) for s in schemes}
        for index, decision in enumerate(decisions):
            if decision.scheme:
                decisions[index] = replace(decision, scheme=adapted[decision.scheme])


def _quantized_bytes(decisions: list[Decision]) -> int:
    return sum([decision.weight.tensor.size for decision in decisions if decision.scheme])


def unsupported_reason(decisions: list[Decision], target: Target) -> str | None:
    """Why the target cannot express one of the schemes, if it cannot."""
    uses = dict.fromkeys((d.scheme, is_expert(d.module)) for d in decisions if d.scheme)
    for scheme, for_experts in uses:
        if reason := target.unsupported_reason(scheme, for_experts):
            return f"target {target.name} cannot write {scheme}: {reason}"
    schemes = dict.fromkeys(scheme for scheme, _ in uses)
    if reason := target.unsupported_mixture_reason(schemes):
        return f"target {target.name} cannot mix {' and '.join(map(str, schemes))}: {reason}"
    return None


def _require_rules_have_effect(decisions: list[Decision]) -> None:
    effective = {decision.rule for decision in decisions if decision.rule and decision.scheme}
    for decision in decisions:
        if decision.rule and not decision.rule.keep and decision.rule not in effective:
            raise InputError(
                f"the rule for {decision.rule} has no effect, as its scheme fits none of "
                f"its layers ({decision.module} is {list(decision.size)}; {decision.kept}); choose "
                "another scheme, or write keep: true"
            )
