"""AMD Quark's MXFP4 checkpoints, which fp8conv reads but does not write."""

import re
from fnmatch import fnmatchcase

import msgspec
from msgspec import Struct

from fp8conv.checkpoint.source import Checkpoint
from fp8conv.dialects.base import (
    MX_ACTIVATIONS,
    MXFP4_ACTIVATIONS,
    ONE_FP8_SCALE,
    Declaration,
    DeclaredLayer,
    Dialect,
    Json,
    quant_method,
    unreadable,
)
from fp8conv.formats.format import FP8_PER_TENSOR, MXFP4, MXFP8, PER_ROW, Format, ScaleLevel
from fp8conv.formats.types import E4M3
from fp8conv.recipes.scheme import Scheme

# By dtype, qscheme and group size. Some MXFP4 releases have their attention in FP8.
_WEIGHTS = {
    ("fp4", "per_group", 32): MXFP4,
    ("fp8_e4m3", "per_group", 32): MXFP8,
    ("fp8_e4m3", "per_tensor", None): FP8_PER_TENSOR,
    ("fp8_e4m3", "per_channel", None): Format(E4M3, ScaleLevel(PER_ROW)),
}
_INPUTS = {
    ("fp4", "per_group", 32): MXFP4_ACTIVATIONS,
    ("fp8_e4m3", "per_group", 32): MX_ACTIVATIONS,
    ("fp8_e4m3", "per_tensor", None): ONE_FP8_SCALE,
    ("fp8_e4m3", "per_channel", None): Scheme(group="row"),
}


class _Tensors(Struct):
    dtype: str
    qscheme: str | None = None
    group_size: int | None = None
    is_dynamic: bool | None = None

    @property
    def key(self) -> tuple[str, str, int | None]:
        grouped = self.qscheme == "per_group"
        return self.dtype, self.qscheme or "", self.group_size if grouped else None


class _Layer(Struct):
    weight: _Tensors | list[_Tensors] | None = None
    input_tensors: _Tensors | list[_Tensors] | None = None


class _Config(Struct):
    global_quant_config: _Layer
    layer_quant_config: dict[str, _Layer] | None = None
    exclude: list[str] | None = None


class Quark(Dialect):
    name = "quark"

    def read(self, checkpoint: Checkpoint, quantization: Json) -> Declaration | None:
        if quant_method(quantization) != self.name:
            return None
        config = msgspec.convert(quantization, _Config)
        default, entries = _declared(config.global_quant_config), config.exclude or []
        own = {glob: _declared(each) for glob, each in (config.layer_quant_config or {}).items()}
        names, globs = set(entries), [entry for entry in entries if "*" in entry]
        regexes = [re.compile(entry[3:]) for entry in entries if entry.startswith("re:")]

        def find(module: str) -> DeclaredLayer | None:
            if module in names or any(regex.match(module) for regex in regexes):
                return None
            if any(fnmatchcase(module, glob) for glob in globs):
                return None
            return next((own[glob] for glob in own if fnmatchcase(module, glob)), default)

        return Declaration(dialect=self, label=self.name, layer=find)


def _declared(layer: _Layer) -> DeclaredLayer | None:
    weight, inputs = layer.weight, layer.input_tensors
    if weight is None:
        return None
    if isinstance(weight, list) or isinstance(inputs, list):
        unreadable("quantized by Quark in two stages")
    if weight.key not in _WEIGHTS:
        unreadable(f"Quark's {weight.dtype} {weight.qscheme}")
    return DeclaredLayer(
        format=_WEIGHTS[weight.key],
        activations=_INPUTS.get(inputs.key) if inputs else None,
        static=inputs is not None and inputs.is_dynamic is False,
    )
