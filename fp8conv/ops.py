"""The kernels on torch tensors, on the CPU or on the current CUDA stream.

Nothing here waits for the GPU, and contiguous input is never copied. Faults in the data (NaN,
overflow) therefore come back in a `Status`; call its `check()` when you can afford to wait.
A tensor of more than two dimensions is a stack of matrices, and one of fewer is a single row.
"""

import dataclasses
import math
from functools import cache
from typing import NamedTuple

import torch
from msgspec.structs import replace
from torch import Tensor

from fp8conv.dialects import TARGETS
from fp8conv.errors import InputError
from fp8conv.formats.format import Part
from fp8conv.formats.method import AlreadyStored
from fp8conv.formats.reference import CODE_DTYPES, SCALE_DTYPES
from fp8conv.kernels import codec, floats
from fp8conv.kernels.stacks import stack_of
from fp8conv.kernels.torch_workspace import DTYPE_NAMES, Status, TorchWorkspace, in_memory
from fp8conv.kernels.workspace import Matrix
from fp8conv.recipes.recipe import load_recipe
from fp8conv.recipes.scheme import Scheme

__all__ = [
    "Quantized",
    "Result",
    "Scheme",
    "Status",
    "compute_scales",
    "dequantize",
    "fake_quantize",
    "quantize",
]


class Result(NamedTuple):
    """A tensor, and the status of the kernels that made it."""

    values: Tensor
    status: Status


@dataclasses.dataclass
class Quantized:
    """Codes and scales, with all that `dequantize` needs to undo them."""

    codes: Tensor
    scales: Tensor
    scheme: Scheme
    shape: tuple[int, ...] | None = None  # Before padding; by default, that which `codes` hold.
    dtype: torch.dtype = torch.bfloat16
    smoothing: tuple[Tensor, Tensor] | None = None
    status: Status | None = None
    columnwise: "Quantized | None" = None  # With `also_columnwise`.
    global_scale: Tensor | None = None  # For NVFP4, a float32 for each matrix.


def quantize(
    x: Tensor,
    scheme: Scheme | str = "fp8-channel",
    *,
    scales: Tensor | None = None,
    global_scale: Tensor | None = None,
    smoothing: tuple[Tensor, Tensor] | None = None,
    measure: bool = False,
) -> Quantized:
    """Quantize `x` by a scheme, or by the scheme of a built-in recipe.

    `scales`, in the type and layout that this function returns, are used instead of computed ones.
    So is NVFP4's `global_scale`, which also saves a pass over `x`.
    `smoothing` is (shift, smooth), one value per column: `(x + shift) * smooth` is quantized.
    """
    return _quantize(x, _resolve(scheme), scales, global_scale, smoothing, measure, with_codes=True)


def compute_scales(x: Tensor, scheme: Scheme | str = "fp8-channel") -> Result:
    """The scales that `quantize` would choose, without writing codes."""
    found = _quantize(x, _resolve(scheme), None, None, None, measure=False, with_codes=False)
    assert found.status
    return Result(found.scales, found.status)


def dequantize(quantized: Quantized, dtype: torch.dtype | None = None) -> Result:
    """`codes * scales` in `dtype` (by default, that of the input), without the padding."""
    return _dequantize(quantized, dtype or quantized.dtype, None)


def fake_quantize(
    x: Tensor,
    scheme: Scheme | str = "fp8-channel",
    *,
    scales: Tensor | None = None,
    global_scale: Tensor | None = None,
    smoothing: tuple[Tensor, Tensor] | None = None,
    measure: bool = False,
) -> Result:
    """`x` rounded to the values that the scheme can hold, in its own dtype."""
    quantized = quantize(
        x, scheme, scales=scales, global_scale=global_scale, smoothing=smoothing, measure=measure
    )
    return _dequantize(quantized, x.dtype, quantized.status)


@cache
def _resolve(scheme: Scheme | str) -> Scheme:
    if isinstance(scheme, str):
        scheme = load_recipe(scheme, TARGETS).scheme
    if scheme.smoothing or isinstance(scheme.scale_from, str):
        raise InputError("ops reads no files: pass tensors as scales= and smoothing=")
    return scheme


def _require_float(dtype: torch.dtype) -> None:
    if dtype not in DTYPE_NAMES:
        raise InputError(f"values must be bfloat16, float16 or float32, not {dtype}")


