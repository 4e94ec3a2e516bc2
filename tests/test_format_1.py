"""Outputs of format version 1 must open, whole, in every later release. Never regenerate the data:
it is a three-tensor source and two conversions of it, file by file."""

from pathlib import Path

import pytest
import torch
from checkpoints import flip_bit, load, read_json, snapshot, write_json

import fp8conv


@pytest.fixture
def stored(tmp_path):
    for folder, files in read_json(Path(__file__).with_name("data") / "format-1.json").items():
        (tmp_path / folder).mkdir()
        for name, content in files.items():
            data = content.encode() if isinstance(content, str) else bytes.fromhex(content["hex"])
            (tmp_path / folder / name).write_bytes(data)
    return tmp_path


@pytest.mark.parametrize(("name", "tolerance"), [("ct", 0.02), ("raw", 0)])
def test_version_1_still_verifies_and_decodes(stored, name, tolerance):
    verdict = fp8conv.verify(stored / name, stored / "source")
    assert (verdict.problems, verdict.skipped) == ([], {})
    assert sum(fp8conv.inspect(stored / name).schemes.values()) == 2
    fp8conv.dequantize(stored / name, stored / "back")
    torch.testing.assert_close(
        load(stored / "back"), load(stored / "source"), rtol=0, atol=tolerance
    )


def test_a_later_version_asks_for_an_upgrade(stored):
    write_json(stored / "raw/fp8conv-manifest.json", {"format_version": 2})
    with pytest.raises(fp8conv.InputError, match="format version 2; upgrade fp8conv"):
        fp8conv.inspect(stored / "raw")


def recipe_of(folder):
    path = folder.with_suffix(".yaml")
    write_json(path, read_json(folder / "fp8conv-manifest.json")["recipe"])
    return path


@pytest.mark.parametrize("name", ["ct", "raw"])
def test_version_1_is_up_to_date_until_its_source_changes(stored, name):
    arguments = stored / "source", stored / name, recipe_of(stored / name)
    before = snapshot(stored / name, manifest=True)
    options = {"max_shard_size": 100} if name == "ct" else {}
    assert fp8conv.quantize(*arguments, **options).status == "up to date"
    flip_bit(stored / "source", "model.layers.0.mlp.up_proj.weight")  # Too small to alter a code.
    with pytest.raises(fp8conv.InputError, match="add --overwrite"):
        fp8conv.quantize(*arguments, **options)
    assert snapshot(stored / name, manifest=True) == before


@pytest.mark.parametrize("name", ["ct", "raw"])
def test_overwrite_replaces_version_1(stored, name):
    assert (
        fp8conv.quantize(stored / "source", stored / name, "int8", overwrite=True).set_aside == {}
    )
    fp8conv.quantize(stored / "source", stored / "clean", "int8")
    assert snapshot(stored / name, manifest=True) == snapshot(stored / "clean", manifest=True)
