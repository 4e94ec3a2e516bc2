"""--adapter, against PEFT's own merge_and_unload."""

import copy
import pickle
import shutil
import subprocess
import sys

import pytest
import torch
from adapters import PROJECTIONS, TIED, UNTIED, Trained, assert_same_model, differing_share
from checkpoints import load, read_json, run, snapshot, write_json
from safetensors.torch import load_file, save_file
from tiny_models import MODELS, default_recipe, ids_file, load_whole, output_of, save_tiny

import fp8conv
from fp8conv import InputError
from fp8conv.runtime import shards

BOTH = ["experts.gate_up_proj", "experts.down_proj"]
TABLES = ["embed_tokens", "lm_head"]
KEPT = {"rules": [{"layers": "first", "keep": True}]}
SETTINGS = {
    "all projections": {"target_modules": PROJECTIONS, "r": 33},
    "rsLoRA": {"use_rslora": True},
    "patterns": {
        "rank_pattern": {r"layers\.1\..*q_proj": 7, "q_proj": 2},
        "alpha_pattern": {"o_proj": 3, "_proj": 99},
    },
    "saved in bf16": {"dtype": torch.bfloat16},
    "saved modules": {"modules_to_save": ["norm", "lm_head", "down_proj"]},
    "saved in f32": {"modules_to_save": ["norm", "lm_head", "down_proj"], "dtype": torch.float32},
    "embedding and head": {"target_modules": [*TABLES, "q_proj"]},
    "grown": {"vocabulary": 328},
    "grown and trained": {"vocabulary": 328, "target_modules": [*TABLES, "q_proj"]},
    "tokens": {"trainable_token_indices": [319, 5, 6]},
    "tokens of both": {"trainable_token_indices": {"embed_tokens": [7], "lm_head": [9, 2]}},
    "grown tokens": {"vocabulary": 328, "trainable_token_indices": [327, 320]},
    "DoRA": {"use_dora": True, "target_modules": [*PROJECTIONS, *TABLES]},
    "biases": {"name": "Qwen2ForCausalLM", "bias": "all"},
    "lora_bias": {"name": "Qwen2ForCausalLM", "lora_bias": True, "target_modules": ["q_proj"]},
    "renamed": {"name": "LlavaForConditionalGeneration", "target_modules": "all-linear"},
    "renamed tables": {"name": "Qwen2_5_VLForConditionalGeneration", "modules_to_save": TABLES},
    "convolution": {"name": "ViTModel", "target_modules": ["projection", "q_proj"]},
    "encoder-decoder": {"name": "T5ForConditionalGeneration", "target_modules": ["q", "wo"]},
    "router": {"name": "MixtralForCausalLM", "target_parameters": ["gate.weight"]},
    "gate and up": {"name": "Qwen3MoeForCausalLM", "target_modules": PROJECTIONS},
}
WITH_EXPERTS = """Qwen3MoeForCausalLM MixtralForCausalLM GptOssForCausalLM Llama4ForCausalLM
Qwen3VLMoeForConditionalGeneration Gemma4ForCausalLM GraniteMoeForCausalLM AriaTextForCausalLM
Step3p7ForConditionalGeneration DeepseekV3ForCausalLM""".split()  # noqa: SIM905
SETTINGS |= {
    name: {"name": name, "target_modules": ["o_proj"], "target_parameters": BOTH}
    for name in WITH_EXPERTS
}
# The tiny Qwen3-MoE's gate_up_proj is square.
SETTINGS |= {each: {"name": "Qwen3MoeForCausalLM", "target_parameters": [each]} for each in BOTH}
SETTINGS["experts without a gate"] = {
    "name": "NemotronHForCausalLM",
    "target_modules": ["q_proj"],
    "target_parameters": ["experts.up_proj", "experts.down_proj"],
}


def assert_merges_as_peft(trained, folder, recipe=None, base=None, **options):
    recipe, base = recipe or default_recipe(trained.name), base or trained.base
    fp8conv.quantize(base, folder / "ours", recipe, adapter=trained.adapter, **options)
    fp8conv.quantize(trained.merged, folder / "theirs", recipe)
    assert_same_model(folder / "ours", folder / "theirs")
    assert fp8conv.verify(folder / "ours", base, adapter=trained.adapter, **options).ok


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return Trained(tmp_path_factory.mktemp("plain"), target_modules=PROJECTIONS)


