"""The right answer, in plain torch. Every kernel is tested against it, byte for byte.

Matrices are 2-D and as stored: for a transposed format, pass the transpose.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from fp8conv.formats.format import Format
from fp8conv.formats.method import Fixed, Method, ScaleRule
from fp8conv.formats.types import (
    BF16,
    E2M1,
    E4M3,
    E4M3_SCALE,
    E4M3FNUZ,
    E5M2,
    E8M0,
    F16,
    F32,
    INT8,
    LINEAR,
    POW2,
)

CODE_DTYPES = {
    E4M3: torch.float8_e4m3fn,
    E5M2: torch.float8_e5m2,
    E4M3FNUZ: torch.float8_e4m3fnuz,
    INT8: torch.int8,
    E2M1: torch.uint8,
}
SCALE_DTYPES = {
    F32: torch.float32,
    BF16: torch.bfloat16,
    F16: torch.float16,
    POW2: torch.float32,
    E8M0: torch.float8_e8m0fnu,
    E4M3_SCALE: torch.float8_e4m3fn,
}
E2M1_VALUES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
SEARCHED_DISTANCES = range(-2, 7)  # In steps of E4M3, from the scale that suits the amax.


class Quantized(NamedTuple):
    codes: Tensor
    scales: Tensor  # A grid of float32.
    global_scale: Tensor | None


def group_amax(x: Tensor, format: Format) -> Tensor:
    """The largest magnitude of each group. Groups at the edges act as if padded with zeros."""
    rows, cols = x.shape
    grid = format.grid(rows, cols)
    height, width = format.group.rows or rows, format.group.cols or cols
    padded = pad(x.float().abs(), (0, grid.cols * width - cols, 0, grid.rows * height - rows))
    return padded.reshape(grid.rows, height, grid.cols, width).amax(dim=(1, 3))


def _divide(x: Tensor, divisor: float) -> Tensor:
    """On CUDA, torch multiplies by the reciprocal unless the divisor is a tensor."""
    return x / torch.full_like(x, divisor)


def _power_of_two(amax: Tensor, largest: float, rule: ScaleRule, lowest: int) -> Tensor:
    fraction, exponent = torch.frexp(amax)
    largest_fraction, largest_exponent = math.frexp(largest)
    exponent = exponent - largest_exponent
    if rule.rounding == "rceil":
        exponent = torch.where(fraction > largest_fraction, exponent + 1, exponent)
    elif rule.rounding == "even":
        exponent = torch.where(fraction >= 1.75 / 2, exponent + 1, exponent)
    exponent = torch.where(amax == 0, lowest, exponent.clamp(min=lowest))
    return ((exponent.long() + 1023) << 52).view(torch.float64).float()


def _scales_for(amax: Tensor, largest: float, rule: ScaleRule) -> Tensor:
    if rule.power_of_two:
        return _power_of_two(amax, largest, rule, lowest=-126)
    return _divide(amax, largest).clamp(min=2.0**-126)


def choose_scales(amax: Tensor, format: Format, method: Method) -> Tensor:
    """The scales that take `amax` to the largest code, as floats that the stored type holds."""
    largest, scale_type = format.element.largest, format.scales.type
    if scale_type.power_of_two:
        return _power_of_two(amax, largest, method.rule, -127 if scale_type == E8M0 else -126)
    scales = _scales_for(amax, largest, method.rule)
    nearest = scales.to(SCALE_DTYPES[scale_type])
    above = torch.nextafter(nearest, torch.full_like(nearest, math.inf))
    return torch.where(nearest.float() < scales, above, nearest).float()


def choose_global_scale(x: Tensor, format: Format, method: Method) -> Tensor:
    amax = x.float().abs().amax().view(1, 1)
    if isinstance(method.global_scale, Fixed):
        return torch.full_like(amax, method.global_scale.value)
    largest = method.rule.largest_under_global_scale(format.element)
    return torch.where(amax == 0, 1, _scales_for(amax, largest, method.rule))


def choose_e4m3_scales(x: Tensor, global_scale: Tensor, format: Format, rule: ScaleRule) -> Tensor:
    ideal = group_amax(x, format) / (format.element.largest * global_scale)
    if rule.power_of_two:
        ideal = _power_of_two(ideal.clamp(max=256), 1, rule, lowest=-126)
    nearest = ideal.clamp(rule.least_e4m3, E4M3.largest).to(torch.float8_e4m3fn)
    if not rule.search:
        return nearest.float()

    padded = pad(x.float().abs(), (0, ideal.shape[1] * format.group.cols - x.shape[1]))
    sizes = padded.unflatten(1, (-1, format.group.cols)) * (1 / global_scale)
    best, least_error = nearest.float(), torch.full_like(ideal, math.inf)
    for scale in e4m3_neighbours(nearest, rule.least_e4m3):
        total = torch.zeros_like(ideal)
        for size in sizes.unbind(-1):  # The order of this sum is part of the definition.
            scaled = size * (1 / scale)
            total += (round_to_e2m1(scaled) - scaled).square()
        error = total * scale.square()
        best = torch.where(error < least_error, scale, best)
        least_error = torch.where(error < least_error, error, least_error)
    return best


def e4m3_neighbours(scales: Tensor, least: float) -> list[Tensor]:
    """The scales that a search tries, as float32. E4M3's bytes are in the order of their values."""
    dtype = torch.float8_e4m3fn
    limits = torch.tensor([least, E4M3.largest]).to(dtype).view(torch.uint8).tolist()
    own = scales.to(dtype).view(torch.uint8).int()
    moved = ((own + distance).clamp(*limits) for distance in SEARCHED_DISTANCES)
    return [each.to(torch.uint8).view(dtype).float() for each in moved]


