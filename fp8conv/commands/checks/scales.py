"""Checks of scales that no kernel makes: of activations, of the KV cache, and of fused layers."""

from collections.abc import Iterator

from fp8conv.architectures.families import Family
from fp8conv.checkpoint.floats import Floats
from fp8conv.checkpoint.header import FLOATS, Tensor
from fp8conv.checkpoint.source import Checkpoint, Problem, in_parallel
from fp8conv.checkpoint.weights import module_of
from fp8conv.dialects.global_scales import read_global_scales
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


def check_fused_global_scales(
    checkpoint: Checkpoint, contents: Contents, family: Family
) -> Iterator[Problem]:
    """Engines keep one global scale for a fused matrix, and decode all its parts with that."""
    if checkpoint.config is None or contents.declaration.dialect.takes_any_tensor:
        return
    scales = read_global_scales(contents.weights.values(), checkpoint)
    first_of_matrix: dict[str, str] = {}
    for name, scale in scales.items():
        first = first_of_matrix.setdefault(family.matrix_of(module_of(name)) or name, name)
        if scale != scales[first]:
            text = f"{name} and {first} are fused by engines, but differ in their global scale"
            yield Problem(name, text, fatal=False)
