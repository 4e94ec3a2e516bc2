"""Tiny random models of real architectures, saved by transformers itself."""

import copy
import json
import pickle
from functools import cache, lru_cache
from pathlib import Path

import torch
import transformers
from architectures import configs_in

SAMPLE = Path(__file__).with_name("data") / "sample.txt"
TEXT = {
    "hidden_size": 256,
    "intermediate_size": 384,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "vocab_size": 320,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
HEAD = TEXT | {"head_dim": 128}
MOE = HEAD | {"moe_intermediate_size": 128, "num_experts": 4, "num_experts_per_tok": 4}
LOCAL = HEAD | {"num_local_experts": 4, "num_experts_per_tok": 4}
ROUTED = {
    "n_routed_experts": 4,
    "num_experts_per_tok": 4,
    "n_group": 1,
    "topk_group": 1,
    "moe_intermediate_size": 128,
    "first_k_dense_replace": 1,
}
MLA = (
    TEXT
    | ROUTED
    | {
        "topk_method": "noaux_tc",
        "kv_lora_rank": 512,
        "q_lora_rank": 128,
        "qk_rope_head_dim": 64,
        "qk_nope_head_dim": 128,
        "v_head_dim": 128,
    }
)
HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}
SHARED = {"shared_expert_intermediate_size": 128}
VISION = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 28,
    "patch_size": 14,
}
QWEN_VISION = {
    "depth": 1,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_heads": 2,
    "out_hidden_size": 256,
}
MROPE = {
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [24, 20, 20]}
}
LLAMA4 = HEAD | {
    "intermediate_size": 128,
    "intermediate_size_mlp": 384,
    "num_local_experts": 2,
    "num_experts_per_tok": 2,
}
BART = {
    "d_model": 256,
    "encoder_layers": 2,
    "decoder_layers": 2,
    "encoder_ffn_dim": 384,
    "decoder_ffn_dim": 384,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 2,
    "vocab_size": 320,
}
ENCODER = {key: value for key, value in TEXT.items() if key != "num_key_value_heads"}
VIT = VISION | {"hidden_size": 256, "intermediate_size": 384, "num_hidden_layers": 2}

# Every token goes to every expert, so that rounding cannot change the routing.
MODELS = {
    "LlamaForCausalLM": HEAD | {"tie_word_embeddings": True},
    "MistralForCausalLM": HEAD,
    "Qwen2ForCausalLM": TEXT,
    "Qwen3ForCausalLM": HEAD,
    "Gemma2ForCausalLM": HEAD,
    "Gemma3ForCausalLM": HEAD,
    "Phi3ForCausalLM": TEXT,
    "PhiForCausalLM": TEXT,
    "Olmo2ForCausalLM": TEXT,
    "GraniteForCausalLM": TEXT | {"attention_multiplier": 0.09},
    "CohereForCausalLM": TEXT,
    "Starcoder2ForCausalLM": TEXT,
    "GPTNeoXForCausalLM": ENCODER,
    "GPTBigCodeForCausalLM": {"n_embd": 256, "n_layer": 2, "n_head": 2, "vocab_size": 320},
    "OPTForCausalLM": ENCODER | {"ffn_dim": 384, "word_embed_proj_dim": 128},
    "BloomForCausalLM": {"hidden_size": 256, "n_layer": 2, "n_head": 2, "vocab_size": 320},
    "FalconForCausalLM": {
        "hidden_size": 256,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "vocab_size": 320,
    },
    "Qwen2MoeForCausalLM": MOE | SHARED,
    "Qwen3MoeForCausalLM": MOE,
    "MixtralForCausalLM": LOCAL,
    "PhimoeForCausalLM": LOCAL | {"num_local_experts": 2, "num_experts_per_tok": 2},
    "Glm4MoeForCausalLM": HEAD | ROUTED,
    "GptOssForCausalLM": LOCAL,
    "DeepseekV3ForCausalLM": MLA,
    "Llama4ForCausalLM": LLAMA4,
    "Qwen3NextForCausalLM": MOE | SHARED | HYBRID,
    "Qwen3_5MoeForCausalLM": MOE | SHARED | HYBRID,
    "JambaForCausalLM": TEXT
    | {
        "attn_layer_period": 2,
        "attn_layer_offset": 1,
        "num_experts": 2,
        "use_mamba_kernels": False,
    },
    "Gemma3ForConditionalGeneration": {
        "text_config": HEAD,
        "vision_config": VISION,
        "mm_tokens_per_image": 4,
        "image_token_index": 319,
    },
    "LlavaForConditionalGeneration": {
        "text_config": HEAD | {"model_type": "llama"},
        "vision_config": VISION | {"model_type": "clip_vision_model"},
        "image_token_index": 319,
        "image_seq_length": 4,
    },
    "Llama4ForConditionalGeneration": {
        "text_config": LLAMA4,
        "vision_config": VISION
        | {
            "intermediate_size": 256,
            "vision_output_dim": 64,
            "projector_input_dim": 64,
            "projector_output_dim": 64,
        },
    },
    "Qwen2_5_VLForConditionalGeneration": {
        "text_config": TEXT | MROPE,
        "vision_config": QWEN_VISION,
    },
    "Qwen3VLMoeForConditionalGeneration": {
        "text_config": MOE | MROPE,
        "vision_config": QWEN_VISION | {"deepstack_visual_indexes": [0]},
    },
    "T5ForConditionalGeneration": {
        "d_model": 256,
        "d_ff": 384,
        "d_kv": 128,
        "num_layers": 2,
        "num_heads": 2,
        "vocab_size": 320,
    },
    "BartForConditionalGeneration": BART,
    "BertForMaskedLM": ENCODER,
    "RobertaForMaskedLM": ENCODER,
    "DistilBertForMaskedLM": {
        "dim": 256,
        "hidden_dim": 384,
        "n_layers": 2,
        "n_heads": 2,
        "vocab_size": 320,
    },
    "ModernBertForMaskedLM": ENCODER | {"cls_token_id": 1, "sep_token_id": 2},
    "BertModel": ENCODER,
    "NemotronHForCausalLM": HEAD
    | {
        "layers_block_type": ["attention", "mlp", "mamba", "mlp"],
        "mamba_num_heads": 4,
        "n_groups": 1,
        "ssm_state_size": 8,
        "use_mamba_kernels": False,
    },
    "Gemma4ForCausalLM": HEAD
    | {
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 4,
        "moe_intermediate_size": 128,
        "global_head_dim": 128,
        "hidden_size_per_layer_input": 0,
    },
    "WhisperForConditionalGeneration": BART
    | {
        "num_mel_bins": 8,
        "max_source_positions": 14,
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "decoder_start_token_id": 1,
        "begin_suppress_tokens": None,
    },
    "ViTModel": VIT,
    "VisionEncoderDecoderModel": {  # TrOCR.
        "encoder": VIT | {"model_type": "vit"},
        "decoder": BART | {"model_type": "trocr", "is_decoder": True},
    },
    "DetrForObjectDetection": {key: value for key, value in BART.items() if key != "vocab_size"}
    | {
        "backbone_config": {
            "model_type": "resnet",
            "embedding_size": 8,
            "hidden_sizes": [8, 16],
            "depths": [1, 1],
            "out_features": ["stage2"],
        },
        "num_queries": 8,
    },
}

