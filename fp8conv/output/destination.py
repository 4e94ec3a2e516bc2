"""The place that an output goes to, and what is already there."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from fp8conv.checkpoint.files import INDEX_SUFFIX, manifest_name
from fp8conv.errors import InputError, some
from fp8conv.storage.base import WORK_SUFFIX
from fp8conv.storage.locate import SUFFIX, PathOrUrl, locate_destination

SET_ASIDE = ".fp8conv-set-aside"  # Takes the files that --overwrite must move but may not delete.
# File managers and version control leave these in folders that people think of as empty.
_LITTER = re.compile(
    r"(.*/)?(\.DS_Store|\._[^/]*|Thumbs\.db|desktop\.ini|\.(git)?keep|\.directory)"
)


class Destination:
    def __init__(self, destination: PathOrUrl, sync: bool) -> None:
        self.store, self.single_file = locate_destination(destination, sync)
        self.manifest_name = manifest_name(self.single_file)
        self.work = f".{self.single_file}{WORK_SUFFIX}" if self.single_file else WORK_SUFFIX

    def __str__(self) -> str:
        return self.store.describe(self.single_file or "")

    def present(self) -> set[str]:
        """The files that are there, but for those of the work folder and those set aside."""
        if self.single_file:
            names = self.single_file, self.manifest_name
            return {name for name in names if self.store.occupied(name)}
        ours = f"{self.work}/", f"{SET_ASIDE}/"
        names_there = self.store.contents()
        return {n for n in names_there if not n.startswith(ours) and not _LITTER.fullmatch(n)}

    def in_the_way(self, present: Iterable[str], names: list[str]) -> set[str]:
        """Those of `present` that cannot stay beside an output whose files have these names."""
        new, folders = set(names), {folder for name in names for folder in _folders_of(name)}
        return {
            name
            for name in present
            if name in new or name in folders or new & _folders_of(name) or is_weights(name)
        }

    def refusal(self, foreign: set[str], state: str = "holds") -> InputError:
        return InputError(
            f"{self} {state} {some(sorted(foreign), 3)}, which fp8conv did not write (so "
            "--overwrite leaves it alone); move that away or choose another destination"
        )


def is_weights(name: str) -> bool:
    """Whether a loader could take a file for the folder's weights, in place of ours."""
    hidden_or_nested = name.startswith(".") or "/" in name
    return name.endswith((SUFFIX, INDEX_SUFFIX)) and not hidden_or_nested


def _folders_of(name: str) -> set[str]:
    return set(map(str, PurePosixPath(name).parents[:-1]))
