"""A stream is one version of the model on all its batches: the source, or the model as fitted.

All streams run in the one model, each with its own parameters. Their passes pause before each
block and after it. While a pass waits before a block, the block can be run on its input any number
of times.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from msgspec import Struct
from torch import Tensor
from torch.utils._pytree import tree_map_only

from fp8conv.model.layered import OUTSIDE, LayeredModel, Parameters
from fp8conv.model.runner import BlockCall, Pass, tensors_in
from fp8conv.model.watching import OnInput

BLOCK_OUTPUT = ""  # As a point in a block. Any other is the input of the child with that name.


class Stream(Struct):
    passes: dict[int, Pass]  # By the number of their batch.
    watchers: dict[str, OnInput] = {}
    parameters: Parameters = {}  # Of the block that it is at.


class Watch(Struct, frozen=True):
    """What to take from a run of a block: a layer's input, a later point, or both."""

    parameter: str | None
    point: str | None


class Seen(Struct):
    x: Tensor | None = None
    at_point: Tensor | None = None


class _Stop(Exception):
    """Ends a run of a block that has nothing more to show."""


class BlockRunner:
    """Runs one block for the streams. It keeps the outputs of children that are done with, such
    as the attention, so that later runs need not repeat them."""

    def __init__(self, model: LayeredModel, block: str) -> None:
        self._model, self.block, self.module = model, block, model.blocks[block]
        self._outputs: dict[tuple[Pass, str], Any] = {}
        self._pass: Pass | None = None
        # In a run, the outputs of these are kept until it comes to a child that is unfinished.
        self._to_keep: set[str] = set()
        self._unfinished: set[str] = set()
        self._costly = {
            self.child_of(name)
            for name in model.parameters_of[block]
            if len(model.shape_of(name)) > 1
        }
        self.stream: Stream | None = None  # The one that is running.

    @contextmanager
    def open(self) -> Iterator[None]:
        with ExitStack() as stack:
            for name, child in self.module.named_children():
                stack.enter_context(
                    replaced_forward(child, partial(self._child, name, child.forward))
                )
            yield
        self._outputs.clear()

    def child_of(self, parameter: str) -> str:
        return parameter.removeprefix(f"{self.block}.").partition(".")[0]

    def _child(self, name: str, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._pass is None:
            return forward(*args, **kwargs)
        if name in self._unfinished:
            self._to_keep = set()
        key = self._pass, name
        if key not in self._outputs:
            output = forward(*args, **kwargs)
            if name not in self._to_keep:
                return output
            self._outputs[key] = output
        return tree_map_only(
            Tensor, Tensor.clone, self._outputs[key]
        )  # It may be changed in place.

    def try_out(self, parameters: Parameters, call: BlockCall) -> Tensor:
        """The block's output with any parameters. No stream is affected."""
        self._model.install(parameters)
        return call.run_in(self.module)

    def run(
        self,
        stream: Stream,
        number: int,
        watch: Watch,
        unfinished: Iterable[str],
        watchers: dict[str, OnInput] | None = None,
    ) -> Seen:
        """Run the block on a batch, as far as `watch` needs. Its pass stays where it is.

        `unfinished` names the parameters that will change, or that later runs will watch.
        """
        call, seen = stream.passes[number].waiting, Seen()
        assert call
        watching = self._watching(watch, seen, stops=True)
        self._to_keep, self._unfinished = self._costly, set(map(self.child_of, unfinished))
        with self._running(stream, number, watchers), watching, suppress(_Stop):
            seen.at_point = call.run_in(self.module)
        return seen

    def finish(self, stream: Stream, number: int, watch: Watch | None = None) -> Seen:
        """Take a batch's pass through the block."""
        each, seen = stream.passes[number], Seen()
        watching = self._watching(watch or Watch(None, None), seen, stops=False)
        self._to_keep = set()
        with self._running(stream, number, None), watching:
            each.advance()
        for name, _ in self.module.named_children():
            self._outputs.pop((each, name), None)
        if watch and watch.point == BLOCK_OUTPUT:
            seen.at_point = each.block_output
        return seen

    def module_with(self, parameter: str, parameters: Parameters) -> Any:
        """The module that has this parameter, ready to be called with these."""
        self._model.install(parameters)
        return self._model.module_of(parameter)

    def set_output(self, stream: Stream, number: int, child: str, output: Any) -> None:
        self._outputs[stream.passes[number], child] = output

    def forget_outputs(self) -> None:
        self._outputs.clear()

    def finish_all(self, stream: Stream) -> None:
        for number in stream.passes:
            self.finish(stream, number)

    @contextmanager
    def _running(
        self, stream: Stream, number: int, watchers: dict[str, OnInput] | None
    ) -> Iterator[None]:
        install(self._model, stream.parameters, stream.watchers if watchers is None else watchers)
        self.stream, self._pass = stream, stream.passes[number]
        try:
            yield
        finally:
            self.stream = self._pass = None

    @contextmanager
    def _watching(self, watch: Watch, seen: Seen, stops: bool) -> Iterator[None]:
        def see(field: str, is_last: bool, module: Any, args: Any, kwargs: Any) -> None:
            if getattr(seen, field) is None:
                tensor = tensors_in((args, kwargs))[0]
                setattr(seen, field, tensor if is_last and stops else tensor.clone())
            if is_last and stops:
                raise _Stop

        with ExitStack() as stack:
            if watch.parameter:
                hook = partial(see, "x", watch.point is None)
                layer = self._model.module_of(watch.parameter)
                stack.enter_context(layer.register_forward_pre_hook(hook, with_kwargs=True))
            if watch.point:
                hook, child = partial(see, "at_point", True), self.module.get_submodule(watch.point)
                stack.enter_context(child.register_forward_pre_hook(hook, with_kwargs=True))
            yield


def install(model: LayeredModel, parameters: Parameters, watchers: dict[str, OnInput]) -> None:
    model.watchers = watchers
    model.install(model.watched(parameters, parameters))
    model.watchers = {}


def advance_outside_blocks(model: LayeredModel, stream: Stream, number: int) -> None:
    """Take a pass to the next block, or to the model's output."""
    install(model, model.held[OUTSIDE], stream.watchers)
    stream.passes[number].advance()


@contextmanager
def replaced_forward(module: torch.nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    own = vars(module).get("forward")
    module.forward = forward
    try:
        yield
    finally:
        del module.forward
        if own:
            module.forward = own


@contextmanager
def fused_norms(module: torch.nn.Module, like: Tensor) -> Iterator[None]:
    """transformers spells out an RMS norm in six kernels, which take a fifth of a fit's time."""
    with ExitStack() as stack:
        for norm in module.modules():
            if type(norm).__name__.endswith("RMSNorm") and _is_plain_rms_norm(norm, like):
                stack.enter_context(replaced_forward(norm, partial(_rms_norm, norm)))
        yield


def _rms_norm(norm: Any, hidden_states: Tensor) -> Tensor:
    return torch.rms_norm(hidden_states, norm.weight.shape, norm.weight, norm.variance_epsilon)


def _is_plain_rms_norm(norm: Any, like: Tensor) -> bool:
    weight = getattr(norm, "weight", None)
    if weight is None or (weight.dim(), weight.dtype) != (1, like.dtype):
        return False
    arguments = list(inspect.signature(norm.forward).parameters)
    if arguments != ["hidden_states"] or not hasattr(norm, "variance_epsilon"):
        return False
    x = torch.linspace(-1, 3, len(weight), device=like.device).to(like.dtype)[None, None]
    return torch.allclose(norm.forward(x), _rms_norm(norm, x), rtol=0.02, atol=0)
