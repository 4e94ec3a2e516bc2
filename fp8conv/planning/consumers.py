"""What an output needs besides its tensors, so that each loader takes it rightly or refuses it."""

from collections import Counter
from typing import Any

from msgspec.structs import replace

from fp8conv.checkpoint.side_files import SENTENCE_MODULES
from fp8conv.checkpoint.source import Checkpoint
from fp8conv.errors import InputError
from fp8conv.planning import experts
from fp8conv.planning.conversion import TRANSFORMERS_WEIGHTS, unquantized_config
from fp8conv.planning.families import Family
from fp8conv.planning.selection import Choice
from fp8conv.scheme import ScaleType
from fp8conv.targets.base import Layers, Target, is_mx
from fp8conv.targets.compressed_tensors import CompressedTensors

_SCALE_TYPES: dict[str, ScaleType] = {"BF16": "bf16", "F16": "f16", "F32": "f32"}
_NOT_FOR_TRANSFORMERS = (
    "transformers would replace these quantized experts with random ones. vLLM and SGLang load "
    "them; for transformers, run fp8conv dequantize"
)


def require_loadable(source: Checkpoint, target: Target, single_file: bool) -> None:
    """Refuse a source or a destination that the target's loaders have no use for."""
    alternatives = "-r comfyui-fp8 (for ComfyUI) or --target raw (for your own kernels)"
    if target.for_engines and source.diffusers_class:
        raise InputError(
            f"{source} is a diffusers model, and diffusers does not read target {target.name}; "
            "use -r diffusers-fp8 or -r diffusers-mxfp8, with a destination that ends in "
            ".safetensors"
        )
    if target.for_engines and source.config is None:
        raise InputError(
            f"{source} has no config.json, which target {target.name} needs; pass the model's "
            f"folder, or choose {alternatives}"
        )
    if target.for_engines and "layers.0.attention.wq.weight" in source.tensors:
        raise InputError(
            f"{source} is in Mistral's own format, in which vLLM would reorder the rows of wq and "
            "wk but not their scales; convert the same model in transformers' format "
            "(model*.safetensors)"
        )
    if target.for_engines and single_file:
        raise InputError(
            f"target {target.name} writes a folder; give one as the destination or, for one file, "
            f"choose {alternatives}"
        )
    if target.one_file and not single_file:
        raise InputError(
            f"target {target.name} writes one file; end the destination in .safetensors"
        )
    target.require_loadable(source)


def model_dtype(choices: list[Choice]) -> str:
    """The type that most of the quantized weights had. A quantized source decodes to bf16."""
    weights = (choice.weight for choice in choices if choice.scheme)
    counts = Counter("BF16" if weight.encoding else weight.tensor.dtype for weight in weights)
    return counts.most_common(1)[0][0]


def match_scales_to_model(choices: list[Choice], family: Family, target: Target) -> None:
    """Store float scales in the model's own type if transformers renames the layers.

    transformers 5.17 does not cast a tensor that it renames, and compressed-tensors decodes a
    weight to the type of its scale. A scale of any other type makes the forward pass fail.
    """
    selected = [choice for choice in choices if choice.scheme]
    if target.name != CompressedTensors.name:
        return
    if not any(family.renames.of(choice.module) for choice in selected):
        return
    scale = _SCALE_TYPES[model_dtype(choices)]
    schemes = {choice.scheme for choice in selected if choice.scheme}
    matched = {s: s if s.power_of_two else replace(s, scale=scale) for s in schemes}
    for choice in selected:
        choice.scheme = choice.scheme and matched[choice.scheme]


def decodes_on_load(source: Checkpoint, family: Family) -> bool:
    """Whether transformers must be told to decode the weights as it loads them.

    By default it waits for the first call of the whole model. But `generate` calls an encoder
    first, and sentence-transformers calls `forward` directly.
    """
    if family.number("vocab_size") is None:  # Not a model of text. DETR fails to load that way.
        return False
    only_encodes = bool(family.architecture) and not family.generates
    return family.encoder_decoder or only_encodes or SENTENCE_MODULES in source.files


def adjust_config(
    config: dict[str, Any], choices: list[Choice], layers: Layers, family: Family, target: Target
) -> list[str]:
    """Make the rest of the model's config true of the output. Returns notes for the user."""
    notes = []
    if _experts_would_be_lost(choices, layers, family, target):
        config[TRANSFORMERS_WEIGHTS] = _NOT_FOR_TRANSFORMERS  # No file name, so it raises this.
        notes.append("vLLM and SGLang load these experts; for transformers, dequantize.")
    if family.types & {"deepseek_v4", "deepseek_v41"}:
        # Without this key, vLLM takes the experts of an FP8 checkpoint for FP4.
        fp8_experts = any(
            scheme.dtype == "e4m3" and any(".experts." in module for module in modules)
            for scheme, modules in layers.quantized.items()
        )
        if fp8_experts or target.name != CompressedTensors.name:
            config["expert_dtype"] = "fp8"
    if any(map(is_mx, layers.quantized)) and model_dtype(choices) != "BF16":
        config |= unquantized_config(config, dtype="bfloat16", torch_dtype="bfloat16") or {}
        config["dtype"] = "bfloat16"
        notes.append("The config's dtype is now bfloat16, as loaders run MXFP8 in no other.")
    return notes


def _experts_would_be_lost(
    choices: list[Choice], layers: Layers, family: Family, target: Target
) -> bool:
    """Whether transformers would skip experts' weights, with no more than a warning."""
    modules = (m for listed in (layers.kept, *layers.quantized.values()) for m in listed)
    if (family.always_split and target.name != CompressedTensors.name) or family.never_split:
        return any(experts.is_single(f"{module}.weight") for module in modules)
    # Where some experts are packed, it looks for packed ones in every layer.
    packed = any(
        target.packs(scheme, layers.activations) and any(".experts." in m for m in listed)
        for scheme, listed in layers.quantized.items()
    )
    return packed and not family.always_split and any(".experts." in m for m in layers.kept)
