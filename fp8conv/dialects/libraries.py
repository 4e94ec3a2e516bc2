"""What torchao, quanto and SDNQ save. Each says how a weight is stored in the weight itself."""

import math

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from fp8conv.checkpoint.header import Tensor
from fp8conv.checkpoint.source import Checkpoint
from fp8conv.checkpoint.weights import module_of, sibling
from fp8conv.dialects.base import (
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
from fp8conv.dialects.scale_shapes import ELEMENTS_BY_DTYPE, ScaleShapes, codes_of
from fp8conv.formats.format import ALL, PER_COLUMN, Format, Group, ScaleLevel
from fp8conv.formats.types import E8M0, LINEAR, TILES_128X4, Packing

_TORCHAO_CLASSES = ("Float8Tensor", "Int8Tensor", "IntxUnpackedToInt8Tensor", "MXTensor")
_TORCHAO_PARTS = {
    "scale": "weight_scale",
    "zero_point": "weight_zero_point",
    "act_quant_scale": "input_scale",
    "act_quant_zero_point": "input_zero_point",
}


class _TorchaoSettings(Struct):
    block_size: list[int] | int = 0
    is_swizzled_scales: bool = False


class _TorchaoTensor(Struct):
    kind: str = field(name="_type")
    settings: _TorchaoSettings = field(name="_data", default_factory=_TorchaoSettings)
    parts: list[str] = field(name="_tensor_data_names", default=[])


class Torchao(Dialect):
    """The header's metadata describes each weight, whose parts are `module._weight_part`."""

    name = "torchao"

    def read(self, checkpoint: Checkpoint, quantization: Json) -> Declaration | None:
        metadata = checkpoint.metadata
        if "tensor_names" not in metadata:
            return None
        usual, layers = {}, {}
        for name, text in metadata.items():
            module, _, parameter = name.rpartition(".")
            codes = checkpoint.tensors.get(f"{module}._{parameter}_qdata")
            if codes is None:
                continue
            described = msgspec.json.decode(text, type=_TorchaoTensor)
            layers[module_of(name)] = DeclaredLayer(format=_torchao_format(described, codes))
            usual[codes.name] = name
            for part, leaf in _TORCHAO_PARTS.items():
                usual[f"{module}._{parameter}_{part}"] = sibling(name, leaf)
        if not layers:
            return None
        tensors = {usual.get(name, name): tensor for name, tensor in checkpoint.tensors.items()}
        for module, layer in layers.items():
            _reshape_tiled_scales(tensors, module, layer.format)
        return Declaration(dialect=self, label=self.name, layer=layers.get, tensors=tensors)


def _torchao_format(described: _TorchaoTensor, codes: Tensor) -> Format:
    others = set(described.parts) - {"qdata", *_TORCHAO_PARTS}
    if described.kind not in _TORCHAO_CLASSES or codes.dtype not in ELEMENTS_BY_DTYPE or others:
        unreadable(
            f"torchao's {described.kind} of {' and '.join([codes.dtype, *sorted(others)])}",
            "load it with torchao, and call dequantize() on each weight",
        )
    element, block = ELEMENTS_BY_DTYPE[codes.dtype], described.settings.block_size
    if isinstance(block, int):
        layout = TILES_128X4 if described.settings.is_swizzled_scales else LINEAR
        return Format(element, ScaleLevel(Group.checked(1, block), E8M0, layout))
    rows, cols = Group.checked(*[1, 1, *block][-2:])
    height, width = (1, 1, *codes.shape)[-2:]
    group = Group(ALL if rows == height else rows, ALL if cols == width else cols)
    return Format(element, ScaleLevel(group))


def _reshape_tiled_scales(tensors: dict[str, Tensor], module: str, format: Format) -> None:
    """torchao gives them the shape of their tiles."""
    codes, name = tensors.get(f"{module}.weight"), f"{module}.weight_scale"
    if codes and len(codes.shape) == 2 and name in tensors and format.scales.layout != LINEAR:
        grid = tuple(format.padded_grid(*codes.shape))
        if math.prod(grid) == math.prod(tensors[name].shape):
            tensors[name] = replace(tensors[name], shape=grid)


class Quanto(Dialect):
    name = "quanto"

    def read(self, checkpoint: Checkpoint, quantization: Json) -> Declaration | None:
        if quantization and quant_method(quantization) != self.name:
            return None
        signs = named_with(checkpoint.tensors, ["weight._data", "weight._shift"])
        if not signs:
            return None
        if any(name.endswith("_shift") for name in signs):
            unreadable("quanto's, in under 8 bits")
        leaves = {"weight._data": "weight", "weight._scale": "weight_scale"}
        tensors = with_usual_names(checkpoint.tensors, leaves)
        layer = ScaleShapes(tensors).layer
        return Declaration(dialect=self, label=self.name, layer=layer, tensors=tensors)


class Sdnq(Dialect):
    name = "sdnq"

    def read(self, checkpoint: Checkpoint, quantization: Json) -> Declaration | None:
        if quant_method(quantization) != self.name:
            return None
        tensors, shapes = checkpoint.tensors, ScaleShapes(checkpoint.tensors)
        _require_plain_sdnq(quantization, tensors)

        def find(module: str) -> DeclaredLayer | None:
            codes, scales = codes_of(tensors, module), tensors.get(f"{module}.scale")
            if codes is None or scales is None:
                return None
            element = ELEMENTS_BY_DTYPE[codes.dtype]
            if len(codes.shape) == 3:  # Each group of a row has a dimension of its own.
                level = ScaleLevel(Group.checked(1, codes.shape[2]))
                format = Format(element, level, Packing(dtype=codes.dtype, by_group=True))
                return DeclaredLayer(format=format)
            if len(codes.shape) == 2 and scales.shape == (1, codes.shape[1]):  # For its kernels.
                format = Format(element, ScaleLevel(PER_COLUMN), transposed=True)
                return DeclaredLayer(format=format)
            return shapes.layer(module)

        return Declaration(dialect=self, label=self.name, layer=find, scale_leaves=("scale",))


def _require_plain_sdnq(quantization: Json, tensors: dict[str, Tensor]) -> None:
    """A quantized convolution could not be told from a linear layer in groups."""
    options = ("use_svd", "use_hadamard", "use_codebook", "quant_conv", "modules_quant_config")
    found = [option for option in options if quantization.get(option)]
    if named_with(tensors, ["zero_point"]):
        found.append("zero points")
    if has_packed_weights(tensors):
        found.append("under 8 bits")
    if found:
        unreadable(f"SDNQ's, with {' and '.join(found)}")
