"""Small checkpoints, written and read back by the safetensors library."""

import json
import subprocess
import sys
import zlib
from pathlib import Path

import synthetic
import yaml
from safetensors.torch import load_file, save_file
from tensors import weights

COMMAND = [sys.executable, "-P", "-m", "fp8conv"]
LLAMA = synthetic.llama(layers=2, hidden=256, width=384, vocab=320) | {
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 128,
}
# For tensors that are not a whole model: it gives no sizes that verify could hold them against.
SHAPELESS = {key: LLAMA[key] for key in ("architectures", "model_type", "dtype")}
MOE = LLAMA | {"model_type": "qwen3_moe", "num_experts": 3, "intermediate_size": 128}
STACKED = MOE | {"model_type": "llama4_text"}
Q, K, V = (f"model.layers.0.self_attn.{x}_proj.weight" for x in "qkv")
UP, DOWN = (f"model.layers.1.mlp.{x}_proj.weight" for x in ("up", "down"))


def random_tensors(shapes, seed=0):
    """Each of a size of its own, so that no two have the same scales."""
    seeds = {name: zlib.crc32(name.encode()) + seed for name in shapes}
    return {n: weights(*s, seed=seeds[n]) * (1 + seeds[n] % 50 / 10) for n, s in shapes.items()}


def model_tensors(config=LLAMA, seed=0):
    return random_tensors(dict(synthetic.decoder(config, stacked=config is STACKED)), seed)


def save(folder, tensors=None, config=LLAMA, shards=1):
    """Tensors are dealt to the shards in turn, which parts q from k and weights from scales."""
    folder, tensors = Path(folder), model_tensors(config) if tensors is None else tensors
    folder.mkdir(parents=True, exist_ok=True)
    if config is not None:
        write_json(folder / "config.json", config)
    if shards == 1:
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        return folder
    files = {
        n: f"model-{i % shards + 1:05}-of-{shards:05}.safetensors" for i, n in enumerate(tensors)
    }
    for file in set(files.values()):
        save_file({n: t for n, t in tensors.items() if files[n] == file}, folder / file)
    write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": files})
    return folder


def load(path):
    files = sorted(path.glob("*.safetensors")) if path.is_dir() else [path]
    return {name: t.clone() for file in files for name, t in load_file(file).items()}


def read_json(path):
    return json.loads(path.read_bytes())


def write_json(path, value):
    path.write_text(json.dumps(value))


def quantization_config(folder):
    return read_json(folder / "config.json")["quantization_config"]


def recipe_file(folder, **fields):
    path = folder / f"recipe-{zlib.crc32(repr(fields).encode())}.yaml"
    path.write_text(yaml.safe_dump(json.loads(json.dumps(fields, default=str))))
    return path


def snapshot(folder, manifest=False):
    """The bytes of every file. Error figures may differ in the last digit between devices."""
    files = (path for path in sorted(folder.rglob("*")) if path.is_file())
    return {
        str(path.relative_to(folder)): path.read_bytes()
        for path in files
        if manifest or not path.name.endswith("fp8conv-manifest.json")
    }


def flip_bit(folder, name, byte=0, bit=0):
    """Damage one tensor in place."""
    for file in folder.glob("*.safetensors"):
        data = bytearray(file.read_bytes())
        length = int.from_bytes(data[:8], "little")
        if entry := json.loads(data[8 : 8 + length]).get(name):
            data[8 + length + entry["data_offsets"][0] + byte] ^= 1 << bit
            file.write_bytes(data)
            return
    raise KeyError(name)


def run(*arguments, **options):
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=240, **options)
