"""verify catches each kind of damage, and names the tensor or the file."""

import itertools
import re
from contextlib import nullcontext

import pytest
import torch
from checkpoints import (
    DOWN,
    LLAMA,
    MOE,
    UP,
    K,
    Q,
    V,
    flip_bit,
    load,
    model_tensors,
    read_json,
    recipe_file,
    run,
    save,
    write_json,
)
from safetensors.torch import save_file

import fp8conv
from fp8conv import CheckError, InputError

MANIFEST = "fp8conv-manifest.json"


@pytest.fixture
def source(tmp_path):
    folder = save(tmp_path / "in")
    (folder / "tokenizer.json").write_text('{"truncation": null}')
    return folder


@pytest.fixture
def out(tmp_path, source):
    fp8conv.quantize(source, tmp_path / "out", max_shard_size="500kB")
    return tmp_path / "out"


def without_manifest(tmp_path, source, recipe="fp8-channel", change=lambda tensors: None):
    """As another tool might have written it, and then changed."""
    fp8conv.quantize(source, tmp_path / "foreign", recipe)
    tensors = load(tmp_path / "foreign")
    change(tensors)
    (tmp_path / "foreign" / MANIFEST).unlink()
    save_file(tensors, tmp_path / "foreign/model.safetensors")
    return tmp_path / "foreign"


def blamed(path, source=None, **options):
    verdict = fp8conv.verify(path, source, **options)
    assert verdict.ok == (not verdict.problems)
    assert all(finding.name in finding.problem for finding in verdict.problems)
    return {finding.name for finding in verdict.problems}


@pytest.mark.parametrize("name", [UP, f"{UP}_scale", "model.norm.weight", "lm_head.weight"])
@pytest.mark.parametrize("with_source", [False, True])
def test_one_flipped_bit(out, source, name, with_source, device):
    flip_bit(out, name, byte=8)
    assert name in blamed(out, source if with_source else None, device=device) <= {name, UP}


def test_the_command_exits_1_and_names_the_tensor(out):
    assert run("verify", out).returncode == 0
    flip_bit(out, UP)
    result = run("verify", out, "--quiet")
    assert (result.returncode, UP in result.stdout) == (1, True)


def test_a_truncated_or_missing_shard(out):
    shard = sorted(out.glob("*.safetensors"))[1]
    shard.write_bytes(shard.read_bytes()[:-1])
    assert blamed(out) == {shard.name}
    shard.unlink()
    assert blamed(out) == {shard.name}
    (out / MANIFEST).unlink()
    assert blamed(out) == {shard.name}


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("tokenizer.json", b"null", b"2048"),
        ("config.json", b"bfloat16", b"bfloat61"),
        ("model.safetensors.index.json", b"total_size", b"total_sise"),
        ("model-00001-*", b'"pt"', b'"tf"'),
        (MANIFEST, b"{", b"["),
    ],
)
def test_a_changed_file(out, name, old, new):
    (file,) = out.glob(name)
    file.write_bytes(file.read_bytes().replace(old, new, 1))
    assert blamed(out) == {file.name}


def test_the_only_shard_missing_or_the_quantization_config_broken(tmp_path, source):
    fp8conv.quantize(source, out := tmp_path / "one")
    config = (out / "config.json").read_text()
    (out / "config.json").write_text(config.replace('"num_bits": 8', '"num_bits": 9'))
    assert "config.json" in blamed(out, source)
    (out / "config.json").write_text(config)
    (out / "model.safetensors").unlink()
    assert "model.safetensors" in blamed(out, source)


def test_an_extra_or_missing_file(out):
    (out / "tokenizer.json").rename(out / "vocab.json")
    assert blamed(out) == {"vocab.json", "tokenizer.json"}


