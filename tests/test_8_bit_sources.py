"""Other tools' and vendors' 8-bit layouts: each is inspected, verified, decoded and requantized."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from checkpoints import LLAMA, SHAPELESS, STACKED, load, model_tensors, read_json, run, save
from safetensors.torch import save_file
from tensors import assert_same_bytes, weights
from test_comfyui import flux_shapes
from test_foreign import ALL, BLOCKS, FP8, M, modelopt, product
from tiny_models import relative_error

import fp8conv
from fp8conv import InputError

GPTQ = {"quant_method": "gptq", "bits": 8, "group_size": 128, "sym": True}
PRODUCED = [
    *(f"torchao-{each}" for each in ("fp8", "fp8-tensor", "int8", "int8-groups", "intx", "mxfp8")),
    *("torchao-experts", "bitsandbytes", "quanto-qint8", "quanto-qfloat8", "gptq"),
    *("sdnq-fp8", "sdnq-groups", "sdnq-transposed"),
    *("auto-round-int8", "auto-round-mxfp8", "auto-round-blocks"),
]


@pytest.fixture(scope="module")
def produced(tmp_path_factory, smollm):
    folder, script = tmp_path_factory.mktemp("8-bit"), Path(__file__).with_name("run_producers.py")
    command = [sys.executable, script, folder, smollm]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "HF_HUB_OFFLINE": "1"}
    ran = subprocess.run(command, env=environment, cwd=folder, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr[-3000:]
    return folder


@pytest.mark.xdist_group("producers")
@pytest.mark.parametrize("name", PRODUCED)
def test_what_a_library_saves_decodes_as_in_that_library(tmp_path, produced, name, small_stripes):
    theirs, has_experts = produced / name, name.endswith("experts")
    source = produced / ("experts" if has_experts else "dense")
    assert sum(fp8conv.inspect(theirs).schemes.values()) == (4 if has_experts else 14)
    assert fp8conv.verify(theirs, source).problems == []
    fp8conv.dequantize(theirs, tmp_path / "back", "f32")
    back = load(tmp_path / "back")
    assert back.keys() == load(source).keys()
    if not name.startswith("auto-round"):  # Its layouts are GPTQ's and those of other tests.
        for key, expected in torch.load(produced / f"{name}.pt").items():
            torch.testing.assert_close(back[key], expected, rtol=2**-8, atol=0)  # Some use bf16.
    fp8conv.quantize(theirs, tmp_path / "ours")
    assert fp8conv.verify(tmp_path / "ours", theirs).problems == []
    model = "Qwen3MoeForCausalLM" if has_experts else "Qwen3ForCausalLM"
    assert relative_error(model, tmp_path / "ours", source) < 0.2


@pytest.mark.xdist_group("producers")
def test_modelopts_stacked_experts_come_back(tmp_path, produced):
    theirs, source = produced / "modelopt", produced / "llama4"
    assert load(theirs)["model.layers.0.feed_forward.experts.down_proj"].dtype == FP8
    assert fp8conv.verify(theirs, source).problems == []
    fp8conv.dequantize(theirs, tmp_path / "back")
    assert 0 < relative_error("Llama4ForCausalLM", tmp_path / "back", source) < 0.2


@pytest.mark.parametrize("group", [64, 512])
def test_gptqs_words_and_negative_scales_decode_exactly(tmp_path, group, device, small_stripes):
    """It takes two bands. A group of 512 is a whole row."""
    codes, scales = codes_and_scales((512, 300), (512 // group, 300), torch.int8)
    scales = (scales * weights(*scales.shape, seed=5).sign()).half()
    shifted = (codes.long() + 128).view(-1, 4, 300) << torch.arange(0, 32, 8)[:, None]
    tensors = {f"{M}.qweight": shifted.sum(1).int(), f"{M}.scales": scales}
    tensors[f"{M}.qzeros"] = torch.full((len(scales), 75), 0x7F7F7F7F, dtype=torch.int32)
    config = SHAPELESS | {"quantization_config": GPTQ | {"group_size": 64 if group == 64 else -1}}
    source = save(tmp_path / "in", tensors, config)
    assert fp8conv.verify(source, device=device).problems == []
    fp8conv.dequantize(source, tmp_path / "back", "f32", device=device)
    expected = product(codes.T, scales.T, (1, group))
    assert_same_bytes(load(tmp_path / "back")[f"{M}.weight"], expected)
    assert_requantizes_as_its_values(tmp_path, source, device=device)


def codes_and_scales(shape, scale_shape, dtype=FP8, seed=0):
    codes = (2000 * weights(*shape, seed=seed)).clamp(-127, 127).to(dtype)
    return codes, weights(*scale_shape, dtype=torch.float32, seed=seed + 1).abs() + 0.01


def decoded(source, folder):
    """In float32, after a verification that finds nothing."""
    assert fp8conv.verify(source).problems == []
    fp8conv.dequantize(source, folder / "back", "f32")
    return load(folder / "back")


def quark(dtype, qscheme, **more):
    weight = {"dtype": dtype, "qscheme": qscheme, "symmetric": True} | more
    return {"quant_method": "quark", "global_quant_config": {"weight": weight}}


ROWS, I8 = (1, ALL), torch.int8
INT8_BLOCKS = {"quant_method": "blockwise_int8", "weight_block_size": [128, 128]}


@pytest.mark.parametrize(
    ("config", "dtype", "leaf", "shape", "block"),
    [
        ({"quant_method": "fbgemm_fp8"}, FP8, "weight_scale", (192, 1), ROWS),
        ({"quant_method": "w8a8_fp8"}, FP8, "weight_scale", (192, 1), ROWS),
        ({"quant_method": "w8a8_int8"}, I8, "weight_scale", (192, 1), ROWS),
        ({"quant_method": "gemma"}, I8, "weight_scale", (192, 1), ROWS),
        (INT8_BLOCKS, I8, "weight_scale_inv", (2, 3), (128, 128)),
        (BLOCKS | {"quant_method": "deepseek_v4_fp8"}, FP8, "scale", (2, 3), (128, 128)),
        (quark("fp8_e4m3", "per_channel", ch_axis=0), FP8, "weight_scale", (192,), ROWS),
        (quark("int8", "per_channel", ch_axis=0), I8, "weight_scale", (192,), ROWS),
        (quark("int8", "per_tensor"), I8, "weight_scale", (), (ALL, ALL)),
        (
            quark("fp8_e4m3", "per_block", block_size=[128, 128]),
            *(FP8, "weight_scale", (2, 3), (128, 128)),
        ),
        (modelopt("W8A16_FP8"), FP8, "weight_scale", (), (ALL, ALL)),
        (modelopt("INT8_PB_WO") | {"group_size": 64}, I8, "weight_scale", (192, 6), (1, 64)),
        (modelopt("FP8_BLOCK_SCALES"), FP8, "weight_scale_inv", (2, 3), (128, 128)),
        ({"quant_algo": "W8A16_FP8"}, FP8, "weight_scale", (), (ALL, ALL)),
    ],
    ids=str,
)
def test_another_label_on_a_known_layout(tmp_path, config, dtype, leaf, shape, block):
    codes, scales = codes_and_scales((192, 384), shape, dtype)
    tensors = {f"{M}.weight": codes, f"{M}.{leaf}": scales}
    source = save(tmp_path / "in", tensors, SHAPELESS | {"quantization_config": config}, shards=2)
    assert_same_bytes(decoded(source, tmp_path)[f"{M}.weight"], product(codes, scales, block))
    assert "quant" not in (tmp_path / "back/config.json").read_text()


@pytest.mark.parametrize("form", ["fbgemm", "modelopt", "dotted"])
def test_stacked_experts_under_each_name_for_their_scales(tmp_path, form):
    """Llama-4's stacks are [in, out]. transformers gives fbgemm's two stacks unlike shapes."""
    layer, tensors, expected = "model.layers.0.mlp.experts.", {}, {}
    for name, shape in {"gate_up_proj": (3, 256, 256), "down_proj": (3, 128, 256)}.items():
        leaf, scale_shape = {
            "fbgemm": ("_scale", (3, 1, 256) if "up" in name else (3, 256, 1)),
            "modelopt": ("_weight_scale", ()),
            "dotted": (".weight_scale", (3,)),
        }[form]
        codes, scales = codes_and_scales(shape, scale_shape)
        tensors |= {layer + name: codes, layer + name + leaf: scales}
        expected[layer + name] = codes.float() * scales.reshape(-1, 1, 256 if "fb" in form else 1)
    config = {"quant_method": "fbgemm_fp8"} if form == "fbgemm" else modelopt("W8A16_FP8")
    model = SHAPELESS | {"model_type": STACKED["model_type"], "hidden_size": 256}
    source = save(tmp_path / "in", tensors, model | {"quantization_config": config})
    back = decoded(source, tmp_path)
    for name in expected:
        assert_same_bytes(back[name], expected[name])
    assert_requantizes_as_its_values(tmp_path, source)


def assert_requantizes_as_its_values(folder, source, recipe="int8", device="cpu"):
    for name, each in (("direct", source), ("stepwise", folder / "back")):
        fp8conv.quantize(each, folder / name, recipe, device=device)
    direct, stepwise = load(folder / "direct"), load(folder / "stepwise")
    assert direct.keys() == stepwise.keys()
    for name in direct:
        assert_same_bytes(direct[name], stepwise[name].to(direct[name].dtype), name)
    assert fp8conv.verify(folder / "direct", source).problems == []


def test_an_embedding_in_shards_with_one_scale(tmp_path):
    table, scale = "model.layers.0.ple.ngram_embedding", torch.tensor([0.25], dtype=torch.bfloat16)
    shards = {
        f"{table}.shard_{i}.weight": codes_and_scales((40, 16), (), seed=i)[0] for i in (0, 1)
    }
    codes, scales = codes_and_scales((128, 128), (1, 1))
    tensors = {
        f"{table}.weight_scale": scale,
        f"{M}.weight": codes,
        f"{M}.weight_scale_inv": scales,
    }
    config = SHAPELESS | {"quantization_config": BLOCKS, "ple_embedding_dtype": "float8_e4m3fn"}
    source = save(tmp_path / "in", tensors | shards, config, shards=2)
    back = decoded(source, tmp_path)
    assert back.keys() == {*shards, f"{M}.weight"}
    for name in shards:
        assert_same_bytes(back[name], shards[name].float() / 4)
    assert_requantizes_as_its_values(tmp_path, source, "fp8-block")
    config = read_json(tmp_path / "direct/config.json")
    assert "ple_embedding_dtype" not in config
    assert f"{table}.shard_0" in config["quantization_config"]["ignored_layers"]


@pytest.mark.parametrize("grid_rows", [12, 11], ids=["a grid for each slab", "one grid"])
def test_a_qkv_of_slabs_becomes_three_weights(tmp_path, grid_rows, small_stripes, device):
    """Two slabs, each with two heads of q, one of k and one of v: 384 + 192 + 128 rows."""
    attention = "model.layers.0.self_attn"
    codes, scales = codes_and_scales((1408, 256), (grid_rows, 2))
    tensors = {
        f"{attention}.qkv_proj.weight": codes,
        f"{attention}.o_proj.weight": weights(256, 512),
    }
    tensors[f"{attention}.qkv_proj.weight_scale_inv"] = scales
    config = SHAPELESS | {"model_type": "mimo_v2", "attention_projection_layout": "fused_qkv"}
    config |= {"num_key_value_heads": 2, "head_dim": 192, "v_head_dim": 128}
    config["quantization_config"] = BLOCKS | {"ignored_layers": [f"{attention}.o_proj"]}
    source = save(tmp_path / "in", tensors, config)
    assert fp8conv.verify(source, device=device).problems == []
    fp8conv.dequantize(source, tmp_path / "back", "f32", device=device)

    slabs = product(codes, scales[:11], (128, 128)).chunk(2)
    if grid_rows == 12:
        slabs = [
            product(c, s, (128, 128)) for c, s in zip(codes.chunk(2), scales.chunk(2), strict=True)
        ]
    for letter, *pieces in zip(
        "qkv", *(slab.split([384, 192, 128]) for slab in slabs), strict=True
    ):
        found = load(tmp_path / "back")[f"{attention}.{letter}_proj.weight"]
        assert_same_bytes(found, torch.cat(pieces))
    assert "attention_projection_layout" not in read_json(tmp_path / "back/config.json")
    assert_requantizes_as_its_values(tmp_path, source)


def with_row_scales(shapes, dtype=FP8):
    tensors = {}
    for number, shape in enumerate(shapes):
        codes, scales = codes_and_scales(shape, shape[:1], dtype, seed=number)
        tensors |= {f"layers.0.w{number}.weight": codes, f"layers.0.w{number}.weight_scale": scales}
    return tensors


def test_row_scales_that_no_config_mentions_are_read_unless_all_is_square(tmp_path):
    config = {"_class_name": "Ideogram4Transformer2DModel"}
    tensors = with_row_scales([(64, 64), (96, 64)])
    back = decoded(save(tmp_path / "in", tensors, config), tmp_path)
    for name in back:
        assert_same_bytes(back[name], tensors[name].float() * tensors[f"{name}_scale"][:, None])
    with pytest.raises(InputError, match=r"w0\.weight is square.*rows or its columns"):
        fp8conv.dequantize(
            save(tmp_path / "sq", with_row_scales([(64, 64)]), config), tmp_path / "x"
        )


def test_a_language_model_whose_config_hides_its_scales_decodes_but_fails_verify(tmp_path):
    source = save(tmp_path / "in", with_row_scales([(96, 64)], I8), SHAPELESS)
    (problem,) = fp8conv.verify(source).problems
    assert "loaders would ignore their scales" in problem.problem
    fp8conv.dequantize(source, tmp_path / "back")
    assert load(tmp_path / "back").keys() == {"layers.0.w0.weight"}


@pytest.mark.parametrize("dtype", [FP8, torch.float8_e5m2], ids=str)
def test_a_plain_cast_is_read_and_lost_scales_are_not(tmp_path, dtype, device, small_stripes):
    shapes = flux_shapes(64) | {"patch.weight": (8, 4, 3, 3), "pos": (1, 5, 8), "gain": ()}
    original = {name: 8 * weights(*shape, seed=len(name)) for name, shape in shapes.items()}
    cast, files = {n: x.to(dtype) for n, x in original.items()}, {}
    largest = torch.full((64, 320), torch.finfo(dtype).max).to(dtype)
    lost = cast | {"single_blocks.0.linear2.weight": largest}
    for name, tensors in {"original": original, "cast": cast, "lost": lost}.items():
        save_file(tensors, files.setdefault(name, tmp_path / f"{name}.safetensors"))
    assert fp8conv.inspect(files["cast"]).dialect == "cast to FP8, with no scales"
    assert fp8conv.verify(files["cast"], files["original"], device=device).problems == []
    fp8conv.dequantize(files["cast"], tmp_path / "back.safetensors", device=device)
    for name, x in load(tmp_path / "back.safetensors").items():
        assert_same_bytes(x, cast[name].bfloat16(), name)
    fp8conv.quantize(files["cast"], tmp_path / "out.safetensors", "comfyui-mxfp8", device=device)
    assert fp8conv.verify(tmp_path / "out.safetensors", files["cast"]).problems == []
    with pytest.raises(InputError, match=r"linear2\.weight has no scale.*its scale was lost"):
        fp8conv.dequantize(files["lost"], tmp_path / "none.safetensors", device=device)
    assert not (tmp_path / "none.safetensors").exists()


@pytest.mark.parametrize(
    ("marker", "listed", "dtype"),
    [
        (None, {"format": "int8_tensorwise"}, I8),
        (None, "int8_tensorwise", I8),
        (bytes(27), None, FP8),
        (b'{"full_precision_matrix_mult": true}', None, FP8),
        (b'{"format": "int8_tensorwise"}\0\0', None, I8),
    ],
)
def test_comfyui_files_as_converters_write_them(tmp_path, marker, listed, dtype):
    prefix, metadata = "model.diffusion_model.", None
    tensors = {prefix + n: x for n, x in with_row_scales([(64, 64), (96, 64)], dtype).items()}
    modules = ["layers.0.w0", "layers.0.w1"]
    if listed:
        metadata = {
            "_quantization_metadata": json.dumps({"layers": dict.fromkeys(modules, listed)})
        }
    for module in modules if marker else ():
        tensors[f"{prefix}{module}.comfy_quant"] = torch.tensor(list(marker), dtype=torch.uint8)
    tensors["unmarked.weight"] = weights(8, 8).to(FP8)  # ComfyUI only casts it.
    save_file(tensors, tmp_path / "in.safetensors", metadata)
    back = decoded(tmp_path / "in.safetensors", tmp_path)
    assert len(back) == 3
    for name in back:
        scales = tensors.get(f"{name}_scale", torch.ones(1))
        assert_same_bytes(back[name], tensors[name].float() * scales[:, None])


@pytest.mark.parametrize(
    ("config", "said"),
    [
        (GPTQ | {"bits": 4}, r"'gptq' \(bits: 4\).*the tool that made it"),
        (GPTQ | {"desc_act": True}, "desc_act: true"),
        (GPTQ | {"sym": False}, "asymmetric"),
        (GPTQ | {"dynamic": {"+:.*mlp.*": {"bits": 4}}}, "other settings for some layers"),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, r"load_in_4bit.*dequantize\(\)"),
        ({"quant_method": "eetq"}, "'eetq'"),
        ({"quant_method": "sdnq", "use_hadamard": True}, "SDNQ's, with use_hadamard"),
        ({"bits": 8, "group_size": 64}, "'mlx'.*mlx_lm.convert"),
        (quark("fp8_e4m3", "per_channel", ch_axis=1), "Quark's fp8_e4m3 per_channel"),
    ],
)
def test_what_stays_unread_is_named_and_can_be_inspected(tmp_path, config, said):
    source = save(tmp_path / "in", model_tensors(), LLAMA | {"quantization_config": config})
    with pytest.raises(InputError, match=f"{said}.*base_model"):
        fp8conv.dequantize(source, tmp_path / "out")
    inspection = fp8conv.inspect(source)
    assert inspection.dialect in inspection.problems[0]
    assert sum(row.count for row in inspection.rows) == len(model_tensors())


@pytest.mark.parametrize(
    "config",
    [
        GPTQ | {"dynamic": 3},
        GPTQ | {"group_size": "128"},
        {"quant_method": "fbgemm_fp8", "modules_to_not_convert": 7},
        INT8_BLOCKS | {"weight_block_size": [0, 128]},
    ],
    ids=str,
)
def test_a_broken_config_is_an_error_that_says_so(tmp_path, config):
    source = save(tmp_path / "in", model_tensors(), LLAMA | {"quantization_config": config})
    with pytest.raises(InputError, match="broken quantization config"):
        fp8conv.dequantize(source, tmp_path / "out")


def test_a_cast_t5_may_have_large_weights(tmp_path):
    """flan-t5-base has weights of 131, and t5-small's embedding is past the end of FP8's range."""
    large = {"shared.weight": 448, "encoder.block.0.layer.1.DenseReluDense.wi_1.weight": 256}
    tensors = {name: torch.full((8, 8), value).to(FP8) for name, value in large.items()}
    back = decoded(save(tmp_path / "in", tensors, None), tmp_path)
    assert {name: x.max().item() for name, x in back.items()} == large


def test_the_command_inspects_a_format_that_it_cannot_decode(tmp_path):
    config = LLAMA | {"quantization_config": {"quant_method": "awq", "bits": 4}}
    tensors = {f"{M}.qweight": torch.ones(8, 8, dtype=torch.int32)}
    result = run("inspect", save(tmp_path / "in", tensors, config))
    assert result.returncode == 0
    assert "'awq' (bits: 4)" in result.stdout and "qweight" in result.stdout