@pytest.fixture
def lora(plain, tmp_path):
    """A copy to change."""
    return shutil.copytree(plain.adapter, tmp_path / "lora")


def change_config(lora, **settings):
    write_json(lora / "adapter_config.json", read_json(lora / "adapter_config.json") | settings)


def change_tensors(lora, change):
    tensors = {n: t.clone() for n, t in load_file(lora / "adapter_model.safetensors").items()}
    change(tensors)
    save_file(tensors, lora / "adapter_model.safetensors")


@pytest.mark.parametrize("case", SETTINGS)
def test_the_output_is_that_of_pefts_merged_model(tmp_path, case, device, small_stripes):
    trained = Trained(tmp_path, **SETTINGS[case])
    assert_merges_as_peft(trained, tmp_path, device=device)
    alone = fp8conv.quantize(trained.base, tmp_path / "alone", default_recipe(trained.name))
    assert snapshot(tmp_path / "alone") != snapshot(tmp_path / "ours") and alone.quantized


@pytest.mark.parametrize("name", ["Llama4ForCausalLM", "GptOssForCausalLM", "AriaTextForCausalLM"])
def test_a_square_stack_alone_is_turned_as_peft_turns_it(tmp_path, name, monkeypatch):
    from tiny_models import MORE_MODELS

    monkeypatch.setitem((MODELS | MORE_MODELS)[name], "intermediate_size", 256)
    trained = Trained(tmp_path, name, target_parameters=["experts.down_proj"])
    assert_merges_as_peft(trained, tmp_path)
    change_config(trained.adapter, peft_version="0.18.1")
    with pytest.raises(InputError, match="is square, so its update fits both ways round"):
        fp8conv.quantize(trained.adapter, tmp_path / "old", default_recipe(name))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_bases_of_other_types(tmp_path, dtype, device):
    trained = Trained(tmp_path, base=save_tiny(UNTIED, tmp_path / "b", dtype), use_dora=True)
    fp8conv.quantize(trained.adapter, tmp_path / "ours", KEPT, device=device)
    fp8conv.quantize(trained.merged, tmp_path / "theirs", KEPT)
    assert differing_share(tmp_path / "ours", tmp_path / "theirs") < 0.03


def test_conv1d_with_dora(tmp_path, hub_model):
    base = hub_model("distilbert/distilgpt2")
    trained = Trained(tmp_path, "GPT2LMHeadModel", base, use_dora=True, target_modules=["c_proj"])
    recipe = {"target": "raw", "rules": [{"match": "**.c_fc"}, {"match": "**", "keep": True}]}
    fp8conv.quantize(trained.adapter, tmp_path / "ours", recipe)
    ours, theirs = load(tmp_path / "ours"), load(trained.merged)
    for name in (name for name in theirs if "c_proj" in name):
        torch.testing.assert_close(ours[name], theirs[name])


@pytest.mark.parametrize(
    "recipe",
    [KEPT, "fp8-tensor", "fp8-block", "nvfp4", {"output": "fake"}, "mxfp8-swizzled"],
    ids=str,
)
def test_other_recipes(plain, tmp_path, recipe, device, small_stripes):
    assert_merges_as_peft(plain, tmp_path, recipe, device=device)


def test_both_copies_of_a_weight_get_the_update_once(plain, tmp_path):
    scheme = {"group": [1, 32], "scale": "e8m0", "also_columnwise": True}
    assert_merges_as_peft(plain, tmp_path, {"target": "raw", "scheme": scheme})


def test_every_device_gives_the_same_bytes(tmp_path, every_device, request):
    settings = SETTINGS["DoRA"] | {"r": 37, "vocabulary": 333}
    trained = Trained(tmp_path, **settings)
    fp8conv.quantize(trained.adapter, tmp_path / "a", KEPT, device=every_device)
    # Another process has the best instruction set, and stripes of the usual size.
    write_json(tmp_path / "r.yaml", KEPT)
    assert not run(
        "quantize", trained.adapter, tmp_path / "b", "-r", tmp_path / "r.yaml"
    ).returncode
    request.getfixturevalue("small_stripes")
    fp8conv.quantize(trained.adapter, tmp_path / "c", KEPT, device=every_device)
    assert snapshot(tmp_path / "a") == snapshot(tmp_path / "b") == snapshot(tmp_path / "c")


