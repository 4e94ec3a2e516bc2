"""A tiny model in Mistral's own format, and the same model in transformers'."""

import torch
from checkpoints import load, write_json
from safetensors.torch import save_file
from tiny_models import MLA, save_tiny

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
    tensors = load(save_tiny("MistralForCausalLM", folder))
    for name, x in tensors.items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # A rotation's pairs are neighbours.
            tensors[name] = x.view(2, 2, 64, 256).transpose(1, 2).reshape(256, 256)
    if not keep_other_form:
        _remove_other_form(folder)
    return _save(folder, tensors, OWN_NAMES, PARAMS)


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


def save_mistral_large(folder):
    """Mistral Large 3 is DeepSeek-V3 under other names."""
    names = {f"self_attn.{x}_proj": f"attention.w{x}" for x in ("q_a", "q_b", "kv_b")}
    names["self_attn.kv_a_proj_with_mqa"] = "attention.wkv_a_with_mqa"
    names |= {f"self_attn.{x}_a_layernorm": f"attention.{x}_a_norm" for x in ("q", "kv")}
    names |= {"mlp.gate.": "gate.", "mlp.experts": "experts", "mlp.shared_": "shared_"}
    names |= OWN_NAMES | {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}
    tensors = load(save_tiny("DeepseekV3ForCausalLM", folder))
    del tensors["model.layers.1.mlp.gate.e_score_correction_bias"]
    moe = {"num_experts": 4, "num_experts_per_tok": 2, "expert_hidden_dim": 128, "route_every_n": 1}
    moe |= {"num_shared_experts": 1, "first_k_dense_replace": 1, "routed_scale": 1.0}
    moe |= {"num_expert_groups": 1, "num_expert_groups_per_tok": 1}
    params = PARAMS | {key: MLA[key] for key in MLA if key.endswith(("_rank", "_head_dim"))}
    scaling = {"original_max_position_embeddings": 8192, "beta": 0.1}
    _remove_other_form(folder)
    return _save(folder, tensors, names, params | {"moe": moe, "llama_4_scaling": scaling})


def _remove_other_form(folder):
    for name in ("model.safetensors", "config.json", "generation_config.json"):
        (folder / name).unlink()


def _save(folder, tensors, names, params):
    for usual, own in names.items():
        tensors = {name.replace(usual, own): x for name, x in tensors.items()}
    save_file(tensors, folder / "consolidated.safetensors")
    write_json(folder / "params.json", params)
    write_json(folder / "tekken.json", {})
    return folder
