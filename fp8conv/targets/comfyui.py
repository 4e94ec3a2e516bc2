"""ComfyUI's single files, in which each quantized layer carries a marker."""

import json
import re

import msgspec
from msgspec import Struct

from fp8conv.checkpoint.header import Output, Shape, Tensor
from fp8conv.checkpoint.source import Checkpoint, in_parallel
from fp8conv.checkpoint.weights import sibling
from fp8conv.errors import InputError
from fp8conv.recipe import Activations, Static
from fp8conv.scheme import Scheme
from fp8conv.targets.base import MX, Declared, Dialect, Target, is_mx, is_plain, unreadable

METADATA_KEY = "_quantization_metadata"
_MARKER, _SENTINEL = "comfy_quant", "scaled_fp8"
_SCHEMES = {
    "float8_e4m3fn": Scheme(group="tensor"),
    "float8_e5m2": Scheme(dtype="e5m2", group="tensor"),
    "mxfp8": Scheme(group=MX, scale="e8m0", scale_layout="128x4"),
    "int8_tensorwise": Scheme(dtype="int8", group="tensor"),
}

# The tensors by which ComfyUI recognizes the denoisers whose names it translates from diffusers'.
_REMAPPED = {
    "AuraFlow": [r"\bjoint_transformer_blocks\.0\.attn\."],
    "PixArt": [r"\badaln_single\.emb\.timestep_embedder\.", r"\bpos_embed\.proj\."],
    "Z-Image": [r"\bnoise_refiner\.0\.attention\.(norm_k|to_q)\."],
    "Flux": [r"\bx_embedder\.weight", r"\btransformer_blocks\.0\.attn\.to_q\."],
    "SD3": [r"\bpos_embed\.proj\.weight", r"\btransformer_blocks\.0\.attn\.add_q_proj\."],
    "UNet": [r"\bconv_in\.weight", r"\bdown_blocks\.\d+\.attentions\.\d+\.transformer_blocks\."],
}


def _format(scheme: Scheme) -> str | None:
    if is_mx(scheme):
        return "mxfp8" if is_plain(scheme, "128x4") else None
    group = "tensor" if (scheme.dtype, scheme.group) == ("int8", "row") else scheme.group
    if not is_plain(scheme) or scheme.scale not in ("f32", "pow2"):
        return None
    return next(
        (n for n, s in _SCHEMES.items() if (s.dtype, s.group) == (scheme.dtype, group)), None
    )


class ComfyUi(Target):
    name = "comfyui"
    one_file = True

    def refusal(self, scheme: Scheme, activations: Activations, experts: bool) -> str | None:
        form = _format(scheme)
        if form is None or (form == "mxfp8" and not is_mx(scheme)):
            return (
                "e4m3, e5m2 or int8 per tensor, int8 per row, or MXFP8 with scale_layout: 128x4 "
                "(the recipes comfyui-fp8 and comfyui-mxfp8)"
            )
        if isinstance(activations, Static) and not form.startswith("float8"):
            return "static activations only with per-tensor FP8"
        return None

    def require_loadable(self, source: Checkpoint) -> None:
        for family, signs in _REMAPPED.items():
            if all(any(map(re.compile(sign).search, source.tensors)) for sign in signs):
                raise InputError(
                    f"{source} has diffusers' names for a {family} model, which ComfyUI renames "
                    "while loading, losing the scales; convert the file with the original names "
                    "for ComfyUI, or use -r diffusers-fp8 or -r diffusers-mxfp8 for diffusers"
                )

    def misfit(self, module: str, scheme: Scheme, rows: int, cols: int) -> str | None:
        # ComfyUI would pad them, and the file would then no longer hold the weight's shape.
        if is_mx(scheme) and (rows % 32 or cols % 32):
            return "its widths are not multiples of 32"
        return None

    def scale_shape(self, scheme: Scheme, rows: int, cols: int) -> Shape:
        return () if scheme.group == "tensor" else scheme.scale_shape(rows, cols)

    def outputs(
        self, name: str, shape: Shape, scheme: Scheme, activations: Activations
    ) -> tuple[Output, ...]:
        weight_only = {"full_precision_matrix_mult": True} if activations == "none" else {}
        text = json.dumps({"format": _format(scheme), **weight_only}).encode()
        marker = Output(sibling(name, _MARKER), "U8", (len(text),), text)
        return (*super().outputs(name, shape, scheme, activations), marker)


class _Options(Struct):
    convrot: bool = False


class _Marker(Struct):
    """An option may stand beside the format or under `params`."""

    format: str
    convrot: bool = False
    params: _Options | None = None


class _Metadata(Struct):
    layers: dict[str, _Marker]


def read(checkpoint: Checkpoint) -> Dialect | None:
    """None unless the file has markers, in either form, or the older `scaled_fp8` sentinel."""
    tensors, markers = checkpoint.tensors, {}
    if text := checkpoint.metadata.get(METADATA_KEY):
        markers = msgspec.json.decode(text, type=_Metadata).layers
    signs = [name for name in tensors if name.endswith((_MARKER, _SENTINEL))]
    marking = [tensors[n] for n in signs if n.endswith(f".{_MARKER}") and tensors[n].size < 65536]
    for tensor, data in zip(
        marking, in_parallel(Tensor.read, marking, checkpoint.store), strict=True
    ):
        markers[tensor.name.rpartition(".")[0]] = msgspec.json.decode(data, type=_Marker)

    if sentinels := frozenset(name for name in signs if name.endswith(_SENTINEL)):

        def legacy(module: str) -> Declared | None:
            weight = tensors.get(f"{module}.weight")
            if weight is None or not weight.dtype.startswith("F8"):
                return None
            return Declared(
                _SCHEMES["float8_e5m2" if weight.dtype == "F8_E5M2" else "float8_e4m3fn"]
            )

        return Dialect("comfyui (scaled_fp8)", legacy, ("scale_weight", "weight_scale"), sentinels)
    if not markers:
        return None

    layers = {}
    for module, marker in markers.items():
        if marker.convrot or (marker.params and marker.params.convrot):
            unreadable(f"ComfyUI's rotated {marker.format}")
        if marker.format not in _SCHEMES:
            unreadable(f"ComfyUI's {marker.format}")
        scheme, scale = _SCHEMES[marker.format], tensors.get(f"{module}.weight_scale")
        if scheme.dtype == "int8" and scale and len(scale.shape) == 2:  # One name, two schemes.
            scheme = Scheme(dtype="int8", group="row")
        layers[module] = Declared(scheme)
    return Dialect(ComfyUi.name, layers.get)
