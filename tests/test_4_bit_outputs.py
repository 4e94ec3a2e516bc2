"""What the 4-bit recipes and the modelopt target write, in the loaders that take it."""

import pytest
import torch
import transformers
from checkpoints import (
    LLAMA,
    MOE,
    STACKED,
    load,
    model_tensors,
    quantization_config,
    read_json,
    recipe_file,
    run,
    save,
)
from tensors import assert_same_bytes
from test_4_bit_sources import DENSE, EXPERTS, decoded, decoded_by_compressed_tensors
from tiny_models import ids_file, load_whole, output_of, relative_error, save_tiny, token_rows

import fp8conv
from fp8conv import InputError, ops

NVFP4 = {"dtype": "e2m1", "group": [1, 16], "scale": "e4m3", "search": True}
MXFP4 = {"dtype": "e2m1", "group": [1, 32], "scale": "e8m0", "scale_rounding": "even"}
KEEP_EXPERTS = [{"match": "**.experts.**", "keep": True}]
GPT_OSS = "GptOssForCausalLM"
CLOSE = 0.6  # A right conversion of these models stays under it, and wrong nibbles give over 1.


def attention_in(**scheme):
    return [{"match": "**.self_attn.*", "scheme": {"dtype": "e4m3"} | scheme}]


@pytest.mark.parametrize(
    ("name", "recipe", "dtype"),
    [
        *((DENSE, r, d) for r in ("nvfp4", "mxfp4") for d in ("bfloat16", "float16", "float32")),
        (EXPERTS, "mxfp4", "bfloat16"),
        (GPT_OSS, "mxfp4", "bfloat16"),
        ("Gemma3ForConditionalGeneration", "nvfp4", "bfloat16"),
        ("Gemma3ForConditionalGeneration", "mxfp4", "bfloat16"),
    ],
)
def test_transformers_gives_what_we_decode(tmp_path, name, recipe, dtype):
    source, out = save_tiny(name, tmp_path / "in", getattr(torch, dtype)), tmp_path / "out"
    fp8conv.quantize(source, out, recipe, sync=False)
    fp8conv.dequantize(out, tmp_path / "back")
    assert 0 < relative_error(name, out, source) < CLOSE
    theirs, ours = (output_of(load_whole(name, folder)) for folder in (out, tmp_path / "back"))
    assert (theirs - ours).norm() < 0.03 * ours.norm()
    verdict = fp8conv.verify(out, source, logits=True, text=ids_file(tmp_path))
    assert verdict.problems == []
    assert "transformers finds a place for every tensor" in verdict.checked


@pytest.mark.parametrize("config", [LLAMA, MOE, STACKED], ids=["dense", "experts", "stacked"])
def test_each_fused_matrix_has_one_global_scale(tmp_path, config, device, small_stripes):
    source = save(tmp_path / "in", model_tensors(config), config, shards=4)
    options = {"target": "modelopt", "max_shard_size": 50_000, "device": device}
    fp8conv.quantize(source, tmp_path / "out", "nvfp4", **options)
    written, tensors = load(tmp_path / "out"), load(source)
    mlp = "model.layers.1.mlp" + ("" if config is LLAMA else ".experts.1")
    if config is STACKED:
        gate, up = tensors["model.layers.1.mlp.experts.gate_up_proj"][1].T.chunk(2)
        down = tensors["model.layers.1.mlp.experts.down_proj"][1].T
        leaves = {"gate": gate, "up": up, "down": down}
        tensors |= {f"{mlp}.{leaf}_proj.weight": x for leaf, x in leaves.items()}
    matrices = [[f"{mlp}.gate", f"{mlp}.up"], [f"{mlp}.down"]]
    if config is not STACKED:
        matrices.append([f"model.layers.0.self_attn.{letter}" for letter in "qkv"])
    for names in ([f"{stem}_proj.weight" for stem in stems] for stems in matrices):
        expected = ops.quantize(torch.cat([tensors[name] for name in names]), "nvfp4")
        assert_same_bytes(torch.cat([written[name] for name in names]), expected.codes)
        assert_same_bytes(torch.cat([written[f"{n}_scale"] for n in names]), expected.scales)
        assert {written[f"{n}_scale_2"].item() for n in names} == {expected.global_scale.item()}
    assert fp8conv.verify(tmp_path / "out", source, device=device).problems == []


