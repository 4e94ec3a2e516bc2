"""The scales of the KV cache: measured in this run, or carried over from a quantized source."""

from typing import Literal

from msgspec import Struct

from fp8conv.architectures.families import Family
from fp8conv.architectures.names import attention_of
from fp8conv.architectures.roles import Role
from fp8conv.checkpoint.floats import READABLE_AS_FLOATS, Floats
from fp8conv.checkpoint.header import Output
from fp8conv.dialects.base import Target
from fp8conv.dialects.kv_scales import find_kv_scale
from fp8conv.dialects.reading import Contents
from fp8conv.errors import InputError
from fp8conv.formats.types import E4M3
from fp8conv.plan.decisions import Decision
from fp8conv.plan.jobs import Item, Job
from fp8conv.plan.operations import Constant
from fp8conv.plan.statistics import Statistics, as_float32, scale_for
from fp8conv.recipes.recipe import Recipe

KEPT = "a scale of the KV cache"


class KvScales(Struct):
    values: dict[str, list[float]] = {}  # By the name to write. There is one value, or one a head.
    carried: set[str] = set()  # The source's tensors that they came from.

    @property
    def covers(self) -> Literal["tensor", "head"] | None:
        if not self.values:
            return None
        return "head" if any(len(each) > 1 for each in self.values.values()) else "tensor"

    def jobs(self, target: Target) -> list[Job]:
        jobs, per_head = [], self.covers == "head"
        for name, values in self.values.items():
            output = Output(name, "F32", (len(values), 1, 1) if per_head else target.kv_scale_shape)
            item = Item(name, output.shape, (Constant(as_float32(*values), output),), kept=KEPT)
            jobs.append(Job(sources=(), items=(item,)))
        return jobs


def kv_scales(
    contents: Contents,
    decisions: list[Decision],
    family: Family,
    recipe: Recipe,
    target: Target,
    statistics: Statistics | None,
) -> KvScales:
    """Without statistics, scales that are to be measured are 1, which does for a dry run."""
    is_wanted = recipe.kv_cache == "fp8" or (recipe.kv_cache == "source" and contents.dropped)
    if not is_wanted or recipe.output != "quantized":
        return KvScales()
    modules = (attention_of(d.module) for d in decisions if d.role is Role.LINEAR)
    attentions = list(dict.fromkeys(filter(None, modules)))
    if recipe.kv_cache == "source":
        return _carried(contents, attentions, target)

    if not target.kv_scales:
        raise InputError(f"target {target.name} has no KV cache; remove kv_cache from the recipe")
    if not attentions or not family.settings.generates or family.settings.is_encoder_decoder:
        raise InputError(
            "kv_cache: fp8 needs a decoder-only model that caches plain keys and values, which "
            "latent attention (MLA) does not; remove it from the recipe"
        )
    if statistics and not statistics.kv_amax:
        raise InputError("this model's KV cache could not be watched; remove kv_cache: fp8")
    scales = KvScales()
    for attention in attentions:
        for letter in "kv":
            amax = getattr(statistics.kv_amax[attention], letter) if statistics else 0.0
            scales.values[target.kv_scale_name(attention, letter)] = [scale_for(amax, E4M3.largest)]
    return scales


def _carried(contents: Contents, attentions: list[str], target: Target) -> KvScales:
    scales, declared = KvScales(), contents.declaration.kv_cache
    if not target.kv_scales or (declared and declared.format.element != E4M3):
        return scales
    dropped = {t.name: t for t in contents.dropped if t.dtype in READABLE_AS_FLOATS}
    for attention in attentions:
        for letter in "kv":
            if tensor := find_kv_scale(dropped, attention, letter):
                values = Floats(tensor).array().tolist()
                if not all(0 < value < float("inf") for value in values):
                    raise InputError(
                        f"{tensor.name} is zero, negative, NaN or Inf; set kv_cache to fp8 in the "
                        "recipe to measure it again, or to none"
                    )
                if "head" not in target.kv_scales:
                    values = [max(values)]
                scales.values[target.kv_scale_name(attention, letter)] = values
                scales.carried.add(tensor.name)
    return scales
