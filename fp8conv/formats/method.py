"""A method says how scales and codes are chosen. A reader of the result need not know it."""

from typing import NamedTuple, Protocol

from msgspec import Struct

from fp8conv.formats.types import Element


class FloatArray(Protocol):
    """Numbers that stay in their file until they are needed."""

    def read(self, first: int = 0, count: int | None = None) -> bytes:
        """Some of them, as float32."""


class FromAmax(Struct, frozen=True):
    """Each scale takes its group's largest magnitude (its amax) to the largest code."""


class Fixed(Struct, frozen=True):
    """Every group has this scale."""

    value: float


class FromFile(Struct, frozen=True):
    """A row-major grid gives each group's scale."""

    grid: FloatArray


class AlreadyStored(Struct, frozen=True):
    """The caller has stored the scales, in the format's type and layout."""


ScaleChoice = FromAmax | Fixed | FromFile | AlreadyStored


class Limits(NamedTuple):
    lowest: float
    highest: float


class Nearest(Struct, frozen=True, kw_only=True, cache_hash=True):
    """Each value gets the nearest code. The two options are for integer codes."""

    ties_away_from_zero: bool = False
    bounds: tuple[int, int] | None = None

    def limits(self, element: Element) -> Limits:
        """The codes at which values saturate."""
        return Limits(*self.bounds) if self.bounds else Limits(-element.largest, element.largest)


class Method(Struct, frozen=True, kw_only=True):
    scales: ScaleChoice = FromAmax()
    round_scales_down: bool = False  # For powers of two. The largest values may then clip.
    rounding: Nearest = Nearest()


class Tolerance(Struct, frozen=True, kw_only=True):
    """How far a code may lie from its value divided by its scale."""

    clip: float  # Values up to this magnitude may saturate.
    slack: float  # The relative error that is allowed on top of half a step.
