"""A tiny model in Mistral's own format, and the same model in transformers'."""

import torch
from checkpoints import load, write_json
from safetensors.torch import save_file
from tiny_models import save_tiny

PARAMS = {"dim": 256, "n_layers": 2, "head_dim": 128, "hidden_dim": 384, "n_heads": 2}
PARAMS |= {"n_kv_heads": 2, "norm_eps": 1e-5, "vocab_size": 320, "rope_theta": 1e4}
OWN_NAMES = {
    "model.embed_tokens": "tok_embeddings",
    "lm_head": "output",
    "model.": "",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    **{f"self_attn.{x}_proj": f"attention.w{x}" for x in "qkvo"},
    **{f"mlp.{x}_proj": f"feed_forward.w{i}" for i, x in enumerate(["gate", "down", "up"], 1)},
}


def save_mistral(folder, keep_other_form=False):
    tensors = {}
    for name, x in load(save_tiny("MistralForCausalLM", folder)).items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # A rotation's pairs are neighbours.
            x = x.view(2, 2, 64, 256).transpose(1, 2).reshape(256, 256)
        for usual, own in OWN_NAMES.items():
            name = name.replace(usual, own)
        tensors[name] = x
    if not keep_other_form:
        for name in ("model.safetensors", "config.json", "generation_config.json"):
            (folder / name).unlink()
    save_file(tensors, folder / "consolidated.safetensors")
    write_json(folder / "params.json", PARAMS)
    write_json(folder / "tekken.json", {})
    return folder


def save_mistrals_fp8(folder):
    """As in Ministral's releases: one scale for each weight, and one for its input."""
    tensors = load(save_mistral(folder))
    for name, x in list(tensors.items()):
        if name.startswith("layers.") and x.dim() == 2:
            module, scale = name.removesuffix("weight"), (x.abs().max() / 440).bfloat16()
            tensors[name] = (x.float() / scale.float()).to(torch.float8_e4m3fn)
            tensors |= {f"{module}qscale_weight": scale, f"{module}qscale_act": scale * 8}
    save_file(tensors, folder / "consolidated.safetensors")
    quantization = {"qformat_weight": "fp8_e4m3", "qscheme_act": "TENSOR"}
    write_json(folder / "params.json", PARAMS | {"quantization": quantization})
    return folder
