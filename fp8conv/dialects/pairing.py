"""Pairs each tensor of codes with its scales, and checks both against what the config declares."""

import math
import struct
from functools import cache

from msgspec.structs import replace

from fp8conv.architectures.experts import DOWN, GATE_UP
from fp8conv.checkpoint.header import FLOATS, Shape, Tensor, same_but_for_ones
from fp8conv.checkpoint.source import Checkpoint, Problem, in_parallel
from fp8conv.checkpoint.weights import (
    Encoding,
    RowMaxima,
    Smoothing,
    Weight,
    module_of,
    one_matrix,
    sibling,
)
from fp8conv.dialects.base import Declaration, DeclaredLayer, unreadable
from fp8conv.dialects.compressed_tensors import INPUT_GLOBAL_SCALE
from fp8conv.dialects.raw import COLUMNWISE_SUFFIX
from fp8conv.dialects.scale_shapes import ELEMENTS_BY_DTYPE, SCALE_LEAVES, siblings
from fp8conv.formats.format import PER_TENSOR, Format, Part
from fp8conv.formats.types import BF16, E4M3_SCALE, E8M0, F16, F32, POW2

SCALE_TYPES_BY_DTYPE = {
    "F32": F32,
    "BF16": BF16,
    "F16": F16,
    "F8_E8M0": E8M0,
    "F8_E4M3": E4M3_SCALE,
}
INPUT_SCALES = ("input_scale", "activation_scale", "scale_input", INPUT_GLOBAL_SCALE)
_PACKED_NAMES = (".weight_packed", f"{GATE_UP}_blocks", f"{DOWN}_blocks")
_ZERO_POINTS = ("weight_zero_point", "weight_offset")
_EXTRAS = (*INPUT_SCALES, "input_zero_point", "weight_shape", "comfy_quant", "output_scale")
_SHAPE_LAYOUTS = {8: "<2i", 16: "<2q"}  # Of a `weight_shape` tensor, by its size.
_PACKED_OTHERWISE = "is not packed the way the config says; correct the config"


class _Fault(Exception):
    """Why a weight cannot be decoded, as the end of a sentence that starts with its name."""


