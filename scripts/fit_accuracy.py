"""The KL of --fit beside nearest rounding and llm-compressor: fit_accuracy.py MODEL FOLDER [ONLY].

It needs a GPU. Each result is kept in FOLDER, and is not measured again while it is there. ONLY is
a regex for the runs to make.
"""

import argparse
import inspect
import json
import math
import multiprocessing
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from safetensors.torch import load_file, save_file

import fp8conv
from fp8conv.checkpoint.source import Checkpoint
from fp8conv.dialects.reading import Opened, read_sound_contents
from fp8conv.model.layered import LayeredModel
from fp8conv.model.libraries import running
from fp8conv.model.logits import compare_outputs
from fp8conv.model.reader import WeightReader, choose_device
from fp8conv.model.sampling import sample_windows
from fp8conv.model.text import TextOptions, built_in_documents

TOKENS, FEW_TOKENS, SCORED_TOKENS, SEEDS, PROCESSES = 131_072, 4096, 32_768, 3, 8
NVFP4 = {"dtype": "e2m1", "group": [1, 16], "scale": "e4m3"}
MXFP4 = {"dtype": "e2m1", "group": [1, 32], "scale": "e8m0", "scale_rounding": "even"}
IMATRIX = "nvfp4_expanded_imatrix"
# For each format: our recipe without any search, and the best setting that was found for the peer.
FORMATS: dict[str, tuple[dict[str, Any], list[str]]] = {
    "nvfp4": ({"scheme": NVFP4, "activations": "none"}, ["NVFP4A16", IMATRIX, "AWQ"]),
    "nvfp4-w4a4": ({"scheme": NVFP4, "activations": "static"}, ["NVFP4", IMATRIX]),
    "mxfp4": ({"scheme": MXFP4, "activations": "none"}, ["MXFP4A16"]),
    "int8": ({"scheme": {"dtype": "int8"}}, ["W8A8", "", "SmoothQuant"]),
    "mxfp8": ({"scheme": {"group": [1, 32], "scale": "e8m0"}}, ["MXFP8"]),
    "fp8-channel": ({}, ["FP8_DYNAMIC"]),
    "fp8-weights": ({"activations": "none"}, ["FP8A16"]),
}
RUNS = ["peer", "nearest", "few", *(f"seed{seed}" for seed in range(SEEDS))]


def write_lines(path: Path, records: list[dict[str, Any]]) -> None:
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def write_texts(model: Path, folder: Path) -> None:
    """The model's own text to fit on, and three other kinds to score on."""
    (folder / "reference.txt").write_text("\n".join(topics.values()))
    (folder / "code.txt").write_text(inspect.getsource(argparse))
    prose = [{"text": each.text} for each in built_in_documents() if each.text]
    write_lines(folder / "prose.jsonl", list(prose))
    source, reader = opened(model), WeightReader(choose_device("auto"), remote=False)
    with running(source.checkpoint):
        layered = LayeredModel(*source, reader, torch.bfloat16)
        for seed in range(SEEDS):
            if not (path := folder / f"own{seed}.jsonl").exists():
                write_lines(path, [{"input_ids": w} for w in sample_windows(layered, TOKENS, seed)])
    reader.close()


def write_float32(model: Path, copy: Path) -> None:
    shutil.copytree(model, copy, dirs_exist_ok=True)
    for file in copy.glob("*.safetensors"):
        save_file({name: x.float() for name, x in load_file(model / file.name).items()}, file)


def convert(model: Path, folder: Path, name: str, run: str, out: Path) -> None:
    (recipe, peer), seed = FORMATS[name], run.removeprefix("seed") if "seed" in run else "0"
    text = folder / f"own{seed}.jsonl"
    if run == "peer":
        command = [sys.executable, Path(__file__).parent / "bench/gptq.py", model, out, text, *peer]
        with (folder / f"{name}-peer.log").open("w") as log:
            subprocess.run(list(map(str, command)), check=True, stdout=log, stderr=log)
        return
    fit = run != "nearest"
    if fit and recipe.get("scheme") == NVFP4:
        recipe = recipe | {"scheme": NVFP4 | {"search": True}}
    (file := out.with_suffix(".yaml")).write_text(json.dumps(recipe))
    reads_text = fit or recipe.get("activations") == "static"
    tokens = FEW_TOKENS if run == "few" else None
    fp8conv.quantize(
        model, out, file, fit=fit, text=text if reads_text else None, tokens=tokens, sync=False
    )


def opened(path: Path) -> Opened:
    checkpoint = Checkpoint(path)
    return Opened(checkpoint, read_sound_contents(checkpoint))


def measure(model: Path, folder: Path, name: str, run: str) -> None:
    """The source's type decides what the models are run in. bf16 adds an error of its own."""
    files = [folder / file for file in ("reference.txt", "code.txt", "prose.jsonl")]
    text, kls = TextOptions.checked(files, SCORED_TOKENS), {}
    with tempfile.TemporaryDirectory() as scratch:
        convert(model, folder, name, run, Path(scratch) / "out")
        out = opened(Path(scratch) / "out")
        for dtype, source in {"float32": folder / "float32", "bf16": model}.items():
            found = compare_outputs(opened(source), out, set(), text, "auto", None, ranks=False)
            kls[dtype] = found.logits.kl
    (folder / f"{name}-{run}.kl").write_text(json.dumps(kls))
    print(f"{name} {run}: {kls}", flush=True)


def print_table(folder: Path, dtype: str) -> None:
    print(f"| In {dtype} | KL of nearest | `--fit` | With 4,096 tokens | llm-compressor |")
    for name in FORMATS:
        files = {run: folder / f"{name}-{run}.kl" for run in RUNS}
        kls = {
            run: json.loads(file.read_text())[dtype] if file.exists() else math.nan
            for run, file in files.items()
        }
        mean = statistics.mean(kl for run, kl in kls.items() if "seed" in run)
        ratios = (f"{kl / kls['nearest']:.3f}" for kl in (mean, kls["few"], kls["peer"]))
        print(f"| {name} | {kls['nearest']:.4f} | {' | '.join(ratios)} |")


def main(model: str, results: str, only: str = "") -> None:
    folder = Path(results)
    folder.mkdir(exist_ok=True)
    write_texts(Path(model), folder)
    write_float32(Path(model), folder / "float32")
    cases = [(name, run) for run in RUNS for name in FORMATS if re.search(only, f"{name}-{run}")]
    cases = [(name, run) for name, run in cases if not (folder / f"{name}-{run}.kl").exists()]
    for is_peer in (False, True):  # Both kinds at once run out of GPU memory.
        chosen = [(Path(model), folder, *case) for case in cases if (case[1] == "peer") == is_peer]
        with multiprocessing.get_context("spawn").Pool(PROCESSES) as pool:
            pool.starmap(measure, chosen, chunksize=1)
    for dtype in ("float32", "bf16"):
        print_table(folder, dtype)


if __name__ == "__main__":
    main(*sys.argv[1:])
