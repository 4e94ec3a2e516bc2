"""Which of a model's other files reach a release."""

import errno
import json
import os

import pytest
from checkpoints import LLAMA, read_json, run, save, snapshot, write_json

import fp8conv
from fp8conv import InputError

TOKEN = "hf_" + "aB3" * 11 + "c"
OURS = {"config.json", "model.safetensors"}


def put(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))


@pytest.fixture
def source(tmp_path):
    return save(tmp_path / "in")


def test_a_trainers_folder_gives_a_release_without_its_secrets(tmp_path, source):
    needed = dict.fromkeys(
        ["tokenizer.json", "generation_config.json", "README.md", "LICENSE"], "{}"
    )
    private = dict.fromkeys(
        [
            "training_args.bin",
            "train.jsonl",
            "customers.csv",
            "train.py",
            "wandb/run-1/files/config.json",
            "credentials.json",
            "global_step100/mp_rank_00_model_states.pt",
            "checkpoint-5/tokenizer.json",
            "adapter_config.json",
        ],
        TOKEN,
    )
    put(source, needed | private)
    put(tmp_path / "datasets", {"tokenizer.json": TOKEN})
    (source / "data").symlink_to(tmp_path / "datasets")
    result = run("quantize", source, tmp_path / "out")
    written = snapshot(tmp_path / "out", manifest=True)
    assert written.keys() == needed.keys() | OURS | {"fp8conv-manifest.json"}
    assert not any(TOKEN.encode() in data for data in written.values())
    left_out = read_json(tmp_path / "out/fp8conv-manifest.json")["left_out"]
    assert left_out.keys() == private.keys() | {"data/"}
    assert all(name in result.stdout for name in left_out)


def test_what_configs_and_code_name_is_copied(tmp_path):
    auto_map = {"AutoModel": "owner/repo--net.Net", "AutoTokenizer": ["tok.Tok", None]}
    source = save(tmp_path / "in", config=LLAMA | {"auto_map": auto_map, "data": "train.jsonl"})
    needed = {
        "net.py": "from .layers import (\n    a,\n)\nfrom . import rotary\nfrom .ops.fast import f",
        "layers.py": "",
        "rotary.py": "",
        "ops/fast.py": "from ..shared import g",
        "shared.py": "",
        "tok.py": 'FILES = {"vocab_file": "ranks.bpe"}',
        "ranks.bpe": "",
        "modules.json": [{"path": ""}, {"path": "1_Pooling"}, {"path": "2_Dense"}],
        "1_Pooling/config.json": {},
        "2_Dense/model.safetensors": "",
        "qformer_tokenizer/vocab.txt": "",
        "additional_chat_templates/tools.jinja": "",
    }
    others = ["train.jsonl", "notes.py", "2_Dense/pytorch_model.bin", "1_Pooling/log.txt"]
    put(source, needed | dict.fromkeys(others, "") | {"vocab.json": {"notes.py": 1}})
    summary = fp8conv.quantize(source, tmp_path / "out")
    assert snapshot(tmp_path / "out").keys() == needed.keys() | OURS | {"vocab.json"}
    assert summary.left_out.keys() == set(others)


def test_every_file_that_a_tokenizer_of_transformers_reads_is_copied(tmp_path, source):
    import re
    from pathlib import Path

    import transformers

    code = (p.read_text() for p in Path(transformers.__file__).parent.rglob("tokenization_*.py"))
    blocks = (block for text in code for block in re.findall(r"FILES_NAMES = \{([^}]*)", text))
    names = {name for block in blocks for name in re.findall(r': "([^"]+)"', block)}
    assert len(names) > 20
    put(source, dict.fromkeys(names, ""))
    assert fp8conv.quantize(source, tmp_path / "out", dry_run=True).left_out == {}


def test_copies_are_real_files_even_of_links(tmp_path, source):
    blobs = {"tokenizer.json": '{ "truncation":null ,\r\n\t"x":1.10}', "merges.txt": ""}
    put(tmp_path / "blobs", blobs | {"pooling/config.json": "{}"})
    put(source, {"modules.json": [{"path": "1_Pooling"}]})
    for name in blobs:
        (source / name).symlink_to(tmp_path / "blobs" / name)
    (source / "1_Pooling").symlink_to(tmp_path / "blobs/pooling")
    (source / "1_Pooling/loop").symlink_to(source)
    fp8conv.quantize(source, tmp_path / "out")
    written = snapshot(tmp_path / "out")
    assert written["1_Pooling/config.json"] == b"{}"
    assert all(written[name] == (source / name).read_bytes() for name in blobs)
    assert not any(path.is_symlink() for path in (tmp_path / "out").rglob("*"))


