"""Turns recipes and schemes into the manifest's records, and back."""

import posixpath
from functools import cache
from typing import Any

import msgspec

from fp8conv.manifest.version1 import RecipeRecord, SchemeRecord
from fp8conv.recipes.recipe import Recipe
from fp8conv.recipes.scheme import Scheme

_FILE_KEYS = ("scale_from", "smoothing", "static")
_ONLY_IF_TRUE = ("search",)  # So the outputs that do not use it keep their fingerprints.


def recipe_record(recipe: Recipe) -> RecipeRecord:
    return msgspec.convert(_as_recorded(msgspec.to_builtins(recipe)), RecipeRecord)


def scheme_record(scheme: Scheme) -> SchemeRecord:
    return msgspec.convert(_as_recorded(msgspec.to_builtins(scheme)), SchemeRecord)


@cache
def recorded_scheme(record: SchemeRecord) -> Scheme:
    """Raises ValueError if the record is no valid scheme."""
    return msgspec.convert(msgspec.to_builtins(record), Scheme)


def _as_recorded(value: Any, key: str = "") -> Any:
    """A manifest is published with its model, so it must not show the user's folders."""
    if isinstance(value, dict):
        kept = (name for name in value if value[name] or name not in _ONLY_IF_TRUE)
        return {name: _as_recorded(value[name], name) for name in kept}
    if isinstance(value, list | tuple):
        return [_as_recorded(item) for item in value]
    if key in _FILE_KEYS and isinstance(value, str):
        return posixpath.basename(value)
    return value
