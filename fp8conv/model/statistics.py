"""Runs a model on text, and finds the largest input of each layer and of its KV cache."""

import math
from collections import defaultdict
from contextlib import closing
from functools import partial

import torch
from torch import Tensor

from fp8conv.architectures.experts import experts_module, is_expert
from fp8conv.architectures.names import attention_of, fold, leaf_of
from fp8conv.checkpoint.source import Checkpoint
from fp8conv.checkpoint.weights import Weight, module_of
from fp8conv.dialects.reading import Contents
from fp8conv.errors import InputError
from fp8conv.model.inputs import InputWatch
from fp8conv.model.layered import OUTSIDE, LayeredModel, run_dtype
from fp8conv.model.libraries import cannot_run, running
from fp8conv.model.reader import WeightReader, choose_device, describe_device
from fp8conv.model.runner import run_in_step, with_largest_batches
from fp8conv.model.sampling import sample_windows
from fp8conv.model.tasks import make_batches, task_for
from fp8conv.model.text import TextOptions, read_documents
from fp8conv.model.tokens import Tokens
from fp8conv.model.watching import watch_cache
from fp8conv.plan.statistics import KvAmax, Statistics
from fp8conv.runtime.executor import Progress

DEFAULT_TOKENS = 262_144
DEFAULT_SAMPLED_TOKENS = {"cuda": 32_768, "cpu": 4096}


def measure_statistics(
    checkpoint: Checkpoint,
    contents: Contents,
    text: TextOptions,
    device_name: str,
    progress: Progress | None,
) -> Statistics:
    device = choose_device(device_name)
    with closing(WeightReader(device, checkpoint.store.remote)) as reader, running(checkpoint):
        model = LayeredModel(checkpoint, contents, reader, run_dtype(checkpoint, device))
        model.require_complete()
        tokens = Tokens(checkpoint)
        task = task_for(model, tokens)
        if text.files:
            files = [read_documents(file) for file in text.files]
            windows = tokens.windows(files, text.tokens or DEFAULT_TOKENS, task.width)
        else:
            count = text.tokens or DEFAULT_SAMPLED_TOKENS[device.type]
            windows = sample_windows(model, count, text.seed)

        inputs, examples = InputWatch(model), task.examples(windows)
        model.watchers = inputs.watchers
        cache_amax: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for name, attention in model.attention_modules().items():
            watch_cache(attention, partial(raise_cache_amax, cache_amax, name))
        model.hold(OUTSIDE, model.load(OUTSIDE))

        def attempt(batch_tokens: int) -> None:
            batches = [batch.inputs for batch in make_batches(examples, batch_tokens)]
            with running(checkpoint):
                run_in_step([model], batches, lambda number, outputs: None, progress)

        with_largest_batches(model, attempt)
        return statistics_of(model, inputs, cache_amax, sum(map(len, windows)))


def raise_cache_amax(
    found: dict[str, dict[str, Tensor]], name: str, x: Tensor, letter: str
) -> Tensor:
    amax = x.abs().amax().float()
    found[name][letter] = torch.maximum(amax, found[name].get(letter, amax))
    return x


def statistics_of(
    model: LayeredModel, inputs: InputWatch, cache_amax: dict[str, dict[str, Tensor]], tokens: int
) -> Statistics:
    measured: dict[str, float] = {}
    unreached_experts: dict[str, set[object]] = defaultdict(set)
    for parameter, figures in inputs.figures.items():
        amax = figures.amax
        for weight in model.weights_of(parameter) if amax is not None else ():
            measured[weight.name] = max(
                _finite(amax or 0.0, weight.name), measured.get(weight.name, 0)
            )
        if is_expert(parameter) and "bias" not in parameter:
            if layer := experts_module(parameter):  # It is a module of its own.
                if amax is None:
                    unreached_experts[layer].add(parameter.removeprefix(layer).split(".")[1])
            elif figures.experts:
                numbers = range(model.shape_of(parameter)[0])
                unreached_experts[parameter.rpartition(".")[0]] |= set(numbers) - figures.experts
    if not measured:
        raise cannot_run(model.checkpoint, "none of its layers' inputs could be seen")

    weights = [weight for weight in model.contents.weights.values() if len(weight.shape) > 1]
    return Statistics(
        tokens=tokens,
        device=describe_device(model.device),
        input_amax=_completed(measured, weights),
        kv_amax=_kv_amax(cache_amax, weights),
        unreached_weights={weight.name for weight in weights} - measured.keys(),
        unreached_experts=sum(map(len, unreached_experts.values())),
    )


def _completed(measured: dict[str, float], weights: list[Weight]) -> dict[str, float]:
    """An amax for every weight.

    A layer's experts share theirs, because engines use one scale for all. What no token reached,
    such as a layer for multi-token prediction, gets the largest of the layers with its name.
    """
    largest: dict[str, float] = defaultdict(float)
    for name, amax in measured.items():
        for key in _groups_of(name):
            largest[key] = max(largest[key], amax)
    found = {}
    for name in (weight.name for weight in weights):
        found[name] = next(largest[key] for key in _groups_of(name) if key in largest)
    return found


def _groups_of(name: str) -> list[str]:
    """The groups whose amax a weight may take, from the narrowest to that of all weights."""
    layer, leaf = experts_module(name), leaf_of(module_of(name))
    narrowest = f"{layer} {leaf}" if layer else f"only {name}"
    return [narrowest, fold(name), leaf, ""]


def _kv_amax(measured: dict[str, dict[str, Tensor]], weights: list[Weight]) -> dict[str, KvAmax]:
    found = {
        name: KvAmax(k=_finite(amax["k"].item(), name), v=_finite(amax["v"].item(), name))
        for name, amax in measured.items()
    }
    if not found:
        return {}
    largest = KvAmax(k=max(a.k for a in found.values()), v=max(a.v for a in found.values()))
    attentions = filter(None, (attention_of(module_of(weight.name)) for weight in weights))
    return {name: found.get(name, largest) for name in attentions}


def _finite(amax: float, name: str) -> float:
    if not math.isfinite(amax):
        raise InputError(f"the input of {name} is NaN or Inf on this text; repair the model")
    return amax
