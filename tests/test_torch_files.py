"""pytorch_model.bin and .pt files as sources."""

import os
import pickle
import shutil
import zipfile

import pytest
import torch
import transformers
from checkpoints import (
    LLAMA,
    UP,
    Q,
    load,
    model_tensors,
    quantization_config,
    read_json,
    run,
    save,
    write_json,
)
from hypothesis import given
from hypothesis import strategies as st
from test_memory import peak_megabytes
from tiny_models import ids_file, save_tiny

import fp8conv
from fp8conv import InputError
from fp8conv.checkpoint import strided
from fp8conv.checkpoint.source import Checkpoint


def save_bin(folder, tensors=None, config=LLAMA, shards=1):
    tensors = model_tensors() if tensors is None else tensors
    folder.mkdir(parents=True, exist_ok=True)
    write_json(folder / "config.json", config)
    if shards == 1:
        torch.save(tensors, folder / "pytorch_model.bin")
        return folder
    files = {
        n: f"pytorch_model-{i % shards + 1:05}-of-{shards:05}.bin" for i, n in enumerate(tensors)
    }
    for file in set(files.values()):
        torch.save({n: t for n, t in tensors.items() if files[n] == file}, folder / file)
    write_json(folder / "pytorch_model.bin.index.json", {"metadata": {}, "weight_map": files})
    return folder


def as_bytes(tensors):
    return {
        name: (t.dtype, t.shape, t.contiguous().flatten().view(torch.uint8).numpy().tobytes())
        for name, t in tensors.items()
    }


def assert_converts_like(source, twin, folder, **options):
    fp8conv.quantize(source, folder / "ours", **options)
    fp8conv.quantize(twin, folder / "theirs", **options)
    assert as_bytes(load(folder / "ours")) == as_bytes(load(folder / "theirs"))
    ours, theirs = (quantization_config(folder / name) for name in ("ours", "theirs"))
    assert sorted(ours.pop("ignore")) == sorted(theirs.pop("ignore")) and ours == theirs
    assert not list((folder / "ours").glob("*.bin*"))
    assert fp8conv.verify(folder / "ours", source).ok


@pytest.mark.parametrize("shards", [1, 3])
def test_a_bin_gives_the_tensors_of_its_safetensors(tmp_path, shards, device, small_stripes):
    source = save_bin(tmp_path / "bin", shards=shards)
    assert_converts_like(source, save(tmp_path / "twin"), tmp_path, device=device)
    assert fp8conv.quantize(source, tmp_path / "ours").status == "up to date"


@pytest.mark.parametrize(
    "name",
    [
        "LlamaForCausalLM",
        "T5ForConditionalGeneration",
        "BartForConditionalGeneration",
        "BertForMaskedLM",
        "OPTForCausalLM",
    ],
)
def test_tied_tensors_come_out_as_transformers_saves_them(tmp_path, name):
    twin = save_tiny(name, tmp_path / "twin")
    tensors = getattr(transformers, name).from_pretrained(twin).state_dict()
    assert len(tensors) > len(load(twin))
    source = save_bin(tmp_path / "bin", tensors, read_json(twin / "config.json"))
    assert_converts_like(source, twin, tmp_path)


def test_shared_tensors_that_no_loader_would_tie_again_are_all_written(tmp_path):
    tensors = model_tensors()
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]
    tensors[UP] = tensors[UP.replace("up_", "gate_")]
    twin = save(tmp_path / "twin", {name: tensor.clone() for name, tensor in tensors.items()})
    assert_converts_like(save_bin(tmp_path / "bin", tensors), twin, tmp_path)


def test_views_of_one_storage(tmp_path, small_stripes):
    tensors = model_tensors()
    twin = save(tmp_path / "twin", tensors)
    tensors[UP] = tensors[UP].T.contiguous().T
    tensors[Q] = torch.cat([tensors[Q]] * 3, dim=1)[:, 256:512]
    tensors["lm_head.weight"] = torch.nn.Parameter(torch.cat([tensors["lm_head.weight"]] * 2)[320:])
    assert_converts_like(save_bin(tmp_path / "bin", tensors), twin, tmp_path)


@given(
    shape=st.lists(st.integers(0, 6), max_size=4),
    dtype=st.sampled_from(
        [torch.uint8, torch.bfloat16, torch.float32, torch.int64, torch.float8_e4m3fn]
    ),
    data=st.data(),
)
def test_any_strides_are_put_in_order(tmp_path, monkeypatch, shape, dtype, data):
    monkeypatch.setattr(strided, "MAX_READ_BYTES", 64)
    monkeypatch.setattr(strided, "MAX_GATHERED_BYTES", 100)
    strides = [data.draw(st.integers(0, 40)) for _ in shape]
    view = (
        (torch.arange(1000) % 251)
        .to(dtype)
        .as_strided(shape, strides, data.draw(st.integers(0, 9)))
    )
    torch.save({"x": view}, tmp_path / "x.pt")
    tensor = Checkpoint(tmp_path / "x.pt").tensors["x"]
    expected = torch.empty(shape, dtype=dtype).copy_(view)
    assert (tensor.shape, tensor.read()) == as_bytes({"x": expected})["x"][1:]