def test_both_dialects_hold_the_same_codes_and_reciprocal_scales(tmp_path, device):
    source, text = save_tiny(EXPERTS, tmp_path / "in"), ids_file(tmp_path)
    recipe = recipe_file(tmp_path, scheme=NVFP4, activations="static")
    for target in ("modelopt", "compressed-tensors"):
        fp8conv.quantize(source, tmp_path / target, recipe, target=target, text=text, device=device)
    nvidias, ours = load(tmp_path / "modelopt"), load(tmp_path / "compressed-tensors")
    for module in (name.removesuffix(".input_scale") for name in nvidias if "input_scale" in name):
        assert_same_bytes(ours[f"{module}.weight_packed"], nvidias[f"{module}.weight"])
        assert_same_bytes(ours[f"{module}.weight_scale"], nvidias[f"{module}.weight_scale"])
        assert ours[f"{module}.weight_global_scale"] == 1 / nvidias[f"{module}.weight_scale_2"]
        product = ours[f"{module}.input_global_scale"] * nvidias[f"{module}.input_scale"]
        assert product.item() == pytest.approx(1)
    kls = [
        fp8conv.verify(tmp_path / name, source, logits=True, text=text, device=device).logits.kl
        for name in ("modelopt", "compressed-tensors")
    ]
    assert kls[0] == pytest.approx(kls[1], rel=0.1)


def test_compressed_tensors_reads_our_nvfp4_experts(tmp_path):
    out = tmp_path / "out"
    fp8conv.quantize(save_tiny(EXPERTS, tmp_path / "in"), out, "nvfp4", target="compressed-tensors")
    ours, theirs = decoded(out, "bf16"), decoded_by_compressed_tensors(out)
    for name in ours:
        assert_same_bytes(ours[name], theirs[name], name)


@pytest.mark.parametrize("scheme", [NVFP4, MXFP4], ids=["nvfp4", "mxfp4"])
def test_w4a4_is_rounded_as_compressed_tensors_rounds_it(tmp_path, scheme):
    source, text, is_nvfp4 = save_tiny(DENSE, tmp_path / "in"), ids_file(tmp_path), scheme is NVFP4
    recipe = recipe_file(tmp_path, scheme=scheme, activations="static" if is_nvfp4 else "dynamic")
    fp8conv.quantize(source, tmp_path / "out", recipe, text=text if is_nvfp4 else None)
    reported = fp8conv.verify(tmp_path / "out", source, logits=True, text=text).logits
    with torch.no_grad():
        p, q = (
            load_whole(DENSE, folder)(token_rows()).logits[:, :-1].float().log_softmax(-1)
            for folder in (source, tmp_path / "out")
        )
    assert reported.rounded == ["activations"]
    assert reported.kl == pytest.approx((p.exp() * (p - q)).sum(-1).mean().item(), rel=0.1)


@pytest.mark.parametrize(
    ("name", "fields", "method"),
    [
        (EXPERTS, {"scheme": NVFP4}, "modelopt"),
        (EXPERTS, {"scheme": NVFP4, "target": "compressed-tensors"}, "compressed-tensors"),
        (EXPERTS, {"scheme": NVFP4, "rules": attention_in()}, "compressed-tensors"),
        (DENSE, {"target": "modelopt"}, "modelopt"),
        (EXPERTS, {"scheme": MXFP4, "rules": KEEP_EXPERTS}, "compressed-tensors"),
        (EXPERTS, {"scheme": {"dtype": "int8"}, "rules": KEEP_EXPERTS}, "compressed-tensors"),
    ],
)
def test_transformers_refuses_what_it_would_turn_into_noise(tmp_path, name, fields, method):
    source, out = save_tiny(name, tmp_path / "in"), tmp_path / "out"
    summary = fp8conv.quantize(source, out, recipe_file(tmp_path, **fields))
    assert quantization_config(out)["quant_method"] == method
    assert any("for transformers, dequantize" in note for note in summary.notes)
    with pytest.raises(ValueError, match="run fp8conv dequantize"):
        transformers.AutoModelForCausalLM.from_pretrained(out)
    fp8conv.dequantize(out, tmp_path / "back")
    assert 0 < relative_error(name, tmp_path / "back", source) < CLOSE


