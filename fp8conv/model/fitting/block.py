"""Fits the layers of one transformer block, in the order in which they run."""

from collections.abc import Iterator
from functools import partial

import torch
from msgspec import Struct
from torch import Tensor

from fp8conv.model.fitting.layers import Layer, largest_magnitudes
from fp8conv.model.fitting.quantizer import Quantizer
from fp8conv.model.fitting.solver import Inputs, Miss, Solution, fast_products, solve
from fp8conv.model.fitting.stages import Ending, Stage
from fp8conv.model.fitting.storing import BlockWriter
from fp8conv.model.fitting.streams import BlockRunner, Seen, Stream, Watch
from fp8conv.model.fitting.sums import InputSums, MissSums
from fp8conv.model.layered import Parameters
from fp8conv.model.runner import tensors_in
from fp8conv.plan.fitted import NEAREST

HESSIAN_BYTES = {"cuda": 8 << 30, "cpu": 1 << 30}  # More experts than fit take another run.
VALUES_AT_ONCE = 1 << 27  # Of weights and Hessians, in one call of the solver.


class Streams(Struct):
    """The first two have exact activations, and all the batches. The other two round activations
    as an engine would, and have only the held-out batches."""

    source: Stream
    fitted: Stream
    scored_fitted: Stream
    scored_nearest: Stream

    def all(self) -> list[Stream]:
        return [self.source, self.fitted, self.scored_fitted, self.scored_nearest]

    def is_held_out(self, number: int) -> bool:
        return number in self.scored_fitted.passes


