"""Outputs in the loaders that they are made for."""

import math

import pytest
import torch
import transformers
from checkpoints import load, quantization_config, recipe_file
from tiny_models import MODELS, SAMPLE, load_whole, relative_error, save_tiny

import fp8conv
from fp8conv import InputError

# A right conversion of these models stays under 0.15. One scale too many or too few gives over 1.
CLOSE = 0.2
LLAMA = "LlamaForCausalLM"
MIXED = [
    {"match": "model.layers.0.self_attn.*", "keep": True},
    {"match": "**.o_proj", "scheme": {"dtype": "int8"}},
    {"match": "**.mlp.down_proj", "scheme": {"group": [128, 128]}},
    {"match": "model.layers.1.self_attn.*", "scheme": {"group": "tensor"}},
]


@pytest.mark.parametrize("name", [name for name in MODELS if not name.startswith("GptOss")])
def test_architectures_convert_verify_and_come_back(tmp_path, name):
    source, out = save_tiny(name, tmp_path / "in"), tmp_path / "out"
    assert fp8conv.quantize(source, out).kept_share < (0.9 if name.startswith("Llama4") else 0.5)
    assert fp8conv.verify(out, source).problems == []
    fp8conv.dequantize(out, tmp_path / "back")
    assert 0 < relative_error(name, tmp_path / "back", source) < CLOSE


@pytest.mark.parametrize(
    ("name", "recipe"),
    [
        *(
            (LLAMA, r)
            for r in (
                "fp8-block",
                "fp8-block-ue8m0",
                "fp8-tensor",
                "mxfp8",
                "int8",
                "int8-weight-only",
            )
        ),
        *(("Qwen3MoeForCausalLM", r) for r in ("fp8-block", "fp8-tensor", "int8-weight-only")),
        ("Gemma3ForConditionalGeneration", "fp8-block"),
    ],
)
def test_other_recipes_load(tmp_path, name, recipe):
    source = save_tiny(name, tmp_path / "in")
    summary = fp8conv.quantize(source, tmp_path / "out", recipe, max_shard_size="1MB")
    assert summary.notes == []
    assert 0 < relative_error(name, tmp_path / "out", source) < CLOSE


def test_stacked_experts_in_transformers_own_layout_load(tmp_path):
    name = "Qwen3_5MoeForCausalLM"
    source = save_tiny(name, tmp_path / "in", save_original_format=False)
    assert load(source)["model.layers.0.mlp.experts.gate_up_proj"].shape == (4, 256, 256)
    fp8conv.quantize(source, tmp_path / "out")
    assert 0 < relative_error(name, tmp_path / "out", source) < CLOSE


def test_a_mixed_recipe_resolves_each_layer_to_its_scheme(tmp_path):
    source, out = save_tiny(LLAMA, tmp_path / "in"), tmp_path / "out"
    summary = fp8conv.quantize(source, out, recipe_file(tmp_path, rules=MIXED))
    assert quantization_config(out)["format"] == "mixed-precision"
    labels = {
        "channel": "row",
        "tensor": "tensor",
        "block": "128x128",
        "float": "e4m3",
        "int": "int8",
    }
    for name, module in load_whole(LLAMA, out).named_modules():
        if isinstance(module, torch.nn.Linear) and name != "lm_head":
            scheme = getattr(module, "quantization_scheme", None)
            found = scheme and f"{labels[scheme.weights.type]} {labels[scheme.weights.strategy]}"
            assert found == summary.tensors[f"{name}.weight"].scheme
    assert len(summary.schemes) == 4
    assert 0 < relative_error(LLAMA, out, source) < CLOSE


@pytest.mark.parametrize("name", ["Qwen3MoeForCausalLM", "MixtralForCausalLM"])
def test_a_mixed_recipe_with_experts_loads(tmp_path, name):
    source, rules = (
        save_tiny(name, tmp_path / "in"),
        [{"match": "**.self_attn.*", "scheme": {"dtype": "int8"}}],
    )
    fp8conv.quantize(source, tmp_path / "out", recipe_file(tmp_path, rules=rules))
    assert 0 < relative_error(name, tmp_path / "out", source) < CLOSE


