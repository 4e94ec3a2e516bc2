"""How much of each architecture the default recipe quantizes: sweep.py [CONFIG]...

It takes every causal and image-to-text model of transformers and every denoiser of diffusers that
builds from its default config. It lists those that are refused, or stay under nine tenths. Given
config.json files, it takes those models instead.
"""

import contextlib
import json
import math
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import diffusers
from architectures import (
    classes_of,
    headers_of,
    saved_config,
    saved_tensors,
    skeleton,
    without_weights,
)
from transformers.models.auto import modeling_auto

from fp8conv import InputError
from fp8conv.architectures.families import Family
from fp8conv.checkpoint.weights import Weight
from fp8conv.dialects import TARGETS
from fp8conv.dialects.config import without_quantization
from fp8conv.plan.coverage import count_values, repeated_matrices
from fp8conv.plan.selection import select
from fp8conv.recipes.recipe import Recipe
from fp8conv.recipes.scheme import Scheme

TABLES = [
    modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
]
FOR_LANGUAGE = Recipe(target="compressed-tensors")
FOR_DENOISERS = Recipe(target="diffusers", scheme=Scheme(group="tensor"))


def quantized_share(
    weights: dict[str, Weight], config: dict[str, Any] | None, recipe: Recipe
) -> float | str:
    """The share, or why the conversion is refused."""
    try:
        decisions = select(weights, Family(config), recipe, TARGETS[recipe.target])
    except InputError as error:
        return str(error)
    matrices = repeated_matrices(decisions)
    return count_values([d for d in matrices if d.scheme]) / count_values(matrices)


def language_models() -> Iterator[tuple[str, float | str]]:
    classes = {(kind, *classes_of(kind, [table])[:1]) for table in TABLES for kind in table}
    for kind, *model_class in sorted(classes, key=str):
        if model_class and (model := skeleton(kind, model_class[0], math.inf)) is not None:
            yield type(model).__name__, language_share(model)


def published_models(files: list[str]) -> Iterator[tuple[str, float | str]]:
    for file in files:
        settings = without_quantization(json.loads(Path(file).read_bytes()))
        kind = settings.pop("model_type", "")
        if (model := skeleton(kind, None, math.inf, settings)) is None:
            print(f"{file}: transformers does not build it")
        else:
            yield file, language_share(model)


def language_share(model: Any) -> float | str:
    weights = headers_of({name: each.tensor for name, each in saved_tensors(model).items()})
    return quantized_share(weights, saved_config(model), FOR_LANGUAGE)


def denoiser_skeletons() -> Iterator[Any]:
    for name in dir(diffusers.models):
        if any(word in name for word in ("Transformer", "UNet", "DiT")) and "Vae" not in name:
            model = None
            with contextlib.suppress(Exception), without_weights():
                model = getattr(diffusers, name)()
            if model is not None:
                yield model


def denoiser_share(model: Any) -> float | str:
    config = {"_class_name": type(model).__name__}
    return quantized_share(headers_of(model.state_dict()), config, FOR_DENOISERS)


def report(title: str, results: list[tuple[str, float | str]]) -> None:
    shares = [share for _, share in results if isinstance(share, float)]
    for name, share in results:
        if isinstance(share, str) or share < 0.9:
            print(f"{name}: {share if isinstance(share, str) else format(share, '.0%')}")
    print(
        f"{title}: {len(results)} built, {len(results) - len(shares)} refused, "
        f"{sum(share >= 0.9 for share in shares)} at nine tenths or more; least {min(shares):.0%}"
    )


def main(files: list[str]) -> None:
    if files:
        report("published", list(published_models(files)))
        return
    report("transformers", list(language_models()))
    denoisers = denoiser_skeletons()
    report("diffusers", [(type(model).__name__, denoiser_share(model)) for model in denoisers])


if __name__ == "__main__":
    main(sys.argv[1:])
