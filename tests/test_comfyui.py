"""ComfyUI's single files, in comfy-kitchen and diffusers."""

import json
import math
from functools import partial

import pytest
import torch
from checkpoints import load, random_tensors, recipe_file
from safetensors import safe_open
from safetensors.torch import save_file
from tensors import assert_same_bytes, weights

import fp8conv
from fp8conv import InputError


def flux_shapes(w):
    """Flux, under the names of its own releases, with one block of each kind."""
    linears = {
        "img_in": (w, 64),
        "txt_in": (w, 32),
        "final_layer.linear": (64, w),
        "final_layer.adaLN_modulation.1": (2 * w, w),
    }
    for name, width in (("time_in", 256), ("vector_in", 32)):
        linears |= {f"{name}.in_layer": (w, width), f"{name}.out_layer": (w, w)}
    norms = ["single_blocks.0.norm"]
    for stream in ("double_blocks.0.img", "double_blocks.0.txt"):
        sizes = {
            "mod.lin": (6 * w, w),
            "attn.qkv": (3 * w, w),
            "attn.proj": (w, w),
            "mlp.0": (4 * w, w),
            "mlp.2": (w, 4 * w),
        }
        linears |= {f"{stream}_{name}": shape for name, shape in sizes.items()}
        norms.append(f"{stream}_attn.norm")
    sizes = {"modulation.lin": (3 * w, w), "linear1": (7 * w, w), "linear2": (w, 5 * w)}
    linears |= {f"single_blocks.0.{name}": shape for name, shape in sizes.items()}
    shapes = {f"{name}.weight": shape for name, shape in linears.items()}
    shapes |= {f"{name}.bias": shape[:1] for name, shape in linears.items()}
    return shapes | {
        f"{norm}.{kind}_norm.scale": (128,) for norm in norms for kind in ("query", "key")
    }


@pytest.fixture
def flux(tmp_path):
    save_file(
        random_tensors(flux_shapes(128)), tmp_path / "flux.safetensors", {"license": "theirs"}
    )
    return tmp_path / "flux.safetensors"


@pytest.mark.parametrize("recipe", ["comfyui-fp8", "comfyui-mxfp8", "comfyui-nvfp4"])
def test_comfy_kitchen_decodes_the_same_values(tmp_path, flux, recipe):
    from comfy_kitchen.backends import eager

    out = tmp_path / "out.safetensors"
    summary = fp8conv.quantize(flux, out, recipe)
    fp8conv.dequantize(out, tmp_path / "back.safetensors")
    written, back, source = load(out), load(tmp_path / "back.safetensors"), load(flux)
    assert back.keys() == source.keys()
    quantized = [name for name, entry in summary.tensors.items() if entry.scheme]
    modulations = 0 if "fp4" in recipe else 3
    assert len(quantized) == 10 + modulations
    assert sum("mod" in name for name in quantized) == modulations
    for name in quantized:
        marker = json.loads(bytes(written[name.replace("weight", "comfy_quant")]))
        codes, scales = written[name], written[f"{name}_scale"]
        if marker["format"] == "mxfp8":
            theirs = eager.dequantize_mxfp8(codes, scales.view(torch.float8_e8m0fnu), torch.float32)
        elif marker["format"] == "nvfp4":
            global_scale = written[f"{name}_scale_2"]
            theirs = eager.quantization.dequantize_nvfp4(codes, global_scale, scales, torch.float32)
        else:
            theirs = eager.dequantize_per_tensor_fp8(codes, scales, torch.float32)
        assert_same_bytes(back[name], theirs.bfloat16(), name)
        assert (theirs - source[name]).norm() < (0.09 if "fp4" in recipe else 0.03) * theirs.norm()
    assert safe_open(out, "pt").metadata()["license"] == "theirs"
    assert (tmp_path / "out.fp8conv-manifest.json").exists()
    assert fp8conv.verify(out, flux).ok


