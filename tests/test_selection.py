"""What is quantized, what is kept and why, and what the config then says."""

import pytest
import torch
from checkpoints import (
    DOWN,
    LLAMA,
    MOE,
    SHAPELESS,
    STACKED,
    K,
    Q,
    V,
    load,
    model_tensors,
    quantization_config,
    random_tensors,
    read_json,
    recipe_file,
    save,
)
from compressed_tensors.quantization import QuantizationConfig
from tensors import weights

import fp8conv
from fp8conv import InputError

L0 = "model.layers.0"


@pytest.fixture
def convert(tmp_path):
    """Converts the small model with extra tensors, and gives each weight's scheme or reason."""

    def convert(extra=(), config=LLAMA, base=None, recipe=None, **fields):
        tensors = (model_tensors(config) if base is None else base) | random_tensors(dict(extra))
        recipe = recipe or recipe_file(tmp_path, **fields or {"rules": []})
        convert.summary = fp8conv.quantize(
            save(tmp_path / "in", tensors, config), tmp_path / "out", recipe, overwrite=True
        )
        assert fp8conv.verify(tmp_path / "out", tmp_path / "in").problems == []
        entries = convert.summary.tensors.items()
        return {name.removesuffix(".weight"): entry.scheme or entry.kept for name, entry in entries}

    return convert


KEPT = {
    "model.embed_tokens": ((320, 256), "an embedding"),
    "lm_head": ((320, 256), "the output head"),
    f"{L0}.mlp.gate": ((3, 256), "router"),
    f"{L0}.mlp.shared_expert_gate": ((1, 256), "router"),
    "vision_tower.encoder.layers.0.self_attn.q_proj": ((256, 256), "vision or audio"),
    "audio_tower.layers.0.fc1": ((256, 256), "vision or audio"),
    "multi_modal_projector.linear_1": ((256, 256), "projector"),
    "mtp.fc": ((256, 512), "multi-token"),
    "model.layers.2.eh_proj": ((256, 512), "multi-token"),
    f"{L0}.self_attn.indexer.weights_proj": ((8, 256), "indexer"),
    f"{L0}.linear_attn.in_proj_a": ((2, 256), "linear attention"),
    f"{L0}.linear_attn.in_proj_b": ((2, 256), "linear attention"),
    f"{L0}.mystery": ((256, 256), "not known"),
    f"{L0}.input_layernorm": ((256,), "not a matrix"),
    f"{L0}.linear_attn.conv1d": ((256, 1, 4), "convolution"),
}


@pytest.mark.parametrize("recipe", ["fp8-channel", "fp8-block"])
def test_everything_but_linear_layers_is_kept_with_a_reason_and_listed(tmp_path, convert, recipe):
    fates = convert(
        {f"{name}.weight": shape for name, (shape, _) in KEPT.items()}, MOE, recipe=recipe
    )
    for name, (_, reason) in KEPT.items():
        assert reason in fates[name]
    config, written = quantization_config(tmp_path / "out"), load(tmp_path / "out")
    listed = config["ignore"] if recipe == "fp8-channel" else config["ignored_layers"]
    assert config.get("modules_to_not_convert", listed) == listed
    plain = {
        n[:-7]
        for n, x in written.items()
        if n.endswith(".weight") and x.dim() == 2 and x.itemsize > 1
    }
    assert {name for name in listed if not name.startswith("re:")} == plain
    source = load(tmp_path / "in")
    share = sum(x.nbytes for n, x in source.items() if written[n].itemsize > 1) / sum(
        x.nbytes for x in source.values()
    )
    assert convert.summary.kept_share == pytest.approx(share, abs=1e-4)


def test_a_tied_head_is_ignored_although_it_has_no_tensor(tmp_path, convert):
    base = {name: x for name, x in model_tensors().items() if name != "lm_head.weight"}
    convert(
        config=LLAMA | {"tie_word_embeddings": True},
        base=base,
        rules=[{"match": "lm_head", "keep": True}],
    )
    assert quantization_config(tmp_path / "out")["ignore"] == ["model.embed_tokens", "lm_head"]


@pytest.mark.parametrize(
    "recipe", ["fp8-channel", "fp8-tensor", "mxfp8", "int8", "int8-weight-only"]
)
def test_the_config_parses_and_has_nothing_of_our_own(tmp_path, convert, recipe):
    convert(recipe=recipe)
    config = quantization_config(tmp_path / "out")
    assert config.keys() <= QuantizationConfig.model_fields.keys()
    assert QuantizationConfig.model_validate(config).config_groups["group_0"].weights.num_bits == 8


