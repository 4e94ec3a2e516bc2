"""The two forms of experts: single ones with a weight each, and stacks of all in a 3-D tensor."""

import re
from typing import NamedTuple

from fp8conv.checkpoint.weights import Weight, module_of
from fp8conv.formats.format import Size

GATE_UP, DOWN = "experts.gate_up_proj", "experts.down_proj"
_BOTH, _DOWN = ("gate_proj", "up_proj"), ("down_proj",)
# Each way of naming a layer's stacks, with the weights of a single expert that each stack holds.
# The last stack holds the down projections.
Naming = dict[str, tuple[str, ...]]
NAMINGS: dict[str, Naming] = {
    "usual": {GATE_UP: _BOTH, DOWN: _DOWN},
    "aria": {"experts.fc1.weight": _BOTH, "experts.fc2.weight": _DOWN},
    "granite": {"input_linear.weight": _BOTH, "output_linear.weight": _DOWN},
    "step": {f"{each}.weight": (each,) for each in _BOTH + _DOWN},
}
_NAMING_OF = {tail: naming for naming in NAMINGS.values() for tail in naming}
# A name without `experts` in it is a stack's only within a module that is called so.
_STACK = re.compile(rf"(.*\.(?=experts\.)|.*moe\.)({'|'.join(map(re.escape, _NAMING_OF))})")
_STACK_MODULES = (
    *(f"_moe.{module_of(tail)}" for tail in NAMINGS["granite"]),
    *(f".moe.{module_of(tail)}" for tail in NAMINGS["step"]),
)
USUAL_LEAVES = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}
_SINGLE = re.compile(r"(.*\.)experts\.(\d+)\.((?:gate|up|down)_proj)\.weight")
_EXPERT_NUMBER = re.compile(r"\d+\.|expert_")


class SingleExpert(NamedTuple):
    """A weight under the name that a stack is split into."""

    layer: str  # The prefix up to `experts`, with its final dot.
    number: int
    projection: str


class Stack(NamedTuple):
    layer: str  # As for the single experts that it is split into.
    tail: str

    @property
    def naming(self) -> Naming:
        return _NAMING_OF[self.tail]


def is_expert(name: str) -> bool:
    """Whether a module or tensor belongs to the routed experts, in either form."""
    return ".experts." in name or module_of(name).endswith(_STACK_MODULES)


def experts_module(name: str) -> str | None:
    """For a single expert's module, the one module that engines build for all of its layer's."""
    layer, found, rest = name.rpartition(".experts.")
    return f"{layer}.experts" if found and _EXPERT_NUMBER.match(rest) else None


def with_usual_leaf(module: str) -> str:
    """SGLang, and vLLM for some families, ask for an expert's layers only under these names."""
    parent, _, leaf = module.rpartition(".")
    return f"{parent}.{USUAL_LEAVES.get(leaf, leaf)}"


def parse_single(name: str) -> SingleExpert | None:
    match = _SINGLE.fullmatch(name) if is_expert(name) else None
    return SingleExpert(match[1], int(match[2]), match[3]) if match else None


def is_stack(weight: Weight) -> bool:
    return len(weight.shape) == 3 and bool(_STACK.fullmatch(weight.name))


def parse_stack(weight: Weight) -> Stack:
    match = _STACK.fullmatch(weight.name)
    assert match
    return Stack(match[1], match[2])


def may_be_stack(module: str) -> bool:
    """Whether a 3-D tensor under none of the known names seems to hold experts."""
    return bool(re.search(r"experts|moe\.|put_linear", module)) and "bias" not in module


def single_modules(stack: Weight, expert: int) -> list[str]:
    """The modules that one expert's matrix of a stack becomes."""
    parsed = parse_stack(stack)
    return [f"{parsed.layer}experts.{expert}.{each}" for each in parsed.naming[parsed.tail]]


def all_single_modules(stack: Weight) -> list[str]:
    """The modules that a whole stack becomes."""
    return [module for expert in range(stack.shape[0]) for module in single_modules(stack, expert)]


def single_size(stack: Weight, transposed: bool) -> Size:
    """The [out, in] of each of those modules. A transposed stack has [in, out] matrices."""
    _, rows, cols = stack.shape
    if transposed:
        rows, cols = cols, rows
    return Size(rows // len(single_modules(stack, 0)), cols)
