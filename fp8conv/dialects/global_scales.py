"""Reads NVFP4's global scales, for the checks and plans that compare those of fused layers."""

import struct
from collections.abc import Iterable

from fp8conv.checkpoint.header import Tensor
from fp8conv.checkpoint.source import Checkpoint, in_parallel
from fp8conv.checkpoint.weights import Weight


def read_global_scales(weights: Iterable[Weight], checkpoint: Checkpoint) -> dict[str, float]:
    """What each NVFP4 matrix is multiplied by. One that is no positive number gives 1, as decoding
    the matrix will report it."""
    encodings = {
        weight.name: weight.encoding
        for weight in weights
        if weight.encoding and weight.encoding.format.global_scale and len(weight.shape) == 2
    }
    tensors = [encoding.parts["global_scale"] for encoding in encodings.values()]
    contents, found = in_parallel(Tensor.read, tensors, checkpoint.store), {}
    for (name, encoding), data in zip(encodings.items(), contents, strict=True):
        (value,) = struct.unpack("<f", data)
        assert encoding.format.global_scale
        if not 2.0**-126 <= value <= 2.0**126:
            value = 1.0
        found[name] = 1 / value if encoding.format.global_scale.divides else value
    return found
