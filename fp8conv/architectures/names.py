"""What can be told from a tensor's name, whatever the model."""

import re
from collections.abc import Container
from functools import lru_cache

LM_HEAD = "lm_head"
_LANGUAGE_HEADS = (LM_HEAD, "embed_out")
_KEY_LAYERS = ("k_proj", "qkv_proj", "query_key_value", "W_pack", "c_attn", "wqkv")
_NUMBER = re.compile(r"\.\d+(?![^.])")
_PLACE = re.compile(r"(?:(.*?)\.)??(\d{1,9})\.")

# Loaders give these names to fused layers and to containers, whatever the checkpoint calls them.
GENERIC_SEGMENTS = frozenset(
    {"qkv_proj", "gate_up_proj", "experts", "mlp", "self_attn", "attention", "layers"}
    | {"model", "language_model", "transformer", "encoder", "decoder", "text_model"}
)


def fold(name: str) -> str:
    """The name with # for each numbered segment. All repeats of a layer then have one name."""
    layer, _, rest = name.rpartition(".experts.")
    number, _, leaf = rest.partition(".")
    if layer and leaf and number.isdecimal():  # Most names of a large model, and much quicker.
        return _fold_expert(layer, leaf)
    return _NUMBER.sub(".#", f".{name}")[1:]


@lru_cache(maxsize=1024)
def _fold_expert(layer: str, leaf: str) -> str:
    return f"{fold(layer)}.experts.#.{fold(leaf)}"


def leaf_of(module: str) -> str:
    return module.rpartition(".")[2]


def tails_of(module: str) -> list[str]:
    """Its last segment, its last two, and so on up to the whole name."""
    segments = module.split(".")
    return [".".join(segments[start:]) for start in reversed(range(len(segments)))]


def is_in_repeated_layer(module: str) -> bool:
    """A number that ends a name only counts the steps of a small network."""
    return "#." in fold(module)


def layer_number(module: str) -> int | None:
    return next((int(segment) for segment in module.split(".") if segment.isdigit()), None)


def place_in_stack(module: str) -> tuple[str, int] | None:
    """For `model.layers.3.mlp`, that is `model.layers` and 3."""
    match = _PLACE.match(module)
    return (match[1] or "", int(match[2])) if match else None


def is_language_head(module: str) -> bool:
    return module.endswith(_LANGUAGE_HEADS)


def is_in_plain_decoder(module: str) -> bool:
    """Whether it lies where a language model has its layers when it is not part of a larger one."""
    return module.startswith("model.layers.")


def is_in_multihead_attention(module: str, tensors: Container[str]) -> bool:
    parent, _, leaf = module.rpartition(".")
    return leaf == "out_proj" and f"{parent}.in_proj_weight" in tensors


def attention_of(module: str) -> str | None:
    """If a layer makes the keys of a KV cache, the attention module that it belongs to."""
    parent, _, leaf = module.rpartition(".")
    return parent if leaf in _KEY_LAYERS else None


def is_latent_kv_projection(module: str) -> bool:
    """DeepSeek's own releases quantize this layer, although its rows are not whole blocks."""
    return module.endswith(".kv_a_proj_with_mqa")


def may_hold_infinity(tensor: str) -> bool:
    """Masks use infinity on purpose. A layer's weight never does."""
    return not tensor.endswith(".weight") or "mask" in tensor
