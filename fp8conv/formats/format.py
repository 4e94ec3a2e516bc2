"""A format says what is stored for a quantized matrix. It alone knows the shapes and byte ranges.

Rows and columns here are those of the matrix as it is stored, unless a docstring says otherwise.
"""

import math
from functools import lru_cache
from typing import Literal, NamedTuple

from msgspec import Struct

from fp8conv.formats.types import (
    E2M1,
    E4M3,
    E4M3_SCALE,
    E8M0,
    F32,
    LINEAR,
    Element,
    GlobalScale,
    Packing,
    ScaleLayout,
    ScaleType,
)

Part = Literal["codes", "scales", "global_scale"]  # The tensors that together store one weight.
ALL = 0  # As a side of a group: every row, or every column.


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, b: int) -> int:
    return ceil_div(a, b) * b


class Size(NamedTuple):
    rows: int
    cols: int


class Group(NamedTuple):
    """The values that share a scale."""

    rows: int
    cols: int

    @classmethod
    def checked(cls, rows: int, cols: int) -> "Group":
        """A group whose sides come from a file. Raises ValueError unless both are positive."""
        if rows < 1 or cols < 1:
            raise ValueError(f"a group cannot be {rows}x{cols}")
        return cls(rows, cols)

    def __str__(self) -> str:
        return _GROUP_NAMES.get(self) or f"{self.rows}x{self.cols}"

    @property
    def is_whole_tensor(self) -> bool:
        return self.rows == ALL and self.cols == ALL

    def transposed(self) -> "Group":
        return Group(rows=self.cols, cols=self.rows)


PER_TENSOR, PER_ROW, PER_COLUMN = Group(ALL, ALL), Group(1, ALL), Group(ALL, 1)
MX_GROUP, NVFP4_GROUP, BLOCK = Group(1, 32), Group(1, 16), Group(128, 128)
_GROUP_NAMES = {PER_TENSOR: "tensor", PER_ROW: "row", PER_COLUMN: "column"}
NAMED_GROUPS = {name: group for group, name in _GROUP_NAMES.items()}


class ScaleLevel(Struct, frozen=True):
    """A grid with one scale for each group."""

    group: Group
    type: ScaleType = F32
    layout: ScaleLayout = LINEAR


class PartType(Struct, frozen=True):
    dtype: str
    shape: tuple[int, ...]


class ByteRange(Struct, frozen=True):
    """Where some rows of a matrix lie in one of its parts."""

    start: int
    size: int
    for_all_rows: bool = False  # Any other rows of the matrix have these same bytes.


