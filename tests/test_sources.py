"""Source files: odd but valid ones work, and bad ones are refused before any writing."""

import json
import os
import shutil

import pytest
import torch
from checkpoints import LLAMA, UP, load, model_tensors, read_json, save, snapshot, write_json
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import save_file
from tensors import weights

import fp8conv
from fp8conv import InputError
from fp8conv.checkpoint.header import BITS
from fp8conv.dialects import TARGETS
from fp8conv.recipes.recipe import load_recipe

SHARD, INDEX = "model-00002-of-00003.safetensors", "model.safetensors.index.json"
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 135\n"


def write_raw(path, header, data):
    text = json.dumps(header, ensure_ascii=False).encode()
    text += b" " * (len(text) % 2 == 0)  # Odd, so that no tensor is aligned.
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def edit_index(folder, **changes):
    write_json(folder / INDEX, {"weight_map": read_json(folder / INDEX)["weight_map"] | changes})


def entry(shape, *offsets, dtype="U8"):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


FAULTS = {
    f"{SHARD} is a Git LFS pointer.*git lfs pull": lambda f: (f / SHARD).write_text(POINTER),
    "tokenizer.json is a Git LFS pointer": lambda f: (f / "tokenizer.json").write_text(POINTER),
    f"{SHARD} is truncated: it has 100,000 bytes": lambda f: os.truncate(f / SHARD, 100_000),
    "truncated within its header": lambda f: os.truncate(f / SHARD, 50),
    "only 0 bytes": lambda f: os.truncate(f / SHARD, 0),
    "bytes past its tensors": lambda f: os.truncate(f / SHARD, 10**7),
    "is not a safetensors file": lambda f: (f / SHARD).write_text("<!DOCTYPE html><html>404"),
    "over the limit of 100,000,000": lambda f: (f / SHARD).write_bytes(b"\xff" * 8 + b"{}  "),
    f"lacks {SHARD}": lambda f: (f / SHARD).unlink(),
    f"in lacks {SHARD}": lambda f: [(f / name).unlink() for name in (SHARD, INDEX)],
    f"puts ghost in {SHARD}, which lacks it": lambda f: edit_index(f, ghost=SHARD),
    "'../x', which is outside its folder": lambda f: edit_index(f, x="../x"),
    "'/x', which is outside its folder": lambda f: edit_index(f, x="/x"),
    "has no weight_map": lambda f: write_json(f / INDEX, {"weight_map": [1]}),
    "is in both": lambda f: [
        save_file({UP: weights(2), "x": weights(2)}, f / "x.safetensors"),
        edit_index(f, x="x.safetensors"),
    ],
    "has both model.safetensors and an index": lambda f: shutil.copy(
        f / SHARD, f / "model.safetensors"
    ),
    "config.json is not valid JSON": lambda f: (f / "config.json").write_text('{"a": 1,}'),
    "config.json must hold a JSON object": lambda f: (f / "config.json").write_text("[]"),
    "broken quantization config": lambda f: write_json(
        f / "config.json", {"quantization_config": {"quant_method": "fp8", "weight_block_size": 3}}
    ),
    "fit neither its shape": lambda f: write_raw(
        f / SHARD, {"a": entry([2], 0, 2), "b": entry([2], 1, 3)}, b"123"
    ),
    "unknown dtype 'Q4'": lambda f: write_raw(f / SHARD, {"a": entry([2], 0, 1, dtype="Q4")}, b"1"),
    "broken header": lambda f: write_raw(f / SHARD, {"a": entry([-1], 0, 1)}, b"1"),
    "not plain UTF-8 text; rename": lambda f: [
        (f / "additional_chat_templates").mkdir(),
        (f / os.fsdecode(b"additional_chat_templates/caf\xe9.jinja")).write_text(""),
    ],
    "vocab.json is a broken link": lambda f: (f / "vocab.json").symlink_to("gone"),
    "has no .safetensors or torch files.*its own library": lambda f: [
        p.rename(f"{p}.gguf") for p in f.glob("model*")
    ],
}


@pytest.mark.parametrize("message", FAULTS)
def test_bad_input_is_refused_before_anything_is_written(tmp_path, message):
    FAULTS[message](source := save(tmp_path / "in", shards=3))
    with pytest.raises(InputError, match=message):
        fp8conv.quantize(source, tmp_path / "out")
    assert os.listdir(tmp_path) == ["in"]