def test_transformers_refuses_raw_output(tmp_path):
    fp8conv.quantize(save_tiny(LLAMA, tmp_path / "in"), tmp_path / "out", "mxfp8-swizzled")
    assert quantization_config(tmp_path / "out") == {"quant_method": "fp8conv"}  # Stops vLLM.
    with pytest.raises(OSError, match="no file named"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")


@pytest.mark.parametrize("recipe", ["fp8-channel", "fp8-tensor", "mxfp8", "int8"])
def test_smollm_keeps_its_predictions(tmp_path, smollm, recipe):
    fp8conv.quantize(smollm, tmp_path / "out", recipe, sync=False)
    load_whole(LLAMA, tmp_path / "out")
    (tmp_path / "text.txt").write_text(SAMPLE.read_text()[:700])
    verdict = fp8conv.verify(tmp_path / "out", smollm, logits=True, text=tmp_path / "text.txt")
    assert verdict.ok
    assert "transformers finds a place for every tensor" in verdict.checked
    assert "logits (with activations rounded)" in verdict.checked
    assert 0 < verdict.logits.kl < 0.06
    assert verdict.logits.top1 > 0.85


def test_smollm_is_refused_blocks_that_do_not_fit_it(tmp_path, smollm):
    with pytest.raises(InputError, match=r"100% .* multiple of 128\); use -r fp8-channel"):
        fp8conv.quantize(smollm, tmp_path / "out", "fp8-block")


def test_flan_t5_still_answers(tmp_path, hub_model):
    source = hub_model("google/flan-t5-small")
    fp8conv.quantize(source, tmp_path / "out", sync=False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    inputs = tokenizer("translate English to German: The house is small.", return_tensors="pt")
    answers = [
        transformers.T5ForConditionalGeneration.from_pretrained(folder).generate(
            **inputs, max_new_tokens=12
        )
        for folder in (source, tmp_path / "out")
    ]
    assert "Haus" in tokenizer.decode(answers[1][0])
    assert answers[0].tolist() == answers[1].tolist()
    assert fp8conv.verify(tmp_path / "out", source, logits=True, tokens=512).logits.kl < 0.05


def test_whisper_still_transcribes(tmp_path, hub_model):
    source = hub_model("openai/whisper-tiny")
    fp8conv.quantize(source, tmp_path / "out", sync=False)
    time = torch.arange(48000) / 16000
    audio = torch.sin(2 * math.pi * 220 * time * (1 + time)) * torch.sin(7 * time) / 3
    extractor = transformers.AutoFeatureExtractor.from_pretrained(tmp_path / "out")
    features = extractor(audio.numpy(), sampling_rate=16000, return_tensors="pt").input_features
    kind = transformers.WhisperForConditionalGeneration
    original, (converted, loading) = (
        kind.from_pretrained(source),
        kind.from_pretrained(tmp_path / "out", output_loading_info=True),
    )
    assert not any(loading.values())
    assert converted.generate(features, language="en", max_new_tokens=4).numel()
    tokens = torch.tensor([[50258, 50259, 50359, 50363, 440, 5568, 307, 588, 1481, 965, 13]])
    with torch.no_grad():
        p, q = (
            m(features, decoder_input_ids=tokens).logits.log_softmax(-1)
            for m in (original, converted)
        )
    assert 0 < (p.exp() * (p - q)).sum(-1).mean() < 0.1


def test_gpt2_is_refused_with_the_reason(tmp_path, hub_model):
    with pytest.raises(
        InputError, match=r"nothing to quantize.*Conv1D, which is stored transposed"
    ):
        fp8conv.quantize(hub_model("openai-community/gpt2"), tmp_path / "out")
    assert not (tmp_path / "out").exists()
