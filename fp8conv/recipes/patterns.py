"""The patterns by which rules match module names."""

import re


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