def test_without_a_manifest_it_says_what_it_could_not_check(tmp_path, source):
    verdict = fp8conv.verify(without_manifest(tmp_path, source))
    assert verdict.ok
    assert verdict.skipped.keys() == {
        "checksums",
        "missing or extra files",
        "error against the source",
    }
    with pytest.raises(InputError, match="--min-sqnr needs --source"):
        fp8conv.verify(tmp_path / "foreign", min_sqnr=20)


@pytest.mark.parametrize("recipe", ["fp8-channel", "fp8-block", "mxfp8"])
def test_a_bf16_layer_left_out_of_the_ignore_list(tmp_path, source, recipe):
    def restore(tensors):
        tensors[DOWN] = model_tensors()[DOWN]
        del tensors[next(name for name in tensors if name.startswith(f"{DOWN}_scale"))]

    assert blamed(without_manifest(tmp_path, source, recipe, restore)) == {DOWN}


@pytest.mark.parametrize("tied", [False, True])
def test_the_head_left_out_of_the_ignore_list(tmp_path, source, tied):
    folder = without_manifest(
        tmp_path, source, change=lambda tensors: tied and tensors.pop("lm_head.weight")
    )
    config = read_json(folder / "config.json")
    config["quantization_config"]["ignore"].remove("lm_head")
    write_json(folder / "config.json", config)
    assert blamed(folder) == {"lm_head" if tied else "lm_head.weight"}


def test_a_quantized_layer_in_the_ignore_list(tmp_path, source):
    folder = without_manifest(tmp_path, source)
    config = read_json(folder / "config.json")
    config["quantization_config"]["ignore"].append("re:.*1.mlp.down_proj")
    write_json(folder / "config.json", config)
    assert blamed(folder) == {DOWN}


@pytest.mark.parametrize(
    "change",
    [
        lambda t: t.pop(f"{DOWN}_scale"),
        lambda t: t.update({f"{DOWN}_scale_inv": t.pop(f"{DOWN}_scale")}),
        lambda t: t.update({f"{DOWN}_scale": t[f"{DOWN}_scale"][1:].clone()}),
        lambda t: t.update({f"{DOWN}_scale": t[f"{DOWN}_scale"].flatten()}),
        lambda t: t.update({f"{DOWN}_scale": t[f"{DOWN}_scale"].byte()}),
        lambda t: t.update({DOWN: t[DOWN].view(torch.int8)}),
        *(lambda t, v=v: t[f"{DOWN}_scale"][7].fill_(v) for v in (0, -1, torch.nan, torch.inf)),
        *(lambda t, v=v: t[DOWN].view(torch.uint8)[9, 9].fill_(v) for v in (0x7F, 0xFF)),
    ],
    ids="missing name size rank dtype codes zero negative nan inf 0x7f 0xff".split(),  # noqa: SIM905
)
def test_a_wrong_scale_or_code(tmp_path, source, change, device):
    folder = without_manifest(tmp_path, source, change=change)
    for original in (None, source):
        (name,) = blamed(folder, original, device=device)
        assert name.startswith(DOWN)


def test_the_mx_scale_byte_255(tmp_path, source):
    folder = without_manifest(
        tmp_path, source, "mxfp8", lambda t: t[f"{UP}_scale"][0, 0].fill_(255)
    )
    assert blamed(folder) == {UP}


@pytest.mark.parametrize(
    "recipe", ["fp8-channel", "fp8-block", "int8", "mxfp8", "int8-weight-only"]
)
def test_swapped_scales_are_seen_only_against_the_source(tmp_path, source, recipe, device):
    def swap(tensors):
        k, v = (f"{name}_scale" + "_inv" * (recipe == "fp8-block") for name in (K, V))
        tensors[k], tensors[v] = tensors[v], tensors[k]

    folder = without_manifest(tmp_path, source, recipe, swap)
    assert blamed(folder, device=device) == set()
    assert blamed(folder, source, device=device) == {K, V}


def test_scales_so_large_that_everything_rounds_to_zero(tmp_path, source):
    def erase(tensors):
        tensors[UP].zero_(), tensors[f"{UP}_scale"].fill_(100)

    assert blamed(without_manifest(tmp_path, source, "int8", erase), source) == {UP}


