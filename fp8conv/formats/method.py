"""A method says how scales and codes are chosen. A reader of the result need not know it."""

from typing import Literal, NamedTuple, Protocol

from msgspec import Struct
from msgspec.structs import replace

from fp8conv.formats.format import Format
from fp8conv.formats.types import Element

ScaleRounding = Literal["rceil", "floor", "even"]
# Marlin, the usual kernel for NVFP4 weights, takes E4M3's subnormal scales for zero.
LEAST_NORMAL_E4M3, LEAST_E4M3 = 2.0**-6, 2.0**-9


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


class ScaleRule(Struct, frozen=True, kw_only=True, cache_hash=True):
    """How a scale follows from its group's amax."""

    power_of_two: bool = False  # Even if the scales' type has other values.
    rounding: ScaleRounding = "rceil"  # For powers of two. Under the others, values may clip.
    search: bool = False  # Among the E4M3 scales near the amax's, take the one of least error.
    least_e4m3: float = LEAST_NORMAL_E4M3

    def largest_under_global_scale(self, element: Element) -> float:
        """What the global scale takes a matrix's amax to. A search needs room above that."""
        return element.largest * (256 if self.search or self.power_of_two else 448)


class Method(Struct, frozen=True, kw_only=True):
    scales: ScaleChoice = FromAmax()
    global_scale: FromAmax | Fixed | AlreadyStored = FromAmax()
    rule: ScaleRule = ScaleRule()
    rounding: Nearest = Nearest()

    def with_one_scale(self, format: Format, value: float) -> "Method":
        """The method for when the one scale that covers the whole matrix is known."""
        if format.global_scale:
            return replace(self, global_scale=Fixed(value))
        return replace(self, scales=Fixed(value))


class Tolerance(Struct, frozen=True, kw_only=True):
    """How far a code may lie from its value divided by its scale."""

    clip: float  # Values up to this magnitude may saturate.
    slack: float  # The relative error that is allowed on top of half a step.
