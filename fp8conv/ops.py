"""The kernels on torch tensors, on the CPU or on the current CUDA stream.

Nothing here waits for the GPU, and contiguous input is never copied. Faults in the data (NaN,
overflow) therefore come back in a `Status`; call its `check()` when you can afford to wait.
A tensor of more than two dimensions is a stack of matrices, and one of fewer is a single row.
"""

import dataclasses
import math
from collections.abc import Iterator
from functools import cache
from itertools import repeat
from typing import NamedTuple

import torch
from msgspec.structs import replace
from torch import Tensor

from fp8conv import _native, kernels
from fp8conv.errors import InputError
from fp8conv.kernels import Report, codec_for
from fp8conv.recipe import load_recipe
from fp8conv.reference import CODE_TYPES, SCALE_TYPES
from fp8conv.scheme import Scheme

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

_DTYPES = {torch.bfloat16: "BF16", torch.float16: "F16", torch.float32: "F32"}


class Status:
    """What the kernels reported, still on their device."""

    def __init__(self, block: Tensor, index: int) -> None:
        self._block, self._index = block, index
        self.address = block.data_ptr() + index * kernels.REPORT_BYTES

    @property
    def flags(self) -> Tensor:
        """An int32 scalar that is 0 if all was well."""
        return self._block[self._index].view(torch.int32)[kernels.FLAGS_OFFSET // 4]

    def read(self) -> Report:
        """Wait, and return the flags and, after `measure=True`, the error figures."""
        return Report.unpack(self._block[self._index].cpu().numpy().tobytes())

    def check(self) -> None:
        """Wait, and raise `InputError` if a flag was raised."""
        if fault := self.read().fault:
            raise InputError(f"the tensor {fault}")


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
    shape: tuple[int, ...] | None = None  # Before padding; by default, that of `codes`.
    dtype: torch.dtype = torch.bfloat16
    smoothing: tuple[Tensor, Tensor] | None = None
    status: Status | None = None
    columnwise: "Quantized | None" = None  # With `also_columnwise`.


def quantize(
    x: Tensor,
    scheme: Scheme | str = "fp8-channel",
    *,
    scales: Tensor | None = None,
    smoothing: tuple[Tensor, Tensor] | None = None,
    measure: bool = False,
) -> Quantized:
    """Quantize `x` by a scheme, or by the scheme of a built-in recipe.

    `scales`, in the type and layout that this function returns, are used instead of computed ones.
    `smoothing` is (shift, smooth), one value per column: `(x + shift) * smooth` is quantized.
    """
    return _quantize(x, _resolve(scheme), scales, smoothing, measure, with_codes=True)


def compute_scales(x: Tensor, scheme: Scheme | str = "fp8-channel") -> Result:
    """The scales that `quantize` would choose, without writing codes."""
    found = _quantize(x, _resolve(scheme), None, None, False, with_codes=False)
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
    smoothing: tuple[Tensor, Tensor] | None = None,
    measure: bool = False,
) -> Result:
    """`x` rounded to the values that the scheme can hold, in its own dtype."""
    quantized = quantize(x, scheme, scales=scales, smoothing=smoothing, measure=measure)
    return _dequantize(quantized, x.dtype, quantized.status)


@cache
def _resolve(scheme: Scheme | str) -> Scheme:
    if isinstance(scheme, str):
        scheme = load_recipe(scheme).scheme
    if scheme.smoothing or isinstance(scheme.scale_from, str):
        raise InputError("ops reads no files: pass tensors as scales= and smoothing=")
    return scheme


_STATUSES_AT_ONCE = 1024
_unused_statuses: dict[tuple[torch.device, int | None], Iterator[Status]] = {}


