"""Turns documents into windows: the rows of tokens that a model is run on."""

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import zip_longest
from typing import Any

import transformers

from fp8conv.checkpoint.source import Checkpoint
from fp8conv.errors import InputError, first_line
from fp8conv.model.libraries import cannot_run
from fp8conv.model.skeleton import model_config
from fp8conv.model.text import MIN_TOKENS, Document
from fp8conv.storage.base import require_inside
from fp8conv.storage.local import LocalStore

WINDOW, MAX_GIVEN_WINDOW = 512, 4096
MIN_WINDOW = 4
_NOT_FOR_TOKENIZERS = (".safetensors", ".bin", ".py", ".index.json")

Window = list[int]


class Tokens:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint, self._config = checkpoint, model_config(checkpoint)
        text_config = self._config.get_text_config()
        self._vocabulary = getattr(text_config, "vocab_size", None) or 1 << 62
        # RoBERTa's positions start at 2.
        self._positions = (getattr(text_config, "max_position_embeddings", None) or 1 << 20) - 2

    @cached_property
    def tokenizer(self) -> Any:
        """transformers reads a tokenizer only from a folder, so its few files are copied to one."""
        needed = self._checkpoint.needed_files
        with tempfile.TemporaryDirectory(prefix="fp8conv-") as folder:
            for name in needed.names & needed.files.keys():
                if not name.endswith(_NOT_FOR_TOKENIZERS):
                    inside = require_inside(name, str(self._checkpoint))
                    LocalStore(folder, sync=False).copy_from(needed.files[name], inside)
            try:
                tokenizer = transformers.AutoTokenizer.from_pretrained(
                    folder, config=self._config, trust_remote_code=False
                )
            except Exception as error:
                raise self._no_tokenizer(first_line(error)) from error
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise self._no_tokenizer("its files are missing")
        return tokenizer

    def _no_tokenizer(self, cause: str) -> InputError:
        remedy = 'add it or, for a language model, give --text JSON Lines with "input_ids"'
        return cannot_run(self._checkpoint, f"its tokenizer does not load ({cause}); {remedy}")

    def windows(
        self, files: Sequence[Iterable[Document]], count: int, width: int = WINDOW
    ) -> list[Window]:
        """Up to `count` tokens, taken from each file in turn."""
        streams = [self._windows(documents, width) for documents in files]
        windows, left = [], count
        for window in (each for row in zip_longest(*streams) for each in row if each):
            if min(len(window), left) >= MIN_WINDOW:
                windows.append(window[:left])
                left -= len(windows[-1])
            if left < MIN_WINDOW:
                break
        if count - left < MIN_TOKENS:
            raise InputError(f"the text is too short; give --text at least {MIN_TOKENS} tokens")
        if (largest := max(map(max, windows))) >= self._vocabulary:
            raise InputError(
                f"the text has token {largest}, and {self._checkpoint} has only "
                f"{self._vocabulary:,} tokens; tokenize it with this model's tokenizer"
            )
        return windows

    def _windows(self, documents: Iterable[Document], width: int) -> Iterator[Window]:
        """Text runs on from one window to the next. Given ids stay as they are, a row a window."""
        pending: Window = []
        for document in documents:
            if ids := document.input_ids:
                step = min(self._positions + 2, MAX_GIVEN_WINDOW) if width == WINDOW else width
                yield from (ids[start : start + step] for start in range(0, len(ids), step))
                continue
            pending += self._encode(document)
            step = min(width, self._positions) - len(self._opening)
            whole = len(pending) // step * step
            yield from (self._opening + pending[at : at + step] for at in range(0, whole, step))
            del pending[:whole]
        if pending:
            yield self._opening + pending

    @cached_property
    def _opening(self) -> Window:
        """Models put most of their attention on the first token, and expect their own there."""
        candidates = self.tokenizer.cls_token_id, self.tokenizer.bos_token_id
        return [token for token in candidates if token is not None][:1]

    def _encode(self, document: Document) -> Window:
        text = document.text or ""
        if document.messages and self.tokenizer.chat_template:
            try:
                text = self.tokenizer.apply_chat_template(document.messages, tokenize=False)
            except Exception as error:
                problem = f"the model's chat template refuses a conversation: {first_line(error)}"
                raise InputError(f"{problem}; correct it in --text") from error
        elif document.messages:
            text = "".join(f"{m['role']}: {m.get('content')}\n\n" for m in document.messages)
        return list(self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])
