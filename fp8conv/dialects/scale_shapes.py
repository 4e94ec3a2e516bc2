"""Tells a weight's groups from the shape of its scales, for dialects whose config does not say."""

import math
from functools import cached_property

from fp8conv.checkpoint.header import Tensor
from fp8conv.checkpoint.weights import module_of, sibling
from fp8conv.dialects.base import DeclaredLayer
from fp8conv.errors import InputError
from fp8conv.formats.format import PER_ROW, PER_TENSOR, Format, Group, ScaleLevel
from fp8conv.formats.types import BYTE_ELEMENTS

ELEMENTS_BY_DTYPE = {element.dtype: element for element in BYTE_ELEMENTS.values()}
# What all the dialects call a weight's scales.
SCALE_LEAVES = ("weight_scale", "weight_scale_inv", "scale_weight", "scale", "scales")


def siblings(tensors: dict[str, Tensor], name: str, leaves: tuple[str, ...]) -> list[Tensor]:
    """The tensors beside a weight that have these leaves."""
    if name.endswith(".weight"):  # This is `sibling`, done once for all the leaves.
        names = list(map(name.removesuffix("weight").__add__, leaves))
    else:  # Tools differ in how they name what goes with a bare parameter.
        forms = ((sibling(name, leaf), f"{name}_{leaf}", f"{name}.{leaf}") for leaf in leaves)
        names = list(dict.fromkeys(each for form in forms for each in form))
    return list(filter(None, map(tensors.get, names)))


def codes_of(tensors: dict[str, Tensor], module: str) -> Tensor | None:
    """A module's weight, if that has one byte for each code."""
    codes = tensors.get(f"{module}.weight") or tensors.get(module)
    return codes if codes and codes.dtype in ELEMENTS_BY_DTYPE and len(codes.shape) > 1 else None


class ScaleShapes:
    """Only one scale for a matrix, or one for each row, can be read in no other way."""

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        self._tensors = tensors

    def layer(self, module: str) -> DeclaredLayer | None:
        codes, scales = self._pair(module)
        group = self._group(codes, scales) if codes and scales else None
        if codes is None or group is None:
            return None
        return DeclaredLayer(format=Format(ELEMENTS_BY_DTYPE[codes.dtype], ScaleLevel(group)))

    def _pair(self, module: str) -> tuple[Tensor | None, Tensor | None]:
        name = module if module in self._tensors else f"{module}.weight"
        codes = codes_of(self._tensors, module)
        scales = siblings(self._tensors, name, SCALE_LEAVES) if codes else []
        return codes, scales[0] if scales else None

    def _group(self, codes: Tensor, scales: Tensor) -> Group | None:
        first, *others = codes.shape
        if math.prod(scales.shape) == 1:
            return PER_TENSOR
        if scales.shape == (first, *[1] * len(others)):
            return PER_TENSOR if len(others) == 2 else PER_ROW  # A stack has one for each matrix.
        if scales.shape == (*codes.shape[:-1], 1):
            return PER_ROW
        if len(others) > 1 or scales.shape != (first,):
            return None
        if others == [first] and not self._oblong_weights_have_row_scales:
            raise InputError(
                f"{codes.name} is square, so its scales could be for its rows or its columns, and "
                f"nothing else tells; if they are for rows, reshape {scales.name} to [{first}, 1]"
            )
        return PER_ROW

    @cached_property
    def _oblong_weights_have_row_scales(self) -> bool:
        pairs = (self._pair(module_of(name)) for name in self._tensors)
        by_rows = {
            scales.shape[0] == codes.shape[0]
            for codes, scales in pairs
            if codes and scales and len(scales.shape) == 1 < scales.shape[0]
            if codes.shape[0] != codes.shape[1]
        }
        return by_rows == {True}
