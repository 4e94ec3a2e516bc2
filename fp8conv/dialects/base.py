"""What a dialect must know in order to be read, and a target in order to be written too."""

import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from functools import lru_cache
from typing import Any, Literal, NoReturn

from msgspec import Struct

from fp8conv.architectures.families import Family
from fp8conv.architectures.roles import Role
from fp8conv.checkpoint.files import CONFIG, MISTRAL_STEM
from fp8conv.checkpoint.header import Output, Shape, Tensor
from fp8conv.checkpoint.source import Checkpoint
from fp8conv.checkpoint.weights import Quirk, sibling
from fp8conv.errors import InputError
from fp8conv.formats.format import BLOCK, Format, Part, PartType, Size
from fp8conv.formats.types import LINEAR, ScaleLayout
from fp8conv.recipes.recipe import Activations, LayerScheme, is_static
from fp8conv.recipes.scheme import ElementName, Scheme

Json = dict[str, Any]
ONE_FP8_SCALE = Scheme(group="tensor")
MX_ACTIVATIONS = Scheme(group=(1, 32), scale="e8m0")
MXFP4_ACTIVATIONS = Scheme(dtype="e2m1", group=(1, 32), scale="e8m0", scale_rounding="even")
NVFP4_ACTIVATIONS = Scheme(dtype="e2m1", group=(1, 16), scale="e4m3")


class DeclaredLayer(Struct, frozen=True, kw_only=True):
    """What a config says of one module. The stored scales' own dtype overrides the format's."""

    format: Format
    activations: Scheme | None = None  # How engines round its input, if they do.
    static: bool = False  # That takes a stored input scale.
    asymmetric_activations: bool = False
    exact_scale_shape: bool = False  # Loaders need the scales as a grid, not merely as many.
    shape: Shape | None = None  # Of the values, where that of the codes may differ.
    scale_leaves: tuple[str, ...] = ()  # If they are not those of the rest of the checkpoint.
    smoothed: bool = False
    also_columnwise: bool = False
    quirk: Quirk | None = None


class Declaration(Struct, kw_only=True):
    """What a checkpoint says of its own quantization."""

    dialect: "Dialect"
    label: str  # The dialect's name for people, which may name a variant.
    layer: Callable[[str], DeclaredLayer | None]  # It gives None for an unquantized module.
    scale_leaves: tuple[str, ...] = ("weight_scale",)
    # The checkpoint's tensors under the usual names and in the usual shapes, if it has others.
    tensors: dict[str, Tensor] | None = None
    casts: bool = False  # Its loaders take an FP8 tensor that has no scale for the values.
    markers: frozenset[str] = frozenset()  # Tensors that describe the checkpoint, not the model.
    scales_alone: bool = False
    kv_cache: Scheme | None = None  # How engines round the keys and values, if they do.
    kv_scales: bool = False  # Each attention layer must have scales for that.
    for_transformers: bool = False  # Stock transformers is meant to load it.
    skips_head: bool = False  # Loaders leave the head alone, whatever `layer` says.


class Dialect(ABC):
    name: str
    metadata: tuple[tuple[str, str], ...] = (("format", "pt"),)  # Written to each header.
    metadata_keys: tuple[str, ...] = ()  # Those by which a header describes its quantization.
    global_scale_leaf = "weight_scale_2"
    packed_suffix = ""  # It is added to a weight's name if its codes are packed.
    takes_any_tensor = False  # No loader limits what it can quantize, or fuses its layers.
    must_ignore_tied_head = False  # Its loaders quantize a head that has no tensor of its own.

    @abstractmethod
    def read(self, checkpoint: Checkpoint, quantization: Json) -> Declaration | None:
        """None if the checkpoint is in another dialect. `quantization` may be empty."""

    def shard_stem(self, source: Checkpoint) -> str:
        return MISTRAL_STEM if source.is_mistrals_own else "model"

    def loading_call(self, source: Checkpoint, output: str) -> str | None:
        """The Python that loads an output, if that needs special arguments."""
        return None

    def pipeline_script(self, source: Checkpoint, output: str) -> str | None:
        """The lines of Python that put an output into the pipeline that its source belongs to."""
        return None


class Layers(Struct, kw_only=True):
    """What a plan does with a model's modules. A target derives its config from this."""

    family: Family
    quantized: dict[LayerScheme, list[str]]
    kept: list[str]  # Every unquantized module that a loader might take for a linear layer.
    moved: list[str]  # The unquantized ones that loaders may know under another prefix.
    kept_stacks: list[str]  # Tails of the names of experts that stay stacked.
    kv_scales: Literal["tensor", "head"] | None  # What each scale of the KV cache covers.
    dtype: str  # What most of the quantized weights had.
    is_called_in_parts: bool  # Its usual callers never call the whole model.


class ConstantTensor(Struct, frozen=True):
    output: Output
    data: bytes


