"""Times verify --logits on large random models, on a GPU: large_models.py TOKENIZER FOLDER [KIND].

TOKENIZER is the folder of any small model. FOLDER needs 55 GB, and /dev/shm 50 GB.
"""

import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import synthetic
from bench.commands import FP8CONV

RUNS = 3
DEEPSEEK = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "dtype": "bfloat16",
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "num_hidden_layers": 2,
    "first_k_dense_replace": 0,
    "vocab_size": 129280,
    "tie_word_embeddings": False,
}


def write_llama(layers: int, folder: Path) -> None:
    config = synthetic.llama(layers)
    synthetic.write(folder, config, synthetic.decoder(config), shards=4)


def write_deepseek(folder: Path) -> None:
    """Two of DeepSeek-V3's layers with experts, in block FP8."""
    plain = Path("/dev/shm") / f"fp8conv-{os.getpid()}"  # In bf16 they take 50 GB more.
    try:
        synthetic.write(plain, DEEPSEEK, deepseek_shapes(2), shards=8)
        quantize(plain, folder, "fp8-block")
    finally:
        shutil.rmtree(plain)


def deepseek_shapes(layers: int) -> synthetic.Shapes:
    yield "model.embed_tokens.weight", (129280, 7168)
    for layer in (f"model.layers.{number}" for number in range(layers)):
        for name, shape in {
            "input_layernorm.weight": (7168,),
            "post_attention_layernorm.weight": (7168,),
            "mlp.gate.weight": (256, 7168),
            "mlp.gate.e_score_correction_bias": (256,),
            "self_attn.q_a_proj.weight": (1536, 7168),
            "self_attn.q_a_layernorm.weight": (1536,),
            "self_attn.q_b_proj.weight": (24576, 1536),
            "self_attn.kv_a_proj_with_mqa.weight": (576, 7168),
            "self_attn.kv_a_layernorm.weight": (512,),
            "self_attn.kv_b_proj.weight": (32768, 512),
            "self_attn.o_proj.weight": (7168, 16384),
        }.items():
            yield f"{layer}.{name}", shape
        for expert in ["shared_experts", *(f"experts.{number}" for number in range(256))]:
            yield from synthetic.mlp(f"{layer}.mlp.{expert}", 7168, 2048)
    yield "model.norm.weight", (7168,)
    yield "lm_head.weight", (129280, 7168)


KINDS: dict[str, Callable[[Path], None]] = {
    "llama-8": partial(write_llama, 8),
    "llama-24": partial(write_llama, 24),
    "llama-32": partial(write_llama, 32),
    "deepseek-2": write_deepseek,
}


def quantize(source: Path, out: Path, recipe: str) -> None:
    command = [*FP8CONV, "quantize", str(source), str(out), "-r", recipe, "-q", "--no-sync"]
    subprocess.run(command, check=True)


def verify(source: Path, out: Path) -> str:
    command = [*FP8CONV, "verify", str(out), "--source", str(source), "--logits", "--json"]
    start = time.monotonic()
    process = subprocess.Popen(command, stdout=subprocess.PIPE)
    assert process.stdout
    printed = process.stdout.read()
    usage = os.wait4(process.pid, 0)[2]
    seconds, verdict = time.monotonic() - start, json.loads(printed)
    if not verdict.get("logits"):
        sys.exit(printed.decode())
    return (
        f"{seconds:.1f} s, {usage.ru_maxrss * 1024 / 1e9:.2f} GB of host memory, "
        f"{verdict['logits']['tokens']:,} tokens, KL {verdict['logits']['kl']:.2g}, "
        f"problems: {verdict['problems']}"
    )


def peak_gpu_memory(work: Callable[[], object]) -> str:
    """Watching can slow the work, so time it in other runs."""
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits", "-lms", "50"]
    with subprocess.Popen(query, stdout=subprocess.PIPE) as watcher:
        try:
            work()
        finally:
            watcher.terminate()
        peak = max(map(int, watcher.communicate()[0].split())) << 20
    return f"{peak / 1e9:.2f} GB of GPU memory"


def main(tokenizer: str, folder: str, *kinds: str) -> None:
    source, out = Path(folder) / "source", Path(folder) / "out"
    for kind in kinds or KINDS:
        KINDS[kind](source)
        for file in Path(tokenizer).glob("tokenizer*"):
            shutil.copy(file, source)
        quantize(source, out, "fp8-channel")
        os.sync()  # So that writing them to the disk does not go on during the runs.
        print(f"{kind}: {peak_gpu_memory(partial(verify, source, out))}", flush=True)
        for _ in range(RUNS):
            print(f"{kind}: {verify(source, out)}", flush=True)
        shutil.rmtree(source)
        shutil.rmtree(out)


if __name__ == "__main__":
    main(*sys.argv[1:])
