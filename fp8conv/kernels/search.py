"""Tries several scales for each group of some matrices."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from fp8conv import _native
from fp8conv.formats.format import Format
from fp8conv.formats.method import Nearest, ScaleRule
from fp8conv.kernels.codec import native_format
from fp8conv.kernels.torch_workspace import TorchWorkspace


def squared_errors(
    values: Tensor, candidates: Tensor, format: Format, rounding: Nearest, importance: Tensor
) -> Tensor:
    """Each group's error under each candidate, where a column's counts by its `importance`.

    `values` is [count, out, in]. `candidates` and the result are [candidates, count, down, across].
    """
    count, rows, cols = values.shape
    height, down = format.group.rows or rows, candidates.shape[2]
    # The kernel takes each column as a row, so that neighbouring threads read neighbouring values.
    columns, importance = values.mT.contiguous(), importance.contiguous()
    group_of_row = torch.arange(rows, device=values.device) // height
    scales = candidates.permute(1, 3, 0, 2)[..., group_of_row].contiguous()
    errors = torch.empty_like(scales)
    assert {each.dtype for each in (columns, importance, scales)} == {torch.float32}
    task = _native.Search(
        native_format(format, rounding, ScaleRule()),
        count=count,
        rows=rows,
        cols=cols,
        group_cols=format.group.cols or cols,
        candidates=len(candidates),
        values=columns.data_ptr(),
        importance=importance.data_ptr(),
        scales=scales.data_ptr(),
        errors=errors.data_ptr(),
    )
    TorchWorkspace(values.device).backend.try_scales(task)
    if height > 1:
        errors = pad(errors, (0, down * height - rows)).unflatten(3, (down, height)).sum(4)
    return errors.permute(2, 0, 3, 1)
