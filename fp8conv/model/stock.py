"""Checks, from names alone, that stock transformers would load a quantized checkpoint whole."""

import copy
import io
import re
from contextlib import redirect_stderr
from importlib.util import find_spec

import torch
import transformers

from fp8conv.architectures.experts import is_expert
from fp8conv.dialects.config import TRANSFORMERS_WEIGHTS, find_quantization
from fp8conv.dialects.gpt_oss import GptOss
from fp8conv.errors import CheckError, first_line, missing_extra, some
from fp8conv.model.layered import LayeredModel
from fp8conv.model.mapping import Mapping
from fp8conv.model.skeleton import build_skeleton

# transformers makes parameters for these even where it does not use them.
_OPTIONAL = re.compile(r"\.([qkv]_scale|\w+_zero_point|\w+_g_idx)$")


def why_not_for_transformers(model: LayeredModel) -> str | None:
    config, declaration = model.checkpoint.config or {}, model.contents.declaration
    if not declaration.for_transformers:
        return f"it does not read this {declaration.label} checkpoint"
    if TRANSFORMERS_WEIGHTS in config:
        return "the config tells it to refuse this model"
    encodings = (w.encoding for w in model.contents.weights.values() if is_expert(w.name))
    if any(encoding and encoding.format.is_nvfp4 for encoding in encodings):
        return "it drops the global scales of NVFP4 experts, and gives noise"
    return None


def require_stock_loading(model: LayeredModel) -> None:
    """Raises `CheckError` if it would leave a parameter random, or a quantized weight unused."""
    checkpoint = model.checkpoint
    settings = copy.deepcopy(find_quantization(checkpoint.config or {}))
    settings.pop("dequantize", None)  # That happens after loading, and needs the values.
    if isinstance(model.contents.declaration.dialect, GptOss):
        settings["dequantize"] = True  # Otherwise it would fetch kernels from the Hub.
    is_compressed_tensors = "config_groups" in settings
    if is_compressed_tensors and not find_spec("compressed_tensors"):
        raise missing_extra("loading compressed-tensors", "transformers")
    try:
        skeleton = build_skeleton(checkpoint, torch.bfloat16)
        quantizer = transformers.quantizers.AutoHfQuantizer.from_config(
            settings, pre_quantized=True
        )
        if is_compressed_tensors:  # For block FP8, this step would choose to dequantize on a CPU.
            quantizer.validate_environment()
        skeleton.config.quantization_config = quantizer.quantization_config
        # compressed-tensors draws progress bars, and has no setting that turns them off.
        with torch.device("meta"), redirect_stderr(io.StringIO()):
            quantizer.preprocess_model(model=skeleton, dtype=torch.bfloat16, device_map=None)
        mapping = Mapping(skeleton, checkpoint.tensors, quantizer)
    except Exception as error:
        raise CheckError(f"does not load in transformers: {first_line(error)}") from error

    if missing := [name for name in mapping.needed_but_missing() if not _OPTIONAL.search(name)]:
        raise CheckError(f"loads in transformers without {some(missing)}")
    used = (weight for name in model.matrices() for weight in model.weights_of(name))
    # It decodes some experts as it stacks them, so their scales have no parameter of their own.
    encodings = (w.encoding for w in used if w.encoding and not is_expert(w.name))
    parts = {tensor.name for encoding in encodings for tensor in encoding.parts.values()}
    if unused := [name for name in mapping.unused if name in parts]:
        raise CheckError(f"loads in transformers, which ignores {some(unused)}")