def test_tensors_that_differ_from_the_sources(tmp_path, source):
    def change(tensors):
        tensors["model.norm.weight"][0] += 1
        tensors["extra"] = tensors.pop("model.embed_tokens.weight")

    folder = without_manifest(tmp_path, source, change=change)
    assert blamed(folder, source) == {"model.norm.weight", "extra", "model.embed_tokens.weight"}


def test_another_source_of_the_same_shapes(tmp_path, out):
    assert len(blamed(out, save(tmp_path / "other", model_tensors(seed=1)))) == 21


def test_min_sqnr_gates_both_commands(tmp_path, source, out):
    assert blamed(out, min_sqnr=30) == set()
    assert len(blamed(out, min_sqnr=35)) == len(blamed(out, source, min_sqnr=35)) == 14
    with pytest.raises(CheckError, match="14 tensors are below --min-sqnr 35"):
        fp8conv.quantize(source, tmp_path / "new/gated", min_sqnr=35)
    assert not (tmp_path / "new").exists()
    assert (
        run("quantize", source, out, "--max-shard-size", "500kB", "--min-sqnr", 35).returncode == 1
    )
    assert fp8conv.quantize(source, tmp_path / "gated", "int8", min_sqnr=35).status == "written"


def test_floor_rounding_and_given_scales_may_clip(tmp_path, source):
    for i, scheme in enumerate(
        [{"group": "1x32", "scale": "e8m0", "scale_rounding": "floor"}, {"scale_from": 1e-4}]
    ):
        summary = fp8conv.quantize(source, tmp_path / str(i), recipe_file(tmp_path, scheme=scheme))
        assert summary.tensors[UP].error.clipped > 0
        assert blamed(tmp_path / str(i), source) == set()


def test_logits_fail_on_a_model_whose_tensors_are_all_sound(tmp_path, smollm):
    fp8conv.quantize(smollm, tmp_path / "out", "mxfp8-swizzled", sync=False)
    (tmp_path / "text.txt").write_text("The quick brown fox jumps over the lazy dog. " * 8)
    options = {"logits": True, "text": tmp_path / "text.txt"}
    assert "logits" in fp8conv.verify(tmp_path / "out", smollm, **options).checked

    folder = without_manifest(tmp_path, smollm)
    write_json(folder / "config.json", read_json(folder / "config.json") | {"hidden_act": "tanh"})
    assert blamed(folder, smollm) == set()
    assert "above --max-kl 0.1" in fp8conv.verify(folder, smollm, **options).problems[0].problem


def test_logits_run_although_tensors_are_far_from_the_source(tmp_path, smollm):
    folder = without_manifest(tmp_path, smollm, change=lambda t: t[f"{UP}_scale"].mul_(1.1))
    (tmp_path / "text.txt").write_text("The quick brown fox jumps over the lazy dog. " * 8)
    verdict = fp8conv.verify(folder, smollm, logits=True, text=tmp_path / "text.txt")
    assert [finding.name for finding in verdict.problems] == [UP]
    assert 0 < verdict.logits.kl < 0.1


