"""Applies a recipe's rules. The first rule that matches a module decides it."""

from collections import Counter, defaultdict

from msgspec.structs import replace

from fp8conv.architectures import experts
from fp8conv.architectures.families import Family
from fp8conv.architectures.names import leaf_of
from fp8conv.dialects.base import Target
from fp8conv.errors import InputError, nearest_words, some
from fp8conv.plan.decisions import Decision, fusion_error
from fp8conv.recipes.patterns import Pattern
from fp8conv.recipes.recipe import Recipe, Rule

_MAX_COMPARED_NAMES = 2000


def apply_rules(
    decisions: list[Decision], family: Family, recipe: Recipe, target: Target
) -> list[Decision]:
    decisions = list(decisions)
    indexes: dict[str, list[int]] = defaultdict(list)
    for index, decision in enumerate(decisions):
        for name in _names(decision):
            indexes[name].append(index)

    deciding_rule: dict[int, Rule] = {}
    for rule in recipe.rules:
        pattern = Pattern(rule.match)
        names = filter(pattern.matches, indexes) if "*" in rule.match else [rule.match]
        hits = Counter(index for name in names for index in indexes.get(name, ()))
        # A tied head has no tensor, and yet it makes sense to ask for it to be kept.
        if not hits and not (rule.keep and any(map(pattern.matches, family.heads))):
            raise _unmatched_error(rule, [decision.module for decision in decisions])
        linear = [index for index in hits if decisions[index].role is target.quantizes]
        _require_not_shadowed(rule, linear or list(hits), deciding_rule)

        undecided = [index for index in hits if index not in deciding_rule]
        for index in undecided:
            decision, deciding_rule[index] = decisions[index], rule
            if not pattern.matches(decision.module) and hits[index] < len(_names(decision)) - 1:
                how = f"the rule for '{rule.match}' takes a part of it"
                raise fusion_error([decision.module], how)
            if rule.keep:
                reason = decision.kept or f"the rule for '{rule.match}'"
                decisions[index] = replace(decision.keep(reason), rule=rule)
            elif _is_opted_in(decision, rule, target, aimed=not linear):
                decisions[index] = replace(
                    decision,
                    scheme=rule.scheme or recipe.scheme,
                    kept=None,
                    rule=rule,
                    is_stack=decision.is_stack and decision.role is target.quantizes,
                )
        if not rule.keep and not linear:
            _require_some_opted_in(rule, [decisions[index] for index in undecided], target)
    return decisions


def _names(decision: Decision) -> list[str]:
    """What rules are matched against. A stack also has the names of its first and last expert."""
    names = [decision.module]
    if decision.is_stack:
        for expert in {0, decision.weight.shape[0] - 1}:
            names += experts.single_modules(decision.weight, expert)
    return names


def _is_opted_in(decision: Decision, rule: Rule, target: Target, aimed: bool) -> bool:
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
    names_the_layer = bool(leaf_of(rule.match).strip("*"))
    return names_the_layer if role.unknown else aimed


def _require_not_shadowed(rule: Rule, indexes: list[int], deciding_rule: dict[int, Rule]) -> None:
    if indexes and all(index in deciding_rule for index in indexes):
        raise InputError(
            f"the rule for '{rule.match}' has no effect, as the earlier rule for "
            f"'{deciding_rule[indexes[0]].match}' takes its layers; the first rule that matches "
            "wins, so move it up or remove it"
        )


def _require_some_opted_in(rule: Rule, matched: list[Decision], target: Target) -> None:
    if any(decision.scheme for decision in matched):
        return
    largest = max(matched, key=lambda decision: decision.weight.tensor.size)
    if largest.role.unknown and largest.role.loadable:
        remedy = "name the layer itself, as in '**.leaf'"
    elif target.takes_any_tensor:
        remedy = "remove the rule"
    else:
        remedy = "remove the rule, or use --target raw"
    raise InputError(
        f"the rule for '{rule.match}' matches nothing that target {target.name} can quantize "
        f"({largest.module}: {largest.kept}); {remedy}"
    )


def _unmatched_error(rule: Rule, modules: list[str]) -> InputError:
    text = rule.match
    hint = "a pattern must match a whole module name; * is within a segment, ** any segments"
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