def round_to_e2m1(x: Tensor) -> Tensor:
    """Ties go to the even code, as torch rounds them to the even number of steps."""
    x = x.clamp(-E2M1.largest, E2M1.largest)
    step = torch.where(x.abs() < 2, 0.5, torch.where(x.abs() < 4, 1.0, 2.0))
    return (x / step).round() * step


def _pack_e2m1(rounded: Tensor) -> Tensor:
    index = torch.searchsorted(rounded.new_tensor(E2M1_VALUES), rounded.abs().contiguous())
    codes = (index + 8 * rounded.signbit()).to(torch.uint8)
    return codes[:, 0::2] + 16 * codes[:, 1::2]


def code_values(codes: Tensor, format: Format) -> Tensor:
    """The numbers that the codes stand for, as float32."""
    if format.element != E2M1:
        return codes.float()
    magnitudes = torch.tensor(E2M1_VALUES, device=codes.device)
    nibbles = torch.stack([codes % 16, codes // 16], dim=-1).flatten(-2)
    return torch.cat([magnitudes, -magnitudes])[nibbles.long()]


def scale_of_each(
    scales: Tensor, global_scale: Tensor | None, format: Format, rows: int, cols: int
) -> Tensor:
    """What each value's code is multiplied by."""
    if global_scale is not None:
        scales = scales.float() * global_scale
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
    global_scale = choose_global_scale(x, format, method) if format.global_scale else None
    if scales is None and global_scale is not None:
        scales = choose_e4m3_scales(x, global_scale, format, method.rule)
    elif scales is None:
        scales = choose_scales(group_amax(x, format), format, method)

    rows, cols = x.shape
    scaled = x.float() / scale_of_each(scales, global_scale, format, rows, cols)
    scaled = scaled.clamp(*method.rounding.limits(format.element))
    if method.rounding.ties_away_from_zero:
        scaled = scaled.sign() * (scaled.abs().double() + 0.5).floor()
    elif format.element.is_integer:
        scaled = scaled.round()
    padded = pad(scaled, (0, format.padded_cols(cols) - cols))
    if format.element == E2M1:
        codes = _pack_e2m1(round_to_e2m1(padded))
    else:
        codes = padded.to(CODE_DTYPES[format.element])
    quantized = Quantized(codes, scales, global_scale)
    if not (scales.isfinite().all() and dequantize(quantized, format, cols).isfinite().all()):
        raise ValueError("a scale or a decoded value overflows its type")
    return quantized


def dequantize(quantized: Quantized, format: Format, cols: int) -> Tensor:
    """Float32 values, without the padding."""
    codes, scales, global_scale = quantized
    values = code_values(codes, format)[:, :cols]
    return values * scale_of_each(scales, global_scale, format, *values.shape)
