"""Ranks quantized layers by what their rounding does to the model.

Weight SQNR cannot, as it is nearly the same for every layer and says nothing of activations. So
each block of the source is run again with one layer at a time taken from the checkpoint.
"""

import math
from collections import defaultdict

from msgspec import Struct
from torch import Tensor

from fp8conv.architectures.experts import experts_module, is_stack, single_modules
from fp8conv.architectures.names import leaf_of
from fp8conv.checkpoint.header import byte_size
from fp8conv.checkpoint.weights import Weight, module_of
from fp8conv.model.layered import LayeredModel
from fp8conv.model.results import LayerHarm
from fp8conv.model.runner import BlockCall


def _first_module(weight: Weight) -> str:
    """For a stack, the first of the modules that it becomes."""
    return single_modules(weight, 0)[0] if is_stack(weight) else module_of(weight.name)


class _Unit(Struct):
    """A layer, or all the layers that engines fuse, since a rule must keep those together."""

    parameters: list[str] = []
    weights: dict[str, Weight] = {}
    squared_error: float = 0.0
    tokens: int = 0

    def modules(self) -> list[str]:
        """All of a layer's experts count as one."""
        modules = []
        for weight in self.weights.values():
            module = _first_module(weight)
            experts = experts_module(module)
            modules.append(f"{experts}.**" if experts else module)
        return list(dict.fromkeys(modules))

    @property
    def name(self) -> str:
        first, *others = self.modules()
        return "+".join([first.removesuffix(".**"), *map(leaf_of, others)])


class Ranking:
    def __init__(self, source: LayeredModel, quantized: LayeredModel, changed: set[str]) -> None:
        """`changed` names the checkpoint's weights that were rounded."""
        self._source, self._quantized = source, quantized
        self._units: dict[str, dict[str, _Unit]] = defaultdict(lambda: defaultdict(_Unit))
        for block in quantized.blocks.keys() & source.blocks.keys():
            for parameter in quantized.parameters_of[block]:
                weights = [w for w in quantized.weights_of(parameter) if w.name in changed]
                if weights:
                    module = _first_module(weights[0])
                    unit = self._units[block][quantized.family.fusion_of(module) or module]
                    unit.parameters.append(parameter)
                    unit.weights |= {weight.name: weight for weight in weights}

    def probe(self, call: BlockCall) -> None:
        source, quantized, block = self._source, self._quantized, call.block
        if not self._units[block] or block not in quantized.held:
            return
        exact = self._output(call)
        energy = exact.square().sum(-1).clamp(min=1e-30)
        for unit in self._units[block].values():
            source.install(quantized.watched(quantized.held[block], unit.parameters))
            try:
                change = (self._output(call) - exact).square().sum(-1)
            finally:
                source.install(source.watched(source.held[block], unit.parameters))
            # The next layers normalize each token, so it is the relative change that they see.
            unit.squared_error += (change / energy).sum().item()
            unit.tokens += energy.numel()

    def _output(self, call: BlockCall) -> Tensor:
        return call.run_in(self._source.blocks[call.block]).float()

    def names_by_parameter(self) -> dict[str, str]:
        units = (unit for units in self._units.values() for unit in units.values())
        return {parameter: unit.name for unit in units for parameter in unit.parameters}

    def result(self) -> list[LayerHarm]:
        units = [unit for units in self._units.values() for unit in units.values() if unit.tokens]
        squares = [min(unit.squared_error / unit.tokens, 1e30) for unit in units]
        squares = [1e30 if math.isnan(square) else square for square in squares]
        layers = [
            LayerHarm(
                name=unit.name,
                error=float(f"{square**0.5:.4g}"),
                share=round(square / (sum(squares) or 1), 4),
                keep=unit.modules(),
                keep_bytes=sum(map(self._cost_of_keeping, unit.weights.values())),
            )
            for unit, square in zip(units, squares, strict=True)
        ]
        return sorted(layers, key=lambda layer: (-layer.error, layer.name))

    def _cost_of_keeping(self, weight: Weight) -> int:
        original = self._source.contents.weights.get(weight.name)
        kept = byte_size(original.plain_dtype if original else "BF16", weight.shape)
        return kept - sum(tensor.size for tensor in weight.tensors)
