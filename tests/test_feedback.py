"""The kernels that search scales and round with error feedback, and the solver on top of them."""

import pytest
import torch
from tensors import assert_same_bytes, weights
from test_kernels import FP4, MX

from fp8conv import ops
from fp8conv.formats import reference
from fp8conv.kernels.feedback import round_with_feedback
from fp8conv.kernels.search import squared_errors
from fp8conv.model.fitting import solver
from fp8conv.model.fitting.sums import InputSums
from fp8conv.ops import Scheme

SCHEMES = [
    Scheme(),
    Scheme(dtype="e5m2", group=(8, 24)),
    Scheme(dtype="int8", ties="away", bounds=(-100, 90), group="tensor"),
    Scheme(**FP4, **MX, scale_rounding="even"),
]


def rounded_column(column, scales, scheme):
    """One value a row, by the reference."""
    alone = Scheme(dtype=scheme.dtype, group=(1, 16), ties=scheme.ties, bounds=scheme.bounds)
    quantized = reference.quantize(column[:, None], alone.format, alone.method, scales[:, None])
    return reference.dequantize(quantized, alone.format, 1)[:, 0]


def one_column_at_a_time(x, scale_of_each, order, feedback, scheme):
    result, errors = torch.empty_like(x), {}
    for place in reversed(range(len(order))):
        column, target = order[place], x[:, order[place]].clone()
        for later in range(place + 1, len(order)):
            target += feedback[place, later] * errors[later]
        result[:, column] = rounded_column(target, scale_of_each[:, column], scheme)
        errors[place] = x[:, column] - result[:, column]
    return result


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 70, 128), (2, 33, 45)])
def test_the_kernel_equals_a_plain_loop(scheme, shape, every_device):
    count, rows, cols = shape
    x, format = weights(*shape, dtype=torch.float32), scheme.format
    scales = ops.compute_scales(x, scheme).values.float()
    order = weights(count, cols, seed=1).argsort(stable=True)
    feedback = 5 * weights(count, cols, cols, dtype=torch.float32, seed=2)
    given = (each.to(every_device) for each in (order, feedback))
    rounding = scheme.method.rounding
    ours = round_with_feedback(
        x.to(every_device), scales.to(every_device), format, rounding, *given
    )
    for i in range(count):
        each = reference.scale_of_each(scales[i], None, format, rows, cols)
        assert_same_bytes(ours[i], one_column_at_a_time(x[i], each, order[i], feedback[i], scheme))


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 70, 128), (2, 33, 45)])
def test_the_search_finds_the_errors_of_a_plain_loop(scheme, shape, every_device):
    count, rows, cols = shape
    x, format = weights(*shape, dtype=torch.float32), scheme.format
    usual = ops.compute_scales(x, scheme).values.float()
    candidates = torch.stack([usual, usual / 2, usual * 1.25])
    importance = weights(count, cols, dtype=torch.float32, seed=1).abs()
    given = [each.to(every_device) for each in (x, candidates)]
    ours = squared_errors(*given, format, scheme.method.rounding, importance.to(every_device))
    height, width = format.group.rows or rows, format.group.cols or cols
    for errors, scales in zip(ours.cpu(), candidates, strict=True):
        for i in range(count):
            each = reference.scale_of_each(scales[i], None, format, rows, cols)
            rounded = rounded_column(x[i].flatten(), each.flatten(), scheme).view(rows, cols)
            squares = (rounded - x[i]).square() * importance[i]
            sums = [[g.sum() for g in band.split(width, 1)] for band in squares.split(height)]
            torch.testing.assert_close(errors[i], torch.tensor(sums), rtol=1e-4, atol=0)


def correlated_inputs(tokens, cols, seed):
    mixing = weights(cols, cols, dtype=torch.float32) * torch.logspace(0, -2, cols)[:, None]
    return 50 * weights(tokens, cols, dtype=torch.float32, seed=seed) @ mixing


def test_it_gives_the_codes_of_gptq_as_that_was_published(device, monkeypatch):
    """That works from the Hessian's inverse, which rounds differently in a few codes."""
    monkeypatch.setattr(solver, "SHRINKAGE", 0)
    x, w = correlated_inputs(2000, 300, seed=1), weights(64, 300, dtype=torch.float32, seed=3)
    sums, scheme = InputSums(1, 300, torch.device(device)), Scheme(dtype="int8")
    sums.add(0, x.to(device), is_held_out=False)
    inputs, scales = solver.Inputs(sums, slice(0, 1)), ops.compute_scales(w, scheme).values
    arguments = scheme.format, scheme.method.rounding, inputs.order, inputs.feedback
    ours = round_with_feedback(w[None].to(device), scales[None].to(device), *arguments)[0].cpu()

    hessian = (x.T @ x).double()
    order = hessian.diagonal().argsort(descending=True)
    hessian = hessian[order][:, order] + solver.DAMPING * hessian.diagonal().mean() * torch.eye(300)
    factor, left = torch.linalg.cholesky(hessian.inverse(), upper=True), w[:, order].double()
    for j in range(300):
        rounded = (left[:, j] / scales[:, 0]).round().clamp(-127, 127) * scales[:, 0]
        left[:, j:] -= ((left[:, j] - rounded) / factor[j, j])[:, None] * factor[j, j:]
    assert ((ours[:, order] - left).abs() < 0.01 * scales).float().mean() > 0.97
    nearest = ops.fake_quantize(w, scheme).values
    assert (x @ (ours - w).T).norm() < 0.6 * (x @ (nearest - w).T).norm()


@pytest.mark.parametrize("fault", [0.0, float("nan"), float("inf")])
def test_a_hessian_that_cannot_be_factored_is_not_used(fault, device):
    sums = InputSums(3, 64, torch.device(device))
    for index, tokens in enumerate([500, 500, 1]):
        x = correlated_inputs(tokens, 64, seed=index).to(device)
        sums.add(index, x * fault if index == 1 else x, is_held_out=False)
    assert solver.Inputs(sums, slice(0, 3)).is_usable.tolist() == [True, False, False]