class Pairing:
    def __init__(self, checkpoint: Checkpoint, declaration: Declaration) -> None:
        self._checkpoint, self._declaration = checkpoint, declaration
        self._tensors = declaration.tensors or checkpoint.tensors
        self.used = set(declaration.markers)  # The tensors that are no weights of their own.
        shapes = [
            tensor
            for name, tensor in self._tensors.items()
            if tensor.dtype[0] == "I" and name.endswith(".weight_shape")
        ]
        contents = in_parallel(Tensor.read, shapes, checkpoint.store)
        self._stored_shapes = {t.name: data for t, data in zip(shapes, contents, strict=True)}

    def encoded_weights(self) -> dict[str, Weight]:
        """Each quantized weight, by the name of its codes."""
        encoded, with_copies = {}, []
        for name, tensor in self._tensors.items():
            if tensor.dtype in FLOATS or tensor.name in self.used:
                continue
            if not self._holds_codes(name, tensor):
                continue
            try:
                layer = self._declared_layer(_weight_name(name))
                weight = encoded[tensor.name] = self._pair(name, tensor, layer)
            except _Fault as fault:
                self._complain(tensor.name, str(fault), fatal=True)
                leaves = (*SCALE_LEAVES, self._declaration.dialect.global_scale_leaf)
                self.used.update(each.name for each in self._siblings(_weight_name(name), leaves))
                continue
            self.used.update([part.name for part in weight.tensors])
            if layer.also_columnwise:
                with_copies.append(name)
        for name in with_copies:
            weight, copy = encoded[name], encoded.pop(name + COLUMNWISE_SUFFIX, None)
            assert weight.encoding
            encoded[name] = replace(weight, encoding=replace(weight.encoding, columnwise=copy))
        return encoded

    def _complain(self, name: str, text: str, fatal: bool) -> None:
        self._checkpoint.problems.append(Problem(name, f"{name} {text}", fatal))

    def _siblings(self, name: str, leaves: tuple[str, ...]) -> list[Tensor]:
        return siblings(self._tensors, name, leaves)

    def _holds_codes(self, name: str, tensor: Tensor) -> bool:
        """An 8-bit tensor that is no weight and has no scale, such as a mask, is just data."""
        if name.endswith(_PACKED_NAMES):
            return True
        if len(tensor.shape) < 2:
            return False
        is_weight = name.endswith((".weight", GATE_UP, DOWN))
        if tensor.dtype in ("U8", "I32", "U32") and is_weight:
            if self._declaration.layer(module_of(name)) is None:
                unreadable(f"packed into {tensor.dtype}, and no config says how (it has {name})")
            return True
        if tensor.dtype not in ELEMENTS_BY_DTYPE:
            return False
        return is_weight or bool(self._siblings(name, SCALE_LEAVES))

    def _scales_of(self, name: str) -> Tensor:
        found = self._siblings(name, SCALE_LEAVES)
        if len(found) != 1:
            has = "several scales" if found else "no scale"
            raise _Fault(f"is quantized and has {has}; export it again")
        return found[0]

    def _declared_layer(self, name: str) -> DeclaredLayer:
        if layer := self._declaration.layer(module_of(name)):
            return layer
        self._scales_of(name)  # If there are none, that says more.
        raise _Fault(
            "is quantized, but the config ignores it or gives it no scheme; correct the config"
        )

    def _pair(self, codes_name: str, codes: Tensor, layer: DeclaredLayer) -> Weight:
        name, format = _weight_name(codes_name), layer.format
        scales = self._scales_of(name)
        suffix = self._declaration.dialect.packed_suffix if format.is_packed else ""
        if codes_name != name + suffix:
            raise _Fault(_PACKED_OTHERWISE)
        format = _with_stored_types(format, codes.dtype, scales.dtype)
        shape = layer.shape or self._shape_of(name, codes, format)
        is_convolution = len(shape) > 3 and shape == codes.shape and layer.shape is None
        if is_convolution:
            self._check_shapes(one_matrix(shape), one_matrix(shape), scales, format, layer)
        else:
            self._check_shapes(shape, codes.shape, scales, format, layer)
        if isinstance(layer.quirk, RowMaxima) and scales.dtype != "F32":
            raise _Fault(f"has {scales.dtype} maxima, which must be F32; export it again")
        parts: dict[Part, Tensor] = {"codes": codes, "scales": scales}
        if format.global_scale:
            parts["global_scale"] = self._global_scale(name, shape)
            if scales.dtype == "U8" and self._checkpoint.config:
                text = "is U8, which engines read as numbers and not as the bytes of F8_E4M3"
                self._complain(scales.name, text, fatal=False)

        zero_points = self._siblings(name, _ZERO_POINTS)
        if any(any(each.read()) for each in zero_points):  # Some tools write zeros if symmetric.
            unreadable("asymmetric")
        extras = self._siblings(name, _EXTRAS) + zero_points
        leaves = layer.scale_leaves or self._declaration.scale_leaves
        wanted = sibling(name, leaves[0])
        if scales.name != wanted and scales not in self._siblings(name, leaves):
            self._complain(scales.name, f"must be named {wanted} in this dialect", fatal=False)
        if layer.static and not self._siblings(name, INPUT_SCALES):
            self._complain(name, "has static activations but no input scale", fatal=False)
        smoothing = self._smoothing(name, shape[-1]) if layer.smoothed else None
        encoding = Encoding(
            format, parts, smoothing, tuple(extras), quirk=layer.quirk, is_one_matrix=is_convolution
        )
        return Weight(name, shape, codes, encoding)

    def _global_scale(self, name: str, shape: Shape) -> Tensor:
        wanted = sibling(name, self._declaration.dialect.global_scale_leaf)
        tensor = self._tensors.get(wanted)
        if not tensor or tensor.dtype != "F32" or not same_but_for_ones(tensor.shape, shape[:-2]):
            raise _Fault(f"is NVFP4, and needs {wanted}, one F32 for each matrix; export it again")
        return tensor

    def _shape_of(self, name: str, codes: Tensor, format: Format) -> Shape:
        """A word of integers may end in padding, so a tensor beside those gives their shape."""
        if not (format.is_packed and format.element.is_integer):
            return format.weight_shape(codes.shape) if len(codes.shape) > 1 else codes.shape
        data = self._stored_shapes.get(f"{name}_shape", b"")
        if len(data) in _SHAPE_LAYOUTS:
            shape = struct.unpack(_SHAPE_LAYOUTS[len(data)], data)
            if min(shape) >= 0 and codes.shape == format.part_types(*shape)["codes"].shape:
                return shape
        raise _Fault("has no weight_shape that fits its packed codes; export it again")

    def _smoothing(self, name: str, cols: int) -> Smoothing:
        vectors = self._siblings(name, ("shift", "smooth"))
        if len(vectors) != 2 or any(v.dtype != "F32" or v.shape != (cols,) for v in vectors):
            raise _Fault("lacks the shift and smooth vectors of its scheme; convert again")
        return Smoothing(*vectors)

    def _check_shapes(
        self, shape: Shape, codes: Shape, scales: Tensor, format: Format, layer: DeclaredLayer
    ) -> None:
        if len(shape) < 2 or min(shape) < 1:
            raise _Fault("is quantized but no matrix; export it again")
        stack, types = shape[:-2], format.part_types(*format.stored_size(shape))
        if codes != stack + types["codes"].shape:
            raise _Fault("has a shape that does not fit its scheme; export it again")
        wanted = stack + types["scales"].shape
        if scales.shape == wanted or (format.group == PER_TENSOR and math.prod(scales.shape) == 1):
            return
        if not same_but_for_ones(scales.shape, wanted):
            raise _Fault(
                f"has scales of shape {list(scales.shape)}, but {format} needs {list(wanted)}; "
                "correct the config or export it again"
            )
        if layer.exact_scale_shape and format.group != PER_TENSOR:
            text = f"has shape {list(scales.shape)}, but loaders need {list(wanted)}"
            self._complain(scales.name, text, fatal=False)


