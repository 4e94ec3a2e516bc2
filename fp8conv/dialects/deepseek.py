"""`quant_method: fp8`, in which DeepSeek and Qwen release their models, and the similar `mxfp8`."""

import re

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from fp8conv.architectures.experts import is_expert
from fp8conv.architectures.names import LM_HEAD
from fp8conv.checkpoint.source import Checkpoint
from fp8conv.dialects.base import (
    MX_ACTIVATIONS,
    NVFP4_ACTIVATIONS,
    ONE_FP8_SCALE,
    Declaration,
    DeclaredLayer,
    Json,
    Layers,
    is_plain,
    quant_method,
)
from fp8conv.dialects.engines import EngineTarget
from fp8conv.dialects.scale_shapes import SCALE_LEAVES
from fp8conv.errors import InputError
from fp8conv.formats.format import (
    BLOCK,
    FP8_PER_TENSOR,
    MXFP4,
    MXFP8,
    NVFP4,
    Format,
    Group,
    ScaleLevel,
    Size,
)
from fp8conv.formats.types import E4M3, F32, POW2, Packing
from fp8conv.recipes.recipe import LayerScheme
from fp8conv.recipes.scheme import Scheme

_FORMATS = [Format(E4M3, ScaleLevel(BLOCK, scale_type)) for scale_type in (F32, POW2)]


class _Config(Struct):
    weight_block_size: tuple[int, int] | None = None
    activation_scheme: str | None = None
    scale_fmt: str | None = None
    kv_cache_quant_algo: str | None = None
    ignored_layers: list[str] | None = None
    modules_to_not_convert: list[str] | None = None


class IgnoreList:
    """Releases list whole names, parents and bare leaves, so any run of whole segments matches."""

    def __init__(self, entries: list[str]) -> None:
        self._names = set(entries)
        self._patterns = [re.compile(entry) for entry in entries if re.search(r"\.\*|\\", entry)]

    def matches(self, module: str) -> bool:
        segments = module.split(".")
        ends = range(len(segments) + 1)
        runs = {".".join(segments[start:end]) for end in ends for start in range(end)}
        return not self._names.isdisjoint(runs) or any(p.match(module) for p in self._patterns)


class DeepSeek(EngineTarget):
    name = "deepseek"
    scale_leaf = "weight_scale_inv"  # It multiplies the codes, despite its name.
    kv_scales = ("tensor",)

    def read(self, checkpoint: Checkpoint, quantization: Json) -> Declaration | None:
        method = quant_method(quantization)
        if method not in ("fp8", "mxfp8", "deepseek_v4_fp8"):
            return None
        config = msgspec.convert(quantization, _Config)
        static = config.activation_scheme == "static"
        leaves = ("weight_scale", "weight_scale_inv")
        if method == "mxfp8":
            layer = DeclaredLayer(format=MXFP8, activations=MX_ACTIVATIONS, exact_scale_shape=True)
        elif config.weight_block_size:
            scale_type = POW2 if config.scale_fmt == "ue8m0" else F32
            format = Format(E4M3, ScaleLevel(Group.checked(*config.weight_block_size), scale_type))
            inputs = Scheme(
                group=(1, format.group.cols), scale="pow2" if scale_type == POW2 else "f32"
            )
            layer = DeclaredLayer(
                format=format,
                activations=ONE_FP8_SCALE if static else inputs,
                static=static,
                exact_scale_shape=True,
            )
            leaves = ("weight_scale_inv", "scale")
        else:
            layer = DeclaredLayer(format=FP8_PER_TENSOR, activations=ONE_FP8_SCALE, static=static)

        # vLLM reads the first list and transformers the second, so a module must be in both.
        given = (config.ignored_layers, config.modules_to_not_convert)
        lists = [IgnoreList(entries) for entries in given if entries]

        def find(module: str) -> DeclaredLayer | None:
            if lists and all(each.matches(module) for each in lists):
                return None
            return _as_stored(layer, module, checkpoint) if is_expert(module) else layer

        return Declaration(
            dialect=self,
            label=method,
            layer=find,
            scale_leaves=leaves,
            kv_cache=ONE_FP8_SCALE if config.kv_cache_quant_algo == "FP8" else None,
            skips_head=not lists,
            for_transformers=layer.format.group == BLOCK,
        )

    def unsupported_reason(self, scheme: LayerScheme, for_experts: bool) -> str | None:
        if scheme.format in _FORMATS and is_plain(scheme) and scheme.activations == "dynamic":
            return None
        return "it supports only e4m3 128x128, with f32 or pow2 scales and dynamic activations"

    def unsupported_shape_reason(self, module: str, format: Format, size: Size) -> str | None:
        if module.endswith(LM_HEAD):
            return "vLLM does not quantize the head in this dialect"
        return super().unsupported_shape_reason(module, format, size)

    def expert_dtype(self, layers: Layers) -> str:
        return "fp8"  # Loaders of this dialect know no name for unquantized experts.

    def quantization_config(self, layers: Layers) -> Json:
        if reason := layers.family.not_as_deepseek:
            raise InputError(
                f"vLLM would misread models of this family in target deepseek, as {reason}; use "
                "--target compressed-tensors"
            )
        scale_types = {scheme.format.scales.type for scheme in layers.quantized}
        if len(scale_types) > 1:
            raise InputError(
                "target deepseek has one scheme for the whole model, and the recipe mixes f32 and "
                "pow2 scales; use --target compressed-tensors"
            )
        config: Json = {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": list(BLOCK),
        }
        if POW2 in scale_types:
            config["scale_fmt"] = "ue8m0"
        if layers.kv_scales:  # SGLang needs this. vLLM waits for its user's --kv-cache-dtype fp8.
            config["kv_cache_quant_algo"] = "FP8"
        return config | {"modules_to_not_convert": layers.kept, "ignored_layers": layers.kept}


def _as_stored(layer: DeclaredLayer, expert: str, checkpoint: Checkpoint) -> DeclaredLayer:
    """DeepSeek-V4's experts can have 4 bits, which only their dtype reliably shows."""
    codes = checkpoint.tensors.get(f"{expert}.weight")
    if codes is None or codes.dtype not in ("I8", "U8"):
        return layer
    if f"{expert}.weight_scale_2" in checkpoint.tensors:  # NVIDIA's conversion.
        static = f"{expert}.input_scale" in checkpoint.tensors
        activations = NVFP4_ACTIVATIONS if static else None
        return DeclaredLayer(
            format=NVFP4, activations=activations, static=static, scale_leaves=("weight_scale",)
        )
    format = replace(MXFP4, packing=Packing(dtype=codes.dtype))
    return replace(layer, format=format, scale_leaves=SCALE_LEAVES)