def test_patterns_match_whole_segments(convert):
    extra = {
        f"model.layers.{i}.mlp.{leaf}.weight": (8, 8)
        for i in (1, 10)
        for leaf in ("gate", "gate_proj", "gate_up_proj")
    }
    fates = convert(
        extra,
        SHAPELESS,
        base={},
        rules=[{"match": m, "keep": True} for m in ("**.mlp.gate", "**.layers.1.**")],
    )
    assert [name for name, fate in fates.items() if fate == "e4m3 row"] == [
        "model.layers.10.mlp.gate_proj",
        "model.layers.10.mlp.gate_up_proj",
    ]


def test_the_first_matching_rule_wins_and_amends_the_scheme(convert):
    rules = [
        {"match": f"{L0}.**", "keep": True},
        {"match": "**.mlp.down_proj", "scheme": {"group": [128, 128]}},
    ]
    fates = convert(scheme={"scale": "bf16"}, rules=rules)
    assert fates[f"{L0}.mlp.down_proj"] == f"the rule for '{L0}.**'"
    assert fates["model.layers.1.mlp.down_proj"] == "e4m3 128x128 bf16"
    assert fates["model.layers.1.mlp.up_proj"] == "e4m3 row bf16"


@pytest.mark.parametrize(
    ("pattern", "hint"),
    [
        ("**.embed_tokns", "nearest: model.language_model.embed_tokens"),
        ("model.layers.0.**", r"nearest: .*model\.language_model\.layers\.0"),
        ("layers.1", r"did you mean '\*\*\.layers\.1\.\*\*'"),
        ("lm_head.weight", "did you mean 'lm_head'"),
    ],
)
def test_a_rule_that_matches_nothing_is_an_error(tmp_path, convert, pattern, hint):
    base = {
        name.replace("model.", "model.language_model."): x for name, x in model_tensors().items()
    }
    with pytest.raises(InputError, match=f"matches nothing .*{hint}"):
        convert(base=base, rules=[{"match": pattern, "keep": True}])
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("config", "rule"),
    [
        (LLAMA, {"match": "**.k_proj", "keep": True}),
        (LLAMA, {"match": "**.up_proj", "scheme": {"dtype": "int8"}}),
        (MOE, {"match": "**.experts.1.*", "keep": True}),
        (MOE, {"match": "**.down_proj", "keep": True}),
        (STACKED, {"match": "**.experts.down_proj", "keep": True}),
        (STACKED, {"match": "**.experts.0.*", "keep": True}),
    ],
)
def test_a_recipe_that_splits_a_fused_group_is_refused(convert, config, rule):
    with pytest.raises(InputError, match=r"engines fuse .* one scheme"):
        convert(config=config, rules=[rule])


def test_a_layer_without_v_proj_is_legal(convert):
    fates = convert(
        config=LLAMA | {"attention_k_eq_v": True},
        base={name: x for name, x in model_tensors().items() if name != V},
        recipe="fp8-tensor",
    )
    assert fates[K[:-7]] == "e4m3 tensor"


def test_rules_opt_layers_in_only_when_they_mean_to(tmp_path, convert):
    extra = {
        f"{L0}.mystery.weight": (8, 8),
        "visual.blocks.0.q_proj.weight": (8, 8),
        "visual.pos_embed.weight": (8, 8),
    }
    broad = convert(extra, MOE, rules=[{"match": "**", "scheme": {"scale": "bf16"}}])
    assert all(
        fate.startswith("e4m3") == (name.startswith("model") and name.endswith("_proj"))
        for name, fate in broad.items()
    )
    fates = convert(
        extra, MOE, rules=[{"match": m} for m in ("**.mystery", "visual.**", "lm_head")]
    )
    assert (
        fates[f"{L0}.mystery"] == fates["visual.blocks.0.q_proj"] == fates["lm_head"] == "e4m3 row"
    )
    assert fates["visual.pos_embed"] == "an embedding"
    assert "lm_head" in quantization_config(tmp_path / "out")["config_groups"]["group_0"]["targets"]
    for pattern in ("**.embed_tokens", "**.mlp.gate", "**.input_layernorm"):
        with pytest.raises(InputError, match="matches nothing that target compressed-tensors can"):
            convert(extra, MOE, rules=[{"match": pattern}])


def test_nothing_to_quantize_is_an_error(convert):
    with pytest.raises(InputError, match=r"nothing to quantize.*not known.*match: '\*\*\.mystery'"):
        convert({f"{L0}.mystery.weight": (8, 8)}, base={})


