"""Checkpoints that other tools wrote."""

import pytest
import torch
import transformers
from checkpoints import LLAMA, SHAPELESS, STACKED, load, random_tensors, read_json, save, write_json
from safetensors.torch import save_file
from tensors import assert_same_bytes, weights

import fp8conv
from fp8conv import InputError

M = "model.layers.0.mlp.down_proj"
FP8 = torch.float8_e4m3fn


def product(codes, scales, block):
    """code x scale, with none of our code."""
    scales = (
        torch.exp2(scales.double() - 127).float() if scales.dtype == torch.uint8 else scales.float()
    )
    rows, cols = codes.shape[-2:]
    grid = scales.reshape(*codes.shape[:-2], -(-rows // block[0]), -1)
    each = grid.repeat_interleave(min(rows, block[0]), -2).repeat_interleave(
        min(cols, block[1]), -1
    )
    return codes.float() * each[..., :rows, :cols]


ALL = 10**9


@pytest.fixture(scope="module")
def three_layers(smollm, tmp_path_factory):
    numbers, tensors = {"0": "0", "11": "1", "29": "2"}, {}
    for name, x in load(smollm).items():
        parts = name.split(".")
        if parts[1] != "layers":
            tensors[name] = x[:1000].clone()
        elif parts[2] in numbers:
            tensors[".".join([*parts[:2], numbers[parts[2]], *parts[3:]])] = x
    config = read_json(smollm / "config.json") | {"num_hidden_layers": 3, "vocab_size": 1000}
    return save(tmp_path_factory.mktemp("smollm"), tensors, config, shards=2)


@pytest.mark.parametrize(
    ("preset", "changes", "block"),
    [
        ("FP8_DYNAMIC", {}, (1, ALL)),
        ("FP8_DYNAMIC", {"strategy": "tensor"}, (ALL, ALL)),
        ("FP8_BLOCK", {}, (128, 128)),
        ("MXFP8", {}, (1, 32)),
        ("W8A8", {}, (1, ALL)),
        ("W8A16", {"group_size": 64}, (1, 64)),
    ],
)
def test_llm_compressors_output_decodes_exactly_and_verifies(
    tmp_path, three_layers, preset, changes, block, device
):
    from compressed_tensors.quantization import preset_name_to_scheme
    from llmcompressor import model_free_ptq

    scheme = preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = scheme.weights.model_copy(update=changes)
    model_free_ptq(
        three_layers,
        tmp_path / "theirs",
        scheme=scheme,
        ignore=["lm_head", "re:.*embed_tokens"],
        device="cpu",
    )
    fp8conv.dequantize(tmp_path / "theirs", tmp_path / "back", device=device)
    theirs, back = load(tmp_path / "theirs"), load(tmp_path / "back")
    assert back.keys() == load(three_layers).keys()
    for name in (name for name in back if "_proj" in name):
        codes = (
            theirs[f"{name}_packed"].view(torch.uint8).int() - 128
            if preset == "W8A16"
            else theirs[name]
        )
        assert_same_bytes(
            back[name], product(codes, theirs[f"{name}_scale"], block).bfloat16(), name
        )
    assert "quantization_config" not in read_json(tmp_path / "back/config.json")
    assert fp8conv.verify(tmp_path / "theirs", three_layers, device=device).problems == []


def modelopt(algorithm):
    return {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": ["lm_head"]}


BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128], "activation_scheme": "dynamic"}
NESTED = {
    "producer": {"name": "modelopt"},
    "quantization": {"quant_algo": "MXFP8", "exclude_modules": ["*head"]},
}
MIXED = modelopt("MIXED_PRECISION") | {"quantized_layers": {M: {"quant_algo": "FP8"}}}


@pytest.mark.parametrize(
    ("config", "leaf", "shape", "dtype", "block"),
    [
        (BLOCKS, "weight_scale_inv", (2, 3), torch.float32, (128, 128)),
        (BLOCKS, "weight_scale_inv", (2, 3), torch.bfloat16, (128, 128)),
        (BLOCKS | {"scale_fmt": "ue8m0"}, "scale", (2, 3), torch.float8_e8m0fnu, (128, 128)),
        (
            {"quant_method": "fp8", "activation_scheme": "static"},
            "weight_scale",
            (),
            torch.float32,
            (ALL, ALL),
        ),
        (
            {"quant_method": "fp8", "weight_block_size": None},
            "weight_scale_inv",
            (1,),
            torch.float16,
            (ALL, ALL),
        ),
        ({"quant_method": "mxfp8"}, "weight_scale", (192, 12), torch.uint8, (1, 32)),
        ({"quant_method": "mxfp8"}, "weight_scale_inv", (192, 12), torch.uint8, (1, 32)),
        (modelopt("FP8"), "weight_scale", (), torch.float32, (ALL, ALL)),
        (modelopt("FP8_PER_CHANNEL_PER_TOKEN"), "weight_scale", (192,), torch.float32, (1, ALL)),
        (modelopt("FP8_PB_WO"), "weight_scale", (2, 1, 3, 1), torch.float32, (128, 128)),
        (MIXED, "weight_scale", (), torch.float32, (ALL, ALL)),
        (NESTED, "weight_scale", (192, 12), torch.uint8, (1, 32)),
    ],
)
@pytest.mark.parametrize("scale_first", [False, True])
def test_each_dialect_decodes_with_weight_and_scale_in_different_shards(
    tmp_path, config, leaf, shape, dtype, block, scale_first
):
    """192 rows in two blocks: dividing one shape by the other would give blocks of 96."""
    codes, sizes = (
        (3000 * weights(192, 384)).to(FP8),
        weights(*shape, dtype=torch.float32).abs() + 0.01,
    )
    scales = (110 + 200 * sizes).byte() if dtype == torch.uint8 else sizes.to(dtype)
    pairs = [
        (f"{M}.weight", codes),
        (f"{M}.input_scale", torch.tensor(0.5)),
        (f"{M}.{leaf}", scales),
    ]
    tensors = dict(pairs[:: -1 if scale_first else 1]) | {"lm_head.weight": weights(4, 4)}
    tensors["model.layers.0.self_attn.k_proj.k_scale"] = torch.tensor(1.0)
    described = (
        {}
        if config is NESTED
        else {"text_config": {"quantization_config": config}, "quantization_config": config}
    )
    source = save(tmp_path / "in", tensors, SHAPELESS | described, shards=3)
    if config is NESTED:
        write_json(source / "hf_quant_config.json", config)
    assert fp8conv.verify(source).problems == []
    fp8conv.dequantize(source, tmp_path / "out", "f16")
    back = load(tmp_path / "out")
    assert back.keys() == {f"{M}.weight", "lm_head.weight"}
    assert_same_bytes(back[f"{M}.weight"], product(codes, scales, block).half())
    assert "quant" not in (tmp_path / "out/config.json").read_text()
    assert read_json(tmp_path / "out/config.json")["dtype"] == "float16"
    assert not (tmp_path / "out/hf_quant_config.json").exists()


def test_quantized_stacks_decode_in_place_and_requantize(tmp_path, small_stripes):
    shapes = {
        "model.layers.0.mlp.experts.gate_up_proj": (2, 256, 384),
        "model.layers.0.mlp.experts.down_proj": (2, 192, 256),
    }
    tensors = {name: (1000 * x).to(FP8) for name, x in random_tensors(shapes).items()}
    tensors |= {
        f"{n}_scale_inv": weights(2, 2, s[2] // 128).abs().float() for n, s in shapes.items()
    }
    source = save(
        tmp_path / "in",
        tensors,
        STACKED | {"model_type": "qwen3_vl_moe", "quantization_config": BLOCKS},
    )
    fp8conv.dequantize(source, tmp_path / "f32", "f32")
    for name in shapes:
        assert_same_bytes(
            load(tmp_path / "f32")[name],
            product(tensors[name], tensors[f"{name}_scale_inv"], (128, 128)),
        )
    for name, folder in (("direct", source), ("stepwise", tmp_path / "f32")):
        fp8conv.quantize(folder, tmp_path / name, "int8")
    direct, stepwise = (
        (tmp_path / name / "model.safetensors").read_bytes() for name in ("direct", "stepwise")
    )
    assert direct == stepwise


def test_each_spelling_of_a_scale_decodes_and_none_is_an_error(tmp_path):
    codes, leaves = (
        (1000 * weights(4, 4)).to(FP8),
        ["weight_scale", "weight_scale_inv", "scale_weight", "scale"],
    )
    tensors = {f"m{i}.weight": codes.clone() for i in range(4)}
    tensors |= {f"m{i}.{leaf}": torch.tensor(0.5**i) for i, leaf in enumerate(leaves)}
    fp8conv.dequantize(save(tmp_path / "four", tensors, None), tmp_path / "out", "f32")
    for i in range(4):
        assert_same_bytes(load(tmp_path / "out")[f"m{i}.weight"], codes.float() * 0.5**i)
    source = save(tmp_path / "five", tensors | {"m4.weight": codes}, None)
    for command in (fp8conv.dequantize, fp8conv.quantize):
        with pytest.raises(InputError, match=r"m4\.weight is quantized and has no scale"):
            command(source, tmp_path / "none")


def test_groups_are_never_guessed_from_shapes(tmp_path):
    source = save(
        tmp_path / "in",
        {f"{M}.weight": weights(4, 4).to(FP8), f"{M}.weight_scale": torch.ones(2, 2)},
    )
    with pytest.raises(InputError, match="gives it no scheme"):
        fp8conv.dequantize(source, tmp_path / "out")


INT3 = {
    "quant_method": "compressed-tensors",
    "config_groups": {"g": {"targets": ["Linear"], "weights": {"num_bits": 3}}},
}
ASYMMETRIC = {
    "quant_method": "compressed-tensors",
    "config_groups": {"g": {"targets": ["Linear"], "weights": {"symmetric": False}}},
}


@pytest.mark.parametrize(
    ("config", "leaf", "dtype", "what"),
    [
        ({"quant_method": "gptq"}, "qweight", torch.int32, "gptq"),
        ({"quant_method": "awq"}, "qweight", torch.int32, "awq"),
        (INT3, "weight_packed", torch.int32, "3-bit"),
        (ASYMMETRIC, "weight", torch.int8, "asymmetric"),
        (modelopt("NVFP4_AWQ"), "weight", torch.uint8, "NVFP4_AWQ"),
        (None, "qweight", torch.int32, "GPTQ"),
        (None, "weight", torch.uint8, "packed into U8"),
    ],
)
def test_formats_that_we_do_not_read_are_refused(tmp_path, config, leaf, dtype, what):
    source = save(
        tmp_path / "in",
        {f"{M}.{leaf}": torch.ones(8, 8, dtype=dtype)},
        LLAMA | {"quantization_config": config},
    )
    for command in (fp8conv.quantize, fp8conv.dequantize):
        with pytest.raises(InputError, match=f"{what}.* does not read"):
            command(source, tmp_path / "out")
    with pytest.raises(InputError, match="does not read"):
        fp8conv.verify(source)


def test_raw_output_is_not_read_without_its_manifest(tmp_path):
    fp8conv.quantize(save(tmp_path / "in"), tmp_path / "raw.safetensors", "mxfp8-swizzled")
    (tmp_path / "raw.fp8conv-manifest.json").unlink()
    with pytest.raises(InputError, match="without its manifest"):
        fp8conv.dequantize(tmp_path / "raw.safetensors", tmp_path / "back.safetensors")


@pytest.mark.parametrize("smoothed", [False, True])
def test_sound_gptq_and_smoothquant_output_is_judged_by_its_method(
    tmp_path, three_layers, smollm, smoothed, monkeypatch
):
    from compressed_tensors.quantization import preset_name_to_scheme
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import GPTQModifier
    from llmcompressor.modifiers.transform.smoothquant import SmoothQuantModifier

    def linear_in_float32(x, weight, bias):  # Many CPUs are very slow to multiply in bf16.
        assert bias is None
        return (x.float() @ weight.float().T).to(x.dtype)

    monkeypatch.setattr(torch.nn.functional, "linear", linear_in_float32)
    tokens = torch.randint(1000, (8, 256), generator=torch.Generator().manual_seed(0))
    data = torch.utils.data.DataLoader([{"input_ids": row} for row in tokens])
    model = transformers.AutoModelForCausalLM.from_pretrained(three_layers)
    steps = [SmoothQuantModifier()] if smoothed else []
    scheme = preset_name_to_scheme("W8A8", ["Linear"])
    scheme.weights.observer = "memoryless_minmax"  # Its default search takes half a minute.
    steps.append(GPTQModifier(config_groups={"all": scheme}, ignore=["lm_head"]))
    oneshot(model, recipe=steps, dataset=data, processor=str(smollm))
    model.save_pretrained(theirs := tmp_path / "theirs")
    verdict = fp8conv.verify(theirs, three_layers)
    assert verdict.problems == []
    assert any("SmoothQuant" in why for why in verdict.skipped.values()) == smoothed

    tensors, (k, v) = load(theirs), (f"model.layers.1.self_attn.{x}_proj.weight" for x in "kv")
    tensors[f"{k}_scale"], tensors[f"{v}_scale"] = tensors[f"{v}_scale"], tensors[f"{k}_scale"]
    save_file(tensors, theirs / "model.safetensors")
    if not smoothed:
        assert {problem.name for problem in fp8conv.verify(theirs, three_layers).problems} == {k, v}