def test_diffusers_loads_a_two_block_flux(tmp_path):
    """Its converter takes no width but 3072."""
    from diffusers import ComfyQuantizationConfig, FluxTransformer2DModel

    flux, pool = tmp_path / "flux.safetensors", weights(1_000_003) / 2
    shapes = flux_shapes(3072).items()
    save_file(
        {n: pool.repeat(math.prod(s) // len(pool) + 1)[: math.prod(s)].view(s) for n, s in shapes},
        flux,
    )
    with torch.device("meta"):
        sizes = {"joint_attention_dim": 32, "pooled_projection_dim": 32}
        FluxTransformer2DModel(num_layers=1, num_single_layers=1, **sizes).save_config(
            tmp_path / "config"
        )
    inputs = {
        "hidden_states": 50 * weights(1, 4, 64),
        "encoder_hidden_states": 50 * weights(1, 4, 32),
        "pooled_projections": weights(1, 32),
        "timestep": torch.tensor([0.5]),
        "img_ids": torch.zeros(4, 3),
        "txt_ids": torch.zeros(4, 3),
    }
    options = {"config": str(tmp_path / "config"), "torch_dtype": torch.bfloat16}
    with torch.no_grad():
        expected = FluxTransformer2DModel.from_single_file(str(flux), **options)(**inputs).sample
        for recipe, allowed in (("fp8", 0.05), ("mxfp8", 0.05), ("nvfp4", 0.15)):
            out = tmp_path / f"{recipe}.safetensors"
            fp8conv.quantize(flux, out, f"comfyui-{recipe}", sync=False)
            model = FluxTransformer2DModel.from_single_file(
                str(out), quantization_config=ComfyQuantizationConfig(), **options
            )
            assert (
                0
                < (model(**inputs).sample - expected).float().norm()
                < allowed * expected.float().norm()
            )
            out.unlink()
    flux.unlink()


@pytest.mark.parametrize(
    ("quantized", "kept"),
    [
        (
            [
                "joint_blocks.0.x_block.attn.qkv",
                "joint_blocks.0.context_block.attn.proj",
                "joint_blocks.0.x_block.attn2.qkv",
                "joint_blocks.0.x_block.mlp.fc1",
                "joint_blocks.0.x_block.adaLN_modulation.1",
            ],
            [
                "t_embedder.mlp.0",
                "final_layer.linear",
                "context_embedder",
            ],
        ),
        (
            [
                "blocks.0.self_attn.q",
                "blocks.0.cross_attn.o",
                "blocks.0.cross_attn.k_img",
                "blocks.0.ffn.0",
                "blocks.0.ffn.2",
            ],
            ["text_embedding.0", "time_projection.1", "head.head", "img_emb.proj.1"],
        ),
        (
            [
                "transformer_blocks.0.attn.to_out.0",
                "transformer_blocks.0.ff.net.0.proj",
                "single_transformer_blocks.0.proj_out",
                "transformer_blocks.0.norm1.linear",
            ],
            [
                "proj_out",
                "time_text_embed.text_embedder.linear_1",
            ],
        ),
    ],
    ids=["SD3", "Wan", "diffusers"],
)
def test_default_selection_in_an_all_in_one_file(tmp_path, quantized, kept):
    """ComfyUI reads markers only in the denoiser, so encoders in the same file must stay."""
    names = [f"model.diffusion_model.{name}" for name in quantized + kept]
    names += [
        "text_encoders.t5xxl.transformer.encoder.block.0.layer.0.SelfAttention.q",
        "first_stage_model.decoder.up.0.attn.0.q",
    ]
    save_file(
        random_tensors({f"{name}.weight": (32, 32) for name in names}), tmp_path / "in.safetensors"
    )
    summary = fp8conv.quantize(
        tmp_path / "in.safetensors", tmp_path / "out.safetensors", "comfyui-fp8"
    )
    assert [bool(summary.tensors[f"{name}.weight"].scheme) for name in names] == [True] * len(
        quantized
    ) + [False] * (len(kept) + 2)


@pytest.mark.parametrize("form", ["scaled_fp8", "metadata"])
def test_the_other_ways_of_marking_layers_are_read(tmp_path, form):
    codes, scale = (100 * weights(8, 16)).to(torch.float8_e4m3fn), torch.tensor(0.25)
    tensors, metadata = {"m.a.weight": codes, "m.a.bias": weights(8)}, None
    if form == "scaled_fp8":
        tensors |= {
            "m.a.scale_weight": scale,
            "m.a.scale_input": torch.tensor(1.0),
            "m.scaled_fp8": codes[0, :2].clone(),
        }
    else:
        tensors["m.a.weight_scale"] = scale
        metadata = {
            "_quantization_metadata": json.dumps({"layers": {"m.a": {"format": "float8_e4m3fn"}}})
        }
    save_file(tensors, tmp_path / "in.safetensors", metadata)
    assert fp8conv.verify(tmp_path / "in.safetensors").ok
    fp8conv.dequantize(tmp_path / "in.safetensors", tmp_path / "out.safetensors", "f32")
    assert load(tmp_path / "out.safetensors").keys() == {"m.a.weight", "m.a.bias"}
    assert_same_bytes(load(tmp_path / "out.safetensors")["m.a.weight"], codes.float() * 0.25)
    assert safe_open(tmp_path / "out.safetensors", "pt").metadata() == {"format": "pt"}


def test_int8_per_row_round_trips(tmp_path, flux):
    fp8conv.quantize(
        flux,
        tmp_path / "out.safetensors",
        recipe_file(tmp_path, target="comfyui", scheme={"dtype": "int8"}),
    )
    assert fp8conv.inspect(tmp_path / "out.safetensors").schemes == {"int8 row": 13}
    assert fp8conv.verify(tmp_path / "out.safetensors", flux).ok


def test_the_container_must_suit_the_target(tmp_path, flux):
    with pytest.raises(InputError, match=r"has no config\.json.*comfyui-fp8.*--target raw"):
        fp8conv.quantize(flux, tmp_path / "out.safetensors")
    with pytest.raises(InputError, match=r"end the destination in \.safetensors"):
        fp8conv.quantize(flux, tmp_path / "out", "comfyui-fp8")


@pytest.mark.parametrize("marker", [{"convrot": True}, {"params": {"convrot": True}}], ids=str)
def test_rotated_weights_are_refused(tmp_path, marker):
    text = json.dumps({"format": "int8_tensorwise"} | marker).encode()
    tensors = {
        "m.weight": torch.ones(8, 8, dtype=torch.int8),
        "m.weight_scale": torch.tensor(1.0),
        "m.comfy_quant": torch.tensor(list(text), dtype=torch.uint8),
    }
    save_file(tensors, tmp_path / "in.safetensors")
    with pytest.raises(InputError, match="rotated int8_tensorwise"):
        fp8conv.dequantize(tmp_path / "in.safetensors", tmp_path / "out.safetensors")


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("shape", [(64, 64), (63, 64), (64, 63), (40, 40)], ids=str)
@pytest.mark.parametrize("layout", ["MXFP8", "NVFP4"])
def test_a_weight_that_comfy_kitchen_padded_is_not_decoded(tmp_path, layout, shape, has_bias):
    from comfy_kitchen import tensor as kitchen

    codes, parts = getattr(kitchen, f"TensorCore{layout}Layout").quantize(weights(*shape))
    marker = torch.tensor(list(json.dumps({"format": layout.lower()}).encode()), dtype=torch.uint8)
    tensors = {"weight": codes, "comfy_quant": marker} | (
        {"bias": weights(shape[0])} if has_bias else {}
    )
    if layout == "MXFP8":
        tensors["weight_scale"] = parts.scale
    else:
        tensors |= {"weight_scale": parts.block_scale, "weight_scale_2": parts.scale}
    file, out = tmp_path / "in.safetensors", tmp_path / "out.safetensors"
    save_file({f"blocks.0.to_q.{leaf}": tensor for leaf, tensor in tensors.items()}, file)
    assert fp8conv.verify(file).ok
    if shape == (64, 64):
        assert fp8conv.dequantize(file, out).quantized == 1
        return
    for convert in (fp8conv.dequantize, partial(fp8conv.quantize, recipe="comfyui-fp8")):
        with pytest.raises(InputError, match="ends in rows or columns of zeros"):
            convert(file, out)
