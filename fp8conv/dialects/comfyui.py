"""ComfyUI's single files, in which each quantized layer carries a marker."""

import json

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from fp8conv.architectures.denoisers import remapped_by_comfyui
from fp8conv.checkpoint.header import Output, Shape, Tensor
from fp8conv.checkpoint.source import Checkpoint, in_parallel
from fp8conv.checkpoint.weights import sibling
from fp8conv.dialects.base import (
    ConstantTensor,
    Declaration,
    DeclaredLayer,
    Json,
    Target,
    is_plain,
    unreadable,
)
from fp8conv.dialects.scale_shapes import ScaleShapes
from fp8conv.errors import InputError
from fp8conv.formats.format import MX_GROUP, NVFP4, PER_ROW, PER_TENSOR, Format, ScaleLevel, Size
from fp8conv.formats.types import E4M3, E5M2, E8M0, F32, INT8, POW2, TILES_128X4, Packing
from fp8conv.recipes.recipe import Activations, LayerScheme, is_static

_METADATA_KEY, _MARKER, _SENTINEL = "_quantization_metadata", "comfy_quant", "scaled_fp8"
_MAX_MARKER_BYTES = 65536
_HIGH_FIRST = Packing(dtype="U8", high_nibble_first=True)
_FORMATS = {
    "float8_e4m3fn": Format(E4M3, ScaleLevel(PER_TENSOR)),
    "float8_e5m2": Format(E5M2, ScaleLevel(PER_TENSOR)),
    "mxfp8": Format(E4M3, ScaleLevel(MX_GROUP, E8M0, TILES_128X4)),
    "int8_tensorwise": Format(INT8, ScaleLevel(PER_TENSOR)),
    "nvfp4": replace(NVFP4, scales=replace(NVFP4.scales, layout=TILES_128X4), packing=_HIGH_FIRST),
}
_INT8_PER_ROW = Format(INT8, ScaleLevel(PER_ROW))
_NAMES = {format: name for name, format in _FORMATS.items()} | {_INT8_PER_ROW: "int8_tensorwise"}


def _format_name(format: Format) -> str | None:
    if format.scales.type == POW2:  # It is stored as f32, which is all that ComfyUI sees.
        format = replace(format, scales=replace(format.scales, type=F32))
    return _NAMES.get(format)


class _Options(Struct):
    convrot: bool = False


class _Marker(Struct):
    """An option may stand beside the format or under `params`."""

    format: str | None = None
    convrot: bool = False
    params: _Options | None = None


class _Metadata(Struct):
    layers: dict[str, _Marker | str]  # Some converters give only the format's name.


