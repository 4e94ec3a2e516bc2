"""The failures that fp8conv reports, each with the command's exit status."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class Fp8convError(Exception):
    """Base class. The message names the file or tensor, the cause and the remedy."""

    exit_status = 3


class CheckError(Fp8convError):
    """A check failed: the data is not as good as was asked for.

    For `min_sqnr`, `summary` describes the output that was not published.
    """

    exit_status = 1

    def __init__(self, message: str, summary: object = None) -> None:
        super().__init__(message)
        self.summary = summary


class InputError(Fp8convError):
    """The arguments, the recipe or the checkpoint are wrong."""

    exit_status = 2


class DataError(InputError):
    """A tensor's values cannot be converted."""


class MachineError(Fp8convError):
    """The disk, the GPU or the network failed."""

    exit_status = 3


def nearest_words(word: str, known: Iterable[str], count: int, cutoff: float = 0) -> list[str]:
    """The entries of `known` that are most like `word`, with a likeness from `cutoff` to 1."""
    import difflib

    return difflib.get_close_matches(word, list(known), count, cutoff)


def nearest(word: str, known: Iterable[str], count: int = 1) -> str:
    """The same, for a message."""
    return ", ".join(nearest_words(word, known, count))


def some(names: Iterable[str], shown: int = 5) -> str:
    """The first few names and how many more there are, for a message."""
    listed = list(names)
    rest = f" and {len(listed) - shown} more" if len(listed) > shown else ""
    return ", ".join(listed[:shown]) + rest


def counted(number: int, noun: str) -> str:
    """Such as `1 shard` or `1,200 tensors`."""
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def size_text(size: float) -> str:
    for unit, factor in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= factor:
            return f"{size / factor:.{2 if size < 10 * factor else 1}f} {unit}"
    return f"{size:.0f} B"


def missing_extra(feature: str, extra: str) -> InputError:
    """The error for a feature whose optional dependency is not installed."""
    return InputError(
        f"{feature} needs the '{extra}' extra: run pip install '.[{extra}]' in fp8conv's folder"
    )


@contextmanager
def importing_extra(feature: str, extra: str) -> Iterator[None]:
    """Put this around the imports that need an optional dependency."""
    try:
        yield
    except ImportError:
        raise missing_extra(feature, extra) from None


def redact(text: str) -> str:
    """`text` without the passwords and signatures that URLs carry."""
    text = re.sub(r"(?<=://)[^/\s@]*:[^/\s@]*@", "", text)
    return re.sub(r"(://[^\s?]*)\?\S*", r"\1", text)


def first_line(error: Exception) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:300]


def printable(text: str) -> str:
    """`text` with the characters that would steer a terminal escaped. Names come from files."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