def _weight_name(codes: str) -> str:
    return codes.rpartition("_")[0] if codes.endswith(_PACKED_NAMES) else codes


@cache
def _with_stored_types(format: Format, codes_dtype: str, scales_dtype: str) -> Format:
    """The declared format, with the types that the tensors really have."""
    if format.is_packed:
        element = format.element
        if codes_dtype != (format.packing or element).dtype:
            raise _Fault(_PACKED_OTHERWISE)
    elif codes_dtype in ELEMENTS_BY_DTYPE:
        element = ELEMENTS_BY_DTYPE[codes_dtype]
    else:
        raise _Fault(_PACKED_OTHERWISE)
    if element.is_integer != format.element.is_integer:
        raise _Fault(
            f"is {codes_dtype}, but the config says {format.element.name}; correct the config"
        )
    declared, scale_type = format.scales.type, SCALE_TYPES_BY_DTYPE.get(scales_dtype)
    if scales_dtype == "U8" and declared.size == 1:  # Only the config can say what bytes mean.
        scale_type = declared
    # F8_E8M0 speaks for itself, and can stand for any scale but NVFP4's.
    is_other_size = scale_type and (scale_type.size == 1) != (declared.size == 1)
    is_other_kind = (scale_type == E4M3_SCALE) != (declared == E4M3_SCALE)
    if scale_type is None or is_other_kind or (is_other_size and scale_type != E8M0):
        raise _Fault(f"has {scales_dtype} scales, which do not fit {format}; export it again")
    if scale_type == F32 and declared == POW2:
        scale_type = POW2
    return replace(format, element=element, scales=replace(format.scales, type=scale_type))
