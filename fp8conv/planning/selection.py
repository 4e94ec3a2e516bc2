"""Decides each weight's fate from the family table, the recipe's rules and what loaders take."""

from collections import Counter, defaultdict
from typing import NoReturn

from msgspec import Struct

from fp8conv.checkpoint.header import FLOATS
from fp8conv.checkpoint.weights import Weight, module_of
from fp8conv.errors import InputError, nearest, some
from fp8conv.planning import experts
from fp8conv.planning.families import LINEAR, UNKNOWN, USED_DIRECTLY, Family, Role
from fp8conv.recipe import Recipe, Rule, compile_pattern
from fp8conv.scheme import Scheme
from fp8conv.targets import TARGETS
from fp8conv.targets.base import Target

NOT_A_MATRIX = Role("not a matrix (a norm, a bias or the like)", listed=False)
NOT_FLOAT = Role("not bf16, f16 or f32", listed=False)
EMPTY = Role("empty")
CONVOLUTION = Role("more than two dimensions (a convolution or the like)", listed=False)


class Choice(Struct, gc=False):
    """A weight is quantized by `scheme`, or `kept` for a reason."""

    weight: Weight
    module: str
    role: Role
    scheme: Scheme | None
    kept: str | None
    group: str | None  # Engines fuse the weights of one group.
    stack: bool = False  # Of experts.
    transposed: bool = False
    rule: Rule | None = None  # The rule that asked for it to be quantized.

    @property
    def shape(self) -> tuple[int, ...]:
        """[out, in] as a loader sees it."""
        if self.stack:
            return experts.single_shape(self.weight, self.transposed)
        return self.weight.shape[-2:]

    def keep(self, reason: str) -> None:
        self.scheme, self.kept = None, reason


def select(
    weights: dict[str, Weight], family: Family, recipe: Recipe, target: Target
) -> list[Choice]:
    choices = [default_choice(weight, family, recipe.scheme) for weight in weights.values()]
    for choice in choices:
        if choice.module.endswith(".out_proj") and f"{choice.module[:-8]}in_proj_weight" in weights:
            choice.role = USED_DIRECTLY
            choice.keep(USED_DIRECTLY.reason)
    if recipe.rules:
        _apply_rules(choices, family, recipe, target)
    for choice in choices:
        if choice.stack and choice.role is LINEAR and choice.scheme:
            choice.transposed = experts.is_transposed(choice.weight, weights, family)
    groups = defaultdict(list)
    if target.for_engines:
        for choice in choices:
            if choice.group:
                groups[choice.group].append(choice)
        for members in groups.values():
            _close_group(members)
    # Rounded values and scales alone may be of any scheme. Where the target could hold it, they
    # describe the conversion to that target.
    if recipe.output == "quantized" or not _refusal(choices, recipe, target):
        _require_expressible(choices, recipe, target)
        _keep_misfits(choices, groups, family, target)
        _require_rules_fit(choices)
    if not any(choice.scheme for choice in choices):
        _refuse_empty(choices)
    return choices


def default_choice(weight: Weight, family: Family, scheme: Scheme) -> Choice:
    module, shape, stack, group = module_of(weight.name), weight.shape, False, None
    if len(shape) < 2:
        role = NOT_A_MATRIX
    elif weight.encoding is None and weight.tensor.dtype not in FLOATS:
        role = NOT_FLOAT if len(shape) > 2 or module == weight.name else Role(NOT_FLOAT.reason)
    elif 0 in shape:
        role = EMPTY
    elif len(shape) == 2 and module != weight.name:
        role, group = family.classify(module)
    elif stack := experts.is_stack(weight):
        role, group = family.classify(experts.single_names(weight, 0)[0])
        role = family.stack_role if role is LINEAR else role
    elif len(shape) > 2:
        role = family.stack_role_for(module) or CONVOLUTION
    else:
        role = Role("a parameter that is not a layer's weight", listed=False, unknown=True)
    return Choice(
        weight, module, role, scheme if role is LINEAR else None, role.reason or None, group, stack
    )


def _names(choice: Choice) -> list[str]:
    """What rules are matched against: a stack also goes by the names of its experts."""
    if not choice.stack:
        return [choice.module]
    ends = {0, choice.weight.shape[0] - 1}
    return [choice.module, *(name for i in ends for name in experts.single_names(choice.weight, i))]


