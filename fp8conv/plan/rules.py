"""Applies a recipe's rules. The first rule that matches a module decides it."""

import re
from collections import Counter, defaultdict
from functools import cache, cached_property

from msgspec.structs import replace

from fp8conv.architectures import experts
from fp8conv.architectures.families import Family
from fp8conv.architectures.names import leaf_of, place_in_stack
from fp8conv.architectures.roles import Role
from fp8conv.dialects.base import Target
from fp8conv.errors import InputError, nearest_words, some
from fp8conv.plan.decisions import Decision, fusion_error
from fp8conv.recipes.patterns import LayerRanges, Pattern
from fp8conv.recipes.recipe import Recipe, Rule

_MAX_COMPARED_NAMES = 2000


def apply_rules(
    decisions: list[Decision], family: Family, recipe: Recipe, target: Target
) -> list[Decision]:
    rules = _Rules(decisions, family, recipe, target)
    for rule in recipe.rules:
        rules.apply(rule)
    return rules.decisions


class _Rules:
    def __init__(
        self, decisions: list[Decision], family: Family, recipe: Recipe, target: Target
    ) -> None:
        self.decisions = list(decisions)
        self._family, self._target, self._scheme_of = family, target, cache(recipe.layer_scheme)
        self._deciding_rule: dict[int, Rule] = {}
        self._indexes: dict[str, list[int]] = defaultdict(list)
        for index, decision in enumerate(decisions):
            for name in _names(decision):
                self._indexes[name].append(index)

    def apply(self, rule: Rule) -> None:
        """Each pattern of a list must match, and opts in what it would as a rule by itself."""
        names_by_pattern = {text: self._matching_names(text, rule) for text in rule.patterns}
        all_names = {name for names in names_by_pattern.values() for name in names}
        for text, names in names_by_pattern.items():
            hits = dict.fromkeys(index for name in names for index in self._indexes[name])
            linear = [i for i in hits if self.decisions[i].role is self._target.quantizes]
            _require_not_shadowed(rule, linear or list(hits), self._deciding_rule)
            undecided = [index for index in hits if index not in self._deciding_rule]
            for index in undecided:
                _require_whole(self.decisions[index], rule, all_names)
                self._decide(index, rule, text, aimed=not linear)
            if not rule.keep and not linear:
                _require_some_opted_in(rule, [self.decisions[i] for i in undecided], self._target)

    def _matching_names(self, text: str, rule: Rule) -> list[str]:
        pattern, indexes = Pattern(text), self._indexes
        names = (
            list(filter(pattern.matches, indexes)) if "*" in text else [*{text} & indexes.keys()]
        )
        # A tied head has no tensor, and yet it makes sense to ask for it to be kept.
        if not names and not (rule.keep and any(map(pattern.matches, self._family.heads))):
            raise _unmatched_error(text, [decision.module for decision in self.decisions])
        return (
            names if rule.layers is None else self._in_layers(names, LayerRanges(rule.layers), rule)
        )

    def _in_layers(self, names: list[str], ranges: LayerRanges, rule: Rule) -> list[str]:
        counts = self._layer_counts
        places = {name: place for name in names if (place := place_in_stack(name))}
        most = max((max(counts[stack], n + 1) for stack, n in places.values()), default=0)
        found = [name for name, (stack, n) in places.items() if ranges.has(n, counts[stack])]
        if not found or not ranges.all_lie_among(most):
            there = f"numbered from 0 to {most - 1}" if most else "not numbered"
            raise InputError(
                f"the rule for {rule} names layers that are not there, as those that it matches "
                f"are {there}; correct the rule"
            )
        return found

    @cached_property
    def _layer_counts(self) -> dict[str, int]:
        """For each stack. Those for multi-token prediction follow the last, and do not count."""
        settings, counts = self._family.settings, Counter[str]()
        declared = (
            None if settings.is_encoder_decoder else settings.language_number("num_hidden_layers")
        )
        for decision in self.decisions:
            if place := place_in_stack(decision.module):
                stack, count = place[0], place[1] + 1
                if declared and self._family.layer_role(f"{stack}.0.q_proj") is not Role.TOWER:
                    count = min(count, declared)
                counts[stack] = max(counts[stack], count)
        return counts

    def _decide(self, index: int, rule: Rule, pattern: str, aimed: bool) -> None:
        decision, target = self.decisions[index], self._target
        if rule.keep:
            reason = decision.kept or f"the rule for {rule}"
            decision = replace(decision.keep(reason), rule=rule)
        elif _is_opted_in(decision, pattern, target, aimed):
            is_stack = decision.is_stack and decision.role is target.quantizes
            scheme = self._scheme_of(rule)
            decision = replace(decision, scheme=scheme, kept=None, rule=rule, is_stack=is_stack)
        self.decisions[index], self._deciding_rule[index] = decision, rule


