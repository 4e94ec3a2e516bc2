"""Adapters that PEFT itself makes, saves and merges."""

import warnings

import peft
import torch
import transformers
from checkpoints import load, read_json
from tiny_models import save_tiny

PROJECTIONS = [f"{x}_proj" for x in ("q", "k", "v", "o", "gate", "up", "down")]
UNTIED, TIED = "MistralForCausalLM", "LlamaForCausalLM"


class Trained:
    """A base, an adapter with random values, and the model that PEFT merges from their files."""

    def __init__(self, folder, name=UNTIED, base=None, vocabulary=None, dtype=None, **settings):
        self.name, self.vocabulary = name, vocabulary
        self.base = base or save_tiny(name, folder / "base")
        self.adapter, self._merged = folder / "lora", folder / "merged"
        settings = {"r": 4, "lora_alpha": 12, "target_modules": ["q_proj", "o_proj"]} | settings
        with warnings.catch_warnings(action="ignore"):
            model = peft.get_peft_model(self._load_base(), peft.LoraConfig(**settings))
            generator = torch.Generator().manual_seed(1)
            for parameter in filter(lambda each: each.requires_grad, model.parameters()):
                parameter.data += 0.03 * torch.randn(parameter.shape, generator=generator)
            (model.to(dtype) if dtype else model).save_pretrained(self.adapter)

    def _load_base(self):
        model = getattr(transformers, self.name).from_pretrained(self.base)
        if self.vocabulary:
            model.resize_token_embeddings(self.vocabulary, mean_resizing=False)
        return model

    def unmerged(self):
        with warnings.catch_warnings(action="ignore"):
            return peft.PeftModel.from_pretrained(self._load_base(), self.adapter).eval()

    @property
    def merged(self):
        if not self._merged.exists():
            with warnings.catch_warnings(action="ignore"):
                self.unmerged().merge_and_unload().save_pretrained(self._merged)
        return self._merged


def differing_share(folder, other):
    """Of the values that are not the same, in two checkpoints with the same tensors."""
    ours, theirs = load(folder), load(other)
    # transformers holds some routers in float32, whatever the checkpoint has.
    theirs = {n: t.to(ours[n].dtype) if ".mlp.gate." in n else t for n, t in theirs.items()}
    assert {n: (t.dtype, t.shape) for n, t in ours.items()} == {
        n: (t.dtype, t.shape) for n, t in theirs.items()
    }
    counts = [(ours[name].double() != theirs[name].double()).sum() for name in ours]
    for name, tensor in ours.items():  # One step of e4m3 is an eighth, and one of bf16 far less.
        if tensor.is_floating_point():
            step = 0.126 if tensor.element_size() == 1 else 0.008
            smallest = 2**-9 if tensor.element_size() == 1 else 1e-7
            torch.testing.assert_close(
                tensor.float(), theirs[name].float(), rtol=step, atol=smallest, msg=name
            )
    return float(sum(counts) / sum(tensor.numel() for tensor in ours.values()))


def assert_same_model(folder, other):
    assert differing_share(folder, other) < 1e-3
    ours, theirs = (read_json(each / "config.json") for each in (folder, other))
    for key in ("vocab_size", "tie_word_embeddings"):
        assert ours.get(key) == theirs.get(key)
