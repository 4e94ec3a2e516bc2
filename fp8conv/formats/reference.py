"""The right answer, in plain torch. Every kernel is tested against it, byte for byte.

Matrices are 2-D and as stored: for a transposed format, pass the transpose.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from fp8conv.formats.format import Format
from fp8conv.formats.method import Method
from fp8conv.formats.types import BF16, E4M3, E4M3FNUZ, E5M2, E8M0, F16, F32, INT8, LINEAR, POW2

CODE_DTYPES = {
    E4M3: torch.float8_e4m3fn,
    E5M2: torch.float8_e5m2,
    E4M3FNUZ: torch.float8_e4m3fnuz,
    INT8: torch.int8,
}
SCALE_DTYPES = {
    F32: torch.float32,
    BF16: torch.bfloat16,
    F16: torch.float16,
    POW2: torch.float32,
    E8M0: torch.float8_e8m0fnu,
}


class Quantized(NamedTuple):
    codes: Tensor
    scales: Tensor  # A grid of float32.


def group_amax(x: Tensor, format: Format) -> Tensor:
    """The largest magnitude of each group. Groups at the edges act as if padded with zeros."""
    rows, cols = x.shape
    grid = format.grid(rows, cols)
    height, width = format.group.rows or rows, format.group.cols or cols
    padded = pad(x.float().abs(), (0, grid.cols * width - cols, 0, grid.rows * height - rows))
    return padded.reshape(grid.rows, height, grid.cols, width).amax(dim=(1, 3))


def choose_scales(amax: Tensor, format: Format, method: Method) -> Tensor:
    """The scales that take `amax` to the largest code, as floats that the stored type holds."""
    largest, scale_type = format.element.largest, format.scales.type
    if scale_type.power_of_two:
        fraction, exponent = torch.frexp(amax)
        largest_fraction, largest_exponent = math.frexp(largest)
        exponent = exponent - largest_exponent
        if not method.round_scales_down:
            exponent = torch.where(fraction > largest_fraction, exponent + 1, exponent)
        lowest = -127 if scale_type == E8M0 else -126
        exponent = torch.where(amax == 0, lowest, exponent.clamp(min=lowest))
        return ((exponent.long() + 1023) << 52).view(torch.float64).float()
    # The divisor is a tensor because, on CUDA, torch multiplies by the reciprocal of a number.
    scales = (amax / torch.full_like(amax, largest)).clamp(min=2.0**-126)
    nearest = scales.to(SCALE_DTYPES[scale_type])
    above = torch.nextafter(nearest, torch.full_like(nearest, math.inf))
    return torch.where(nearest.float() < scales, above, nearest).float()


def spread(scales: Tensor, format: Format, rows: int, cols: int) -> Tensor:
    """One scale for each value."""
    down = torch.arange(rows, device=scales.device) // (format.group.rows or rows)
    across = torch.arange(cols, device=scales.device) // (format.group.cols or cols)
    return scales.float()[down][:, across]


def lay_out(scales: Tensor, format: Format) -> Tensor:
    """A float32 grid of scales in the stored type and layout."""
    dtype, layout = SCALE_DTYPES[format.scales.type], format.scales.layout
    if layout == LINEAR:
        return scales.to(dtype)
    rows, cols = scales.shape
    padded = pad(scales, (0, -cols % layout.tile_cols, 0, -rows % layout.tile_rows))
    # A tile is cut into runs of at most 32 rows, and those are interleaved.
    run = min(layout.tile_rows, 32)
    tiles_across = padded.shape[1] // layout.tile_cols
    tiles = padded.reshape(-1, layout.tile_rows // run, run, tiles_across, layout.tile_cols)
    return tiles.permute(0, 3, 2, 1, 4).reshape(padded.shape).to(dtype)


def quantize(x: Tensor, format: Format, method: Method, scales: Tensor | None = None) -> Quantized:
    """Raises ValueError where the kernels raise a flag."""
    if not x.isfinite().all():
        raise ValueError("holds NaN or Inf")
    rows, cols = x.shape
    if scales is None:
        scales = choose_scales(group_amax(x, format), format, method)
    scale_of_each = spread(scales, format, rows, cols)
    scaled = (x.float() / scale_of_each).clamp(*method.rounding.limits(format.element))
    if method.rounding.ties_away_from_zero:
        scaled = scaled.sign() * (scaled.abs().double() + 0.5).floor()
    elif format.element.is_integer:
        scaled = scaled.round()
    codes = scaled.to(CODE_DTYPES[format.element])
    if not (scales.isfinite().all() and (codes.float() * scale_of_each).isfinite().all()):
        raise ValueError("a scale or a decoded value overflows its type")
    padded = pad(codes.view(torch.uint8), (0, format.padded_cols(cols) - cols))
    return Quantized(padded.view(codes.dtype), scales)


def dequantize(codes: Tensor, scales: Tensor, format: Format, cols: int) -> Tensor:
    """Float32 values from codes and a grid of scales."""
    return codes[:, :cols].float() * spread(scales, format, codes.shape[0], cols)
