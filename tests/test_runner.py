"""The runner, which holds a block at a time, against whole models in transformers."""

from contextlib import closing

import pytest
import torch
import transformers
from tiny_models import MODELS, SAMPLE, default_recipe, ids_file, save_tiny, token_rows

import fp8conv
from fp8conv.checkpoint.source import Checkpoint
from fp8conv.dialects.reading import read_sound_contents
from fp8conv.model.layered import OUTSIDE, LayeredModel
from fp8conv.model.reader import WeightReader, choose_device
from fp8conv.model.runner import run_in_step

NOT_FOR_TEXT = [
    "WhisperForConditionalGeneration",
    "ViTModel",
    "VisionEncoderDecoderModel",
    "DetrForObjectDetection",
]
FOR_TEXT = [name for name in MODELS if name not in NOT_FOR_TEXT]


def first_of(output):
    return output.get("logits", output[0]).cpu()


def run_layered(folder, batches, device="cpu"):
    """The outputs, and the most blocks that were ever held at once."""
    checkpoint, outputs, held = Checkpoint(folder), {}, []
    with closing(WeightReader(choose_device(device), remote=False)) as reader, torch.no_grad():
        model = LayeredModel(checkpoint, read_sound_contents(checkpoint), reader, torch.float32)
        model.hold(OUTSIDE, model.load(OUTSIDE))
        run_in_step(
            [model],
            batches,
            lambda number, made: outputs.update({number: first_of(made[0])}),
            progress=None,
            before_block=lambda number, call: held.append(len(model.held) - 1),
        )
    return [outputs[number] for number in range(len(batches))], max(held)


def assert_runs_as_whole(folder, whole, rows, device="cpu"):
    batches = [{"input_ids": part} for part in rows.chunk(2)]
    if whole.config.is_encoder_decoder:
        batches = [batch | {"decoder_input_ids": batch["input_ids"]} for batch in batches]
    outputs, most_held = run_layered(folder, batches, device)
    assert most_held == 1
    for batch, actual in zip(batches, outputs, strict=True):
        with torch.no_grad():
            expected = first_of(whole(**batch))
        assert (actual - expected).norm() < 1e-4 * expected.norm()


def in_float32(name, folder):
    return getattr(transformers, name).from_pretrained(folder, dtype=torch.float32)


@pytest.mark.parametrize("name", FOR_TEXT)
def test_outputs_equal_the_whole_models(tmp_path, name):
    folder = save_tiny(name, tmp_path)
    assert_runs_as_whole(folder, in_float32(name, folder), token_rows())


def test_smollms_logits_equal_the_whole_models(smollm, device):
    ids = transformers.AutoTokenizer.from_pretrained(smollm)(SAMPLE.read_text()).input_ids
    rows = torch.tensor(ids[:128]).view(2, 64)
    assert_runs_as_whole(smollm, in_float32("LlamaForCausalLM", smollm), rows, device)


@pytest.mark.parametrize(
    ("name", "recipe"),
    [
        ("LlamaForCausalLM", "mxfp8-swizzled"),
        ("LlamaForCausalLM", "int8"),
        ("DeepseekV3ForCausalLM", "fp8-block"),
        ("Llama4ForConditionalGeneration", "fp8-channel"),
        ("Qwen3VLMoeForConditionalGeneration", "fp8-channel"),
    ],
)
def test_a_quantized_checkpoint_runs_as_its_dequantized_copy(tmp_path, name, recipe, device):
    fp8conv.quantize(save_tiny(name, tmp_path / "in"), tmp_path / "out", recipe)
    fp8conv.dequantize(tmp_path / "out", tmp_path / "plain", dtype="f32")
    whole = in_float32(name, tmp_path / "plain")
    assert_runs_as_whole(tmp_path / "out", whole, token_rows(), device)


@pytest.mark.parametrize(
    "name", [name for name in FOR_TEXT if name.endswith(("CausalLM", "Generation"))]
)
def test_every_generating_family_verifies_and_is_ranked(tmp_path, name):
    source = save_tiny(name, tmp_path / "in")
    fp8conv.quantize(source, tmp_path / "out", default_recipe(name), sync=False)
    verdict = fp8conv.verify(tmp_path / "out", source, logits=True, text=ids_file(tmp_path))
    assert verdict.problems == []
    assert verdict.logits.kl > 0
    assert sum(layer.share for layer in verdict.logits.layers) == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("name", ["WhisperForConditionalGeneration", "ViTModel"])
def test_a_model_that_takes_no_text_says_so(tmp_path, name):
    source = save_tiny(name, tmp_path / "in")
    with pytest.raises(fp8conv.InputError, match=r"cannot be run on text: .* not tokens"):
        fp8conv.calibrate(source, tmp_path / "scales.safetensors", ids_file(tmp_path))