def test_a_shape_that_loaders_refuse_is_kept_with_its_group(convert):
    fates = convert({K: (192, 256)}, SHAPELESS, model_tensors(), recipe="fp8-block")
    assert "not a multiple of 128" in fates[K[:-7]]
    assert fates[Q[:-7]].startswith("fused with") and fates[V[:-7]].startswith("fused with")
    assert fates[f"{L0}.self_attn.o_proj"] == "e4m3 128x128"
    assert (
        "multiple of 32"
        in convert({DOWN: (256, 100)}, SHAPELESS, model_tensors(), recipe="mxfp8")[DOWN[:-7]]
    )


def test_deepseeks_ragged_projection_is_quantized(tmp_path, convert):
    name = f"{L0}.self_attn.kv_a_proj_with_mqa"
    assert convert({f"{name}.weight": (576, 256)}, recipe="fp8-block")[name] == "e4m3 128x128"
    assert load(tmp_path / "out")[f"{name}.weight_scale_inv"].shape == (5, 2)
    # transformers would decode this one with blocks of 96 rows, and say nothing.
    assert "multiple of 128" in convert({f"{name}.weight": (192, 256)}, recipe="fp8-block")[name]


def test_the_plan_states_the_tensor_parallel_sizes(convert):
    config = SHAPELESS | {"num_attention_heads": 64, "num_key_value_heads": 4}
    shapes = {
        f"{L0}.mlp.experts.0.up_proj.weight": (1536, 128),
        f"{L0}.mlp.experts.0.down_proj.weight": (128, 1536),
        K: (512, 128),
    }
    for recipe, sizes in (
        ("fp8-block", [1, 2, 4]),
        ("mxfp8", [1, 2, 4, 8, 16]),
        ("fp8-channel", [1, 2, 4, 8, 16, 32]),
    ):
        convert(shapes, config, base={}, recipe=recipe)
        assert convert.summary.tensor_parallel == sizes


@pytest.mark.parametrize(
    ("config", "fields", "able"),
    [
        (LLAMA, {"target": "deepseek"}, "compressed-tensors"),
        (LLAMA, {"scheme": {"group": "column"}}, "raw"),
        (LLAMA, {"scheme": {"dtype": "e5m2", "group": "tensor"}}, "comfyui"),
        (LLAMA, {"scheme": {"group": [1, 32], "scale": "e8m0", "scale_layout": "8x4"}}, "raw"),
        (LLAMA, {"scheme": {"dtype": "int8", "smoothing": "v.safetensors"}}, "raw"),
        (MOE, {"activations": "none"}, "raw"),
        (
            LLAMA,
            {
                "target": "deepseek",
                "scheme": {"group": [128, 128]},
                "rules": [{"match": "**.o_proj", "scheme": {"scale": "pow2"}}],
            },
            "compressed-tensors",
        ),
    ],
)
def test_what_a_target_cannot_express_names_one_that_can(convert, config, fields, able):
    with pytest.raises(InputError, match=f"--target {able}"):
        convert(config=config, **fields)


@pytest.mark.parametrize(
    ("model_type", "reason"), [("gpt_oss", "interleaved"), ("new_moe", "does not know")]
)
def test_stacks_that_no_loader_takes_are_kept_only_by_a_rule(tmp_path, convert, model_type, reason):
    model = {"config": STACKED | {"model_type": model_type}, "base": model_tensors(STACKED)}
    with pytest.raises(InputError, match=rf"60% .*{reason}.*'\*\*.experts.\*\*', keep: true"):
        convert(**model)
    fates = convert(**model, rules=[{"match": "**.experts.**", "keep": True}])
    assert reason in fates[f"{L0}.mlp.experts.gate_up_proj"]
    assert convert.summary.kept_share > 0.5
    assert {f"{L0}.mlp.experts", r"re:(.*\.)?experts\..*"} <= {
        *quantization_config(tmp_path / "out")["ignore"]
    }


def test_a_kept_stack_takes_the_form_of_the_quantized_ones(tmp_path, convert):
    convert(config=STACKED, rules=[{"match": f"{L0}.mlp.**", "keep": True}])
    up = load(tmp_path / "in")[f"{L0}.mlp.experts.gate_up_proj"][2, :, 128:].T
    assert torch.equal(load(tmp_path / "out")[f"{L0}.mlp.experts.2.up_proj.weight"], up)


@pytest.mark.parametrize("change", [{"hidden_size": 512}, {"model_type": "qwen3_moe"}])
def test_stacks_that_contradict_the_config_are_refused(convert, change):
    with pytest.raises(InputError, match=r"cannot tell how .* is oriented"):
        convert(config=STACKED | change, base=model_tensors(STACKED))


