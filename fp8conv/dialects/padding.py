"""Finds MXFP8 and NVFP4 weights that ComfyUI's tools padded with zeros to whole groups.

Such a file does not hold the weight's true shape, so decoding it would give a model of wrong sizes.
"""

from fp8conv.checkpoint.source import Checkpoint, in_parallel
from fp8conv.checkpoint.weights import Weight, sibling
from fp8conv.errors import InputError
from fp8conv.formats.types import TILES_128X4

_SAMPLED_ROWS = 16


def refuse_padded_weights(checkpoint: Checkpoint, weights: dict[str, Weight]) -> None:
    if checkpoint.manifest_file:  # fp8conv keeps a weight that would need padding.
        return
    tiled = [
        w for w in weights.values() if w.encoding and w.encoding.format.scales.layout == TILES_128X4
    ]
    verdicts = in_parallel(lambda weight: _is_padded(weight, weights), tiled, checkpoint.store)
    for weight, is_padded in zip(tiled, verdicts, strict=True):
        if is_padded:
            raise InputError(
                f"{weight.name} in {checkpoint} ends in rows or columns of zeros, as ComfyUI's "
                "tools pad a weight, and the file lacks its true shape; convert the unquantized "
                "model instead"
            )


def _is_padded(weight: Weight, weights: dict[str, Weight]) -> bool:
    codes, rows = weight.tensor, weight.shape[0]
    width = codes.size // max(rows, 1)
    first_rows = codes.file.read(codes.offset, min(rows, _SAMPLED_ROWS) * width)
    if not any(first_rows):
        return False
    # NVFP4's last code is in the low half of its byte.
    mask = 0x0F if weight.encoding and weight.encoding.format.is_packed else 0xFF
    if not any(byte & mask for byte in first_rows[width - 1 :: width]):
        last_column = codes.read()[width - 1 :: width]  # A few small codes can be zero by chance.
        if not any(byte & mask for byte in last_column):
            return True
    if bias := weights.get(sibling(weight.name, "bias")):
        return bias.shape[:1] != (rows,)
    return not any(codes.file.read(codes.offset + codes.size - width, width))
