"""compressed-tensors, which vLLM, SGLang, TensorRT-LLM and transformers read."""

import re
import struct
from collections.abc import Callable

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from fp8conv.architectures.experts import experts_module, is_expert
from fp8conv.architectures.names import LM_HEAD
from fp8conv.checkpoint.header import Output, Shape
from fp8conv.checkpoint.source import Checkpoint
from fp8conv.checkpoint.weights import sibling
from fp8conv.dialects.base import (
    MXFP4_ACTIVATIONS,
    NVFP4_ACTIVATIONS,
    ConstantTensor,
    Declaration,
    DeclaredLayer,
    Json,
    Layers,
    activations_of,
    is_plain,
    quant_method,
    unreadable,
)
from fp8conv.dialects.engines import (
    EngineTarget,
    expert_schemes,
    has_single_experts,
)
from fp8conv.dialects.suffixes import ignore_patterns, target_patterns
from fp8conv.formats.format import (
    BLOCK,
    MX_GROUP,
    MXFP4,
    MXFP8,
    NVFP4,
    PER_ROW,
    PER_TENSOR,
    Format,
    Group,
    ScaleLevel,
)
from fp8conv.formats.types import E2M1, E4M3, E8M0, INT4, INT8, UNSIGNED_IN_INT32, GlobalScale
from fp8conv.recipes.recipe import Activations, LayerScheme, is_static
from fp8conv.recipes.scheme import ScaleName, Scheme

_PACK_QUANTIZED, _MXFP8_QUANTIZED = "pack-quantized", "mxfp8-quantized"
_NVFP4_QUANTIZED, _MXFP4_QUANTIZED = "nvfp4-pack-quantized", "mxfp4-pack-quantized"
_NVFP4 = replace(NVFP4, global_scale=GlobalScale(divides=True))
INPUT_GLOBAL_SCALE = "input_global_scale"  # It is the reciprocal of other dialects' input scale.
_DROPS_GLOBAL_SCALES = (
    "transformers would drop the global scales of these NVFP4 experts, and give noise. vLLM and "
    "SGLang load them; for transformers, run fp8conv dequantize"
)
_LOSES_KEPT_EXPERTS = (
    "transformers would replace these unquantized experts with random ones. vLLM and SGLang load "
    "them; for transformers, run fp8conv dequantize"
)
_SCALE_NAMES: dict[str, ScaleName] = {"BF16": "bf16", "F16": "f16", "F32": "f32"}


