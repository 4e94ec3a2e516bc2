"""Writes checkpoints with real models' shapes and random weights: synthetic.py KIND FOLDER."""

import json
import math
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

Shapes = Iterator[tuple[str, tuple[int, ...]]]
_POOL = (1 << 24) + 1  # Random values, repeated; odd, so that rows never line up.
_ITEM_BYTES = {"BF16": 2, "F16": 2, "F32": 4, "I32": 4, "I8": 1, "F8_E4M3": 1}


def mlp(prefix: str, hidden: int, width: int) -> Shapes:
    yield f"{prefix}.down_proj.weight", (hidden, width)
    yield f"{prefix}.gate_proj.weight", (width, hidden)
    yield f"{prefix}.up_proj.weight", (width, hidden)


def decoder(config: dict[str, Any], stacked: bool = False) -> Shapes:
    hidden, head = config["hidden_size"], config["head_dim"]
    q, kv = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    experts, width = config.get("num_experts", 0), config["intermediate_size"]
    yield "model.embed_tokens.weight", (config["vocab_size"], hidden)
    for i in range(config["num_hidden_layers"]):
        layer = f"model.layers.{i}"
        yield f"{layer}.input_layernorm.weight", (hidden,)
        if not experts:
            yield from mlp(f"{layer}.mlp", hidden, width)
        elif stacked:
            yield f"{layer}.mlp.experts.down_proj", (experts, width, hidden)
            yield f"{layer}.mlp.experts.gate_up_proj", (experts, hidden, 2 * width)
        for expert in range(0 if stacked else experts):
            yield from mlp(f"{layer}.mlp.experts.{expert}", hidden, width)
        if experts:
            yield f"{layer}.mlp.gate.weight", (experts, hidden)
        yield f"{layer}.post_attention_layernorm.weight", (hidden,)
        for name, shape in {
            "k": (kv, hidden),
            "o": (hidden, q),
            "q": (q, hidden),
            "v": (kv, hidden),
        }.items():
            yield f"{layer}.self_attn.{name}_proj.weight", shape
    yield "model.norm.weight", (hidden,)
    yield "lm_head.weight", (config["vocab_size"], hidden)


def llama(
    layers: int = 32, hidden: int = 4096, width: int = 14336, vocab: int = 128256
) -> dict[str, Any]:
    """By default, Llama-3-8B."""
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "dtype": "bfloat16",
        "hidden_size": hidden,
        "intermediate_size": width,
        "num_hidden_layers": layers,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": hidden // 32,
        "vocab_size": vocab,
        "tie_word_embeddings": False,
    }


def moe(
    layers: int = 12,
    experts: int = 128,
    hidden: int = 2048,
    width: int = 768,
    vocab: int = 151936,
    model_type: str = "qwen3_moe",
) -> dict[str, Any]:
    """By default, twelve layers of Qwen3-30B-A3B."""
    own = {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": model_type,
        "num_experts": experts,
    }
    return llama(layers, hidden, width, vocab) | own | {"moe_intermediate_size": width}


def write(
    folder: Path,
    config: dict[str, Any],
    shapes: Shapes,
    shards: int,
    sparse: bool = False,
    dtype_of: Callable[[str], str] = lambda name: "BF16",
) -> None:
    """`sparse` files hold zeros and take no space."""
    tensors = [
        (name, shape, math.prod(shape) * _ITEM_BYTES[dtype_of(name)]) for name, shape in shapes
    ]
    parts: list[list[tuple[str, tuple[int, ...], int]]] = [[] for _ in range(shards)]
    total, done = sum(size for _, _, size in tensors), 0
    for tensor in tensors:
        parts[done * shards // total].append(tensor)
        done += tensor[2]
    parts = [part for part in parts if part]
    names = [f"model-{i + 1:05}-of-{len(parts):05}.safetensors" for i in range(len(parts))]
    pools = {} if sparse else {dtype: _pool(dtype) for dtype in {dtype_of(t[0]) for t in tensors}}

    def write_shard(name: str, part: list[tuple[str, tuple[int, ...], int]]) -> None:
        header, end = {}, 0
        for tensor, shape, size in part:
            offsets = [end, end := end + size]
            header[tensor] = {"dtype": dtype_of(tensor), "shape": shape, "data_offsets": offsets}
        text = json.dumps({"__metadata__": {"format": "pt"}, **header}).encode()
        text += b" " * (-len(text) % 8)
        with (folder / name).open("wb", buffering=8 << 20) as file:
            file.write(len(text).to_bytes(8, "little") + text)
            places = dict.fromkeys(pools, 0)
            for tensor, _, left in () if sparse else part:
                dtype = dtype_of(tensor)
                while left:
                    count = file.write(pools[dtype][places[dtype] :][:left])
                    left, places[dtype] = left - count, (places[dtype] + count) % len(pools[dtype])
            file.truncate(8 + len(text) + end)

    folder.mkdir(parents=True)
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(write_shard, names, parts))
    files = {tensor[0]: name for name, part in zip(names, parts, strict=True) for tensor in part}
    index = {"metadata": {"total_size": total}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "config.json").write_text(json.dumps(config))


def _pool(dtype: str) -> memoryview:
    """Weights in bf16, scales in the other floats, and otherwise codes that suit any type."""
    random = np.random.default_rng(0)
    if dtype == "BF16":
        floats = random.standard_normal(_POOL, np.float32) * 0.02
        return memoryview((floats.view(np.uint32) >> 16).astype(np.uint16).tobytes())
    if dtype in ("F16", "F32"):
        return memoryview(np.full(1 << 16, 0.01, f"f{_ITEM_BYTES[dtype]}").tobytes())
    return memoryview((random.integers(0, 256, 1 << 24, np.uint8) & 0xBF).tobytes())


