"""What a target must know in order to write a dialect, and a dialect in order to be read."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NoReturn

from msgspec import Struct

from fp8conv.checkpoint.header import Output, Shape
from fp8conv.checkpoint.source import Checkpoint
from fp8conv.checkpoint.weights import sibling
from fp8conv.errors import InputError
from fp8conv.recipe import Activations
from fp8conv.scheme import CODE_DTYPES, SCALE_DTYPES, Scheme

MX = (1, 32)
BLOCK = (128, 128)


class Layers(Struct):
    """What a plan did with a model's modules, from which a target derives its config."""

    quantized: dict[Scheme, list[str]]
    kept: list[str]  # Every unquantized module that a loader might take for a linear layer.
    renamed: list[str]  # Those of `kept` that loaders may know by another prefix.
    kept_stacks: list[str]  # Tails of the names of experts that stay stacked.
    in_transformers: Callable[[str], list[str]]  # The other names that it gives to a module.
    activations: Activations
    has_experts: bool
    decode_on_load: bool  # Its usual callers never make the call at which transformers decodes.


class Target(ABC):
    name: str
    stem = "model"  # Of the shards' names.
    scale_leaf = "weight_scale"
    for_engines = False  # Its loaders need a config.json, fuse layers and split them over GPUs.
    one_file = False
    metadata: tuple[tuple[str, str], ...] = (("format", "pt"),)

    @abstractmethod
    def refusal(self, scheme: Scheme, activations: Activations, experts: bool) -> str | None:
        """What this target would take instead, if it cannot express the scheme (for `experts`)."""

    def require_loadable(self, source: Checkpoint) -> None:  # noqa: B027
        """Raise if its loaders would not take this model, or would misread it."""

    def misfit(self, module: str, scheme: Scheme, rows: int, cols: int) -> str | None:
        """Why its loaders cannot take a weight of this shape, if they cannot."""
        return None

    def packs(self, scheme: Scheme, activations: Activations) -> bool:
        return False

    def scale_shape(self, scheme: Scheme, rows: int, cols: int) -> Shape:
        return scheme.scale_shape(rows, cols)

    def outputs(
        self, name: str, shape: Shape, scheme: Scheme, activations: Activations
    ) -> tuple[Output, ...]:
        """The codes, the scales and anything else that stands for a weight of this stored shape."""
        stack, rows, cols = shape[:-2], shape[-2], shape[-1]
        return (
            Output(name, CODE_DTYPES[scheme.dtype], (*stack, rows, scheme.pitch(cols))),
            Output(
                sibling(name, self.scale_leaf),
                SCALE_DTYPES[scheme.scale],
                stack + self.scale_shape(scheme, rows, cols),
            ),
        )

    def input_scale(self, name: str, value: bytes) -> Output:
        shape = self.scale_shape(Scheme(group="tensor"), 1, 1)
        return Output(sibling(name, "input_scale"), "F32", shape, value)

    def config(self, layers: Layers) -> dict[str, Any] | None:
        """The `quantization_config`."""
        return None

    def notes(self, layers: Layers) -> list[str]:
        """What a user of the output should know."""
        return []


def is_plain(scheme: Scheme, layout: str = "linear") -> bool:
    """Whether codes times scales, in this layout, is all there is to it."""
    extras = scheme.alignment > 1 or scheme.smoothing or scheme.also_columnwise
    return scheme.scale_layout == layout and not extras


def is_mx(scheme: Scheme) -> bool:
    return (scheme.dtype, scheme.group, scheme.scale) == ("e4m3", MX, "e8m0")


def ragged(module: str, scheme: Scheme, rows: int, cols: int) -> str | None:
    """Engines need whole groups, but for the one ragged projection of DeepSeek's releases."""
    down, across = scheme.extents
    if across and cols % across:
        return f"its input width is not a multiple of {across}"
    if down > 1 and rows % down:
        # transformers takes rows / blocks for the block height, and objects only to a remainder.
        misread = rows > down and rows % (rows // down + 1) == 0
        if misread or not module.endswith(".kv_a_proj_with_mqa"):
            return f"its output width is not a multiple of {down}"
    return None


class Declared(Struct, frozen=True):
    """What a config says of one module. A stored scale's own dtype overrides `scheme.scale`."""

    scheme: Scheme
    packed: bool = False
    static: bool = False  # It needs an input_scale.
    exact_scales: bool = False  # Loaders need the scales as a 2-D grid, not merely as many.
    shape: Shape | None = None  # Of the values, where that of the codes may differ.


class Dialect(Struct):
    """How to read a checkpoint. `declared` gives None for a module that is left unquantized."""

    name: str
    declared: Callable[[str], Declared | None]
    scale_leaves: tuple[str, ...] = ("weight_scale",)
    markers: frozenset[str] = frozenset()  # Tensors that describe the checkpoint, not the model.
    scales_alone: bool = False
    kv_scales: bool = False  # The config says that each attention layer has them.
    skips_head: bool = False  # Loaders leave the head alone, whatever `declared` says.


def unreadable(what: object) -> NoReturn:
    raise InputError(
        f"its weights are {what}, which fp8conv does not read (it reads symmetric FP8, MXFP8 and "
        "INT8); start from the unquantized model"
    )
