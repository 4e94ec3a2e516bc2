"""A whole fit: its tokens, the walk through the model, and whether the result is better."""

import hashlib
import math
from collections import defaultdict
from contextlib import closing
from functools import partial

import msgspec
from torch import Tensor

from fp8conv.architectures.experts import is_expert
from fp8conv.manifest.version1 import FitRecord
from fp8conv.model.fitting.layers import PlannedWeights
from fp8conv.model.fitting.walk import Version, Walk
from fp8conv.model.inputs import InputWatch
from fp8conv.model.layered import OUTSIDE, LayeredModel, run_dtype
from fp8conv.model.libraries import running
from fp8conv.model.reader import WeightReader, choose_device, describe_device
from fp8conv.model.runner import with_largest_batches
from fp8conv.model.sampling import require_can_sample, sample_windows
from fp8conv.model.statistics import raise_cache_amax, statistics_of
from fp8conv.model.tasks import make_batches, task_for
from fp8conv.model.text import TextOptions, read_documents
from fp8conv.model.tokens import Tokens, Window
from fp8conv.model.watching import watch_cache
from fp8conv.output.fit_folder import FitFolder
from fp8conv.plan.fitted import NEAREST, Fitted
from fp8conv.plan.plan import Plan
from fp8conv.runtime.executor import Progress

DEFAULT_TOKENS = {"cuda": 262_144, "cpu": 8192}
HELD_OUT_SHARE, MAX_HELD_OUT_TOKENS = 1 / 8, 8192
METHOD = "refit, search and error feedback"
# On a GPU, a batch's hidden states have so many values. Experts are run one at a time, and so need
# larger batches. The few held-out tokens are all that reach the model's head.
DENSE_BATCH_VALUES, EXPERT_BATCH_VALUES = 1 << 25, 1 << 27


class Fit:
    """Making one reads any text, and finds most mistakes. Only `run` runs the model."""

    def __init__(self, plan: Plan, text: TextOptions, device_name: str) -> None:
        self._checkpoint, self._jobs, self._seed = plan.source, plan.conversion.jobs, text.seed
        assert plan.conversion.recipe
        self._recipe, device = plan.conversion.recipe, choose_device(device_name)
        self.device = describe_device(device)
        self._count = text.tokens or DEFAULT_TOKENS[device.type]
        self._windows: list[Window] | None = None
        with running(self._checkpoint):
            reader = WeightReader(device, self._checkpoint.store.remote)
            dtype = run_dtype(self._checkpoint, device)
            self._model = LayeredModel(self._checkpoint, plan.contents, reader, dtype)
            self._model.require_complete()
            self._tokens = Tokens(self._checkpoint)
            if text.files:
                files = [read_documents(file) for file in text.files]
                width = task_for(self._model, self._tokens).width
                self._windows = self._tokens.windows(files, self._count, width)
            else:
                require_can_sample(self._model)

    def key(self) -> bytes:
        """It differs between fits on other tokens."""
        data = _digest(self._windows) if self._windows else (self._count, self._seed)
        return msgspec.json.encode(data)

    def run(self, folder: FitFolder, progress: Progress | None) -> Fitted:
        model = self._model
        with closing(model.reader), running(self._checkpoint):
            windows = self._windows or folder.saved_tokens()
            if windows is None:
                windows = sample_windows(model, self._count, self._seed)
                folder.save_tokens(windows)
            model.hold(OUTSIDE, model.load(OUTSIDE))
            self._cache_amax: dict[str, dict[str, Tensor]] = defaultdict(dict)
            if self._recipe.kv_cache == "fp8":
                for name, attention in model.attention_modules().items():
                    watch_cache(attention, partial(self._see_cache, name))
            try:
                attempt = partial(self._attempt, windows, folder, progress)
                return with_largest_batches(model, attempt, self._batch_tokens())
            finally:
                model.release(OUTSIDE)

    def _batch_tokens(self) -> int | None:
        model = self._model
        if model.device.type != "cuda":
            return None
        has_experts = any(map(is_expert, model.matrices()))
        values = EXPERT_BATCH_VALUES if has_experts else DENSE_BATCH_VALUES
        return min(values // (model.family.settings.number("hidden_size") or 4096), 65_536)

    def _see_cache(self, name: str, x: Tensor, letter: str) -> Tensor:
        return (
            raise_cache_amax(self._cache_amax, name, x, letter)
            if self._walk.source_is_running
            else x
        )

    def _version(self) -> Version:
        inputs = InputWatch(self._model) if self._recipe.needs_statistics else None
        return Version(task_for(self._model, self._tokens), inputs)

    def _attempt(
        self, windows: list[Window], folder: FitFolder, progress: Progress | None, batch_tokens: int
    ) -> Fitted:
        folder.wait()  # An attempt that ran out of memory may still be writing.
        model, fitted, nearest = self._model, self._version(), self._version()
        held_out, others = _hold_out(windows)
        first, *rest = fitted.task.examples(held_out)
        held_out_batches = make_batches([first], batch_tokens)
        for batch in make_batches(rest, batch_tokens):  # Their numbers follow that of the first.
            held_out_batches.append(batch._replace(numbers=[n + 1 for n in batch.numbers]))
        other_batches = make_batches(fitted.task.examples(others), batch_tokens)

        planned = PlannedWeights(model, self._jobs)
        walk = self._walk = Walk(model, planned, self._recipe, folder, fitted, nearest)
        with running(self._checkpoint):
            walk.run(held_out_batches, other_batches, progress)

        tokens, held_out_tokens = (sum(map(len, each)) for each in (windows, held_out))
        kl, nearest_kl = (version.task.result(tokens).kl for version in (fitted, nearest))
        is_better = kl < nearest_kl
        blocks = walk.blocks.values() if is_better else ()
        weights = {name: weight for block in blocks for name, weight in block.weights.items()}
        record = FitRecord(
            method=METHOD if is_better else NEAREST,
            tokens=tokens,
            held_out_tokens=held_out_tokens,
            tokens_sha256=_digest(windows),
            seed=None if self._windows else self._seed,
            kl=_rounded(kl if is_better else nearest_kl),
            nearest_kl=_rounded(nearest_kl),
            fitted=sum(weight.steps not in (None, NEAREST) for weight in weights.values()),
            smoothed=[name for name, weight in weights.items() if weight.smoothed],
        )
        inputs = (fitted if is_better else nearest).inputs
        return Fitted(
            weights=weights,
            files={name: folder.file(name) for block in blocks for name in block.files},
            record=record,
            statistics=statistics_of(model, inputs, self._cache_amax, tokens) if inputs else None,
            resumed_blocks=walk.resumed,
        )


def _hold_out(windows: list[Window]) -> tuple[list[Window], list[Window]]:
    """The held-out windows come evenly from all of the text."""
    if len(windows) == 1:
        middle = len(windows[0]) // 2
        windows = [windows[0][:middle], windows[0][middle:]]
    tokens = sum(map(len, windows))
    step = min(len(windows), round(tokens / min(tokens * HELD_OUT_SHARE, MAX_HELD_OUT_TOKENS)))
    others = [window for number, window in enumerate(windows) if number % step != step // 2]
    return windows[step // 2 :: step], others


def _digest(windows: list[Window]) -> str:
    return hashlib.sha256(msgspec.json.encode(windows)).hexdigest()


def _rounded(kl: float) -> float | None:
    """JSON has no NaN, which is what a model that overflows gives."""
    return float(f"{kl:.4g}") if math.isfinite(kl) else None
