"""Chooses the codes and scales of some matrices, given sums over their inputs.

With H the Hessian (the sum of `x x.T` over the inputs x), a change D of the weights W changes the
outputs by `D H D.T`, in squares. The three steps all lower that.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from fp8conv.kernels.feedback import round_with_feedback, take_rows
from fp8conv.kernels.stacks import Parts
from fp8conv.model.fitting.quantizer import Quantizer
from fp8conv.model.fitting.sums import InputSums
from fp8conv.plan.fitted import FEEDBACK, NEAREST, REFIT

# What is added to a Hessian's diagonal: a share of its mean, and a share of each entry that grows
# as the tokens get fewer. Most of what lies off the diagonal is then chance.
DAMPING, SHRINKAGE = 0.02, 2.0
LEAST_TOKENS_PER_COLUMN = 1 / 32
_WIDEST_IN_BATCH = 4096  # Wider matrices are factored faster one at a time.


class Miss(NamedTuple):
    """What one matrix's outputs lack."""

    remedy: Tensor  # The change of the weights that best makes up for it.
    held_out: Tensor  # [tokens, out]


class Solution(NamedTuple):
    parts: Parts
    steps: list[str]  # For each matrix.


class Inputs:
    """The factored Hessians of some matrices. Layers with the same input share one of these."""

    def __init__(self, sums: InputSums, some: slice) -> None:
        lower = sums.hessians[some]
        count, cols, _ = lower.shape
        self.importance = lower.diagonal(dim1=1, dim2=2).clone()
        self.held_out = [torch.cat(each) if each else None for each in sums.held_out[some]]
        # The columns are rounded from the last to the first, so the most important go last.
        self.order = self.importance.argsort(stable=True)
        hessians = _reordered(lower, self.order)
        tokens = torch.tensor(sums.tokens[some], device=lower.device)
        diagonal = hessians.diagonal(dim1=1, dim2=2)
        shrinkage = SHRINKAGE * cols / tokens.clamp(min=1)
        diagonal += DAMPING * diagonal.mean(1, keepdim=True) + shrinkage[:, None] * diagonal

        batches = hessians.split(count if cols <= _WIDEST_IN_BATCH else 1)
        factors, failures = zip(*map(torch.linalg.cholesky_ex, batches), strict=True)
        del hessians, diagonal, batches
        upper = factors[0].mT if len(factors) == 1 else torch.cat([each.mT for each in factors])
        self._roots = upper.diagonal(dim1=1, dim2=2).clone()
        self.is_usable = (torch.cat(failures) == 0) & self._roots.isfinite().all(1)
        self.is_usable &= tokens >= LEAST_TOKENS_PER_COLUMN * cols
        self.feedback = upper.div_(self._roots[:, :, None]).nan_to_num_(0, 0, 0).contiguous()

    def least_squares(self, times_inputs: Tensor) -> Tensor:
        """The matrix that best gives some outputs, from their sums of products with the inputs."""
        order, solve = self.order[0], torch.linalg.solve_triangular
        right: Tensor = times_inputs[:, order].T
        right = solve(self.feedback[0].T, right, upper=False, unitriangular=True)
        right /= self._roots[0, :, None].square()
        right = solve(self.feedback[0], right, upper=True, unitriangular=True)
        return right.T[:, order.argsort()]

    def effects(self, change: Tensor) -> list[Tensor | None]:
        """What a change of each matrix does to its outputs for the held-out tokens."""
        return [
            None if x is None else (x @ each.to(x.dtype).T).float()
            for x, each in zip(self.held_out, change, strict=True)
        ]


def _reordered(lower: Tensor, order: Tensor) -> Tensor:
    whole = torch.where(torch.ones_like(lower[0], dtype=torch.bool).tril_(), lower, lower.mT)
    whole = take_rows(whole, order)
    return take_rows(whole.mT, order)


@contextmanager
def fast_products() -> Iterator[None]:
    """The solver multiplies only small corrections, for which TF32 is exact enough."""
    settings = torch.backends.cuda.matmul
    before, settings.allow_tf32 = settings.fp32_precision == "tf32", True
    try:
        yield
    finally:
        settings.allow_tf32 = before


@fast_products()
def solve(weights: Tensor, quantizer: Quantizer, inputs: Inputs, miss: Miss | None) -> Solution:
    """Each matrix gets the nearest codes instead if those do better on the held-out tokens."""
    refit = _refit(inputs, miss) if miss else None
    target = weights if refit is None else weights + refit
    scales = quantizer.search(target, inputs.importance)
    values = round_with_feedback(
        target,
        quantizer.multipliers(scales),
        quantizer.format,
        quantizer.rounding,
        inputs.order,
        inputs.feedback,
    )
    fitted, nearest = quantizer.encode(values, scales), quantizer.nearest

    ours = _held_out_errors(inputs, values.sub_(weights), miss)
    theirs = _held_out_errors(inputs, quantizer.decode(nearest).sub_(weights), miss)
    is_better = inputs.is_usable & (ours < theirs)
    parts = {part: torch.where(is_better[:, None], fitted[part], nearest[part]) for part in nearest}
    steps = FEEDBACK if refit is None else REFIT
    return Solution(parts, [steps if each else NEAREST for each in is_better.tolist()])


def _refit(inputs: Inputs, miss: Miss) -> Tensor | None:
    """As much of the least-squares change as does best on the held-out tokens, if any does."""
    change = miss.remedy[None]
    (effect,) = inputs.effects(change)
    assert effect is not None
    share = ((effect * miss.held_out).sum() / effect.square().sum()).item()
    return change.mul_(min(share, 1)) if share > 0 else None


def _held_out_errors(inputs: Inputs, change: Tensor, miss: Miss | None) -> Tensor:
    """An expert that got no held-out token has no error either way, and so stays nearest."""
    lacking = miss.held_out if miss else 0
    errors = [
        change.new_zeros(()) if effect is None else effect.sub_(lacking).square_().sum()
        for effect in inputs.effects(change)
    ]
    return torch.stack(errors)
