"""The safetensors header, over ranged reads. The library hides offsets, and needs a local file."""

import math
import sys
from collections.abc import Iterable
from typing import Annotated

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import force_setattr

from fp8conv.errors import InputError
from fp8conv.storage.base import File

MAX_HEADER_BYTES = 100_000_000  # The format's own limit.
MAX_DIMENSIONS = 64
LFS_POINTER = b"version https://git-lfs"

BITS = {
    dtype: bits
    for bits, dtypes in {
        4: "F4",
        6: "F6_E2M3 F6_E3M2",
        8: "BOOL U8 I8 F8_E4M3 F8_E5M2 F8_E8M0 F8_E4M3FNUZ F8_E5M2FNUZ",
        16: "I16 U16 F16 BF16",
        32: "I32 U32 F32",
        64: "I64 U64 F64 C64",
    }.items()
    for dtype in dtypes.split()
}
FLOATS = frozenset({"BF16", "F16", "F32"})

Shape = tuple[int, ...]
_Count = Annotated[int, Meta(ge=0)]


class Tensor(Struct, frozen=True, gc=False):
    """A named range of a file."""

    name: str
    dtype: str
    shape: Shape
    file: File
    offset: int
    size: int
    bytes_after: int = 0  # If it was cut from a larger tensor, how much of that follows it.

    def read(self) -> bytearray:
        return self.file.read(self.offset, self.size)


class TensorRange(Struct, frozen=True, gc=False):
    """Some of a tensor's bytes."""

    tensor: Tensor
    start: int
    size: int


class Header(Struct):
    file: File
    size: int  # It includes the eight bytes that give the length.
    metadata: dict[str, str]
    tensors: list[Tensor]  # In file order.
    aliases: list[str] = []  # In torch's files, the tensors that are an earlier one again.


class _Entry(Struct, gc=False):
    dtype: str
    shape: Annotated[tuple[_Count, ...], Meta(max_length=MAX_DIMENSIONS)]
    data_offsets: tuple[_Count, _Count]


class Output(Struct, frozen=True, gc=False):
    """A tensor to write."""

    name: str
    dtype: str
    shape: Shape
    size: int = 0  # In bytes. It is filled in.

    def __post_init__(self) -> None:
        force_setattr(self, "size", byte_size(self.dtype, self.shape))


def byte_size(dtype: str, shape: Shape) -> int:
    return math.prod(shape) * BITS[dtype] // 8


def same_but_for_ones(shape: Shape, other: Shape) -> bool:
    """Whether two shapes are equal once their dimensions of size 1 are dropped."""
    return [size for size in shape if size != 1] == [size for size in other if size != 1]


def as_bytes(file: File, size: int | None = None) -> Tensor:
    """A file, or its first bytes, as a tensor to copy or checksum."""
    size = file.size if size is None else size
    return Tensor(file.name, "U8", (size,), file, 0, size)


def refuse_lfs_pointer(file: File, start: bytes | bytearray) -> None:
    if start.startswith(LFS_POINTER):
        raise InputError(f"{file} is a Git LFS pointer, not the file itself; run `git lfs pull`")


def read_header(file: File) -> Header:
    """Parse and check a header: the tensors must tile the rest of the file exactly."""

    def damaged(cause: str) -> InputError:
        return InputError(f"{file} {cause}; download or export it again")

    data = file.read(0, min(file.size, 1 << 16))
    refuse_lfs_pointer(file, data)
    length = int.from_bytes(data[:8], "little")
    if file.size < 10:
        raise damaged(f"is truncated: it has only {file.size} bytes")
    if data[8:].lstrip()[:1] != b"{":
        raise InputError(f"{file} is not a safetensors file; convert it to one first")
    if length > MAX_HEADER_BYTES:
        raise damaged(f"has a header of {length:,} bytes, over the limit of {MAX_HEADER_BYTES:,}")
    start = 8 + length
    if start > file.size:
        raise damaged("is truncated within its header")
    if start > len(data):
        data += file.read(len(data), start - len(data))
    try:
        fields = msgspec.json.decode(memoryview(data)[8:start], type=dict)
        metadata = msgspec.convert(fields.pop("__metadata__", None) or {}, dict[str, str])
        entries = msgspec.convert(fields, dict[str, _Entry])
    except (ValueError, RecursionError) as error:
        raise damaged(f"has a broken header ({error})") from None

    tensors, position = [], 0
    shapes: dict[Shape, Shape] = {}  # Thousands of tensors share a few shapes, so keep one of each.
    for name, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
        begin, end = entry.data_offsets
        if entry.dtype not in BITS:
            raise damaged(f"gives {name} the unknown dtype {entry.dtype[:40]!r}")
        if begin != position or (end - begin) * 8 != math.prod(entry.shape) * BITS[entry.dtype]:
            raise damaged(f"has offsets for {name} that fit neither its shape nor its neighbours")
        dtype, shape = sys.intern(entry.dtype), shapes.setdefault(entry.shape, entry.shape)
        tensors.append(Tensor(name, dtype, shape, file, start + begin, end - begin))
        position = end
    if start + position != file.size:
        state = "is truncated" if start + position > file.size else "has bytes past its tensors"
        raise damaged(f"{state}: it has {file.size:,} bytes, and should have {start + position:,}")
    return Header(file, start, metadata, tensors)


def write_header(tensors: Iterable[Output], metadata: dict[str, str]) -> bytes:
    """The header for tensors that lie in this order. It is padded so that the data is aligned."""
    fields: dict[str, object] = {"__metadata__": dict(sorted(metadata.items()))}
    start = 0
    for tensor in tensors:
        end = start + tensor.size
        fields[tensor.name] = _Entry(tensor.dtype, tensor.shape, (start, end))
        start = end
    text = msgspec.json.encode(fields)
    text += b" " * (-len(text) % 8)
    if len(text) > MAX_HEADER_BYTES:
        raise InputError("too many tensors for one file; write a folder, with smaller shards")
    return len(text).to_bytes(8, "little") + text
