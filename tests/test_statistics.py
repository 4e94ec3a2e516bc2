"""activations: static and kv_cache: fp8, which run the model as part of quantize."""

import pytest
import torch
import transformers
from checkpoints import load, quantization_config, recipe_file, run, snapshot
from tiny_models import MODELS, SAMPLE, ids_file, save_tiny, token_rows

import fp8conv
from fp8conv import InputError

LLAMA = "LlamaForCausalLM"
STATIC = {"scheme": {"group": "tensor"}, "activations": "static"}


def scales_in(folder):
    leaves = (".input_scale", ".k_scale", ".v_scale")
    return {name: x.item() for name, x in load(folder).items() if name.endswith(leaves)}


def llm_compressors_scales(model, rows, kv_cache):
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    fp8 = {"num_bits": 8, "type": "float", "strategy": "tensor", "observer": "static_minmax"}
    modifier = QuantizationModifier(
        config_groups={"all": {"targets": ["Linear"], "weights": fp8, "input_activations": fp8}},
        ignore=["lm_head"],
        kv_cache_scheme=fp8 if kv_cache else None,
    )
    data = Dataset.from_dict(
        {"input_ids": rows.tolist(), "attention_mask": (rows * 0 + 1).tolist()}
    )
    oneshot(
        model=model,
        processor=transformers.ByT5Tokenizer(),
        dataset=data,
        recipe=modifier,
        num_calibration_samples=len(rows),
        moe_calibrate_all_experts=False,
    )
    leaves = (".input_scale", ".k_scale", ".v_scale")
    return {name: x.item() for name, x in model.state_dict().items() if name.endswith(leaves)}


@pytest.mark.parametrize(
    "name",
    [
        "SmolLM2",
        "Qwen3ForCausalLM",
        "Qwen3MoeForCausalLM",
        "DeepseekV3ForCausalLM",
        "Qwen3NextForCausalLM",
        "Gemma3ForConditionalGeneration",
    ],
)
def test_scales_equal_llm_compressors(tmp_path, smollm, name):
    if name == "SmolLM2":
        ids = transformers.AutoTokenizer.from_pretrained(smollm)(SAMPLE.read_text()).input_ids
        name, source, rows = LLAMA, smollm, torch.tensor(ids[:128]).view(2, 64)
    else:
        source, rows = save_tiny(name, tmp_path / "in"), token_rows()
    kv_cache = "Deepseek" not in name
    recipe = recipe_file(tmp_path, **STATIC, kv_cache="fp8" if kv_cache else "none")
    fp8conv.quantize(source, tmp_path / "out", recipe, text=ids_file(tmp_path, rows), device="cpu")
    model = getattr(transformers, name).from_pretrained(source, dtype=torch.float32)
    theirs = llm_compressors_scales(model, rows, kv_cache)

    ours = scales_in(tmp_path / "out")
    assert any(name.endswith("k_scale") for name in ours) == kv_cache
    for scale_name, value in ours.items():
        scale_name = scale_name.replace("language_model.model", "model.language_model")
        layer, is_expert, rest = scale_name.partition(".experts.")
        expected = theirs[scale_name]
        if is_expert:  # Engines use the largest of a layer's experts, so that is what we write.
            leaf = rest.partition(".")[2]
            expected = max(theirs[f"{layer}.experts.{number}.{leaf}"] for number in range(4))
        assert value == pytest.approx(expected, rel=1e-4), scale_name


@pytest.fixture
def with_kv(tmp_path, device):
    source, recipe = save_tiny(LLAMA, tmp_path / "in"), recipe_file(tmp_path, kv_cache="fp8")
    fp8conv.quantize(source, tmp_path / "kv", recipe, text=ids_file(tmp_path), device=device)
    return tmp_path / "kv"


def test_kv_scales_are_declared_and_survive_requantizing(tmp_path, with_kv):
    scales = scales_in(with_kv)
    assert len(scales) == 4
    assert quantization_config(with_kv)["kv_cache_scheme"]["strategy"] == "tensor"
    assert fp8conv.verify(with_kv, tmp_path / "in").ok
    for recipe in ("fp8-block", "int8"):
        fp8conv.quantize(with_kv, tmp_path / recipe, recipe)
        assert sorted(scales_in(tmp_path / recipe).values()) == sorted(scales.values())
        assert fp8conv.verify(tmp_path / recipe, with_kv).ok
    fp8conv.quantize(with_kv, tmp_path / "none", recipe_file(tmp_path, kv_cache="none"))
    fp8conv.dequantize(with_kv, tmp_path / "plain")
    assert scales_in(tmp_path / "none") == scales_in(tmp_path / "plain") == {}


def test_the_same_text_is_up_to_date_and_other_text_is_not(tmp_path):
    source, recipe = save_tiny(LLAMA, tmp_path / "in"), recipe_file(tmp_path, kv_cache="fp8")
    arguments = ["quantize", source, tmp_path / "out", "-r", recipe, "--text", ids_file(tmp_path)]
    assert run(*arguments).returncode == 0
    before = snapshot(tmp_path / "out")
    text = tmp_path / "ids.jsonl"
    assert fp8conv.quantize(source, tmp_path / "out", recipe, text=text).status == "up to date"
    with pytest.raises(InputError, match="--overwrite"):
        fp8conv.quantize(source, tmp_path / "out", recipe, text=text, tokens=16)
    assert snapshot(tmp_path / "out") == before


@pytest.mark.parametrize(
    "family", [LLAMA, "Qwen3NextForCausalLM", "Gemma3ForConditionalGeneration"]
)
def test_without_text_the_model_writes_its_own_from_the_seed(tmp_path, family, device):
    source, recipe = save_tiny(family, tmp_path / "in"), recipe_file(tmp_path, **STATIC)
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        fp8conv.quantize(source, tmp_path / name, recipe, tokens=32, seed=seed, device=device)
    assert scales_in(tmp_path / "a") == scales_in(tmp_path / "b") != scales_in(tmp_path / "c")


def test_experts_that_no_token_reached_are_counted_and_get_their_layers_scale(
    tmp_path, monkeypatch
):
    name, fields = "Qwen3MoeForCausalLM", {"num_experts": 16, "num_experts_per_tok": 1}
    monkeypatch.setitem(MODELS, name, MODELS[name] | fields)
    source, rows = save_tiny(name, tmp_path / "in"), token_rows(1, 8)
    whole = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    routers = whole(rows, output_router_logits=True).router_logits
    unreached = sum(16 - len(logits.argmax(-1).unique()) for logits in routers)

    text, recipe = ids_file(tmp_path, rows), recipe_file(tmp_path, **STATIC)
    summary = fp8conv.quantize(source, tmp_path / "out", recipe, text=text, device="cpu")
    assert any(f"{unreached} experts" in note for note in summary.notes)
    scales = scales_in(tmp_path / "out")
    down = {scales[f"model.layers.0.mlp.experts.{i}.down_proj.input_scale"] for i in range(16)}
    assert len(down) == 1
    assert 0 < down.pop() < 1


def test_what_cannot_be_measured_is_refused_before_the_model_runs(tmp_path):
    source = save_tiny("DeepseekV3ForCausalLM", tmp_path / "in")
    with pytest.raises(InputError, match="latent attention"):
        fp8conv.quantize(source, tmp_path / "out", recipe_file(tmp_path, kv_cache="fp8"))
    with pytest.raises(InputError, match="are for --fit, and for recipes with activations"):
        fp8conv.quantize(source, tmp_path / "out", text=SAMPLE)
