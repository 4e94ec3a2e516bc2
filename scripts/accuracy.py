"""Holds verify --logits against what it predicts: accuracy.py MODEL [TOKENS].

It prints the KL of each built-in recipe, what keeping the layers that rank worst gains and, on a
GPU with FP8 tensor cores, the KL that those give.
"""

import json
import random
import statistics
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from safetensors.torch import load_file

import fp8conv
from fp8conv.model.results import LayerHarm, Logits

BUILT_IN = ["fp8-channel", "fp8-tensor", "mxfp8", "int8", "int8-weight-only"]
RANKED: dict[str, dict[str, Any]] = {
    "fp8-channel": {},
    "static INT8": {"scheme": {"dtype": "int8"}, "activations": "static"},
}
KEPT, DRAWS, WIDTH, CALIBRATION_TOKENS = 10, 5, 512, 4096


class Trials:
    def __init__(self, model: Path, folder: Path, tokens: int) -> None:
        self.model, self.folder, self.tokens = model, folder, tokens
        # Python's language reference is at hand everywhere, and is not the built-in text.
        tokenizer = transformers.AutoTokenizer.from_pretrained(model)
        ids = tokenizer("\n".join(topics.values()), verbose=False).input_ids
        self.other_rows = torch.tensor(ids[:tokens]).view(-1, WIDTH)
        self.other_text = self._write_ids("other.jsonl", self.other_rows)
        last = torch.tensor(ids[-CALIBRATION_TOKENS:]).view(-1, WIDTH)
        self.calibration = self._write_ids("calibration.jsonl", last)

    def _write_ids(self, name: str, rows: torch.Tensor) -> Path:
        lines = [json.dumps({"input_ids": row}) for row in rows.tolist()]
        (self.folder / name).write_text("\n".join(lines))
        return self.folder / name

    def measure(self, recipe: str | dict[str, Any], text: Path | None) -> Logits:
        calibration = None
        if isinstance(recipe, dict):
            calibration = self.calibration if recipe.get("activations") == "static" else None
            (self.folder / "recipe.yaml").write_text(json.dumps(recipe))
            recipe = str(self.folder / "recipe.yaml")
        out = self.folder / "out"
        fp8conv.quantize(self.model, out, recipe, text=calibration, overwrite=True, sync=False)
        logits = fp8conv.verify(out, self.model, logits=True, text=text, tokens=self.tokens).logits
        assert logits
        return logits

    def kl_when_keeping(self, recipe: dict[str, Any], layers: list[LayerHarm]) -> float:
        rules = [{"match": pattern, "keep": True} for layer in layers for pattern in layer.keep]
        return self.measure(recipe | {"rules": rules}, self.other_text).kl


def random_like(worst: list[LayerHarm], layers: list[LayerHarm], seed: int) -> list[LayerHarm]:
    left, chosen = random.Random(seed).sample(layers, len(layers)), []
    for layer in worst:
        chosen.append(next(each for each in left if each.keep_bytes == layer.keep_bytes))
        left.remove(chosen[-1])
    return chosen


def compare_ranking(trials: Trials, name: str, recipe: dict[str, Any]) -> None:
    layers = trials.measure(recipe, text=None).layers
    base, worst = trials.kl_when_keeping(recipe, []), layers[:KEPT]
    ranked = trials.kl_when_keeping(recipe, worst)
    drawn = statistics.mean(
        trials.kl_when_keeping(recipe, random_like(worst, layers, seed)) for seed in range(DRAWS)
    )
    print(
        f"{name}: KL {base:.4f}; {ranked:.4f} keeping the worst {KEPT}; {drawn:.4f} keeping random "
        f"ones; {(base - ranked) / (base - drawn):.1f}x the gain"
    )


class TensorCoreLinear(torch.nn.Module):
    """What an engine runs for fp8-channel: a scale for each token, and an FP8 product."""

    def __init__(self, codes: torch.Tensor, scales: torch.Tensor) -> None:
        super().__init__()
        self.codes, self.scales = codes, scales.float()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        rows = x.flatten(0, -2).float()
        scales = (rows.abs().amax(1, keepdim=True) / 448).clamp(min=1e-30)
        codes = (rows / scales).clamp(-448, 448).to(torch.float8_e4m3fn)
        product = torch._scaled_mm(codes, self.codes.T, scales, self.scales.T, out_dtype=x.dtype)
        return product.view(*x.shape[:-1], -1)


def compare_tensor_cores(trials: Trials) -> None:
    reported = trials.measure("fp8-channel", trials.other_text).kl
    tensors = load_file(trials.folder / "out" / "model.safetensors", device="cuda")
    source, quantized = (
        transformers.AutoModelForCausalLM.from_pretrained(trials.model).cuda() for _ in range(2)
    )
    for name, scales in tensors.items():
        if name.endswith(".weight_scale"):
            module = name.removesuffix(".weight_scale")
            quantized.set_submodule(module, TensorCoreLinear(tensors[f"{module}.weight"], scales))
    kls = []
    with torch.no_grad():
        for row in trials.other_rows.cuda().split(1):
            p, q = (
                each(row).logits[0, :-1].float().log_softmax(-1) for each in (source, quantized)
            )
            kls.append((p.exp() * (p - q)).sum(-1).mean().item())
    print(f"tensor cores: KL {statistics.mean(kls):.4f}; --logits reports {reported:.4f}")


def main(model: str, tokens: str = "16384") -> None:
    with tempfile.TemporaryDirectory() as folder:
        trials = Trials(Path(model), Path(folder), int(tokens))
        if torch.cuda.is_available():
            compare_tensor_cores(trials)
        for name, recipe in RANKED.items():
            compare_ranking(trials, name, recipe)
        for name in BUILT_IN:
            logits = trials.measure(name, text=None)
            print(
                f"{name}: KL {logits.kl:.4f}, top-1 {logits.top1:.1%}, perplexity "
                f"{logits.perplexity:.2f} against {logits.source_perplexity:.2f}"
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
