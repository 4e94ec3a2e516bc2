"""Reads the files that --text names: plain text, or JSON Lines. This does not import torch."""

import os
import re
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, Self, TextIO

import msgspec
import yaml
from msgspec import Meta, Struct

from fp8conv.errors import InputError

TextFiles = str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None
MIN_TOKENS, MAX_TOKENS = 8, 1 << 22
MAX_LINE_CHARACTERS = 1 << 24
_CHARACTERS_AT_ONCE = 1 << 16
_STARTS_AS_JSON_LINES = re.compile(r'\s*\{.*"(text|messages|input_ids)"\s*:')
_EXPECTED = 'write one object a line, with "text", "messages" or "input_ids"'


class TextOptions(Struct, frozen=True):
    files: tuple[str, ...] = ()
    tokens: int | None = None
    seed: int = 0

    @classmethod
    def checked(cls, text: TextFiles, tokens: int | None, seed: int = 0) -> Self:
        if tokens is not None and not MIN_TOKENS <= tokens <= MAX_TOKENS:
            raise InputError(f"--tokens must be from {MIN_TOKENS} to {MAX_TOKENS:,}, not {tokens}")
        if not 0 <= seed < 1 << 63:
            raise InputError(f"--seed must be from 0 to 2^63 - 1, not {seed}")
        paths = [text] if isinstance(text, str | os.PathLike) else text or []
        files = tuple(os.path.expanduser(path) for path in paths)
        for file in files:
            if not os.path.exists(file) or os.path.isdir(file):
                raise InputError(f"--text {file} is not a file; check its name")
        return cls(files, tokens, seed)


class Document(Struct):
    """Exactly one of the first three fields is used: the last that is set."""

    text: str | None = None
    messages: list[dict[str, Any]] | None = None
    input_ids: list[Annotated[int, Meta(ge=0)]] | None = None


def built_in_documents() -> list[Document]:
    data = Path(__file__).with_name("sample.yaml").read_bytes()
    return msgspec.convert(yaml.load(data, yaml.CBaseLoader), list[Document])


def read_documents(path: str) -> Iterator[Document]:
    """It reads only as much of the file as is asked for."""
    try:
        with open(path, encoding="utf-8-sig") as file:
            first = file.readline(MAX_LINE_CHARACTERS)
            number = 1
            while first.isspace():
                first, number = file.readline(MAX_LINE_CHARACTERS), number + 1
            if not first:
                raise InputError(f"{path} is empty; give --text a few pages of text")
            is_json = path.lower().endswith((".jsonl", ".ndjson", ".json"))
            if is_json or _STARTS_AS_JSON_LINES.match(first):
                yield from _json_lines(path, first, number, file)
            else:
                yield from _plain_text(first, file)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; check --text") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from None


def _plain_text(first: str, file: TextIO) -> Iterator[Document]:
    """In pieces that end with a line, so that few words are cut."""
    while text := first + file.read(_CHARACTERS_AT_ONCE) + file.readline(_CHARACTERS_AT_ONCE):
        first = ""
        for start in range(0, len(text), 4 * _CHARACTERS_AT_ONCE):
            yield Document(text=text[start : start + 4 * _CHARACTERS_AT_ONCE])


def _json_lines(path: str, first: str, first_number: int, file: TextIO) -> Iterator[Document]:
    lines = chain([first], iter(lambda: file.readline(MAX_LINE_CHARACTERS), ""))
    for number, line in enumerate(lines, first_number):
        place = f"{path}, line {number}"
        if len(line) >= MAX_LINE_CHARACTERS:
            raise InputError(f"{place} is over the limit of {MAX_LINE_CHARACTERS:,} characters")
        if line.isspace():
            continue
        try:
            document = msgspec.json.decode(line, type=Document)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{place}: {error}; {_EXPECTED}") from None
        if document == Document():
            raise InputError(f"{place} has none of the known keys; {_EXPECTED}")
        for message in document.messages or ():
            if "role" not in message:
                raise InputError(f'{place}: each of "messages" needs a "role" and a "content"')
        if document.text:
            document.text += "\n\n"
        yield document
