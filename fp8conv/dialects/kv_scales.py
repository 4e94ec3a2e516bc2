"""Finds the scales of the KV cache, under any dialect's names for them."""

import math
from collections.abc import Mapping

from fp8conv.checkpoint.header import Tensor

_KV_SCALES = (".kv_scale", *(f".{x}_{leaf}" for x in "qkv" for leaf in ("scale", "zero_point")))


def is_kv_scale(tensor: Tensor) -> bool:
    """Whether it scales the KV cache, by one number or by one for each head."""
    if not tensor.name.endswith(_KV_SCALES):
        return False
    is_per_head = len(tensor.shape) == 3 and tensor.shape[1:] == (1, 1)
    return is_per_head or math.prod(tensor.shape) == 1


def find_kv_scale(tensors: Mapping[str, Tensor], attention: str, letter: str) -> Tensor | None:
    """`letter` is k for the keys' scale, and v for the values'. Old files have one for both."""
    for leaf in (f"{letter}_scale", f"{letter}_proj.{letter}_scale", "kv_scale"):
        tensor = tensors.get(f"{attention}.{leaf}")
        if tensor and is_kv_scale(tensor):
            return tensor
    return None
