"""`quant_method: fp8`, as DeepSeek and Qwen release their models, and its kin `mxfp8`."""

import re
from typing import Any

import msgspec
from msgspec import Struct

from fp8conv.errors import InputError
from fp8conv.recipe import Activations
from fp8conv.scheme import Scheme
from fp8conv.targets.base import BLOCK, MX, Declared, Dialect, Layers, Target, is_plain, ragged


class DeepSeek(Target):
    name = "deepseek"
    scale_leaf = "weight_scale_inv"  # It multiplies, despite the name.
    for_engines = True

    def refusal(self, scheme: Scheme, activations: Activations, experts: bool) -> str | None:
        block = (scheme.dtype, scheme.group) == ("e4m3", BLOCK) and scheme.scale in ("f32", "pow2")
        if block and is_plain(scheme) and activations == "dynamic":
            return None
        return "only e4m3 128x128 with f32 or pow2 scales and dynamic activations"

    def misfit(self, module: str, scheme: Scheme, rows: int, cols: int) -> str | None:
        if module.endswith("lm_head"):
            return "vLLM does not quantize the head in this dialect"
        return ragged(module, scheme, rows, cols)

    def config(self, layers: Layers) -> dict[str, Any]:
        if len({scheme.scale for scheme in layers.quantized}) > 1:
            raise InputError(
                "target deepseek has one scheme for the whole model, and the recipe mixes f32 and "
                "pow2 scales; use --target compressed-tensors"
            )
        powers = next(iter(layers.quantized)).scale == "pow2"
        return {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": list(BLOCK),
            **({"scale_fmt": "ue8m0"} if powers else {}),
            "modules_to_not_convert": layers.kept,  # Loaders differ on which of the two they read.
            "ignored_layers": layers.kept,
        }


class _Config(Struct):
    quant_method: str
    weight_block_size: tuple[int, int] | None = None
    activation_scheme: str | None = None
    scale_fmt: str | None = None
    ignored_layers: list[str] | None = None
    modules_to_not_convert: list[str] | None = None


def read(quantization: dict[str, Any]) -> Dialect:
    config = msgspec.convert(quantization, _Config)
    block, static = config.weight_block_size, config.activation_scheme == "static"
    leaves: tuple[str, ...] = ("weight_scale", "weight_scale_inv")
    if config.quant_method.lower() == "mxfp8":
        declared = Declared(Scheme(group=MX, scale="e8m0"), exact_scales=True)
    elif block:
        scheme = Scheme(group=block, scale="pow2" if config.scale_fmt == "ue8m0" else "f32")
        declared, leaves = Declared(scheme, False, static, True), ("weight_scale_inv", "scale")
    else:
        declared = Declared(Scheme(group="tensor"), static=static)

    # Releases list whole names, parents and bare leaves, so any run of whole segments matches.
    # vLLM reads the first list and transformers the second; a module must be in each that exists.
    lists = [
        set(listed) for listed in (config.ignored_layers, config.modules_to_not_convert) if listed
    ]
    patterns = [
        [re.compile(entry) for entry in entries if re.search(r"\.\*|\\", entry)]
        for entries in lists
    ]

    def resolve(module: str) -> Declared | None:
        if not lists:
            return declared
        parts = module.split(".")
        runs = {".".join(parts[i:j]) for j in range(len(parts) + 1) for i in range(j)}
        ignored = all(
            not entries.isdisjoint(runs) or any(pattern.match(module) for pattern in regexes)
            for entries, regexes in zip(lists, patterns, strict=True)
        )
        return None if ignored else declared

    return Dialect(config.quant_method.lower(), resolve, leaves, skips_head=not lists)