SPARSE = {"mlp_layer_types": ["dense", "sparse"]}
DSA = MLA | SPARSE | {"index_n_heads": 2}
KDA = {"layer_types": ["linear_attention", "full_attention"], "linear_num_heads": 2}
MAMBA = {"mamba_n_heads": 8, "mamba_d_state": 16, "mamba_chunk_size": 16}
GRANITE = LOCAL | {"attention_multiplier": 0.09}
# These are tried in fewer ways than MODELS, to save time.
MORE_MODELS = {
    "DeepseekV32ForCausalLM": DSA,
    "DeepseekV4ForCausalLM": HEAD
    | {"head_dim": 512, "num_key_value_heads": 1, "q_lora_rank": 128, "index_n_heads": 2}
    | {"n_routed_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 128}
    | {"o_groups": 2, "o_lora_rank": 128, "mlp_layer_types": ["moe"] * 2}
    | {"layer_types": ["heavily_compressed_attention", "compressed_sparse_attention"]},
    "KimiLinearForCausalLM": TEXT
    | SPARSE
    | KDA
    | {
        "num_experts": 4,
        "num_experts_per_token": 4,
        "mla_use_nope": True,
        "moe_intermediate_size": 128,
    },
    "Kimi_K25ForConditionalGeneration": {
        "text_config": MLA,
        "vision_config": {key: VISION[key] for key in VISION if key != "image_size"},
        "projection_hidden_size": 64,
    },
    "GlmMoeDsaForCausalLM": DSA,
    "MiniMaxM2ForCausalLM": LOCAL
    | {"rotary_dim": 128, "scoring_func": "sigmoid", "use_routing_bias": True},
    "MiniMaxM3SparseForConditionalGeneration": {
        "text_config": LOCAL
        | SPARSE
        | {"dense_intermediate_size": 384, "shared_intermediate_size": 384, "index_n_heads": 2}
        | {"layer_types": ["full_attention", "minimax_m3_sparse"]},
        "vision_config": VISION,
        "projector_hidden_size": 256,
    },
    "Qwen3_5ForConditionalGeneration": {
        "text_config": HEAD | HYBRID,
        "vision_config": QWEN_VISION,
    },
    "GraniteMoeForCausalLM": GRANITE,
    "GraniteMoeSharedForCausalLM": GRANITE | {"shared_intermediate_size": 128},
    "GraniteMoeHybridForCausalLM": GRANITE
    | MAMBA
    | {"layer_types": ["mamba", "attention"], "shared_intermediate_size": 128},
    "Step3p7ForConditionalGeneration": {
        "text_config": HEAD
        | SPARSE
        | {"n_routed_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 128}
        | {"share_expert_dim": 128, "layer_types": ["full_attention"] * 2, "sliding_window": 64},
        "vision_config": VISION | {"output_dim": None},
    },
    "AriaTextForCausalLM": HEAD | {"moe_num_experts": 4, "moe_topk": 4},
    "ZayaForCausalLM": HEAD | {"num_experts": 4, "moe_intermediate_size": 128},
    "HYV4ForCausalLM": DSA,
    "Mistral4ForCausalLM": MLA | {"qk_nope_head_dim": 64},
    "OlmoHybridForCausalLM": TEXT | HYBRID | {"linear_allow_neg_eigval": False},
    "HrmTextForCausalLM": HEAD,
    "Lfm2ForCausalLM": TEXT
    | {"layer_types": ["conv", "full_attention"], "conv_dim": 256}
    | {"block_dim": 256, "block_auto_adjust_ff_dim": False, "block_ff_dim": 384},
    "BambaForCausalLM": TEXT | MAMBA | {"attn_layer_indices": [1]},
    "FalconH1ForCausalLM": HEAD | MAMBA | {"mamba_d_ssm": 512},
    "MambaForCausalLM": {"hidden_size": 256, "num_hidden_layers": 2, "vocab_size": 320},
    "Mamba2ForCausalLM": {"hidden_size": 256, "num_hidden_layers": 2, "vocab_size": 320}
    | {"num_heads": 8, "n_groups": 1, "state_size": 16, "chunk_size": 16},
    "RecurrentGemmaForCausalLM": TEXT | {"num_hidden_layers": 3},
    "RwkvForCausalLM": {"hidden_size": 256, "num_hidden_layers": 2, "vocab_size": 320},
    "xLSTMForCausalLM": {"hidden_size": 256, "num_hidden_layers": 2, "vocab_size": 320}
    | {"num_heads": 2},
    "ViTForImageClassification": VIT,
}


def default_recipe(name):
    return "mxfp4" if name.startswith("GptOss") else "fp8-channel"


def save_tiny(name, folder, dtype=torch.bfloat16, **options):
    model = _random_model(name, pickle.dumps((MODELS | MORE_MODELS)[name]))
    torch.manual_seed(0)  # What a test draws next must not depend on whether the model was cached.
    copy.deepcopy(model).to(dtype).save_pretrained(folder, **options)
    return folder


@lru_cache(maxsize=8)
def _random_model(name, pickled_settings):
    """Drawing the weights takes longer than most tests, and many tests use the same model."""
    kind = getattr(transformers, name)
    config = kind.config_class(**pickle.loads(pickled_settings))
    for part in configs_in(config):  # Large enough for the layers to decide the output.
        if hasattr(part, "initializer_range"):
            part.initializer_range = 0.04
    torch.manual_seed(0)
    model = kind(config)
    for weight_name, weight in model.named_parameters():
        if name.startswith("Gemma4") and weight_name.endswith("q_norm.weight"):
            weight.data *= 0.1  # It does not scale its attention, which would magnify any error.
    return model


def save_with_tokenizer(name, folder, real_model):
    _tiny_tokenizer(real_model).save_pretrained(folder)
    return save_tiny(name, folder)


@cache
def _tiny_tokenizer(real_model):
    """A real model's tokenizer, retrained to a tiny vocabulary so that logits are cheap."""
    real = transformers.AutoTokenizer.from_pretrained(real_model)
    return real.train_new_from_iterator([SAMPLE.read_text()], TEXT["vocab_size"])


def load_whole(name, folder):
    """With default arguments, as the manual's reader would."""
    model, loading = getattr(transformers, name).from_pretrained(folder, output_loading_info=True)
    assert not any(loading.values()), loading
    return model


def output_of(model):
    """The logits or, for a model without a head, the last hidden states."""
    tokens = torch.randint(3, 300, (1, 32), generator=torch.Generator().manual_seed(1))
    dtype = model.config.dtype
    image = torch.linspace(-1, 1, 3 * 28 * 28).view(1, 3, 28, 28).to(dtype)
    by_name = {"input_ids": tokens, "pixel_values": image, "input_features": image[:, 0, :8]}
    inputs = {model.main_input_name: by_name[model.main_input_name]}
    if model.config.is_encoder_decoder and model.can_generate():
        inputs["decoder_input_ids"] = tokens
    if getattr(model.config, "image_token_index", None) == 319:  # Runs the tower too.
        tokens[0, :4] = 319
        inputs["pixel_values"] = image
    with torch.no_grad():
        output = model(**inputs)
    return output.get("logits", output[0]).float()


def relative_error(name, converted, original):
    expected = output_of(load_whole(name, original))
    return ((output_of(load_whole(name, converted)) - expected).norm() / expected.norm()).item()


def token_rows(rows=4, width=32):
    return torch.randint(3, 300, (rows, width), generator=torch.Generator().manual_seed(2))


def ids_file(folder, rows=None):
    """For --text, so that a tiny model needs no tokenizer."""
    rows = token_rows() if rows is None else rows
    lines = [json.dumps({"input_ids": row}) + "\n" for row in rows.tolist()]
    (folder / "ids.jsonl").write_text("".join(lines))
    return folder / "ids.jsonl"