@pytest.mark.parametrize("wrap", [dict, lambda tensors: {"model": tensors, "epoch": 3}])
def test_a_single_pt_file(tmp_path, wrap):
    twin = save(tmp_path / "twin")
    (tmp_path / "in").mkdir()
    torch.save(wrap(model_tensors()), tmp_path / "in/final.pt")
    result = run(
        "quantize", tmp_path / "in/final.pt", tmp_path / "one.safetensors", "--target", "raw"
    )
    assert result.returncode == 0, result.stderr
    assert fp8conv.verify(tmp_path / "one.safetensors", twin).ok
    shutil.copy(twin / "config.json", tmp_path / "in")
    (tmp_path / "in/training_args.bin").write_bytes(b"secret")
    assert_converts_like(tmp_path / "in/final.pt", twin, tmp_path / "of the file")
    assert_converts_like(tmp_path / "in", twin, tmp_path / "of the folder")


def test_safetensors_are_preferred(tmp_path):
    source = save_bin(save(tmp_path / "in"), model_tensors(seed=1), shards=2)
    assert_converts_like(source, save(tmp_path / "twin"), tmp_path)


def test_a_bin_can_be_run(tmp_path):
    twin = save_tiny("LlamaForCausalLM", tmp_path / "twin")
    tensors = transformers.LlamaForCausalLM.from_pretrained(twin).state_dict()
    source = save_bin(tmp_path / "bin", tensors, read_json(twin / "config.json"))
    fp8conv.quantize(source, tmp_path / "out", fit=True, text=ids_file(tmp_path))
    assert fp8conv.verify(tmp_path / "out", source, logits=True, text=ids_file(tmp_path)).ok


class Call:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("saver", ["torch", "old torch", "pickle"])
def test_a_pickled_call_is_refused_and_not_run(tmp_path, saver, monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    file, content = save_bin(tmp_path / "in") / "pytorch_model.bin", {"x": Call(tmp_path / "ran")}
    if saver == "pickle":
        file.write_bytes(pickle.dumps(content))
    else:
        torch.save(content, file, _use_new_zipfile_serialization=saver == "torch")
    result = run("quantize", tmp_path / "in", tmp_path / "out")
    assert result.returncode == 2 and not (tmp_path / "ran").exists()
    assert ("would call posix.mkdir" if saver == "torch" else "torch before 1.6") in result.stderr


def repack(file, compression):
    with zipfile.ZipFile(file) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(file, "w", compression) as archive:
        for name, data in entries.items():
            archive.writestr(name, data)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda file: file.write_bytes(file.read_bytes()[:-1000]), "damaged or truncated"),
        (lambda file: file.write_bytes(b""), "not a file that torch saved"),
        (
            lambda file: file.write_text("version https://git-lfs.github.com/spec/v1"),
            "git lfs pull",
        ),
        (lambda file: repack(file, zipfile.ZIP_DEFLATED), "compressed, repacked"),
        (lambda file: repack(file, zipfile.ZIP_STORED), "compressed, repacked"),
        (lambda file: torch.save([torch.ones(2)], file), "holds no state dict"),
        (lambda file: torch.save({"x": torch.ones(2), "step": 5}, file), r"no tensors \(step\)"),
        (
            lambda file: torch.save(torch.nn.Linear(2, 2), file),
            "would call torch.nn.modules.linear",
        ),
        (lambda file: torch.save({"x": torch.ones(2, device="meta")}, file), "not a plain tensor"),
        (
            lambda file: torch.save({"x": torch.eye(2).to_sparse()}, file),
            "not a plain tensor|damaged",
        ),
        (lambda file: torch.save({"x": torch.ones(2)._neg_view()}, file), "not a plain tensor"),
        (lambda file: torch.save({"x": torch.ones(1).expand(1 << 40)}, file), "far larger than"),
        (
            lambda file: file.rename(file.with_stem("pytorch_model-00001-of-00002")),
            "not their index",
        ),
    ],
)
def test_a_bad_file_says_what_it_is(tmp_path, damage, message):
    damage(save_bin(tmp_path / "in") / "pytorch_model.bin")
    with pytest.raises(InputError, match=message):
        fp8conv.quantize(tmp_path / "in", tmp_path / "out")


def test_one_shard_is_no_model(tmp_path):
    source = save_bin(tmp_path / "in", shards=2)
    with pytest.raises(InputError, match="one shard of a model"):
        fp8conv.inspect(source / "pytorch_model-00001-of-00002.bin")
    (source / "pytorch_model-00002-of-00002.bin").unlink()
    with pytest.raises(InputError, match=r"lacks pytorch_model-00002-of-00002\.bin"):
        fp8conv.inspect(source)


def test_the_file_is_not_held_in_memory(tmp_path):
    peaks = []
    for rows in (64, 40_000):
        source = save_bin(tmp_path / str(rows), {Q: torch.zeros(rows, 4096, dtype=torch.bfloat16)})
        peaks.append(
            peak_megabytes("quantize", source, tmp_path / f"out{rows}", "--no-sync", "--workers", 2)
        )
    assert peaks[1] < peaks[0] + 60


def test_a_trainers_folder_names_its_latest_checkpoint(tmp_path):
    save_bin(tmp_path / "run/checkpoint-900")
    save(tmp_path / "run/checkpoint-1000")
    (tmp_path / "run/checkpoint-1100").mkdir()  # The run was stopped as it began this one.
    (tmp_path / "run/checkpoint-1100/config.json").write_text("{}")
    (tmp_path / "run/training_args.bin").write_bytes(b"secret")
    with pytest.raises(InputError, match=r"the latest is \S*run/checkpoint-1000, so pass that"):
        fp8conv.quantize(tmp_path / "run", tmp_path / "out")
