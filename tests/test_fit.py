"""quantize --fit: better outputs in the same format, never worse, and safe to interrupt."""

import json
import os
import re
import signal
import subprocess
import time

import msgspec
import pytest
import torch
from checkpoints import COMMAND, flip_bit, load, read_json, recipe_file, run, snapshot
from safetensors.torch import save_file
from tensors import assert_same_bytes
from tiny_models import (
    MODELS,
    ids_file,
    load_whole,
    relative_error,
    save_tiny,
    save_with_tokenizer,
    token_rows,
)

import fp8conv
from fp8conv import InputError
from fp8conv.cli.text import result_fields
from fp8conv.model.fitting import block, fit, solver

LLAMA, EXPERTS = "LlamaForCausalLM", "Qwen3MoeForCausalLM"
NVFP4 = {"dtype": "e2m1", "group": [1, 16], "scale": "e4m3", "search": True}
RECIPES = ["fp8-channel", "fp8-tensor", "fp8-block", "fp8-block-ue8m0", "mxfp8", "int8"]
RECIPES += ["int8-weight-only", "mxfp8-swizzled", "nvfp4", "mxfp4"]


@pytest.fixture
def text(tmp_path):
    return ids_file(tmp_path, token_rows(64, 48))


@pytest.fixture
def short_text(tmp_path):
    """For tests that compare bytes, and not how good a fit is."""
    return ids_file(tmp_path, token_rows(24, 48))


@pytest.fixture
def source(tmp_path):
    return save_tiny(LLAMA, tmp_path / "in")


def fitted(source, out, recipe, text, **options):
    return fp8conv.quantize(source, out, recipe, fit=True, text=text, sync=False, **options)


def kl_on_other_tokens(out, source, device="cpu"):
    (folder := out.with_name("other")).mkdir(exist_ok=True)
    other = ids_file(folder, token_rows(16, 48).flip(0, 1))
    verdict = fp8conv.verify(out, source, logits=True, text=other, device=device)
    assert verdict.problems == []
    return verdict.logits.kl


def check_is_better(source, recipe, text, device="cpu"):
    """In the same files and tensors as without a fit, and by what verify finds in those."""
    out, plain = source.with_name("out"), source.with_name("plain")
    summary = fitted(source, out, recipe, text, device=device)
    is_measured = not isinstance(recipe, str) and "static" in recipe.read_text()
    fp8conv.quantize(source, plain, recipe, text=text if is_measured else None, device=device)
    assert snapshot(out).keys() == snapshot(plain).keys()
    assert read_json(out / "config.json") == read_json(plain / "config.json")
    ours, nearest = load(out), load(plain)
    assert {n: (x.dtype, x.shape) for n, x in ours.items()} == {
        n: (x.dtype, x.shape) for n, x in nearest.items()
    }
    kl, nearest_kl = (kl_on_other_tokens(folder, source, device) for folder in (out, plain))
    assert summary.fit.fitted > 0
    assert kl < nearest_kl
    assert summary.fit.kl == pytest.approx(kl, rel=0.4, abs=1e-6)
    assert summary.fit.nearest_kl == pytest.approx(nearest_kl, rel=0.4, abs=1e-6)
    return summary


@pytest.mark.parametrize("name", [LLAMA, EXPERTS])
@pytest.mark.parametrize("recipe", RECIPES)
def test_each_recipe_gets_better(tmp_path, name, recipe, text, device):
    summary = check_is_better(save_tiny(name, tmp_path / "in"), recipe, text, device)
    assert all(entry.fit for entry in summary.tensors.values() if entry.scheme)
    assert summary.device.startswith(device)


