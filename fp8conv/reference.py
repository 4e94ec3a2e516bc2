"""The right answer, in plain torch. Every kernel is tested against it, byte for byte.

Matrices are 2-D and as stored: for column-wise MX, pass the transpose.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from fp8conv.scheme import QMAX, Scheme

CODE_TYPES = {
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
    "e4m3fnuz": torch.float8_e4m3fnuz,
    "int8": torch.int8,
}
SCALE_TYPES = {
    "f32": torch.float32,
    "bf16": torch.bfloat16,
    "f16": torch.float16,
    "pow2": torch.float32,
    "e8m0": torch.float8_e8m0fnu,
}


def group_maxima(x: Tensor, scheme: Scheme) -> Tensor:
    """The largest magnitude of each group. Ragged groups act as if padded with zeros."""
    rows, cols = x.shape
    down, across = scheme.grid(rows, cols)
    height, width = scheme.extents[0] or rows, scheme.extents[1] or cols
    padded = pad(x.float().abs(), (0, across * width - cols, 0, down * height - rows))
    return padded.reshape(down, height, across, width).amax(dim=(1, 3))


def choose_scales(amax: Tensor, scheme: Scheme, qmax: float) -> Tensor:
    """The scales that take `amax` to `qmax`, as float32 values that the stored type holds."""
    if scheme.power_of_two:
        (fraction, exponent), (top_fraction, top_exponent) = torch.frexp(amax), math.frexp(qmax)
        exponent = exponent - top_exponent
        if scheme.scale_rounding == "rceil":
            exponent = exponent + (fraction > top_fraction)
        lowest = -127 if scheme.scale == "e8m0" else -126
        exponent = torch.where(amax == 0, lowest, exponent.clamp(min=lowest))
        return ((exponent.long() + 1023) << 52).view(torch.float64).float()
    # A tensor as divisor: on CUDA, torch would multiply by the reciprocal of a Python number.
    scales = (amax / torch.full_like(amax, qmax)).clamp(min=2.0**-126)
    nearest = scales.to(SCALE_TYPES[scheme.scale])
    above = torch.nextafter(nearest, torch.full_like(nearest, math.inf))
    return torch.where(nearest.float() < scales, above, nearest).float()


def spread(scales: Tensor, scheme: Scheme, rows: int, cols: int) -> Tensor:
    """One scale per element."""
    down = torch.arange(rows, device=scales.device) // (scheme.extents[0] or rows)
    across = torch.arange(cols, device=scales.device) // (scheme.extents[1] or cols)
    return scales.float()[down][:, across]


def lay_out(scales: Tensor, scheme: Scheme) -> Tensor:
    """A float32 grid of scales in the stored type and layout."""
    stored = SCALE_TYPES[scheme.scale]
    if scheme.scale_layout == "linear":
        return scales.to(stored)
    height = 128 if scheme.scale_layout == "128x4" else 8
    padded = pad(scales, (0, -scales.shape[1] % 4, 0, -scales.shape[0] % height))
    bands = 4 if height == 128 else 1
    tiles = padded.reshape(-1, bands, height // bands, padded.shape[1] // 4, 4)
    return tiles.permute(0, 3, 2, 1, 4).reshape(padded.shape).to(stored)


def quantize(x: Tensor, scheme: Scheme, scales: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The codes, and the float32 grid of scales. Raises ValueError where the kernels flag."""
    if not x.isfinite().all():
        raise ValueError("holds NaN or Inf")
    rows, cols = x.shape
    if scales is None:
        scales = choose_scales(group_maxima(x, scheme), scheme, QMAX[scheme.dtype])
    each = spread(scales, scheme, rows, cols)
    v = (x.float() / each).clamp(*scheme.limits)
    if scheme.dtype == "int8":
        v = v.round() if scheme.ties == "even" else v.sign() * (v.abs().double() + 0.5).floor()
    codes = v.to(CODE_TYPES[scheme.dtype])
    if not (scales.isfinite().all() and (codes.float() * each).isfinite().all()):
        raise ValueError("a scale or a decoded value overflows its type")
    padded = pad(codes.view(torch.uint8), (0, scheme.pitch(cols) - cols))
    return padded.view(codes.dtype), scales


def dequantize(codes: Tensor, scales: Tensor, scheme: Scheme, cols: int) -> Tensor:
    """Float32 values from codes and a grid of scales."""
    return codes[:, :cols].float() * spread(scales, scheme, codes.shape[0], cols)