class _Place:
    """The device and stream that a call runs on."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.stream = device, None
        if device.type == "cuda":
            stream = self.stream = torch.cuda.current_stream(device).cuda_stream
            self.backend = _native.cuda_backend(device.index, stream)
        elif device.type == "cpu":
            self.backend = _native.cpu_backend(torch.get_num_threads())
        else:
            raise InputError(f"tensors must be on the CPU or a CUDA device, not on {device}")

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def status(self) -> Status:
        """Statuses are zeroed many at a time, as one more launch per call would cost several
        percent. A graph must zero its own, each time that it is replayed."""
        capturing = self.stream is not None and torch.cuda.is_current_stream_capturing()
        key = self.device, self.stream
        if not capturing and (status := next(_unused_statuses.get(key, iter(())), None)):
            return status
        count = 1 if capturing else _STATUSES_AT_ONCE
        block = self.empty((count, kernels.REPORT_BYTES), torch.uint8).zero_()
        if not capturing:
            _unused_statuses[key] = map(Status, repeat(block), range(1, count))
        return Status(block, 0)

    def scratch(self, size: int) -> int:
        self._scratch = self.empty((size,), torch.uint8)
        return self._scratch.data_ptr()

    def expect(self, what: str, tensor: Tensor, count: int, *dtypes: torch.dtype) -> Tensor:
        """`tensor`, contiguous, if kernels can safely read `count` items from it."""
        if tensor.device != self.device or tensor.dtype not in dtypes or tensor.numel() != count:
            raise InputError(
                f"{what} must be {count} values of {dtypes[0]} on {self.device}, not "
                f"{list(tensor.shape)} of {tensor.dtype} on {tensor.device}"
            )
        return _in_memory(tensor)


class _Stack:
    """A tensor's shape, as matrices that are stored in a scheme."""

    def __init__(self, shape: tuple[int, ...], scheme: Scheme) -> None:
        *self.batch, rows, cols = (1, 1, *shape)[-max(2, len(shape)) :]
        self.scheme = scheme
        self.rows, self.cols = (cols, rows) if scheme.column_major else (rows, cols)
        self.codes_shape = (*self.batch, self.rows, scheme.pitch(self.cols))
        self.scales_shape = (*self.batch, *scheme.scale_shape(self.rows, self.cols))

    def tasks(
        self, values: Tensor, codes: Tensor | None, scales: Tensor, status: Status, measure: bool
    ) -> Iterator[_native.Task]:
        """One task per matrix, or one for all where groups end with each matrix."""
        scheme, rows, cols, count = self.scheme, self.rows, self.cols, math.prod(self.batch)
        if not values.numel():
            return
        if count > 1 and not (scheme.column_major or scheme.also_columnwise):
            if not scheme.row_step:
                scheme = replace(scheme, group=(rows, scheme.extents[1] or scheme.pitch(cols)))
            if rows % scheme.row_step == 0 and not scheme.column_major:
                rows, count = rows * count, 1
            else:
                scheme = self.scheme
        codec, dtype, report = codec_for(scheme), _DTYPES[values.dtype], status.address
        for i in range(count):
            at = [
                0 if t is None else t.data_ptr() + i * (t.nbytes // count)
                for t in (values, codes, scales)
            ]
            yield codec.task(dtype, rows, cols, at[0], at[1], at[2], report, measure)

    def checked_scales(self, place: _Place, scales: Tensor) -> Tensor:
        types = [SCALE_TYPES[self.scheme.scale]] + [torch.uint8] * (self.scheme.scale == "e8m0")
        flat = place.expect("scales", scales, math.prod(self.scales_shape), *types)
        if scales.dim() > 1 and self.scheme.scale_layout == "linear":
            wanted = [n for n in self.scales_shape if n > 1]
            if [n for n in scales.shape if n > 1] != wanted:
                raise InputError(f"scales must have shape {list(self.scales_shape)}")
        return flat.view(self.scales_shape)


def _in_memory(tensor: Tensor) -> Tensor:
    """The tensor with its values lying in order in memory, which is how kernels read them."""
    if tensor.layout != torch.strided or tensor.is_nested:
        raise InputError("tensors must be dense; call to_dense() or to_padded_tensor() first")
    return tensor.resolve_neg().contiguous()  # torch may negate a tensor by only marking it.


def _require_float(dtype: torch.dtype) -> None:
    if dtype not in _DTYPES:
        raise InputError(f"values must be bfloat16, float16 or float32, not {dtype}")


def _smooth(
    place: _Place,
    plain: Tensor,
    smoothed: Tensor,
    smoothing: tuple[Tensor, Tensor],
    status: Status,
    undo: bool,
) -> None:
    cols = plain.shape[-1] if plain.dim() else 1
    shift, factor = (place.expect("smoothing", v.float(), cols, torch.float32) for v in smoothing)
    rows = plain.reshape(-1, cols) if plain.numel() else plain
    for task in _Stack(rows.shape, Scheme()).tasks(rows, None, rows, status, False):
        place.backend.smooth(task, smoothed.data_ptr(), shift.data_ptr(), factor.data_ptr(), undo)


def _quantize(
    x: Tensor,
    scheme: Scheme,
    scales: Tensor | None,
    smoothing: tuple[Tensor, Tensor] | None,
    measure: bool,
    with_codes: bool,
) -> Quantized:
    _require_float(x.dtype)
    place, values = _Place(x.device), _in_memory(x)
    backend, status = place.backend, place.status()
    if smoothing:
        plain, values = values, place.empty(x.shape, torch.float32)
        _smooth(place, plain, values, smoothing, status, undo=False)

    def prepare(scheme: Scheme, status: Status) -> tuple[Quantized, list[_native.Task]]:
        stack = _Stack(x.shape, scheme)
        codes = place.empty(stack.codes_shape if with_codes else (0, 0), CODE_TYPES[scheme.dtype])
        if scales is None:
            stored = place.empty(stack.scales_shape, SCALE_TYPES[scheme.scale])
            if stored.shape[-2:] != scheme.grid(stack.rows, stack.cols) or not x.numel():
                backend.zero(stored.data_ptr(), stored.nbytes)
        else:
            stored = stack.checked_scales(place, scales)
        tasks = list(stack.tasks(values, codes if with_codes else None, stored, status, measure))
        for task in tasks:
            task.given = scales is not None or scheme.scale_from is not None
            if scales is None and isinstance(scheme.scale_from, int | float):
                grid = place.empty((task.groups,), torch.float32).fill_(scheme.scale_from)
                backend.make_scales(task, grid.data_ptr(), 1.0)
        codes = codes.mT if scheme.column_major else codes
        if x.dim() < 2 and with_codes and not scheme.column_major:
            codes = codes[0]
        return Quantized(codes, stored, scheme, x.shape, x.dtype, smoothing, status), tasks

    result, tasks = prepare(scheme, status)
    if scheme.also_columnwise:
        if scales is not None:
            raise InputError("one tensor cannot give the scales of both directions")
        other = replace(scheme, group=(32, 1), also_columnwise=False)
        result.columnwise, transposed = prepare(other, place.status())
        for columns, rows in zip(transposed, tasks, strict=True):
            backend.encode_transposed(columns, rows)
    elif scheme.column_major:
        for task in tasks:
            backend.encode_transposed(task, None)
    else:
        for task in tasks:
            codec_for(scheme).quantize(backend, task, place.scratch)
    return result


def _dequantize(quantized: Quantized, dtype: torch.dtype, status: Status | None) -> Result:
    _require_float(dtype)
    scheme, codes = quantized.scheme, quantized.codes
    shape = codes.shape if quantized.shape is None else quantized.shape
    place, stack = _Place(codes.device), _Stack(shape, scheme)
    status = status or place.status()
    codes = codes.mT if scheme.column_major else codes
    codes = place.expect("codes", codes, math.prod(stack.codes_shape), CODE_TYPES[scheme.dtype])
    scales = stack.checked_scales(place, quantized.scales)

    wide = torch.float32 if quantized.smoothing else dtype
    values = place.empty((*stack.batch, stack.rows, stack.cols), wide)
    for task in stack.tasks(values, codes, scales, status, False):
        place.backend.decode(task)
    values = (values.mT if scheme.column_major else values).reshape(shape)
    if quantized.smoothing:
        smoothed, values = values.contiguous(), place.empty(shape, dtype)
        _smooth(place, values, smoothed, quantized.smoothing, status, undo=True)
    return Result(values, status)
