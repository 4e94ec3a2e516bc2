"""Runs a checkpoint and its source on the same tokens, and compares their outputs."""

from contextlib import closing
from typing import NamedTuple

from fp8conv.dialects.reading import Opened
from fp8conv.errors import CheckError, InputError, some
from fp8conv.model.inputs import InputWatch
from fp8conv.model.layered import OUTSIDE, LayeredModel, run_dtype
from fp8conv.model.libraries import running
from fp8conv.model.ranking import Ranking
from fp8conv.model.reader import WeightReader, choose_device, describe_device
from fp8conv.model.results import Logits
from fp8conv.model.rounding import round_as_engines_do
from fp8conv.model.runner import BlockCall, run_in_step, with_largest_batches
from fp8conv.model.stock import require_stock_loading, why_not_for_transformers
from fp8conv.model.tasks import Task, make_batches, task_for
from fp8conv.model.text import TextOptions, built_in_documents, read_documents
from fp8conv.model.tokens import Tokens, Window
from fp8conv.runtime.executor import Progress

DEFAULT_TOKENS = {"cuda": 16_384, "cpu": 4096}
RANKING_TOKENS = {"cuda": 4096, "cpu": 1024}  # Ranking runs each block once for each of its layers.


class Comparison(NamedTuple):
    logits: Logits
    stock_problem: str | None  # Why stock transformers would not load the checkpoint whole.
    stock_skipped: str | None  # Why that was not checked.


def compare_outputs(
    source: Opened,
    subject: Opened,
    unchanged: set[str],
    text: TextOptions,
    device_name: str,
    progress: Progress | None,
    ranks: bool,
) -> Comparison:
    """`unchanged` names the tensors that are known to equal the source's. `ranks` asks for the
    layers that hurt most.

    Raises `CheckError` if the source runs and the checkpoint does not.
    """
    device = choose_device(device_name)
    dtype = run_dtype(source.checkpoint, device)
    remote = source.checkpoint.store.remote or subject.checkpoint.store.remote
    with closing(WeightReader(device, remote)) as reader, running(source.checkpoint):
        original = LayeredModel(*source, reader, dtype)
        original.require_complete()
        tokens = Tokens(source.checkpoint)
        task = task_for(original, tokens)
        files = [read_documents(file) for file in text.files] or [iter(built_in_documents())]
        windows = tokens.windows(files, text.tokens or DEFAULT_TOKENS[device.type], task.width)

        try:
            with running(subject.checkpoint):
                quantized = LayeredModel(*subject, reader, dtype)
        except InputError as error:
            raise CheckError(f"does not run: {error}") from error
        if missing := quantized.mapping.needed_but_missing():
            raise CheckError(f"loads in transformers without {some(missing)}")
        skipped, problem = why_not_for_transformers(quantized), None
        if skipped is None:
            try:
                require_stock_loading(quantized)
            except CheckError as error:
                problem = str(error)
        logits = _measure(original, quantized, unchanged, task, windows, progress, ranks)
    logits.device = describe_device(device)
    return Comparison(logits, problem, skipped)


def _measure(
    original: LayeredModel,
    quantized: LayeredModel,
    unchanged: set[str],
    task: Task,
    windows: list[Window],
    progress: Progress | None,
    ranks: bool,
) -> Logits:
    inputs, rounded = InputWatch(original), round_as_engines_do(quantized)
    original.watchers = inputs.watchers
    original.hold(OUTSIDE, original.load(OUTSIDE))
    # The embedding and the head are the largest tensors, and are usually the same in both.
    shared = {
        name: tensor
        for name, tensor in original.held[OUTSIDE].items()
        if (weights := quantized.weights_of(name)) and all(w.name in unchanged for w in weights)
    }
    quantized.hold(OUTSIDE, quantized.load(OUTSIDE, shared))
    examples = task.examples(windows)
    matrices = (w for w in quantized.contents.weights.values() if len(w.shape) > 1)
    changed = {weight.name for weight in matrices if weight.name not in unchanged}

    def attempt(batch_tokens: int) -> Logits:
        task.reset()
        inputs.reset()
        batches = make_batches(examples, batch_tokens)
        ranking = Ranking(original, quantized, changed)
        probed, left = set(), RANKING_TOKENS[original.device.type] if ranks else 0
        for number, batch in enumerate(batches):
            if left > 0:
                probed.add(number)
                left -= batch.inputs["input_ids"].numel()

        def probe(number: int, call: BlockCall) -> None:
            if number in probed:
                inputs.paused = True
                try:
                    ranking.probe(call)
                finally:
                    inputs.paused = False

        with running(original.checkpoint):
            run_in_step(
                [original, quantized],
                [batch.inputs for batch in batches],
                lambda number, outputs: task.add(batches[number], *outputs),
                progress,
                probe,
            )
        logits = task.result(tokens=sum(map(len, windows)))
        logits.rounded, logits.layers = rounded, ranking.result()
        logits.outliers = inputs.outliers(ranking.names_by_parameter())
        return logits

    return with_largest_batches(original, attempt)
