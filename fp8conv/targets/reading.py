"""Reads a checkpoint of any dialect as weights: codes paired with their scales, by its config."""

import math
import re
import struct
from functools import cache
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from fp8conv.checkpoint.files import read_json
from fp8conv.checkpoint.header import FLOATS, Shape, Tensor
from fp8conv.checkpoint.source import Checkpoint, Problem, in_parallel
from fp8conv.checkpoint.weights import Encoding, Weight, module_of, sibling
from fp8conv.errors import InputError
from fp8conv.scheme import CODE_DTYPES, Scheme
from fp8conv.targets import comfyui, compressed_tensors, deepseek, modelopt, raw
from fp8conv.targets.base import Declared, Dialect, unreadable

PLAIN = "unquantized"
CONFIG_KEYS = ("quantization_config", "compression_config")
_READERS = {
    "compressed-tensors": compressed_tensors.read,
    "fp8": deepseek.read,
    "mxfp8": deepseek.read,
    "modelopt": modelopt.read,
    "modelopt_mxfp8": modelopt.read,
}
_ELEMENTS = {dtype: element for element, dtype in CODE_DTYPES.items()}
_SCALE_TYPES: dict[str, Any] = {
    "F32": "f32",
    "BF16": "bf16",
    "F16": "f16",
    "F8_E8M0": "e8m0",
    "U8": "e8m0",
}
_SCALE_LEAVES = ("weight_scale", "weight_scale_inv", "scale_weight", "scale")
_INPUT_SCALES = ("input_scale", "activation_scale", "scale_input")
_EXTRAS = (*_INPUT_SCALES, "weight_shape", "comfy_quant", "input_zero_point", "output_scale")
_CACHE_SCALES = (".kv_scale", *(f".{x}_{leaf}" for x in "qkv" for leaf in ("scale", "zero_point")))
_STRAY_SCALES = (".weight_scale", ".weight_scale_inv", ".scale_weight", "_proj_scale_inv")
_FOREIGN: tuple[str, ...] = (
    ".qweight",
    ".qzeros",
    ".weight.absmax",
    ".SCB",
    ".weight_global_scale",
    "_proj_blocks",
)
_FOREIGN += (".weight_scale_2", ".weight_g_idx", ".pre_quant_scale", ".weight._data", ".W_q")
_SUSPECT = _FOREIGN + _STRAY_SCALES


class Contents(Struct):
    dialect: Dialect
    weights: dict[str, Weight]  # In file order.
    dropped: list[Tensor]  # Markers, and scales of the KV cache: meaningless once decoded.

    @property
    def quantized(self) -> bool:
        return self.dialect.name != PLAIN


def read_contents(checkpoint: Checkpoint) -> Contents:
    """Faults go to the checkpoint's `problems`. A format that we do not read is an error."""
    try:
        return _Pairing(checkpoint, _find_dialect(checkpoint)).contents()
    except InputError as error:
        raise InputError(f"{checkpoint}: {error}") from None
    except (ValueError, re.error) as error:
        raise InputError(
            f"{checkpoint} has a broken quantization config ({error}); correct it"
        ) from None


def _find_dialect(checkpoint: Checkpoint) -> Dialect:
    config = checkpoint.config or {}
    holders = [config, *(part for part in config.values() if isinstance(part, dict))]
    found = next((part[key] for part in holders for key in CONFIG_KEYS if part.get(key)), None)
    if found is not None and not isinstance(found, dict):
        raise ValueError("it is not an object")
    method = (
        str((found or {}).get("quant_method", "")).lower().replace("compressed_", "compressed-")
    )
    if method == raw.METHOD or raw.METHOD in checkpoint.metadata:
        if checkpoint.manifest is None:
            raise InputError("raw output cannot be read without its manifest; put that beside it")
        return raw.read(checkpoint.manifest)
    if modelopt.CONFIG in checkpoint.files and method in ("", "modelopt"):
        return modelopt.read(read_json(checkpoint.files[modelopt.CONFIG]))
    if found:
        return (_READERS.get(method) or unreadable(f"in the format '{method or 'unnamed'}'"))(found)
    return comfyui.read(checkpoint) or Dialect(PLAIN, lambda module: None, _SCALE_LEAVES)


class _Fault(Exception):
    """Why a weight cannot be decoded: the end of a sentence that starts with its name."""


