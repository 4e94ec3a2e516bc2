"""Mistral's own folder format. test_vllm.py has vLLM load these outputs."""

import pytest
from checkpoints import load, read_json, recipe_file
from mistral import PARAMS, save_mistral, save_mistrals_fp8
from tensors import assert_same_bytes

import fp8conv
from fp8conv import InputError

WQ = "layers.0.attention.wq"


def names_in(folder):
    return {path.name for path in folder.iterdir()} - {"fp8conv-manifest.json"}


@pytest.mark.parametrize(
    ("recipe", "scale"),
    [("fp8-channel", "qscale_weight"), ("fp8-block", "weight_scale"), ("nvfp4", None)],
)
def test_it_goes_in_and_comes_out(tmp_path, recipe, scale):
    source, out = save_mistral(tmp_path / "in"), tmp_path / "out"
    summary = fp8conv.quantize(source, out, recipe)
    assert names_in(out) == names_in(source)
    assert {n for n in load(out) if n.startswith(WQ)} == {
        f"{WQ}.weight",
        f"{WQ}.{scale or 'weight'}",
    }
    assert summary.tensors["layers.0.feed_forward.w1.weight"].scheme
    assert "lm_head" in read_json(out / "params.json")["quantization_config"]["ignore"]
    assert fp8conv.verify(out, source).problems == []
    fp8conv.dequantize(out, tmp_path / "back", max_shard_size="1MB")
    assert read_json(tmp_path / "back/params.json") == PARAMS
    assert "consolidated.safetensors.index.json" in names_in(tmp_path / "back")
    assert fp8conv.verify(tmp_path / "back", source).problems == []


def test_its_own_fp8_decodes_and_requantizes(tmp_path):
    theirs = save_mistrals_fp8(tmp_path / "theirs")
    assert fp8conv.verify(theirs, save_mistral(tmp_path / "in")).problems == []
    fp8conv.dequantize(theirs, tmp_path / "back", "f32")
    stored, back = load(theirs), load(tmp_path / "back")
    assert back.keys() == load(tmp_path / "in").keys()
    expected = stored[f"{WQ}.weight"].float() * stored[f"{WQ}.qscale_weight"].float()
    assert_same_bytes(back[f"{WQ}.weight"], expected)
    assert read_json(tmp_path / "back/params.json") == PARAMS
    fp8conv.quantize(theirs, tmp_path / "ours", "int8")
    assert fp8conv.verify(tmp_path / "ours", theirs).problems == []


def test_a_release_in_both_forms_gives_the_one_that_is_named(tmp_path):
    both = save_mistral(tmp_path / "in", keep_other_form=True)
    fp8conv.quantize(both, tmp_path / "usual")
    assert names_in(tmp_path / "usual") >= {"config.json", "model.safetensors"}
    assert not names_in(tmp_path / "usual") & {"params.json", "consolidated.safetensors"}
    fp8conv.quantize(both / "consolidated.safetensors", tmp_path / "own")
    assert not names_in(tmp_path / "own") & {"config.json", "model.safetensors"}
    length = read_json(both / "config.json")["max_position_embeddings"]
    assert read_json(tmp_path / "own/params.json")["max_position_embeddings"] == length


def test_its_tensors_beside_transformers_config_get_its_names_for_scales(tmp_path):
    source = save_mistral(tmp_path / "in", keep_other_form=True)
    for name in ("params.json", "model.safetensors"):
        (source / name).unlink()
    fp8conv.quantize(source, tmp_path / "out")
    assert f"{WQ}.qscale_weight" in load(tmp_path / "out")
    assert names_in(tmp_path / "out") == names_in(source)
    assert fp8conv.verify(tmp_path / "out", source).problems == []


def test_raw_output_keeps_its_params(tmp_path):
    fp8conv.quantize(save_mistral(tmp_path / "in"), tmp_path / "raw", "mxfp8-swizzled")
    fp8conv.dequantize(tmp_path / "raw", tmp_path / "back")
    assert read_json(tmp_path / "back/params.json") == PARAMS


def test_what_vllm_would_misorder_is_refused(tmp_path):
    recipe = recipe_file(tmp_path, scheme={"dtype": "int8"}, activations="none")
    with pytest.raises(InputError, match="misorder the rows of wq and wk"):
        fp8conv.quantize(save_mistral(tmp_path / "in"), tmp_path / "out", recipe)


def test_it_cannot_be_run_and_says_why(tmp_path):
    with pytest.raises(InputError, match="transformers does not read Mistral's own format"):
        fp8conv.quantize(save_mistral(tmp_path / "in"), tmp_path / "out", fit=True)