def test_inspect_folds_layers_and_works_without_a_manifest(tmp_path, source, out):
    for folder in (out, without_manifest(tmp_path, source)):
        inspection = fp8conv.inspect(folder)
        rows = {row.name: row for row in inspection.rows}
        assert (inspection.dialect, inspection.schemes) == ("compressed-tensors", {"e4m3 row": 14})
        assert inspection.bytes_by_dtype["F32"] == 4 * 2 * (2 * 384 + 3 * 256 + 2 * 128)
        assert rows["model.layers.#.mlp.up_proj.weight"].count == LLAMA["num_hidden_layers"]
        assert rows["lm_head.weight"].kept == "the output head"
        assert len(inspection.worst) == (10 if folder == out else 0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("name", "value", "sound"),
    [
        ("model.norm.weight", torch.nan, False),
        ("model.norm.weight", -torch.inf, False),
        ("mask", torch.nan, False),
        ("mask", -torch.inf, True),
    ],
)
def test_a_kept_tensor_that_is_no_number(
    tmp_path, source, name, value, sound, dtype, small_stripes
):
    bad = torch.ones(9999, dtype=dtype)
    bad[-2] = value
    folder = without_manifest(tmp_path, source, change=lambda tensors: tensors.update({name: bad}))
    assert blamed(folder) == (set() if sound else {name})
    original = save(tmp_path / "bad", model_tensors() | {name: bad})
    with nullcontext() if sound else pytest.raises(InputError, match=f"{name} holds NaN or Inf"):
        fp8conv.quantize(original, tmp_path / "out")


def with_kv_scales(tmp_path, source, shape, change=lambda tensors: None):
    def add(tensors):
        for layer, part in itertools.product(range(2), "kv"):
            tensors[f"model.layers.{layer}.self_attn.{part}_scale"] = torch.full(shape, 0.5)
        change(tensors)

    folder = without_manifest(tmp_path, source, change=add)
    config = read_json(folder / "config.json")
    config["quantization_config"]["kv_cache_scheme"] = {"num_bits": 8, "type": "float"}
    write_json(folder / "config.json", config)
    return folder


K_SCALE = "model.layers.1.self_attn.k_scale"


@pytest.mark.parametrize("shape", [(1,), (2, 1, 1)])
@pytest.mark.parametrize("value", [torch.nan, 0, -1, None])
def test_a_bad_or_missing_kv_scale(tmp_path, source, shape, value):
    def damage(tensors):
        return tensors.pop(K_SCALE) if value is None else tensors[K_SCALE][-1].fill_(value)

    assert blamed(with_kv_scales(tmp_path, source, shape, damage)) == {K_SCALE}


def test_kv_scales_per_head_go_with_their_config(tmp_path, source):
    folder = with_kv_scales(tmp_path, source, (2, 1, 1))
    assert blamed(folder, source) == set()
    assert K_SCALE in fp8conv.dequantize(folder, tmp_path / "plain").left_out
    assert K_SCALE not in load(tmp_path / "plain")
    assert "kv_cache_scheme" not in (tmp_path / "plain/config.json").read_text()

    fp8conv.quantize(folder, tmp_path / "again")
    assert torch.equal(load(tmp_path / "again")[K_SCALE], load(folder)[K_SCALE])
    assert '"strategy": "attn_head"' in (tmp_path / "again/config.json").read_text()


def drop(part):
    return lambda tensors: [tensors.pop(name) for name in list(tensors) if part in name]


def halve(name):
    parts = name, f"{name}_scale"
    return lambda tensors: tensors.update({n: tensors[n].chunk(2)[0].clone() for n in parts})


@pytest.mark.parametrize(
    ("change", "settings", "message"),
    [
        (drop("layers.1."), {}, "model.layers.1: missing"),
        (drop("layers.1.mlp.up_proj"), {}, f"{UP} is missing"),
        (drop("embed_tokens"), {}, "no embedding has the 320 tokens"),
        (drop("lm_head"), {}, "lm_head is missing"),
        (halve(Q), {}, f"{Q} is [128, 256], but"),
        (halve(UP), {}, f"{UP} is [192, 256], but"),
        (halve(DOWN), {}, f"{DOWN} is [128, 384], but"),
        (drop("nothing"), {"num_hidden_layers": 3}, "model.layers.2: missing"),
        (drop("nothing"), {"num_hidden_layers": 1}, "config.json gives 1 layers, but"),
        (drop("nothing"), {"hidden_size": 512}, "by 512"),
    ],
)
def test_tensors_that_do_not_fit_the_config(tmp_path, source, change, settings, message):
    folder = without_manifest(tmp_path, source, change=change)
    write_json(folder / "config.json", read_json(folder / "config.json") | settings)
    assert any(message in finding.problem for finding in fp8conv.verify(folder).problems)


