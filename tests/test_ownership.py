"""No run destroys bytes that neither it nor the run in the manifest wrote."""

import itertools
import os
import shutil
import subprocess
import time
from pathlib import Path

import pytest
from checkpoints import COMMAND, model_tensors, read_json, run, save, snapshot, write_json
from tiny_models import SAMPLE

import fp8conv
from fp8conv import InputError, MachineError

SMALL = {"max_shard_size": "400kB"}


@pytest.fixture
def source(tmp_path):
    folder = save(tmp_path / "in")
    (folder / "README.md").write_text("the card")
    return folder


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def visible(folder):
    return {name: data for name, data in snapshot(folder).items() if not name.startswith(".")}


def kill_at_rename(monkeypatch, nth):
    """Stops a run within its publishing, as a kill would: nothing is undone."""
    rename, calls = os.rename, itertools.count(1)

    def stopping(*paths):
        if next(calls) == nth:
            raise KeyboardInterrupt
        rename(*paths)

    monkeypatch.setattr(os, "rename", stopping)


@pytest.mark.parametrize("recipe", ["fp8-channel", "int8"])
def test_overwrite_sets_aside_what_was_changed(tmp_path, source, out, recipe):
    fp8conv.quantize(source, out)
    (out / "README.md").write_text("the cart")
    shutil.copy(save(tmp_path / "tuned", model_tensors(seed=1)) / "model.safetensors", out)
    theirs = {name: (out / name).read_bytes() for name in ("README.md", "model.safetensors")}
    with pytest.raises(InputError, match=r"--overwrite .* sets aside any file that was changed"):
        fp8conv.quantize(source, out, recipe)
    summary = fp8conv.quantize(source, out, recipe, overwrite=True)
    assert {name: Path(place).read_bytes() for name, place in summary.set_aside.items()} == theirs
    assert [path.name for path in out.rglob("*.safetensors")] == ["model.safetensors"]
    verdict = fp8conv.verify(out, source)
    assert (verdict.problems, verdict.notes) == ([], [])
    assert fp8conv.quantize(source, out, recipe).status == "up to date"


def test_a_file_edited_during_the_overwrite_is_set_aside_and_the_summary_says_where(source, out):
    fp8conv.quantize(source, out)
    edits = itertools.count()

    def edit(*_):
        if (out / ".fp8conv-work/started.json").exists() and not next(edits):
            (out / "README.md").write_text("late")

    summary = fp8conv.quantize(source, out, "int8", overwrite=True, progress=edit)
    assert Path(summary.set_aside["README.md"]).read_text() == "late"
    (out / "README.md").write_text("again")
    printed = run("quantize", source, out, "--overwrite").stdout
    (place,) = (word for word in printed.split() if word.endswith("README.md.old"))
    assert Path(place).read_text() == "again"


def test_one_changed_file_is_set_aside_where_comfyui_does_not_find_it(tmp_path, source):
    file = tmp_path / "models/one.safetensors"
    fp8conv.quantize(source, file, "comfyui-fp8")
    file.write_text("mine")
    summary = fp8conv.quantize(source, file, "comfyui-fp8", overwrite=True)
    assert Path(summary.set_aside[file.name]).read_text() == "mine"
    assert list(file.parent.rglob("*.safetensors")) == [file]


@pytest.mark.parametrize("nth", range(1, 9))
def test_a_file_put_there_after_a_kill_in_publishing_survives(source, out, monkeypatch, nth):
    fp8conv.quantize(source, out)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        kill_at_rename(patch, nth)
        fp8conv.quantize(source, out, "int8", overwrite=True)
    for name in ("README.md", "model.safetensors"):
        (out / name).write_text(f"my {name}")
    try:
        fp8conv.quantize(source, out, "int8", overwrite=True)
    except InputError as refusal:
        assert "which fp8conv did not write" in str(refusal)
    assert {b"my README.md", b"my model.safetensors"} <= set(snapshot(out).values())


def test_a_folder_in_the_way_leaves_the_old_output(source, out):
    fp8conv.quantize(source, out, **SMALL)
    before = visible(out)
    (source / "tokenizer.json").write_text("{}")
    (out / "tokenizer.json").mkdir()
    with pytest.raises(InputError, match=r"tokenizer\.json is in the way"):
        fp8conv.quantize(source, out, "int8", overwrite=True)
    assert visible(out) == before
    (out / "tokenizer.json").rmdir()
    assert fp8conv.quantize(source, out, "int8", overwrite=True).resumed_shards == 1
    assert fp8conv.verify(out, source).ok