def test_mxfp4_experts_with_fp8_attention_load(tmp_path):
    source = save_tiny(EXPERTS, tmp_path / "in")
    recipe = recipe_file(tmp_path, rules=[{"match": "**.experts.**", "scheme": MXFP4}])
    summary = fp8conv.quantize(source, tmp_path / "out", recipe)
    assert set(summary.schemes) == {"e4m3 row", "e2m1 1x32 e8m0 even"}
    assert 0 < relative_error(EXPERTS, tmp_path / "out", source) < CLOSE


def test_nvfp4_experts_quantizes_nothing_else_and_needs_no_text(tmp_path):
    source, out = save_tiny("Qwen2MoeForCausalLM", tmp_path / "in"), tmp_path / "out"
    summary = fp8conv.quantize(source, out, "nvfp4-experts")
    quantized = {name for name, entry in summary.tensors.items() if entry.scheme}
    assert quantized == {name for name in load(source) if ".experts." in name}
    scales = [x.item() for name, x in load(out).items() if name.endswith("input_scale")]
    assert scales == [1] * len(quantized)
    assert quantization_config(out)["quant_algo"] == "NVFP4"
    assert fp8conv.verify(out, source, logits=True, text=ids_file(tmp_path)).problems == []


def test_modelopts_two_configs_describe_a_mixture_and_its_kv_scales(tmp_path):
    source, out, text = save_tiny(EXPERTS, tmp_path / "in"), tmp_path / "out", ids_file(tmp_path)
    rules = attention_in(group="tensor")
    recipe = recipe_file(tmp_path, scheme=NVFP4, rules=rules, activations="static", kv_cache="fp8")
    fp8conv.quantize(source, out, recipe, text=text)
    flat, nested = quantization_config(out), read_json(out / "hf_quant_config.json")["quantization"]
    assert flat["quant_algo"] == nested["quant_algo"] == "MIXED_PRECISION"
    assert flat["ignore"] == nested["exclude_modules"]
    assert (flat["kv_cache_scheme"]["num_bits"], nested["kv_cache_quant_algo"]) == (8, "FP8")
    layers = flat["quantized_layers"]
    assert layers == nested["quantized_layers"]
    assert layers["model.layers.1.mlp.experts"] == {"quant_algo": "NVFP4", "group_size": 16}
    assert layers["model.layers.1.self_attn.q_proj"] == {"quant_algo": "FP8"}
    assert load(out)["model.layers.1.self_attn.v_proj.v_scale"].shape == ()
    verdict = fp8conv.verify(out, source, logits=True, text=text)
    assert (verdict.problems, verdict.logits.rounded) == ([], ["activations", "the KV cache"])
    fp8conv.quantize(out, tmp_path / "fp8")
    assert "hf_quant_config.json" not in {path.name for path in (tmp_path / "fp8").iterdir()}
    assert "model.layers.1.self_attn.v_scale" in load(tmp_path / "fp8")


def test_no_excluded_name_lies_within_that_of_a_quantized_layer(tmp_path):
    """vLLM would leave that layer unquantized too."""
    tensors = model_tensors()
    tensors["model.layers.0.mlp.gate.weight"] = tensors["lm_head.weight"][:4].clone()
    fp8conv.quantize(save(tmp_path / "in", tensors), tmp_path / "out", "nvfp4", target="modelopt")
    assert "model.layers.0.mlp.gat[e]" in quantization_config(tmp_path / "out")["ignore"]
    assert fp8conv.verify(tmp_path / "out", tmp_path / "in").problems == []


