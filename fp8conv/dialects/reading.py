"""Reads a checkpoint of any dialect as a list of weights."""

import re
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from fp8conv.checkpoint.header import Tensor
from fp8conv.checkpoint.source import Checkpoint, Problem
from fp8conv.checkpoint.weights import Weight, plain_weight
from fp8conv.dialects import DIALECTS
from fp8conv.dialects.base import Declaration, quant_method, unreadable
from fp8conv.dialects.config import find_quantization
from fp8conv.dialects.kv_scales import is_kv_scale
from fp8conv.dialects.pairing import Pairing
from fp8conv.dialects.plain import PLAIN
from fp8conv.errors import InputError

_WEIGHT_SCALES = (
    ".weight_scale",
    ".weight_scale_inv",
    ".scale_weight",
    ".weight_global_scale",
    ".weight_scale_2",
    "_proj_scale_inv",
    "_proj_scales",
)
# Tensors by which the formats that fp8conv does not read give themselves away.
_FOREIGN = (
    ".qweight",
    ".qzeros",
    ".weight.absmax",
    ".SCB",
    "_weight.blocks",
    ".weight_g_idx",
    ".pre_quant_scale",
    ".weight._data",
    ".W_q",
)


class Contents(Struct):
    declaration: Declaration
    weights: dict[str, Weight]  # In file order.
    dropped: list[Tensor]  # Markers and scales of the KV cache, which are no weights.
    quantized: bool


class Opened(NamedTuple):
    checkpoint: Checkpoint
    contents: Contents


def read_contents(checkpoint: Checkpoint) -> Contents:
    """Faults go to the checkpoint's `problems`. A format that we do not read is an error."""
    try:
        return _contents(checkpoint, _declaration(checkpoint))
    except InputError as error:
        raise InputError(f"{checkpoint}: {error}") from None
    except (ValueError, re.error) as error:
        raise InputError(
            f"{checkpoint} has a broken quantization config ({error}); correct it"
        ) from None


def read_sound_contents(checkpoint: Checkpoint) -> Contents:
    """The same, for a checkpoint that must have no fault that prevents reading its weights."""
    checkpoint.require_sound()
    contents = read_contents(checkpoint)
    checkpoint.require_sound()
    return contents


def _declaration(checkpoint: Checkpoint) -> Declaration:
    quantization = find_quantization(checkpoint.config or {})
    for dialect in DIALECTS:
        if declaration := dialect.read(checkpoint, quantization):
            return declaration
    if quantization:
        unreadable(f"in the format '{quant_method(quantization) or 'unnamed'}'")
    return PLAIN.read(checkpoint, quantization)


def _contents(checkpoint: Checkpoint, declaration: Declaration) -> Contents:
    tensors, endings = checkpoint.tensors, _FOREIGN + _WEIGHT_SCALES
    suspects = [name for name in tensors if name.endswith(endings)]
    if foreign := next((name for name in suspects if name.endswith(_FOREIGN)), None):
        unreadable(f"GPTQ, AWQ or the like (it has {foreign})")

    pairing = Pairing(checkpoint, declaration)
    encoded, used = pairing.encoded_weights(), pairing.used
    if not declaration.scales_alone:
        checkpoint.problems += [
            Problem(name, f"{name} is a scale whose quantized weight is missing; export it again")
            for name in suspects
            if name not in used
        ]
    if encoded and declaration.dialect is PLAIN:
        declaration = replace(declaration, label="scaled FP8, no config")
    quantized = bool(encoded) or declaration.dialect is not PLAIN

    dropped = [tensors[name] for name in declaration.markers]
    if quantized:
        dropped += [t for name, t in tensors.items() if is_kv_scale(t) and name not in used]
    used.update(tensor.name for tensor in dropped)
    weights = [
        encoded.get(name) or plain_weight(tensor)
        for name, tensor in tensors.items()
        if name in encoded or name not in used
    ]
    return Contents(declaration, {weight.name: weight for weight in weights}, dropped, quantized)
