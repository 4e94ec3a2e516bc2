"""Recipes as people type them."""

import fnmatch
import json

import jsonschema
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from fp8conv import InputError
from fp8conv.cli.text import schema_text
from fp8conv.dialects import TARGETS
from fp8conv.recipes.patterns import Pattern
from fp8conv.recipes.recipe import Recipe, Rule, built_in_recipes, load_recipe
from fp8conv.recipes.scheme import Scheme

CLEAN = "scheme:\n  dtype: e4m3\n  group: [128, 128]\n  scale_from: 0.0001\n"


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "r.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_recipe(tmp_path / "r.yaml", TARGETS)

    return read


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n"),
        "\ufeff" + CLEAN,
        CLEAN.encode("utf-16"),
        CLEAN.replace("e4m3", "E4M3"),
        *(
            CLEAN.replace("[128, 128]", pair)
            for pair in ('"128x128"', "128 X 128", "128\u00d7128", '["128", "128"]')
        ),
        *(CLEAN.replace("0.0001", number) for number in ("1e-4", "1.0E-04", '"1e-4"', ".0001")),
        f"# Größe\n---\n{CLEAN}rules:  # none yet\n",
        CLEAN + "rules: []\ntarget: Auto\nactivations: ~\n...\n",
        json.dumps(yaml.safe_load(CLEAN)),
    ],
)
def test_spellings_mean_what_they_look_like(read, text):
    assert read(text) == Recipe(scheme=Scheme(group=(128, 128), scale_from=1e-4))


def test_patterns_stay_text_and_anchors_work(read):
    recipe = read(
        "rules:\n- {match: 1.10, keep: Yes}\n"
        "- &r {match: no, scheme: {dtype: int8}}\n- {<<: *r, match: b}"
    )
    assert recipe.rules == (
        Rule("1.10", True),
        *(Rule(m, scheme=Scheme(dtype="int8")) for m in ("no", "b")),
    )
    assert read("activations: None").activations == "none"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("scheme:\n  dtpye: e4m3", "line 2: unknown key 'dtpye'; did you mean 'dtype'"),
        ("rules:\n- match: a\n  kep: true", "line 3: unknown key 'kep'; did you mean 'keep'"),
        ("target: raw\n\ntarget: raw", "line 3: 'target' is already set on line 1"),
        (
            "scheme: {dtype: fp8}",
            "line 1: dtype must be one of e2m1, e4m3, e4m3fnuz, e5m2, int8, not 'fp8'",
        ),
        (
            "\ntarget: vllm",
            "line 2: target must be one of auto, compressed-tensors, mistral, deepseek",
        ),
        ("scheme: {group: 128}", "group must be .*row.* or a pair"),
        ("scheme: {group: [0, 32]}", "from 1 to 65536"),
        ("scheme: {scale_from: -1}", "positive number"),
        ("scheme: {scale_rounding: floor}", "floor needs scale: e8m0 or pow2"),
        ("scheme: {ties: away}", "int8 only"),
        ("scheme: {dtype: int8, bounds: [-200, 127]}", r"within \[-128, 127\]"),
        ("rules:\n- keep: true", "line 2: 'match' or 'layers' is missing"),
        ("rules:\n- {match: a, keep: true, scheme: {}}", r"not both - at `rules\[0\]`"),
        ("rules:\n- {match: a, keep: }", "line 2: .*'keep' has no value"),
        ("rules:\n- match: **.q_proj", r"line 2: not YAML.* start with \* in quotes"),
        ("rules:\n- match: *.q_proj", r"line 2: not YAML.* start with \* in quotes"),
        ("scheme:\n\tdtype: e4m3", "line 2: not YAML.*indent with spaces"),
        ("```yaml\ntarget: raw\n```", "remove the Markdown fence"),
        ("target:\u00a0raw\nscheme: {}", "non-breaking spaces"),
        ("- a", "must be a mapping"),
        ("", "is empty"),
        (b"# \xe9\ntarget: raw", "save it as UTF-8"),
        ("#" * (2 << 20), "over the limit of 1 MiB"),
        ("rules: " + "[" * 17 + "]" * 17, "nested deeper than the limit of 16"),
        ("rules: " + "[" * 100_000, "nest"),
        ("scheme: &a {<<: *a}", "<< must name another mapping"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_mistakes_are_named_with_their_place(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)


def test_an_unknown_name_gets_the_nearest():
    with pytest.raises(InputError, match="nearest built-in is fp8-block,"):
        load_recipe("fp8_block", TARGETS)


@pytest.mark.parametrize("name", built_in_recipes())
def test_built_in_recipes_fit_the_json_schema(name):
    schema = json.loads(schema_text("recipe"))
    jsonschema.validate(yaml.safe_load(built_in_recipes()[name].read_text()), schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"scheme": {"dtpye": "e4m3"}}, schema)


@given(
    st.lists(st.sampled_from(["a", "b", "*", "a*", "*b*a", "**"]), min_size=1, max_size=5),
    st.lists(st.text("ab", min_size=1, max_size=3), min_size=1, max_size=5),
)
def test_patterns_agree_with_their_definition(pattern, name):
    def matches(pattern, name):
        if not pattern:
            return not name
        if pattern[0] == "**":
            return any(matches(pattern[1:], name[i:]) for i in range(len(name) + 1))
        return (
            bool(name)
            and fnmatch.fnmatchcase(name[0], pattern[0])
            and matches(pattern[1:], name[1:])
        )

    found = Pattern(".".join(pattern)).matches(".".join(name))
    assert bool(found) == matches(pattern, name)


def test_a_pattern_of_many_stars_does_not_backtrack():
    assert not Pattern("**." * 40 + "*a" * 40 + "b").matches("a." * 60 + "a" * 200)
