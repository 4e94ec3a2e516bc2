"""The dialects that are only a label on a known layout. To read another, add a row."""

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from fp8conv.checkpoint.header import Tensor
from fp8conv.checkpoint.source import Checkpoint
from fp8conv.checkpoint.weights import Quirk, RowMaxima, WordsDownColumns
from fp8conv.dialects.base import (
    MX_ACTIVATIONS,
    Declaration,
    DeclaredLayer,
    Dialect,
    Json,
    has_packed_weights,
    named_with,
    quant_method,
    unreadable,
    with_usual_names,
)
from fp8conv.dialects.deepseek import IgnoreList
from fp8conv.dialects.scale_shapes import codes_of
from fp8conv.formats.format import MXFP8, PER_COLUMN, PER_ROW, Format, Group, ScaleLevel
from fp8conv.formats.types import E4M3, INT8, Packing
from fp8conv.recipes.scheme import Scheme

_FP8, _INT8 = Format(E4M3, ScaleLevel(PER_ROW)), Format(INT8, ScaleLevel(PER_ROW))
_OFF = (None, False)


class _Label(Struct, frozen=True):
    method: str  # The config's `quant_method`.
    format: Format
    activations: Scheme | None = None
    settings: dict[str, tuple[object, ...]] = {}  # The values that other keys must have.
    group_key: str | None = None  # The key that has the group, if that is not the format's.
    ignore_key: str | None = None  # The key that lists the unquantized layers.
    leaves: dict[str, str] = {}  # The usual ends of its tensors' names.
    markers: tuple[str, ...] = ()  # The ends of the names of tensors that decoding does not need.
    quirk: Quirk | None = None
    has_transposed_stacks: bool = False


_GPTQ = _Label(
    "gptq",
    replace(_INT8, packing=Packing(dtype=INT8.dtype, unsigned=True), transposed=True),
    settings={"bits": (8,), "sym": (True, None), "desc_act": _OFF, "is_marlin_format": _OFF}
    | {"checkpoint_format": (None, "gptq", "gptq_v2")},
    group_key="group_size",
    leaves={"qweight": "weight", "scales": "weight_scale"},
    markers=("qzeros", "g_idx"),
    quirk=WordsDownColumns(),
)
_SCALE_INV = {"weight_scale_inv": "weight_scale"}
_LABELS = [
    _Label(
        "fbgemm_fp8",
        _FP8,
        Scheme(),
        ignore_key="modules_to_not_convert",
        markers=("input_scale_ub",),
        has_transposed_stacks=True,
    ),
    _Label("w8a8_fp8", _FP8, Scheme()),
    _Label("w8a8_int8", _INT8, Scheme(dtype="int8")),
    _Label("auto-round-int8", _INT8, Scheme(dtype="int8")),
    _Label(
        "blockwise_int8",
        _INT8,
        Scheme(dtype="int8", group=(1, 128)),
        group_key="weight_block_size",
        leaves=_SCALE_INV,
    ),
    _Label("gemma", _INT8, markers=("input_activation_scale", "output_activation_scale")),
    _Label(
        "bitsandbytes",
        _INT8,
        settings={"load_in_8bit": (True,)},
        leaves={"SCB": "weight_scale"},
        markers=("weight_format",),
        quirk=RowMaxima(),
    ),
    _GPTQ,
    replace(
        _GPTQ,
        method="auto-round",
        settings={"bits": (8,), "sym": (True, None), "data_type": (None, "int")}
        | {"packing_format": (None, "auto_round:auto_gptq", "auto_round:gptq")},
    ),
    _Label(
        "auto-round",
        _FP8,
        settings={"bits": (8,), "data_type": ("fp", "fp8")},
        group_key="group_size",
        leaves=_SCALE_INV,
    ),
    _Label(
        "auto-round",
        MXFP8,
        MX_ACTIVATIONS,
        settings={"bits": (8,), "data_type": ("mx_fp", "mx_fp8")},
    ),
]


class _Overrides(Struct):
    dynamic: dict[str, Json] | None = None
    extra_config: dict[str, Json] | None = None


class Labelled(Dialect):
    name = "labelled"

    def read(self, checkpoint: Checkpoint, quantization: Json) -> Declaration | None:
        label = next((label for label in _LABELS if _fits(label, quantization)), None)
        if label is None:
            return None
        tensors = with_usual_names(checkpoint.tensors, label.leaves)
        _require_one_format(label.method, quantization, tensors)
        if isinstance(label.quirk, WordsDownColumns):
            tensors |= {n: _as_codes(t) for n, t in tensors.items() if t.name.endswith(".qweight")}
        format = label.format
        if label.group_key:
            format = _with_group(format, _group(quantization.get(label.group_key)))
        layer = DeclaredLayer(format=format, activations=label.activations, quirk=label.quirk)
        entries = quantization.get(label.ignore_key or "") or []
        ignored = IgnoreList(msgspec.convert(entries, list[str]))

        def find(module: str) -> DeclaredLayer | None:
            codes = codes_of(tensors, module)
            if codes and len(codes.shape) == 3 and label.has_transposed_stacks:
                return replace(layer, format=_with_group(format, PER_COLUMN))
            is_quantized = not ignored.matches(module) if label.ignore_key else codes
            return layer if is_quantized else None

        return Declaration(
            dialect=self,
            label=label.method,
            layer=find,
            tensors=tensors,
            markers=named_with(tensors, label.markers),
            skips_head=True,
        )


def _fits(label: _Label, quantization: Json) -> bool:
    has_settings = all(quantization.get(key) in values for key, values in label.settings.items())
    return quant_method(quantization) == label.method and has_settings


def _require_one_format(method: str, quantization: Json, tensors: dict[str, Tensor]) -> None:
    """Some tools let single layers have other settings, or pack them into fewer bits."""
    config = msgspec.convert(quantization, _Overrides)
    for own in [*(config.dynamic or {}).values(), *(config.extra_config or {}).values()]:
        keys = own.keys() & {"bits", "group_size", "sym", "desc_act", "data_type"}
        is_quantized = own.get("bits") not in (16, 32)
        if is_quantized and any(own[key] != quantization.get(key) for key in keys):
            unreadable(f"in the format '{method}' with other settings for some layers")
    if has_packed_weights(tensors):
        unreadable(f"in the format '{method}' with under 8 bits in some layers")


def _as_codes(words: Tensor) -> Tensor:
    if words.dtype != "I32" or len(words.shape) != 2:
        unreadable(f"GPTQ's, packed into {words.dtype} {list(words.shape)}")
    return replace(words, dtype=INT8.dtype, shape=(4 * words.shape[0], words.shape[1]))


def _group(setting: object) -> Group:
    """A block is two numbers. One number is a part of a row, and -1 all of it."""
    if isinstance(setting, list) and list(map(type, setting)) == [int, int]:
        return Group.checked(*setting)
    if not isinstance(setting, int):
        raise ValueError(f"{setting} is no size of a group")
    return PER_ROW if setting == -1 else Group.checked(1, setting)


def _with_group(format: Format, weight_group: Group) -> Format:
    group = weight_group.transposed() if format.transposed else weight_group
    return replace(format, scales=replace(format.scales, group=group))