def test_too_many_tensors(tmp_path, monkeypatch):
    monkeypatch.setattr("fp8conv.checkpoint.source.MAX_TENSORS", 20)
    with pytest.raises(InputError, match="more than the limit of 20 tensors"):
        fp8conv.inspect(save(tmp_path / "in", shards=3))


def test_unusual_files_work(tmp_path):
    """An unpadded header, empty and scalar tensors, every dtype, and names that are not ASCII."""
    x, header, data = weights(5, 7), {"__metadata__": None}, b""
    parts = [(f"重み.{t}", t, [8], bytes(i % 2 for i in range(bits))) for t, bits in BITS.items()]
    parts += [
        ("empty.weight", "BF16", [0, 4], b""),
        ("scalar", "F64", [], bytes(8)),
        ("odd", "U8", [3], b"123"),
    ]
    parts += [
        ("mask", "I8", [1, 2], b"12"),
        (UP, "BF16", [5, 7], x.view(torch.uint8).numpy().tobytes()),
    ]
    for name, dtype, shape, content in parts:
        header[name] = entry(shape, len(data), len(data) + len(content), dtype=dtype)
        data += content
    source, out = tmp_path / "モデル é", tmp_path / "出力 [1]"
    source.mkdir()
    write_raw(source / "model.safetensors", header, data)
    (source / "config.json").write_text('\ufeff{"name": "é", "limit": Infinity}', "utf-8")
    fp8conv.quantize(source, out)
    assert fp8conv.verify(out, source).problems == []
    assert read_json(out / "config.json")["limit"] == float("inf")
    assert len(safe_open(out / "model.safetensors", "pt").keys()) == len(parts) + 1
    written = (out / "model.safetensors").read_bytes()
    start = 8 + int.from_bytes(written[:8], "little")
    placed = json.loads(written[8:start])
    for name, dtype, shape, content in parts[:-1]:
        begin, end = (start + offset for offset in placed[name]["data_offsets"])
        assert (placed[name]["dtype"], placed[name]["shape"], written[begin:end]) == (
            dtype,
            shape,
            content,
        )
        assert begin % max(1, BITS[dtype] // 8) == 0


@pytest.mark.parametrize("shards", [1, 3])
def test_prediction_layers_reach_the_output(tmp_path, shards):
    beyond = {"model.layers.2.mlp.down_proj.weight": weights(8, 8), "mtp.norm.weight": weights(8)}
    config = LLAMA | {"num_nextn_predict_layers": 1}
    source = save(tmp_path / "in", model_tensors() | beyond, config, shards)
    save_file({"mtp.fc.weight": weights(8, 16)}, source / "mtp.safetensors")
    save_file({"head.weight": weights(8, 16)}, source / "vision_head.safetensors")
    summary = fp8conv.quantize(source, tmp_path / "out")
    indexed = read_json(tmp_path / "out" / INDEX)["weight_map"]
    assert {*beyond, "mtp.fc.weight"} <= indexed.keys() & summary.tensors.keys()
    assert "head.weight" not in indexed
    assert "head.weight" in load(tmp_path / "out")
    assert fp8conv.verify(tmp_path / "out", source).problems == []


def test_one_file_beside_its_config_brings_only_its_companions(tmp_path):
    source = save(tmp_path / "downloads")
    for name in ("tokenizer.json", "taxes.pdf"):
        (source / name).write_text("{}")
    fp8conv.quantize(source / "model.safetensors", tmp_path / "out")
    assert snapshot(tmp_path / "out").keys() == {
        "config.json",
        "model.safetensors",
        "tokenizer.json",
    }
    with pytest.raises(InputError, match="is one shard of a model; pass its folder"):
        fp8conv.quantize(save(tmp_path / "sharded", shards=3) / SHARD, tmp_path / "other")


@pytest.mark.parametrize("shards", [1, 3])
def test_a_leftover_shard_of_an_older_set_is_left_out(tmp_path, shards):
    source, leftover = save(tmp_path / "in", shards=shards), "model-00004-of-00005.safetensors"
    save_file({"model.layers.7.mlp.up_proj.weight": weights(8, 8)}, source / leftover)
    summary = fp8conv.quantize(source, tmp_path / "out")
    assert summary.tensors.keys() == model_tensors().keys()
    assert summary.left_out == {leftover: "a leftover shard of another set"}


def test_one_shard_is_refused_whatever_its_stem(tmp_path):
    shard = tmp_path / "diffusion_pytorch_model-00001-of-00002.safetensors"
    save_file({"blocks.0.ffn.0.weight": weights(8, 8)}, shard)
    with pytest.raises(InputError, match="is one shard of a model; pass its folder"):
        fp8conv.quantize(shard, tmp_path / "out.safetensors", "comfyui-fp8")


def test_a_config_that_names_its_weight_file_does_not_name_it_in_the_output(tmp_path):
    source = save(tmp_path / "in", config=LLAMA | {"transformers_weights": "own.safetensors"})
    (source / "model.safetensors").rename(source / "own.safetensors")
    fp8conv.quantize(source, tmp_path / "out")
    assert "transformers_weights" not in read_json(tmp_path / "out/config.json")


def test_the_sources_sharding_does_not_change_any_tensor(tmp_path):
    written = []
    for shards in (1, 4):
        fp8conv.quantize(
            save(tmp_path / f"in{shards}", shards=shards), tmp_path / f"out{shards}", "fp8-tensor"
        )
        written.append(
            {n: x.view(torch.uint8).tolist() for n, x in load(tmp_path / f"out{shards}").items()}
        )
    assert written[0] == written[1]


JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text(max_size=4)
    | st.sampled_from(["BF16", "row", "re:(", "../x", SHARD]),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=2)
    ),
    max_leaves=4,
)