def _apply_rules(choices: list[Choice], family: Family, recipe: Recipe, target: Target) -> None:
    named = [(name + ".", i) for i, choice in enumerate(choices) for name in _names(choice)]
    exact = defaultdict(list)
    for name, i in named:
        exact[name].append((name, i))
    decided: dict[int, Rule] = {}
    for rule in recipe.rules:
        matches = compile_pattern(rule.match).match
        pool = named if "*" in rule.match else exact.get(rule.match + ".", [])
        hits = Counter(i for name, i in pool if matches(name))
        if not hits and not (rule.keep and any(matches(f"{head}.") for head in family.heads)):
            _refuse_unmatched(rule, [choice.module for choice in choices])
        for i, count in hits.items():
            choice = choices[i]
            whole = matches(choice.module + ".") or count == len(_names(choice)) - 1
            if not whole and i not in decided:
                _refuse_split([choice.module], f"the rule for '{rule.match}' takes a part of it")
        open_choices = [choices[i] for i in hits if i not in decided]
        linear = [i for i in hits if choices[i].role is LINEAR] or list(hits)
        if linear and all(i in decided for i in linear):
            raise InputError(
                f"the rule for '{rule.match}' has no effect, as the earlier rule for "
                f"'{decided[linear[0]].match}' takes its layers; the first rule that matches wins, "
                "so move it up or remove it"
            )
        for i in hits:
            decided.setdefault(i, rule)
        if rule.keep:
            for choice in open_choices:
                if choice.scheme:
                    choice.keep(f"the rule for '{rule.match}'")
        elif open_choices:
            aimed = not any(choices[i].role is LINEAR for i in hits)
            _opt_in(open_choices, rule, rule.scheme or recipe.scheme, aimed, target)


def _opt_in(choices: list[Choice], rule: Rule, scheme: Scheme, aimed: bool, target: Target) -> None:
    """A rule that matches ordinary linear layers too does not sweep the fragile ones along; one
    that matches none is `aimed` at what is kept by default."""
    raw, names_leaf = target.name == "raw", rule.match.rpartition(".")[2].strip("*")
    for choice in choices:
        role = choice.role
        if role in (NOT_A_MATRIX, EMPTY) or role.reason == NOT_FLOAT.reason:
            continue
        if raw:
            taken = aimed or role.unknown
        else:
            loadable = role.loadable and not choice.stack
            taken = loadable and bool(names_leaf or not role.unknown) and (aimed or role.unknown)
        if taken or role is LINEAR:
            choice.scheme, choice.kept, choice.rule = scheme, None, rule
            choice.stack &= role is LINEAR
    if aimed and not any(choice.scheme for choice in choices):
        first = max(choices, key=lambda choice: choice.weight.tensor.size)
        remedy = (
            "name the layer itself, as in '**.leaf'"
            if first.role.unknown and first.role.loadable
            else "remove the rule" + ", or use --target raw" * (not raw)
        )
        raise InputError(
            f"the rule for '{rule.match}' matches nothing that target {target.name} can quantize "
            f"({first.module}: {first.kept}); {remedy}"
        )


def _refuse_unmatched(rule: Rule, modules: list[str]) -> NoReturn:
    pattern = rule.match
    hint = "a pattern must match a whole module name; * is within a segment, ** any segments"
    for repair in (
        pattern.removesuffix(".weight"),
        f"{pattern}.**",
        f"**.{pattern}",
        f"**.{pattern}.**",
    ):
        if any(map(compile_pattern(repair).match, (module + "." for module in modules))):
            hint = f"did you mean '{repair}'?"
            break
    # Tails as long as the pattern, so that a long prefix does not drown the likeness.
    literal = pattern.replace("**.", "").replace(".**", "").replace("*", "0")[:200]
    length = literal.count(".") + 1 if pattern.startswith("**") else 99
    tails = {".".join(module.split(".")[-length:]): module for module in modules[2000::-1]}
    similar = [tails[tail] for tail in nearest(literal, tails, 3).split(", ") if tail in tails]
    raise InputError(f"the rule for '{pattern}' matches nothing (nearest: {some(similar)}); {hint}")


