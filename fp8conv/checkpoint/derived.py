"""Tensors whose bytes are made from those of other tensors as they are read.

Each has a store of its own, so that all other code can take it for a range of a file.
"""

import ctypes
import struct
from abc import abstractmethod
from bisect import bisect_left

from fp8conv import _native
from fp8conv.checkpoint.header import BITS, Shape, Tensor, byte_size
from fp8conv.storage.base import File, Listing, Store


class DerivedStore(Store):
    """Its one file changes whenever `origin` does."""

    def __init__(self, origin: File) -> None:
        self.origin, self.remote = origin, origin.store.remote

    def describe(self, name: str = "") -> str:
        return self.origin.store.describe(name)

    def list_files(self, folder: str = "") -> Listing:
        return Listing({})

    def file(self, name: str) -> File | None:
        return self.origin.store.file(name)

    @abstractmethod
    def read_into(self, file: File, offset: int, into: memoryview) -> None: ...

    def tensor(self, name: str, dtype: str, shape: Shape, immutable: bool = True) -> Tensor:
        origin, size = self.origin, byte_size(dtype, shape)
        file = File(self, origin.name, size, origin.version, origin.immutable and immutable)
        return Tensor(name, dtype, shape, file, 0, size)


class _Cast(DerivedStore):
    def __init__(self, source: Tensor, dtype: str) -> None:
        super().__init__(source.file)
        self._source, self._dtype = source, dtype

    def read_into(self, file: File, offset: int, into: memoryview) -> None:
        source, item_bytes = self._source, BITS[self._dtype] // 8
        first, count = offset // item_bytes, len(into) // item_bytes
        start, size = byte_size(source.dtype, (first,)), byte_size(source.dtype, (count,))
        if count:
            data = source.file.read(source.offset + start, size)
            _native.cast_floats(
                to=_address(into),
                to_dtype=_native.Dtype[self._dtype.lower()],
                source=_address(data),
                source_dtype=_native.Dtype[source.dtype.lower()],
                count=count,
            )


def cast_tensor(tensor: Tensor, dtype: str) -> Tensor:
    """Both types are among bf16, f16 and f32. Read the result in whole values."""
    if tensor.dtype == dtype:
        return tensor
    return _Cast(tensor, dtype).tensor(tensor.name, dtype, tensor.shape)


def _address(buffer: memoryview | bytearray) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))


class _ReplacedRows(DerivedStore):
    def __init__(self, base: Tensor, rows: Tensor, places: list[int]) -> None:
        super().__init__(base.file)
        self._base, self._rows = base, rows
        self._number_at = {place: number for number, place in enumerate(places)}
        self._places = sorted(places)

    def read_into(self, file: File, offset: int, into: memoryview) -> None:
        base, rows, end = self._base, self._rows, offset + len(into)
        base.file.store.read_into(base.file, base.offset + offset, into)
        row_bytes = base.size // base.shape[0]
        for place in self._places[bisect_left(self._places, offset // row_bytes) :]:
            if place * row_bytes >= end:
                break
            row = rows.file.read(rows.offset + self._number_at[place] * row_bytes, row_bytes)
            start = place * row_bytes - offset  # Negative if the read begins within this row.
            part = row[max(0, -start) : len(into) - start]
            into[max(0, start) : max(0, start) + len(part)] = part


def with_replaced_rows(base: Tensor, rows: Tensor, places: list[int]) -> Tensor:
    """`base`, with each of `rows` put in its place."""
    store = _ReplacedRows(base, cast_tensor(rows, base.dtype), places)
    return store.tensor(base.name, base.dtype, base.shape, immutable=rows.file.immutable)


class _One(DerivedStore):
    def read_into(self, file: File, offset: int, into: memoryview) -> None:
        into[:] = struct.pack("<f", 1)[offset : offset + len(into)]


def matrix_of_one(beside: Tensor) -> Tensor:
    """The 1x1 matrix that holds 1."""
    return _One(beside.file).tensor(f"1 for {beside.name}", "F32", (1, 1))