@cache
def _as_stored(scheme: Scheme, code_dtype: str, scale_dtype: str) -> Scheme:
    """The declared scheme, with the types that the tensors really have."""
    element, scale = _ELEMENTS.get(code_dtype, "int8"), _SCALE_TYPES.get(scale_dtype)
    if (element == "int8") != (scheme.dtype == "int8"):
        raise _Fault(f"is {code_dtype}, but the config says {scheme.dtype}; correct the config")
    if scale is None or (
        (scale == "e8m0") != (scheme.scale == "e8m0") and scale_dtype != "F8_E8M0"
    ):
        raise _Fault(f"has {scale_dtype} scales, which do not fit {scheme}; export it again")
    return replace(
        scheme, dtype=element, scale="pow2" if (scale, scheme.scale) == ("f32", "pow2") else scale
    )


def is_cache_scale(tensor: Tensor) -> bool:
    """Whether it scales the KV cache, by one number or by one for each head."""
    per_head = len(tensor.shape) == 3 and tensor.shape[1:] == (1, 1)
    return tensor.name.endswith(_CACHE_SCALES) and (per_head or math.prod(tensor.shape) == 1)


def _squeezed(shape: Shape) -> list[int]:
    return [size for size in shape if size != 1]


class _Pairing:
    def __init__(self, checkpoint: Checkpoint, dialect: Dialect) -> None:
        self.checkpoint, self.dialect, self.tensors = checkpoint, dialect, checkpoint.tensors
        self.packed_shapes: dict[str, bytearray] = {}

    def complain(self, name: str, text: str, fatal: bool = True) -> None:
        self.checkpoint.problems.append(Problem(name, f"{name} {text}", fatal))

    def find(self, name: str, leaves: tuple[str, ...]) -> list[Tensor]:
        stem = name[:-6] if name.endswith(".weight") else None
        names = [stem + leaf if stem else sibling(name, leaf) for leaf in leaves]
        return [self.tensors[name] for name in dict.fromkeys(names) if name in self.tensors]

    def contents(self) -> Contents:
        tensors = self.tensors
        suspects = [name for name in tensors if name.endswith(_SUSPECT)]
        if foreign := next((name for name in suspects if name.endswith(_FOREIGN)), None):
            unreadable(f"GPTQ, AWQ, 4-bit or the like (it has {foreign})")
        shapes = [
            t for t in tensors.values() if t.dtype[0] == "I" and t.name.endswith(".weight_shape")
        ]
        read = in_parallel(Tensor.read, shapes, self.checkpoint.store)
        self.packed_shapes = dict(zip((tensor.name for tensor in shapes), read, strict=True))

        encoded: dict[str, Weight] = {}
        used = set(self.dialect.markers)
        for tensor in tensors.values():
            if tensor.dtype not in FLOATS and tensor.name not in used and self.is_codes(tensor):
                try:
                    encoded[tensor.name] = weight = self.pair(tensor)
                    used.update([part.name for part in weight.tensors])
                except _Fault as fault:
                    self.complain(tensor.name, str(fault))
                    used.update(part.name for part in self.find(tensor.name, _SCALE_LEAVES))
        for name, weight in list(encoded.items()):
            if weight.encoding and weight.encoding.scheme.also_columnwise:
                twin = encoded.pop(name + raw.TWIN_SUFFIX, None)
                encoded[name] = replace(weight, encoding=replace(weight.encoding, twin=twin))
        for name in suspects:
            if name not in used and not self.dialect.scales_alone:
                self.complain(name, "is a scale whose 8-bit weight is missing; export it again")

        dialect, dropped = self.dialect, [tensors[name] for name in self.dialect.markers]
        if encoded and dialect.name == PLAIN:
            dialect = replace(dialect, name="scaled FP8, no config")
        if dialect.name != PLAIN:
            cache_scales = [t for n, t in tensors.items() if is_cache_scale(t) and n not in used]
            dropped += cache_scales
            used.update(tensor.name for tensor in cache_scales)
        weights = [
            encoded.get(name) or Weight(name, tensor.shape, tensor)
            for name, tensor in tensors.items()
            if name in encoded or name not in used
        ]
        return Contents(dialect, {weight.name: weight for weight in weights}, dropped)

    def is_codes(self, tensor: Tensor) -> bool:
        """An 8-bit tensor that is no weight and has no scale, a mask say, is just data."""
        name = tensor.name
        if name.endswith(".weight_packed"):
            return True
        if len(tensor.shape) < 2:
            return False
        if tensor.dtype in ("U8", "I32", "U32") and name.endswith(".weight"):
            unreadable(f"packed into {tensor.dtype} (it has {name})")
        weight = name.endswith((".weight", "experts.gate_up_proj", "experts.down_proj"))
        return tensor.dtype in _ELEMENTS and (weight or bool(self.find(name, _SCALE_LEAVES)))

    def pair(self, codes: Tensor) -> Weight:
        name = codes.name.removesuffix("_packed")
        found = self.find(name, _SCALE_LEAVES)
        if len(found) != 1:
            raise _Fault(
                f"is 8-bit and has {'several scales' if found else 'no scale'}; export it again"
            )
        scales, declared = found[0], self.dialect.declared(module_of(name))
        if declared is None:
            if math.prod(scales.shape) != 1 or self.checkpoint.config is not None:
                raise _Fault(
                    "is 8-bit, but the config ignores it or gives it no scheme; correct the config"
                )
            declared = Declared(Scheme(dtype=_ELEMENTS.get(codes.dtype, "int8"), group="tensor"))
        if declared.packed != (name != codes.name) or (declared.packed and codes.dtype != "I32"):
            raise _Fault("is not packed the way the config says; correct the config")
        scheme = _as_stored(declared.scheme, codes.dtype, scales.dtype)
        extras = self.find(name, _EXTRAS)
        for zero in self.find(name, ("weight_zero_point",)):  # Old releases wrote them as zeros.
            if any(zero.read()):
                unreadable("asymmetric")
            extras.append(zero)

        shape = self.packed_shape(name, codes) if declared.packed else declared.shape or codes.shape
        smoothing = tuple(self.find(name, ("shift", "smooth")) if scheme.smoothing else ())
        encoding = Encoding(scheme, scales, declared.packed, smoothing, tuple(extras))
        weight = Weight(name, shape, codes, encoding)
        self.check_shapes(weight, encoding, declared)
        if scales not in self.find(name, self.dialect.scale_leaves):
            wanted = sibling(name, self.dialect.scale_leaves[0])
            self.complain(scales.name, f"must be named {wanted} in this dialect", fatal=False)
        if declared.static and not self.find(name, _INPUT_SCALES):
            self.complain(name, "has static activations but no input scale", fatal=False)
        return weight

    def packed_shape(self, name: str, codes: Tensor) -> Shape:
        data = self.packed_shapes.get(f"{name}_shape", b"")
        shape = (
            struct.unpack("<2q" if len(data) == 16 else "<2i", data)
            if len(data) in (8, 16)
            else None
        )
        if shape is None or min(shape) < 0 or codes.shape != (shape[0], -(-shape[1] // 4)):
            raise _Fault("has no weight_shape that fits its packed codes; export it again")
        return shape

    def check_shapes(self, weight: Weight, encoding: Encoding, declared: Declared) -> None:
        scheme, scales = encoding.scheme, encoding.scales
        if len(weight.shape) < 2 or min(weight.shape) < 1:
            raise _Fault("is 8-bit but no matrix; export it again")
        stack, (rows, cols) = weight.shape[:-2], weight.stored_shape
        if not encoding.packed and weight.tensor.shape != (*stack, rows, scheme.pitch(cols)):
            raise _Fault("has a shape that does not fit its scheme; export it again")
        wanted = stack + scheme.scale_shape(rows, cols)
        if _squeezed(scales.shape) != _squeezed(wanted):
            raise _Fault(
                f"has scales of shape {list(scales.shape)}, but {scheme} needs {list(wanted)}; "
                "correct the config or export it again"
            )
        vectors = [(vector.dtype, vector.shape) for vector in encoding.smoothing]
        if vectors != [("F32", (cols,))] * (2 if scheme.smoothing else 0):
            raise _Fault("lacks the shift and smooth vectors of its scheme; convert again")
        if declared.exact_scales and scheme.group != "tensor" and scales.shape != wanted:
            text = f"has shape {list(scales.shape)}, but loaders need {list(wanted)}"
            self.complain(scales.name, text, fatal=False)