def _refuse_split(modules: list[str], how: str) -> NoReturn:
    raise InputError(
        f"engines fuse {some(modules, 3)}, which must have one scheme, but {how}; make the rule "
        "cover all of them or none"
    )


def _close_group(members: list[Choice]) -> None:
    if len({member.scheme for member in members}) == 1:
        return
    stays = next((m for m in members if m.role is not LINEAR and not m.scheme), None)
    if stays and all(member.role is LINEAR for member in members if member.scheme):
        for member in members:
            if member.role is LINEAR:
                member.keep(f"fused with a layer that is kept: {stays.kept}")
        return
    fates = {str(member.scheme or "kept"): member.module for member in members}
    how = " and ".join(f"{module} is {fate}" for fate, module in fates.items())
    _refuse_split([member.module for member in members], how)


def _refusal(choices: list[Choice], recipe: Recipe, target: Target) -> str | None:
    """Why the target cannot express one of the schemes, if it cannot."""
    uses = {(c.scheme, ".experts." in c.module): None for c in choices if c.scheme}
    for scheme, in_experts in uses:
        if takes := target.refusal(scheme, recipe.activations, in_experts):
            return f"target {target.name} cannot express {scheme}: it takes {takes}"
    return None


def _require_expressible(choices: list[Choice], recipe: Recipe, target: Target) -> None:
    if why := _refusal(choices, recipe, target):
        able = [name for name, other in TARGETS.items() if not _refusal(choices, recipe, other)]
        remedy = f"--target {able[0]} can" if able else "change the scheme"
        raise InputError(f"{why}; {remedy}")


def _keep_with_its_group(choice: Choice, groups: dict[str, list[Choice]], why: str) -> None:
    for member in groups.get(choice.group or "", ()):
        if member.scheme:
            member.keep(f"fused with a layer that loaders cannot take as {member.scheme}")
    choice.keep(f"loaders cannot take it: {why}")


def _keep_misfits(
    choices: list[Choice], groups: dict[str, list[Choice]], family: Family, target: Target
) -> None:
    for choice in choices if target.for_engines else ():
        if choice.scheme and (why := family.group_refusal(choice.module, choice.scheme)):
            _keep_with_its_group(choice, groups, why)
    selected = [choice for choice in choices if choice.scheme]
    first = None
    for choice in selected:
        if choice.scheme and (why := target.misfit(choice.module, choice.scheme, *choice.shape)):
            first = first or f"{choice.module} is {list(choice.shape)}, and {why}"
            _keep_with_its_group(choice, groups, why)
    if first:
        lost = sum(choice.weight.tensor.size for choice in selected if not choice.scheme)
        share = lost / sum(choice.weight.tensor.size for choice in selected)
        if share > 0.5:
            recipe = "fp8-channel" if target.for_engines else f"{target.name}-fp8"
            raise InputError(
                f"loaders cannot take {share:.0%} of this model's linear weights in this scheme "
                f"({first}); use -r {recipe}, which takes any shape"
            )


def _require_rules_fit(choices: list[Choice]) -> None:
    effective = {choice.rule for choice in choices if choice.rule and choice.scheme}
    for choice in choices:
        if choice.rule and choice.rule not in effective:
            raise InputError(
                f"the rule for '{choice.rule.match}' has no effect, as its scheme fits none of its "
                f"layers ({choice.module} is {list(choice.shape)}; {choice.kept}); choose another "
                "scheme, or write keep: true"
            )


def _refuse_empty(choices: list[Choice]) -> NoReturn:
    sizes: Counter[str | None] = Counter()
    examples: dict[str | None, Choice] = {}
    for choice in choices:
        sizes[choice.kept] += choice.weight.tensor.size + 1
        examples.setdefault(choice.kept, choice)
    reasons = "; ".join(f"{examples[why].module}: {why}" for why, _ in sizes.most_common(3))
    unknown = next((c.module for c in choices if c.role is UNKNOWN), None)
    leaf = (unknown or "NAME").rpartition(".")[2]
    raise InputError(
        f"nothing to quantize: every tensor is kept ({reasons or 'there are none'}). A recipe with "
        f"rules: [{{match: '**.{leaf}'}}] opts a linear layer in, and under --target raw any matrix"
    )
