"""Mistral's own folder: params.json and consolidated.safetensors, as vLLM reads them.

It is written as compressed-tensors. vLLM reorders the rows of wq and wk, and of their scales only
if those are called qscale_weight. It matches the config against its own names for the layers.
"""

import re

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from fp8conv.architectures.experts import USUAL_LEAVES
from fp8conv.architectures.names import leaf_of
from fp8conv.checkpoint.header import Output, Shape
from fp8conv.checkpoint.source import Checkpoint
from fp8conv.checkpoint.weights import sibling
from fp8conv.dialects.base import (
    ONE_FP8_SCALE,
    ConstantTensor,
    Declaration,
    DeclaredLayer,
    Json,
    Layers,
    named_with,
    unreadable,
    with_usual_names,
)
from fp8conv.dialects.compressed_tensors import CompressedTensors
from fp8conv.dialects.scale_shapes import ScaleShapes, codes_of
from fp8conv.errors import InputError
from fp8conv.formats.format import BLOCK, PER_ROW, PER_TENSOR, Format, Group, Part, ScaleLevel, Size
from fp8conv.formats.types import E4M3

_SCALE, _INPUT_SCALE = "qscale_weight", "qscale_act"
_KV_SCALES = [f"{each}_fake_quantizer.{_INPUT_SCALE}" for each in ("kv", "q", "k", "v")]
_REORDERED = ("wq", "wk")
_VLLM_NAMES = {
    "layers": "model.layers",
    "attention": "self_attn",
    "feed_forward": "mlp",
    "gate": "mlp.gate",
    "experts": "mlp.experts",
    "shared_experts": "mlp.shared_experts",
    "output": "lm_head",
    **{f"w{x}": f"{x}_proj" for x in ("q", "k", "v", "o", "q_a", "q_b", "kv_b")},
    "wkv_a_with_mqa": "kv_a_proj_with_mqa",
    **USUAL_LEAVES,
}


class _OwnConfig(Struct):
    qformat_weight: str
    qscheme_act: str | None = None
    qscheme_weight: str | None = None
    block_size_out: int = 0
    block_size_in: int = 0


def vllm_name(module: str) -> str:
    """Its name in the language model. A tower's modules keep theirs."""
    if not re.match(r"layers\.|output$", module):
        return module
    name = ".".join(_VLLM_NAMES.get(segment, segment) for segment in module.split("."))
    return name.replace(".mlp.mlp.", ".mlp.")  # Some models have their experts in feed_forward.


class Mistral(CompressedTensors):
    name = "mistral"
    kv_scales = ()

    def read(self, checkpoint: Checkpoint, quantization: Json) -> Declaration | None:
        if not checkpoint.is_mistrals_own or not quantization:
            return None
        markers = named_with(checkpoint.tensors, _KV_SCALES)
        leaves = {_SCALE: "weight_scale", _INPUT_SCALE: "input_scale"}
        tensors = with_usual_names(checkpoint.tensors, leaves)
        if "qformat_weight" in quantization:
            config, shapes = msgspec.convert(quantization, _OwnConfig), ScaleShapes(tensors)

            def find(module: str) -> DeclaredLayer | None:
                return _own_layer(config, shapes, module) if codes_of(tensors, module) else None

        elif declared := self.declared_by(quantization):

            def find(module: str) -> DeclaredLayer | None:
                return declared.layer(vllm_name(module))

        else:
            return None
        return Declaration(
            dialect=self, label=self.name, layer=find, tensors=tensors, markers=markers
        )

    def require_loadable(self, source: Checkpoint, single_file: bool) -> None:
        if not source.is_mistrals_own:
            raise InputError(
                f"target {self.name} is for Mistral's own format, which {source} is not in; use "
                "--target compressed-tensors"
            )
        super().require_loadable(source, single_file)

    def unsupported_shape_reason(self, module: str, format: Format, size: Size) -> str | None:
        if leaf_of(module) in _REORDERED and format.group not in (PER_ROW, PER_TENSOR, BLOCK):
            return "vLLM reorders its rows, but not scales such as these"
        return super().unsupported_shape_reason(module, format, size)

    def outputs(self, name: str, shape: Shape, format: Format) -> dict[Part, Output]:
        outputs = super().outputs(name, shape, format)
        if format.group in (PER_ROW, PER_TENSOR):
            scales = outputs["scales"]
            outputs["scales"] = Output(sibling(name, _SCALE), scales.dtype, scales.shape)
        return outputs

    def input_scale(self, name: str, format: Format, scale: float) -> ConstantTensor:
        usual = super().input_scale(name, format, scale)
        if format.is_nvfp4:
            return usual
        return replace(usual, output=replace(usual.output, name=sibling(name, _INPUT_SCALE)))

    def quantization_config(self, layers: Layers) -> Json:
        """Each kept layer gets a pattern, as a model with a tower puts a prefix before the rest."""
        self._require_rows_keep_their_scales(layers)
        kept = list(dict.fromkeys(map(vllm_name, layers.kept)))
        quantized = {s: list(map(vllm_name, modules)) for s, modules in layers.quantized.items()}
        renamed = replace(layers, quantized=quantized, kept=kept, moved=kept)
        return super().quantization_config(renamed)

    def _require_rows_keep_their_scales(self, layers: Layers) -> None:
        """Rows move within their head, so a block must hold whole heads."""
        head_size = layers.family.settings.number("head_dim") or BLOCK.rows
        for scheme, modules in layers.quantized.items():
            format = self.stored_format(scheme)
            cuts_heads = format.group == BLOCK and BLOCK.rows % head_size
            if (format.packing or cuts_heads) and any(leaf_of(m) in _REORDERED for m in modules):
                raise InputError(
                    f"vLLM would misorder the rows of wq and wk as {scheme}; use -r fp8-channel, "
                    "or keep wq, wk and wv with rules"
                )

    def refusal_for_transformers(self, layers: Layers) -> None:
        return None  # It does not open such a folder at all.

    def notes(self, layers: Layers) -> list[str]:
        return ["This is Mistral's own format, which vLLM loads and transformers does not."]


def _own_layer(config: _OwnConfig, shapes: ScaleShapes, module: str) -> DeclaredLayer | None:
    if config.qformat_weight != "fp8_e4m3":
        unreadable(f"Mistral's {config.qformat_weight}")
    if config.qscheme_weight == "BLOCK":
        block = Group.checked(config.block_size_out, config.block_size_in)
        return DeclaredLayer(format=Format(E4M3, ScaleLevel(block)))
    layer, static = shapes.layer(module), config.qscheme_act in (None, "TENSOR")
    return layer and replace(layer, activations=ONE_FP8_SCALE, static=static)