@pytest.mark.parametrize(
    ("name", "recipe"),
    [
        ("Qwen2MoeForCausalLM", "nvfp4-experts"),
        ("GptOssForCausalLM", "mxfp4"),
        ("MixtralForCausalLM", "mxfp4"),
        ("DeepseekV3ForCausalLM", "fp8-block"),
        ("Llama4ForCausalLM", "nvfp4"),
        ("Qwen3VLMoeForConditionalGeneration", "nvfp4"),
        ("Qwen3NextForCausalLM", "mxfp4"),
        ("Gemma3ForConditionalGeneration", "int8"),
        ("Phi3ForCausalLM", "int8"),
        ("OPTForCausalLM", "int8"),
        ("FalconForCausalLM", "nvfp4"),
        ("GraniteForCausalLM", "nvfp4"),
        ("T5ForConditionalGeneration", "nvfp4"),
    ],
)
def test_each_kind_of_model_gets_better(tmp_path, name, recipe, text, device):
    summary = check_is_better(save_tiny(name, tmp_path / "in"), recipe, text, device)
    assert all(entry.fit for entry in summary.tensors.values() if entry.scheme)


@pytest.mark.parametrize(
    "fields",
    [
        {"scheme": NVFP4, "activations": "static", "kv_cache": "fp8"},
        {"scheme": {"dtype": "int8"}, "activations": "static"},
        {"scheme": NVFP4, "rules": [{"match": "**.self_attn.*", "scheme": {"dtype": "int8"}}]},
        {"scheme": NVFP4, "rules": [{"match": "model.layers.1.**", "keep": True}]},
    ],
    ids=["w4a4", "static", "mixed", "kept"],
)
def test_measured_scales_and_rules(tmp_path, source, text, fields, device):
    check_is_better(source, recipe_file(tmp_path, **fields), text, device)


def test_a_quantized_source(tmp_path, text, device):
    fp8conv.quantize(save_tiny(EXPERTS, tmp_path / "bf16"), tmp_path / "in", "fp8-block")
    check_is_better(tmp_path / "in", "nvfp4", text, device)


def test_what_can_be_exact_stays_so(tmp_path, source, text):
    fp8conv.quantize(source, tmp_path / "4", "mxfp4")
    summary = fitted(tmp_path / "4", tmp_path / "8", "int8-weight-only", text)
    plain = fp8conv.quantize(tmp_path / "4", tmp_path / "plain", "int8-weight-only")
    assert summary.exact == plain.exact > 0


def test_experts_in_several_runs_and_portions(tmp_path, text, monkeypatch):
    monkeypatch.setitem(block.HESSIAN_BYTES, "cpu", 800_000)
    monkeypatch.setattr(block, "VALUES_AT_ONCE", 300_000)
    summary = check_is_better(save_tiny(EXPERTS, tmp_path / "in"), "fp8-tensor", text)
    written = load(tmp_path / "out")
    scales = {
        x.item() for name, x in written.items() if "0.mlp.experts" in name and "scale" in name
    }
    assert len(scales) == 1
    assert summary.fit.fitted > 16


def test_an_expert_without_tokens_is_rounded_to_nearest(tmp_path, text, monkeypatch):
    monkeypatch.setitem(MODELS["DeepseekV3ForCausalLM"], "num_experts_per_tok", 2)
    source = save_tiny("DeepseekV3ForCausalLM", tmp_path / "in")
    tensors = load(source)
    tensors["model.layers.1.mlp.gate.e_score_correction_bias"][2] = -100
    save_file(tensors, source / "model.safetensors")
    summary = fitted(source, tmp_path / "out", "nvfp4", text)
    fp8conv.quantize(source, tmp_path / "plain", "nvfp4")
    ours, nearest = load(tmp_path / "out"), load(tmp_path / "plain")
    assert summary.fit.fitted
    assert summary.tensors["model.layers.1.mlp.experts.2.up_proj.weight"].fit == "nearest"
    for name in (name for name in ours if ".experts.2." in name):
        assert_same_bytes(ours[name], nearest[name], name)


def test_a_step_that_does_harm_is_dropped(tmp_path, source, text, monkeypatch):
    real = solver.round_with_feedback
    monkeypatch.setattr(solver, "round_with_feedback", lambda *given: real(*given).flip(1))
    summary = fitted(source, tmp_path / "out", "nvfp4", text)
    fp8conv.quantize(source, tmp_path / "plain", "nvfp4")
    assert (summary.fit.method, summary.fit.fitted) == ("nearest", 0)
    assert snapshot(tmp_path / "out") == snapshot(tmp_path / "plain")


