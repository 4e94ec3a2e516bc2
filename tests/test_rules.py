"""Rules as people write them: lists of patterns, ranges of layers, and their own activations."""

import inspect
import re

import pytest
import synthetic
from checkpoints import LLAMA, STACKED, load, quantization_config, run, save, snapshot
from tiny_models import ids_file, relative_error, save_tiny

import fp8conv
from fp8conv import InputError
from fp8conv.cli.app import app
from fp8conv.commands.convert import Options

NAME = "MistralForCausalLM"


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    """Twelve layers, and one more for multi-token prediction."""
    folder, config = tmp_path_factory.mktemp("deep") / "in", synthetic.llama(13, 64, 64, 64)
    synthetic.write(folder, config | {"num_hidden_layers": 12}, synthetic.decoder(config), 1)
    return folder


def kept_by(source, *rules):
    tensors = fp8conv.quantize(source, "unwritten", {"rules": rules}, dry_run=True).tensors
    return {name for name, entry in tensors.items() if "the rule for" in (entry.kept or "")}


@pytest.mark.parametrize(
    ("layers", "numbers"),
    [
        (1, [1]),
        (-2, [10]),
        ("first", [0]),
        ("Last", [11]),
        (["first 2", "last 3"], [0, 1, 9, 10, 11]),
        ("0-2, 10", [0, 1, 2, 10]),
        ("9 - last", [9, 10, 11]),
        ([0, "3..4", -1], [0, 3, 4, 11]),
        (12, [12]),
    ],
    ids=str,
)
def test_layers(deep, layers, numbers):
    rule = {"layers": layers, "keep": True}
    assert {int(name.split(".")[2]) for name in kept_by(deep, rule)} == set(numbers)
    expected = {f"model.layers.{number}.mlp.down_proj.weight" for number in numbers}
    assert kept_by(deep, rule | {"match": "**.down_proj"}) == expected


def test_each_stack_has_its_own_last_layer(tmp_path):
    from test_diffusers import DENOISERS, diffusers

    settings = DENOISERS["FluxTransformer2DModel"][0] | {"num_layers": 2, "num_single_layers": 3}
    diffusers.FluxTransformer2DModel(**settings).save_pretrained(tmp_path / "in")
    recipe = {"target": "raw", "rules": [{"layers": "last", "keep": True}]}
    tensors = fp8conv.quantize(tmp_path / "in", tmp_path / "out", recipe, dry_run=True).tensors
    kept = {
        tuple(n.split(".")[:2]) for n, e in tensors.items() if e.kept == "the rule for layers last"
    }
    assert kept == {("transformer_blocks", "1"), ("single_transformer_blocks", "2")}


