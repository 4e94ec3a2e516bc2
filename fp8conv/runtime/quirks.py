"""Reads codes and scales that another tool stored in its own way, and gives the usual bytes."""

from array import array

from fp8conv._native import largest_magnitude, view
from fp8conv.checkpoint.header import TensorRange
from fp8conv.checkpoint.weights import RowMaxima, Slabs, Unscaled
from fp8conv.errors import DataError
from fp8conv.formats.format import ceil_div
from fp8conv.formats.types import E4M3, E5M2, INT8
from fp8conv.kernels.codec import Addresses
from fp8conv.plan.values import Decoded
from fp8conv.runtime.checksums import Checksums
from fp8conv.runtime.lanes import Lane

# Scales are chosen to bring the largest value to about these codes: 416 and 28,672. The weights of
# real layers stay far below them, though T5's pass 100.
_NEAR_THE_END = {E4M3: 0x7D, E5M2: 0x77}


def read_quirky_parts(lane: Lane, values: Decoded, rows: range, checksums: Checksums) -> Addresses:
    def read(wanted: TensorRange) -> memoryview:
        return view(lane.read(wanted, checksums), wanted.size)

    quirk, stored = values.encoding.quirk, values.part_ranges(rows)
    if isinstance(quirk, Slabs):
        codes = lane.upload_bytes(b"".join(map(read, _slab_ranges(quirk, values.cols, rows))))
        grid, height = values.encoding.parts["scales"], values.encoding.format.group.rows
        all_scales, width = read(TensorRange(grid, 0, grid.size)), grid.size // grid.shape[0]
        wanted = quirk.scale_rows[rows.start // height : ceil_div(rows.stop, height)]
        scales = b"".join(all_scales[row * width :][:width] for row in wanted)
        return {"codes": codes, "scales": lane.upload_bytes(scales)}

    host, size = lane.read(stored["codes"], checksums), stored["codes"].size
    if isinstance(quirk, Unscaled):
        if quirk.is_layer:
            _require_small(largest_magnitude(host, size, 1), values)
        return {"codes": lane.upload(host, size), "scales": lane.repeat(1.0, 1)}
    if isinstance(quirk, RowMaxima):
        quotients = array("f", [each / INT8.largest for each in read(stored["scales"]).cast("f")])
        return {"codes": lane.upload(host, size), "scales": lane.upload_bytes(quotients.tobytes())}

    import numpy as np  # It is slow to import, and most reads of such words use a band.

    words = np.frombuffer(view(host, size), np.uint8).reshape(-1, values.cols, 4)
    codes = lane.upload_bytes(words.transpose(0, 2, 1).tobytes())
    return {"codes": codes, "scales": lane.upload_bytes(read(stored["scales"]))}


def _slab_ranges(slabs: Slabs, cols: int, rows: range) -> list[TensorRange]:
    ranges = []
    for number, piece in enumerate(slabs.pieces):
        start = max(0, rows.start * cols - number * piece.size)
        stop = min(piece.size, rows.stop * cols - number * piece.size)
        if start < stop:
            ranges.append(TensorRange(piece, start, stop - start))
    return ranges


def _require_small(largest_code: int, values: Decoded) -> None:
    if largest_code >= _NEAR_THE_END[values.encoding.format.element]:
        raise DataError(
            f"{values.tensor.name} has no scale, and yet its codes reach the end of their range, "
            "so its scale was lost; get the file that still has the scales"
        )