def test_a_fit_that_ends_worse_is_dropped(tmp_path, source, text, monkeypatch):
    def damaged(weights, quantizer, inputs, miss):
        parts = quantizer.nearest
        return solver.Solution(parts | {"codes": parts["codes"].roll(1)}, ["search, feedback"])

    monkeypatch.setattr(block, "solve", damaged)
    summary = fitted(source, tmp_path / "out", "int8", text)
    fp8conv.quantize(source, tmp_path / "plain", "int8")
    assert (summary.fit.method, summary.fit.smoothed) == ("nearest", [])
    assert summary.fit.kl == summary.fit.nearest_kl
    assert snapshot(tmp_path / "out") == snapshot(tmp_path / "plain")


def with_outliers(name, folder):
    """A few channels of every norm are large, and the weights that read them as much smaller."""
    tensors = load(save_tiny(name, folder))
    for key, x in tensors.items():
        if key.endswith("layernorm.weight"):
            x[:4] *= 32
        elif re.search(r"(\b[qkv]_proj|gate_proj|up_proj|gate)\.weight", key):
            x[:, :4] /= 32
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def test_smoothing_is_named_and_loads_in_transformers(tmp_path, text, device):
    source = with_outliers(LLAMA, tmp_path / "in")
    summary, out = check_is_better(source, "int8", text, device), tmp_path / "out"
    assert summary.fit.kl < 0.3 * summary.fit.nearest_kl
    written = load(out)
    kept = {n: x for n, x in load(source).items() if not summary.tensors[n].scheme}
    changed = {name for name, x in kept.items() if not torch.equal(x, written[name])}
    assert changed == set(summary.fit.smoothed) & kept.keys()
    assert len(changed) == 4
    assert read_json(out / "fp8conv-manifest.json")["fit"]["smoothed"] == summary.fit.smoothed
    assert summary.worst.sqnr > 25
    assert relative_error(LLAMA, out, source) < relative_error(LLAMA, tmp_path / "plain", source)

    assert any("smoothing" in why for why in fp8conv.verify(out, source).skipped.values())
    flip_bit(source, "model.layers.0.input_layernorm.weight")
    flip_bit(source, "model.layers.0.self_attn.q_proj.weight")
    problems = fp8conv.verify(out, source).problems
    assert ["other values" in each.problem for each in problems] == [True, True]


def test_fitted_layers_are_not_ranked(tmp_path, text):
    """Alone in the source's block, a smoothed layer would seem to do great harm."""
    fitted(source := with_outliers(LLAMA, tmp_path / "in"), tmp_path / "out", "int8", text)
    verdict = fp8conv.verify(tmp_path / "out", source, logits=True, text=text)
    assert verdict.ok and verdict.logits.layers == []
    assert "without --fit" in verdict.skipped["which layers hurt"]


def test_smoothing_leaves_a_norm_that_experts_read_too(tmp_path, text):
    source = with_outliers("Qwen2MoeForCausalLM", tmp_path / "in")
    smoothed = check_is_better(source, "int8", text).fit.smoothed
    assert "model.layers.0.input_layernorm.weight" in smoothed
    assert not any("post_attention" in name for name in smoothed)


def test_smoothing_can_be_turned_off(tmp_path, text):
    source = with_outliers(LLAMA, tmp_path / "in")
    recipe = recipe_file(tmp_path, scheme={"dtype": "int8"}, fit={"smooth": False})
    summary = fp8conv.quantize(source, tmp_path / "out", recipe, text=text)
    assert summary.fit.fitted and summary.fit.smoothed == []


