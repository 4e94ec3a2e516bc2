"""Outputs in vLLM's own loader. It is large, so this runs only with FP8CONV_TEST_VLLM=1."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest
from checkpoints import load, read_json, recipe_file, save
from mistral import save_mistral, save_mistral_large, save_mistrals_fp8
from safetensors.torch import load_file
from tensors import assert_same_bytes
from tiny_models import save_tiny

import fp8conv

pytestmark = pytest.mark.skipif(not os.environ.get("FP8CONV_TEST_VLLM"), reason="optional")
RUN = Path(__file__).parents[1] / "scripts/vllm_check/run"
FAMILIES = [
    *("AriaTextForCausalLM", "DeepseekV3ForCausalLM", "DeepseekV32ForCausalLM"),
    *("DeepseekV4ForCausalLM", "FalconH1ForCausalLM", "Gemma4ForCausalLM", "Glm4MoeForCausalLM"),
    *("GlmMoeDsaForCausalLM", "GraniteMoeForCausalLM", "GraniteMoeHybridForCausalLM"),
    *("GraniteMoeSharedForCausalLM", "HrmTextForCausalLM", "KimiLinearForCausalLM"),
    *("Lfm2ForCausalLM", "Llama4ForCausalLM"),
    *("MiniMaxM2ForCausalLM", "MiniMaxM3SparseForConditionalGeneration", "Mistral4ForCausalLM"),
    *("MixtralForCausalLM", "NemotronHForCausalLM", "Qwen3ForCausalLM", "Qwen3MoeForCausalLM"),
    *("Qwen3_5ForConditionalGeneration", "Qwen3_5MoeForCausalLM"),
    *("Step3p7ForConditionalGeneration", "ZayaForCausalLM"),
]
RECIPES = ["fp8-channel", "fp8-tensor", "fp8-block", "fp8-block-ue8m0", "mxfp8", "int8"]
RECIPES += ["int8-weight-only", "nvfp4", "nvfp4-experts", "mxfp4"]
# The refusals that docs/engines.md lists, and that of nvfp4-experts for a dense model.
REFUSALS = (
    "only as a stack|misread models of this family|misorder the rows|experts.* matches nothing"
)
MX = {"group": [1, 32], "scale": "e8m0"}
# Where transformers saves a model otherwise than its maker released it: settings, and renames.
AS_RELEASED = {
    "DeepseekV4ForCausalLM": (
        {"num_hash_layers": 0, "topk_method": "noaux_tc"},
        {"hc_head.hc_": "hc_head_", "attn.norm.": "attn.kv_norm."},
    ),
    "KimiLinearForCausalLM": (
        {"first_k_dense_replace": 1}
        | {
            "linear_attn_config": {"kda_layers": [1], "full_attn_layers": [2], "num_heads": 2}
            | {"head_dim": 128, "short_conv_kernel_size": 4}
        },
        {"layers.0.block_sparse_moe.": "layers.0.mlp."},
    ),
    "MiniMaxM3SparseForConditionalGeneration": (
        {},
        {"layers.0.block_sparse_moe.": "layers.0.mlp."},
    ),
}


def save_as_released(name, folder):
    tensors, config = load(save_tiny(name, folder)), read_json(folder / "config.json")
    settings, renames = AS_RELEASED.get(name, ({}, {}))
    for old, new in renames.items():
        tensors = {key.replace(old, new): tensor for key, tensor in tensors.items()}
    if name.startswith("MiniMaxM3"):
        sparse = {"use_sparse_attention": True, "sparse_attention_freq": [0, 1]}
        sparse |= {"sparse_index_dim": 128, "sparse_num_index_heads": 2, "sparse_topk_blocks": 16}
        sparse |= {"sparse_block_size": 128, "sparse_disable_index_value": [0, 1]}
        config["text_config"]["sparse_attention_config"] = sparse
    if name.startswith("Step"):  # Its language model alone is Step-3.5.
        tensors = {k: x for k, x in tensors.items() if not k.startswith(("vision", "vit_"))}
        config = config["text_config"] | {"architectures": ["Step3p5ForCausalLM"]}
        config |= {"dtype": "bfloat16", "use_moe_router_bias": True, "need_fp32_gate": True}
        config |= {
            "norm_expert_weight": True,
            "moe_layers_enum": "1",
            "use_head_wise_attn_gate": True,
        }
    return save(folder, tensors, config | settings)


def check(folders, *options):
    """For each folder, vLLM's problems and what it built for each module."""
    ran = subprocess.run([RUN, "--json", *options, *folders], capture_output=True, text=True)
    results = list(map(json.loads, ran.stdout.splitlines()))
    assert len(results) == len(folders), ran.stderr[-2000:]
    return results