def mutate(data, draw):
    """Replace or drop one value somewhere in a JSON document, or damage its bytes."""
    if draw(st.integers(0, 4)) == 0:
        at = draw(st.integers(0, len(data)))
        return data[:at] + draw(st.binary(max_size=3)) + data[at + draw(st.integers(0, 3)) :]
    root = node = json.loads(data)
    while True:
        key = draw(st.sampled_from(list(node) if isinstance(node, dict) else range(len(node))))
        if not (isinstance(node[key], dict | list) and node[key] and draw(st.integers(0, 5))):
            break
        node = node[key]
    node[key] = draw(JSON)
    if draw(st.integers(0, 4)) == 0:
        del node[key]
    return json.dumps(root).encode()


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fuzz")
    tensors = {
        name: x[:32, :32].clone() if x.dim() == 2 else x
        for name, x in model_tensors().items()
        if "s.1" not in name
    }
    source = save(folder / "in", tensors, LLAMA | {"text_config": {"hidden_size": 8}})
    for recipe in ("int8-weight-only", "mxfp8-swizzled"):
        fp8conv.quantize(source, folder / recipe, recipe, max_shard_size=5000, sync=False)
    return folder


EXAMPLES = int(os.environ.get("FP8CONV_FUZZ_EXAMPLES", 300))


@settings(max_examples=EXAMPLES)
@given(
    st.sampled_from(["int8-weight-only", "mxfp8-swizzled"]),
    st.sampled_from(["config.json", "*manifest.json", "*index.json", "*01-of-*"]),
    st.data(),
)
def test_fuzzed_checkpoints_end_in_a_result_or_one_of_our_errors(converted, recipe, pattern, data):
    (path,) = (converted / recipe).glob(pattern)
    original = path.read_bytes()
    if path.suffix == ".json":
        path.write_bytes(mutate(original, data.draw))
    else:
        end = 8 + int.from_bytes(original[:8], "little")
        text = mutate(original[8:end], data.draw)
        path.write_bytes(len(text).to_bytes(8, "little") + text + original[end:])
    calls = [
        lambda: fp8conv.inspect(path.parent),
        lambda: fp8conv.verify(path.parent, converted / "in"),
        lambda: fp8conv.quantize(path.parent, converted / "out", dry_run=True),
        lambda: fp8conv.dequantize(path.parent, converted / "out", overwrite=True, sync=False),
    ]
    try:
        for call in calls:
            try:
                assert call()
            except InputError as error:
                assert str(error)
    finally:
        path.write_bytes(original)


RECIPE = {
    "target": "raw",
    "scheme": {
        "dtype": "int8",
        "group": [1, 32],
        "scale": "pow2",
        "alignment": 4,
        "scale_from": 0.5,
        "bounds": [-5, 5],
    },
    "activations": {"static": "a"},
    "rules": [{"match": "**", "scheme": {"group": "row"}}, {"match": "a", "keep": True}],
}


@settings(max_examples=3 * EXAMPLES)
@given(st.data())
def test_fuzzed_recipes_end_in_a_recipe_or_an_input_error(converted, data):
    (converted / "r.yaml").write_bytes(mutate(json.dumps(RECIPE).encode(), data.draw))
    try:
        assert load_recipe(converted / "r.yaml", TARGETS).scheme.format.grid(3, 3).rows > 0
    except InputError as error:
        assert "r.yaml" in str(error)
