"""NVIDIA ModelOpt's unified checkpoints, which fp8conv reads but does not write."""

import fnmatch
import re
from collections.abc import Callable

import msgspec
from msgspec import Struct

from fp8conv.checkpoint.files import read_json
from fp8conv.checkpoint.source import Checkpoint
from fp8conv.dialects.base import (
    MX_ACTIVATIONS,
    ONE_FP8_SCALE,
    Declaration,
    DeclaredLayer,
    Dialect,
    Json,
    quant_method,
    unreadable,
)
from fp8conv.formats.format import BLOCK, FP8_PER_TENSOR, MXFP8, PER_ROW, Format, ScaleLevel
from fp8conv.formats.types import E4M3
from fp8conv.recipes.scheme import Scheme

_CONFIG_FILE = "hf_quant_config.json"
_ALGORITHMS = {
    "FP8": DeclaredLayer(format=FP8_PER_TENSOR, activations=ONE_FP8_SCALE, static=True),
    "FP8_PER_CHANNEL_PER_TOKEN": DeclaredLayer(
        format=Format(E4M3, ScaleLevel(PER_ROW)), activations=Scheme(group="row")
    ),
    "FP8_PB_WO": DeclaredLayer(format=Format(E4M3, ScaleLevel(BLOCK))),
    "MXFP8": DeclaredLayer(format=MXFP8, activations=MX_ACTIVATIONS),
}


class _Config(Struct):
    quant_algo: str | None = None
    kv_cache_quant_algo: str | None = None
    kv_cache_scheme: Json | str | None = None
    exclude_modules: list[str] | None = None
    ignore: list[str] | None = None
    quantized_layers: dict[str, "_Config"] | None = None


class ModelOpt(Dialect):
    name = "modelopt"

    def read(self, checkpoint: Checkpoint, quantization: Json) -> Declaration | None:
        """From the nested form in hf_quant_config.json, or else the flat one in config.json."""
        method = quant_method(quantization)
        if _CONFIG_FILE in checkpoint.files and method in ("", self.name):
            quantization = read_json(checkpoint.files[_CONFIG_FILE])
        elif method not in (self.name, "modelopt_mxfp8"):
            return None
        config = msgspec.convert(quantization.get("quantization", quantization), _Config)
        is_mixed = config.quant_algo == "MIXED_PRECISION"
        find = _mixed_finder(config) if is_mixed else _uniform_finder(config)
        has_fp8_cache = config.kv_cache_quant_algo == "FP8" or config.kv_cache_scheme is not None
        kv_cache = ONE_FP8_SCALE if has_fp8_cache else None
        return Declaration(dialect=self, label=self.name, layer=find, kv_cache=kv_cache)


def _declared(algorithm: str | None) -> DeclaredLayer | None:
    if algorithm is None:
        return None
    return _ALGORITHMS.get(algorithm.upper()) or unreadable(f"ModelOpt's {algorithm}")


def _mixed_finder(config: _Config) -> Callable[[str], DeclaredLayer | None]:
    listed = config.quantized_layers or {}
    layers = {module: _declared(each.quant_algo) for module, each in listed.items()}
    # One entry covers all of a layer's experts, whose names have two more segments.
    return lambda module: layers.get(module) or layers.get(module.rsplit(".", 2)[0])


def _uniform_finder(config: _Config) -> Callable[[str], DeclaredLayer | None]:
    layer, entries = _declared(config.quant_algo), config.exclude_modules or config.ignore or []
    regexes = [fnmatch.translate(glob) for entry in entries for glob in (entry, f"*.{entry}")]
    excluded = re.compile("|".join(regexes) or "(?!)")
    return lambda module: None if excluded.match(module) else layer
