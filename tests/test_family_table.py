"""families.yaml against the real module types of every architecture in transformers."""

import contextlib
import re

import pytest
import torch
from architectures import MODEL_TYPES, headers_of, saved_config, saved_tensors, skeleton
from compressed_tensors.utils import is_match
from engine_tables import against_transformers

from fp8conv import InputError
from fp8conv.architectures.families import Family
from fp8conv.architectures.names import fold
from fp8conv.architectures.structure import Structure
from fp8conv.dialects import TARGETS
from fp8conv.plan.layers import layers_of
from fp8conv.plan.selection import select
from fp8conv.recipes.recipe import Recipe, Rule

TARGET = TARGETS["compressed-tensors"]
PARTS = 8


def faults(model):
    """What would go wrong with our default conversion, also when a rule keeps its first layer;
    None if we refuse it."""
    saved, family = saved_tensors(model), Family(saved_config(model))
    weights = headers_of({name: each.tensor for name, each in saved.items()})
    found = [problem.text for problem in Structure(weights, family).problems()]
    found += against_transformers(model, saved)
    try:
        decisions = select(weights, family, Recipe(), TARGET)
    except InputError as error:
        assert re.search("nothing to quantize|would stay unquantized", str(error))
        return found or None
    found += loading_faults(model, saved, family, decisions, Recipe())
    first = next(decision.module for decision in decisions if decision.scheme)
    if layer := re.match(r"(.*?\.)?\d+\.", first):
        recipe = Recipe(rules=(Rule(f"{layer[0]}**", keep=True),))
        with contextlib.suppress(InputError):  # It may be the only layer.
            found += loading_faults(
                model, saved, family, select(weights, family, recipe, TARGET), recipe
            )
    return sorted(set(map(fold, found)))


def loading_faults(model, saved, family, decisions, recipe):
    modules, quantized = dict(model.named_modules(remove_duplicate=False)), set()
    for decision in decisions:
        if decision.scheme and not decision.is_stack:
            name = (saved[decision.weight.name].name_in_memory or "").removesuffix(".weight")
            quantized.add(name)
            kind = type(modules[name])
            if name and kind is not torch.nn.Linear and kind.__name__ != "FalconLinear":
                yield f"{decision.module} is a {kind.__name__}"
    layers = layers_of(decisions, family, has_modules_json=False)
    if TARGET.refusal_for_transformers(layers):
        return
    ignore = TARGET.quantization_config(layers)["ignore"]
    exact, patterns = set(ignore), [entry for entry in ignore if entry.startswith("re:")]
    for name, module in modules.items():
        if isinstance(module, torch.nn.Linear) and ".experts." not in name:
            ignored = name in exact or is_match(name, module, patterns)
            if ignored == (name in quantized):
                yield f"{name} is {'quantized but' if ignored else 'kept but not'} ignored"


@pytest.mark.parametrize("part", range(PARTS))
def test_only_linear_layers_are_quantized_and_all_other_ones_are_ignored(part, monkeypatch):
    monkeypatch.setattr(re, "_MAXCACHE", 100_000)  # transformers compiles each tensor's name.
    models = ((kind, skeleton(kind)) for kind in MODEL_TYPES[part::PARTS])
    results = {kind: faults(model) for kind, model in models if model is not None}
    assert sum(found is not None for found in results.values()) > 40
    failures = [f"{kind}: {fault}" for kind, found in results.items() for fault in found or ()]
    assert not failures, "\n".join(failures)
