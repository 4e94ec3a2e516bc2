"""A band holds some columns of a matrix in memory, for work that cannot stream the rows."""

import weakref
from functools import partial

from msgspec.structs import replace

from fp8conv._native import view
from fp8conv.checkpoint.header import BITS
from fp8conv.kernels.codec import Addresses, decode
from fp8conv.kernels.report import REPORT_BYTES, Report
from fp8conv.kernels.workspace import Matrix, new_matrix
from fp8conv.plan.values import Concatenated, Decoded, InFile, Stored
from fp8conv.runtime.checksums import Checksums
from fp8conv.runtime.lanes import Lane, Worker
from fp8conv.runtime.memory import Pages
from fp8conv.runtime.rows import cut_rows, data_error, read_rows
from fp8conv.runtime.shared import SharedWork


class BandMemory:
    """Keeps the memory of finished bands for the next ones, as fresh pages are slow to touch."""

    def __init__(self) -> None:
        self._spare: list[Pages] = []

    def lend(self, size: int, band: object) -> int:
        """The address of memory that is the band's for as long as that lives."""
        try:
            pages = self._spare.pop()
            if not size <= pages.size <= 4 * size:
                pages = Pages(size)
        except IndexError:
            pages = Pages(size)
        weakref.finalize(band, self._spare.append, pages)
        return pages.address


class Band:
    """It is loaded by whole rows, so that remote reads stay large. Wait for `loading` first."""

    def __init__(
        self,
        values: InFile | Concatenated,
        columns: range,
        checksums: Checksums,
        stripe_bytes: int,
        memory: BandMemory,
    ) -> None:
        self._rows, self._columns, self._dtype = values.rows, columns, values.dtype
        self._item_bytes = BITS[values.dtype] // 8
        self._row_bytes = len(columns) * self._item_bytes
        self.size = values.rows * self._row_bytes
        self._address = address = memory.lend(self.size, self)
        self._steps = []
        for piece in values.pieces if isinstance(values, Concatenated) else [values]:
            for rows in cut_rows(range(piece.rows), piece.row_bytes, piece.row_step, stripe_bytes):
                self._steps.append(partial(_load, piece, rows, columns, checksums, address))
                address += len(rows) * self._row_bytes
        self.loading = SharedWork(iter(self._steps))

    def rows(self, lane: Lane, rows: range) -> Matrix:
        host = self._address + rows.start * self._row_bytes
        address = lane.upload(host, len(rows) * self._row_bytes)
        return Matrix(address, len(rows), len(self._columns), self._dtype)

    def columns(self, lane: Lane, columns: range, by_columns: bool) -> Matrix:
        """These columns as the rows of a matrix. With `by_columns`, they are left as they lie."""
        first = self._address + (columns.start - self._columns.start) * self._item_bytes
        width = len(columns) * self._item_bytes
        if by_columns:
            host = lane.host(self._rows * width)
            lane.backend.copy_rows(host, first, self._rows, width, source_pitch=self._row_bytes)
            address = lane.upload(host, self._rows * width)
            return Matrix(address, len(columns), self._rows, self._dtype, by_columns=True)
        address, pitch = lane.upload_columns(first, self._rows, width, self._row_bytes)
        pitch //= self._item_bytes
        return lane.transposed(address, self._rows, len(columns), pitch, self._dtype)


class WordBand(Band):
    """For codes whose words run down the columns. It holds those and their scales undecoded, in a
    quarter of the memory: transposing the words gives ordinary rows of codes."""

    def __init__(
        self,
        values: Decoded,
        columns: range,
        checksums: Checksums,
        stripe_bytes: int,
        memory: BandMemory,
    ) -> None:
        format, parts = values.encoding.format, values.encoding.parts
        words = Stored(values.rows // 4, values.cols, "F32", parts["codes"])
        scales = Stored(
            *format.grid(values.rows, values.cols), parts["scales"].dtype, parts["scales"]
        )
        super().__init__(words, columns, checksums, stripe_bytes, memory)
        self._scales = Band(scales, columns, checksums, stripe_bytes, BandMemory())
        self.loading = SharedWork(iter(self._steps + self._scales._steps))
        level = replace(format.scales, group=format.weight_group)
        self._format, self._values = replace(format, scales=level, transposed=False), values

    def decoded_columns(self, lane: Lane, columns: range, report: int) -> Matrix:
        parts: Addresses = {
            "codes": self.columns(lane, columns, by_columns=False).address,
            "scales": self._scales.columns(lane, columns, by_columns=False).address,
        }
        matrix = new_matrix(lane, len(columns), self._values.rows, self._values.dtype)
        decode(lane, self._format, parts, matrix, report)
        return matrix


def _load(
    values: InFile, rows: range, columns: range, checksums: Checksums, to: int, worker: Worker
) -> None:
    lane = worker.fresh_lane(on_cpu=True)
    report, is_whole = lane.new_report(), len(columns) == values.cols
    matrix = read_rows(lane, values, rows, checksums, report, to if is_whole else 0)
    if not is_whole:
        item_bytes = BITS[values.dtype] // 8
        first, width = matrix.address + columns.start * item_bytes, len(columns) * item_bytes
        lane.backend.copy_rows(to, first, len(rows), width, source_pitch=values.row_bytes)
    lane.run()
    found = Report.unpack(view(report, REPORT_BYTES))
    if found.flags:
        raise data_error(found, values.tensor.name, values.dtype)