@pytest.mark.parametrize(
    ("name", "first", "settings"),
    [
        (UNTIED, "fp8-block", {"target_modules": [*PROJECTIONS, "embed_tokens"]}),
        (UNTIED, "mxfp4", {"use_dora": True}),
        (
            UNTIED,
            {"target": "raw", "scheme": {"group": [32, 1], "scale": "e8m0"}},
            {"use_dora": True},
        ),
        ("Qwen3MoeForCausalLM", "nvfp4", {"target_parameters": BOTH}),
        ("GptOssForCausalLM", "mxfp4", {"target_parameters": BOTH}),
    ],
    ids=str,
)
def test_a_quantized_base_is_decoded_first(tmp_path, name, first, settings, device, small_stripes):
    fp8conv.quantize(save_tiny(name, tmp_path / "bf16"), tmp_path / "quantized", first)
    fp8conv.dequantize(tmp_path / "quantized", tmp_path / "decoded")
    # A weight without an update is decoded to float32, which the merged model cannot show.
    settings = {"target_modules": PROJECTIONS[:4] if name != UNTIED else PROJECTIONS} | settings
    trained = Trained(tmp_path, name, tmp_path / "decoded", **settings)
    assert_merges_as_peft(trained, tmp_path, base=tmp_path / "quantized", device=device)


