"""Whole diffusers pipelines as sources. The lines that a conversion prints must run them."""

import diffusers
import pytest
import torch
import transformers
from checkpoints import run, snapshot
from tensors import weights
from test_diffusers import DENOISERS, WIDE
from test_hub import hub  # noqa: F401

import fp8conv
from fp8conv import InputError

AXES = [8, 12, 12]
VIDEO_VAE = {"base_dim": 8, "z_dim": 16, "dim_mult": [1, 1, 1, 1], "num_res_blocks": 1}
PROMPT = {"prompt_embeds": 50 * weights(1, 4, 32), "height": 32, "width": 32}


def text_parts():
    """They are only loaded. The pipelines are given the embeddings of a prompt."""
    config = transformers.T5Config(vocab_size=8, d_model=32, d_ff=32, num_layers=1, num_heads=1)
    return {
        "text_encoder": transformers.T5EncoderModel(config),
        "tokenizer": transformers.ByT5Tokenizer(),
    }


def flux():
    vae = diffusers.AutoencoderKL(block_out_channels=[32], latent_channels=16, shift_factor=0.1)
    settings = DENOISERS["FluxTransformer2DModel"][0]
    parts = {"vae": vae, "transformer": diffusers.FluxTransformer2DModel(**settings)}
    parts |= {f"{name}_2": part for name, part in text_parts().items()}
    return diffusers.FluxPipeline, parts, {"pooled_prompt_embeds": weights(1, 32)}


def wan():
    settings = WIDE | {"text_dim": 32, "ffn_dim": 96, "num_layers": 2, "rope_max_seq_len": 32}
    vae = diffusers.AutoencoderKLWan(**VIDEO_VAE)
    parts = {"vae": vae, "transformer": diffusers.WanTransformer3DModel(**settings)}
    return diffusers.WanPipeline, parts, {"num_frames": 5, "guidance_scale": 1.0}


def qwen_image():
    settings = WIDE | {"joint_attention_dim": 32, "num_layers": 2, "axes_dims_rope": AXES}
    vae = diffusers.AutoencoderKLQwenImage(**VIDEO_VAE)
    parts = {"vae": vae, "transformer": diffusers.QwenImageTransformer2DModel(**settings)}
    inputs = {"prompt_embeds_mask": torch.ones(1, 4, dtype=torch.long), "true_cfg_scale": 1.0}
    return diffusers.QwenImagePipeline, parts, inputs


def save_pipeline(make, folder, **options):
    torch.manual_seed(0)
    kind, parts, inputs = make()
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    pipeline = kind(scheduler=scheduler, **text_parts(), **parts)
    pipeline.to(torch.bfloat16).save_pretrained(folder, **options)
    return inputs


def denoising(pipeline, inputs):
    """What two steps add to the noise. A tiny autoencoder would hide any difference in that."""
    pipeline.set_progress_bar_config(disable=True)
    latents = []

    def keep(pipeline, step, time, tensors):
        latents.append(tensors["latents"].float())
        return tensors

    options = {"num_inference_steps": 3, "generator": torch.Generator().manual_seed(0)}
    picture = pipeline(**PROMPT, **inputs, **options, output_type="pt", callback_on_step_end=keep)[
        0
    ]
    assert picture.isfinite().all()
    return latents[-1] - latents[0]


@pytest.mark.parametrize(
    "options", [{}, {"max_shard_size": "100KB"}, {"safe_serialization": False}], ids=str
)
@pytest.mark.parametrize("make", [flux, wan, qwen_image])
def test_the_printed_lines_run_the_pipeline(tmp_path, make, options, monkeypatch):
    monkeypatch.chdir(tmp_path)
    inputs = save_pipeline(make, "it's in", **options)
    result = run("quantize", "it's in", "out.safetensors")
    assert result.returncode == 0, result.stderr
    names = {}
    exec(result.stdout.partition("Load it with:\n")[2], names)
    assert names["pipeline"].transformer is names["denoiser"]
    source = diffusers.DiffusionPipeline.from_pretrained("it's in", dtype=torch.bfloat16)
    ours, expected = denoising(names["pipeline"], inputs), denoising(source, inputs)
    assert 0 < (ours - expected).norm() < 0.1 * expected.norm()
    assert fp8conv.verify("out.safetensors", "it's in").ok


def test_a_pipeline_or_its_denoiser_on_the_hub(tmp_path, hub):  # noqa: F811
    save_pipeline(flux, tmp_path / "pipeline", max_shard_size="100KB")
    hub["files"] = snapshot(tmp_path / "pipeline")
    fp8conv.quantize(tmp_path / "pipeline", tmp_path / "0/out.safetensors")
    for number, source in enumerate(["owner/model", "owner/model/transformer/"], 1):
        result = run("quantize", source, tmp_path / f"{number}/out.safetensors")
        assert (
            "config='owner/model', subfolder='transformer', config_revision='ccc" in result.stdout
        )
        assert "from_pretrained('owner/model', revision='ccc" in result.stdout
        assert snapshot(tmp_path / str(number)) == snapshot(tmp_path / "0")
    assert run("verify", tmp_path / "1/out.safetensors", "--source", "owner/model").returncode == 0


def test_one_of_two_denoisers_must_be_named(tmp_path):
    def with_two():
        kind, parts, inputs = wan()
        return kind, parts | {"transformer_2": parts["transformer"]}, inputs

    save_pipeline(with_two, tmp_path / "in")
    with pytest.raises(InputError, match=r"in/transformer, \S*in/transformer_2\); pass the folder"):
        fp8conv.quantize(tmp_path / "in", tmp_path / "out.safetensors")
    summary = fp8conv.quantize(tmp_path / "in/transformer_2", tmp_path / "out.safetensors")
    assert "transformer_2=denoiser" in summary.load_pipeline_with


def test_the_output_lies_outside_the_pipeline_and_variants_are_passed_over(tmp_path):
    save_pipeline(flux, tmp_path / "in")
    save_pipeline(flux, tmp_path / "in", variant="fp16")
    with pytest.raises(InputError, match="one inside the other"):
        fp8conv.quantize(tmp_path / "in", tmp_path / "in/out.safetensors")
    assert fp8conv.quantize(tmp_path / "in", tmp_path / "out.safetensors").quantized
