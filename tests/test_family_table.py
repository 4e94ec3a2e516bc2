"""families.yaml against the real module types of every architecture in transformers."""

import pytest
import torch
from architectures import MODEL_TYPES, saved_tensors, skeleton
from compressed_tensors.utils import is_match

from fp8conv import InputError
from fp8conv.checkpoint.header import Tensor
from fp8conv.checkpoint.weights import Weight
from fp8conv.planning.families import Family, fold
from fp8conv.planning.quantize import layers_of
from fp8conv.planning.selection import select
from fp8conv.recipe import Recipe
from fp8conv.targets import TARGETS

TARGET = TARGETS["compressed-tensors"]
PARTS = 8


def faults(model):
    """What would go wrong when transformers loads our default conversion; None if we refuse it."""
    saved, modules = saved_tensors(model), dict(model.named_modules(remove_duplicate=False))
    family, weights = Family(model.config.to_dict()), {}
    for name, (tensor, _) in saved.items():
        shape = tuple(tensor.shape)
        weights[name] = Weight(name, shape, Tensor(name, "BF16", shape, None, 0, tensor.numel()))
    try:
        choices = select(weights, family, Recipe(), TARGET)
    except InputError as error:
        assert "nothing to quantize" in str(error)
        return None
    found, quantized = [], set()
    for choice in choices:
        if choice.scheme and not choice.stack:
            name = (saved[choice.weight.name][1] or "").removesuffix(".weight")
            quantized.add(name)
            kind = type(modules[name])
            if not name and ".experts." not in choice.module:
                found.append(f"{choice.module} is split or merged on loading")
            elif name and kind is not torch.nn.Linear and kind.__name__ != "FalconLinear":
                found.append(f"{choice.module} is a {kind.__name__}")
    split = any(choice.stack and choice.scheme for choice in choices)
    ignore = TARGET.config(layers_of(choices, family, Recipe(), split))["ignore"]
    exact, patterns = set(ignore), [entry for entry in ignore if entry.startswith("re:")]
    for name, module in modules.items():
        if isinstance(module, torch.nn.Linear) and ".experts." not in name:
            ignored = name in exact or is_match(name, module, patterns)
            if ignored == (name in quantized):
                found.append(f"{name} is {'quantized but' if ignored else 'kept but not'} ignored")
    return sorted(set(map(fold, found)))


@pytest.mark.parametrize("part", range(PARTS))
def test_only_linear_layers_are_quantized_and_all_other_ones_are_ignored(part, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    models = ((kind, skeleton(kind)) for kind in MODEL_TYPES[part::PARTS])
    results = {kind: faults(model) for kind, model in models if model is not None}
    assert sum(found is not None for found in results.values()) > 40
    assert {kind: found for kind, found in results.items() if found} == {}
