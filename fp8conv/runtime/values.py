"""Gets the rows of any kind of `Values` into a lane: straight from the file, or through a band."""

from collections.abc import Iterator

from msgspec import Struct

from fp8conv.checkpoint.floats import Floats
from fp8conv.checkpoint.header import TensorRange, byte_size
from fp8conv.checkpoint.weights import Smoothing, WordsDownColumns
from fp8conv.kernels.floats import SmoothingVectors, smooth
from fp8conv.kernels.workspace import Matrix, new_matrix
from fp8conv.plan.values import (
    Concatenated,
    Decoded,
    InFile,
    Merged,
    RowSlice,
    Smoothed,
    Stored,
    Transposed,
    Values,
)
from fp8conv.runtime.bands import Band, BandMemory, WordBand
from fp8conv.runtime.checksums import Checksums
from fp8conv.runtime.lanes import Lane
from fp8conv.runtime.rows import cut_rows, read_rows

MAX_BAND_BYTES = 176 << 20  # It holds the largest experts released, so that those are read once.
_IN_FILE = (Stored, Decoded, Merged)


class Section(Struct, gc=False):
    """Rows of some values that are all read in the same way."""

    values: Values
    rows: range
    band: Band | None
    row_step: int  # A run of rows can be read by itself if it starts at a multiple of this.
    checksums: Checksums
    whole: InFile | None = None  # If it is a transpose of this small matrix, and has no band.

    def ranges(self, rows: range) -> list[TensorRange]:
        """The bytes that `load` will read."""
        if self.whole:
            return self.whole.ranges(range(self.whole.rows))
        return [] if self.band else _ranges(self.values, rows)

    def load(self, lane: Lane, rows: range, report: int, by_columns: bool = False) -> Matrix:
        """With `by_columns`, the rows of transposed values may be left lying column by column."""
        if by_columns and type(self.band) is Band and isinstance(self.values, Transposed):
            return self.band.columns(lane, rows, by_columns=True)
        return self._load(self.values, lane, rows, report)

    def _load(self, values: Values, lane: Lane, rows: range, report: int) -> Matrix:
        if isinstance(values, _IN_FILE) and self.band is None:
            return read_rows(lane, values, rows, self.checksums, report)
        if isinstance(values, RowSlice):
            return self._load(values.inner, lane, _moved(rows, values.start), report)
        if isinstance(values, Smoothed):
            plain = self._load(values.inner, lane, rows, report)
            smoothed = new_matrix(lane, plain.rows, plain.cols, values.dtype)
            smooth(lane, plain, upload_smoothing(lane, values.smoothing), smoothed.address, report)
            return smoothed
        if whole := self.whole:
            if id(whole) not in lane.loaded:
                lane.loaded[id(whole)] = read_rows(
                    lane, whole, range(whole.rows), self.checksums, report
                )
            first = lane.loaded[id(whole)].address + byte_size(whole.dtype, (rows.start,))
            return lane.transposed(first, whole.rows, len(rows), whole.cols, whole.dtype)
        assert self.band
        if isinstance(self.band, WordBand):
            return self.band.decoded_columns(lane, rows, report)
        if isinstance(values, Transposed):
            return self.band.columns(lane, rows, by_columns=False)
        return self.band.rows(lane, rows)


def upload_smoothing(lane: Lane, smoothing: Smoothing) -> SmoothingVectors:
    return SmoothingVectors(
        shift=lane.upload_bytes(Floats(smoothing.shift).read()),
        smooth=lane.upload_bytes(Floats(smoothing.smooth).read()),
    )


def _moved(rows: range, distance: int) -> range:
    return range(rows.start + distance, rows.stop + distance)


def _ranges(values: Values, rows: range) -> list[TensorRange]:
    if isinstance(values, _IN_FILE):
        return values.ranges(rows)
    if isinstance(values, RowSlice):
        return _ranges(values.inner, _moved(rows, values.start))
    assert isinstance(values, Smoothed)
    return _ranges(values.inner, rows)


class Sections:
    """Divides values into sections. Those that lie in the same matrix of a file share its band."""

    __slots__ = ("_bands", "_checksums", "_memory", "_stripe_bytes")

    def __init__(self, checksums: Checksums, stripe_bytes: int, memory: BandMemory) -> None:
        self._checksums, self._stripe_bytes, self._memory = checksums, stripe_bytes, memory
        self._bands: dict[object, Band] = {}

    def expect(self, values: Values) -> None:
        """Say that these will be asked for. If they need a band, earlier ones then use it too."""
        if isinstance(values, Transposed) and _fits_in_band(values.inner) and not _in_words(values):
            self._whole_band(values.inner)

    def of(self, values: Values, step: int) -> Iterator[Section]:
        """Each section starts at a multiple of `step`."""
        inner, start, rows = values, 0, range(values.rows)
        while isinstance(inner, Smoothed | RowSlice):
            start += inner.start if isinstance(inner, RowSlice) else 0
            inner = inner.inner
        if words := _in_words(inner):
            for some in cut_rows(rows, words.rows, step, MAX_BAND_BYTES):
                options = self._checksums, self._stripe_bytes, self._memory
                band: Band = WordBand(words, _moved(some, start), *options)
                yield Section(values, some, band, 1, self._checksums)
        elif isinstance(inner, Transposed) and not _fits_in_band(inner.inner):
            for some in cut_rows(rows, inner.row_bytes, step, MAX_BAND_BYTES):
                band = self._new_band(inner.inner, _moved(some, start))
                yield Section(values, some, band, 1, self._checksums)
        elif isinstance(inner, Transposed) and (whole := self._to_read_at_once(inner.inner)):
            yield Section(values, rows, None, len(rows), self._checksums, whole)
        elif isinstance(inner, _IN_FILE) and self._can_stream(inner, _moved(rows, start)):
            yield Section(values, rows, None, inner.row_step, self._checksums)
        else:
            band = self._whole_band(inner.inner if isinstance(inner, Transposed) else inner)
            yield Section(values, rows, band, 1, self._checksums)

    def _to_read_at_once(self, values: InFile | Concatenated) -> InFile | None:
        """Most experts are so small that one worker can read and transpose them by itself."""
        if isinstance(values, Concatenated) or (self._bands and _key(values) in self._bands):
            return None
        return values if values.rows * values.row_bytes <= 2 * self._stripe_bytes else None

    def _can_stream(self, values: InFile, rows: range) -> bool:
        if self._bands and _key(values) in self._bands:
            return False
        step = values.row_step
        return rows.start % step == 0 and (rows.stop % step == 0 or rows.stop == values.rows)

    def _whole_band(self, values: InFile | Concatenated) -> Band:
        key = _key(values)
        if key not in self._bands:
            self._bands[key] = self._new_band(values, range(values.cols))
        return self._bands[key]

    def _new_band(self, values: InFile | Concatenated, columns: range) -> Band:
        return Band(values, columns, self._checksums, self._stripe_bytes, self._memory)


def _in_words(values: Values) -> Decoded | None:
    """What these values are the transpose of, if that has words that run down its columns."""
    stored = values.inner if isinstance(values, Transposed) else None
    if isinstance(stored, Decoded) and isinstance(stored.encoding.quirk, WordsDownColumns):
        return stored
    return None


def _fits_in_band(values: InFile | Concatenated) -> bool:
    return values.rows * values.row_bytes <= MAX_BAND_BYTES


def _key(values: InFile | Concatenated) -> object:
    pieces = values.pieces if isinstance(values, Concatenated) else [values]
    return values.dtype, *(piece.tensor for piece in pieces)