class CompressedTensors(EngineTarget):
    name = "compressed-tensors"
    scalar_shape = (1,)
    global_scale_leaf = "weight_global_scale"
    packed_suffix = "_packed"
    kv_scales: tuple[str, ...] = ("tensor", "head")
    must_ignore_tied_head = True

    def read(self, checkpoint: Checkpoint, quantization: Json) -> Declaration | None:
        return None if checkpoint.is_mistrals_own else self.declared_by(quantization)

    def declared_by(self, quantization: Json) -> Declaration | None:
        if quant_method(quantization).replace("_", "-") != CompressedTensors.name:
            return None
        config = msgspec.convert(quantization, _Config)
        is_sparse = (config.sparsity_config or {}).get("format", "dense") != "dense"
        if config.transform_config or is_sparse:
            unreadable("rotated or stored sparse")
        kv_cache = config.kv_cache_scheme
        return Declaration(
            dialect=self,
            label=self.name,
            layer=_layer_finder(config),
            kv_cache=_activation_scheme(kv_cache),
            kv_scales=kv_cache is not None and not kv_cache.dynamic,
            for_transformers=True,
        )

    def unsupported_reason(self, scheme: LayerScheme, for_experts: bool) -> str | None:
        format, activations = scheme.format, scheme.activations
        static = is_static(activations)
        if format.element not in (E4M3, INT8, E2M1) or not is_plain(scheme):
            return (
                "it supports only e4m3, int8 and e2m1, with linear scales, no padding or smoothing"
            )
        if format.is_mxfp8 or format.is_mxfp4:
            name = f"MXFP{format.element.bits}"
            return f"static activations are not supported with {name}" if static else None
        if format.element == E2M1:
            return None if format.is_nvfp4 else "e2m1 is supported only as NVFP4 and MXFP4"
        if format.scales.type == E8M0:
            return "e8m0 scales are supported only for MXFP8 (e4m3, 1x32)"
        if for_experts and format.element == E4M3 and activations == "none":
            return "FP8 experts are supported only with quantized activations"
        if for_experts and format.element == INT8 and static:
            return "static INT8 activations are not supported for experts"
        groups = _supported_groups(format, activations, for_experts)
        if format.group in groups:
            return None
        whose = "the group of experts" if for_experts else "the group"
        return f"with these activations, {whose} must be {' or '.join(map(str, groups))}"

    def scheme_for_renamed_layers(self, scheme: LayerScheme, dtype: str) -> LayerScheme:
        """transformers 5.17 does not cast a tensor that it renames, and compressed-tensors decodes
        a weight to the type of its scale. Any type but the model's makes the forward pass fail."""
        if scheme.format.scales.type.power_of_two or scheme.format.is_nvfp4:
            return scheme
        return replace(scheme, scale=_SCALE_NAMES[dtype])

    def stored_format(self, scheme: LayerScheme) -> Format:
        if scheme.format.element == INT8 and scheme.activations == "none":
            return replace(scheme.format, packing=UNSIGNED_IN_INT32)
        return _NVFP4 if scheme.format.is_nvfp4 else scheme.format

    def input_scale(self, name: str, format: Format, scale: float) -> ConstantTensor:
        if not format.is_nvfp4:
            return super().input_scale(name, format, scale)
        output = Output(sibling(name, INPUT_GLOBAL_SCALE), "F32", self.scalar_shape)
        return ConstantTensor(output, struct.pack("<f", 1 / scale))

    def constants(
        self, name: str, shape: Shape, format: Format, activations: Activations
    ) -> list[ConstantTensor]:
        if format.packing is None:
            return []
        output = Output(sibling(name, "weight_shape"), "I64", (2,))
        return [ConstantTensor(output, struct.pack("<2q", *shape))]

    def quantization_config(self, layers: Layers) -> Json:
        def with_renames(modules: list[str]) -> list[str]:
            return [name for m in modules for name in (m, *layers.family.renames.of(m))]

        quantized = with_renames([m for modules in layers.quantized.values() for m in modules])
        groups = {}
        for number, (scheme, modules) in enumerate(layers.quantized.items()):
            # vLLM's head is no Linear, so it must be named.
            targets = ["Linear", *(module for module in modules if module.endswith(LM_HEAD))]
            if len(layers.quantized) > 1:
                own = dict.fromkeys(with_renames(modules))
                others = [name for name in quantized + with_renames(layers.kept) if name not in own]
                targets = target_patterns(own, others)
            groups[f"group_{number}"] = {"targets": targets} | _config_group(scheme, layers)
        formats = {group["format"] for group in groups.values()}
        config: Json = {
            "quant_method": CompressedTensors.name,
            "format": formats.pop() if len(formats) == 1 else "mixed-precision",
            "quantization_status": "compressed",
        }
        # Without this key, transformers decodes the weights when the whole model is first called.
        # With it, transformers takes one scheme for all layers. Engines pass over it.
        if layers.is_called_in_parts and len(groups) == 1:
            config["dequantize"] = True
        if layers.kv_scales:
            strategy = "attn_head" if layers.kv_scales == "head" else "tensor"
            common = {"num_bits": 8, "type": "float", "symmetric": True, "dynamic": False}
            config["kv_cache_scheme"] = common | {"strategy": strategy}
        patterns = ignore_patterns(with_renames(layers.moved), layers.kept_stacks, quantized)
        return config | {"config_groups": groups, "ignore": layers.kept + patterns}

    def notes(self, layers: Layers) -> list[str]:
        def is_decoded_by_transformers(scheme: LayerScheme) -> bool:
            format = self.stored_format(scheme)
            is_plain_fp8 = format.element == E4M3 and format.group in (PER_ROW, PER_TENSOR)
            return is_plain_fp8 or format.is_packed

        notes = []
        if not all(map(is_decoded_by_transformers, expert_schemes(layers))):
            notes.append("transformers cannot decode experts in this scheme; vLLM and SGLang can.")
        elif layers.is_called_in_parts and len(layers.quantized) > 1:
            notes.append(
                "With several schemes, transformers decodes this model only when it is first "
                "called, so call it once before `generate` or sentence-transformers' `encode`."
            )
        return notes + super().notes(layers)

    def refusal_for_transformers(self, layers: Layers) -> str | None:
        if any(scheme.format.is_nvfp4 for scheme in expert_schemes(layers)):
            return _DROPS_GLOBAL_SCALES
        # Lacking a scheme for the experts, it takes the first. Unless FP8, that means packed.
        looks_for_packed = next(iter(layers.quantized)).format.element != E4M3
        all_are_kept = any(map(experts_module, layers.kept)) and not expert_schemes(layers)
        if looks_for_packed and all_are_kept and not layers.family.always_split:
            return _LOSES_KEPT_EXPERTS
        return super().refusal_for_transformers(layers)

    def transformers_loses_experts(self, layers: Layers) -> bool:
        if layers.family.never_split:
            return has_single_experts(layers)
        # If some experts are packed, it looks for packed ones in every layer.
        formats = [self.stored_format(s) for s in expert_schemes(layers)]
        some_are_packed = any(format.is_packed for format in formats)
        some_are_kept = any(map(is_expert, layers.kept))
        return some_are_packed and some_are_kept and not layers.family.always_split