def _as_rows(tensor: Tensor) -> Matrix:
    cols = tensor.shape[-1] if tensor.dim() else 1
    return Matrix(tensor.data_ptr(), tensor.numel() // cols, cols, DTYPE_NAMES[tensor.dtype])


def _vectors(
    workspace: TorchWorkspace, smoothing: tuple[Tensor, Tensor], cols: int
) -> floats.SmoothingVectors:
    checked = [workspace.checked("smoothing", v.float(), cols, torch.float32) for v in smoothing]
    return floats.SmoothingVectors(*map(workspace.hold, checked))


class _Prepared(NamedTuple):
    result: Quantized
    requests: list[codec.EncodeRequest]


def _quantize(
    x: Tensor,
    scheme: Scheme,
    scales: Tensor | None,
    global_scale: Tensor | None,
    smoothing: tuple[Tensor, Tensor] | None,
    measure: bool,
    with_codes: bool,
) -> Quantized:
    _require_float(x.dtype)
    if scheme.also_columnwise and scales is not None:
        raise InputError("one tensor cannot give the scales of both directions")
    workspace, values = TorchWorkspace(x.device), in_memory(x)
    status = workspace.new_status()
    if smoothing and x.numel():
        plain, smoothed = _as_rows(values), workspace.empty(x.shape, torch.float32)
        vectors = _vectors(workspace, smoothing, plain.cols)
        floats.smooth(workspace, plain, vectors, smoothed.data_ptr(), status.address)
        values = smoothed

    def prepare(scheme: Scheme, status: Status) -> _Prepared:
        format, method = scheme.format, scheme.method
        stack = stack_of(x.shape, format, joinable=not scheme.also_columnwise)
        if scales is None:
            stored = workspace.empty(stack.scales_shape, SCALE_DTYPES[format.scales.type])
            if not x.numel():
                stored.view(torch.uint8).zero_()
        else:
            stored = stack.checked_scales(workspace, scales)
            method = replace(method, scales=AlreadyStored())
        stored_global: Tensor | None
        if scales is None and global_scale is None and stack.global_scale_shape is not None:
            stored_global = workspace.empty(stack.global_scale_shape, torch.float32)
            if not x.numel():
                stored_global.fill_(1)
        else:
            stored_global = stack.checked_global_scale(workspace, global_scale)
            method = replace(method, global_scale=AlreadyStored())
        codes_shape = stack.codes_shape if with_codes else (0, 0)
        codes = workspace.empty(codes_shape, CODE_DTYPES[format.element])
        parts: dict[Part, Tensor | None] = {
            "codes": codes if with_codes else None,
            "scales": stored,
            "global_scale": stored_global,
        }
        requests = [
            codec.EncodeRequest(
                call.values, call.format, method, call.parts, status.address, measure=measure
            )
            for call in stack.calls(values, parts, format.transposed)
        ]
        if format.transposed:
            codes = codes.mT
        elif x.dim() < 2 and with_codes:
            codes = codes[0]
        result = Quantized(codes, stored, scheme, x.shape, x.dtype, smoothing, status)
        result.global_scale = stored_global
        return _Prepared(result, requests)

    prepared = prepare(scheme, status)
    if scheme.also_columnwise:
        columnwise = prepare(scheme.columnwise(), workspace.new_status())
        prepared.result.columnwise = columnwise.result
        for rows, columns in zip(prepared.requests, columnwise.requests, strict=True):
            codec.encode_both_ways(workspace, rows, columns)
    else:
        for request in prepared.requests:
            codec.encode(workspace, request)
    return prepared.result


def _dequantize(quantized: Quantized, dtype: torch.dtype, status: Status | None) -> Result:
    _require_float(dtype)
    format, codes = quantized.scheme.format, quantized.codes
    shape = tuple(codes.shape if quantized.shape is None else quantized.shape)
    if quantized.shape is None and format.is_packed and shape:
        shape = format.weight_shape(shape)
    workspace, stack = TorchWorkspace(codes.device), stack_of(shape, format)
    status = status or workspace.new_status()
    codes = codes.mT if format.transposed else codes
    count = math.prod(stack.codes_shape)
    codes = workspace.checked("codes", codes, count, CODE_DTYPES[format.element])
    parts: dict[Part, Tensor | None] = {
        "codes": codes,
        "scales": stack.checked_scales(workspace, quantized.scales),
        "global_scale": stack.checked_global_scale(workspace, quantized.global_scale),
    }

    smoothing = quantized.smoothing if count else None
    values = workspace.empty(stack.values_shape, torch.float32 if smoothing else dtype)
    for call in stack.calls(values, parts):
        codec.decode(workspace, call.format, call.parts, call.values, status.address)
    values = (values.mT if format.transposed else values).reshape(shape)
    if smoothing:
        smoothed, values = workspace.hold(values.contiguous()), workspace.empty(shape, dtype)
        plain = _as_rows(values)
        vectors = _vectors(workspace, smoothing, plain.cols)
        floats.undo_smoothing(workspace, smoothed, vectors, plain, status.address)
    return Result(values, status)
