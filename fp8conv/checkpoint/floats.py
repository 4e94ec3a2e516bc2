"""Reads small tensors, such as scales, as float32."""

from typing import Any

from msgspec import Struct

from fp8conv.checkpoint.header import BITS, Tensor

# numpy has neither bf16 nor e8m0, so those are read as integers and widened here.
_NUMPY_TYPES = {"F32": "<f4", "F16": "<f2", "F64": "<f8", "BF16": "<u2"}
_NUMPY_TYPES |= {"U8": "u1", "F8_E8M0": "u1"}
READABLE_AS_FLOATS = frozenset(_NUMPY_TYPES)


class Floats(Struct, frozen=True):
    """A tensor's values, left in its file until they are needed. Bytes are taken for e8m0."""

    tensor: Tensor

    def array(self, first: int = 0, count: int | None = None) -> Any:
        import numpy as np  # It is slow to import, and most conversions do not need it.

        tensor, item_bytes = self.tensor, BITS[self.tensor.dtype] // 8
        start = first * item_bytes
        size = tensor.size - start if count is None else count * item_bytes
        data = tensor.file.read(tensor.offset + start, size)
        values: Any = np.frombuffer(data, _NUMPY_TYPES[tensor.dtype])
        if tensor.dtype == "BF16":
            return (values.astype("<u4") << 16).view("<f4")
        with np.errstate(over="ignore"):
            return (np.exp2(values - 127.0) if item_bytes == 1 else values).astype("<f4")

    def read(self, first: int = 0, count: int | None = None) -> bytes:
        return bytes(self.array(first, count).tobytes())
