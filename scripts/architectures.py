"""transformers' architectures without their weights: what each saved tensor really belongs to."""

import copy
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion
from transformers.models.auto import modeling_auto

from fp8conv.checkpoint.header import Tensor, byte_size
from fp8conv.checkpoint.weights import Weight, plain_weight

HEADS = [
    modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_MAPPING_NAMES,
]
MODEL_TYPES = sorted({model_type for head in HEADS for model_type in head})

_RESNET = {"backbone_config": {"model_type": "resnet", "out_features": ["stage4"]}}
_FEW_EXPERTS = {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2}
# What the default config lacks in order to build a model, or to build one without timm.
_SETTINGS: dict[str, dict[str, Any]] = {
    "aya_vision": {"vision_config": {"model_type": "siglip_vision_model"}},
    "conditional_detr": _RESNET,
    "deepseek_ocr2": {"text_config": {"num_hidden_layers": 2, "mlp_layer_types": ["dense"] * 2}},
    "deformable_detr": _RESNET,
    "detr": _RESNET,
    "dots1": _FEW_EXPERTS,
    "emu3": {"vocabulary_map": {"<|extra_200|>": 0, "<image>": 1, "<|visual token 000000|>": 2}},
    "esm": {"vocab_size": 33, "pad_token_id": 1},
    "hunyuan_v1_moe": {"head_dim": 128},
    "hunyuan_vl": {"text_config": {"head_dim": 128}},
    "lfm2_moe": {"num_hidden_layers": 4, "layer_types": ["conv", "full_attention"] * 2},
}


class Saved(NamedTuple):
    tensor: torch.Tensor
    name_in_memory: str | None  # None if it was split or merged on the way.


def classes_of(model_type: str, tables: list[Any]) -> list[Any]:
    """The model classes that these tables of transformers list for a model type."""
    names: list[str] = []
    for table in tables:
        listed = table.get(model_type, ())
        names += [listed] if isinstance(listed, str) else listed
    return [
        getattr(transformers, name) for name in dict.fromkeys(names) if hasattr(transformers, name)
    ]


def configs_in(config: Any) -> Iterator[Any]:
    yield config
    for name in config.sub_configs:
        if isinstance(part := getattr(config, name, None), transformers.PreTrainedConfig):
            yield from configs_in(part)


@contextmanager
def without_weights() -> Iterator[None]:
    """Even on the meta device, drawing linear layers' random weights takes much of the time."""
    with torch.device("meta"), patch.object(torch.nn.Linear, "reset_parameters", lambda _: None):
        yield


def skeleton(
    model_type: str,
    model_class: Any = None,
    max_experts: float = 8,
    settings: dict[str, Any] | None = None,
) -> Any:
    """The model on the meta device, or None if its config does not build one."""
    offline = patch("huggingface_hub.constants.HF_HUB_OFFLINE", True)  # Some configs name others.
    try:
        with offline, warnings.catch_warnings(action="ignore"), without_weights():
            settings = copy.deepcopy(settings or _SETTINGS.get(model_type, {}))
            config = transformers.AutoConfig.for_model(model_type, **settings)
            for part in configs_in(config):
                for key in ("num_experts", "num_local_experts", "n_routed_experts"):
                    if isinstance(vars(part).get(key), int) and getattr(part, key) > max_experts:
                        setattr(part, key, max_experts)
            return (model_class or classes_of(model_type, HEADS)[0])(config)
    except Exception:
        return None


def saved_tensors(model: Any) -> dict[str, Saved]:
    """Each tensor that save_pretrained writes, by its name in the file."""
    tied = getattr(model, "all_tied_weights_keys", {})
    state = {name: tensor for name, tensor in model.state_dict().items() if name not in tied}
    in_memory = {id(tensor): name for name, tensor in state.items()}
    saved = revert_weight_conversion(model, dict(state))
    return {name: Saved(tensor, in_memory.get(id(tensor))) for name, tensor in saved.items()}


def headers_of(tensors: Mapping[str, torch.Tensor]) -> dict[str, Weight]:
    """The weights of a bf16 checkpoint with these names and shapes, which lie in no file."""
    no_file: Any = None
    shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    return {
        name: plain_weight(Tensor(name, "BF16", shape, no_file, 0, byte_size("BF16", shape)))
        for name, shape in shapes.items()
    }


def saved_config(model: Any) -> dict[str, Any]:
    config: dict[str, Any] = model.config.to_dict()
    return config | {"architectures": [type(model).__name__]}
