"""The safetensors header, over ranged reads. The library hides offsets, and needs a local file."""

import math
import sys
from collections.abc import Iterable
from functools import lru_cache
from operator import itemgetter
from typing import Annotated

import msgspec
from msgspec import Meta, Struct, field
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
    """The metadata's entry is read as one too, which is why each field may be text or absent."""

    dtype: str = ""
    shape: Annotated[tuple[_Count, ...], Meta(max_length=MAX_DIMENSIONS)] | str = ""
    data_offsets: tuple[_Count, _Count] | str = ""


class _Metadata(Struct):
    values: dict[str, str] | None = field(default=None, name="__metadata__")


class Output(Struct, frozen=True, gc=False):
    """A tensor to write."""

    name: str
    dtype: str
    shape: Shape
    size: int = 0  # In bytes. It is filled in.

    def __post_init__(self) -> None:
        if not self.size:
            force_setattr(self, "size", byte_size(self.dtype, self.shape))


@lru_cache(maxsize=4096)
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
        text = memoryview(data)[8:start]
        metadata = msgspec.json.decode(text, type=_Metadata).values or {}
        entries = msgspec.json.decode(text, type=dict[str, _Entry | None])
        entries.pop("__metadata__", None)
        tensors, position = _place_tensors(file, start, entries)
    except (ValueError, RecursionError) as error:
        raise damaged(f"has a broken header ({error})") from None
    except _Misplaced as fault:
        raise damaged(str(fault)) from None
    if start + position != file.size:
        state = "is truncated" if start + position > file.size else "has bytes past its tensors"
        raise damaged(f"{state}: it has {file.size:,} bytes, and should have {start + position:,}")
    return Header(file, start, metadata, tensors)


class _Misplaced(Exception):
    """Its text goes on from the name of a file."""


def _place_tensors(
    file: File, start: int, entries: dict[str, _Entry | None]
) -> tuple[list[Tensor], int]:
    """The tensors in the order of their bytes, and how many bytes they have."""
    placed = []
    for name, entry in entries.items():
        if entry is None or isinstance(entry.data_offsets, str) or isinstance(entry.shape, str):
            raise ValueError(f"{name} lacks its shape or its offsets")
        placed.append((entry.data_offsets, name, (entry.dtype, entry.shape)))
    placed.sort(key=itemgetter(0))

    tensors, position = [], 0
    # Thousands of tensors are of a few kinds, so each kind is checked and kept once.
    kinds: dict[tuple[str, Shape], tuple[str, Shape, int | None]] = {}
    for (begin, end), name, kind in placed:
        if kind not in kinds:
            dtype, shape = kind
            if dtype not in BITS:
                raise _Misplaced(f"gives {name} the unknown dtype {dtype[:40]!r}")
            whole_bytes, bits_over = divmod(math.prod(shape) * BITS[dtype], 8)
            kinds[kind] = sys.intern(dtype), shape, None if bits_over else whole_bytes
        dtype, shape, size = kinds[kind]
        if begin != position or end - begin != size:
            raise _Misplaced(
                f"has offsets for {name} that fit neither its shape nor its neighbours"
            )
        tensors.append(Tensor(name, dtype, shape, file, start + begin, size))
        position = end
    return tensors, position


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
