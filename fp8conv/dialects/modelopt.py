"""NVIDIA ModelOpt's unified checkpoints, which TensorRT-LLM, vLLM and SGLang read."""

import fnmatch
import re
from collections.abc import Callable, Collection, Iterable
from itertools import chain

import msgspec
from msgspec import Struct

from fp8conv.architectures.experts import experts_module
from fp8conv.checkpoint.files import read_json
from fp8conv.checkpoint.header import Output, Shape
from fp8conv.checkpoint.source import Checkpoint
from fp8conv.dialects.base import (
    MX_ACTIVATIONS,
    NVFP4_ACTIVATIONS,
    ONE_FP8_SCALE,
    Declaration,
    DeclaredLayer,
    Json,
    Layers,
    activations_of,
    is_plain,
    quant_method,
    unreadable,
)
from fp8conv.dialects.engines import EngineTarget, with_engines_names
from fp8conv.formats.format import (
    BLOCK,
    FP8_PER_TENSOR,
    MXFP8,
    NVFP4,
    PER_ROW,
    Format,
    Group,
    Part,
    ScaleLevel,
)
from fp8conv.formats.types import E4M3, INT8
from fp8conv.recipes.recipe import LayerScheme, is_static
from fp8conv.recipes.scheme import Scheme

_CONFIG_FILE = "hf_quant_config.json"
_MIXED, _PER_ROW = "MIXED_PRECISION", "FP8_PER_CHANNEL_PER_TOKEN"
# Engines recognize the dialect by this name. The version is that of the layout that is written.
_PRODUCER = {"name": "modelopt", "version": "0.49.0"}
_WRITTEN = {
    "FP8": DeclaredLayer(format=FP8_PER_TENSOR, activations=ONE_FP8_SCALE, static=True),
    _PER_ROW: DeclaredLayer(format=Format(E4M3, ScaleLevel(PER_ROW)), activations=Scheme()),
    "MXFP8": DeclaredLayer(format=MXFP8, activations=MX_ACTIVATIONS),
    "NVFP4": DeclaredLayer(format=NVFP4, activations=NVFP4_ACTIVATIONS, static=True),
    "W4A16_NVFP4": DeclaredLayer(format=NVFP4),
}
_ALGORITHMS = _WRITTEN | {
    "FP8_PB_WO": DeclaredLayer(format=Format(E4M3, ScaleLevel(BLOCK))),
    "FP8_BLOCK_SCALES": DeclaredLayer(
        format=Format(E4M3, ScaleLevel(BLOCK)), scale_leaves=("weight_scale", "weight_scale_inv")
    ),
    "W8A16": DeclaredLayer(format=Format(INT8, ScaleLevel(PER_ROW))),
    "W8A16_FP8": DeclaredLayer(format=FP8_PER_TENSOR),
}
_NOT_FOR_TRANSFORMERS = (
    "transformers does not apply the scales of a ModelOpt checkpoint. TensorRT-LLM, vLLM and "
    "SGLang load it; for transformers, run fp8conv dequantize"
)


class _Config(Struct):
    quant_algo: str | None = None
    group_size: int | None = None
    kv_cache_quant_algo: str | None = None
    kv_cache_scheme: Json | str | None = None
    exclude_modules: list[str] | None = None
    ignore: list[str] | None = None
    config_groups: dict[str, Json] | None = None
    quantized_layers: dict[str, "_Config"] | None = None


class ModelOpt(EngineTarget):
    name = "modelopt"
    scalar_shape = kv_scale_shape = ()
    kv_scales = ("tensor",)
    note_on_refusal = (
        "This is ModelOpt's dialect, for TensorRT-LLM, vLLM and SGLang; for transformers, "
        "dequantize."
    )

    def read(self, checkpoint: Checkpoint, quantization: Json) -> Declaration | None:
        """From the nested form in hf_quant_config.json, or else the flat one in config.json."""
        method = quant_method(quantization)
        if _CONFIG_FILE in checkpoint.files and method in ("", self.name):
            quantization = read_json(checkpoint.files[_CONFIG_FILE])
        elif not method.startswith(self.name) and (method or "quant_algo" not in quantization):
            return None
        if "quant_type" in quantization:
            unreadable("ModelOpt's own, as diffusers saves them")
        config = msgspec.convert(quantization.get("quantization", quantization), _Config)
        find = _mixed_finder(config) if config.quant_algo == _MIXED else _uniform_finder(config)
        return Declaration(dialect=self, label=self.name, layer=find, kv_cache=_kv_cache(config))

    def unsupported_reason(self, scheme: LayerScheme, for_experts: bool) -> str | None:
        algorithm = _algorithm(scheme)
        if algorithm is None or not is_plain(scheme):
            return (
                "it supports NVFP4, e4m3 per tensor with static activations, and MXFP8 and e4m3 "
                "per row with dynamic ones"
            )
        if for_experts and algorithm == _PER_ROW:
            return "a scale per row is not supported for experts"
        return None

    def unsupported_mixture_reason(self, schemes: Collection[Scheme]) -> str | None:
        formats = {scheme.format for scheme in schemes}
        if len(formats) > 1 and (NVFP4 not in formats or _WRITTEN[_PER_ROW].format in formats):
            return "its engines mix only NVFP4 with MXFP8, or with e4m3 per tensor"
        return None

    def outputs(self, name: str, shape: Shape, format: Format) -> dict[Part, Output]:
        outputs = super().outputs(name, shape, format)
        if format.group == PER_ROW:
            scales = outputs["scales"]
            outputs["scales"] = Output(scales.name, scales.dtype, scales.shape[:-1])
        return outputs

    def kv_scale_name(self, attention: str, letter: str) -> str:
        return f"{attention}.{letter}_proj.{letter}_scale"

    def refusal_for_transformers(self, layers: Layers) -> str:
        return _NOT_FOR_TRANSFORMERS

    def configs(self, config: Json, layers: Layers) -> dict[str, Json]:
        """TensorRT-LLM prefers this nested form, and the other engines the flat one."""
        named = with_engines_names(layers)
        nested = _algorithms(named) | {
            "kv_cache_quant_algo": "FP8" if layers.kv_scales else None,
            "exclude_modules": _excluded(named),
        }
        own_file = {_CONFIG_FILE: {"producer": _PRODUCER, "quantization": nested}}
        return own_file | super().configs(config, layers)

    def quantization_config(self, layers: Layers) -> Json:
        config = {"quant_method": self.name, "producer": _PRODUCER} | _algorithms(layers)
        if layers.kv_scales:
            config["kv_cache_scheme"] = {"num_bits": 8, "type": "float", "dynamic": False}
        return config | {"ignore": _excluded(layers)}