class ComfyUi(Target):
    name = "comfyui"
    metadata_keys = (_METADATA_KEY,)
    scalar_shape = ()
    any_shape_recipe = "comfyui-fp8"

    def read(self, checkpoint: Checkpoint, quantization: Json) -> Declaration | None:
        if quantization:
            return None
        tensors = checkpoint.tensors
        signs = [tensor for name, tensor in tensors.items() if name.endswith((_MARKER, _SENTINEL))]
        if sentinels := frozenset(t.name for t in signs if t.name.endswith(_SENTINEL)):
            return Declaration(
                dialect=self,
                label=f"{self.name} ({_SENTINEL})",
                layer=ScaleShapes(tensors).layer,
                scale_leaves=("scale_weight", "weight_scale"),
                markers=sentinels,
                casts=True,
            )
        markers, shapes = _markers(checkpoint, signs), ScaleShapes(tensors)
        layers = {module: _marked_layer(each, module, shapes) for module, each in markers.items()}
        if not layers:
            return None
        return Declaration(dialect=self, label=self.name, layer=layers.get, casts=True)

    def unsupported_reason(self, scheme: LayerScheme, for_experts: bool) -> str | None:
        name = _format_name(self.stored_format(scheme))
        if name is None or not is_plain(scheme, scheme.format.scales.layout):
            return (
                "it supports e4m3, e5m2 or int8 per tensor, int8 per row, and MXFP8 and NVFP4 with "
                f"scale_layout: 128x4 (see the recipes {self.name}-fp8 and {self.name}-mxfp8)"
            )
        if is_static(scheme.activations) and not name.startswith(("float8", "nvfp4")):
            return "static activations are supported only with per-tensor FP8 and NVFP4"
        return None

    def stored_format(self, scheme: LayerScheme) -> Format:
        format = scheme.format
        return replace(format, packing=_HIGH_FIRST) if format.is_nvfp4 else format

    def unsupported_shape_reason(self, module: str, format: Format, size: Size) -> str | None:
        # ComfyUI would pad them, and the file would then no longer hold the weight's shape.
        step = format.group.cols
        if step and (size.rows % step or size.cols % step):
            return f"its widths are not multiples of {step}"
        return None

    def require_loadable(self, source: Checkpoint, single_file: bool) -> None:
        if not single_file:
            raise InputError(
                f"target {self.name} writes one file; end the destination in .safetensors"
            )
        self.require_loadable_model(source)

    def require_loadable_model(self, source: Checkpoint) -> None:
        if family := remapped_by_comfyui(source.tensors):
            raise InputError(
                f"{source} has diffusers' names for a {family} model, which ComfyUI renames while "
                "loading, losing the scales; convert the file with the original names for "
                "ComfyUI, or use -r diffusers-fp8 or -r diffusers-mxfp8 for diffusers"
            )

    def constants(
        self, name: str, shape: Shape, format: Format, activations: Activations
    ) -> list[ConstantTensor]:
        marker: Json = {"format": _format_name(format)}
        if activations == "none":
            marker["full_precision_matrix_mult"] = True
        text = json.dumps(marker).encode()
        return [ConstantTensor(Output(sibling(name, _MARKER), "U8", (len(text),)), text)]


def _markers(checkpoint: Checkpoint, signs: list[Tensor]) -> dict[str, _Marker]:
    """Each module's marker, from the header's metadata or from a tensor of its own."""
    markers = {}
    if text := checkpoint.metadata.get(_METADATA_KEY):
        listed = msgspec.json.decode(text, type=_Metadata).layers
        prefix = _missing_prefix(list(listed), checkpoint.tensors)
        for module, marker in listed.items():
            markers[prefix + module] = _Marker(marker) if isinstance(marker, str) else marker
    tensors = [t for t in signs if t.name.endswith(f".{_MARKER}") and t.size < _MAX_MARKER_BYTES]
    texts = in_parallel(Tensor.read, tensors, checkpoint.store)
    for tensor, data in zip(tensors, texts, strict=True):
        module, unpadded = tensor.name.rpartition(".")[0], data.strip(b"\0 ") or b"{}"
        marker = msgspec.json.decode(unpadded, type=_Marker)
        if marker != _Marker() or module not in markers:
            markers[module] = marker
    return markers


def _missing_prefix(modules: list[str], tensors: dict[str, Tensor]) -> str:
    """What the tensors' names have before the metadata's, if only one prefix fits them all."""
    if not modules or f"{modules[0]}.weight" in tensors:
        return ""
    ending = f"{modules[0]}.weight"
    prefixes = [name.removesuffix(ending) for name in tensors if name.endswith(f".{ending}")]
    fitting = [p for p in prefixes if all(f"{p}{m}.weight_scale" in tensors for m in modules)]
    return fitting[0] if len(fitting) == 1 else ""


def _marked_layer(marker: _Marker, module: str, shapes: ScaleShapes) -> DeclaredLayer | None:
    """A marker may lack a format, and INT8's is the same for one scale as for one in each row."""
    if marker.convrot or (marker.params and marker.params.convrot):
        unreadable(f"ComfyUI's rotated {marker.format}")
    if marker.format is None:
        return shapes.layer(module)
    if marker.format not in _FORMATS:
        unreadable(f"ComfyUI's {marker.format}")
    layer = DeclaredLayer(format=_FORMATS[marker.format])
    return (layer.format.element == INT8 and shapes.layer(module)) or layer
