"""The patterns by which rules match module names, and the ranges by which they choose layers."""

import re

_RANGE = re.compile(
    r"(?P<end>first|last)\s*(?P<count>[1-9]\d{0,5})?"
    r"|(?P<low>-?\d{1,6})(\s*(-|\u2013|\.\.|to)\s*(?P<high>-?\d{1,6}|last))?"
)


class Pattern:
    """`*` matches within one segment of a name, and `**` matches any number of segments."""

    def __init__(self, text: str) -> None:
        runs = [""]  # The regexes for the segments that lie between two `**`.
        for segment in text.split("."):
            if segment == "**":
                runs.append("")
            else:
                literals = [re.escape(literal) for literal in segment.split("*")]
                runs[-1] += _join(literals, gap="[^.]*") + r"\."
        self._regex = re.compile(_join(runs, gap=r"(?:[^.]*\.)*"))

    def matches(self, module: str) -> bool:
        return self._regex.fullmatch(module + ".") is not None


def _join(regexes: list[str], gap: str) -> str:
    """A regex for each of these in turn, with a gap between each two.

    Each of the middle ones is taken at the first place where it fits. That never loses a match,
    and it spares the backtracking that would make many stars slow.
    """
    if len(regexes) == 1:
        return regexes[0]
    first, *middle, last = regexes
    return first + "".join(f"(?>{gap}?{regex})" for regex in middle) + gap + last


class LayerRanges:
    """Such as `3`, `0-2`, `first` or `last 2`. Both ends belong to a range, and -1 is the last."""

    def __init__(self, given: int | str | tuple[int | str, ...]) -> None:
        texts = map(str, given if isinstance(given, tuple) else [given])
        self._texts = [each.strip().lower() for text in texts for each in text.split(",")]
        self._ranges = list(map(_first_and_last, self._texts))

    def __str__(self) -> str:
        return ", ".join(self._texts)

    def has(self, number: int, count: int) -> bool:
        """Whether they include this one of so many layers."""
        ranges = ([end + count if end < 0 else end for end in each] for each in self._ranges)
        return any(first <= number <= last for first, last in ranges)

    def all_lie_among(self, count: int) -> bool:
        return all(-count <= end < count for ends in self._ranges for end in ends)


def _first_and_last(text: str) -> tuple[int, int]:
    match = _RANGE.fullmatch(text)
    if match is None:
        raise ValueError(f"layers must be like 3, 0-2, first or last 2, and not {text[:60]!r}")
    if match["end"]:
        count = int(match["count"] or 1)
        return (0, count - 1) if match["end"] == "first" else (-count, -1)
    first, last = int(match["low"]), int((match["high"] or match["low"]).replace("last", "-1"))
    if (first < 0) == (last < 0) and first > last:
        raise ValueError(f"the layers {text} run backwards; put the lower number first")
    return first, last
