"""Reads some rows of a matrix from its file into a lane, and decodes them if they are codes."""

from collections.abc import Iterator

from fp8conv._native import view
from fp8conv.checkpoint.floats import Floats
from fp8conv.checkpoint.weights import Lengths
from fp8conv.errors import DataError
from fp8conv.formats.format import Format
from fp8conv.kernels.codec import Addresses, decode
from fp8conv.kernels.floats import SmoothingVectors, undo_smoothing
from fp8conv.kernels.low_rank import LowRank, add_low_rank, rescale
from fp8conv.kernels.report import OVERFLOW, Report
from fp8conv.kernels.workspace import Matrix, new_matrix
from fp8conv.plan.values import Decoded, InFile, Merged, Stored
from fp8conv.runtime.checksums import Checksums
from fp8conv.runtime.lanes import Lane
from fp8conv.runtime.memory import Arena, Pages
from fp8conv.runtime.quirks import read_quirky_parts

_COLUMN_PASS_BYTES = 8 << 20


def cut_rows(rows: range, row_bytes: int, step: int, max_bytes: int) -> Iterator[range]:
    """Runs of rows of about `max_bytes`, whose lengths are multiples of `step` but for the last."""
    if len(rows) * row_bytes <= max_bytes:
        yield rows
        return
    height = max(1, max_bytes // (row_bytes * step)) * step
    for top in range(rows.start, rows.stop, height):
        yield range(top, min(rows.stop, top + height))


def read_rows(
    lane: Lane, values: InFile, rows: range, checksums: Checksums, report: int, to: int = 0
) -> Matrix:
    """On the CPU's lane, `to` can say where the rows must go."""
    if isinstance(values, Stored):
        (wanted,) = values.ranges(rows)
        address = lane.upload(lane.read(wanted, checksums, to), wanted.size)
        return Matrix(address, len(rows), values.cols, values.dtype)

    matrix = Matrix(to, len(rows), values.cols, values.dtype)
    matrix.address = to or lane.scratch(matrix.size)
    if isinstance(values, Merged):
        _merge_rows(lane, values, rows, checksums, matrix, report)
        return matrix
    parts, vectors = read_parts(lane, values, rows, checksums), None
    if values.encoding.smoothing:
        smoothing = values.smoothing_ranges()
        addresses = [lane.upload(lane.read(each, checksums), each.size) for each in smoothing]
        vectors = SmoothingVectors(*addresses)
    decode_rows(lane, values.encoding.format, parts, vectors, matrix, report)
    return matrix


def _merge_rows(
    lane: Lane, values: Merged, rows: range, checksums: Checksums, merged: Matrix, report: int
) -> None:
    lengths = values.update.lengths
    sums = new_matrix(lane, len(rows), values.cols, "F32") if lengths else merged
    vector = _add_update(lane, values, rows, checksums, sums, report)
    if lengths and lengths.of_columns:
        vector = lane.upload_bytes(lengths.factors.get(lambda: _column_factors(values, lengths)))
    if lengths:
        rescale(lane, sums, vector, lengths.of_columns, merged, report)


def _add_update(
    lane: Lane, values: Merged, rows: range, checksums: Checksums, sums: Matrix, report: int
) -> int:
    """Fill `sums`. If the update has lengths, returns the address of those for these rows."""
    base, update = read_rows(lane, values.base, rows, checksums, report), values.update
    ranges = values.update_ranges(rows)
    left, right, *lengths = (lane.upload(lane.read(each, checksums), each.size) for each in ranges)
    product = LowRank(left, right, update.left.shape[1], update.scale, update.is_rounded)
    add_low_rank(lane, base, product, sums, report)
    return lengths[0] if lengths else 0


def _column_factors(values: Merged, lengths: Lengths) -> bytes:
    """What gives each column its length. The sums always run in this order, and on the CPU."""
    import numpy as np

    lane, squares = Lane(Arena(Pages, 2 * _COLUMN_PASS_BYTES)), np.zeros(values.cols)
    for rows in cut_rows(range(values.rows), 4 * values.cols, values.row_step, _COLUMN_PASS_BYTES):
        lane.reset()
        sums = new_matrix(lane, len(rows), values.cols, "F32")
        _add_update(lane, values, rows, Checksums(), sums, lane.new_report())
        lane.run()
        array = np.frombuffer(view(sums.address, sums.size), np.float32).reshape(len(rows), -1)
        squares += np.square(array, dtype=np.float64).sum(axis=0)
    norms = np.where(squares == 0, np.inf, np.sqrt(squares)).astype(np.float32)
    return bytes((Floats(lengths.tensor).array() / norms).tobytes())


def read_parts(lane: Lane, values: Decoded, rows: range, checksums: Checksums) -> Addresses:
    if values.encoding.quirk:
        return read_quirky_parts(lane, values, rows, checksums)
    ranges = values.part_ranges(rows).items()
    return {part: lane.upload(lane.read(each, checksums), each.size) for part, each in ranges}


def decode_rows(
    lane: Lane,
    format: Format,
    parts: Addresses,
    smoothing: SmoothingVectors | None,
    values: Matrix,
    report: int,
) -> None:
    if smoothing is None:
        decode(lane, format, parts, values, report)
        return
    smoothed = new_matrix(lane, values.rows, values.cols, "F32")
    decode(lane, format, parts, smoothed, report)
    undo_smoothing(lane, smoothed.address, smoothing, values, report)


def data_error(report: Report, name: str, dtype: str) -> DataError:
    """The error for a report with a fault. `dtype` is that of the floats that were being made."""
    remedy = "repair the source"
    if report.flags == OVERFLOW:
        remedy = "use a wider dtype" if dtype == "F16" else "use other scales or repair the source"
    return DataError(f"{name} {report.fault}; {remedy}")
