"""Where a matrix's values come from. Each kind knows its size and which bytes it reads."""

import math

from msgspec import Struct
from msgspec.structs import replace

from fp8conv.checkpoint.header import BITS, Tensor, TensorRange
from fp8conv.checkpoint.weights import Encoding, Slabs, Smoothing, Update, Weight, WordsDownColumns
from fp8conv.errors import InputError
from fp8conv.formats.format import Format, Part


class _Matrix(Struct, frozen=True, gc=False):
    rows: int
    cols: int
    dtype: str

    @property
    def row_bytes(self) -> int:
        return self.cols * BITS[self.dtype] // 8


class Stored(_Matrix, frozen=True):
    """Floats, as they lie in a file."""

    tensor: Tensor

    @property
    def row_step(self) -> int:
        return 1

    def ranges(self, rows: range) -> list[TensorRange]:
        return [_rows_of(self.tensor, rows, self.rows)]


class Decoded(_Matrix, frozen=True):
    """Codes times their scales, with any smoothing undone. Its rows are those that are stored."""

    encoding: Encoding

    @property
    def tensor(self) -> Tensor:
        return self.encoding.parts["codes"]

    @property
    def row_step(self) -> int:
        step = self.encoding.format.row_step
        return math.lcm(step, 4) if isinstance(self.encoding.quirk, WordsDownColumns) else step

    def part_ranges(self, rows: range) -> dict[Part, TensorRange]:
        """Slabs have no single range in any part."""
        if isinstance(self.encoding.quirk, Slabs):
            return {}
        ranges = self.encoding.format.byte_ranges(rows, self.cols)
        return {
            part: TensorRange(tensor, ranges[part].start, ranges[part].size)
            for part, tensor in self.encoding.parts.items()
        }

    def smoothing_ranges(self) -> list[TensorRange]:
        smoothing = self.encoding.smoothing
        vectors = (smoothing.shift, smoothing.smooth) if smoothing else ()
        return [_all_of(vector) for vector in vectors]

    def ranges(self, rows: range) -> list[TensorRange]:
        return [*self.part_ranges(rows).values(), *self.smoothing_ranges()]


class Merged(_Matrix, frozen=True):
    """Values plus an adapter's update, rounded to their type. Its rows are those stored."""

    base: Stored | Decoded
    update: Update

    @property
    def tensor(self) -> Tensor:
        return self.base.tensor

    @property
    def row_step(self) -> int:
        return self.base.row_step

    def update_ranges(self, rows: range) -> list[TensorRange]:
        """Of the left factor, the right one, and any lengths."""
        update, lengths = self.update, self.update.lengths
        ranges = [_rows_of(update.left, rows, self.rows), _all_of(update.right)]
        if lengths and lengths.of_columns:
            ranges.append(_all_of(lengths.tensor))
        elif lengths:
            ranges.append(_rows_of(lengths.tensor, rows, self.rows))
        return ranges

    def ranges(self, rows: range) -> list[TensorRange]:
        return self.base.ranges(rows) + self.update_ranges(rows)


def _all_of(tensor: Tensor) -> TensorRange:
    return TensorRange(tensor, 0, tensor.size)


def _rows_of(tensor: Tensor, rows: range, all_rows: int) -> TensorRange:
    row_bytes = tensor.size // all_rows
    return TensorRange(tensor, rows.start * row_bytes, len(rows) * row_bytes)


class Concatenated(_Matrix, frozen=True):
    """Matrices of one width, one below the other."""

    pieces: "tuple[InFile, ...]"


class Transposed(_Matrix, frozen=True):
    inner: "InFile | Concatenated"


class RowSlice(_Matrix, frozen=True):
    inner: "InFile | Transposed"
    start: int


class Smoothed(_Matrix, frozen=True):
    """`(x + shift) * smooth`, as float32."""

    inner: "Values"
    smoothing: Smoothing


InFile = Stored | Decoded | Merged
Values = Stored | Decoded | Merged | Concatenated | Transposed | RowSlice | Smoothed


def in_file(matrix: Weight, decoded_dtype: str = "F32") -> InFile:
    """A 2-D weight as it is stored, which for some formats is its transpose."""
    if matrix.update is None:
        return _without_update(matrix, decoded_dtype)
    base = _without_update(matrix, matrix.plain_dtype)
    return Merged(base.rows, base.cols, base.dtype, base, matrix.update)


def _without_update(matrix: Weight, decoded_dtype: str) -> Stored | Decoded:
    if matrix.encoding is None:
        rows, cols = matrix.shape
        return Stored(rows, cols, matrix.tensor.dtype, matrix.tensor)
    rows, cols = matrix.encoding.format.stored_size(matrix.shape)
    return Decoded(rows, cols, decoded_dtype, matrix.encoding)


def values_of(matrix: Weight) -> InFile | Transposed:
    """The values of a 2-D weight. Codes are decoded to float32."""
    stored = in_file(matrix)
    return transposed(stored) if matrix.encoding and matrix.encoding.format.transposed else stored


def transposed(values: InFile | Concatenated | Transposed) -> InFile | Transposed:
    if isinstance(values, Transposed):
        assert not isinstance(values.inner, Concatenated)
        return values.inner
    return Transposed(values.cols, values.rows, values.dtype, values)


def as_format_stores(matrices: tuple[Values, ...], format: Format) -> tuple[Values, ...]:
    """A weight's matrices, transposed if the format stores them so."""
    if not format.transposed:
        return matrices
    whole = [matrix for matrix in matrices if not isinstance(matrix, RowSlice | Smoothed)]
    if len(whole) < len(matrices):
        raise InputError(
            "experts that are stored by columns cannot be compared with stacked ones; dequantize "
            "them, and verify the result"
        )
    return tuple(map(transposed, whole))


def concatenated(pieces: list[InFile]) -> InFile | Concatenated:
    if len(pieces) == 1:
        return pieces[0]
    rows = sum(piece.rows for piece in pieces)
    return Concatenated(rows, pieces[0].cols, pieces[0].dtype, tuple(pieces))


def row_slice(values: InFile | Transposed, start: int, rows: int) -> Values:
    if rows == values.rows:
        return values
    return RowSlice(rows, values.cols, values.dtype, values, start)


def smoothed(values: Values, smoothing: Smoothing) -> Smoothed:
    return Smoothed(values.rows, values.cols, "F32", values, smoothing)


def decoded_as(values: Values, dtype: str) -> Values:
    """The same values, with their codes decoded to another type."""
    if values.dtype == dtype:
        return values
    if isinstance(values, Transposed | RowSlice):
        return replace(values, dtype=dtype, inner=decoded_as(values.inner, dtype))
    assert isinstance(values, Decoded)
    return replace(values, dtype=dtype)
