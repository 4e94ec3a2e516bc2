"""A scheme: an element type, a group shape, a scale rule and a scale layout."""

from typing import Annotated, Literal, get_args

from msgspec import Meta, Struct
from msgspec.structs import force_setattr

Element = Literal["e4m3", "e5m2", "e4m3fnuz", "int8"]
ScaleType = Literal["f32", "bf16", "f16", "pow2", "e8m0"]
Rounding = Literal["rceil", "floor"]
Layout = Literal["linear", "128x4", "8x4"]
Ties = Literal["even", "away"]
Extent = Annotated[int, Meta(ge=1, le=65536)]
Group = Literal["tensor", "row", "column"] | tuple[Extent, Extent]

QMAX = {"e4m3": 448.0, "e5m2": 57344.0, "e4m3fnuz": 240.0, "int8": 127.0}
# How safetensors names the types.
CODE_DTYPES: dict[Element, str] = {
    "e4m3": "F8_E4M3",
    "e5m2": "F8_E5M2",
    "e4m3fnuz": "F8_E4M3FNUZ",
    "int8": "I8",
}
SCALE_DTYPES = {"f32": "F32", "bf16": "BF16", "f16": "F16", "pow2": "F32", "e8m0": "U8"}

_SCALE_BYTES = {"f32": 4, "bf16": 2, "f16": 2, "pow2": 4, "e8m0": 1}
_EXTENTS = {"tensor": (0, 0), "row": (1, 0), "column": (0, 1)}
_TILES = {"linear": (1, 1), "128x4": (128, 4), "8x4": (8, 4)}


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, b: int) -> int:
    return -(-a // b) * b


class Scheme(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, cache_hash=True):
    """How a matrix becomes 8-bit codes and scales. The fields are those of a recipe's `scheme`."""

    dtype: Element = "e4m3"
    group: Group = "row"
    scale: ScaleType = "f32"
    scale_rounding: Rounding = "rceil"
    scale_layout: Layout = "linear"
    alignment: Extent = 1
    scale_from: str | float | None = None
    ties: Ties = "even"
    bounds: tuple[int, int] | None = None
    smoothing: str | None = None
    also_columnwise: bool = False

    def __post_init__(self) -> None:
        for field in ("group", "bounds"):
            if isinstance(value := getattr(self, field), list):
                force_setattr(self, field, tuple(value))
        for field, choices in (
            ("dtype", Element),
            ("scale", ScaleType),
            ("scale_rounding", Rounding),
            ("scale_layout", Layout),
            ("ties", Ties),
        ):
            if getattr(self, field) not in get_args(choices):
                raise ValueError(f"{field} must be one of {', '.join(get_args(choices))}")
        if not (
            self.group in _EXTENTS
            if isinstance(self.group, str)
            else isinstance(self.group, tuple) and len(self.group) == 2 and min(self.group) >= 1
        ):
            raise ValueError("group must be tensor, row, column or a pair (rows, columns)")
        if self.alignment < 1:
            raise ValueError("alignment must be at least 1")
        if self.scale_rounding == "floor" and not self.power_of_two:
            raise ValueError("scale_rounding: floor needs scale: e8m0 or pow2")
        if self.scale_layout != "linear" and 0 in self.extents:
            raise ValueError(f"scale_layout: {self.scale_layout} needs a group such as [1, 32]")
        if self.dtype != "int8" and (self.ties != "even" or self.bounds):
            raise ValueError("ties and bounds apply to dtype: int8 only")
        if self.bounds and not -128 <= self.bounds[0] <= 0 < self.bounds[1] <= 127:
            raise ValueError("bounds must lie within [-128, 127], on both sides of zero")
        if isinstance(self.scale_from, int | float) and not 2.0**-126 <= self.scale_from < 2.0**127:
            raise ValueError("scale_from must be a file or a positive number that float32 holds")
        if self.also_columnwise and (self.group != (1, 32) or self.scale != "e8m0"):
            raise ValueError("also_columnwise needs group: [1, 32] and scale: e8m0")
        if self.also_columnwise and isinstance(self.scale_from, str):
            raise ValueError("one file cannot give the scales of both directions; drop scale_from")

    def __str__(self) -> str:
        marks = (
            (self.scale != "f32", self.scale),
            (self.scale_rounding == "floor", "floor"),
            (self.scale_layout != "linear", self.scale_layout),
            (self.alignment > 1, f"aligned {self.alignment}"),
            (self.scale_from is not None, "given scales"),
            (self.smoothing, "smoothed"),
            (self.also_columnwise, "and 32x1"),
        )
        return " ".join(
            [self.dtype, self.group_name, *(mark for present, mark in marks if present)]
        )

    @property
    def group_name(self) -> str:
        return self.group if isinstance(self.group, str) else "{}x{}".format(*self.group)

    @property
    def power_of_two(self) -> bool:
        return self.scale in ("pow2", "e8m0")

    @property
    def limits(self) -> tuple[float, float]:
        """Where codes saturate."""
        return self.bounds or (-QMAX[self.dtype], QMAX[self.dtype])

    @property
    def column_major(self) -> bool:
        """Column-wise MX, which is stored as the row-wise MX of the transpose."""
        return self.group == (32, 1) and self.scale == "e8m0"

    @property
    def extents(self) -> tuple[int, int]:
        """A group's rows and columns in the matrix as stored; 0 means all of them."""
        if isinstance(self.group, str):
            return _EXTENTS[self.group]
        return (1, 32) if self.column_major else self.group

    @property
    def row_step(self) -> int:
        """Stored rows whose scales are contiguous and independent of other rows; 0 means all."""
        return self.extents[0] * _TILES[self.scale_layout][0]

    def pitch(self, cols: int) -> int:
        """The length of a stored row of codes."""
        return round_up(cols, self.alignment)

    def grid(self, rows: int, cols: int) -> tuple[int, int]:
        """The groups of a stored matrix, down and across."""
        down, across = self.extents
        return (
            ceil_div(rows, down) if down else 1,
            ceil_div(self.pitch(cols), across) if across else 1,
        )

    def scale_shape(self, rows: int, cols: int) -> tuple[int, int]:
        """The grid, padded to whole tiles of the scale layout."""
        (down, across), tile = self.grid(rows, cols), _TILES[self.scale_layout]
        return round_up(down, tile[0]), round_up(across, tile[1])

    def scale_bytes(self, rows: int, cols: int) -> int:
        down, across = self.scale_shape(rows, cols)
        return down * across * _SCALE_BYTES[self.scale]
