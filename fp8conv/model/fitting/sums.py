"""What fitting needs to know of a layer's inputs: sums over the tokens, and a few of the tokens."""

import torch
from torch import Tensor

_PANELS, _LEAST_PANEL = 7, 512


def products(left: Tensor, right: Tensor) -> Tensor:
    """`left.T @ right` in float32. Tensor cores give that from bf16 at their full speed."""
    if left.dtype == torch.float32:
        return left.T @ right
    return torch.mm(left.T, right, out_dtype=torch.float32)


class InputSums:
    """It is for several matrices of one width: a layer's only one, or some of its experts."""

    def __init__(self, count: int, cols: int, device: torch.device) -> None:
        self.hessians = torch.zeros(count, cols, cols, device=device)  # Only the lower triangles.
        self.tokens = [0] * count
        self.held_out: list[list[Tensor]] = [[] for _ in range(count)]
        # Panels halve the arithmetic. An expert has too few tokens to repay their calls.
        self._panel = max(_LEAST_PANEL, 256 * round(cols / _PANELS / 256)) if count == 1 else cols

    def add(self, index: int, x: Tensor, is_held_out: bool) -> None:
        if is_held_out:
            self.held_out[index].append(x)
            return
        self.tokens[index] += len(x)
        for start in range(0, x.shape[1], self._panel):
            end = start + self._panel
            self.hessians[index, start:end, :end] += products(x[:, start:end], x[:, :end])


class MissSums:
    """How the outputs of the model as fitted so far miss the source's, for a layer to make up."""

    def __init__(self) -> None:
        self.times_inputs: Tensor | None = None
        self.held_out: list[Tensor] = []

    def add(self, miss: Tensor, x: Tensor, is_held_out: bool) -> None:
        if is_held_out:
            self.held_out.append(miss)
        elif self.times_inputs is None:
            self.times_inputs = products(miss, x)
        else:
            self.times_inputs += products(miss, x)
