"""NVIDIA ModelOpt's unified checkpoints, which fp8conv reads but does not write."""

import fnmatch
import re
from typing import Any

import msgspec
from msgspec import Struct

from fp8conv.scheme import Scheme
from fp8conv.targets.base import BLOCK, MX, Declared, Dialect, unreadable

CONFIG = "hf_quant_config.json"
_ALGORITHMS = {
    "FP8": Declared(Scheme(group="tensor"), static=True),
    "FP8_PER_CHANNEL_PER_TOKEN": Declared(Scheme(group="row")),
    "FP8_PB_WO": Declared(Scheme(group=BLOCK)),
    "MXFP8": Declared(Scheme(group=MX, scale="e8m0")),
}


class _Config(Struct):
    quant_algo: str | None = None
    exclude_modules: list[str] | None = None
    ignore: list[str] | None = None
    quantized_layers: dict[str, "_Config"] | None = None


def _declared(algorithm: str | None) -> Declared | None:
    if algorithm is None:
        return None
    return _ALGORITHMS.get(algorithm.upper()) or unreadable(f"ModelOpt's {algorithm}")


def read(quantization: dict[str, Any]) -> Dialect:
    """From the flat form in config.json, or the nested one in hf_quant_config.json."""
    config = msgspec.convert(quantization.get("quantization", quantization), _Config)
    if config.quant_algo == "MIXED_PRECISION":
        layers = {m: _declared(c.quant_algo) for m, c in (config.quantized_layers or {}).items()}
        return Dialect("modelopt", lambda m: layers.get(m) or layers.get(m.rsplit(".", 2)[0]))
    declared, excluded = _declared(config.quant_algo), config.exclude_modules or config.ignore or []
    globs = [fnmatch.translate(glob) for entry in excluded for glob in (entry, f"*.{entry}")]
    pattern = re.compile("|".join(globs) or "(?!)")
    return Dialect("modelopt", lambda module: None if pattern.match(module) else declared)
