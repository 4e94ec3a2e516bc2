"""A scheme is how a recipe spells a format and a method."""

from functools import cache
from typing import Annotated, Literal, Self, get_args

from msgspec import Meta, Struct
from msgspec.structs import force_setattr, replace

from fp8conv.formats.format import MX_GROUP, NAMED_GROUPS, NVFP4_GROUP, Format, Group, ScaleLevel
from fp8conv.formats.method import Fixed, FromAmax, Method, Nearest, ScaleRounding, ScaleRule
from fp8conv.formats.types import ELEMENTS, SCALE_LAYOUTS, SCALE_TYPES, GlobalScale

ElementName = Literal["e4m3", "e5m2", "e4m3fnuz", "int8", "e2m1"]
ScaleName = Literal["f32", "bf16", "f16", "pow2", "e8m0", "e4m3"]
LayoutName = Literal["linear", "128x4", "8x4"]
Ties = Literal["even", "away"]
Side = Annotated[int, Meta(ge=1, le=65536)]
GroupSpelling = Literal["tensor", "row", "column"] | tuple[Side, Side]

_CHOICES = {
    "dtype": ElementName,
    "scale": ScaleName,
    "scale_rounding": ScaleRounding,
    "scale_layout": LayoutName,
    "ties": Ties,
}


class Scheme(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, cache_hash=True):
    """How a matrix becomes codes and scales. The fields are those of a recipe's `scheme`."""

    dtype: ElementName = "e4m3"
    group: GroupSpelling = "row"
    scale: ScaleName = "f32"
    scale_rounding: ScaleRounding = "rceil"
    scale_layout: LayoutName = "linear"
    alignment: Side = 1
    scale_from: str | float | None = None
    ties: Ties = "even"
    bounds: tuple[int, int] | None = None
    smoothing: str | None = None
    also_columnwise: bool = False
    search: bool = False

    def __post_init__(self) -> None:
        for field in ("group", "bounds"):
            if isinstance(value := getattr(self, field), list):
                force_setattr(self, field, tuple(value))
        self._check_each_field()
        self._check_4_bits()
        self._check_combinations()

    def _check_each_field(self) -> None:
        """msgspec has checked most of this in a recipe, but not in a scheme made in Python."""
        for field, choices in _CHOICES.items():
            if getattr(self, field) not in get_args(choices):
                raise ValueError(f"{field} must be one of {', '.join(get_args(choices))}")
        is_pair = isinstance(self.group, tuple) and len(self.group) == 2 and min(self.group) >= 1
        if not is_pair and self.group not in NAMED_GROUPS:
            raise ValueError("group must be tensor, row, column or a pair (rows, columns)")
        if self.alignment < 1:
            raise ValueError("alignment must be at least 1")
        if self.bounds and not -128 <= self.bounds[0] <= 0 < self.bounds[1] <= 127:
            raise ValueError("bounds must lie within [-128, 127], on both sides of zero")
        if isinstance(self.scale_from, int | float) and not 2.0**-126 <= self.scale_from < 2.0**127:
            raise ValueError("scale_from must be a file or a positive number that float32 holds")

    def _check_4_bits(self) -> None:
        if self.dtype == "e2m1":
            if isinstance(self.group, str) or self.group[0] != 1 or self.group[1] % 16:
                raise ValueError("dtype: e2m1 needs group: [1, 16], [1, 32] or a multiple of those")
            if self.also_columnwise:
                raise ValueError("also_columnwise is for 8-bit codes; drop it")
        elif self.scale_rounding == "even":
            raise ValueError("scale_rounding: even needs dtype: e2m1")
        if self.scale == "e4m3":
            if self.dtype != "e2m1" or self.group != NVFP4_GROUP:
                raise ValueError("scale: e4m3 is NVFP4's, and needs dtype: e2m1 and group: [1, 16]")
            if self.scale_from is not None:
                raise ValueError("NVFP4 has two levels of scales, which scale_from cannot give")
        elif self.search:
            raise ValueError("search: true needs scale: e4m3, as it gains little with any other")

    def _check_combinations(self) -> None:
        if self.scale_rounding != "rceil" and not SCALE_TYPES[self.scale].power_of_two:
            raise ValueError(f"scale_rounding: {self.scale_rounding} needs scale: e8m0 or pow2")
        if self.scale_layout != "linear" and self.group in NAMED_GROUPS:
            raise ValueError(f"scale_layout: {self.scale_layout} needs a group such as [1, 32]")
        if self.dtype != "int8" and (self.ties != "even" or self.bounds):
            raise ValueError("ties and bounds apply to dtype: int8 only")
        if self.also_columnwise and (self.group != MX_GROUP or self.scale != "e8m0"):
            raise ValueError("also_columnwise needs group: [1, 32] and scale: e8m0")
        if self.also_columnwise and isinstance(self.scale_from, str):
            raise ValueError("one file cannot give the scales of both directions; drop scale_from")

    def __str__(self) -> str:
        words = [str(self.format)]
        if self.scale_rounding != "rceil":
            words.append(self.scale_rounding)
        if self.search:
            words.append("searched")
        if self.scale_from is not None:
            words.append("given scales")
        if self.smoothing:
            words.append("smoothed")
        if self.also_columnwise:
            words.append("and 32x1")
        return " ".join(words)

    @property
    def format(self) -> Format:
        return _format_of(self)

    @property
    def method(self) -> Method:
        """If `scale_from` names a file, the caller must find its grid and set `scales` to that."""
        return _method_of(self)

    def columnwise(self) -> Self:
        """The scheme of the second copy that `also_columnwise` asks for."""
        return replace(self, group=tuple(MX_GROUP.transposed()), also_columnwise=False)

    def transposed(self) -> Self:
        """The scheme that makes the same groups in a weight's transpose."""
        group = self.format.weight_group.transposed()
        return replace(self, group=str(group) if str(group) in NAMED_GROUPS else tuple(group))


@cache
def _format_of(scheme: Scheme) -> Format:
    group = NAMED_GROUPS[scheme.group] if isinstance(scheme.group, str) else Group(*scheme.group)
    # By convention, column-wise MX is stored as the row-wise MX of the transpose.
    transposed = group == MX_GROUP.transposed() and scheme.scale == "e8m0"
    scales = ScaleLevel(
        group=MX_GROUP if transposed else group,
        type=SCALE_TYPES[scheme.scale],
        layout=SCALE_LAYOUTS[scheme.scale_layout],
    )
    return Format(
        ELEMENTS[scheme.dtype],
        scales,
        pad_to=scheme.alignment,
        transposed=transposed,
        global_scale=GlobalScale() if scheme.scale == "e4m3" else None,
    )


@cache
def _method_of(scheme: Scheme) -> Method:
    return Method(
        scales=Fixed(scheme.scale_from)
        if isinstance(scheme.scale_from, int | float)
        else FromAmax(),
        rule=ScaleRule(rounding=scheme.scale_rounding, search=scheme.search),
        rounding=Nearest(ties_away_from_zero=scheme.ties == "away", bounds=scheme.bounds),
    )
