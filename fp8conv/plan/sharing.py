"""What the weights that engines fuse must agree on: one scale over all, and so one method."""

from collections import defaultdict
from functools import cached_property

from msgspec.structs import replace

from fp8conv.architectures.families import Family
from fp8conv.checkpoint.source import Checkpoint
from fp8conv.checkpoint.weights import Weight, module_of
from fp8conv.dialects.base import Target
from fp8conv.dialects.global_scales import read_global_scales
from fp8conv.formats.method import Fixed, Method, ScaleRule
from fp8conv.plan.decisions import Decision
from fp8conv.plan.operations import SharedAmax
from fp8conv.plan.sources import Source
from fp8conv.recipes.scheme import Scheme


class Sharing:
    def __init__(
        self, decisions: list[Decision], family: Family, target: Target, source: Checkpoint
    ) -> None:
        self._decisions, self._family, self._target = decisions, family, target
        self._source = source
        self._shared: dict[str, SharedAmax] = {}

    def shared_amax(self, decision: Decision, source: Source) -> SharedAmax | None:
        key = self._key(decision, module_of(source.derived[0].name))
        return self._shared.setdefault(key, SharedAmax(key, [])) if key else None

    def _key(self, decision: Decision, module: str) -> str | None:
        """It is the same for the modules that share a scale."""
        scheme = decision.scheme
        if not (scheme and decision.fusion and self._target.for_engines):
            return None
        if scheme.format.global_scale:  # Each expert has its own.
            return self._family.matrix_of(module)
        return decision.fusion if scheme.group == "tensor" and scheme.scale_from is None else None

    def method(self, decision: Decision, scheme: Scheme) -> Method:
        """The scheme's method, unless another keeps the values of a 4-bit source exactly."""
        encoding, method = decision.weight.encoding, scheme.method
        if encoding is None or encoding.format.element.bits > 4:
            return method
        members = self._members.get(self._key(decision, decision.module), [decision.weight])
        is_alike = all(w.encoding and w.encoding.format == encoding.format for w in members)
        if any(weight.update for weight in members):
            return method
        if not is_alike or scheme.scale_from is not None or scheme.smoothing:
            return method
        if encoding.format.scales.type.power_of_two and not scheme.format.scales.type.power_of_two:
            # The source's values are E2M1 times powers of two, and stay so under such scales.
            return replace(method, rule=ScaleRule(power_of_two=True))
        if scheme.format.is_nvfp4 and decision.weight.name in self._global_scales:
            # Under the source's global scale, a search finds a scale with no error for each group.
            largest = max(self._global_scales[weight.name] for weight in members)
            return replace(method, global_scale=Fixed(largest), rule=ScaleRule(search=True))
        return method

    @cached_property
    def _members(self) -> dict[str | None, list[Weight]]:
        members: dict[str | None, list[Weight]] = defaultdict(list)
        for decision in self._decisions:
            if key := self._key(decision, decision.module):
                members[key].append(decision.weight)
        return members

    @cached_property
    def _global_scales(self) -> dict[str, float]:
        weights = [decision.weight for decision in self._decisions if decision.scheme]
        return read_global_scales(weights, self._source)
