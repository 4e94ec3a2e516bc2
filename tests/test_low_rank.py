"""The kernels that merge an adapter, against plain loops."""

import pytest
import torch

from fp8conv.kernels.low_rank import LowRank, add_low_rank, rescale
from fp8conv.kernels.report import NON_FINITE, REPORT_BYTES, Report
from fp8conv.kernels.torch_workspace import DTYPE_NAMES, TorchWorkspace
from fp8conv.kernels.workspace import Matrix

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
SIZES = [(1, 1, 1), (5, 3, 2), (64, 64, 32), (49, 577, 33), (131, 1030, 70)]


def as_matrix(tensor):
    return Matrix(tensor.data_ptr(), *tensor.shape, DTYPE_NAMES[tensor.dtype])


def flags_of(report):
    return Report.unpack(report.cpu().numpy().tobytes()).flags


def product_in_order(left, right):
    """float64 holds the product of two float32 exactly, so this is a fused multiply-add."""
    product = torch.zeros(len(left), right.shape[1])
    for k in range(len(right)):
        product = (left[:, k, None].double() * right[k].double() + product.double()).float()
    return product


def merge(base, left, right, device, is_rounded=False, dtype=None):
    base, left, right = (each.to(device) for each in (base, left, right))
    sums = torch.empty_like(base, dtype=dtype)
    report = torch.zeros(REPORT_BYTES, dtype=torch.uint8, device=device)
    update = LowRank(left.data_ptr(), right.data_ptr(), len(right), 0.3, is_rounded)
    add_low_rank(
        TorchWorkspace(base.device), as_matrix(base), update, as_matrix(sums), report.data_ptr()
    )
    return sums.cpu(), flags_of(report)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("rows", "cols", "rank"), SIZES)
def test_low_rank_sums_have_a_fixed_order(rows, cols, rank, dtype, every_device):
    torch.manual_seed(rows)
    base, left, right = (
        torch.randn(rows, cols).to(dtype),
        torch.randn(rows, rank),
        torch.randn(rank, cols),
    )
    update, inputs = product_in_order(left, right) * 0.3, (base, left, right, every_device)
    assert torch.equal(merge(*inputs)[0], (base + update).to(dtype))
    assert torch.equal(merge(*inputs, is_rounded=True)[0], base + update.to(dtype))
    assert torch.equal(merge(*inputs, dtype=torch.float32)[0], base + update)
    assert merge(*inputs)[1] == 0


@pytest.mark.parametrize("is_rounded", [False, True])
@pytest.mark.parametrize(
    ("dtype", "bad"), [(torch.float16, 1e6), (torch.bfloat16, -1), (torch.float32, -1)]
)
def test_a_low_rank_sum_that_is_not_finite_is_reported(dtype, bad, is_rounded, every_device):
    left = torch.ones(70, 1)
    left[69] = bad if bad > 0 else torch.tensor(bad, dtype=torch.int32).view(torch.float32)  # NaN.
    base = torch.zeros(70, 70, dtype=dtype)
    assert merge(base, left, torch.ones(1, 70), every_device, is_rounded)[1] == NON_FINITE


@pytest.mark.parametrize("by_columns", [False, True])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("rows", "cols"), [size[:2] for size in SIZES])
def test_low_rank_sums_are_rescaled(rows, cols, dtype, by_columns, every_device):
    torch.manual_seed(cols)
    sums, vector = torch.randn(rows, cols), torch.rand(cols if by_columns else rows)
    sums[-1] = 0
    factors = (
        vector if by_columns else vector[:, None] / sums.double().norm(dim=1, keepdim=True).float()
    )
    expected = (factors.nan_to_num(posinf=0) * sums).to(dtype)
    sums, vector = sums.to(every_device), vector.to(every_device)
    values = torch.empty_like(sums, dtype=dtype)
    report = torch.zeros(REPORT_BYTES, dtype=torch.uint8, device=every_device)
    addresses = vector.data_ptr(), by_columns, as_matrix(values), report.data_ptr()
    rescale(TorchWorkspace(sums.device), as_matrix(sums), *addresses)
    assert torch.equal(values.cpu(), expected) and flags_of(report) == 0