def _require_whole(decision: Decision, rule: Rule, matched: set[str]) -> None:
    module, *of_experts = _names(decision)
    if module not in matched and not matched.issuperset(of_experts):
        raise fusion_error([module], f"the rule for {rule} takes a part of it")


def _names(decision: Decision) -> list[str]:
    """What rules are matched against. A stack also has the names of its first and last expert."""
    names = [decision.module]
    if decision.is_stack:
        for expert in {0, decision.weight.shape[0] - 1}:
            names += experts.single_modules(decision.weight, expert)
    return names


def _is_opted_in(decision: Decision, pattern: str, target: Target, aimed: bool) -> bool:
    """Whether a rule that asks for quantizing applies to a weight that it matches.

    A rule that matches no ordinary linear layer is `aimed` at what is kept by default. Any other
    rule leaves the fragile layers alone, so that `**.q_proj` does not take a vision tower along.
    """
    role = decision.role
    if decision.scheme:
        return True
    if not role.has_values_to_round:
        return False
    if target.takes_any_tensor:
        return aimed or role.unknown
    if not role.loadable or decision.is_stack:
        return False
    names_the_layer = bool(leaf_of(pattern).strip("*"))
    return names_the_layer if role.unknown else aimed


def _require_not_shadowed(rule: Rule, indexes: list[int], deciding_rule: dict[int, Rule]) -> None:
    if indexes and all(deciding_rule.get(index, rule) is not rule for index in indexes):
        raise InputError(
            f"the rule for {rule} has no effect, as the earlier rule for "
            f"{deciding_rule[indexes[0]]} takes its layers; the first rule that matches "
            "wins, so move it up or remove it"
        )


def _require_some_opted_in(rule: Rule, matched: list[Decision], target: Target) -> None:
    if not matched or any(decision.scheme for decision in matched):
        return
    largest = max(matched, key=lambda decision: decision.weight.tensor.size)
    if largest.role.unknown and largest.role.loadable:
        remedy = "name the layer itself, as in '**.leaf'"
    elif target.takes_any_tensor:
        remedy = "remove the rule"
    else:
        remedy = "remove the rule, or use --target raw"
    raise InputError(
        f"the rule for {rule} matches nothing that target {target.name} can quantize "
        f"({largest.module}: {largest.kept}); {remedy}"
    )


def _unmatched_error(text: str, modules: list[str]) -> InputError:
    hint = "a pattern must match a whole module name; * is within a segment, ** any segments"
    if re.search(r"[\[{(]|\d-\d", text):
        hint = "patterns have no ranges or choices: write layers: 0-3, or a list of patterns"
    for repair in (text.removesuffix(".weight"), f"{text}.**", f"**.{text}", f"**.{text}.**"):
        if any(map(Pattern(repair).matches, modules)):
            hint = f"did you mean '{repair}'?"
            break
    return InputError(
        f"the rule for '{text}' matches nothing (nearest: {some(_similar(text, modules))}); {hint}"
    )


def _similar(pattern: str, modules: list[str]) -> list[str]:
    literal = pattern.replace("**.", "").replace(".**", "").replace("*", "0")[:200]
    by_tail: dict[str, str] = {}
    for module in modules[:_MAX_COMPARED_NAMES]:
        segments = module.split(".")
        if pattern.startswith("**"):  # A long prefix would drown the likeness.
            segments = segments[-len(literal.split(".")) :]
        by_tail.setdefault(".".join(segments), module)
    return [by_tail[tail] for tail in nearest_words(literal, by_tail, 3)]