def _algorithm(scheme: LayerScheme) -> str | None:
    activations = activations_of(scheme)
    wanted = scheme.format, activations != "none", is_static(activations)
    for name, layer in _WRITTEN.items():
        if (layer.format, layer.activations is not None, layer.static) == wanted:
            return name
    return None


def _algorithms(layers: Layers) -> Json:
    """The keys that say how each layer is quantized."""
    by_module: dict[str, Json] = {}
    for scheme, modules in layers.quantized.items():
        entry: Json = {"quant_algo": _algorithm(scheme)}
        if scheme.format.group.cols:
            entry["group_size"] = scheme.format.group.cols
        by_module |= dict.fromkeys(_as_engines_build(modules), entry)
    first, *others = by_module.values()
    if all(entry == first for entry in others):
        return dict(first)
    return {"quant_algo": _MIXED, "quantized_layers": dict(sorted(by_module.items()))}


def _as_engines_build(modules: Iterable[str]) -> list[str]:
    """All of a layer's experts are one module."""
    return list(dict.fromkeys(experts_module(module) or module for module in modules))


def _excluded(layers: Layers) -> list[str]:
    excluded = _as_engines_build(layers.kept)
    quantized = "\n".join(_as_engines_build(chain(*layers.quantized.values())))
    # vLLM also excludes whatever contains an entry, as gate_proj contains gate. Brackets around
    # the last letter make a glob of it that matches the same name, and lies in no other.
    return [f"{name[:-1]}[{name[-1]}]" if name in quantized else name for name in excluded]


def _kv_cache(config: _Config) -> Scheme | None:
    scheme = config.kv_cache_scheme
    name = config.kv_cache_quant_algo or scheme
    if isinstance(name, dict):
        name = "FP8" if name.get("num_bits", 8) == 8 else "NVFP4"
    return {"FP8": ONE_FP8_SCALE, "NVFP4": NVFP4_ACTIVATIONS}.get(str(name).upper())


def _declared(config: _Config) -> DeclaredLayer | None:
    if config.quant_algo is None:
        return None
    algorithm = config.quant_algo.upper()
    if algorithm == "INT8_PB_WO":
        group = Group.checked(1, config.group_size or 0)
        return DeclaredLayer(format=Format(INT8, ScaleLevel(group)))
    return _ALGORITHMS.get(algorithm) or unreadable(f"ModelOpt's {algorithm}")


def _mixed_finder(config: _Config) -> Callable[[str], DeclaredLayer | None]:
    listed = config.quantized_layers or {}
    layers = {module: _declared(each) for module, each in listed.items()}

    def experts_of(module: str) -> str:
        """One entry covers all of a layer's experts, whether single or stacked."""
        return experts_module(module) or module.rpartition(".")[0]

    return lambda module: layers.get(module) or layers.get(experts_of(module))


def _uniform_finder(config: _Config) -> Callable[[str], DeclaredLayer | None]:
    layer, entries = _declared(config), config.exclude_modules or config.ignore or []
    groups = (config.config_groups or {}).values()
    is_weight_only = groups and not any(group.get("input_activations") for group in groups)
    if is_weight_only and config.quant_algo == "NVFP4":
        layer = _ALGORITHMS["W4A16_NVFP4"]
    regexes = [fnmatch.translate(glob) for entry in entries for glob in (entry, f"*.{entry}")]
    excluded = re.compile("|".join(regexes) or "(?!)")

    def find(module: str) -> DeclaredLayer | None:
        experts = experts_module(module)
        return None if excluded.match(module) or (experts and excluded.match(experts)) else layer

    return find
