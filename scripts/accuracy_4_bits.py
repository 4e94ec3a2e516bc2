"""The error of 4-bit weights, ours beside llm-compressor's: accuracy_4_bits.py MODEL [TOKENS]."""

import json
import sys
import tempfile
from pathlib import Path

from bench import peers

import fp8conv

UNSEARCHED = {"scheme": {"dtype": "e2m1", "group": [1, 16], "scale": "e4m3"}, "activations": "none"}


def report(name: str, model: Path, out: Path, tokens: int) -> None:
    """The squared error is the mean over the weights, each as a share of its own sum of squares."""
    verdict = fp8conv.verify(out, model, logits=True, tokens=tokens)
    sqnrs = [t.error.sqnr for t in verdict.tensors.values() if t.error and t.error.sqnr]
    error, logits = sum(10 ** (-sqnr / 10) for sqnr in sqnrs) / len(sqnrs), verdict.logits
    assert logits
    print(
        f"{name}: squared error {error:.3%}, KL {logits.kl:.3f}, top-1 {logits.top1:.1%}, "
        f"perplexity {logits.perplexity:.2f}, problems {len(verdict.problems)}",
        flush=True,
    )


def main(model: str, tokens: str = "16384") -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "unsearched").write_text(json.dumps(UNSEARCHED))
        for number, recipe in enumerate(["nvfp4", str(folder / "unsearched"), "mxfp4"]):
            fp8conv.quantize(model, folder / str(number), recipe, sync=False)
            report(Path(recipe).name, Path(model), folder / str(number), int(tokens))
        for observer in ("memoryless_mse", peers.NO_SEARCH):  # The first is its default.
            out = folder / f"peer-{observer}"
            peers.quantize(model, str(out), "NVFP4A16", "cpu", observer)
            report(f"llm-compressor's NVFP4A16 {observer}", Path(model), out, int(tokens))


if __name__ == "__main__":
    main(*sys.argv[1:])
