"""Reads codes and scales that another tool stored in its own way, and gives the usual bytes."""

import numpy as np

from fp8conv._native import view
from fp8conv.checkpoint.header import TensorRange
from fp8conv.checkpoint.weights import RowMaxima, Slabs, Unscaled
from fp8conv.errors import DataError
from fp8conv.formats.format import ceil_div
from fp8conv.formats.types import E4M3, E5M2, INT8
from fp8conv.kernels.codec import Addresses
from fp8conv.plan.values import Decoded
from fp8conv.runtime.checksums import Checksums
from fp8conv.runtime.lanes import Lane

Bytes = np.typing.NDArray[np.uint8]
# Scales are chosen to bring the largest value to about these codes: 416 and 28,672. The weights of
# real layers stay far below them, though T5's pass 100.
_NEAR_THE_END = {E4M3: 0x7D, E5M2: 0x77}


def read_quirky_parts(lane: Lane, values: Decoded, rows: range, checksums: Checksums) -> Addresses:
    def read(wanted: TensorRange) -> Bytes:
        return np.frombuffer(view(lane.read(wanted, checksums), wanted.size), np.uint8)

    quirk, stored = values.encoding.quirk, values.part_ranges(rows)
    if isinstance(quirk, Slabs):
        codes = np.concatenate([read(each) for each in _slab_ranges(quirk, values.cols, rows)])
        grid, height = values.encoding.parts["scales"], values.encoding.format.group.rows
        wanted = quirk.scale_rows[rows.start // height : ceil_div(rows.stop, height)]
        scales = read(TensorRange(grid, 0, grid.size)).reshape(grid.shape[0], -1)[list(wanted)]
    elif isinstance(quirk, Unscaled):
        codes, scales = read(stored["codes"]), np.ones(1, np.float32).view(np.uint8)
        if quirk.is_layer:
            _require_small(codes, values)
    elif isinstance(quirk, RowMaxima):
        maxima = read(stored["scales"]).view(np.float32)
        codes, scales = read(stored["codes"]), (maxima / np.float32(INT8.largest)).view(np.uint8)
    else:
        words = read(stored["codes"]).reshape(-1, values.cols, 4)
        codes, scales = words.transpose(0, 2, 1), read(stored["scales"])
    return {
        "codes": lane.upload_bytes(codes.ravel().data),
        "scales": lane.upload_bytes(scales.ravel().data),
    }


def _slab_ranges(slabs: Slabs, cols: int, rows: range) -> list[TensorRange]:
    ranges = []
    for number, piece in enumerate(slabs.pieces):
        start = max(0, rows.start * cols - number * piece.size)
        stop = min(piece.size, rows.stop * cols - number * piece.size)
        if start < stop:
            ranges.append(TensorRange(piece, start, stop - start))
    return ranges


def _require_small(codes: Bytes, values: Decoded) -> None:
    if (codes & 0x7F).max() >= _NEAR_THE_END[values.encoding.format.element]:
        raise DataError(
            f"{values.tensor.name} has no scale, and yet its codes reach the end of their range, "
            "so its scale was lost; get the file that still has the scales"
        )
