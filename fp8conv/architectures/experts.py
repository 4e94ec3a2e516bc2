"""The two forms of experts: single ones with a weight each, and stacks of all in a 3-D tensor."""

import re
from typing import NamedTuple

from fp8conv.checkpoint.weights import Weight
from fp8conv.formats.format import Size

GATE_UP, DOWN = "experts.gate_up_proj", "experts.down_proj"
# The weights of a single expert that each stack holds, in order.
PROJECTIONS = {GATE_UP: ("gate_proj", "up_proj"), DOWN: ("down_proj",)}
_SINGLE = re.compile(r"(.*\.)experts\.(\d+)\.((?:gate|up|down)_proj)\.weight")
_EXPERT_NUMBER = re.compile(r"\d+\.|expert_")


class SingleExpert(NamedTuple):
    """A weight under the name that a stack is split into."""

    layer: str  # The prefix up to `experts`, with its final dot.
    number: int
    projection: str

    @property
    def stack(self) -> str:
        return self.layer + (DOWN if self.projection in PROJECTIONS[DOWN] else GATE_UP)


def is_expert(name: str) -> bool:
    """Whether a module or tensor belongs to the routed experts, in either form."""
    return ".experts." in name


def experts_module(name: str) -> str | None:
    """For a single expert's module, the one module that engines build for all of its layer's."""
    layer, found, rest = name.rpartition(".experts.")
    return f"{layer}.experts" if found and _EXPERT_NUMBER.match(rest) else None


def parse_single(name: str) -> SingleExpert | None:
    match = _SINGLE.fullmatch(name) if is_expert(name) else None
    return SingleExpert(match[1], int(match[2]), match[3]) if match else None


def is_stack(weight: Weight) -> bool:
    return len(weight.shape) == 3 and weight.name.endswith((GATE_UP, DOWN))


def may_be_stack(module: str) -> bool:
    """Whether a 3-D tensor under another name than the usual two seems to hold experts."""
    return bool(re.search(r"experts|moe\.", module)) and "bias" not in module


def single_modules(stack: Weight, expert: int) -> list[str]:
    """The modules that one expert's matrix of a stack becomes."""
    experts = stack.name.rpartition(".")[0]
    projections = PROJECTIONS[GATE_UP if stack.name.endswith(GATE_UP) else DOWN]
    return [f"{experts}.{expert}.{projection}" for projection in projections]


def all_single_modules(stack: Weight) -> list[str]:
    """The modules that a whole stack becomes."""
    return [module for expert in range(stack.shape[0]) for module in single_modules(stack, expert)]


def single_size(stack: Weight, transposed: bool) -> Size:
    """The [out, in] of each of those modules. A transposed stack has [in, out] matrices."""
    _, rows, cols = stack.shape
    if transposed:
        rows, cols = cols, rows
    return Size(rows // len(single_modules(stack, 0)), cols)