def test_a_name_that_the_output_needs_twice_is_refused(convert):
    with pytest.raises(InputError, match="two tensors named"):
        convert(
            base={"w": weights(4, 4), "w_scale": weights(4)}, target="raw", rules=[{"match": "w"}]
        )


def test_stacked_experts_allow_the_same_parallel_sizes_as_single_ones(convert):
    heads = {"num_attention_heads": 8, "num_key_value_heads": 8, "hidden_size": 128}
    experts = f"{L0}.mlp.experts"
    singles = {f"{experts}.0.{x}_proj.weight": (512, 128) for x in ("gate", "up")}
    singles[f"{experts}.0.down_proj.weight"] = (128, 512)
    stacked = {f"{experts}.gate_up_proj": (1, 1024, 128), f"{experts}.down_proj": (1, 128, 512)}
    for shapes in (singles, stacked):
        convert(shapes, heads | {"model_type": "qwen3_moe"}, base={}, recipe="fp8-block")
        assert convert.summary.tensor_parallel == [1, 2, 4]


@pytest.mark.parametrize(
    "later",
    [
        {"match": "**.down_proj", "keep": True},
        {"match": "**.down_proj", "scheme": {"dtype": "int8"}},
        {"match": f"{L0}.**", "keep": True},  # Its norms are not taken, but were kept anyway.
    ],
)
def test_a_rule_that_an_earlier_one_shadows_is_an_error(convert, later):
    with pytest.raises(InputError, match=r"has no effect, as the earlier rule for '\*\*\.\*_proj'"):
        convert(rules=[{"match": "**.*_proj", "scheme": {"scale": "bf16"}}, later])


def test_a_rule_whose_scheme_fits_none_of_its_layers_is_an_error(tmp_path, smollm):
    rules = [{"match": "**.mlp.down_proj", "scheme": {"group": [128, 128]}}]
    with pytest.raises(InputError, match=r"has no effect.*fits none.*not a multiple of 128"):
        fp8conv.quantize(smollm, tmp_path / "out", recipe_file(tmp_path, rules=rules))


@pytest.mark.parametrize("recipe", ["fp8-channel", "mxfp8", "int8", "fp8-tensor", "fp8-block"])
def test_llama_4_keeps_q_and_k_where_sglang_would_part_rows_from_scales(convert, recipe):
    fates = convert(config=STACKED, recipe=recipe)
    quantized = [fates[name[:-7]].startswith(("e4m3", "int8")) for name in (Q, K, V)]
    assert quantized == [recipe in ("fp8-tensor", "fp8-block")] * 3
    assert fates[f"{L0}.self_attn.o_proj"].startswith(("e4m3", "int8"))


@pytest.mark.parametrize("recipe", ["fp8-channel", "fp8-block"])
def test_deepseek_v4(tmp_path, convert, recipe):
    quantized = ["attn.wq_a", "attn.wkv", "attn.wq_b", "attn.wo_b", "ffn.experts.0.w1"]
    kept = ["attn.compressor.wkv", "attn.compressor.wgate", "attn.indexer.compressor.wkv"]
    (quantized if recipe == "fp8-block" else kept).append("attn.wo_a")
    shapes = {f"layers.0.{name}.weight": (128, 128) for name in quantized + kept}
    config = {"model_type": "deepseek_v4", "expert_dtype": "fp4"}
    fates = convert(shapes, config, base={}, recipe=recipe)
    found = {name[9:] for name, fate in fates.items() if fate.startswith("e4m3")}
    assert found == set(quantized)
    assert read_json(tmp_path / "out/config.json")["expert_dtype"] == "fp8"
    fp8conv.dequantize(tmp_path / "out", tmp_path / "back")
    assert "expert_dtype" not in read_json(tmp_path / "back/config.json")


def test_fake_output_and_scales_describe_the_real_conversion(tmp_path):
    source = save(tmp_path / "in", model_tensors() | random_tensors({K: (64, 256)}), SHAPELESS)
    for group in ("128x128", "tensor"):
        made = {}
        for output in ("quantized", "fake", "scales"):
            out = tmp_path / f"{group}-{output}"
            recipe = recipe_file(tmp_path, scheme={"group": group}, output=output)
            fp8conv.quantize(source, out, recipe)
            made[output] = load(out)
        fp8conv.dequantize(tmp_path / f"{group}-quantized", tmp_path / f"{group}-back")
        torch.testing.assert_close(made["fake"], load(tmp_path / f"{group}-back"), rtol=0, atol=0)
        real = {n: x.flatten().tolist() for n, x in made["quantized"].items() if "_scale" in n}
        assert {name: x.flatten().tolist() for name, x in made["scales"].items()} == real
