"""The number types and arrangements that a format is made of."""

from msgspec import Struct


class Element(Struct, frozen=True, kw_only=True):
    """The type of one code."""

    name: str
    dtype: str  # As safetensors names it. Two 4-bit codes share a byte, the first in its low half.
    bits: int
    largest: float
    is_integer: bool = False


class ScaleType(Struct, frozen=True, kw_only=True):
    """The type of one scale."""

    name: str
    dtype: str
    size: int  # In bytes.
    power_of_two: bool = False


class ScaleLayout(Struct, frozen=True, kw_only=True):
    """The order of scales in memory. A grid of scales is padded to whole tiles."""

    name: str
    tile_rows: int
    tile_cols: int


class GlobalScale(Struct, frozen=True, kw_only=True):
    """One float32 for a whole matrix, which brings the groups' scales within their type's range."""

    divides: bool = False  # Its reciprocal is what is stored.


class Packing(Struct, frozen=True, kw_only=True):
    """Stores codes in another way than their element's own dtype does."""

    dtype: str
    word_bits: int = 8
    unsigned: bool = False  # Half the range is added to each code, so that none is negative.
    high_nibble_first: bool = False
    by_group: bool = False  # The tensor has one more dimension, for the words of a group.


E4M3 = Element(name="e4m3", dtype="F8_E4M3", bits=8, largest=448.0)
E5M2 = Element(name="e5m2", dtype="F8_E5M2", bits=8, largest=57344.0)
E4M3FNUZ = Element(name="e4m3fnuz", dtype="F8_E4M3FNUZ", bits=8, largest=240.0)
INT8 = Element(name="int8", dtype="I8", bits=8, largest=127.0, is_integer=True)
E2M1 = Element(name="e2m1", dtype="U8", bits=4, largest=6.0)
INT4 = Element(name="int4", dtype="U8", bits=4, largest=7.0, is_integer=True)  # It is only read.
BYTE_ELEMENTS = {element.name: element for element in (E4M3, E5M2, E4M3FNUZ, INT8)}
ELEMENTS = BYTE_ELEMENTS | {E2M1.name: E2M1}

F32 = ScaleType(name="f32", dtype="F32", size=4)
BF16 = ScaleType(name="bf16", dtype="BF16", size=2)
F16 = ScaleType(name="f16", dtype="F16", size=2)
POW2 = ScaleType(name="pow2", dtype="F32", size=4, power_of_two=True)
E8M0 = ScaleType(name="e8m0", dtype="U8", size=1, power_of_two=True)
E4M3_SCALE = ScaleType(name="e4m3", dtype="F8_E4M3", size=1)
SCALE_TYPES = {scale.name: scale for scale in (F32, BF16, F16, POW2, E8M0, E4M3_SCALE)}

LINEAR = ScaleLayout(name="linear", tile_rows=1, tile_cols=1)
TILES_128X4 = ScaleLayout(name="128x4", tile_rows=128, tile_cols=4)
TILES_8X4 = ScaleLayout(name="8x4", tile_rows=8, tile_cols=4)
SCALE_LAYOUTS = {layout.name: layout for layout in (LINEAR, TILES_128X4, TILES_8X4)}

UNSIGNED_IN_INT32 = Packing(dtype="I32", word_bits=32, unsigned=True)