def write_foreign(folder: Path, config: dict[str, Any], form: str) -> None:
    """As other tools quantize a model: a plain `cast`, or `bitsandbytes` or `gptq` in 8 bits."""
    shapes: dict[str, tuple[int, ...]] = {}
    dtypes: dict[str, str] = {}
    for name, shape in decoder(config):
        rows, cols = shape[0], shape[-1]
        forms: dict[str, dict[str, tuple[str, tuple[int, ...]]]] = {
            "cast": {"weight": ("F8_E4M3", shape)},
            "bitsandbytes": {"weight": ("I8", shape), "SCB": ("F32", (rows,))},
            "gptq": {"qweight": ("I32", (cols // 4, rows)), "scales": ("F16", (cols // 128, rows))},
        }
        for leaf, own in (forms[form] if "_proj" in name else {"weight": ("BF16", shape)}).items():
            tensor = name.removesuffix("weight") + leaf
            dtypes[tensor], shapes[tensor] = own
    if form != "cast":
        settings = (
            {"load_in_8bit": True} if form == "bitsandbytes" else {"bits": 8, "group_size": 128}
        )
        config = config | {"quantization_config": {"quant_method": form, **settings}}
    write(folder, config, iter(shapes.items()), shards=4, dtype_of=dtypes.__getitem__)


def write_adapter(folder: Path, config: dict[str, Any], stacked: bool, rank: int = 64) -> None:
    """A LoRA of all the projections, in float32, as PEFT saves one."""
    from safetensors.numpy import save_file

    random, tensors = np.random.default_rng(1), {}
    pool = random.standard_normal(_POOL, np.float32) * 0.01
    for name, shape in decoder(config, stacked):
        if "_proj" not in name:
            continue
        module, count = name.removesuffix(".weight"), math.prod(shape[:-2])
        rows, cols = shape[-2:]
        if len(shape) == 3:  # It is stored as [in, out].
            rows, cols = cols, rows
            module = module.replace(".gate_up_proj", ".base_layer").removesuffix(".down_proj")
        for letter, size in (("A", (count * rank, cols)), ("B", (rows, count * rank))):
            tensors[f"base_model.model.{module}.lora_{letter}.weight"] = np.resize(
                pool[: math.prod(size)], size
            )
    folder.mkdir(parents=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": rank, "lora_alpha": rank}
    (folder / "adapter_config.json").write_text(json.dumps(settings))


def write_torch_files(folder: Path, source: Path) -> None:
    """The same model as pytorch_model*.bin."""
    import torch
    from safetensors.torch import load_file

    def renamed(text: str) -> str:
        return text.replace("model-0", "pytorch_model-0").replace(".safetensors", ".bin")

    def convert(shard: Path) -> None:
        torch.save(load_file(shard), folder / renamed(shard.name))

    folder.mkdir(parents=True)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(convert, source.glob("*.safetensors")))
    index = (source / "model.safetensors.index.json").read_text()
    (folder / "pytorch_model.bin.index.json").write_text(renamed(index))
    (folder / "config.json").write_text((source / "config.json").read_text())


def qwen(layers: int, hidden: int, width: int, vocab: int) -> dict[str, Any]:
    """With the widths of Qwen2.5, which are no powers of two."""
    heads = {"num_attention_heads": hidden // 128, "num_key_value_heads": hidden // 896}
    return llama(layers, hidden, width, vocab) | heads | {"head_dim": 128}


# For each kind: its config, the number of shards, and whether experts are stacked.
KINDS = {
    "llama-16gb": (llama(), 4, False),
    "llama-4gb": (llama(layers=8, vocab=32000), 2, False),
    "llama-1gb": (llama(layers=2, vocab=8000), 2, False),
    "moe-16gb": (moe(), 4, False),
    "stacked-16gb": (moe(model_type="qwen3_vl_moe"), 4, True),
    "stacked-4gb": (moe(layers=3, vocab=32000, model_type="qwen3_vl_moe"), 2, True),
    "qwen-15gb": (qwen(28, 3584, 18944, 152064), 4, False),
    "qwen-2gb": (qwen(4, 3584, 18944, 16000), 2, False),
    "qwen-300mb": (qwen(6, 896, 4864, 32000), 1, False),
    "olmoe-13gb": (moe(layers=15, experts=64, width=1024, vocab=50304), 4, False),
    "olmoe-2gb": (moe(layers=2, experts=64, width=1024, vocab=50304), 2, False),
    "olmoe-300mb": (moe(layers=2, experts=16, hidden=1024, width=1024, vocab=16000), 1, False),
    "small-tensors": (moe(layers=52, hidden=256, width=128, vocab=1024), 4, False),
    "headers-280k": (moe(layers=241, experts=384, hidden=2048, width=1024), 160, False),
}


def make(kind: str, folder: Path) -> Path:
    """`KIND+lora` is an adapter for that kind, and `KIND+bin` is made from a folder KIND beside it.

    Any other `KIND+FORM` is quantized as `write_foreign` says.
    """
    kind, _, form = kind.partition("+")
    config, shards, stacked = KINDS[kind]
    if folder.exists():
        return folder
    if form == "lora":
        write_adapter(folder, config, stacked)
    elif form == "bin":
        write_torch_files(folder, make(kind, folder.with_name(kind)))
    elif form:
        write_foreign(folder, config, form)
    else:
        write(folder, config, decoder(config, stacked), shards, sparse=kind.startswith("headers"))
    return folder


if __name__ == "__main__":
    if len(sys.argv) != 3 or sys.argv[1].partition("+")[0] not in KINDS:
        sys.exit(f"usage: synthetic.py {'|'.join(KINDS)}[+FORM] FOLDER")
    make(sys.argv[1], Path(sys.argv[2]))
