"""What matters is quantized in each family, and comes back as a model that transformers runs."""

import diffusers
import pytest
import torch
import transformers
from architectures import headers_of
from checkpoints import load, quantization_config, recipe_file
from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES
from sweep import FOR_DENOISERS, denoiser_share, denoiser_skeletons, quantized_share
from tiny_models import MORE_MODELS, ids_file, relative_error, save_tiny

import fp8conv
from fp8conv import InputError
from fp8conv.architectures.families import Family
from fp8conv.architectures.roles import Role

CLOSE = 0.3  # One scale too many or too few gives over 1.
STATIC = {"scheme": {"group": "tensor"}, "activations": "static"}
ONLY_DEQUANTIZED = ("Granite", "Step", "Aria", "HYV4", "Mistral4", "Hrm", "Zaya")


@pytest.mark.parametrize("name", MORE_MODELS)
def test_it_converts_verifies_and_comes_back(tmp_path, name):
    source, out = save_tiny(name, tmp_path / "in"), tmp_path / "out"
    assert fp8conv.quantize(source, out, sync=False).kept_share < 0.4
    assert fp8conv.verify(out, source).problems == []
    fp8conv.dequantize(out, tmp_path / "back", sync=False)
    assert load(tmp_path / "back").keys() == load(source).keys()
    if name.startswith(ONLY_DEQUANTIZED):
        with pytest.raises(ValueError, match="for transformers, run fp8conv dequantize"):
            getattr(transformers, name).from_pretrained(out)
        out = tmp_path / "back"
    assert 0 < relative_error(name, out, source) < CLOSE


@pytest.mark.parametrize("name", ["GraniteMoeForCausalLM", "AriaTextForCausalLM"])
def test_stacks_under_other_names_can_be_fitted(tmp_path, name):
    source, out, text = save_tiny(name, tmp_path / "in"), tmp_path / "out", ids_file(tmp_path)
    fp8conv.quantize(source, out, recipe_file(tmp_path, **STATIC), fit=True, text=text)
    verdict = fp8conv.verify(out, source, logits=True, text=text)
    assert verdict.problems == []
    assert 0 < verdict.logits.kl < 0.01


@pytest.mark.parametrize("name", ["GraniteMoeForCausalLM", "Gemma4ForCausalLM"])
def test_with_its_experts_kept_transformers_loads_it_as_it_is(tmp_path, name):
    source, rules = save_tiny(name, tmp_path / "in"), [{"match": "**.experts.**", "keep": True}]
    fp8conv.quantize(source, tmp_path / "out", recipe_file(tmp_path, rules=rules))
    assert 0 < relative_error(name, tmp_path / "out", source) < CLOSE


def test_gpt_oss_is_sent_to_mxfp4_unless_a_rule_keeps_its_experts(tmp_path):
    name, rules = "GptOssForCausalLM", [{"match": "**.experts.**", "keep": True}]
    source = save_tiny(name, tmp_path / "in")
    with pytest.raises(InputError, match=r"82% .* would stay unquantized.*; use -r mxfp4"):
        fp8conv.quantize(source, tmp_path / "out")
    fp8conv.quantize(source, tmp_path / "out", recipe_file(tmp_path, rules=rules))
    assert 0 < relative_error(name, tmp_path / "out", source) < CLOSE
    fp8conv.quantize(source, tmp_path / "mxfp4", "mxfp4")
    fp8conv.dequantize(tmp_path / "mxfp4", tmp_path / "back")
    assert 0 < relative_error(name, tmp_path / "back", source) < CLOSE


@pytest.mark.parametrize(
    ("name", "in_vllm"),
    [
        ("GraniteMoeHybridForCausalLM", "model.layers.0.mixer.in_proj"),
        ("FalconH1ForCausalLM", "model.2.mixer.in_proj"),
        ("MiniMaxM2ForCausalLM", "model.layers.0.mlp.experts.0.w1"),
        ("DeepseekV4ForCausalLM", "model.layers.0.ffn.experts.0.gate_proj"),
    ],
)
def test_a_kept_layer_is_listed_under_vllms_name_too(tmp_path, name, in_vllm):
    recipe = recipe_file(tmp_path, rules=[{"match": "model.layers.0.**", "keep": True}])
    fp8conv.quantize(save_tiny(name, tmp_path / "in"), tmp_path / "out", recipe, sync=False)
    assert in_vllm in quantization_config(tmp_path / "out")["ignore"]


