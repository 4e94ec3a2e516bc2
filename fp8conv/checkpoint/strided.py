"""Tensors whose values do not lie in order: views that torch saved, and an adapter's factors.

Such a tensor is put in order when it is first read, in a temporary file.
"""

import math
import os
import tempfile
import threading
from typing import IO, Any

from msgspec import Struct
from msgspec.structs import replace

from fp8conv.checkpoint.derived import DerivedStore
from fp8conv.checkpoint.header import BITS, Shape, Tensor, byte_size
from fp8conv.checkpoint.lazy import Lazy
from fp8conv.errors import MachineError
from fp8conv.storage.base import File

MAX_READ_BYTES, MAX_GATHERED_BYTES = 4 << 20, 64 << 20
_gathering = threading.Semaphore(3)  # It bounds the memory.


class Spill:
    """A temporary file that many tensors share. It has no name, so it goes with the process."""

    def __init__(self) -> None:
        self._file: Lazy[IO[bytes]] = Lazy()
        self._size = 0

    def reserve(self, size: int) -> int:
        self._size += size
        return self._size - size

    def descriptor(self) -> int:
        return self._file.get(tempfile.TemporaryFile).fileno()


class Strided(Struct, frozen=True):
    """Values in a file. `offset` is in bytes, and `strides` are in values."""

    file: File
    dtype: str
    offset: int
    shape: Shape
    strides: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Tensor, shape: Shape) -> "Strided":
        """A tensor's values in another shape."""
        return cls(tensor.file, tensor.dtype, tensor.offset, shape, _strides_in_order(shape))

    @property
    def item_bytes(self) -> int:
        return BITS[self.dtype] // 8

    @property
    def span(self) -> int:
        """The bytes from its first value to the end of its last."""
        return (sum(self._extents()) + 1) * self.item_bytes if all(self.shape) else 0

    @property
    def is_in_order(self) -> bool:
        triples = zip(self.shape, self.strides, _strides_in_order(self.shape), strict=True)
        return not self.span or all(size == 1 or now == usual for size, now, usual in triples)

    def permuted(self, *axes: int) -> "Strided":
        shape, strides = (tuple(each[axis] for axis in axes) for each in (self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)

    def transposed(self) -> "Strided":
        """With its last two dimensions swapped."""
        *others, rows, cols = range(len(self.shape))
        return self.permuted(*others, cols, rows)

    def narrowed(self, axis: int, start: int, size: int) -> "Strided":
        shape = (*self.shape[:axis], size, *self.shape[axis + 1 :])
        offset = self.offset + start * self.strides[axis] * self.item_bytes
        return replace(self, shape=shape, offset=offset)

    def tensor(self, name: str, spill: Spill, keep_local: bool = False) -> Tensor:
        """With `keep_local`, remote values are fetched only once, however often they are read."""
        if self.is_in_order and not (keep_local and self.file.store.remote):
            return Tensor(name, self.dtype, self.shape, self.file, self.offset, self.span)
        return _Gathered(self, spill).tensor(name, self.dtype, self.shape)

    def gather(self, into: Any) -> None:
        """Fill a numpy array. Values that lie far apart are read in halves, again and again."""
        if self.span <= MAX_READ_BYTES:
            import numpy as np

            strides = [stride * self.item_bytes for stride in self.strides]
            data = self.file.read(self.offset, self.span)
            into[...] = np.ndarray(self.shape, into.dtype, data, strides=strides)
            return
        extents = self._extents()
        axis = extents.index(max(extents))
        half, before = self.shape[axis] // 2, (slice(None),) * axis
        self.narrowed(axis, 0, half).gather(into[(*before, slice(half))])
        self.narrowed(axis, half, self.shape[axis] - half).gather(
            into[(*before, slice(half, None))]
        )

    def _extents(self) -> list[int]:
        return [(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)]


def _strides_in_order(shape: Shape) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


class _Gathered(DerivedStore):
    def __init__(self, values: Strided, spill: Spill) -> None:
        super().__init__(values.file)
        self._values, self._spill = values, spill
        self._start = spill.reserve(byte_size(values.dtype, values.shape))
        self._written: Lazy[bool] = Lazy()

    def read_into(self, file: File, offset: int, into: memoryview) -> None:
        try:
            self._written.get(self._write)
            os.preadv(self._spill.descriptor(), [into], self._start + offset)
        except OSError as error:
            raise MachineError(
                f"cannot reorder a tensor of {file} in {tempfile.gettempdir()}: {error.strerror}; "
                "make room there, or set TMPDIR to another folder"
            ) from error

    def _write(self) -> bool:
        import numpy as np  # It is slow to import, and most conversions do not need it.

        values, position = self._values, self._start
        height = max(1, MAX_GATHERED_BYTES // byte_size(values.dtype, values.shape[1:]))
        for top in range(0, values.shape[0], height):
            some = values.narrowed(0, top, min(height, values.shape[0] - top))
            with _gathering:
                array = np.empty(some.shape, f"u{values.item_bytes}")
                some.gather(array)
                data = array.data.cast("B")
                while data:
                    count = os.pwrite(self._spill.descriptor(), data, position)
                    data, position = data[count:], position + count
        return True
