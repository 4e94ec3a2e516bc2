"""What the kernels need from their caller: a device, its memory, and matrices in that."""

from typing import Protocol

from msgspec import Struct

from fp8conv import _native
from fp8conv.checkpoint.header import BITS

NATIVE_DTYPES = {"BF16": _native.Dtype.bf16, "F16": _native.Dtype.f16, "F32": _native.Dtype.f32}


class Workspace(Protocol):
    """Each address that it gives must stay valid until the kernels have run."""

    @property
    def backend(self) -> _native.Backend: ...

    def scratch(self, size: int) -> int:
        """The address of so many bytes."""

    def upload_bytes(self, data: bytes) -> int:
        """The address of a copy of the data."""

    def repeat(self, value: float, count: int) -> int:
        """The address of so many float32 copies of a value."""


class Matrix(Struct, gc=False):
    """Floats in a workspace's memory. The caller answers for the memory behind the address."""

    address: int
    rows: int
    cols: int
    dtype: str
    by_columns: bool = False  # It lies column by column, as the rows of its transpose.

    @property
    def size(self) -> int:
        return self.rows * self.cols * BITS[self.dtype] // 8


def new_matrix(workspace: Workspace, rows: int, cols: int, dtype: str) -> Matrix:
    return Matrix(workspace.scratch(rows * cols * BITS[dtype] // 8), rows, cols, dtype)
