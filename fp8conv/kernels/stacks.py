"""Treats a torch tensor of any shape as a stack of matrices, for the kernels."""

import math
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import NamedTuple

import torch
from msgspec.structs import replace
from torch import Tensor

from fp8conv.checkpoint.header import Shape, same_but_for_ones
from fp8conv.errors import DataError, InputError
from fp8conv.formats.format import Format, Group, Part
from fp8conv.formats.method import Method
from fp8conv.formats.reference import SCALE_DTYPES
from fp8conv.formats.types import E8M0, LINEAR
from fp8conv.kernels.codec import Addresses, EncodeRequest, decode, encode
from fp8conv.kernels.torch_workspace import DTYPE_NAMES, TorchWorkspace, in_memory
from fp8conv.kernels.workspace import Matrix

Parts = dict[Part, Tensor]  # Each has a row for each matrix of a stack, of bytes or of scales.


class Call(NamedTuple):
    """What one call of the kernels works on."""

    values: Matrix
    format: Format
    parts: Addresses


class Stack:
    """A tensor of over two dimensions is several matrices, and one of under two is a row."""

    def __init__(self, shape: Shape, format: Format, joinable: bool) -> None:
        shape = (1, 1, *shape)[-max(2, len(shape)) :]
        self.format, batch = format, shape[:-2]
        rows, cols = format.stored_size(shape)
        self.values_shape = (*batch, rows, cols)  # As stored.
        self.codes_shape = batch + format.part_types(rows, cols)["codes"].shape
        self.scales_shape = batch + format.part_types(rows, cols)["scales"].shape
        self.global_scale_shape = batch if format.global_scale else None

        self._count, self._rows, self._cols = math.prod(batch), rows, cols
        self._call_format = format
        if 0 in shape:
            self._count = 0
        elif self._count > 1 and joinable and not (format.transposed or format.global_scale):
            self._join_matrices()

    def _join_matrices(self) -> None:
        """If groups end where each matrix does, one call can take all as a single tall matrix."""
        format = self.format
        if format.groups_span_all_rows:
            group = Group(self._rows, format.group.cols)
            format = replace(format, scales=replace(format.scales, group=group))
        if self._rows % format.row_step == 0:
            self._call_format, self._rows, self._count = format, self._rows * self._count, 1

    def calls(
        self, values: Tensor, tensors: Mapping[Part, Tensor | None], by_columns: bool = False
    ) -> Iterator[Call]:
        def address(tensor: Tensor | None, index: int) -> int:
            return 0 if tensor is None else tensor.data_ptr() + index * tensor.nbytes // self._count

        dtype = DTYPE_NAMES[values.dtype]
        for index in range(self._count):
            matrix = Matrix(address(values, index), self._rows, self._cols, dtype, by_columns)
            parts = {part: address(tensor, index) for part, tensor in tensors.items()}
            yield Call(matrix, self._call_format, parts)

    def checked_scales(self, workspace: TorchWorkspace, scales: Tensor) -> Tensor:
        level, count = self.format.scales, math.prod(self.scales_shape)
        dtypes = [SCALE_DTYPES[level.type]]
        if level.type == E8M0:
            dtypes.append(torch.uint8)
        checked = workspace.checked("scales", scales, count, *dtypes)
        is_grid = scales.dim() > 1 and level.layout == LINEAR
        if is_grid and not same_but_for_ones(scales.shape, self.scales_shape):
            raise InputError(f"scales must have shape {list(self.scales_shape)}")
        return checked.view(self.scales_shape)

    def checked_global_scale(
        self, workspace: TorchWorkspace, scale: Tensor | None
    ) -> Tensor | None:
        shape = self.global_scale_shape
        if (shape is None) != (scale is None):
            raise InputError("NVFP4 needs a global_scale beside its scales, and no other has one")
        if shape is None or scale is None:
            return None
        return workspace.checked("global_scale", scale, math.prod(shape), torch.float32).view(shape)


@lru_cache(maxsize=1024)
def stack_of(shape: Shape, format: Format, joinable: bool = True) -> Stack:
    return Stack(tuple(shape), format, joinable)


def encode_stack(
    x: Tensor,
    format: Format,
    method: Method,
    given: Parts,
    amax: Tensor | None = None,
    name: str | None = None,
) -> Parts:
    """The parts of a stack of matrices, with those that are `given` already.

    `amax` has an entry for each matrix, for a scale that covers all of it. With a `name` to report
    them under, it waits, and raises for faults in the values.
    """
    workspace, values = TorchWorkspace(x.device), in_memory(x)
    ranges, status = format.byte_ranges(range(x.shape[1]), x.shape[2]), workspace.new_status()
    parts = {part: in_memory(tensor) for part, tensor in given.items()}
    for part in ranges.keys() - given.keys():
        parts[part] = workspace.empty((len(x), ranges[part].size), torch.uint8)
    for number, call in enumerate(stack_of(x.shape, format).calls(values, parts)):
        request = EncodeRequest(call.values, call.format, method, call.parts, status.address, False)
        request.amax = 0 if amax is None else amax[number:].data_ptr()
        encode(workspace, request)
    if name and (fault := status.read().fault):
        raise DataError(f"{name} {fault}; repair the source")
    return parts


def decode_stack(parts: Parts, format: Format, shape: Shape, dtype: torch.dtype) -> Tensor:
    workspace = TorchWorkspace(parts["codes"].device)
    values, report = workspace.empty(shape, dtype), workspace.new_status().address
    for call in stack_of(shape, format).calls(values, parts):
        decode(workspace, call.format, call.parts, call.values, report)
    return values


def round_trip(x: Tensor, format: Format, method: Method) -> Tensor:
    """`x` rounded as one matrix, whose rows lie along its last dimension."""
    matrix = x.reshape(1, -1, x.shape[-1])
    parts = encode_stack(matrix, format, method, {})
    return decode_stack(parts, format, matrix.shape, x.dtype).view(x.shape)
