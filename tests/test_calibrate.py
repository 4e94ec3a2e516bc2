"""calibrate, and the static activation scales that it feeds."""

import pytest
import torch
import transformers
from checkpoints import load, quantization_config, recipe_file, run, save
from safetensors.torch import save_file
from tiny_models import SAMPLE, save_with_tokenizer

import fp8conv
from fp8conv import InputError


def test_smollm_with_static_scales_keeps_its_predictions(tmp_path, smollm):
    scales, out = tmp_path / "scales.safetensors", tmp_path / "out"
    (tmp_path / "text.txt").write_bytes(
        b"\xef\xbb\xbf" + SAMPLE.read_bytes()[:1500].replace(b"\n", b"\r\n")
    )
    result = run("calibrate", smollm, scales, "--text", tmp_path / "text.txt")
    assert (result.returncode, "211, from" in result.stdout) == (0, True)
    assert "leaked" not in result.stderr  # Triton says so if Python's clean-up is cut short.

    model, seen = transformers.AutoModelForCausalLM.from_pretrained(smollm, dtype=torch.float32), []
    model.model.layers[3].mlp.down_proj.register_forward_pre_hook(
        lambda _, x: seen.append(x[0].abs().max())
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm)
    with torch.no_grad():
        model(
            torch.tensor(
                [[tokenizer.bos_token_id, *tokenizer(SAMPLE.read_text()[:1500]).input_ids]]
            )
        )
    assert load(scales)["model.layers.3.mlp.down_proj.input_scale"].item() == pytest.approx(
        seen[0].item() / 448
    )

    recipe = recipe_file(tmp_path, scheme={"group": "tensor"}, activations={"static": scales.name})
    fp8conv.quantize(smollm, out, recipe, sync=False)
    inputs = quantization_config(out)["config_groups"]["group_0"]["input_activations"]
    assert (inputs["strategy"], inputs["dynamic"]) == ("tensor", False)
    verdict = fp8conv.verify(out, smollm, logits=True, text=SAMPLE, tokens=256)
    assert verdict.ok
    assert verdict.logits.kl < 0.08


@pytest.mark.parametrize(
    "name", ["MixtralForCausalLM", "Llama4ForCausalLM", "Gemma3ForConditionalGeneration"]
)
def test_experts_and_renamed_layers_get_scales(tmp_path, smollm, name):
    source = save_with_tokenizer(name, tmp_path / "in", smollm)
    fp8conv.calibrate(source, tmp_path / "s.safetensors", SAMPLE)
    recipe = recipe_file(
        tmp_path, scheme={"group": "tensor"}, activations={"static": "s.safetensors"}
    )
    summary = fp8conv.quantize(source, tmp_path / "out", recipe)
    assert sum(name.endswith("input_scale") for name in load(tmp_path / "out")) == summary.quantized


def test_a_layer_without_a_scale_or_with_a_bad_one_is_an_error(tmp_path):
    source, recipe = (
        save(tmp_path / "in"),
        recipe_file(tmp_path, activations={"static": "s.safetensors"}),
    )
    with pytest.raises(InputError, match=r"s\.safetensors, which does not exist"):
        fp8conv.quantize(source, tmp_path / "out", recipe)
    for name, value, message in (
        ("up", 1.0, "has no .*down_proj.input_scale"),
        ("down", 0.0, "must be positive"),
    ):
        save_file(
            {f"model.layers.0.mlp.{name}_proj.input_scale": torch.tensor(value)},
            tmp_path / "s.safetensors",
        )
        with pytest.raises(InputError, match=message):
            fp8conv.quantize(source, tmp_path / "out", recipe)


def test_calibrate_never_replaces_another_file(tmp_path):
    source = save(tmp_path / "in")
    with pytest.raises(InputError, match="replaces only a file that calibrate wrote"):
        fp8conv.calibrate(source, source / "model.safetensors", SAMPLE, overwrite=True)


@pytest.fixture
def tiny(tmp_path, smollm):
    return save_with_tokenizer("LlamaForCausalLM", tmp_path / "in", smollm)


def test_each_layer_gets_the_scale_for_its_own_type(tmp_path, tiny):
    rules = [{"match": "**.down_proj", "scheme": {"dtype": "int8"}}]
    written = []
    for dtype in ("e4m3", "int8"):
        fp8conv.calibrate(tiny, tmp_path / f"{dtype}.safetensors", SAMPLE, dtype=dtype)
        recipe = recipe_file(tmp_path, activations={"static": f"{dtype}.safetensors"}, rules=rules)
        fp8conv.quantize(tiny, tmp_path / dtype, recipe)
        written.append(load(tmp_path / dtype))
    for leaf, dtype in (("up", "e4m3"), ("down", "int8")):
        name = f"model.layers.0.mlp.{leaf}_proj.input_scale"
        expected = load(tmp_path / f"{dtype}.safetensors")[name].item()
        assert [each[name].item() for each in written] == pytest.approx([expected] * 2, rel=1e-6)


def test_the_file_that_is_named_is_run_and_not_its_neighbour(tmp_path, tiny):
    tensors = load(tiny)
    tensors["model.layers.0.input_layernorm.weight"] *= 2
    save_file(tensors, tiny / "tuned.safetensors")
    largest = []
    for name in ("model.safetensors", "tuned.safetensors"):
        fp8conv.calibrate(tiny / name, tmp_path / name, SAMPLE)
        largest.append(load(tmp_path / name)["model.layers.0.self_attn.q_proj.input_scale"].item())
    assert largest[1] == pytest.approx(2 * largest[0])
