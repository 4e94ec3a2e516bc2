"""What is decided about each weight."""

from msgspec import Struct
from msgspec.structs import replace

from fp8conv.architectures import experts
from fp8conv.architectures.families import Family
from fp8conv.architectures.names import is_in_repeated_layer
from fp8conv.architectures.roles import Role
from fp8conv.checkpoint.weights import Weight, module_of
from fp8conv.dialects.base import Target
from fp8conv.errors import InputError, some
from fp8conv.formats.format import Size
from fp8conv.recipes.recipe import LayerScheme, Rule


class Decision(Struct, frozen=True, gc=False):
    """A weight is quantized by `scheme`, or `kept` for a reason."""

    weight: Weight
    module: str
    kind: int  # It is the same for weights that differ only in the number of their expert.
    role: Role
    scheme: LayerScheme | None
    kept: str | None
    fusion: str | None  # Engines fuse the weights that have the same one.
    is_stack: bool  # It holds a layer's experts, and loaders would take those one by one.
    is_transposed: bool = False  # It is a stack of [in, out] matrices.
    rule: Rule | None = None  # The rule that asked for it to be quantized, or kept.

    @property
    def size(self) -> Size:
        """The [out, in] of each layer that a loader sees in it."""
        if self.is_stack:
            return experts.single_size(self.weight, self.is_transposed)
        return Size(*self.weight.shape[-2:])

    def keep(self, reason: str) -> "Decision":
        return replace(self, scheme=None, kept=reason)


def default_decisions(
    weights: dict[str, Weight], family: Family, scheme: LayerScheme, target: Target
) -> list[Decision]:
    """Weights of the role that the target is for are quantized, and all else is kept."""
    decisions: list[Decision] = []
    examples: dict[tuple[object, ...], Decision] = {}
    for name, weight in weights.items():
        # The experts of a layer differ only in their numbers, and a model may have 100,000.
        layer, _, rest = name.rpartition(".experts.")
        number, _, leaf = rest.partition(".")
        if not (layer and number.isdigit()):
            decisions.append(
                _default_decision(weight, weights, family, scheme, target, len(decisions))
            )
            continue
        key = layer, leaf, weight.shape, weight.tensor.dtype, weight.encoding is None
        if example := examples.get(key):
            decisions.append(replace(example, weight=weight, module=name.removesuffix(".weight")))
        else:
            examples[key] = _default_decision(
                weight, weights, family, scheme, target, len(decisions)
            )
            decisions.append(examples[key])
    return decisions


def _default_decision(
    weight: Weight,
    weights: dict[str, Weight],
    family: Family,
    scheme: LayerScheme,
    target: Target,
    kind: int,
) -> Decision:
    module, role = module_of(weight.name), family.role_of(weight, weights)
    fusion, is_stack = None, False
    if role.has_values_to_round and experts.is_stack(weight):
        fusion, is_stack = family.fusion_of(experts.single_modules(weight, 0)[0]), True
    elif role.has_values_to_round and role.listed:
        fusion = family.fusion_of(module)
    is_wanted = role is target.quantizes
    if role is Role.MODULATION:  # One error in it shifts every token, so 4 bits are too few.
        is_wanted = scheme.format.element.bits == 8 and is_in_repeated_layer(module)
    own_scheme, kept = (scheme, None) if is_wanted else (None, role.reason)
    if kept == Role.LINEAR.reason:
        kept = f"target {target.name} quantizes only experts"
    return Decision(weight, module, kind, role, own_scheme, kept, fusion, is_stack)


def distinct(decisions: list[Decision]) -> list[Decision]:
    """Without the repeats: the further experts of a layer that have the same fate."""
    first: dict[tuple[int, int], Decision] = {}
    for decision in decisions:
        first.setdefault((decision.kind, id(decision.scheme)), decision)
    return list(first.values())


def fusion_error(modules: list[str], how_they_differ: str) -> InputError:
    return InputError(
        f"engines fuse {some(modules, 3)}, which must have one scheme, but {how_they_differ}; make "
        "the rule cover all of them or none"
    )
