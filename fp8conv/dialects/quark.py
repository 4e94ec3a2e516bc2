"""AMD Quark's checkpoints, which fp8conv reads but does not write."""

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
from fp8conv.formats.format import MXFP4, MXFP8, PER_ROW, PER_TENSOR, Format, Group, ScaleLevel
from fp8conv.formats.types import E4M3, E5M2, E8M0, F32, INT8
from fp8conv.recipes.scheme import Scheme

_ELEMENTS = {"fp8_e4m3": E4M3, "fp8_e5m2": E5M2, "int8": INT8}
# By dtype, qscheme and group size.
_MX_WEIGHTS: dict[tuple[str, str, int | None], Format] = {
    ("fp4", "per_group", 32): MXFP4,
    ("fp8_e4m3", "per_group", 32): MXFP8,
}
_INPUTS = {
    ("fp4", "per_group", 32): MXFP4_ACTIVATIONS,
    ("fp8_e4m3", "per_group", 32): MX_ACTIVATIONS,
    ("fp8_e4m3", "per_tensor", None): ONE_FP8_SCALE,
    ("fp8_e4m3", "per_channel", None): Scheme(group="row"),
    ("fp8_e4m3", "per_group", 128): Scheme(group=(1, 128)),
    ("int8", "per_tensor", None): Scheme(dtype="int8", group="tensor"),
    ("int8", "per_channel", None): Scheme(dtype="int8"),
}


class _Tensors(Struct):
    dtype: str
    qscheme: str | None = None
    group_size: int | None = None
    block_size: tuple[int, int] | None = None
    ch_axis: int | None = None
    scale_format: str | None = None
    symmetric: bool | None = None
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
        if quant_method(quantization) not in (self.name, "quark_mxfp4"):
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
    return DeclaredLayer(
        format=_MX_WEIGHTS.get(weight.key) or _format(weight),
        activations=_INPUTS.get(inputs.key) if inputs else None,
        static=inputs is not None and inputs.is_dynamic is False,
        asymmetric_activations=inputs is not None and inputs.symmetric is False,
    )


def _format(weight: _Tensors) -> Format:
    groups = {"per_tensor": PER_TENSOR}
    if weight.ch_axis in (None, 0):
        groups["per_channel"] = PER_ROW
    if weight.block_size:
        groups["per_block"] = Group.checked(*weight.block_size)
    if weight.dtype not in _ELEMENTS or weight.qscheme not in groups:
        unreadable(f"Quark's {weight.dtype} {weight.qscheme}")
    scale_type = E8M0 if weight.scale_format == "e8m0" else F32
    return Format(_ELEMENTS[weight.dtype], ScaleLevel(groups[weight.qscheme], scale_type))