class Format(Struct, frozen=True, cache_hash=True):
    element: Element
    scales: ScaleLevel
    packing: Packing | None = None
    pad_to: int = 1  # Each row of codes is padded with zeros to a multiple of this.
    transposed: bool = False  # What is stored is the weight's transpose.
    global_scale: GlobalScale | None = None

    def __str__(self) -> str:
        words = [self.element.name, str(self.weight_group)]
        if self.scales.type != F32:
            words.append(self.scales.type.name)
        if self.scales.layout != LINEAR:
            words.append(self.scales.layout.name)
        if self.pad_to > 1:
            words.append(f"aligned {self.pad_to}")
        return " ".join(words)

    @property
    def group(self) -> Group:
        return self.scales.group

    @property
    def weight_group(self) -> Group:
        """The group in the weight itself, before any transposing."""
        return self.group.transposed() if self.transposed else self.group

    @property
    def is_mxfp8(self) -> bool:
        return (self.element, self.weight_group, self.scales.type) == (E4M3, MX_GROUP, E8M0)

    @property
    def is_mxfp4(self) -> bool:
        return (self.element, self.group, self.scales.type) == (E2M1, MX_GROUP, E8M0)

    @property
    def is_nvfp4(self) -> bool:
        return self.global_scale is not None

    @property
    def is_packed(self) -> bool:
        """Whether each item of the tensor of codes holds several."""
        return self._codes_per_word > 1

    @property
    def largest(self) -> float:
        """The largest value, in units of the scale that covers the most values."""
        return self.element.largest * (E4M3.largest if self.global_scale else 1)

    @property
    def groups_span_all_rows(self) -> bool:
        return self.scales.group.rows == ALL

    @property
    def row_step(self) -> int:
        """A run of rows can be read or written by itself if it starts at a multiple of this."""
        return self.scales.group.rows * self.scales.layout.tile_rows or 1

    def stored_size(self, weight_shape: tuple[int, ...]) -> Size:
        """The size of one matrix of a weight that has this shape before any transposing."""
        rows, cols = weight_shape[-2:]
        return Size(cols, rows) if self.transposed else Size(rows, cols)

    def weight_shape(self, codes_shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of the weight that has these codes, with any padding."""
        *outer, words = codes_shape
        if self.packing and self.packing.by_group:
            words *= outer.pop()
        shape = (*outer, words * self._codes_per_word)
        return (*shape[:-2], *reversed(shape[-2:])) if self.transposed else shape

    def padded_cols(self, cols: int) -> int:
        """How many codes are stored for a row."""
        return round_up(cols, math.lcm(self.pad_to, self._codes_per_word))

    def grid(self, rows: int, cols: int) -> Size:
        """How many groups there are, down and across."""
        group = self.group
        return Size(
            rows=1 if group.rows == ALL else ceil_div(rows, group.rows),
            cols=1 if group.cols == ALL else ceil_div(self.padded_cols(cols), group.cols),
        )

    def padded_grid(self, rows: int, cols: int) -> Size:
        grid, layout = self.grid(rows, cols), self.scales.layout
        return Size(round_up(grid.rows, layout.tile_rows), round_up(grid.cols, layout.tile_cols))

    def groups_above(self, row: int, cols: int) -> int:
        """How many groups come before the first one of this row."""
        return 0 if self.groups_span_all_rows or row == 0 else math.prod(self.grid(row, cols))

    # Models repeat a few shapes thousands of times, so the next two are cached.

    @lru_cache(maxsize=4096)  # noqa: B019
    def part_types(self, rows: int, cols: int) -> dict[Part, PartType]:
        """The tensors that store one matrix."""
        dtype = self.packing.dtype if self.packing else self.element.dtype
        words = self.padded_cols(cols) // self._codes_per_word
        codes: tuple[int, ...] = (rows, words)
        if self.packing and self.packing.by_group:
            words_in_group = self.group.cols // self._codes_per_word
            codes = (rows, words // words_in_group, words_in_group)
        types: dict[Part, PartType] = {
            "codes": PartType(dtype, codes),
            "scales": PartType(self.scales.type.dtype, tuple(self.padded_grid(rows, cols))),
        }
        if self.global_scale:
            types["global_scale"] = PartType(F32.dtype, (1, 1))
        return types

    @lru_cache(maxsize=4096)  # noqa: B019
    def byte_ranges(self, rows: range, cols: int) -> dict[Part, ByteRange]:
        """Where these rows lie in each part. They must start at a multiple of `row_step`."""
        row_bytes = self.padded_cols(cols) * self.element.bits // 8
        scale_bytes = self._scale_bytes(len(rows), cols)
        if self.groups_span_all_rows:
            scales = ByteRange(0, scale_bytes, for_all_rows=True)
        else:
            scales = ByteRange(self._scale_bytes(rows.start, cols), scale_bytes)
        codes = ByteRange(rows.start * row_bytes, len(rows) * row_bytes)
        ranges: dict[Part, ByteRange] = {"codes": codes, "scales": scales}
        if self.global_scale:
            ranges["global_scale"] = ByteRange(0, F32.size, for_all_rows=True)
        return ranges

    def _scale_bytes(self, rows: int, cols: int) -> int:
        return math.prod(self.padded_grid(rows, cols)) * self.scales.type.size

    @property
    def _codes_per_word(self) -> int:
        word_bits = self.packing.word_bits if self.packing else 8
        return word_bits // self.element.bits


FP8_PER_TENSOR = Format(E4M3, ScaleLevel(PER_TENSOR))
MXFP8 = Format(E4M3, ScaleLevel(MX_GROUP, E8M0))
MXFP4 = Format(E2M1, ScaleLevel(MX_GROUP, E8M0))
NVFP4 = Format(E2M1, ScaleLevel(NVFP4_GROUP, E4M3_SCALE), global_scale=GlobalScale())
