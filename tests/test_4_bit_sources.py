"""4-bit checkpoints that other tools wrote, against those tools' own readers."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from checkpoints import SHAPELESS, load, quantization_config, recipe_file, save
from safetensors.torch import save_file
from tensors import assert_same_bytes, awkward, weights
from tiny_models import MODELS, ids_file, save_tiny

import fp8conv
from fp8conv import InputError, ops

DENSE, EXPERTS = "Qwen3ForCausalLM", "Qwen3MoeForCausalLM"
M = "model.layers.0.mlp.down_proj"
PLAIN_NVFP4 = {"dtype": "e2m1", "group": [1, 16], "scale": "e4m3"}
IGNORE = ["lm_head", "re:.*embed_tokens", "re:.*mlp.gate$"]


def decoded(folder, dtype="f32", device="cpu"):
    out = folder.with_name(f"{folder.stem}-{dtype}")
    fp8conv.dequantize(folder, out, dtype, device=device, sync=False)
    return load(out)


def compress(source, out, preset, **changes):
    from compressed_tensors.quantization import preset_name_to_scheme
    from llmcompressor import model_free_ptq

    scheme = preset_name_to_scheme(preset, ["Linear"])
    changes = {"observer": "memoryless_minmax"} | changes  # Its default, a search, is slow.
    scheme.weights = scheme.weights.model_copy(update=changes)
    model_free_ptq(source, out, scheme=scheme, ignore=IGNORE, device="cpu")
    return out


def decoded_by_compressed_tensors(folder):
    from compressed_tensors.entrypoints import convert

    converter = convert.CompressedTensorsDequantizer(str(folder), ignore=["re:.*norm"])
    convert.convert_checkpoint(str(folder), str(folder.with_name("read")), converter=converter)
    return load(folder.with_name("read"))


@pytest.mark.parametrize("name", [DENSE, EXPERTS])
@pytest.mark.parametrize(
    ("preset", "changes", "label"),
    [
        ("NVFP4A16", {}, "e2m1 1x16 e4m3"),
        ("NVFP4A16", {"observer": "nvfp4_expanded_mse"}, "e2m1 1x16 e4m3"),
        ("MXFP4A16", {}, "e2m1 1x32 e8m0"),
        ("MXFP4", {}, "e2m1 1x32 e8m0"),
        ("W4A16", {"group_size": 32}, "int4 1x32 bf16"),
        ("W4A16", {"group_size": None, "strategy": "channel"}, "int4 row bf16"),
    ],
)
def test_llm_compressors_output(
    tmp_path, name, preset, changes, label, device, small_stripes, monkeypatch
):
    monkeypatch.setitem(MODELS, name, MODELS[name] | {"num_hidden_layers": 1})
    source = save_tiny(name, tmp_path / "in")
    theirs = compress(source, tmp_path / "theirs", preset, **changes)
    ours, expected = decoded(theirs, "bf16", device), decoded_by_compressed_tensors(theirs)
    assert ours.keys() == expected.keys() == load(source).keys()
    for key, values in ours.items():
        assert_same_bytes(values, expected[key], key)
    assert list(fp8conv.inspect(theirs).schemes) == [label]
    assert fp8conv.verify(theirs, source, device=device).problems == []
    for recipe in ("fp8-block", "nvfp4"):
        fp8conv.quantize(theirs, tmp_path / recipe, recipe, device=device, sync=False)
        assert fp8conv.verify(tmp_path / recipe, theirs, device=device).problems == []


def test_int4_may_have_negative_scales(tmp_path, device):
    theirs = compress(save_tiny(DENSE, tmp_path / "in"), tmp_path / "theirs", "W4A16")
    before, tensors = decoded(theirs)[f"{M}.weight"], load(theirs)
    tensors[f"{M}.weight_scale"] *= -1
    save_file(tensors, theirs / "model.safetensors")
    assert_same_bytes(decoded(theirs, "bf16", device)[f"{M}.weight"], -before.bfloat16())


@pytest.fixture(scope="module")
def modelopt_exports(tmp_path_factory):
    folder, arguments = tmp_path_factory.mktemp("modelopt"), []
    for name in (DENSE, EXPERTS):
        arguments += [save_tiny(name, folder / name), folder / f"{name}-4", "NVFP4_DEFAULT_CFG"]
    script = Path(__file__).with_name("run_modelopt.py")
    environment = os.environ | {"PYTHONPATH": str(script.parents[1] / "scripts")}
    subprocess.run([sys.executable, script, *arguments], check=True, env=environment)
    return folder


@pytest.mark.xdist_group("modelopt")
@pytest.mark.parametrize("name", [DENSE, EXPERTS])
def test_modelopts_output_decodes_as_in_its_reader(modelopt_exports, name):
    theirs, source = modelopt_exports / f"{name}-4", modelopt_exports / name
    ours, expected = decoded(theirs), torch.load(theirs.with_suffix(".pt"))
    assert ours.keys() == load(source).keys()
    assert len(expected) == sum("_proj" in key for key in ours)
    for key, values in expected.items():
        assert torch.equal(ours[key], values), key  # Its table has no negative zero.
    verdict = fp8conv.verify(theirs, source, logits=True, text=ids_file(modelopt_exports))
    assert verdict.problems == []
    assert verdict.logits.rounded == ["activations"]


@pytest.mark.xdist_group("modelopt")
@pytest.mark.parametrize("name", [DENSE, EXPERTS])
def test_without_search_we_write_modelopts_bytes(tmp_path, modelopt_exports, name):
    recipe = recipe_file(tmp_path, target="modelopt", scheme=PLAIN_NVFP4, activations="static")
    fp8conv.quantize(modelopt_exports / name, tmp_path / "out", recipe, text=ids_file(tmp_path))
    ours, theirs = load(tmp_path / "out"), load(modelopt_exports / f"{name}-4")
    assert ours.keys() == theirs.keys()
    for key, tensor in theirs.items():
        assert (ours[key].dtype, ours[key].shape) == (tensor.dtype, tensor.shape), key
        if not key.endswith("input_scale"):
            assert_same_bytes(ours[key], tensor, key)
        elif "experts" not in key:  # It ran the model in bf16, and gives each expert its own.
            assert ours[key].item() == pytest.approx(tensor.item(), rel=0.03), key


def test_comfy_kitchens_output(tmp_path, device):
    """Its scales can be 0, and its first code is in the high half of a byte."""
    from comfy_kitchen.backends.eager import quantization as kitchen

    x, module = awkward(144, 80, torch.bfloat16), "double_blocks.0.img_attn.qkv"
    x[-1] = x[:, -1] = x.abs().max()  # Zeros there would be taken for padding.
    global_scale = x.abs().max().float() / 2688
    codes, scales = kitchen.quantize_nvfp4(x, global_scale)
    marker = torch.tensor(list(json.dumps({"format": "nvfp4"}).encode()), dtype=torch.uint8)
    parts = {"weight": codes, "weight_scale": scales, "weight_scale_2": global_scale}
    tensors = {f"{module}.{leaf}": part for leaf, part in (parts | {"comfy_quant": marker}).items()}
    theirs = save(tmp_path / "theirs", tensors, None)
    expected = kitchen.dequantize_nvfp4(codes, global_scale, scales, torch.float32)
    assert_same_bytes(decoded(theirs, device=device)[f"{module}.weight"], expected)
    source = save(tmp_path / "in", {f"{module}.weight": x}, None)
    assert fp8conv.verify(theirs, source, device=device).problems == []


def torchaos_mxfp4(x):
    """Its codes, its scales and their values."""
    from torchao.prototype.mx_formats.mx_tensor import to_dtype, to_mx

    kind = torch.float4_e2m1fn_x2
    scales, codes = to_mx(x, kind, 32)
    return codes.view(torch.uint8), scales, to_dtype(codes, scales, kind, 32, torch.float32)


def test_quarks_output(tmp_path, device):
    codes, scales, expected = torchaos_mxfp4(weights(64, 96))
    fp4 = {"dtype": "fp4", "qscheme": "per_group", "group_size": 32, "scale_format": "e8m0"}
    config = {
        "quant_method": "quark",
        "exclude": ["lm_head", "*.self_attn.*"],
        "global_quant_config": {"weight": fp4, "input_tensors": fp4 | {"is_dynamic": True}},
    }
    tensors = {f"{M}.weight": codes, f"{M}.weight_scale": scales.view(torch.uint8)}
    tensors["model.layers.0.self_attn.o_proj.weight"] = weights(64, 64)
    theirs = save(tmp_path / "theirs", tensors, SHAPELESS | {"quantization_config": config})
    assert fp8conv.verify(theirs).problems == []
    assert_same_bytes(decoded(theirs, device=device)[f"{M}.weight"], expected)


def test_deepseek_v4s_experts_are_4_bits_and_become_fp8_exactly(tmp_path, device):
    tensors, expected = {}, {}
    for number, leaf in enumerate(("w1", "w2", "w3")):
        module = f"layers.0.ffn.experts.0.{leaf}"
        codes, scales, expected[f"{module}.weight"] = torchaos_mxfp4(weights(128, 256, seed=number))
        tensors |= {f"{module}.weight": codes.view(torch.int8), f"{module}.scale": scales}
    attention = ops.quantize(weights(128, 256), ops.Scheme(group=(128, 128), scale="e8m0"))
    tensors["layers.0.attn.wq_b.weight"] = attention.codes
    tensors["layers.0.attn.wq_b.scale"] = attention.scales
    expected["layers.0.attn.wq_b.weight"] = ops.dequantize(attention, torch.float32).values
    fp8 = {"quant_method": "fp8", "weight_block_size": [128, 128], "scale_fmt": "ue8m0"}
    config = {"model_type": "deepseek_v4", "expert_dtype": "fp4", "quantization_config": fp8}
    theirs = save(tmp_path / "theirs", tensors, config)
    assert fp8conv.verify(theirs).problems == []

    summary = fp8conv.quantize(theirs, tmp_path / "out", "fp8-block-ue8m0", device=device)
    assert summary.exact == summary.quantized == 4
    assert '"expert_dtype": "fp8"' in (tmp_path / "out/config.json").read_text()
    for values in (decoded(theirs, device=device), decoded(tmp_path / "out")):
        assert values.keys() == expected.keys()
        for name in values:
            assert_same_bytes(values[name], expected[name], name)


@pytest.mark.parametrize("name", [DENSE, EXPERTS])
@pytest.mark.parametrize(
    ("first", "second"),
    [
        *(("mxfp4", r) for r in ("mxfp8", "fp8-block", "fp8-channel", "fp8-tensor", "nvfp4")),
        ("mxfp4", "mxfp4"),
        ("nvfp4", "nvfp4"),
    ],
)
def test_conversions_that_can_be_exact_are(tmp_path, name, first, second, device, small_stripes):
    source, out = tmp_path / "source", tmp_path / "out"
    target = "modelopt" if first == "nvfp4" else None
    assert not fp8conv.quantize(
        save_tiny(name, tmp_path / "in"), source, first, target=target
    ).exact
    summary = fp8conv.quantize(source, out, second, target=target, device=device, sync=False)
    assert summary.exact == summary.quantized > 0
    before, after = decoded(source), decoded(out)
    assert all(torch.equal(before[key], after[key]) for key in before)
    assert fp8conv.verify(out, source, device=device).problems == []


def test_nvfp4_changes_dialect_without_new_error(tmp_path):
    theirs = compress(save_tiny(EXPERTS, tmp_path / "in"), tmp_path / "theirs", "NVFP4A16")
    summary = fp8conv.quantize(theirs, tmp_path / "out", "nvfp4")
    assert quantization_config(tmp_path / "out")["quant_algo"] == "W4A16_NVFP4"
    assert summary.worst.sqnr > 130  # One divides by its global scale, and the other multiplies.


def test_a_conversion_that_cannot_be_exact_does_not_claim_it(tmp_path):
    x = weights(128, 128)
    x[0] *= 2.0**-20
    fp8conv.quantize(save(tmp_path / "in", {f"{M}.weight": x}, SHAPELESS), tmp_path / "4", "mxfp4")
    assert fp8conv.quantize(tmp_path / "4", tmp_path / "8", "fp8-block").exact == 0


def without(leaf):
    return lambda tensors: tensors.pop(f"{M}.{leaf}")


def changed(name, change):
    return lambda tensors: tensors.update({name: change(tensors[name])})


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (without("weight_global_scale"), "needs .*weight_global_scale"),
        (without("weight_scale"), "has no scale"),
        (without("weight_packed"), "whose quantized weight is missing"),
        (changed(f"{M}.weight_global_scale", torch.neg), "zero, negative, NaN or Inf"),
        (changed(f"{M}.weight_scale", lambda s: (-s.float()).to(s.dtype)), "zero, negative"),
        (changed(f"{M}.weight_scale", lambda s: s.view(torch.uint8)), "read as numbers"),
        (changed(f"{M}.weight_scale", lambda s: s.float()), "has F32 scales"),
        (changed(f"{M}.weight_packed", lambda c: c.view(torch.int32)), "not packed the way"),
        (changed(f"{M}.weight_packed", lambda c: c // 16 + c % 16 * 16), "further from the source"),
        (changed(f"{M}.weight_global_scale", torch.reciprocal), "further from the source"),
        (
            changed("model.layers.0.mlp.up_proj.weight_global_scale", lambda s: s * 1.001),
            "differ in their global scale",
        ),
    ],
)
def test_verify_finds_damage_without_a_manifest(tmp_path, damage, message, device):
    source, out = save_tiny(DENSE, tmp_path / "in"), tmp_path / "out"
    fp8conv.quantize(source, out, "nvfp4", sync=False)
    (out / "fp8conv-manifest.json").unlink()
    assert fp8conv.verify(out, source, device=device).problems == []
    tensors = load(out)
    damage(tensors)
    save_file(tensors, out / "model.safetensors")
    problems = fp8conv.verify(out, source, device=device).problems
    assert any(re.search(message, each.problem) for each in problems), problems


def test_nibbles_without_a_config_are_never_guessed(tmp_path):
    fp8conv.quantize(
        save_tiny(DENSE, tmp_path / "in"), tmp_path / "out", "nvfp4", target="modelopt"
    )
    with pytest.raises(InputError, match="no config says how"):
        fp8conv.dequantize(save(tmp_path / "bare", load(tmp_path / "out"), None), tmp_path / "back")
