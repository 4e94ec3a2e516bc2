"""The bytes of every kind of output, against recorded hashes.

A change that is meant to alter them is recorded by running this file as a script, and belongs in
CHANGELOG.md.
"""

import hashlib
import json
import math
import tempfile
from pathlib import Path

import pytest
import synthetic
import torch
from checkpoints import LLAMA, MOE, STACKED, read_json, recipe_file, save, snapshot
from safetensors.torch import save_file

import fp8conv

RECORD = Path(__file__).with_name("data") / "output-hashes.json"
ONE_FILE = ["comfyui-fp8", "comfyui-mxfp8", "diffusers-fp8", "diffusers-mxfp8", "comfyui-nvfp4"]
BUILT_IN = ["fp8-channel", "fp8-tensor", "fp8-block", "fp8-block-ue8m0", "mxfp8", "int8"]
BUILT_IN += ["int8-weight-only", "mxfp8-swizzled", "nvfp4", "mxfp4", *ONE_FILE]
SOURCES = ["dense", "experts", "stacked", "requantized"]
MX = {"group": [1, 32], "scale": "e8m0"}
SIDE = "side.safetensors"
CUSTOM = {
    "fake": {"output": "fake", "scheme": {"group": [128, 128]}},
    "fake-tensor": {"output": "fake", "scheme": {"group": "tensor"}},
    "scales": {"output": "scales", "scheme": MX},
    "column": {"target": "raw", "scheme": {"dtype": "e5m2", "group": "column", "alignment": 48}},
    "fixed": {"scheme": {"dtype": "int8", "scale_from": 0.01, "ties": "away", "bounds": [-9, 99]}},
}
DENSE_ONLY = {
    "columnwise": {"target": "raw", "scheme": MX | {"group": [32, 1], "scale_layout": "8x4"}},
    "both-ways": {"target": "raw", "scheme": MX | {"also_columnwise": True}},
    "smoothed": {"target": "raw", "scheme": {"group": "tensor", "smoothing": SIDE}},
    "fake-smoothed": {"target": "raw", "output": "fake", "scheme": {"smoothing": SIDE}},
    "given": {"scheme": {"scale_from": SIDE}, "activations": {"static": SIDE}},
}
CASES = [f"{source} {recipe}" for source in SOURCES for recipe in [*BUILT_IN, *CUSTOM]]
CASES += [f"{source} {recipe}" for source in ("dense", "requantized") for recipe in DENSE_ONLY]


def values(name, *shape):
    """From a hash, since torch's random numbers may differ between releases."""
    data = bytearray(hashlib.shake_128(name.encode()).digest(2 * math.prod(shape)))
    pairs = torch.frombuffer(data, dtype=torch.int8).float().reshape(*shape, 2)
    return (pairs[..., 0] * pairs[..., 1] / 2**14).bfloat16()


def make_source(folder, kind):
    config = {"experts": MOE, "stacked": STACKED}.get(kind, LLAMA)
    shapes = dict(synthetic.decoder(config, stacked=config is STACKED))
    source = save(folder / "in", {n: values(n, *s) for n, s in shapes.items()}, config, shards=2)
    side = {}
    for name, shape in shapes.items():
        module = name.removesuffix(".weight")
        sizes = {
            "shift": shape[-1],
            "smooth": shape[-1],
            "weight_scale": shape[0],
            "input_scale": 1,
        }
        for leaf, size in sizes.items():
            side[f"{module}.{leaf}"] = values(module + leaf, size).abs() + 2**-8
    save_file(side, folder / SIDE)
    if kind != "requantized":
        return source
    fp8conv.quantize(source, folder / "fp8", "fp8-block", sync=False)
    return folder / "fp8"


def digest(folder):
    """Of the files, and of what the manifest says about each tensor but for its error."""
    files = {name: hashlib.sha256(data).hexdigest() for name, data in snapshot(folder).items()}
    entries = read_json(next(folder.glob("*fp8conv-manifest.json")))["tensors"]
    for entry in entries.values():
        entry.pop("error", None)
    text = json.dumps([files, entries], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def hashes(folder, case, device="cpu"):
    """That of the output and, if it has codes, that of its dequantized form."""
    kind, name = case.split()
    source, fields = make_source(folder, kind), (CUSTOM | DENSE_ONLY).get(name, {})
    recipe = recipe_file(folder, **fields) if fields else name
    options = {"sync": False, "device": device}
    file = "model.safetensors" if name in ONE_FILE else ""
    if not file:
        options["max_shard_size"] = "500kB"
    fp8conv.quantize(source, folder / "out" / file, recipe, **options)
    assert fp8conv.verify(folder / "out" / file, source, device=device).problems == []
    if "output" in fields:
        return [digest(folder / "out")]
    fp8conv.dequantize(folder / "out" / file, folder / "back" / file, **options)
    return [digest(folder / "out"), digest(folder / "back")]


@pytest.mark.parametrize("case", CASES)
def test_the_bytes_are_as_recorded(tmp_path, case, device):
    assert hashes(tmp_path, case, device) == read_json(RECORD)[case]


@pytest.mark.parametrize("case", [c for c in CASES if c.split()[1] not in BUILT_IN[3:]])
def test_small_stripes_give_the_same_bytes(tmp_path, case, device, small_stripes):
    assert hashes(tmp_path, case, device) == read_json(RECORD)[case]


if __name__ == "__main__":
    lines = []
    for case in CASES:
        with tempfile.TemporaryDirectory() as scratch:
            lines.append(f"{json.dumps(case)}: {json.dumps(hashes(Path(scratch), case))}")
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")
