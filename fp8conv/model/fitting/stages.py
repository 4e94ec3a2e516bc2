"""Learns how a block is wired by running it, so that no family needs a description of ours."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from msgspec import Struct
from torch import Tensor

from fp8conv.model.fitting.layers import Layer
from fp8conv.model.fitting.streams import BLOCK_OUTPUT, BlockRunner
from fp8conv.model.layered import LayeredModel, Parameters
from fp8conv.model.runner import BlockCall, tensors_in


class Ending(Struct):
    """Says that a child of the block returns a layer's output, and nothing else of note."""

    child: str
    others: tuple[None, ...] | None  # If it returns a tuple, the rest of that.
    later_children: list[str]


class Stage(Struct, eq=False):
    """Layers that have the same input, and so are fitted together."""

    layers: list[Layer]
    readers: list[str]  # The weights of all modules with that input, quantized or not.
    x: Tensor  # That input, for the tokens that the block was run on.
    norm: str | None  # The weight of the norm whose output it is, if it is.
    # If the layer's output is added to what follows, where the sum is seen, and by what factor.
    point: str | None = None
    gain: float = 1.0
    ending: Ending | None = None


class _Trace(Struct):
    inputs: dict[str, Tensor] = {}  # By weight, in the order of the calls.
    outputs: dict[str, Any] = {}  # By weight, for layers and norms.
    child_outputs: dict[str, Any] = {}
    points: dict[str, Tensor] = {}


class Probe:
    def __init__(
        self, model: LayeredModel, runner: BlockRunner, parameters: Parameters, call: BlockCall
    ) -> None:
        self._model, self._runner, self._parameters, self._call = model, runner, parameters, call
        self._trace = self.trace(call)

    def trace(self, call: BlockCall) -> _Trace:
        trace = _Trace()

        def see_input(found: dict[str, Tensor], name: str, _: Any, args: Any, kwargs: Any) -> None:
            for tensor in tensors_in((args, kwargs))[:1]:
                found.setdefault(name, tensor.clone() if found is trace.points else tensor)

        def see_output(found: dict[str, Any], name: str, _: Any, args: Any, output: Any) -> None:
            found.setdefault(name, output)

        def watch(
            module: Any, name: str, inputs: dict[str, Tensor], outputs: dict[str, Any]
        ) -> None:
            before, after = partial(see_input, inputs, name), partial(see_output, outputs, name)
            hooks.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(after))

        with ExitStack() as hooks:
            for name, tensor in self._parameters.items():
                if name.endswith(".weight") and tensor.dim() <= 2:
                    inputs = trace.inputs if tensor.dim() == 2 else {}
                    watch(self._model.module_of(name), name, inputs, trace.outputs)
            for name, child in self._runner.module.named_children():
                watch(child, name, trace.points, trace.child_outputs)
            trace.points[BLOCK_OUTPUT] = self._runner.try_out(self._parameters, call)
        return trace

    def stages(self, layers: list[Layer]) -> list[Stage]:
        """In the order in which they run. A layer that does not run is in none."""
        by_name, stages = {layer.parameter: layer for layer in layers}, []
        readers: dict[tuple[int, int], list[str]] = {}
        for name, x in self._trace.inputs.items():
            readers.setdefault(_identity(x), []).append(name)
        norms = {
            _identity(tensors_in(output)[0]): name
            for name, output in self._trace.outputs.items()
            if self._parameters[name].dim() == 1
        }
        for identity, names in readers.items():
            if own := [by_name[name] for name in names if name in by_name]:
                stages.append(Stage(own, names, self._trace.inputs[names[0]], norms.get(identity)))
        for stage in stages:
            if len(stage.layers) == 1:
                self._find_point(stage)
                stage.ending = self._ending(stage.layers[0].parameter)
        return stages

    def _ending(self, parameter: str) -> Ending | None:
        child, order = self._runner.child_of(parameter), list(self._trace.child_outputs)
        returned = self._trace.child_outputs.get(child)
        first, *others = returned if type(returned) is tuple else [returned]
        output: Any = self._trace.outputs[parameter]
        # A tensor's version counts the changes that were made to it in place.
        if output._version or first is not output or any(each is not None for each in others):
            return None
        rest = tuple(others) if first is not returned else None
        return Ending(child, rest, order[order.index(child) + 1 :])

    def _find_point(self, stage: Stage) -> None:
        """Add something to the layer's output, and find the last point that it reaches whole."""
        hidden, (layer,) = tensors_in(self._call)[0], stage.layers
        tokens, rows = stage.x.numel() // layer.cols, sum(layer.row_counts)
        if (tokens, rows) != (hidden.numel() // hidden.shape[-1], hidden.shape[-1]):
            return
        # Each token gets as much as it holds, so that rounding does not hide it.
        before = self._trace.points[BLOCK_OUTPUT].reshape(tokens, -1)
        sizes = before.float().square().mean(1, keepdim=True).sqrt().clamp(min=1e-6)
        direction = torch.arange(rows, device=hidden.device).square().remainder(7).sub(2).sign()
        added = (sizes * direction).to(hidden.dtype)
        module = self._model.module_of(layer.parameter)
        with module.register_forward_hook(lambda _, args, y: y + added.view_as(y)):
            changed = self.trace(self._call).points
        for name, old in self._trace.points.items():
            if name not in changed or torch.equal(changed[name], old):
                continue
            if old.numel() != added.numel():
                return
            change = (changed[name].float() - old).view_as(added) / sizes
            gain = (change * direction).mean() / direction.square().float().mean()
            if not (change - gain * direction).norm() < 0.1 * change.norm():
                return
            stage.point, stage.gain = name, gain.item()

    def is_unchanged_by(self, parameters: Parameters) -> bool:
        """Whether the block's output is the same to the last bit with these parameters."""
        output = self._runner.try_out(self._parameters | parameters, self._call)
        return torch.equal(output, self._trace.points[BLOCK_OUTPUT])


def _identity(x: Tensor) -> tuple[int, int]:
    """It is the same for all views of the whole of a tensor."""
    return x.data_ptr(), x.numel()
