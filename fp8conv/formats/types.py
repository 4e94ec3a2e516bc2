"""The number types and arrangements that a format is made of."""

from msgspec import Struct


class Element(Struct, frozen=True, kw_only=True):
    """The type of one code."""

    name: str
    dtype: str  # As safetensors names it.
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


class Packing(Struct, frozen=True, kw_only=True):
    """Stores several codes in each word of a wider integer type."""

    dtype: str
    word_bits: int
    unsigned: bool  # Half the range is added to each code, so that none is negative.


E4M3 = Element(name="e4m3", dtype="F8_E4M3", bits=8, largest=448.0)
E5M2 = Element(name="e5m2", dtype="F8_E5M2", bits=8, largest=57344.0)
E4M3FNUZ = Element(name="e4m3fnuz", dtype="F8_E4M3FNUZ", bits=8, largest=240.0)
INT8 = Element(name="int8", dtype="I8", bits=8, largest=127.0, is_integer=True)
ELEMENTS = {element.name: element for element in (E4M3, E5M2, E4M3FNUZ, INT8)}

F32 = ScaleType(name="f32", dtype="F32", size=4)
BF16 = ScaleType(name="bf16", dtype="BF16", size=2)
F16 = ScaleType(name="f16", dtype="F16", size=2)
POW2 = ScaleType(name="pow2", dtype="F32", size=4, power_of_two=True)
E8M0 = ScaleType(name="e8m0", dtype="U8", size=1, power_of_two=True)
SCALE_TYPES = {scale.name: scale for scale in (F32, BF16, F16, POW2, E8M0)}

LINEAR = ScaleLayout(name="linear", tile_rows=1, tile_cols=1)
TILES_128X4 = ScaleLayout(name="128x4", tile_rows=128, tile_cols=4)
TILES_8X4 = ScaleLayout(name="8x4", tile_rows=8, tile_cols=4)
SCALE_LAYOUTS = {layout.name: layout for layout in (LINEAR, TILES_128X4, TILES_8X4)}

UNSIGNED_IN_INT32 = Packing(dtype="I32", word_bits=32, unsigned=True)