@pytest.mark.parametrize("striped", [False, True])
def test_gpt_oss_gets_its_own_layout_and_comes_back(tmp_path, striped, device, request):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    if striped:
        request.getfixturevalue("small_stripes")
    source, out = save_tiny(GPT_OSS, tmp_path / "in"), tmp_path / "out"
    summary = fp8conv.quantize(source, out, "mxfp4", device=device)
    assert (summary.quantized, quantization_config(out)["quant_method"]) == (4, "mxfp4")
    written, back = load(out), decoded(out, "bf16", device)
    for name, x in load(source).items():
        if not name.endswith("_proj"):
            assert_same_bytes(written[name], x)
            continue
        blocks, scales = written[f"{name}_blocks"], written[f"{name}_scales"]
        assert blocks.shape == (len(x), x.shape[2], x.shape[1] // 32, 16)
        assert_same_bytes(back[name], convert_moe_packed_tensors(blocks, scales), name)
        assert_same_bytes(back[name], ops.fake_quantize(x.mT, "mxfp4").values.mT, name)
    assert fp8conv.verify(out, source, device=device).problems == []
    assert fp8conv.quantize(out, tmp_path / "again", "mxfp4", device=device).exact == 4


@pytest.mark.parametrize("recipe", ["nvfp4", "mxfp4"])
def test_fake_output_holds_the_values_of_the_real_one(tmp_path, recipe):
    source, scheme = save(tmp_path / "in", config=MOE), NVFP4 if recipe == "nvfp4" else MXFP4
    fp8conv.quantize(source, tmp_path / "fake", recipe_file(tmp_path, scheme=scheme, output="fake"))
    fp8conv.quantize(source, tmp_path / "real", recipe)
    for name, values in decoded(tmp_path / "real", "bf16").items():
        assert_same_bytes(load(tmp_path / "fake")[name], values, name)


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        (DENSE, {"scheme": {"dtype": "e2m1"}}, r"needs group: \[1, 16\]"),
        (DENSE, {"scheme": {"scale": "e4m3"}}, "needs dtype: e2m1"),
        (DENSE, {"scheme": MXFP4 | {"search": True}}, "needs scale: e4m3"),
        (DENSE, {"scheme": NVFP4 | {"scale_from": 1}}, "two levels"),
        (DENSE, {"scheme": MXFP4 | {"group": [1, 64]}}, "only as NVFP4 and MXFP4; --target raw"),
        (DENSE, {"scheme": MXFP4, "activations": {"static": 1}}, "not supported with MXFP4"),
        (DENSE, {"scheme": NVFP4, "activations": {"static": 0}}, "positive number"),
        (DENSE, {"scheme": MXFP4, "target": "modelopt"}, "--target compressed-tensors can"),
        (DENSE, {"scheme": MXFP4, "target": "gpt-oss"}, "for gpt-oss alone"),
        (DENSE, {"scheme": {"group": "tensor"}, "target": "modelopt"}, "with static activations"),
        (EXPERTS, {"target": "modelopt"}, "not supported for experts"),
        (EXPERTS, {"scheme": NVFP4, "target": "modelopt", "rules": attention_in()}, "cannot mix"),
        (GPT_OSS, {"scheme": MXFP4, "rules": attention_in()}, "only the experts"),
        (GPT_OSS, {"scheme": MXFP4, "output": "fake"}, "stored transposed"),
        (
            GPT_OSS,
            {"scheme": MXFP4, "rules": [{"match": "model.layers.0.**", "keep": True}]},
            "cannot be kept",
        ),
    ],
)
def test_what_no_loader_takes_is_refused(tmp_path, name, fields, message):
    source = save_tiny(name, tmp_path / "in")
    with pytest.raises(InputError, match=message):
        fp8conv.quantize(source, tmp_path / "out", recipe_file(tmp_path, **fields))
    assert not (tmp_path / "out").exists()


def test_the_summary_says_which_dialect_and_what_is_exact(tmp_path):
    source = save(tmp_path / "in", config=MOE)
    assert run("quantize", source, tmp_path / "mx", "-r", "mxfp4").returncode == 0
    printed = " ".join(
        run("quantize", tmp_path / "mx", tmp_path / "nv", "-r", "nvfp4").stdout.split()
    )
    assert "all quantized tensors hold the source's values exactly" in printed
    assert "This is ModelOpt's dialect" in printed
    assert read_json(tmp_path / "nv/fp8conv-manifest.json")["recipe"]["target"] == "modelopt"