@pytest.mark.parametrize(
    ("settings", "stays_tied"),
    [
        ({}, True),
        ({"vocabulary": 328}, True),
        ({"trainable_token_indices": [3, 4]}, True),
        ({"vocabulary": 328, "trainable_token_indices": [327]}, True),
        ({"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, True),
        ({"target_modules": ["embed_tokens", "q_proj"], "ensure_weight_tying": True}, True),
        ({"modules_to_save": ["embed_tokens"]}, False),
        ({"modules_to_save": ["lm_head"]}, False),
        ({"modules_to_save": TABLES, "vocabulary": 328}, False),
        ({"modules_to_save": ["embed_tokens"], "vocabulary": 328}, False),
        ({"target_modules": ["embed_tokens"]}, False),
        ({"target_modules": ["embed_tokens"], "vocabulary": 328}, False),
        ({"target_modules": ["lm_head"]}, False),
    ],
    ids=str,
)
def test_a_tied_model_computes_what_was_trained(tmp_path, settings, stays_tied):
    """merge_and_unload is no guide here, as it adds a head's update to the embedding too."""
    trained = Trained(tmp_path, TIED, save_tiny(TIED, tmp_path / "b", torch.float32), **settings)
    recipe = {"output": "fake", "target": "raw", "scheme": {"dtype": "int8", "group": [1, 1]}}
    summary = fp8conv.quantize(trained.adapter, tmp_path / "out", recipe)
    model = load_whole(TIED, tmp_path / "out")
    torch.testing.assert_close(output_of(model), output_of(trained.unmerged()), atol=2e-4, rtol=0)
    assert model.config.tie_word_embeddings == stays_tied != ("untied" in str(summary.notes))
    assert ("lm_head.weight" not in load(tmp_path / "out")) == stays_tied
    fp8conv.quantize(trained.adapter, tmp_path / "fp8")
    load_whole(TIED, tmp_path / "fp8")
    assert fp8conv.verify(tmp_path / "fp8", trained.adapter).ok


def test_a_tied_multimodal_model_is_untied_under_its_own_names(tmp_path):
    name = "Gemma3ForConditionalGeneration"
    trained = Trained(tmp_path, name, modules_to_save=["lm_head"])
    fp8conv.quantize(trained.adapter, tmp_path / "out")
    head = load_whole(name, tmp_path / "out").lm_head.weight
    assert torch.equal(head, trained.unmerged().merge_and_unload().lm_head.weight)


def test_fitting_and_logits_run_the_merged_model(plain, lora, tmp_path, device):
    options = {"text": ids_file(tmp_path), "device": device}
    fp8conv.quantize(plain.base, tmp_path / "out", adapter=lora, fit=True, **options)
    ours = fp8conv.verify(tmp_path / "out", lora, logits=True, **options)
    theirs = fp8conv.verify(tmp_path / "out", plain.merged, logits=True, **options)
    assert ours.ok and theirs.ok and ours.logits.kl == pytest.approx(theirs.logits.kl, rel=0.1)
    change_tensors(lora, lambda tensors: next(iter(tensors.values())).mul_(1.01))
    assert "made from other values" in fp8conv.verify(tmp_path / "out", lora).problems[0].problem


@pytest.mark.parametrize("name", ["Qwen3MoeForCausalLM", "Llama4ForCausalLM"])
def test_the_model_that_runs_has_the_experts_updates(tmp_path, name):
    trained, text = Trained(tmp_path, name, target_parameters=BOTH), ids_file(tmp_path)
    fp8conv.calibrate(trained.base, tmp_path / "a.safetensors", text, adapter=trained.adapter)
    fp8conv.calibrate(trained.merged, tmp_path / "b.safetensors", text)
    ours, theirs = (load(tmp_path / f"{x}.safetensors") for x in "ab")
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=0)
    summary = fp8conv.quantize(trained.adapter, tmp_path / "out", fit=True, text=text)
    assert summary.fit and fp8conv.verify(tmp_path / "out", trained.adapter).ok


def test_the_adapter_is_part_of_the_sources_identity(plain, lora, tmp_path):
    out = tmp_path / "out"
    fp8conv.quantize(plain.base, out, adapter=lora)
    assert fp8conv.quantize(lora, out).status == "up to date"
    assert str(tmp_path) not in (out / "fp8conv-manifest.json").read_text()
    with pytest.raises(InputError, match="was made with the adapter lora; add --adapter"):
        fp8conv.verify(out, plain.base)
    with pytest.raises(InputError, match="of another source"):
        fp8conv.quantize(plain.base, out)
    change_config(lora, lora_alpha=13)
    with pytest.raises(InputError, match="of another source"):
        fp8conv.quantize(lora, out)
    assert "has other settings" in fp8conv.verify(out, lora).problems[0].problem
    change_config(lora, lora_alpha=12)
    change_tensors(lora, lambda tensors: next(iter(tensors.values())).mul_(1.1))
    with pytest.raises(InputError, match=r"before the source's .*_proj.weight changed"):
        fp8conv.quantize(lora, out)
    assert not fp8conv.verify(out, lora).ok


def test_a_stopped_merge_resumes_only_with_the_same_adapter(plain, lora, tmp_path, monkeypatch):
    options, finish, finished = (
        {"max_shard_size": "300kB", "workers": 1},
        shards.ShardRun.finish,
        [],
    )

    def failing(run):
        if len(finished) == 4:
            raise fp8conv.MachineError("the disk failed")
        finished.append(run)
        return finish(run)

    with monkeypatch.context() as patch, pytest.raises(fp8conv.MachineError):
        patch.setattr(shards.ShardRun, "finish", failing)
        fp8conv.quantize(lora, tmp_path / "out", **options)
    change_tensors(lora, lambda tensors: [each.mul_(2) for each in tensors.values()])
    with pytest.raises(InputError, match="has since changed"):
        fp8conv.quantize(lora, tmp_path / "out", **options)
    assert fp8conv.quantize(plain.adapter, tmp_path / "out", **options).resumed_shards == 4
    fp8conv.quantize(plain.adapter, tmp_path / "whole", **options)
    assert snapshot(tmp_path / "out") == snapshot(tmp_path / "whole")


def test_shards_with_an_adapter_can_travel_to_another_process(tmp_path, monkeypatch):
    from fp8conv.runtime.local import LocalExecutor

    settings = SETTINGS["tokens"] | {"use_dora": True, "target_modules": ["lm_head"]}
    trained, run_here = Trained(tmp_path, dtype=torch.bfloat16, **settings), LocalExecutor.run
    fp8conv.quantize(trained.adapter, tmp_path / "a")
    monkeypatch.setattr(
        LocalExecutor,
        "run",
        lambda self, s, *rest: run_here(self, pickle.loads(pickle.dumps(s)), *rest),
    )
    fp8conv.quantize(trained.adapter, tmp_path / "b")
    assert snapshot(tmp_path / "a") == snapshot(tmp_path / "b")


def test_the_tokenizer_comes_from_the_adapter(plain, lora, tmp_path):
    base = shutil.copytree(plain.base, tmp_path / "base")
    for name in ("tokenizer_config.json", "special_tokens_map.json", "vocab.json", "LICENSE"):
        (base / name).write_text('"of the base"')
    for name in ("tokenizer_config.json", "chat_template.jinja", "training_args.bin"):
        (lora / name).write_text('"trained"')
    fp8conv.quantize(base, tmp_path / "out", adapter=lora)
    small = {name: data for name, data in snapshot(tmp_path / "out").items() if len(data) < 20}
    assert small == dict.fromkeys(["vocab.json", "LICENSE"], b'"of the base"') | dict.fromkeys(
        ["tokenizer_config.json", "chat_template.jinja"], b'"trained"'
    )
    assert not list((tmp_path / "out").glob("adapter*"))


def test_merging_imports_no_torch(plain, tmp_path):
    code = "import fp8conv, sys; fp8conv.quantize(*sys.argv[1:]); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-Pc", code, plain.adapter, tmp_path / "out"], check=True)