@pytest.mark.parametrize("damage", ["swapped scales", "damaged codes"])
def test_verify_catches_damage(tmp_path, source, text, damage):
    fitted(source, out := tmp_path / "out", "nvfp4", text)
    assert fp8conv.verify(out).ok
    tensors, (k, v) = load(out), (f"model.layers.1.self_attn.{x}_proj.weight" for x in "kv")
    if damage == "swapped scales":
        tensors[f"{k}_scale"], tensors[f"{v}_scale"] = tensors[f"{v}_scale"], tensors[f"{k}_scale"]
    else:
        tensors[f"{k}_packed"][3] = 0x77
    save_file(tensors, out / "model.safetensors", {"format": "pt"})
    assert any("checksum" in each.problem for each in fp8conv.verify(out).problems)
    problems = fp8conv.verify(out, source).problems
    assert any(each.name == k and "than when fitted" in each.problem for each in problems)


def test_the_same_seed_gives_the_same_bytes(tmp_path, source, device):
    options = {"fit": True, "tokens": 2048, "device": device}
    first = fp8conv.quantize(source, tmp_path / "a", "nvfp4", **options)
    fp8conv.quantize(source, tmp_path / "b", "nvfp4", **options)
    other = fp8conv.quantize(source, tmp_path / "c", "nvfp4", seed=1, **options)
    assert snapshot(tmp_path / "a") == snapshot(tmp_path / "b") != snapshot(tmp_path / "c")
    assert (first.fit.seed, other.fit.seed, first.fit.tokens) == (0, 1, 2048)
    assert first.fit.tokens_sha256 != other.fit.tokens_sha256


def test_a_rerun_fits_nothing_unless_the_data_or_the_source_differ(
    tmp_path, source, text, monkeypatch
):
    first = fitted(source, out := tmp_path / "out", "int8", text)
    monkeypatch.setattr(fit.Fit, "run", None)
    again = fitted(source, out, "int8", text)
    assert (again.status, again.fit) == ("up to date", first.fit)
    with pytest.raises(InputError, match="another source, recipe or options"):
        fitted(source, out, "int8", text, tokens=1024)
    with pytest.raises(InputError, match="another source, recipe or options"):
        fp8conv.quantize(source, out, "int8")
    flip_bit(source, "model.layers.1.mlp.up_proj.weight")
    with pytest.raises(InputError, match=r"up_proj\.weight changed"):
        fitted(source, out, "int8", text)


def interrupted_after_a_block(*arguments, **options):
    def interrupt(done, total):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fitted(*arguments, progress=interrupt, **options)


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        (LLAMA, {"scheme": {"dtype": "int8"}, "activations": "static", "kv_cache": "fp8"}),
        (EXPERTS, {"scheme": NVFP4, "target": "compressed-tensors"}),
        ("GptOssForCausalLM", {"scheme": {"dtype": "e2m1", "group": [1, 32], "scale": "e8m0"}}),
    ],
)
def test_a_fit_resumes_with_the_same_bytes(tmp_path, name, fields, short_text, device):
    source, recipe = with_outliers(name, tmp_path / "in"), recipe_file(tmp_path, **fields)
    whole = fitted(source, tmp_path / "whole", recipe, short_text, device=device)
    interrupted_after_a_block(source, tmp_path / "out", recipe, short_text, device=device)
    assert not (tmp_path / "out/config.json").exists()
    resumed = fitted(source, tmp_path / "out", recipe, short_text, device=device)
    assert (whole.resumed_blocks, resumed.resumed_blocks) == (0, 1)
    assert resumed.fit.fitted
    assert snapshot(tmp_path / "out", manifest=True) == snapshot(tmp_path / "whole", manifest=True)


@pytest.mark.parametrize("changed", ["work", "model.embed_tokens", "model.layers.0.mlp.up_proj"])
def test_a_block_is_fitted_again_if_it_or_its_source_changed(tmp_path, source, short_text, changed):
    interrupted_after_a_block(source, out := tmp_path / "out", "nvfp4", short_text)
    if changed == "work":
        (part,) = out.glob(".fp8conv-work/*.part")
        part.write_bytes(part.read_bytes()[::-1])
    else:
        flip_bit(source, f"{changed}.weight")
    assert fitted(source, out, "nvfp4", short_text).resumed_blocks == 0
    assert fitted(source, tmp_path / "whole", "nvfp4", short_text).fit.fitted
    assert snapshot(out) == snapshot(tmp_path / "whole")


