"""The files that a recipe names: given scales, smoothing vectors and activation scales."""

import math
import struct
from pathlib import Path
from typing import Any

from msgspec import Struct
from zlib_ng.zlib_ng import crc32

from fp8conv.checkpoint.header import BITS, Shape, Tensor, read_header
from fp8conv.errors import InputError, nearest
from fp8conv.scheme import QMAX, Element
from fp8conv.storage.base import File
from fp8conv.storage.local import LocalStore

CALIBRATION_PRODUCER = "fp8conv calibrate"
_TYPES = {"F32": "<f4", "F16": "<f2", "F64": "<f8", "BF16": "<u2", "U8": "u1", "F8_E8M0": "u1"}
_CHECKED_AT_ONCE = 1 << 20


def read_floats(tensor: Tensor, first: int = 0, count: int | None = None) -> Any:
    """Some of a tensor's values, as a numpy array of float32. Bytes are taken for e8m0."""
    import numpy as np  # Slow to import, and most conversions do not need it.

    item = BITS[tensor.dtype] // 8
    size = tensor.size - first * item if count is None else count * item
    values: Any = np.frombuffer(
        tensor.file.read(tensor.offset + first * item, size), _TYPES[tensor.dtype]
    )
    if tensor.dtype == "BF16":
        return (values.astype("<u4") << 16).view("<f4")
    with np.errstate(over="ignore"):
        return (np.exp2(values - 127.0) if item == 1 else values).astype("<f4")


class _SideFile(Struct):
    file: File
    metadata: dict[str, str]
    tensors: dict[str, Tensor]


class SideInputs:
    """`checksum` covers the grids of scales, which the plan only refers to."""

    def __init__(self) -> None:
        self._files: dict[str, _SideFile] = {}
        self.checksum = 0

    def files(self) -> list[File]:
        return [opened.file for opened in self._files.values()]

    def scales(self, path: str, module: str, grid: Shape) -> Tensor:
        tensor = self._find(path, (f"{module}.weight_scale", module, f"{module}.weight"), grid)
        count = math.prod(grid)
        for first in range(0, count, _CHECKED_AT_ONCE):
            values = read_floats(tensor, first, min(_CHECKED_AT_ONCE, count - first))
            self.checksum = crc32(_checked(values, tensor, positive=True), self.checksum)
        return tensor

    def smoothing(self, path: str, module: str, cols: int) -> tuple[bytes, bytes]:
        shift, smooth = (self._find(path, (f"{module}.{x}",), (cols,)) for x in ("shift", "smooth"))
        return (
            _checked(read_floats(shift), shift, positive=False),
            _checked(read_floats(smooth), smooth, positive=True),
        )

    def activation_scale(self, path: str, module: str, element: Element) -> bytes:
        """The scale for activations of this type. calibrate says which type its scales are for."""
        tensor = self._find(path, (f"{module}.input_scale", module), ())
        (scale,) = struct.unpack("<f", _checked(read_floats(tensor), tensor, positive=True))
        metadata = self._files[path].metadata
        if metadata.get("producer") == CALIBRATION_PRODUCER and metadata.get("dtype") in QMAX:
            scale *= QMAX[metadata["dtype"]] / QMAX[element]
        return struct.pack("<f", min(scale, 2.0**127))

    def _find(self, path: str, names: tuple[str, ...], shape: Shape) -> Tensor:
        """The first of `names` in the file, which must be floats of this shape."""
        if path not in self._files:
            file = LocalStore(Path(path).parent).file(Path(path).name)
            if file is None:
                raise InputError(f"the recipe names {path}, which does not exist; correct it")
            header = read_header(file)
            self._files[path] = _SideFile(
                file, header.metadata, {t.name: t for t in header.tensors}
            )
        tensors = self._files[path].tensors
        tensor = next((tensors[name] for name in names if name in tensors), None)
        if tensor is None:
            similar = nearest(names[0], list(tensors)[:2000])
            raise InputError(
                f"{path} has no {names[0]} (nearest: {similar}); add it or keep the layer"
            )
        squeezed = [[size for size in sizes if size != 1] for sizes in (tensor.shape, shape)]
        if tensor.dtype not in _TYPES or squeezed[0] != squeezed[1]:
            raise InputError(
                f"{tensor.name} in {path} is {tensor.dtype} {list(tensor.shape)}, but must be "
                f"floats of shape {list(shape)}"
            )
        return tensor


def _checked(values: Any, tensor: Tensor, positive: bool) -> bytes:
    least = 2.0**-127 if positive else -math.inf
    if not ((values >= least) & (abs(values) <= 2.0**127)).all():
        kind = "positive and finite" if positive else "finite"
        raise InputError(
            f"every value of {tensor.name} in {tensor.file} must be {kind}; correct it"
        )
    return bytes(values.tobytes())
