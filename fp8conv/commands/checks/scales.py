"""Checks the scales of activations and of the KV cache, which no kernel reads."""

from collections.abc import Iterator

from fp8conv.checkpoint.header import FLOATS, Tensor
from fp8conv.checkpoint.source import Checkpoint, Problem, in_parallel
from fp8conv.planning.side_inputs import read_floats
from fp8conv.targets.reading import Contents, is_cache_scale


def other_scales(checkpoint: Checkpoint, contents: Contents) -> list[Tensor]:
    encodings = (weight.encoding for weight in contents.weights.values() if weight.encoding)
    tensors = [tensor for encoding in encodings for tensor in encoding.extras]
    tensors += filter(is_cache_scale, checkpoint.tensors.values())
    return [t for t in tensors if t.dtype in FLOATS and "scale" in t.name.rpartition(".")[2]]


def check_scales(checkpoint: Checkpoint, scales: list[Tensor]) -> Iterator[Problem]:
    for tensor, values in zip(
        scales, in_parallel(read_floats, scales, checkpoint.store), strict=True
    ):
        if not ((values > 0) & (values < float("inf"))).all():
            yield Problem(tensor.name, f"{tensor.name} is zero, negative, NaN or Inf")
