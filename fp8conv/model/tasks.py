"""What each kind of model is given, and which of its outputs are compared.

Every task turns outputs into probabilities, so that the same figures and gates apply to all.
"""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8conv.model.layered import LayeredModel
from fp8conv.model.results import Logits
from fp8conv.model.skeleton import pooling_config
from fp8conv.model.tokens import WINDOW, Tokens, Window

PASSAGE, QUERY = 64, 12  # In tokens.
PASSAGES_PER_QUERY = 4
TEMPERATURE = 0.05  # Embedding models are usually trained with this.
NO_TARGET = -1
_LOGITS_AT_ONCE = {"cuda": 1 << 25, "cpu": 1 << 20}  # On a CPU, they should fit in its cache.


class Example(NamedTuple):
    inputs: dict[str, Window]
    targets: Sequence[int] = ()  # For each position, the token to predict.


class Batch(NamedTuple):
    numbers: list[int]  # Of its examples.
    inputs: dict[str, Tensor]
    targets: Tensor


def make_batches(examples: list[Example], tokens: int) -> list[Batch]:
    """A batch's examples have one length, so that no padding gets into the statistics."""
    by_length = defaultdict(list)
    for number, example in enumerate(examples):
        by_length[tuple(map(len, example.inputs.values()))].append(number)
    batches = []
    for lengths, numbers in by_length.items():
        count = math.ceil(len(numbers) / max(1, tokens // lengths[0]))
        for first in range(count):  # Each batch draws on all of the text.
            chosen = [examples[number] for number in numbers[first::count]]
            inputs = {
                k: torch.tensor([each.inputs[k] for each in chosen]) for k in chosen[0].inputs
            }
            targets = torch.tensor([each.targets for each in chosen], dtype=torch.long)
            batches.append(Batch(numbers[first::count], inputs, targets))
    return batches


class Tally:
    """Sums over pairs of distributions."""

    def __init__(self) -> None:
        self.count = 0
        self.kl = self.agreeing = self.loss = self.source_loss = 0.0

    def add(self, expected: Tensor, actual: Tensor, targets: Tensor | None = None) -> None:
        """Each row holds the logits of one distribution."""
        p, q = expected.float().log_softmax(-1), actual.float().log_softmax(-1)
        self.count += len(p)
        self.kl += torch.where(p == -math.inf, 0, p.exp() * (p - q)).sum().item()
        self.agreeing += (p.argmax(-1) == q.argmax(-1)).sum().item()
        if targets is not None:
            self.loss -= q.gather(1, targets[:, None]).sum().item()
            self.source_loss -= p.gather(1, targets[:, None]).sum().item()


class Task(ABC):
    kind: str
    width = WINDOW

    def __init__(self, tokens: Tokens) -> None:
        self._tokens = tokens
        self.reset()

    def reset(self) -> None:
        self._tally = Tally()
        self._expected: dict[int, Tensor] = {}  # By example, for tasks that judge at the end.
        self._actual: dict[int, Tensor] = {}

    def examples(self, windows: list[Window]) -> list[Example]:
        """Unless a task needs something else, each window is one passage."""
        return [self._passage(window) for window in windows]

    @abstractmethod
    def add(self, batch: Batch, expected: Any, actual: Any) -> None:
        """It takes the outputs of the source and of the checkpoint."""

    def result(self, tokens: int) -> Logits:
        tally = self._tally
        kl, top1 = abs(tally.kl / tally.count), tally.agreeing / tally.count
        return Logits(kind=self.kind, tokens=tokens, kl=kl, top1=top1)

    def _keep(self, batch: Batch, expected: Tensor, actual: Tensor) -> None:
        self._expected |= zip(batch.numbers, expected.float().cpu(), strict=True)
        self._actual |= zip(batch.numbers, actual.float().cpu(), strict=True)

    def _text(self, window: Window) -> str:
        return str(self._tokens.tokenizer.decode(window, skip_special_tokens=True))

    def _passage(self, *windows: Window) -> Example:
        """With the special tokens that the tokenizer puts around one text, or a pair."""
        texts = [[self._text(window)] for window in windows]
        encoded = self._tokens.tokenizer(*texts, truncation=True, max_length=2 * PASSAGE)
        return Example({key: rows[0] for key, rows in encoded.items()})


def _in_order(by_example: dict[int, Tensor]) -> Tensor:
    return torch.stack([by_example[number] for number in sorted(by_example)])


class NextToken(Task):
    kind = "next token"

    def examples(self, windows: list[Window]) -> list[Example]:
        return [Example({"input_ids": window}, [*window[1:], NO_TARGET]) for window in windows]

    def add(self, batch: Batch, expected: Any, actual: Any) -> None:
        p, q = expected.logits.flatten(0, 1), actual.logits.flatten(0, 1)
        targets = batch.targets.flatten().to(p.device)
        positions = (targets != NO_TARGET).nonzero().flatten()
        for some in positions.split(max(1, _LOGITS_AT_ONCE[p.device.type] // p.shape[1])):
            self._tally.add(p[some], q[some], targets[some])

    def result(self, tokens: int) -> Logits:
        result, tally = super().result(tokens), self._tally
        losses = torch.tensor([tally.loss, tally.source_loss], dtype=torch.float64) / tally.count
        result.perplexity, result.source_perplexity = losses.exp().tolist()
        return result


class MaskedToken(NextToken):
    kind = "masked token"

    def examples(self, windows: list[Window]) -> list[Example]:
        examples, mask = [], self._tokens.tokenizer.mask_token_id
        for window in windows:
            inputs, targets = list(window), [NO_TARGET] * len(window)
            for position in range(3, len(window), 7):
                inputs[position], targets[position] = mask, window[position]
            examples.append(Example({"input_ids": inputs}, targets))
        return examples


class Continuation(NextToken):
    """An encoder-decoder is given the first half of a window, and predicts the second."""

    def __init__(self, tokens: Tokens, start: int) -> None:
        super().__init__(tokens)
        self._start = start

    def examples(self, windows: list[Window]) -> list[Example]:
        examples = []
        for window in windows:
            first, second = window[: len(window) // 2], window[len(window) // 2 :]
            inputs = {"input_ids": first, "decoder_input_ids": [self._start, *second[:-1]]}
            examples.append(Example(inputs, second))
        return examples


class Classification(Task):
    """Of passages, of their tokens, or of where an answer starts and ends."""

    kind, width = "classification", PASSAGE

    def add(self, batch: Batch, expected: Any, actual: Any) -> None:
        for name in ("logits", "start_logits", "end_logits"):
            if name in expected:
                p, q = (output[name].flatten(0, -2) for output in (expected, actual))
                if p.shape[1] == 1:  # A single logit is one of two classes, against 0.
                    p, q = (torch.nn.functional.pad(x, (1, 0)) for x in (p, q))
                self._tally.add(p, q)


class Reranking(Task):
    """Each query is the start of a passage, which the model ranks among its neighbours."""

    kind, width = "reranking", PASSAGE

    def examples(self, windows: list[Window]) -> list[Example]:
        return [
            self._passage(window[:QUERY], windows[(number + i) % len(windows)][QUERY // 2 :])
            for number, window in enumerate(windows)
            for i in range(PASSAGES_PER_QUERY)
        ]

    def add(self, batch: Batch, expected: Any, actual: Any) -> None:
        self._keep(batch, expected.logits, actual.logits)

    def result(self, tokens: int) -> Logits:
        p, q = (_in_order(x).view(-1, PASSAGES_PER_QUERY) for x in (self._expected, self._actual))
        self._tally.add(p, q)
        return super().result(tokens)


class Embedding(Task):
    """Each passage looks for the most similar of the others, as the source embeds those."""

    kind, width = "embedding", PASSAGE

    def __init__(self, tokens: Tokens, pooling: dict[str, Any]) -> None:
        super().__init__(tokens)
        mode = pooling.get("pooling_mode")
        self._position: int | None = None  # None is the mean of all.
        if mode == "cls" or pooling.get("pooling_mode_cls_token"):
            self._position = 0
        elif mode == "lasttoken" or pooling.get("pooling_mode_lasttoken"):
            self._position = -1

    def add(self, batch: Batch, expected: Any, actual: Any) -> None:
        p, q = (output.last_hidden_state.float() for output in (expected, actual))
        if self._position is None:
            self._keep(batch, p.mean(1), q.mean(1))
        else:
            self._keep(batch, p[:, self._position], q[:, self._position])

    def result(self, tokens: int) -> Logits:
        p, q = (torch.nn.functional.normalize(_in_order(x)) for x in (self._expected, self._actual))
        for rows in torch.arange(len(p)).split(1024):
            expected, actual = p[rows] @ p.T / TEMPERATURE, q[rows] @ p.T / TEMPERATURE
            if len(p) > 1:
                own = torch.arange(len(rows)), rows
                expected[own] = actual[own] = -math.inf
            self._tally.add(expected, actual)
        result = super().result(tokens)
        result.cosine = (p * q).sum(1).mean().item()
        return result


def task_for(model: LayeredModel, tokens: Tokens) -> Task:
    name, config = type(model.model).__name__, model.model.config
    pooling = pooling_config(model.checkpoint)
    if name.endswith("ForSequenceClassification") and config.num_labels == 1:
        return Reranking(tokens)
    if name.endswith(("Classification", "ForQuestionAnswering")):
        return Classification(tokens)
    if name.endswith("ForMaskedLM"):
        return MaskedToken(tokens)
    if model.model.can_generate() and config.is_encoder_decoder:
        return Continuation(tokens, getattr(config, "decoder_start_token_id", None) or 0)
    if model.model.can_generate():
        return NextToken(tokens)
    return Embedding(tokens, pooling or {})
