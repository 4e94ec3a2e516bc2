"""Every command, built-in recipe and kind of source, from the command line and from Python.

The models have shapes that no code was tuned to. Python's time is that of the call alone, in a
process that has made the earlier calls too.
"""

import json
import random
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import fp8conv
from bench.commands import FP8CONV, Bench, Record
from fp8conv.recipes.recipe import built_in_recipes

SIZES = {"cpu": ("300mb", "2gb"), "cuda": ("300mb", "15gb")}
TOKENS = {"cpu": 512, "cuda": 16384}


class Call(NamedTuple):
    work: str
    command: str
    paths: list[Path]
    options: dict[str, Any]

    def command_line(self) -> list[Any]:
        line: list[Any] = [*FP8CONV, self.command, *self.paths]
        for name, value in self.options.items():
            flag = f"--{name.replace('_', '-')}"
            line += (
                {True: [flag], False: [f"--no-{name}"]}[value]
                if isinstance(value, bool)
                else [flag, value]
            )
        return line


def conversions(bench: Bench, size: str) -> Iterator[Call]:
    dense, out = f"qwen-{size}", bench.out
    common = {"device": bench.device, "sync": False}
    for recipe in built_in_recipes():
        kind = f"olmoe-{size.replace('15', '13')}" if recipe == "nvfp4-experts" else dense
        is_one_file = recipe.startswith(("comfyui", "diffusers"))
        paths = [bench.model(kind), out / "model.safetensors" if is_one_file else out]
        yield Call(f"`{recipe}`", "quantize", paths, common | {"recipe": recipe})
        if kind != dense:
            bench.drop(kind)
    source = bench.model(dense)
    yield Call(
        "`--adapter`", "quantize", [source, out], common | {"adapter": bench.model(f"{dense}+lora")}
    )
    yield Call("`--card`", "quantize", [source, out], common | {"card": True})
    for form in ("bin", "cast", "bitsandbytes", "gptq"):
        yield Call(f"From {form}", "quantize", [bench.model(f"{dense}+{form}"), out], common)
        bench.drop(f"{dense}+{form}")
    for recipe in ("fp8-block", "nvfp4", "mxfp4"):
        yield Call(f"From `{recipe}`", "quantize", [bench.quantized(dense, recipe), out], common)
        bench.drop(f"{dense}-{recipe}")


def other_commands(bench: Bench, size: str) -> Iterator[Call]:
    source, fp8 = bench.model(f"qwen-{size}"), bench.quantized(f"qwen-{size}", "fp8-channel")
    out, device = bench.out, {"device": bench.device}
    yield Call("`--dry-run`", "quantize", [source, out], {"dry_run": True})
    yield Call("`inspect`", "inspect", [fp8], {})
    yield Call("`dequantize`", "dequantize", [fp8, out], device | {"sync": False})
    yield Call("`verify`", "verify", [fp8], device)
    yield Call("`verify --source`", "verify", [fp8], device | {"source": source})
    text = device | {"text": token_file(bench)}
    yield Call("`calibrate`", "calibrate", [source, out / "scales.safetensors"], text)
    gates = {"max_kl": 99, "min_top1": 0, "max_perplexity_ratio": 99}  # The weights are random.
    yield Call(
        "`verify --logits`", "verify", [fp8], text | gates | {"source": source, "logits": True}
    )


def token_file(bench: Bench) -> Path:
    tokens = random.Random(0)
    rows = [tokens.choices(range(16000), k=512) for _ in range(TOKENS[bench.device] // 512)]
    path = bench.scratch / "tokens.jsonl"
    path.write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows))
    return path


def run(bench: Bench) -> Iterator[Record]:
    for size in SIZES[bench.device]:
        for calls in (conversions, other_commands):
            for call in calls(bench, size):
                if bench.wanted(f"{size} {call.work}"):
                    yield {"work": call.work, "size": size} | time_call(bench, call)
        bench.drop(f"qwen-{size}")


def time_call(bench: Bench, call: Call) -> Record:
    """The best of a few runs, as the system is slow to give out memory that it has not yet used."""
    on_command_line, in_python = list[float](), list[float]()
    for _ in range(1 if "text" in call.options else bench.repeats):
        bench.clear_output()
        start = time.perf_counter()
        getattr(fp8conv, call.command)(*call.paths, **call.options)
        in_python.append(time.perf_counter() - start)
        on_command_line.append(bench.once(call.command_line(), reads=[])[0])
    return {"command line": round(min(on_command_line), 2), "Python": round(min(in_python), 2)}