def test_include_and_exclude_adjust_the_choice(tmp_path, source):
    put(source, dict.fromkeys(["README.md", "a.png", "docs/x/b.md", "docs/c.md", ".meta/d"], "a"))
    arguments = ["--include", "*.png", "--include", "docs/", "--include", ".meta"]
    arguments += ["--exclude", "README.md", "--exclude", "docs/c.md"]
    assert run("quantize", source, tmp_path / "out", *arguments).returncode == 0
    assert snapshot(tmp_path / "out").keys() == OURS | {"a.png", "docs/x/b.md", ".meta/d"}
    assert fp8conv.verify(tmp_path / "out").notes == []
    with pytest.raises(InputError, match=r"--include \*\.jpg matches no file"):
        fp8conv.dequantize(tmp_path / "out", tmp_path / "back", include=["*.jpg"])


@pytest.mark.parametrize("name", ["tokenizer_config.json", "config.json", "README.md"])
def test_a_token_in_a_needed_file_is_never_published(tmp_path, source, name):
    write_json(source / name, LLAMA | {"token": "hf_" + "x" * 34})
    fp8conv.quantize(source, tmp_path / "placeholder")
    write_json(source / name, LLAMA | {"token": TOKEN})
    with pytest.raises(InputError, match=f"{name} holds a Hugging Face token") as refusal:
        fp8conv.quantize(source, tmp_path / "out")
    assert TOKEN not in str(refusal.value)


def test_what_is_left_out_may_be_broken_unreadable_or_huge(tmp_path, source, monkeypatch):
    put(source, {f"data/{i}.json": "" for i in range(30)} | {"private/a": "", ".cache/a": ""})
    (source / "checkpoint-5").mkdir()
    (source / "checkpoint-5/model.safetensors").symlink_to("gone")
    scandir = os.scandir

    def refusing(path):
        if os.path.basename(os.path.normpath(path)) in ("private", ".cache"):
            raise PermissionError(errno.EACCES, "Permission denied")
        return scandir(path)

    monkeypatch.setattr(os, "scandir", refusing)
    assert fp8conv.quantize(source, tmp_path / "out").left_out.keys() == {
        "data/",
        "private/",
        ".cache/",
        "checkpoint-5/model.safetensors",
    }


def test_verify_points_out_a_published_secret_and_accepts_its_removal(tmp_path, source):
    put(source, {"training_args.bin": TOKEN})
    fp8conv.quantize(source, out := tmp_path / "out", include=["training_args.bin"])
    result = run("verify", out)
    assert result.returncode == 0
    assert "training_args.bin" in result.stdout and "replace the token" in " ".join(
        result.stdout.split()
    )
    (out / "training_args.bin").unlink()
    verdict = fp8conv.verify(out)
    assert (verdict.ok, verdict.notes) == (
        True,
        ["training_args.bin is missing; no loader reads it."],
    )


def test_changes_that_no_loader_sees_are_notes(tmp_path, source):
    put(source, {"README.md": "a", "tokenizer_config.json": {"ranks": "r.bpe"}, "r.bpe": "a"})
    (out := tmp_path / "out").mkdir()
    put(out, {".DS_Store": "a"})
    fp8conv.quantize(source, out)
    put(out, {"README.md": "b", "LICENSE": "a"})
    verdict = fp8conv.verify(out)
    assert verdict.ok
    assert sorted(note.split()[0] for note in verdict.notes) == [
        ".DS_Store",
        "LICENSE",
        "README.md",
    ]
    (out / "r.bpe").unlink()
    put(out, {"chat_template.jinja": "a", "adapter_config.json": "{}"})
    blamed = {finding.name for finding in fp8conv.verify(out).problems}
    assert blamed == {"r.bpe", "chat_template.jinja", "adapter_config.json"}