def _supported_groups(format: Format, activations: Activations, for_experts: bool) -> list[Group]:
    if format.element == INT8:
        if activations == "none":
            return [PER_ROW, Group(1, 32), Group(1, 64), Group(1, 128)]
        return [PER_ROW] if for_experts else [PER_ROW, PER_TENSOR]
    if is_static(activations):
        return [PER_TENSOR] if for_experts else [PER_ROW, PER_TENSOR]
    return [PER_ROW, PER_TENSOR, BLOCK]


def _config_group(scheme: LayerScheme, layers: Layers) -> Json:
    """It has as few keys as will do, because engines pin old releases that refuse unknown keys."""
    format, group = scheme.format, scheme.format.group
    number_type = "int" if format.element.is_integer else "float"
    weights: Json
    inputs: Json = {"strategy": "token"}
    if format.is_mxfp8 or format.is_mxfp4:
        weights = inputs = {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
    elif format.is_nvfp4:
        weights = {"strategy": "tensor_group", "group_size": 16}
        weights["scale_dtype"] = "torch.float8_e4m3fn"
        inputs = weights | {"dynamic": "local"}  # The global scale is stored, and the rest are not.
    elif group == BLOCK:
        weights = {"strategy": "block", "block_structure": list(BLOCK)}
        inputs = {"strategy": "group", "group_size": BLOCK.cols}
    elif group in (PER_ROW, PER_TENSOR):
        weights = {"strategy": "channel" if group == PER_ROW else "tensor"}
    else:
        weights = {"strategy": "group", "group_size": group.cols}
    static = is_static(scheme.activations)
    # vLLM's experts take per-tensor weights only with per-tensor activations.
    if (static and not format.is_nvfp4) or (group == PER_TENSOR and expert_schemes(layers)):
        inputs = {"strategy": "tensor"}

    common = {"num_bits": format.element.bits, "type": number_type, "symmetric": True}
    input_activations = None
    if activations_of(scheme) != "none":
        input_activations = common | {"dynamic": not static} | inputs
    return {
        "format": _format_name(format, scheme.activations),
        "weights": common | {"dynamic": False} | weights,
        "input_activations": input_activations,
    }


def _format_name(format: Format, activations: Activations) -> str:
    if format.is_mxfp8:
        return _MXFP8_QUANTIZED
    if format.element == E2M1:
        return _NVFP4_QUANTIZED if format.is_nvfp4 else _MXFP4_QUANTIZED
    if format.element.is_integer:
        return _PACK_QUANTIZED if activations == "none" else "int-quantized"
    return "naive-quantized" if activations == "none" else "float-quantized"


class _Arguments(Struct):
    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: int | None = None
    block_structure: tuple[int, int] | str | None = None
    dynamic: bool | str = False
    actorder: str | bool | None = None
    scale_dtype: str | None = None


class _ConfigGroup(Struct):
    targets: list[str]
    format: str | None = None
    weights: _Arguments | None = None
    input_activations: _Arguments | None = None


class _Config(Struct):
    config_groups: dict[str, _ConfigGroup] | None = None
    format: str | None = None
    ignore: list[str] | None = None
    sparsity_config: Json | None = None
    transform_config: Json | None = None
    kv_cache_scheme: _Arguments | None = None


class _Matcher:
    """A list of module names and of regexes, which start with `re:`."""

    def __init__(self, entries: list[str]) -> None:
        self.names = set(entries)
        self._patterns = [re.compile(entry[3:]) for entry in entries if entry.startswith("re:")]

    def matches(self, module: str) -> bool:
        return module in self.names or any(pattern.match(module) for pattern in self._patterns)


def _layer_finder(config: _Config) -> Callable[[str], DeclaredLayer | None]:
    """A module's own name wins over a regex, and a regex over the class `Linear`."""
    ignored = _Matcher(config.ignore or [])
    groups = (config.config_groups or {}).values()
    layers = {_Matcher(g.targets): _declared(g, g.format or config.format) for g in groups}
    by_class = (layer for targets, layer in layers.items() if layer and "Linear" in targets.names)
    default = next(by_class, None)

    def find(module: str) -> DeclaredLayer | None:
        if ignored.matches(module):
            return None
        by_name = (layer for targets, layer in layers.items() if module in targets.names)
        by_regex = (layer for targets, layer in layers.items() if targets.matches(module))
        return next(by_name, next(by_regex, default))

    return find


def _declared(group: _ConfigGroup, format_name: str | None) -> DeclaredLayer | None:
    weights, inputs = group.weights, group.input_activations
    if weights is None or format_name == "dense":
        return None
    if not weights.symmetric or weights.actorder in ("group", "dynamic", True):
        unreadable("asymmetric or reordered")
    return DeclaredLayer(
        format=_declared_format(weights, format_name),
        activations=_activation_scheme(inputs),
        static=inputs is not None and inputs.dynamic in (False, "local"),
        asymmetric_activations=inputs is not None and not inputs.symmetric,
        exact_scale_shape=True,
    )


def _declared_format(weights: _Arguments, format_name: str | None) -> Format:
    if weights.num_bits not in (4, 8):
        unreadable(f"{weights.num_bits}-bit")
    if weights.type != "int" and weights.num_bits == 4:
        format = _NVFP4 if weights.strategy == "tensor_group" else MXFP4
        if weights.group_size != format.group.cols:
            unreadable(f"4-bit floats in groups of {weights.group_size}")
        return format
    scales = ScaleLevel(_scale_group(weights))
    if weights.type != "int":
        is_mx = format_name == _MXFP8_QUANTIZED and scales.group == MX_GROUP
        return MXFP8 if is_mx else Format(E4M3, scales)
    if format_name != _PACK_QUANTIZED:  # Each code has a byte then, however few its bits.
        return Format(INT8, scales)
    if weights.num_bits == 4 and (scales.group.cols % 16 or scales.group.rows > 1):
        unreadable(f"INT4 in groups of {scales.group}")
    return Format(INT4 if weights.num_bits == 4 else INT8, scales, UNSIGNED_IN_INT32)


def _activation_scheme(arguments: _Arguments | None) -> Scheme | None:
    if arguments and arguments.num_bits == 4 and arguments.type != "int":
        return NVFP4_ACTIVATIONS if arguments.strategy == "tensor_group" else MXFP4_ACTIVATIONS
    if arguments is None or arguments.num_bits != 8:
        return None
    scheme = Scheme(dtype="int8" if arguments.type == "int" else "e4m3", group="tensor")
    if arguments.strategy == "token":
        return replace(scheme, group="row")
    if arguments.strategy == "group" and arguments.group_size:
        scale = "e8m0" if arguments.scale_dtype == "torch.uint8" else "f32"
        return replace(scheme, group=(1, arguments.group_size), scale=scale)
    return scheme


def _scale_group(weights: _Arguments) -> Group:
    strategy, size, block = weights.strategy, weights.group_size, weights.block_structure
    if not strategy:  # Old releases leave it to the group's size, where -1 means a whole row.
        strategy = "tensor"
        if size:
            strategy = "channel" if size < 0 else "group"
    if isinstance(block, str):
        block = msgspec.convert(block.split("x"), tuple[int, int], strict=False)
    if strategy in ("tensor", "channel"):
        return PER_TENSOR if strategy == "tensor" else PER_ROW
    if strategy == "group" and size:
        return Group.checked(1, size)
    if strategy == "block" and block:
        return Group.checked(*block)
    unreadable(f"quantized by the strategy '{strategy}'")
