"""The files that a recipe names: given scales, smoothing vectors and activation scales."""

import math
from pathlib import Path

from msgspec import Struct
from zlib_ng.zlib_ng import crc32

from fp8conv.checkpoint.floats import READABLE_AS_FLOATS, Floats
from fp8conv.checkpoint.header import Shape, Tensor, read_header, same_but_for_ones
from fp8conv.checkpoint.weights import Smoothing
from fp8conv.errors import InputError, nearest
from fp8conv.formats.types import ELEMENTS
from fp8conv.storage.base import File
from fp8conv.storage.local import LocalStore

CALIBRATION_PRODUCER = "fp8conv calibrate"
_CHECKED_AT_ONCE = 1 << 20
_LARGEST = 2.0**127


class _SideFile(Struct):
    file: File
    metadata: dict[str, str]
    tensors: dict[str, Tensor]


class SideInputs:
    """The plan only refers to these values. So each is checked here, and added to `checksum`."""

    def __init__(self) -> None:
        self._files: dict[str, _SideFile] = {}
        self.checksum = 0

    def files(self) -> list[File]:
        return [opened.file for opened in self._files.values()]

    def scales(self, path: str, module: str, grid: Shape) -> Floats:
        names = (f"{module}.weight_scale", module, f"{module}.weight")
        return Floats(self._find(path, names, grid, positive=True))

    def smoothing(self, path: str, module: str, cols: int) -> Smoothing:
        return Smoothing(
            shift=self._find(path, (f"{module}.shift",), (cols,), positive=False),
            smooth=self._find(path, (f"{module}.smooth",), (cols,), positive=True),
        )

    def activation_scale(self, path: str, module: str, largest: float) -> float:
        """The scale that takes the amax to `largest`. calibrate says what its own take it to."""
        tensor = self._find(path, (f"{module}.input_scale", module), (), positive=True)
        scale, metadata = Floats(tensor).array().item(), self._files[path].metadata
        if metadata.get("producer") == CALIBRATION_PRODUCER and metadata.get("dtype") in ELEMENTS:
            scale *= ELEMENTS[metadata["dtype"]].largest / largest
        return float(min(scale, _LARGEST))

    def add_to_checksum(self, data: bytes) -> None:
        self.checksum = crc32(data, self.checksum)

    def _open(self, path: str) -> _SideFile:
        if path not in self._files:
            file = LocalStore(Path(path).parent).file(Path(path).name)
            if file is None:
                raise InputError(f"the recipe names {path}, which does not exist; correct it")
            header = read_header(file)
            tensors = {tensor.name: tensor for tensor in header.tensors}
            self._files[path] = _SideFile(file, header.metadata, tensors)
        return self._files[path]

    def _find(self, path: str, names: tuple[str, ...], shape: Shape, positive: bool) -> Tensor:
        """The first of `names` that is in the file. It must be finite floats of this shape."""
        tensors = self._open(path).tensors
        tensor = next((tensors[name] for name in names if name in tensors), None)
        if tensor is None:
            similar = nearest(names[0], list(tensors)[:2000])
            raise InputError(
                f"{path} has no {names[0]} (nearest: {similar}); add it or keep the layer"
            )
        if tensor.dtype not in READABLE_AS_FLOATS or not same_but_for_ones(tensor.shape, shape):
            raise InputError(
                f"{tensor.name} in {path} is {tensor.dtype} {list(tensor.shape)}, but must be "
                f"floats of shape {list(shape)}"
            )
        self._check_values(tensor, positive)
        return tensor

    def _check_values(self, tensor: Tensor, positive: bool) -> None:
        count, least = math.prod(tensor.shape), 1 / _LARGEST if positive else -_LARGEST
        for first in range(0, count, _CHECKED_AT_ONCE):
            values = Floats(tensor).array(first, min(_CHECKED_AT_ONCE, count - first))
            if not ((values >= least) & (values <= _LARGEST)).all():
                kind = "positive and finite" if positive else "finite"
                raise InputError(
                    f"every value of {tensor.name} in {tensor.file} must be {kind}; correct it"
                )
            self.checksum = crc32(values, self.checksum)