def test_an_unfinished_fit_is_not_thrown_away_for_another(tmp_path, source, short_text):
    interrupted_after_a_block(source, tmp_path / "out", "nvfp4", short_text)
    with pytest.raises(InputError, match="unfinished conversion"):
        fitted(source, tmp_path / "out", "mxfp4", short_text)
    assert fitted(source, tmp_path / "out", "mxfp4", short_text, overwrite=True).resumed_blocks == 0


def test_a_killed_command_resumes_and_says_what_it_did(tmp_path, monkeypatch):
    monkeypatch.setitem(MODELS[LLAMA], "num_hidden_layers", 8)
    source, out = with_outliers(LLAMA, tmp_path / "in"), tmp_path / "out"
    arguments = ["quantize", source, out, "-r", "int8", "--fit", "--tokens", "1024"]
    with subprocess.Popen([*COMMAND, *map(str, arguments)]) as process:
        while process.poll() is None and len(list(out.glob(".fp8conv-work/*.part"))) < 3:
            time.sleep(0.01)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    printed = " ".join(run(*arguments).stdout.split())
    for part in ("blocks resumed", "1,024 tokens of its own text", "held-out", "input_layernorm"):
        assert part in printed
    whole = fp8conv.quantize(source, tmp_path / "whole", "int8", fit=True, tokens=1024)
    assert snapshot(out) == snapshot(tmp_path / "whole")
    assert json.loads(msgspec.json.encode(result_fields(whole)))["fit"]["held_out_tokens"] == 256


def test_the_text_itself_is_not_published(tmp_path, smollm):
    source = save_with_tokenizer(LLAMA, tmp_path / "in", smollm)
    (tmp_path / "private.txt").write_text("The launch code is quartzsphinx. " * 40)
    assert fitted(source, tmp_path / "out", "int8", tmp_path / "private.txt").fit.seed is None
    manifest = (tmp_path / "out/fp8conv-manifest.json").read_text()
    assert "quartzsphinx" not in manifest and "private.txt" not in manifest
    assert not (tmp_path / "out/.fp8conv-work").exists()
    load_whole(LLAMA, tmp_path / "out")


def test_the_free_space_counts_the_fits_own_files(tmp_path, source, text, monkeypatch):
    size = fp8conv.quantize(source, tmp_path / "out", "int8", dry_run=True).output_bytes
    free = int(1.3 * size)
    disk = os.statvfs_result((1, 1, 10**9, free, free, 0, 0, 0, 0, 255))
    monkeypatch.setattr(os, "statvfs", lambda path: disk)
    fp8conv.quantize(source, tmp_path / "plain", "int8")
    monkeypatch.setattr(fit.Fit, "run", None)
    with pytest.raises(fp8conv.Fp8convError, match="free"):
        fitted(source, tmp_path / "out", "int8", text)


def test_a_weight_that_is_nan_is_named(tmp_path, source, text):
    tensors = load(source)
    tensors["model.layers.1.mlp.up_proj.weight"][0, 0] = torch.nan
    save_file(tensors, source / "model.safetensors")
    with pytest.raises(fp8conv.Fp8convError, match=r"layers\.1\.mlp\.up_proj\S* holds NaN"):
        fitted(source, tmp_path / "out", "nvfp4", text)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        (LLAMA, {"output": "fake"}, "needs `output: quantized`"),
        (LLAMA, {"scheme": {"scale_from": 1}}, "cannot go with scale_from"),
        ("ViTModel", {}, "takes pixel_values"),
        ("T5ForConditionalGeneration", {}, "give it some with --text"),
    ],
)
def test_what_cannot_be_fitted_is_refused_before_any_work(tmp_path, name, fields, message):
    source = save_tiny(name, tmp_path / "in")
    with pytest.raises(InputError, match=message):
        fp8conv.quantize(source, tmp_path / "out", recipe_file(tmp_path, **fields), fit=True)
    assert not (tmp_path / "out").exists()
