"""Keeps figures on what each layer of a model is given."""

from functools import partial

import torch
from torch import Tensor

from fp8conv.architectures.experts import is_expert
from fp8conv.checkpoint.weights import module_of
from fp8conv.model.layered import LayeredModel
from fp8conv.model.results import Outlier
from fp8conv.model.watching import OnInput

MAX_OUTLIERS = 10


class InputFigures:
    def __init__(self) -> None:
        self.channel_amax: Tensor | None = None
        self.squares: Tensor | float = 0.0
        self.count = 0
        self.experts: set[int] = set()  # Of a stack, those that were given a token.

    @property
    def amax(self) -> float | None:
        return None if self.channel_amax is None else self.channel_amax.max().item()


class InputWatch:
    def __init__(self, model: LayeredModel) -> None:
        self._model, self.paused = model, False
        self.reset()
        self.watchers: dict[str, OnInput] = {
            parameter: partial(self._see, parameter) for parameter in model.matrices()
        }

    def reset(self) -> None:
        self.figures = {parameter: InputFigures() for parameter in self._model.matrices()}

    def _see(self, parameter: str, x: Tensor, expert: int | None) -> Tensor:
        if self.paused:
            return x
        figures, rows = self.figures[parameter], x.reshape(-1, x.shape[-1])
        amax = rows.abs().amax(0).float()
        if figures.channel_amax is not None and figures.channel_amax.shape == amax.shape:
            amax = torch.maximum(amax, figures.channel_amax)
        figures.channel_amax = amax
        figures.squares += torch.linalg.vector_norm(rows, dtype=torch.float32).square()
        figures.count += rows.numel()
        if expert is not None:
            figures.experts.add(expert)
        elif x.dim() == 3 and is_expert(parameter) and not parameter.endswith(".weight"):
            # All experts are run at once, with zeros for the tokens that are not theirs.
            figures.experts.update(x.flatten(1).any(1).nonzero().flatten().tolist())
        return x

    def outliers(self, parameters: dict[str, str]) -> list[Outlier]:
        """The most extreme inputs among these parameters, under the names that they are given."""
        found: dict[str, Outlier] = {}
        for parameter, name in parameters.items():
            figures = self.figures.get(parameter)
            if figures is None or figures.channel_amax is None or not figures.amax:
                continue
            ratio = figures.amax / (float(figures.squares) / figures.count) ** 0.5
            if name not in found or ratio > found[name].ratio:
                found[name] = Outlier(
                    name=module_of(name),
                    amax=float(f"{figures.amax:.4g}"),
                    ratio=round(ratio, 1),
                    channel=int(figures.channel_amax.argmax()),
                )
        return sorted(found.values(), key=lambda outlier: -outlier.ratio)[:MAX_OUTLIERS]
