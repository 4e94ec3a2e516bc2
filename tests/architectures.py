"""transformers' architectures without their weights: what each saved tensor really belongs to."""

import warnings

import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion
from transformers.models.auto import modeling_auto

HEADS = [
    modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_MAPPING_NAMES,
]
MODEL_TYPES = sorted({model_type for head in HEADS for model_type in head})


def model_class(model_type):
    name = next(head[model_type] for head in HEADS if model_type in head)
    return getattr(transformers, name if isinstance(name, str) else name[0])


def configs_in(config):
    yield config
    for name in config.sub_configs:
        if isinstance(part := getattr(config, name, None), transformers.PreTrainedConfig):
            yield from configs_in(part)


def skeleton(model_type):
    """The model on the meta device, or None if its default config does not build one."""
    try:
        with warnings.catch_warnings(action="ignore"), torch.device("meta"):
            config = transformers.AutoConfig.for_model(model_type)
            for part in configs_in(config):
                for key in ("num_experts", "num_local_experts", "n_routed_experts"):
                    if isinstance(vars(part).get(key), int) and getattr(part, key) > 8:
                        setattr(part, key, 8)
            return model_class(model_type)(config)
    except Exception:
        return None


def saved_tensors(model):
    """For each name that save_pretrained writes: the tensor and, unless it was split or merged on
    the way, its name in memory."""
    tied = getattr(model, "all_tied_weights_keys", {})
    state = {name: t for name, t in model.state_dict().items() if name not in tied}
    in_memory = {id(tensor): name for name, tensor in state.items()}
    saved = revert_weight_conversion(model, dict(state))
    return {name: (tensor, in_memory.get(id(tensor))) for name, tensor in saved.items()}