@pytest.mark.parametrize("overwrite", [False, True])
def test_stray_weights_beside_an_output_are_refused(source, out, overwrite):
    fp8conv.quantize(source, out, **SMALL)
    shutil.copy(source / "model.safetensors", out)
    with pytest.raises(InputError, match=r"stray weights model\.safetensors"):
        fp8conv.quantize(source, out, overwrite=overwrite, **SMALL)


def test_the_remedy_for_a_damaged_manifest_works(tmp_path, source, out):
    fp8conv.quantize(source, out, **SMALL)
    (out / "fp8conv-manifest.json").write_text("{")
    before = snapshot(out, manifest=True)
    (finding,) = fp8conv.verify(out).problems
    assert "convert again with --overwrite" in finding.problem
    summary = fp8conv.quantize(source, out, overwrite=True)
    assert fp8conv.verify(out, source).problems == []
    assert {name: Path(place).read_bytes() for name, place in summary.set_aside.items()} == before


def test_a_file_in_the_work_folder_is_not_ours_to_delete(source, out):
    (out / ".fp8conv-work").mkdir(parents=True)
    (out / ".fp8conv-work/notes.txt").write_text("mine")
    fp8conv.quantize(source, out)
    assert os.listdir(out / ".fp8conv-work") == ["notes.txt"]


def test_a_folder_that_is_mounted_twice_is_refused(tmp_path, source, out):
    fp8conv.quantize(source, out)
    (twin := tmp_path / "twin").mkdir()
    before, unshare = snapshot(out), ["unshare", "--map-root-user", "--mount"]
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"]).returncode:
        pytest.skip("needs permission to mount")
    mounted = [*unshare, "sh", "-c", f'mount --bind {out} {twin} && exec "$@"', "-", *COMMAND]
    for destination in (twin, twin / "inside"):
        command = [*mounted, "dequantize", out, destination, "--overwrite"]
        result = subprocess.run(command, capture_output=True, text=True)
        assert (result.returncode, "are the same or lie" in result.stderr) == (2, True)
    assert snapshot(out) == before


def test_two_mounts_that_look_like_two_folders_are_found_out(source, out, monkeypatch):
    """As with a network file system that is mounted twice."""
    fp8conv.quantize(source, out)
    before = snapshot(out, manifest=True)
    monkeypatch.setattr(os.path, "samefile", lambda *_: False)
    with pytest.raises(InputError, match="are the same"):
        fp8conv.dequantize(out, out, overwrite=True)
    assert snapshot(out, manifest=True) == before


@pytest.mark.parametrize("spelling", ["file://{}/in", "~/in"])
def test_a_report_or_scales_never_land_in_the_source(tmp_path, source, spelling, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (source / "page.html").write_text("<title>fp8conv: theirs")
    before, named = snapshot(source), spelling.format(tmp_path)
    result = run("quantize", named, tmp_path / "out", "--report", source / "page.html")
    assert (result.returncode, "lies inside the checkpoint" in result.stderr) == (2, True)
    with pytest.raises(InputError, match="lies inside"):
        fp8conv.calibrate(named, source / "scales.safetensors", SAMPLE, overwrite=True)
    assert snapshot(source) == before


def test_a_report_replaces_only_a_report(tmp_path, source, out):
    (page := tmp_path / "index.html").write_text("<h1>mine</h1>")
    result = run("quantize", source, out, "--report", page)
    assert (result.returncode, page.read_text()) == (2, "<h1>mine</h1>")
    page.unlink()
    for _ in range(2):
        assert run("quantize", source, out, "--report", page).returncode == 0


def test_a_config_edited_during_the_run_is_noticed(source, out):
    def edit(*_):
        time.sleep(0.02)  # File times are coarse.
        write_json(source / "config.json", read_json(source / "config.json") | {"a": 1})

    with pytest.raises(MachineError, match=r"config\.json changed while it was being read"):
        fp8conv.quantize(source, out, progress=edit)
    assert not (out / "config.json").exists()