def test_a_list_of_patterns_is_their_union(deep, tmp_path):
    patterns = ["**.o_proj", "model.layers.1.**", "model.layers.1.mlp.*"]
    apart = [{"match": pattern, "keep": True} for pattern in patterns[:2]]
    assert kept_by(deep, {"match": patterns, "keep": True}) == kept_by(deep, *apart)
    halves = {"match": ["**.gate_proj", "**.up_proj", "**.down_proj"], "layers": 0, "keep": True}
    assert len(kept_by(save(tmp_path / "stacked", config=STACKED), halves)) == 3 * 3
    opted_in = {"rules": [{"match": ["lm_head", "**.o_proj"], "scheme": {"group": "tensor"}}]}
    summary = fp8conv.quantize(save(tmp_path / "in"), tmp_path / "out", opted_in)
    assert summary.tensors["lm_head.weight"].scheme and fp8conv.verify(tmp_path / "out").ok


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ({"match": ["**.o_proj", "**.dwn_proj"]}, r"rule for '\*\*.dwn_proj' matches nothing"),
        ({"match": []}, "may not be empty"),
        ({}, "'match' or 'layers' is missing"),
        ({"layers": "10-13"}, "numbered from 0 to 12"),
        ({"layers": "5-2"}, "run backwards"),
        ({"layers": "middle"}, "layers must be like 3, 0-2, first or last 2"),
        ({"layers": 0, "match": "lm_head"}, "are not numbered"),
        ({"match": "model.layers.[0-3].**"}, "write layers: 0-3"),
        ({"layers": 0, "activations": "none"}, "not both"),
        ({"layer": 0}, "unknown key 'layer'; did you mean 'layers'"),
        ({"ignore": "x"}, "unknown key 'ignore'; the keys are match, keep,"),
        ({"match": object()}, "only text, numbers, lists and dicts"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_rule_says_why(deep, rule, message):
    with pytest.raises(InputError, match=message):
        kept_by(deep, rule | {"keep": True})


def test_a_dict_is_read_as_its_yaml(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = "scheme: {dtype: E4M3, group: 128x128, scale_from: s.safetensors}"
    (tmp_path / "r.yaml").write_text(text)
    fp8conv.quantize(
        save("in"), "s.safetensors", {"scheme": {"group": (128, 128)}, "output": "scales"}
    )
    fp8conv.quantize("in", "a", "r.yaml")
    scheme = {"dtype": "E4M3", "group": [128, 128], "scale_from": tmp_path / "s.safetensors"}
    fp8conv.quantize("in", "b", {"scheme": scheme})
    assert snapshot(tmp_path / "a", manifest=True) == snapshot(tmp_path / "b", manifest=True)


@pytest.mark.parametrize(
    ("scheme", "usual", "own"),
    [
        ({}, "dynamic", "none"),
        ({}, "static", "dynamic"),
        ({"group": "tensor"}, "none", "static"),
        ({"dtype": "int8"}, "dynamic", "none"),
        ({"dtype": "int8"}, "dynamic", {"static": 0.02}),
    ],
    ids=str,
)
@pytest.mark.parametrize("fit", [False, True])
def test_a_rule_has_its_own_activations(tmp_path, scheme, usual, own, fit):
    source, text = save_tiny(NAME, tmp_path / "in"), ids_file(tmp_path)
    rules = [{"match": "**.down_proj", "activations": own}]
    recipe = {"scheme": scheme, "activations": usual, "rules": rules, "fit": fit}
    runs_model = fit or "static" in (usual, own)
    summary = fp8conv.quantize(source, tmp_path / "out", recipe, text=text if runs_model else None)
    groups = quantization_config(tmp_path / "out")["config_groups"].values()
    tensors, kinds = load(tmp_path / "out"), {None: "none", True: "dynamic", False: "static"}
    for leaf, wanted in (("down_proj", own), ("up_proj", usual)):
        module, wanted = (
            f"model.layers.0.mlp.{leaf}",
            wanted if isinstance(wanted, str) else "static",
        )
        (group,) = (g for g in groups if any(re.match(t[3:], module) for t in g["targets"]))
        assert kinds[(group["input_activations"] or {}).get("dynamic")] == wanted
        assert (f"{module}.input_scale" in tensors) == (wanted == "static")
    assert len(summary.schemes) == 2 and relative_error(NAME, tmp_path / "out", source) < 0.2
    assert fp8conv.verify(tmp_path / "out", source, logits=True, text=text).ok


def test_activations_differ_only_where_engines_allow_it(tmp_path):
    source, rule = save(tmp_path / "in"), {"match": "**.q_proj", "activations": "none"}
    with pytest.raises(InputError, match=r"engines fuse .* is e4m3 row.*\(activations: none\)"):
        fp8conv.quantize(source, tmp_path / "out", {"rules": [rule]})
    block = {"target": "deepseek", "scheme": {"group": [128, 128]}}
    with pytest.raises(InputError, match="dynamic activations; --target compressed-tensors can"):
        fp8conv.quantize(
            source, tmp_path / "out", block | {"rules": [rule | {"match": "**.o_proj"}]}
        )
    static = {"target": "raw", "rules": [rule | {"activations": {"static": 1}}]}
    fp8conv.quantize(source, tmp_path / "out", static)
    assert fp8conv.verify(tmp_path / "out", source).ok
    assert fp8conv.inspect(tmp_path / "out").activation_scales == LLAMA["num_hidden_layers"]


@pytest.mark.parametrize("name", ["quantize", "dequantize", "verify", "inspect", "calibrate"])
def test_python_takes_every_option_of_the_command(name):
    wanted = {each.name for each in app.commands[name].params}
    taken = set(inspect.signature(getattr(fp8conv, name)).parameters)
    if "options" in taken:
        taken |= Options.__annotations__.keys()
    assert wanted - {"json", "quiet"} <= taken


def test_python_writes_reports(tmp_path):
    source, report = save(tmp_path / "in"), tmp_path / "report.html"
    with pytest.raises(fp8conv.CheckError):
        fp8conv.quantize(source, tmp_path / "out", min_sqnr=99, report=report)
    assert "It failed its check" in report.read_text()
    fp8conv.quantize(source, tmp_path / "out", report=report)
    assert "It failed its check" not in report.read_text()
    fp8conv.verify(tmp_path / "out", source, report=report)
    assert "error against the source" in report.read_text()


def test_inspect_shows_the_scales_that_requantizing_says_it_drops(tmp_path):
    source, static = save_tiny(NAME, tmp_path / "in"), tmp_path / "static"
    recipe = {"activations": "static", "kv_cache": "fp8"}
    fp8conv.quantize(source, static, recipe, text=ids_file(tmp_path))
    text = run("inspect", static).stdout
    assert re.search(r"inputs +14 static activation scales\n +KV cache +4 scales", text)
    assert re.search(r"\n  name +count +shape +size +SQNR\n", text)
    inputs, cache = "14 static activation scales did not carry", "4 KV-cache scales did not carry"
    notes = str(fp8conv.quantize(static, tmp_path / "a", "int8").notes)
    assert inputs in notes and cache not in notes
    assert cache in str(fp8conv.quantize(static, tmp_path / "b", {"kv_cache": "none"}).notes)
    assert cache in str(fp8conv.dequantize(static, tmp_path / "c").notes)
    assert "activation" not in run("inspect", tmp_path / "a").stdout
