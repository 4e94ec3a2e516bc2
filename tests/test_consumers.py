"""Each family's output, loaded as the manual's reader would: in the dtype that it was saved in, and
with default arguments. scripts/test-releases repeats this with other releases of transformers."""

import re

import pytest
import torch
import transformers
from checkpoints import load, read_json, recipe_file, save
from tiny_models import MODELS, load_whole, output_of, save_tiny

import fp8conv

# A right conversion of these models stays under 0.15. One scale too many or too few gives over 1.
CLOSE = 0.2
DTYPES = [torch.bfloat16, torch.float16, torch.float32]
NO_SINGLE_EXPERTS = "Qwen3VLMoeForConditionalGeneration"
NOT_FOR_TRANSFORMERS = (NO_SINGLE_EXPERTS, "Gemma4ForCausalLM", "GptOssForCausalLM")
PACKED = {"scheme": {"dtype": "int8", "scale": "bf16"}, "activations": "none"}


def keeping_a_layer(tmp_path, source, **fields):
    planned = fp8conv.quantize(source, tmp_path / "planned", dry_run=True).tensors
    first = min(name for name, entry in planned.items() if entry.scheme)
    rule = {"match": re.match(r".*?\.\d+\.", first)[0] + "**", "keep": True}
    return recipe_file(tmp_path, rules=[rule], **fields)


def assert_close(name, folder, expected):
    error = (output_of(load_whole(name, folder)) - expected).norm() / expected.norm()
    assert 0 < error < CLOSE


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", [name for name in MODELS if name not in NOT_FOR_TRANSFORMERS])
def test_the_default_recipe_runs_with_and_without_a_kept_layer(tmp_path, name, dtype):
    source = save_tiny(name, tmp_path / "in", dtype)
    expected = output_of(load_whole(name, source))
    for number, recipe in enumerate(["fp8-channel", keeping_a_layer(tmp_path, source)]):
        fp8conv.quantize(source, tmp_path / str(number), recipe, sync=False)
        assert_close(name, tmp_path / str(number), expected)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("name", "recipe"),
    [
        *(("LlavaForConditionalGeneration", r) for r in ("fp8-tensor", "int8", "int8-weight-only")),
        *(("LlamaForCausalLM", r) for r in ("mxfp8", "fp8-block", "int8-weight-only")),
    ],
)
def test_other_recipes_run(tmp_path, name, recipe, dtype):
    source = save_tiny(name, tmp_path / "in", dtype)
    fp8conv.quantize(source, tmp_path / "out", recipe, sync=False)
    assert_close(name, tmp_path / "out", output_of(load_whole(name, source)))


def test_several_schemes_reach_layers_that_transformers_renames(tmp_path):
    source = save_tiny("ViTModel", tmp_path / "in")
    rules = [{"match": "**.intermediate.dense", "scheme": {"dtype": "int8"}}]
    fp8conv.quantize(source, tmp_path / "out", recipe_file(tmp_path, rules=rules))
    assert_close("ViTModel", tmp_path / "out", output_of(load_whole("ViTModel", source)))


def per_expert_gemma_4(tmp_path):
    """As other tools write it before they quantize."""
    stacked, tensors = save_tiny("Gemma4ForCausalLM", tmp_path / "stacked"), {}
    for name, x in load(stacked).items():
        experts, _, leaf = name.rpartition(".")
        if not experts.endswith(".experts"):
            tensors[name] = x
            continue
        leaves = ["gate_proj", "up_proj"] if leaf == "gate_up_proj" else [leaf]
        for number, matrix in enumerate(x):
            for each, part in zip(leaves, matrix.chunk(len(leaves)), strict=True):
                tensors[f"{experts}.{number}.{each}.weight"] = part.clone()
    return save(tmp_path / "in", tensors, read_json(stacked / "config.json")), stacked


@pytest.mark.parametrize(
    ("name", "recipe"),
    [
        (NO_SINGLE_EXPERTS, "fp8-channel"),
        ("Gemma4ForCausalLM", "fp8-channel"),
        ("Llama4ForCausalLM", "fp8-block"),
        ("Qwen3MoeForCausalLM", PACKED),
    ],
    ids=str,
)
def test_experts_that_it_would_leave_random_are_refused_until_dequantized(tmp_path, name, recipe):
    if name.startswith("Gemma4"):
        source, original = per_expert_gemma_4(tmp_path)
    else:
        source = original = save_tiny(name, tmp_path / "in")
    if recipe is PACKED:
        recipe = keeping_a_layer(tmp_path, source, **PACKED)
    summary = fp8conv.quantize(source, tmp_path / "out", recipe)
    assert "for transformers, dequantize" in summary.notes[0]
    with pytest.raises(ValueError, match="for transformers, run fp8conv dequantize"):
        getattr(transformers, name).from_pretrained(tmp_path / "out")
    fp8conv.dequantize(tmp_path / "out", tmp_path / "back")
    assert_close(name, tmp_path / "back", output_of(load_whole(name, original)))


SENTENCES = ["The cat sleeps on the mat.", "A kitten is napping.", "Interest rates rose again."]


def test_sentence_transformers_encodes(tmp_path, hub_model):
    from sentence_transformers import SentenceTransformer

    source = hub_model("sentence-transformers/all-MiniLM-L6-v2")
    fp8conv.quantize(source, tmp_path / "out", sync=False)
    before, after = (
        SentenceTransformer(str(f)).encode(SENTENCES) for f in (source, tmp_path / "out")
    )
    assert 0.99 < (before * after).sum(axis=1).min() < 1


def test_a_cross_encoder_ranks(tmp_path, hub_model):
    from sentence_transformers import CrossEncoder

    source = hub_model("cross-encoder/ms-marco-MiniLM-L6-v2")
    fp8conv.quantize(source, tmp_path / "out", sync=False)
    pairs = [("Where does the cat sleep?", sentence) for sentence in SENTENCES]
    before, after = (CrossEncoder(str(f)).predict(pairs) for f in (source, tmp_path / "out"))
    assert 0 < abs(before - after).max() < 1
    assert before.argsort().tolist() == after.argsort().tolist()
