"""Times --fit on large random models, on a GPU: fit_speed.py TOKENIZER FOLDER [CASE]...

TOKENIZER is the folder of any small model. FOLDER needs 60 GB. A layer's time is the difference
between a model of three layers and one of one, halved. Cases that start with `peer-` time
llm-compressor's GPTQ instead.
"""

import json
import random
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

import large_models
import synthetic
from bench.commands import FP8CONV, run_once

WINDOW = 2048


def write_qwen(layers: int, folder: Path) -> None:
    config = synthetic.moe(layers) | {"num_experts_per_tok": 8, "head_dim": 128}
    config |= {"num_key_value_heads": 4, "norm_topk_prob": True}
    attentions = (f"model.layers.{number}.self_attn" for number in range(layers))
    norms = [(f"{each}.{letter}_norm.weight", (128,)) for each in attentions for letter in "qk"]
    synthetic.write(folder, config, iter([*synthetic.decoder(config), *norms]), shards=4)


def write_deepseek(layers: int, folder: Path) -> None:
    config = large_models.DEEPSEEK | {"num_hidden_layers": layers}
    synthetic.write(folder, config, large_models.deepseek_shapes(layers), shards=8)


# For each: how to write the model, its numbers of layers, and how many windows of tokens it gets.
CASES: dict[str, tuple[Callable[[int, Path], None], tuple[int, ...], int]] = {
    "llama-layer": (large_models.write_llama, (1, 3), 512),
    "qwen-layer": (write_qwen, (1, 3), 128),
    "llama-whole": (large_models.write_llama, (32,), 128),
    "deepseek": (write_deepseek, (1,), 128),
}


def write_tokens(path: Path, windows: int) -> None:
    rows = (random.Random(seed).choices(range(100_000), k=WINDOW) for seed in range(windows))
    path.write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows))


def time_fit(folder: Path, windows: int, is_peer: bool) -> float:
    source, out, ids = folder / "source", folder / "out", folder / "ids.jsonl"
    if is_peer:
        peer = Path(__file__).parent / "bench/gptq.py"
        command = [sys.executable, peer, source, "-", ids, "FP8_DYNAMIC"]
    else:
        command = [*FP8CONV, "quantize", source, out, "--fit", "--text", ids, "--no-sync"]
        command += ["--tokens", str(windows * WINDOW)]
        print("  ", large_models.peak_gpu_memory(lambda: run_once(command)))
        print("  ", json.loads((out / "fp8conv-manifest.json").read_bytes())["fit"])
        shutil.rmtree(out)
    seconds, host_memory = run_once(command)
    print(f"   {seconds:.1f} s, {host_memory:.2f} GB of host memory", flush=True)
    shutil.rmtree(out, ignore_errors=True)
    return seconds


def main(tokenizer: str, scratch: str, *cases: str) -> None:
    folder = Path(scratch)
    for case in cases or [*CASES, "peer-llama-layer", "peer-qwen-layer"]:
        write, depths, windows = CASES[case.removeprefix("peer-")]
        write_tokens(folder / "ids.jsonl", windows)
        times = []
        for layers in depths:
            print(f"{case}, {layers} layers:", flush=True)
            write(layers, folder / "source")
            for file in Path(tokenizer).glob("tokenizer*"):
                shutil.copy(file, folder / "source")
            times.append(time_fit(folder, windows, case.startswith("peer-")))
            shutil.rmtree(folder / "source")
        if len(times) == 2:
            print(f"{case}: {(times[1] - times[0]) / 2:.2f} s a layer", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