def test_a_dialect_that_vllm_would_misread_for_a_family_is_refused(tmp_path):
    source = save_tiny("MiniMaxM3SparseForConditionalGeneration", tmp_path / "in")
    with pytest.raises(InputError, match="renames their weight_scale_inv; use --target compr"):
        fp8conv.quantize(source, tmp_path / "out", "fp8-block")


def test_stacks_that_must_stay_stacked_refuse_a_scheme_that_cannot(tmp_path):
    with pytest.raises(InputError, match=r"only as a stack.*use -r fp8-channel"):
        fp8conv.quantize(save_tiny("ZayaForCausalLM", tmp_path / "in"), tmp_path / "out", "nvfp4")


@pytest.mark.parametrize(
    ("config", "role"),
    [
        ({"model_type": "vit"}, Role.LINEAR),
        ({"model_type": "chatglm", "padded_vocab_size": 9}, Role.TOWER),
        ({"model_type": "own", "auto_map": {}}, Role.TOWER),
    ],
)
def test_a_tower_is_one_only_beside_a_language_model(config, role):
    assert Family(config).layer_role("model.vision.layers.0.fc1") is role


def test_every_denoiser_is_quantized_in_its_linear_layers_and_in_no_others():
    shares = {}
    for model in denoiser_skeletons():
        shares[type(model).__name__] = denoiser_share(model)
        family, weights = Family(None), headers_of(model.state_dict())
        for name, weight in weights.items():
            if family.role_of(weight, weights) in (Role.LINEAR, Role.MODULATION):
                assert isinstance(model.get_submodule(name[: -len(".weight")]), torch.nn.Linear)
    assert "stacked experts" in shares.pop("NucleusMoEImageTransformer2DModel")
    assert len(shares) > 70
    assert {name: s for name, s in shares.items() if isinstance(s, str) or s < 0.9} == {}


ATTENTION = ["to_q", "to_k", "to_v", "to_out.0"]
# Some of each denoiser's layers, under the names of its maker's own release.
NATIVE_NAMES = {
    "Flux2Transformer2DModel": [
        *(f"double_blocks.0.img_{each}" for each in ("attn.qkv", "attn.proj", "mlp.0", "mlp.2")),
        *("single_blocks.0.linear1", "single_blocks.0.linear2"),
    ],
    "LTX2VideoTransformer3DModel": [
        f"transformer_blocks.0.{part}.{leaf}"
        for part in ("attn1", "audio_attn1", "audio_to_video_attn", "video_to_audio_attn")
        for leaf in ATTENTION
    ]
    + ["transformer_blocks.0.audio_ff.net.0.proj", "transformer_blocks.0.audio_ff.net.2"],
    "HunyuanVideoTransformer3DModel": [
        *(f"double_blocks.0.img_{each}" for each in ("attn_qkv", "attn_proj", "mlp.fc1")),
        *("double_blocks.0.txt_mod.linear", "single_blocks.0.linear2"),
        "txt_in.individual_token_refiner.blocks.0.self_attn_proj",
    ],
    "ZImageTransformer2DModel": [
        *("layers.0.attention.qkv", "layers.0.attention.out", "noise_refiner.0.feed_forward.w1"),
        "layers.0.adaLN_modulation.0",
    ],
    "CosmosTransformer3DModel": [
        *("net.blocks.0.self_attn.q_proj", "net.blocks.0.self_attn.output_proj"),
        *("net.blocks.0.mlp.layer1", "net.blocks.0.adaln_modulation_mlp.2"),
    ],
    "WanTransformer3DModel": ["blocks.0.self_attn.q", "blocks.0.cross_attn.o", "blocks.0.ffn.0"],
}


@pytest.mark.parametrize("name", NATIVE_NAMES)
def test_denoisers_are_quantized_under_their_native_names(name):
    """diffusers' converter shows that these names are real."""
    with torch.device("meta"):
        model = getattr(diffusers, name)()
        native = {f"{module}.weight": torch.empty(96, 96) for module in NATIVE_NAMES[name]}
    assert quantized_share(headers_of(native), None, FOR_DENOISERS) == 1
    convert = SINGLE_FILE_LOADABLE_CLASSES[name]["checkpoint_mapping_fn"]
    for key in convert(checkpoint=native, config=model.config):
        assert isinstance(model.get_submodule(key.removesuffix(".weight")), torch.nn.Linear)
