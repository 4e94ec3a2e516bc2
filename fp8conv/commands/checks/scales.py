"""Checks the scales of activations and of the KV cache, which no kernel reads."""

from collections.abc import Iterator

from fp8conv.checkpoint.floats import Floats
from fp8conv.checkpoint.header import FLOATS, Tensor
from fp8conv.checkpoint.source import Checkpoint, Problem, in_parallel
from fp8conv.dialects.kv_scales import is_kv_scale
from fp8conv.dialects.reading import Contents


def other_scales(checkpoint: Checkpoint, contents: Contents) -> list[Tensor]:
    encodings = (weight.encoding for weight in contents.weights.values() if weight.encoding)
    tensors = [tensor for encoding in encodings for tensor in encoding.extras]
    tensors += filter(is_kv_scale, checkpoint.tensors.values())
    return [t for t in tensors if t.dtype in FLOATS and "scale" in t.name.rpartition(".")[2]]


def check_scales(checkpoint: Checkpoint, scales: list[Tensor]) -> Iterator[Problem]:
    arrays = in_parallel(Floats.array, list(map(Floats, scales)), checkpoint.store)
    for tensor, values in zip(scales, arrays, strict=True):
        if not ((values > 0) & (values < float("inf"))).all():
            yield Problem(tensor.name, f"{tensor.name} is zero, negative, NaN or Inf")
