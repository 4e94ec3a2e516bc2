"""Sends all batches through one block before the next is loaded.

Each batch's forward pass is the model's own code, run as a coroutine that pauses as it enters a
block. So memory holds a block or two and the hidden states, whatever the model's depth or kind.
"""

import gc
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import greenlet
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from fp8conv.model.layered import OUTSIDE, LayeredModel, Parameters
from fp8conv.model.libraries import OutOfGpuMemory, running
from fp8conv.runtime.executor import Progress

MIN_BATCH_TOKENS = 512
MAX_LOGITS_IN_BATCH = 1 << 28


class BlockCall(NamedTuple):
    block: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run_in(self, module: Any) -> Tensor:
        """The hidden states that a block gives. Some change their input, so it gets a copy."""
        first = [each.clone() if isinstance(each, Tensor) else each for each in self.args[:1]]
        return tensors_in(module.forward(*first, *self.args[1:], **self.kwargs))[0]


def tensors_in(value: object) -> list[Tensor]:
    """Those in any tuples, lists and dicts. In a block's arguments or result, the hidden states
    come first."""
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


class Pass(greenlet.greenlet):
    """One batch on its way through one model."""

    def __init__(self, model: LayeredModel, inputs: dict[str, Any]) -> None:
        super().__init__(self._forward)
        self._model, self._inputs = model, inputs
        self.waiting: BlockCall | None = None
        self.output: Any = None
        self.block_output: Tensor | None = None  # While it pauses after a block.
        self.copies_input = False

    def _forward(self) -> None:
        inputs = {key: tensor.to(self._model.device) for key, tensor in self._inputs.items()}
        options = {"use_cache": False} if self._model.model.can_generate() else {}
        self.output = self._model.model(**inputs, **options)

    def advance(self) -> None:
        """Run until the next block, or to the end."""
        if not self.dead:
            with running(self._model.checkpoint):
                self.switch()

    def drop(self) -> None:
        if self:  # A greenlet is true while it is under way.
            self.throw()

    def share_input_with(self, other: "Pass") -> None:
        """A model holds on to its embeddings, so two passes over the same tokens keep one copy."""
        assert self.waiting and other.waiting
        ours, theirs = tensors_in(self.waiting.args[:1]), tensors_in(other.waiting.args[:1])
        if ours and torch.equal(ours[0], theirs[0]):
            ours[0].set_(theirs[0])  # type: ignore[call-overload]
            self.copies_input = other.copies_input = True


def _pause_before(block: str, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    current = greenlet.getcurrent()
    if not isinstance(current, Pass):
        return None
    current.waiting = BlockCall(block, args, kwargs)
    assert current.parent is not None
    current.parent.switch()
    current.waiting = None
    if current.copies_input:
        args, current.copies_input = (args[0].clone(), *args[1:]), False
    return args, kwargs


def _pause_after(module: Any, args: Any, output: Any) -> None:
    current = greenlet.getcurrent()
    if isinstance(current, Pass):
        current.block_output = tensors_in(output)[0]
        assert current.parent is not None
        current.parent.switch()
        current.block_output = None


class Loader:
    """Keeps a model's wanted blocks in memory, and reads the next one meanwhile."""

    def __init__(self, model: LayeredModel, pool: ThreadPoolExecutor) -> None:
        self._model, self._pool = model, pool
        self._next_of = dict(pairwise(model.blocks))
        self._coming: dict[str, Future[Parameters]] = {}

    def release_all_but(self, wanted: set[str]) -> None:
        for block in self._model.held.keys() - wanted - {OUTSIDE}:
            self._model.release(block)

    def hold(self, wanted: set[str]) -> None:
        for block in sorted(wanted - self._model.held.keys()):
            with running(self._model.checkpoint):
                coming = self._coming.pop(block, None)
                self._model.hold(block, coming.result() if coming else self._model.load(block))
        self._coming.clear()

    def read_ahead(self, wanted: set[str]) -> None:
        for block in filter(None, map(self._next_of.get, wanted)):
            if _has_room(self._model.device, self._model.bytes_of(block)):
                self._coming[block] = self._pool.submit(self._model.load, block)


def _has_room(device: torch.device, size: int) -> bool:
    """Reading ahead must leave most of the free memory to the blocks that are running."""
    if device.type != "cuda":
        return size < 2 << 30
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return 4 * size < torch.cuda.mem_get_info(device)[0] + cached


@contextmanager
def pausing(
    models: list[LayeredModel], passes: list[Pass], after_blocks: bool = False
) -> Iterator[list[Loader]]:
    """Make the passes pause before each block, and perhaps after it. It gives their loaders."""
    pool = ThreadPoolExecutor(1)
    loaders = [Loader(model, pool) for model in models]
    with ExitStack() as hooks:
        for name, module in (block for model in models for block in model.blocks.items()):
            before = partial(_pause_before, name)
            hooks.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
            if after_blocks:
                hooks.enter_context(module.register_forward_hook(_pause_after))
        try:
            yield loaders
        finally:
            pool.shutdown()
            for each in passes:
                each.drop()
            for loader in loaders:
                loader.release_all_but(set())


def run_in_step(
    models: list[LayeredModel],
    batches: list[dict[str, Any]],
    on_outputs: Callable[[int, list[Any]], None],
    progress: Progress | None,
    before_block: Callable[[int, BlockCall], None] | None = None,
) -> None:
    """Run each model on each batch. Every model must hold what lies outside its blocks.

    `on_outputs` gets a batch's number and each model's output. `before_block` gets a batch's number
    and the first model's call, while all the models hold that block.
    """
    passes = {i: [Pass(model, inputs) for model in models] for i, inputs in enumerate(batches)}
    total, done = sum(map(models[0].bytes_of, models[0].blocks)), 0
    with pausing(models, [each for row in passes.values() for each in row]) as loaders:
        while passes:
            by_model = zip(*passes.values(), strict=True)
            wanted = [{each.waiting.block for each in own if each.waiting} for own in by_model]
            for step in (Loader.release_all_but, Loader.hold, Loader.read_ahead):
                for loader, blocks in zip(loaders, wanted, strict=True):
                    step(loader, blocks)
            for number in list(passes):
                row = passes[number]
                if before_block and row[0].waiting:
                    before_block(number, row[0].waiting)
                for each in row:
                    each.advance()
                if all(each.dead for each in row):
                    on_outputs(number, [each.output for each in passes.pop(number)])
                    for each in row:
                        each.output = None
            done += sum(map(models[0].bytes_of, wanted[0]))
            if progress:
                progress(min(done, total) if passes else total, total)


def with_largest_batches[T](
    model: LayeredModel, attempt: Callable[[int], T], size: int | None = None
) -> T:
    """Call `attempt` with a number of tokens for each batch, and with fewer if memory runs out."""
    if size is None:
        vocabulary = model.family.settings.number("vocab_size") or 1
        size = min(4096 if model.device.type == "cuda" else 1024, MAX_LOGITS_IN_BATCH // vocabulary)
    while size > MIN_BATCH_TOKENS:
        try:
            return attempt(size)
        except OutOfGpuMemory:
            size //= 2
        gc.collect()  # The error's frames held the tensors.
        torch.cuda.empty_cache()
    return attempt(MIN_BATCH_TOKENS)
