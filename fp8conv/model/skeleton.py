"""Builds a checkpoint's model in transformers, without weights. Remote code is never run."""

import copy
from typing import Any

import torch
import transformers

from fp8conv.checkpoint.files import read_json
from fp8conv.checkpoint.side_files import SENTENCE_MODULES
from fp8conv.checkpoint.source import Checkpoint
from fp8conv.dialects.config import without_quantization
from fp8conv.model.libraries import cannot_run


def pooling_config(checkpoint: Checkpoint) -> dict[str, Any] | None:
    """If sentence-transformers uses the model for embeddings, its settings for pooling."""
    if SENTENCE_MODULES not in checkpoint.files:
        return None
    found = (
        file for name, file in checkpoint.files.items() if name.endswith("Pooling/config.json")
    )
    file = next(found, None)
    return read_json(file) if file else None


def build_skeleton(checkpoint: Checkpoint, dtype: torch.dtype) -> Any:
    """The model on the meta device."""
    config = model_config(checkpoint)
    model_class = _model_class(checkpoint, config)
    if model_class.main_input_name != "input_ids":
        reason = f"a {model_class.__name__} takes {model_class.main_input_name}, not tokens"
        raise cannot_run(checkpoint, reason)
    options: dict[str, Any] = {"dtype": dtype}
    if model_class._can_set_experts_implementation():
        options["experts_implementation"] = "eager"  # The others hide each expert's input.
    with torch.device("meta"):
        return model_class._from_config(config, **options).eval()


def model_config(checkpoint: Checkpoint) -> Any:
    if checkpoint.config is None:
        raise cannot_run(checkpoint, "it has no config.json; pass a model's folder")
    if checkpoint.is_mistrals_own:
        reason = "transformers does not read Mistral's own format; use the model's other release"
        raise cannot_run(checkpoint, reason)
    model_type = str(checkpoint.config.get("model_type"))
    if model_type not in transformers.CONFIG_MAPPING:
        remedy = "upgrade transformers"
        if "auto_map" in checkpoint.config:
            remedy = "it needs its own code, which fp8conv never runs"
        raise cannot_run(checkpoint, f"transformers does not know '{model_type}'; {remedy}")
    config_class = transformers.CONFIG_MAPPING[model_type]
    settings = config_class._decode_special_floats(without_quantization(checkpoint.config))
    # A config can name an implementation that transformers would download from the Hub.
    return config_class.from_dict(_without_implementations(copy.deepcopy(settings)))


def _without_implementations(settings: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_implementations(value) if isinstance(value, dict) else value
        for key, value in settings.items()
        if not any(kind in key for kind in ("attn_implementation", "experts_implementation"))
    }


def _model_class(checkpoint: Checkpoint, config: Any) -> Any:
    named: Any = getattr(transformers, (config.architectures or [""])[0], None)
    if not (isinstance(named, type) and issubclass(named, transformers.PreTrainedModel)):
        named = None
    if pooling_config(checkpoint) is not None and (
        named is None or named.can_generate() or "MaskedLM" in named.__name__
    ):
        return transformers.MODEL_MAPPING[type(config)]  # Embeddings need no head.
    causal = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if named is None and type(config) not in causal:
        raise cannot_run(checkpoint, "its config.json names no class of transformers")
    return named or causal[type(config)]


def make_buffers(model: Any, device: torch.device) -> None:
    """Give the buffers that no checkpoint holds, such as rotary frequencies, their values."""
    for module in model.modules():
        for name, buffer in module._buffers.items():
            if buffer is not None:
                module._buffers[name] = torch.zeros_like(buffer, device=device)
    model.initialize_weights()


def blocks_of(model: Any) -> dict[str, Any]:
    """The repeated layers: the members of each ModuleList that lies in no other."""
    blocks: dict[str, Any] = {}

    def search(prefix: str, module: Any) -> None:
        for name, child in module.named_children():
            if isinstance(module, torch.nn.ModuleList) and not isinstance(
                child, torch.nn.ModuleList
            ):
                blocks[prefix + name] = child
            else:
                search(f"{prefix}{name}.", child)

    search("", model)
    return blocks