def in_portions(layer: Layer, some: range) -> Iterator[range]:
    size = max(1, VALUES_AT_ONCE // (layer.cols * (layer.cols + sum(layer.row_counts))))
    return (some[start : start + size] for start in range(0, len(some), size))


def rounded_to_nearest(layers: list[Layer], parameters: Parameters) -> Parameters:
    amax, rounded = largest_magnitudes(layers, parameters), {}
    for layer in layers:
        name = layer.parameter
        rounded[name] = torch.empty_like(parameters[name])
        for some in in_portions(layer, range(len(layer.items))):
            part = slice(some.start, some.stop)
            weights = layer.matrices(parameters[name])[part].contiguous()
            quantizer = Quantizer(layer.operation, weights, amax[name][part])
            layer.matrices(rounded[name])[part] = quantizer.decode(quantizer.nearest, weights.dtype)
    return rounded


class BlockFitter:
    """It replaces the fitted stream's parameters as it goes."""

    def __init__(
        self,
        runner: BlockRunner,
        streams: Streams,
        layers: list[Layer],
        writer: BlockWriter,
        smoothed: set[str],
    ) -> None:
        self._runner, self._streams, self._writer = runner, streams, writer
        self._smoothed, self._left = smoothed, list(layers)
        self._amax = largest_magnitudes(layers, streams.fitted.parameters)

    def fit_stage(self, stage: Stage, factors: Tensor | None, is_last: bool) -> None:
        """`factors` are those of smoothing. The last stage takes the source through the block."""
        runner, streams, first = self._runner, self._streams, stage.layers[0]
        later = [layer for layer in self._left if layer not in stage.layers]
        sums, misses = InputSums(1, first.cols, stage.x.device), MissSums()
        watch = Watch(first.parameter, stage.point)
        source_watch = watch if stage.point is None else Watch(None, stage.point)
        kept_inputs: dict[int, Tensor] = {}
        room = self._room_for_inputs(stage, later)
        for number in streams.source.passes:
            if is_last:
                exact = runner.finish(streams.source, number, source_watch)
            else:
                exact = runner.run(streams.source, number, source_watch, _names(later))
            seen = runner.run(streams.fitted, number, watch, _names(self._left), {})
            x, miss = _input_and_miss(stage, seen, exact, factors)
            sums.add(0, x, streams.is_held_out(number))
            misses.add(miss, x, streams.is_held_out(number))
            if seen.x is not None and (room := room - seen.x.nbytes) >= 0:
                kept_inputs[number] = seen.x

        del seen, exact, x, miss
        inputs = Inputs(sums, slice(0, 1))
        del sums
        self._refit_and_round(stage, inputs, misses)
        self._left = later
        if stage.ending:
            self._end_child(first, stage.ending, kept_inputs)

    def _refit_and_round(self, stage: Stage, inputs: Inputs, misses: MissSums) -> None:
        assert misses.times_inputs is not None
        remedy, held_out = inputs.least_squares(misses.times_inputs), torch.cat(misses.held_out)
        for layer in stage.layers:
            miss = Miss(remedy, held_out)
            if stage.point is None:  # It is the inputs' miss, which the weights pass on.
                weights = self._streams.fitted.parameters[layer.parameter]
                with fast_products():
                    miss = Miss(weights.float() @ remedy, held_out @ weights.T)
            self._fit(layer, range(1), inputs, miss)

    def _room_for_inputs(self, stage: Stage, later: list[Layer]) -> int:
        """If the stage ends a child, its inputs save running the rest of that child again. They may
        take as many bytes as the hidden states do."""
        children_left = set(map(self._runner.child_of, _names(later)))
        if stage.ending is None or not children_left <= set(stage.ending.later_children):
            return 0
        return sum(
            tensors_in(each.waiting)[0].nbytes for each in self._streams.fitted.passes.values()
        )

    def _end_child(self, layer: Layer, ending: Ending, inputs: dict[int, Tensor]) -> None:
        fitted = self._streams.fitted
        module = self._runner.module_with(layer.parameter, fitted.parameters)
        while inputs:
            number, x = inputs.popitem()
            output = module(x) if ending.others is None else (module(x), *ending.others)
            self._runner.set_output(fitted, number, ending.child, output)

    def fit_the_rest(self) -> None:
        """Experts are not refitted, as the two streams give them different tokens. So one run of
        the block serves all, if their Hessians fit. The source must be past the block by now."""
        routed = [layer for layer in self._left if layer.is_routed]
        for layer in self._left:
            if not layer.is_routed:  # It did not run.
                self._fit(layer, range(1), None, None)
        fitted = self._streams.fitted
        device = next(iter(fitted.parameters.values())).device
        for chosen in _within_memory(routed, HESSIAN_BYTES[device.type]):
            sums = {
                layer: InputSums(len(some), layer.cols, device) for layer, some in chosen.items()
            }
            for number in fitted.passes:
                is_held_out = self._streams.is_held_out(number)
                watchers = {
                    layer.parameter: partial(_see_expert, layer, sums[layer], some, is_held_out)
                    for layer, some in chosen.items()
                }
                self._runner.run(fitted, number, Watch(None, None), _names(routed), dict(watchers))
            for layer, some in chosen.items():
                for portion in in_portions(layer, some):
                    place = slice(portion.start - some.start, portion.stop - some.start)
                    self._fit(layer, portion, Inputs(sums[layer], place), None)

    def _fit(self, layer: Layer, some: range, inputs: Inputs | None, miss: Miss | None) -> None:
        name, parameters = layer.parameter, self._streams.fitted.parameters
        part = slice(some.start, some.stop)
        weights = layer.matrices(parameters[name])[part].to(torch.float32, copy=True).contiguous()
        quantizer = Quantizer(layer.operation, weights, self._amax[name][part])
        if inputs is None:
            solution = Solution(quantizer.nearest, [NEAREST])
        else:
            solution = solve(weights, quantizer, inputs, miss)
        values = quantizer.decode(solution.parts)
        self._writer.add(layer, some, solution, weights, values, name in self._smoothed)
        if not layer.is_routed:  # The source may still need its own. Experts are too large to copy.
            parameters[name] = torch.empty_like(parameters[name])
        layer.matrices(parameters[name])[part] = values


def _names(layers: list[Layer]) -> list[str]:
    return [layer.parameter for layer in layers]


def _input_and_miss(
    stage: Stage, seen: Seen, exact: Seen, factors: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The miss is that of the layer's input or, if its output is added to the residual stream, that
    of the stream. So such a layer also repairs the errors of all before it."""
    assert seen.x is not None
    x = seen.x.flatten(0, -2)
    if stage.point is None:
        assert exact.x is not None
        wanted = exact.x.flatten(0, -2)
        return x, wanted - x if factors is None else (wanted / factors - x).to(x.dtype)
    assert seen.at_point is not None and exact.at_point is not None
    wanted, actual = exact.at_point.reshape(len(x), -1), seen.at_point.reshape(len(x), -1)
    # The next layers normalize each token. Unweighed, a few huge tokens would decide everything.
    sizes = torch.linalg.vector_norm(wanted, dim=1, keepdim=True, dtype=torch.float32)
    weights = (1 / sizes.clamp(min=1e-10)).to(x.dtype)
    return x * weights, (wanted - actual).to(x.dtype).mul_(weights / stage.gain)


def _see_expert(
    layer: Layer, sums: InputSums, some: range, is_held_out: bool, x: Tensor, expert: int | None
) -> Tensor:
    if expert is None and len(layer.items) > 1:
        # All run at once, each with zeros for the tokens of the others.
        for index, rows in enumerate(x[some.start : some.stop]):
            sums.add(index, rows[rows.any(1)], is_held_out)
    elif (expert or 0) in some:
        sums.add((expert or 0) - some.start, x.flatten(0, -2), is_held_out)
    return x


def _within_memory(layers: list[Layer], limit: int) -> Iterator[dict[Layer, range]]:
    """Sets of matrices whose Hessians stay within so many bytes."""
    chosen, left = dict[Layer, range](), limit
    for layer in layers:
        some, size = range(len(layer.items)), 4 * layer.cols**2
        while some:
            if chosen and left < size:
                yield chosen
                chosen, left = {}, limit
            chosen[layer] = some[: max(1, left // size)]
            left -= size * len(chosen[layer])
            some = some[len(chosen[layer]) :]
    if chosen:
        yield chosen
