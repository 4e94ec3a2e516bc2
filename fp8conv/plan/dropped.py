"""Tells the user which of a quantized source's scales do not reach the output."""

from collections.abc import Collection

from fp8conv.dialects.reading import Contents
from fp8conv.errors import counted
from fp8conv.recipes.recipe import Recipe, is_static


def dropped_scales_notes(
    contents: Contents, carried: Collection[str] = (), recipe: Recipe | None = None
) -> list[str]:
    """`recipe` is None for dequantizing."""
    notes = []
    if count := len(contents.activation_scales()):
        note = f"The source's {counted(count, 'static activation scale')} did not carry over"
        if recipe and any(is_static(scheme.activations) for scheme in recipe.schemes):
            note += "; the recipe gives new ones"
        elif recipe:
            note += "; activations: static measures new ones"
        notes.append(f"{note}.")
    if count := sum(tensor.name not in carried for tensor in contents.kv_scales()):
        note = f"The source's {counted(count, 'KV-cache scale')} did not carry over"
        notes.append(
            f"{note}; new ones were measured."
            if recipe and recipe.kv_cache == "fp8"
            else f"{note}."
        )
    return notes
