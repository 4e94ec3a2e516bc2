"""Denoisers with diffusers' names: ComfyUI's recipes refuse them, and diffusers loads ours."""

import diffusers
import pytest
import torch
from checkpoints import run
from tensors import weights

import fp8conv
from fp8conv import InputError

WIDE = {"num_attention_heads": 2, "attention_head_dim": 32}
TEXT = {"encoder_hidden_states": 50 * weights(1, 4, 32)}
STEP = {"timestep": torch.tensor([0.5])}
# For each class: its settings, and the inputs of one step.
DENOISERS = {
    "FluxTransformer2DModel": (
        WIDE
        | {"num_layers": 1, "num_single_layers": 1, "axes_dims_rope": [8, 12, 12]}
        | {"joint_attention_dim": 32, "pooled_projection_dim": 32},
        TEXT
        | STEP
        | {"hidden_states": 50 * weights(1, 4, 64), "pooled_projections": weights(1, 32)}
        | {"img_ids": torch.zeros(4, 3), "txt_ids": torch.zeros(4, 3)},
    ),
    "SD3Transformer2DModel": (
        WIDE
        | {"num_layers": 2, "sample_size": 8, "pos_embed_max_size": 8}
        | {"joint_attention_dim": 32, "caption_projection_dim": 64, "pooled_projection_dim": 32},
        TEXT
        | STEP
        | {"hidden_states": 50 * weights(1, 16, 8, 8), "pooled_projections": weights(1, 32)},
    ),
    "ZImageTransformer2DModel": (
        {"dim": 96, "n_heads": 3, "n_kv_heads": 3, "n_layers": 1, "n_refiner_layers": 1}
        | {"cap_feat_dim": 32, "axes_dims": [8, 12, 12]},
        {
            "x": [50 * weights(16, 1, 8, 8)],
            "t": STEP["timestep"],
            "cap_feats": [50 * weights(4, 32)],
        },
    ),
    "UNet2DConditionModel": (
        {"block_out_channels": [32, 64], "cross_attention_dim": 32, "layers_per_block": 1}
        | {"down_block_types": ["DownBlock2D", "CrossAttnDownBlock2D"]}
        | {"up_block_types": ["CrossAttnUpBlock2D", "UpBlock2D"]},
        TEXT | STEP | {"sample": 50 * weights(1, 4, 8, 8)},
    ),
}


def save_denoiser(name, folder, dtype=torch.bfloat16, **options):
    torch.manual_seed(0)
    model = getattr(diffusers, name)(**DENOISERS[name][0])
    torch.nn.Module.to(model, dtype).save_pretrained(folder, **options)
    return folder


def step(model):
    with torch.no_grad():
        return model(**DENOISERS[type(model).__name__][1]).sample[0].float()


def assert_close(model, source):
    expected = step(type(model).from_pretrained(source, dtype=torch.bfloat16))
    assert 0 < (step(model) - expected).norm() < 0.1 * expected.norm()


@pytest.mark.parametrize("name", DENOISERS)
def test_comfyuis_recipes_refuse_names_that_it_would_remap(tmp_path, name):
    file = save_denoiser(name, tmp_path / "in") / "diffusion_pytorch_model.safetensors"
    with pytest.raises(InputError, match=r"ComfyUI renames.*-r diffusers-fp8"):
        fp8conv.quantize(file, tmp_path / "out.safetensors", "comfyui-fp8")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("recipe", ["diffusers-fp8", "diffusers-mxfp8"])
@pytest.mark.parametrize("name", DENOISERS)
def test_the_printed_call_loads_the_result(tmp_path, name, recipe, dtype):
    source = save_denoiser(name, tmp_path / "it's in", dtype, max_shard_size="300KB")
    summary = fp8conv.quantize(source, tmp_path / "out.safetensors", recipe)
    assert_close(eval(summary.load_with), source)
    assert fp8conv.verify(tmp_path / "out.safetensors", source).ok


def test_the_command_prints_that_call_on_one_line(tmp_path):
    source = save_denoiser("FluxTransformer2DModel", tmp_path / "in")
    file = source / "diffusion_pytorch_model.safetensors"
    result = run("quantize", file, tmp_path / "out.safetensors", "-r", "diffusers-fp8")
    assert_close(eval(result.stdout.splitlines()[-1]), source)


def test_a_folder_is_refused_an_engines_recipe_and_dequantizes_to_diffusers_file_names(tmp_path):
    source = save_denoiser("FluxTransformer2DModel", tmp_path / "in")
    with pytest.raises(InputError, match=r"is a diffusers model.*use -r diffusers-fp8"):
        fp8conv.quantize(source, tmp_path / "out", "fp8-channel")
    fp8conv.quantize(source, tmp_path / "raw", target="raw")
    fp8conv.dequantize(tmp_path / "raw", tmp_path / "back", max_shard_size="200kB")
    model = diffusers.FluxTransformer2DModel.from_pretrained(
        tmp_path / "back", dtype=torch.bfloat16
    )
    assert_close(model, source)


def test_a_class_that_diffusers_loads_from_no_single_file_is_refused(tmp_path):
    from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES

    from fp8conv.dialects.diffusers import WITHOUT_SINGLE_FILES

    assert not WITHOUT_SINGLE_FILES & SINGLE_FILE_LOADABLE_CLASSES.keys()
    model = diffusers.PixArtTransformer2DModel(**WIDE, num_layers=1, cross_attention_dim=64)
    model.save_pretrained(tmp_path / "in")
    with pytest.raises(InputError, match="has no from_single_file"):
        fp8conv.quantize(tmp_path / "in", tmp_path / "out.safetensors", "diffusers-fp8")
