"""The files that a recipe names: given scales, smoothing vectors and activation scales."""

import math
from pathlib import Path
from typing import Any

from fp8conv.checkpoint.header import Shape, Tensor, read_header
from fp8conv.errors import InputError, nearest
from fp8conv.storage.local import LocalStore

_TYPES = {"F32": "<f4", "F16": "<f2", "F64": "<f8", "BF16": "<u2", "U8": "u1", "F8_E8M0": "u1"}


class SideInputs:
    def __init__(self) -> None:
        self._files: dict[str, dict[str, Tensor]] = {}

    def scales(self, path: str, module: str, grid: Shape) -> bytes:
        return self._read(path, (f"{module}.weight_scale", module, f"{module}.weight"), grid, True)

    def smoothing(self, path: str, module: str, cols: int) -> tuple[bytes, bytes]:
        shift = self._read(path, (f"{module}.shift",), (cols,), False)
        return shift, self._read(path, (f"{module}.smooth",), (cols,), True)

    def activation_scale(self, path: str, module: str) -> bytes:
        return self._read(path, (f"{module}.input_scale", module), (), True)

    def _read(self, path: str, names: tuple[str, ...], shape: Shape, positive: bool) -> bytes:
        """The first of `names` in the file, checked, as float32."""
        import numpy as np  # Slow to import, and most recipes name no files.

        if path not in self._files:
            file = LocalStore(Path(path).parent).file(Path(path).name)
            if file is None:
                raise InputError(f"the recipe names {path}, which does not exist; correct it")
            self._files[path] = {tensor.name: tensor for tensor in read_header(file).tensors}
        tensors = self._files[path]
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
        values: Any = np.frombuffer(tensor.read(), _TYPES[tensor.dtype])
        if tensor.dtype == "BF16":
            values = (values.astype("<u4") << 16).view("<f4")
        elif values.itemsize == 1:  # e8m0
            values = np.exp2(values - 127.0)
        wide = values.astype("<f8")
        if not ((wide >= (2.0**-127 if positive else -math.inf)) & (abs(wide) <= 2.0**127)).all():
            kind = "positive and finite" if positive else "finite"
            raise InputError(f"every value of {tensor.name} in {path} must be {kind}; correct it")
        return bytes(wide.astype("<f4").tobytes())
