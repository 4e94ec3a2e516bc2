"""Moves factors from a layer's input into its weights, so that the input is easier to round.

The input is divided by folding the factors into the norm or the layer before it. The model is
then the same but for rounding, and engines need know nothing of it.
"""

import torch
from msgspec import Struct
from safetensors.torch import _getdtype
from torch import Tensor

from fp8conv.formats.format import MX_GROUP
from fp8conv.model.fitting.layers import Layer, PlannedWeights
from fp8conv.model.fitting.quantizer import Quantizer
from fp8conv.model.fitting.stages import Probe, Stage
from fp8conv.model.layered import Parameters
from fp8conv.model.rounding import round_input
from fp8conv.recipes.scheme import Scheme

EXPONENTS = (0.25, 0.5, 0.75)
MAX_FACTOR = 256.0
# Error feedback will later remove about so much of what rounding the weights does to the outputs.
WEIGHT_ERROR_LEFT = 0.4


def gains_from_smoothing(activations: Scheme | None) -> bool:
    """FP8 has as many steps for small values as for large, and MX scales do worse with it."""
    if activations is None or activations.format.group == MX_GROUP:
        return False
    return activations.format.element.is_integer or activations.format.is_nvfp4


class _Fold(Struct):
    divided: list[str]  # The weight and any bias of the module that makes the input.
    multiplied: list[str]

    def applied(self, parameters: Parameters, factors: Tensor) -> Parameters:
        """A fused gate and up projection has more rows than there are factors. Up comes last."""
        changed = {name: parameters[name] * factors for name in self.multiplied}
        for name in self.divided:
            tensor = changed[name] = parameters[name].to(torch.float32, copy=True)
            tensor[-len(factors) :] /= factors if tensor.dim() == 1 else factors[:, None]
        return {name: tensor.to(parameters[name].dtype) for name, tensor in changed.items()}


class Smoother:
    def __init__(
        self, probe: Probe, planned: PlannedWeights, layers: list[Layer], parameters: Parameters
    ) -> None:
        self._probe, self._planned, self._source = probe, planned, parameters
        self._quantized = {layer.parameter for layer in layers}
        self.changed: Parameters = {}
        self.factors: dict[Stage, Tensor] = {}  # What each stage's input is now divided by.

    def smooth(
        self, stage: Stage, makers: list[str], x: Tensor, activations: Scheme, static: bool
    ) -> None:
        """`makers` are the weights that may have made the input `x`."""
        folds = (self._fold_into(maker, stage) for maker in makers)
        fold = next((each for each in folds if each and self._keeps_output(each, x)), None)
        if fold is None:
            return
        parameters = self._source | self.changed
        factors = _best_factors(stage, parameters, x.flatten(0, -2), activations, static)
        if factors is None:
            return
        maker = parameters[fold.divided[0]]
        if maker.dim() == 1:  # Use the factors that the norm will really have, once it is stored.
            rounded = self._as_stored(fold.divided[0], maker / factors)
            factors = torch.where((rounded != 0) & rounded.isfinite(), maker.float() / rounded, 1)
        for name, tensor in fold.applied(parameters, factors).items():
            is_kept = name not in self._quantized
            self.changed[name] = self._as_stored(name, tensor) if is_kept else tensor
        self.factors[stage] = factors

    def _fold_into(self, maker: str, stage: Stage) -> _Fold | None:
        bias = maker.removesuffix("weight") + "bias"
        fold = _Fold([maker, bias] if bias in self._source else [maker], stage.readers)
        names, cols = fold.divided + fold.multiplied, stage.x.shape[-1]
        can_be_written = all(n in self._quantized or self._planned.kept_item(n) for n in names)
        return fold if can_be_written and len(self._source[maker]) in (cols, 2 * cols) else None

    def _keeps_output(self, fold: _Fold, x: Tensor) -> bool:
        """Powers of two change no rounding, so a sound fold of those changes nothing at all."""
        exponents = torch.arange(x.shape[-1], device=x.device) % 3 - 1
        return self._probe.is_unchanged_by(fold.applied(self._source, 2.0**exponents))

    def _as_stored(self, name: str, tensor: Tensor) -> Tensor:
        item = self._planned.kept_item(name)
        assert item
        return tensor.to(_getdtype(item.outputs[0].dtype)).to(self._source[name].dtype)


def _best_factors(
    stage: Stage, parameters: Parameters, x: Tensor, activations: Scheme, static: bool
) -> Tensor | None:
    """Those that do best on the stage's held-out tokens, unless none at all does better."""
    weights = torch.cat([parameters[layer.parameter] for layer in stage.layers]).float()
    input_amax, weight_amax = _floored(x.abs().amax(0).float()), _floored(weights.abs().amax(0))
    held_out = stage.x.flatten(0, -2)
    exact = held_out @ weights.to(x.dtype).T
    # The next layers normalize each token, so it is the relative change that they see.
    inverse_sizes = 1 / exact.float().norm(dim=1).clamp(min=1e-20)

    def squared_change(inputs: Tensor, matrix: Tensor) -> Tensor:
        change = inputs.to(x.dtype) @ matrix.to(x.dtype).T
        return torch.sum((change.float().norm(dim=1) * inverse_sizes).square())

    def error(factors: Tensor) -> float:
        inputs, matrix = held_out / factors, (weights * factors)[None]
        amax = (input_amax / factors).max().item() if static else None
        quantizer = Quantizer(stage.layers[0].operation, matrix, matrix.abs().amax().view(1))
        of_inputs = squared_change(round_input(inputs, activations, amax) - inputs, matrix[0])
        of_weights = squared_change(inputs, (quantizer.decode(quantizer.nearest) - matrix)[0])
        return (of_inputs + WEIGHT_ERROR_LEFT * of_weights).item()

    candidates = [torch.ones_like(input_amax)]
    for exponent in EXPONENTS:
        factors = input_amax**exponent / weight_amax ** (1 - exponent)
        candidates.append((factors / factors.median()).clamp(1 / MAX_FACTOR, MAX_FACTOR))
    if not all(each.isfinite().all() for each in candidates):
        return None
    best = min(candidates, key=error)
    return None if best is candidates[0] else best


def _floored(amax: Tensor) -> Tensor:
    """A channel that was all but silent on these tokens may not be on others."""
    return amax.clamp(min=amax.median() / 16)