def assert_all_load(source, outputs):
    plain, *results = check([source, *outputs])
    assert plain["problems"] == []
    assert {Path(r["checkpoint"]).name: r["problems"][:3] for r in results if r["problems"]} == {}
    for result in results:
        assert set(result["modules"].values()) > {"unquantized"}


def converted_in_every_way(tmp_path, source):
    recipes = {recipe: recipe for recipe in RECIPES} | own_recipes(tmp_path, source)
    outputs = []
    for label, recipe in recipes.items():
        try:
            fp8conv.quantize(source, tmp_path / label, recipe, sync=False)
            outputs.append(tmp_path / label)
        except fp8conv.InputError as error:
            assert re.search(REFUSALS, str(error))
    assert len(outputs) >= 9
    return outputs


def own_recipes(tmp_path, source):
    """Most of these make vLLM find a single layer by its name, in each dialect."""
    planned = fp8conv.quantize(source, tmp_path / "planned", dry_run=True).tensors
    first = min(name for name, entry in planned.items() if entry.scheme)
    layer = re.match(r".*?\.\d+\.", first)[0] + "**"
    kept = [{"match": layer, "keep": True}]
    fields = {
        "kept": {"rules": kept},
        "kept-block": {"target": "deepseek", "scheme": {"group": [128, 128]}, "rules": kept},
        "kept-modelopt": {"target": "modelopt", "scheme": MX, "rules": kept},
        "static": {"scheme": {"group": "tensor"}, "activations": {"static": 1}},
        "mixed": {"rules": [{"match": layer, "scheme": MX}]},
        "own-activations": {
            "rules": [{"match": layer, "activations": {"static": 1}, "scheme": {"group": "tensor"}}]
        },
    }
    return {label: recipe_file(tmp_path, **each) for label, each in fields.items()}


@pytest.mark.parametrize("name", FAMILIES)
def test_outputs_load_whole(tmp_path, name):
    source = save_as_released(name, tmp_path / "in")
    assert_all_load(source, converted_in_every_way(tmp_path, source))


def test_a_rules_activations_choose_vllms_kernel(tmp_path):
    source, nvfp4 = (
        save_tiny("Qwen3ForCausalLM", tmp_path / "in"),
        {"dtype": "e2m1", "group": [1, 16], "scale": "e4m3"},
    )
    rules = [{"match": "**.down_proj", "activations": "none"}]
    static = {"scheme": nvfp4, "activations": {"static": 1}}
    # For weights alone, vLLM holds scales in the model's type.
    recipes = [{"scheme": {"dtype": dtype, "scale": "bf16"}} for dtype in ("e4m3", "int8")]
    recipes += [static, static | {"target": "modelopt"}]
    for number, recipe in enumerate(recipes):
        fp8conv.quantize(source, tmp_path / str(number), recipe | {"rules": rules})
    for result in check([tmp_path / str(number) for number in range(len(recipes))]):
        down, up = (result["modules"][f"model.layers.0.mlp.{x}_proj"] for x in ("down", "gate_up"))
        assert result["problems"] == [] and "unquantized" != down != up != "unquantized"


def test_gpt_oss_loads_whole(tmp_path):
    source = save_tiny("GptOssForCausalLM", tmp_path / "in")
    fp8conv.quantize(source, tmp_path / "out", "mxfp4")
    assert_all_load(source, [tmp_path / "out"])


@pytest.mark.parametrize("save_source", [save_mistral, save_mistral_large])
def test_mistrals_own_format_loads_whole(tmp_path, save_source):
    source = save_source(tmp_path / "in")
    theirs = save_mistrals_fp8(tmp_path / "theirs")
    assert_all_load(source, [theirs, *converted_in_every_way(tmp_path, source)])


@pytest.mark.parametrize("recipe", ["fp8-channel", "fp8-block"])
@pytest.mark.parametrize("has_params", [True, False])
def test_mistrals_reordered_rows_keep_their_scales(tmp_path, recipe, has_params):
    """vLLM must end up with what it gets from the same model in transformers' format."""
    both = save_mistral(tmp_path / "in", keep_other_form=True)
    if not has_params:
        (both / "params.json").unlink()
    outputs = {tmp_path / "usual": both, tmp_path / "own": both / "consolidated.safetensors"}
    for out, source in outputs.items():
        fp8conv.quantize(source, out, recipe, target="compressed-tensors")
    check(list(outputs), "--dump")
    usual, own = (load_file(out / "vllm-parameters.dump") for out in outputs)
    assert usual.keys() == own.keys()
    for name in usual:
        assert_same_bytes(own[name], usual[name], name)


def test_we_know_all_that_vllm_fuses():
    from engine_tables import against_vllm

    source = subprocess.run([RUN, "--source"], capture_output=True, text=True).stdout.strip()
    assert list(against_vllm(Path(source))) == []