def test_a_missing_expert(tmp_path):
    source = save(tmp_path / "moe", config=MOE)
    folder = without_manifest(tmp_path, source, change=drop("layers.1.mlp.experts.2."))
    assert "model.layers.1.mlp.experts.2.up_proj.weight" in blamed(folder)


@pytest.mark.parametrize("recipe", ["fp8-channel", "fp8-block"])
def test_a_bf16_head_under_a_prefix_in_no_ignore_list(tmp_path, recipe):
    tensors = {f"language_model.{name}": x for name, x in model_tensors().items()}
    folder = without_manifest(tmp_path, save(tmp_path / "prefixed", tensors), recipe)
    assert blamed(folder) == set()
    config = read_json(folder / "config.json")
    for key, value in config["quantization_config"].items():
        if isinstance(value, list):
            config["quantization_config"][key] = [x for x in value if "lm_head" not in str(x)]
    write_json(folder / "config.json", config)
    assert blamed(folder) == {"language_model.lm_head.weight"}


def test_only_the_checks_that_were_made_are_claimed(tmp_path, source, out):
    assert "the config fits the embedding, head, layers, widths" in fp8conv.verify(out).checked
    fp8conv.quantize(source, tmp_path / "one.safetensors", "comfyui-fp8")
    (tmp_path / "one.fp8conv-manifest.json").unlink()
    claims = " ".join(fp8conv.verify(tmp_path / "one.safetensors").checked)
    assert not re.search("index|config|checksum", claims)


@pytest.mark.parametrize("with_source", [False, True])
def test_a_plain_folder_is_nothing_to_verify(source, with_source):
    (finding,) = fp8conv.verify(source, source if with_source else None).problems
    assert "nothing to verify" in finding.problem


@pytest.mark.parametrize("bounds", [[-100, 100], [-128, 127]])
def test_int8_with_bounds(tmp_path, source, bounds):
    scheme = {"dtype": "int8", "bounds": bounds, "scale_from": 5e-4 if bounds[1] == 127 else None}
    fp8conv.quantize(source, tmp_path / "out", recipe_file(tmp_path, scheme=scheme))
    assert blamed(tmp_path / "out", source) == set()


def test_fake_output_verifies_without_the_files_of_its_recipe(tmp_path, source):
    fp8conv.quantize(source, tmp_path / "s.safetensors", recipe_file(tmp_path, output="scales"))
    recipe = recipe_file(tmp_path, output="fake", scheme={"scale_from": "s.safetensors"})
    fp8conv.quantize(source, tmp_path / "out", recipe)
    assert blamed(tmp_path / "out", source) == set()
    flip_bit(source, UP, byte=0)
    assert blamed(tmp_path / "out", source) == blamed(tmp_path / "s.safetensors", source) == {UP}


@pytest.mark.parametrize("dtype", ["bf16", "f32"])
def test_a_dequantized_model_gets_figures_against_the_original(
    tmp_path, source, out, dtype, device
):
    fp8conv.dequantize(out, back := tmp_path / "back", dtype)
    verdict = fp8conv.verify(back, source, device=device)
    x, y = load(source)[UP].double(), load(back)[UP].double()
    expected = 10 * torch.log10(x.square().sum() / (x - y).square().sum())
    assert verdict.ok
    assert verdict.tensors[UP].error.sqnr == pytest.approx(expected.item(), abs=0.01)
    assert UP in blamed(back, save(tmp_path / "other", model_tensors(seed=1)))


def test_a_source_in_f64_is_refused(tmp_path, out):
    wide = save(tmp_path / "wide", {name: x.double() for name, x in model_tensors().items()})
    result = run("verify", out, "--source", wide)
    assert (result.returncode, "is F64" in result.stderr) == (2, True)
