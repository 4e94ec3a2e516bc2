"""Finds and removes the parts of a config.json that describe how weights are stored."""

from fp8conv.checkpoint.weights import Weight
from fp8conv.dialects.base import Json

QUANTIZATION_CONFIG = "quantization_config"
# A config may name its weight file under this key, and transformers then looks for that file.
TRANSFORMERS_WEIGHTS = "transformers_weights"
EXPERT_DTYPE = "expert_dtype"
_QUANTIZATION_KEYS = (QUANTIZATION_CONFIG, "compression_config")
IDEOGRAM_FLAG = "ideogram_fp8_weight_only"
_VENDORS_KEYS = (EXPERT_DTYPE, IDEOGRAM_FLAG, "ple_embedding_dtype")
_STORAGE_KEYS = (*_QUANTIZATION_KEYS, TRANSFORMERS_WEIGHTS, *_VENDORS_KEYS)
_FUSED_QKV = "attention_projection_layout"  # It tells SGLang to expect MiMo's slabs.
_DTYPE_KEYS = ("dtype", "torch_dtype")


def find_quantization(config: Json) -> Json:
    """The quantization config of the model or of one of its parts. It is empty if there is none."""
    parts = [config, *(part for part in config.values() if isinstance(part, dict))]
    candidates = (part.get(key) for part in parts for key in _QUANTIZATION_KEYS)
    found: object = next(filter(None, candidates), {})
    if not isinstance(found, dict):
        raise ValueError("it is not an object")
    return found


def without_quantization(config: Json) -> Json:
    return {
        key: without_quantization(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key not in _STORAGE_KEYS
    }


def plain_config(config: Json, weights: dict[str, Weight]) -> Json:
    """The config of the model whose tensors are these weights' values."""
    config = without_quantization(config)
    if _FUSED_QKV in config and not any(name.endswith(".qkv_proj.weight") for name in weights):
        del config[_FUSED_QKV]
    return config


def with_dtype(config: Json, dtype: str) -> Json:
    """The config, with this dtype wherever it or one of its parts has one."""
    changed: Json = {}
    for key, value in config.items():
        if isinstance(value, dict):
            changed[key] = with_dtype(value, dtype)
        else:
            changed[key] = dtype if key in _DTYPE_KEYS else value
    return changed
