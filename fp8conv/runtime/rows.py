"""Reads some rows of a matrix from its file into a lane, and decodes them if they are codes."""

from collections.abc import Iterator

from fp8conv.errors import DataError
from fp8conv.formats.format import Format
from fp8conv.kernels.codec import Addresses, decode
from fp8conv.kernels.floats import SmoothingVectors, undo_smoothing
from fp8conv.kernels.report import OVERFLOW, Report
from fp8conv.kernels.workspace import Matrix, new_matrix
from fp8conv.plan.values import Decoded, InFile, Stored
from fp8conv.runtime.checksums import Checksums
from fp8conv.runtime.lanes import Lane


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

    parts, vectors = read_parts(lane, values, rows, checksums), None
    if values.encoding.smoothing:
        smoothing = values.smoothing_ranges()
        addresses = [lane.upload(lane.read(each, checksums), each.size) for each in smoothing]
        vectors = SmoothingVectors(*addresses)
    matrix = Matrix(to, len(rows), values.cols, values.dtype)
    matrix.address = to or lane.scratch(matrix.size)
    decode_rows(lane, values.encoding.format, parts, vectors, matrix, report)
    return matrix


def read_parts(lane: Lane, values: Decoded, rows: range, checksums: Checksums) -> Addresses:
    if values.encoding.quirk:
        from fp8conv.runtime.quirks import read_quirky_parts  # numpy is slow to import.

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