class Target(Dialect):
    """A dialect that fp8conv writes."""

    scale_leaf = "weight_scale"
    scalar_shape: Shape = (1, 1)  # Of a single scale for a whole tensor.
    quantizes = Role.LINEAR  # Weights of any other role are kept, unless a rule asks for them.
    for_engines = False  # Its loaders need a config.json, fuse layers and split them over GPUs.
    kv_scales: tuple[str, ...] = ()  # What a scale of the KV cache may cover: "tensor" or "head".
    kv_scale_shape: Shape = (1,)  # Of one that covers a tensor.
    any_shape_recipe = "fp8-channel"  # What to suggest when most weights' shapes do not fit.

    @abstractmethod
    def unsupported_reason(self, scheme: LayerScheme, for_experts: bool) -> str | None:
        """Why it cannot express a scheme, if it cannot."""

    def unsupported_mixture_reason(self, schemes: Collection[Scheme]) -> str | None:
        """Why it cannot have these schemes in one model, if it cannot."""
        return None

    def unsupported_shape_reason(self, module: str, format: Format, size: Size) -> str | None:
        """Why its loaders cannot take a weight of this size, if they cannot."""
        return None

    def require_loadable(self, source: Checkpoint, single_file: bool) -> None:
        """Raise if its loaders would not take this model or destination, or would misread it."""

    def scheme_for_renamed_layers(self, scheme: LayerScheme, dtype: str) -> LayerScheme:
        """The scheme to use in a model of this dtype whose layers transformers renames."""
        return scheme

    def stored_format(self, scheme: LayerScheme) -> Format:
        return scheme.format

    def outputs(self, name: str, shape: Shape, format: Format) -> dict[Part, Output]:
        """The tensors that store a weight of this shape."""
        types = _part_types(shape, format, self.scalar_shape)
        names: dict[Part, str] = {
            "codes": name + self.packed_suffix if format.is_packed else name,
            "scales": sibling(name, self.scale_leaf),
        }
        if format.global_scale:
            names["global_scale"] = sibling(name, self.global_scale_leaf)
        return {part: Output(names[part], each.dtype, each.shape) for part, each in types.items()}

    def constants(
        self, name: str, shape: Shape, format: Format, activations: Activations
    ) -> list[ConstantTensor]:
        """The tensors beside a quantized weight that do not depend on its values."""
        return []

    def input_scale(self, name: str, format: Format, scale: float) -> ConstantTensor:
        output = Output(sibling(name, "input_scale"), "F32", self.scalar_shape)
        return ConstantTensor(output, struct.pack("<f", scale))

    def kv_scale_name(self, attention: str, letter: str) -> str:
        """`letter` is k for the keys' scale, and v for the values'."""
        return f"{attention}.{letter}_scale"

    def configs(self, config: Json, layers: Layers) -> dict[str, Json]:
        """The JSON files to write, given the model's config without any quantization."""
        return {CONFIG: config}

    def notes(self, layers: Layers) -> list[str]:
        """What a user of the output should know."""
        return []


@lru_cache(maxsize=4096)
def _part_types(shape: Shape, format: Format, scalar_shape: Shape) -> dict[Part, PartType]:
    """The format's parts for a whole weight, which may be a stack of matrices."""
    types = dict(format.part_types(*format.stored_size(shape)))
    if format.group.is_whole_tensor:
        types["scales"] = PartType(types["scales"].dtype, scalar_shape)
    if format.global_scale:
        types["global_scale"] = PartType(types["global_scale"].dtype, scalar_shape)
    return {part: PartType(each.dtype, shape[:-2] + each.shape) for part, each in types.items()}


def is_plain(scheme: Scheme, layout: ScaleLayout = LINEAR) -> bool:
    """Whether the values are just codes times scales, with the scales in this layout."""
    has_extras = scheme.alignment > 1 or scheme.smoothing or scheme.also_columnwise
    return scheme.format.scales.layout == layout and not has_extras


def activations_of(scheme: LayerScheme) -> Activations:
    """No engine finds the global scale of NVFP4 activations as it runs."""
    is_impossible = scheme.format.is_nvfp4 and scheme.activations == "dynamic"
    return "none" if is_impossible else scheme.activations


def rounded_inputs(scheme: LayerScheme) -> Scheme | None:
    """How engines round the input of a layer whose weights have this scheme, if they do."""
    format, static = scheme.format, is_static(scheme.activations)
    if activations_of(scheme) == "none":
        return None
    if format.is_nvfp4:
        return NVFP4_ACTIVATIONS
    if format.is_mxfp4 or format.is_mxfp8:
        return MXFP4_ACTIVATIONS if format.is_mxfp4 else MX_ACTIVATIONS
    dtype: ElementName = "int8" if format.element.is_integer else "e4m3"
    if format.group == BLOCK and not static:
        return Scheme(dtype=dtype, group=(1, BLOCK.cols))
    return Scheme(dtype=dtype, group="tensor" if static else "row")


def quant_method(quantization: Json) -> str:
    return str(quantization.get("quant_method", "")).lower()


def with_usual_names(tensors: dict[str, Tensor], leaves: dict[str, str]) -> dict[str, Tensor]:
    """`leaves` has the usual end of a name for each of a dialect's own."""
    endings = tuple(f".{leaf}" for leaf in leaves)

    def usual(name: str) -> str:
        leaf = next(leaf for leaf in leaves if name.endswith(f".{leaf}"))
        return name.removesuffix(leaf) + leaves[leaf]

    return {usual(name) if name.endswith(endings) else name: t for name, t in tensors.items()}


def has_packed_weights(tensors: dict[str, Tensor]) -> bool:
    """Whether any weight is stored as U8, which is how some tools pack codes of under 8 bits."""
    return any(t.dtype == "U8" and name.endswith(".weight") for name, t in tensors.items())


def named_with(tensors: dict[str, Tensor], leaves: Collection[str]) -> frozenset[str]:
    endings = tuple(f".{leaf}" for leaf in leaves)
    return frozenset(name for name in tensors if name.endswith(endings))


class UnreadableError(InputError):
    """The checkpoint may well be sound, but its format is not one of ours."""

    def __init__(self, text: str, what: str) -> None:
        super().__init__(text)
        self.what = what


def unreadable(what: str, remedy: str = "dequantize it with the tool that made it") -> NoReturn:
    raise UnreadableError(
        f"its weights are {what}, which fp8conv does not read (it reads symmetric FP8, MXFP8, "
        f"INT8, NVFP4, MXFP4 and INT4); {remedy}, or convert the base_model that its card names",
        what,
    )
