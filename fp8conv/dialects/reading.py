"""Reads a checkpoint of any dialect as a list of weights."""

import json
import re
from typing import NamedTuple, NoReturn

from msgspec import Struct
from msgspec.structs import replace

from fp8conv.architectures.families import Family
from fp8conv.checkpoint.files import CONFIG
from fp8conv.checkpoint.header import Tensor
from fp8conv.checkpoint.source import Checkpoint, Problem
from fp8conv.checkpoint.weights import Weight, plain_weight
from fp8conv.dialects import DIALECTS
from fp8conv.dialects.base import Declaration, Json, UnreadableError, quant_method, unreadable
from fp8conv.dialects.config import IDEOGRAM_FLAG, find_quantization
from fp8conv.dialects.kv_scales import is_kv_scale
from fp8conv.dialects.pairing import INPUT_SCALES, Pairing
from fp8conv.dialects.plain import PLAIN
from fp8conv.dialects.scale_shapes import SCALE_LEAVES, siblings
from fp8conv.dialects.unpaired import unpaired_weights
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
    ".deq_scale",
    ".embedding_quantized",
    "_weight.blocks",
    ".weight_g_idx",
    ".pre_quant_scale",
    ".weight._data",
    ".W_q",
)
_TELLING_KEYS = ("bits", "load_in_4bit", "data_type", "desc_act", "packing_format")
_IN_TRANSFORMERS = "load it in transformers, and call dequantize() and then save_pretrained()"
_REMEDIES = {
    "awq": "turn it into bf16 with compressed-tensors' convert_checkpoint",
    "bitsandbytes": _IN_TRANSFORMERS,
    "mlx": "run mlx_lm.convert --dequantize on it",
}


class Contents(Struct):
    declaration: Declaration
    weights: dict[str, Weight]  # In file order.
    dropped: list[Tensor]  # Markers and scales of the KV cache, which are no weights.
    quantized: bool
    notes: list[str] = []  # For the summary and the manifest of a conversion.

    def activation_scales(self) -> list[Tensor]:
        encodings = (weight.encoding for weight in self.weights.values() if weight.encoding)
        extras = (tensor for encoding in encodings for tensor in encoding.extras)
        return [tensor for tensor in extras if tensor.name.endswith(INPUT_SCALES)]

    def kv_scales(self) -> list[Tensor]:
        endings = (".k_scale", ".v_scale", ".kv_scale")
        return [t for t in self.dropped if is_kv_scale(t) and t.name.endswith(endings)]


class Opened(NamedTuple):
    checkpoint: Checkpoint
    contents: Contents


def read_contents(checkpoint: Checkpoint) -> Contents:
    """Faults go to the checkpoint's `problems`. A format that we do not read is an error."""
    try:
        return _contents(checkpoint, _declaration(checkpoint))
    except UnreadableError as error:
        raise UnreadableError(f"{checkpoint}: {error}", error.what) from None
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
        _refuse(quantization)
    return PLAIN.read(checkpoint, quantization)


def _refuse(quantization: Json) -> NoReturn:
    method = quant_method(quantization)
    if not method and quantization.keys() >= {"bits", "group_size"}:
        method = "mlx"
    details = [
        f"{key}: {json.dumps(quantization[key])}" for key in _TELLING_KEYS if quantization.get(key)
    ]
    if quantization.get("sym") is False:
        details.append("asymmetric")
    what = f"in the format '{method or 'unnamed'}'"
    if details:
        what += f" ({', '.join(details)})"
    if method in _REMEDIES:
        unreadable(what, _REMEDIES[method])
    unreadable(what)


def _contents(checkpoint: Checkpoint, declaration: Declaration) -> Contents:
    tensors, endings = checkpoint.tensors, _FOREIGN + _WEIGHT_SCALES
    suspects = [name for name in declaration.tensors or tensors if name.endswith(endings)]
    suspects = [name for name in suspects if name in tensors and name not in declaration.markers]
    if foreign := next((name for name in suspects if name.endswith(_FOREIGN)), None):
        unreadable(f"GPTQ, AWQ or the like (it has {foreign})")

    is_undeclared = declaration.dialect is PLAIN
    casts = declaration.casts or (is_undeclared and not _has_scaled_weight(tensors))
    encoded = unpaired_weights(checkpoint, declaration, casts)
    pairing = Pairing(checkpoint, declaration)
    used = pairing.used
    used.update(encoded, (t.name for each in encoded.values() for w in each for t in w.tensors))
    paired = pairing.encoded_weights()
    if not declaration.scales_alone:
        checkpoint.problems += [
            Problem(name, f"{name} is a scale whose quantized weight is missing; export it again")
            for name in suspects
            if name not in used
        ]
    if is_undeclared and paired:
        declaration = replace(declaration, label="scaled, with no quantization config")
        checkpoint.problems += _missing_config(checkpoint)
    elif is_undeclared and encoded:
        declaration = replace(declaration, label="cast to FP8, with no scales")
    quantized = bool(paired or encoded) or not is_undeclared

    dropped = [tensors[name] for name in sorted(declaration.markers)]
    if quantized:
        dropped += [t for name, t in tensors.items() if is_kv_scale(t) and name not in used]
    used.update(tensor.name for tensor in dropped)
    used.update(_tied_again_on_loading(checkpoint))
    weights: dict[str, Weight] = {}
    for name, tensor in tensors.items():
        if name in encoded:
            weights |= {weight.name: weight for weight in encoded[name]}
        elif name in paired:
            weights[paired[name].name] = paired[name]
        elif name not in used:
            weights[name] = plain_weight(tensor)
    return Contents(declaration, weights, dropped, quantized)


def _tied_again_on_loading(checkpoint: Checkpoint) -> list[str]:
    """torch saves a tied embedding under each of its names, and safetensors under the first."""
    aliases = [name for header in checkpoint.headers for name in header.aliases]
    if not aliases or "model_type" not in (checkpoint.config or {}):
        return []
    family = Family(checkpoint.config)
    if family.settings.unties_head:
        return []
    return [name for name in aliases if family.may_be_tied(name.rpartition(".")[0])]


def _has_scaled_weight(tensors: dict[str, Tensor]) -> bool:
    in_fp8 = (name for name, tensor in tensors.items() if tensor.dtype.startswith("F8"))
    return any(siblings(tensors, name, SCALE_LEAVES) for name in in_fp8)


def _missing_config(checkpoint: Checkpoint) -> list[Problem]:
    """The scales can be read, and yet transformers and the engines would not look for them."""
    config = checkpoint.config or {}
    if "model_type" not in config or config.get(IDEOGRAM_FLAG):
        return []
    text = f"{CONFIG} does not say that weights are quantized, so loaders would ignore their scales"
    return [Problem(CONFIG, text, fatal=False)]


def unread_contents(checkpoint: Checkpoint, label: str) -> Contents:
    """Each tensor as it is stored, for a checkpoint whose weights cannot be decoded."""
    declaration = replace(PLAIN.read(checkpoint, {}), label=label)
    weights = {name: plain_weight(tensor) for name, tensor in checkpoint.tensors.items()}
    return Contents(declaration, weights, dropped=[], quantized=True)
