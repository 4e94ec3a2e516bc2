"""Chooses the dialect that a recipe is written in."""

from fp8conv.architectures.experts import is_expert
from fp8conv.architectures.families import Family
from fp8conv.checkpoint.source import Checkpoint
from fp8conv.checkpoint.weights import Weight
from fp8conv.dialects import TARGETS
from fp8conv.dialects.base import Target
from fp8conv.dialects.compressed_tensors import CompressedTensors
from fp8conv.dialects.gpt_oss import GptOss
from fp8conv.dialects.mistral import Mistral
from fp8conv.dialects.modelopt import ModelOpt
from fp8conv.dialects.raw import RAW
from fp8conv.plan.selection import requested_decisions, unsupported_reason
from fp8conv.recipes.recipe import AUTO, Recipe

WHY_CHOSEN = {
    GptOss.name: "This is gpt-oss's own MXFP4 layout, in which only the experts are quantized.",
    ModelOpt.name: "With experts, transformers would turn compressed-tensors' NVFP4 into noise.",
}


def named_target(
    source: Checkpoint, weights: dict[str, Weight], family: Family, recipe: Recipe
) -> str:
    """The recipe's target, or what `auto` means for this model."""
    if source.is_mistrals_own and (recipe.target == AUTO or TARGETS[recipe.target].for_engines):
        return Mistral.name  # vLLM would misread such a model in the engines' other dialects.
    if recipe.target != AUTO:
        return recipe.target
    if family.has_interleaved_experts and recipe.scheme.format.is_mxfp4:
        return GptOss.name
    if any(scheme.format.is_nvfp4 for scheme in recipe.schemes) and any(map(is_expert, weights)):
        modelopt = TARGETS[ModelOpt.name]
        decisions = requested_decisions(weights, family, recipe, modelopt)
        if not unsupported_reason(decisions, modelopt):
            return modelopt.name
    return CompressedTensors.name


def target_to_follow(source: Checkpoint, recipe: Recipe) -> Target:
    """Scales alone follow the recipe's target only if that could make the real conversion."""
    target = TARGETS[recipe.target]
    if recipe.output != "scales":
        return target
    if target.for_engines and source.config is None:
        return RAW
    reasons = (target.unsupported_reason(scheme, for_experts=False) for scheme in recipe.schemes)
    return RAW if any(reasons) else target
