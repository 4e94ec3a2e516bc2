"""Rounds matrices a column at a time, and lets the columns still to come make up for the error."""

import torch
from torch import Tensor

from fp8conv import _native
from fp8conv.formats.format import Format
from fp8conv.formats.method import Nearest, ScaleRule
from fp8conv.kernels.codec import native_format
from fp8conv.kernels.torch_workspace import TorchWorkspace


def take_rows(matrices: Tensor, order: Tensor) -> Tensor:
    """A copy of each matrix, with its rows in its own order."""
    return matrices.gather(1, order[:, :, None].expand_as(matrices)).contiguous()


def round_with_feedback(
    weights: Tensor,
    scales: Tensor,
    format: Format,
    rounding: Nearest,
    order: Tensor,
    feedback: Tensor,
) -> Tensor:
    """The codes times their scales, for float32 `weights` of shape [count, out, in].

    `scales` has a grid for each matrix. The columns are taken from the end of each matrix's `order`
    to its start. The one at place j is rounded after adding, for each later place i, that column's
    error times `feedback[j, i]`.
    """
    count, rows, cols = weights.shape
    # The kernel takes each column as a row, so that neighbouring threads read neighbouring values.
    errors = take_rows(weights.mT, order)
    targets = errors.clone()
    groups = (order // (format.group.cols or cols)).contiguous()
    group_of_row = torch.arange(rows, device=weights.device) // (format.group.rows or rows)
    scales = scales[:, group_of_row].mT.contiguous()
    assert feedback.shape == (count, cols, cols) and feedback.is_contiguous()
    assert {each.dtype for each in (weights, scales, feedback)} == {torch.float32}

    backend = TorchWorkspace(weights.device).backend
    task = _native.Feedback(
        native_format(format, rounding, ScaleRule()),
        count=count,
        rows=rows,
        cols=cols,
        groups=scales.shape[1],
        targets=targets.data_ptr(),
        errors=errors.data_ptr(),
        coefficients=feedback.data_ptr(),
        scales=scales.data_ptr(),
        group_of=groups.data_ptr(),
    )
    for end in range(cols, 0, -_native.FEEDBACK_COLUMNS):
        start = max(0, end - _native.FEEDBACK_COLUMNS)
        targets[:, start:end].baddbmm_(feedback[:, start:end, end:], errors[:, end:])
        backend.round_with_feedback(task, start, end)
    return take_rows(targets, order.argsort()).mT.contiguous()
