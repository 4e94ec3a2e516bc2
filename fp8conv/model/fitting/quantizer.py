"""Rounds a stack of matrices in one format, with scales that are chosen here or by the plan.

Matrices are float32 of shape [count, out, in].
"""

from functools import cached_property

import torch
from msgspec.structs import replace
from torch import Tensor

from fp8conv.formats.format import Format
from fp8conv.formats.method import LEAST_NORMAL_E4M3, AlreadyStored, Method
from fp8conv.formats.reference import SCALE_DTYPES, e4m3_neighbours, lay_out
from fp8conv.formats.types import LINEAR, GlobalScale
from fp8conv.kernels.search import squared_errors
from fp8conv.kernels.stacks import Parts, decode_stack, encode_stack
from fp8conv.plan.operations import Encode

# A smaller scale clips the largest integers for a finer step. Floats gain no finer step from it,
# but a larger scale shifts their steps, and can put the values that matter most on them.
INTEGER_FACTORS = [1 - step / 20 for step in range(9)]
FLOAT_FACTORS = [2 ** (step / 32) for step in range(32)]


def stored_format(operation: Encode) -> Format:
    """That of one matrix, with its rows as they are stored."""
    return replace(operation.format, transposed=False)


class Quantizer:
    def __init__(self, operation: Encode, weights: Tensor, amax: Tensor) -> None:
        """`amax` decides each scale that covers a whole matrix, which a fit does not change."""
        self.format, self._method = stored_format(operation), operation.method
        self.rounding = operation.method.rounding
        self._weights, self._amax, self._name = weights, amax, operation.outputs["codes"].name
        self._given = Method(
            scales=AlreadyStored(), global_scale=AlreadyStored(), rounding=self.rounding
        )
        self._grid_shape = (len(weights), *self.format.grid(*weights.shape[1:]))

    @cached_property
    def nearest(self) -> Parts:
        """What the plan would write without a fit."""
        has_one_scale = self.format.global_scale or self.format.group.is_whole_tensor
        amax = self._amax if has_one_scale else None
        return encode_stack(self._weights, self.format, self._method, {}, amax, self._name)

    def decode(self, parts: Parts, dtype: torch.dtype = torch.float32) -> Tensor:
        return decode_stack(parts, self.format, self._weights.shape, dtype)

    def encode(self, values: Tensor, scales: Tensor) -> Parts:
        """The stored form of values that are codes times these scales."""
        if self.format.scales.layout == LINEAR:
            stored = lay_out(scales, self.format)
        else:
            stored = torch.stack([lay_out(grid, self.format) for grid in scales])
        given: Parts = {part: each for part, each in self.nearest.items() if part == "global_scale"}
        given["scales"] = stored.flatten(1).view(torch.uint8)
        return encode_stack(values, self.format, self._given, given)

    def multipliers(self, scales: Tensor) -> Tensor:
        """What each group's codes are multiplied by."""
        if self.format.global_scale is None:
            return scales
        stored = self.nearest["global_scale"].view(torch.float32)[:, None]
        return scales / stored if self.format.global_scale.divides else scales * stored

    def search(self, values: Tensor, importance: Tensor) -> Tensor:
        """The scales with the least squared error, where each column's counts by its importance."""
        candidates = self._candidates(values)
        if len(candidates) == 1:
            return candidates[0]
        multipliers = self.multipliers(candidates)
        errors = squared_errors(values, multipliers, self.format, self.rounding, importance)
        best = errors.nan_to_num_(nan=torch.inf).argmin(0, keepdim=True)
        return candidates.gather(0, best)[0]

    def _candidates(self, values: Tensor) -> Tensor:
        """A grid of scales for each. Of equally good ones, the first is taken."""
        format = self.format
        if format.group.is_whole_tensor:
            return self._as_floats(self.nearest["scales"])[None]
        usual = self._scales_from_amax(values)
        if format.is_nvfp4:
            return torch.stack(e4m3_neighbours(usual, LEAST_NORMAL_E4M3))
        if format.scales.type.power_of_two:
            steps = [2, 0.5] if format.element.bits == 4 else []
            others = [(usual * step).clamp(2.0**-126, 2.0**120) for step in steps]
            return torch.stack([usual, *others])
        factors = INTEGER_FACTORS if format.element.is_integer else FLOAT_FACTORS
        dtype = SCALE_DTYPES[format.scales.type]
        return (usual.new_tensor(factors).view(-1, 1, 1, 1) * usual).to(dtype).float()

    def _scales_from_amax(self, values: Tensor) -> Tensor:
        format = replace(self.format, scales=replace(self.format.scales, layout=LINEAR))
        method = replace(self._method, rule=replace(self._method.rule, search=False))
        given: Parts = {}
        if format.global_scale:
            format = replace(format, global_scale=GlobalScale())
            method = replace(method, global_scale=AlreadyStored())
            given["global_scale"] = self.multipliers(values.new_ones(()))
        return self._as_floats(encode_stack(values, format, method, given)["scales"])

    def _as_floats(self, stored: Tensor) -> Tensor:
        return stored.view(SCALE_DTYPES[self.format.scales.type]).float().view(self._grid_shape)