def test_an_adapter_that_torch_saved(plain, lora, tmp_path):
    torch.save(load(lora), lora / "adapter_model.bin")
    (lora / "adapter_model.safetensors").unlink()
    trained = copy.copy(plain)
    assert trained.merged
    trained.adapter = lora
    assert_merges_as_peft(trained, tmp_path)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type IA3, and only LORA"),
        *(
            ({"init_lora_weights": x}, f"{x}, which changed")
            for x in ("pissa_niter_4", "olora", "loftq")
        ),
        ({"alora_invocation_tokens": [5]}, "has alora_invocation_tokens"),
        ({"layer_replication": [[0, 2]]}, "has layer_replication"),
        ({"use_qalora": True}, "has use_qalora"),
        ({"arrow_config": {"top_k": 1}}, "has arrow_config"),
        ({"use_something_new": True}, "has use_something_new"),
        ({"r": 8}, "a rank of 8, which its tensors do not have"),
        ({"r": 0}, "rank below 1"),
        ({"lora_alpha": "high"}, "wrong value.*lora_alpha"),
        ({"rank_pattern": {"(": 2}}, "wrong value"),
        ({"use_dora": True}, "lacks .*lora_magnitude_vector"),
        ({"base_model_name_or_path": None}, "neither a folder here nor a Hub model"),
        ({"base_model_name_or_path": "s3://bucket/model"}, "pass its base, and --adapter"),
    ],
    ids=str,
)
def test_what_a_sum_cannot_express_is_refused_by_name(lora, tmp_path, settings, message):
    change_config(lora, **settings)
    with pytest.raises(InputError, match=message):
        fp8conv.quantize(lora, tmp_path / "out")
    assert not (tmp_path / "out").exists()


Q = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda t: t.update({"base_model.model.score.weight": torch.ones(2, 256)}),
            "no place.*score",
        ),
        (lambda t: t.update({f"{Q}.lora_E": torch.ones(4, 1)}), "no place.*lora_E"),
        (lambda t: t.update({f"{Q}x.lora_A.weight": torch.ones(4, 256)}), "no place.*q_projx"),
        (lambda t: t.update({f"{Q}.lora_B.bias": torch.ones(256)}), "no place.*lora_B.bias"),
        (
            lambda t: t.update({f"{Q}.lora_A.weight": torch.ones(4, 128)}),
            "base that it was trained",
        ),
        (lambda t: t.update({"lm_head.weight": torch.ones(328, 256)}), "save_embedding_layers"),
        (lambda t: t.pop(f"{Q}.lora_B.weight"), "lacks .*q_proj.lora_B.weight"),
        (lambda t: t[f"{Q}.lora_B.weight"][3].fill_(torch.nan), "q_proj.weight holds NaN"),
        (lambda t: t.clear(), "has no tensors"),
    ],
)
@pytest.mark.parametrize("recipe", ["fp8-channel", KEPT], ids=["quantized", "kept"])
def test_no_tensor_is_left_unused_or_misplaced(lora, tmp_path, change, message, recipe):
    change_tensors(lora, change)
    with pytest.raises(InputError, match=message):
        fp8conv.quantize(lora, tmp_path / "out", recipe)
    assert not (tmp_path / "out").exists()


def test_wrong_paths(plain, lora, tmp_path):
    with pytest.raises(InputError, match="is not a PEFT adapter"):
        fp8conv.quantize(plain.base, tmp_path / "out", adapter=plain.base)
    with pytest.raises(InputError, match="is an adapter too"):
        fp8conv.quantize(lora, tmp_path / "out", adapter=lora)
    with pytest.raises(InputError, match="lie one inside the other"):
        fp8conv.quantize(plain.base, lora / "out", adapter=lora)
    for step in (90, 1000):
        shutil.copytree(lora, tmp_path / f"run/checkpoint-{step}")
    with pytest.raises(InputError, match=r"the latest is \S*run/checkpoint-1000,"):
        fp8conv.quantize(plain.base, tmp_path / "out", adapter=tmp_path / "run")
