"""Peak memory stays within the README's limit, whatever the size of the model."""

import os
import subprocess
import sys

import pytest
import synthetic
from checkpoints import SHAPELESS, UP, recipe_file

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
MEASURED = """
import os, sys
from fp8conv.cli.app import main
leave = os._exit
peak = lambda: open("/proc/self/status").read().split("VmHWM:")[1].split()[0]
os._exit = lambda status: (print(peak(), flush=True), leave(status))
main()
"""


def peak_megabytes(*arguments):
    command = [sys.executable, "-P", "-c", MEASURED, *map(str, arguments), "--quiet"]
    return int(subprocess.check_output(command)) / 1000


def test_given_scales_are_not_held_in_memory(tmp_path):
    peaks, scheme = [], {"group": [1, 32], "scale": "e8m0"}
    for layers in (1, 3):
        config, folder = synthetic.llama(layers=layers, vocab=64), tmp_path / str(layers)
        synthetic.write(folder / "in", config, synthetic.decoder(config), shards=1, sparse=True)
        scales_alone = recipe_file(folder, scheme=scheme, output="scales")
        peak_megabytes("quantize", folder / "in", folder / "s.safetensors", "-r", scales_alone)
        given = recipe_file(folder, scheme=scheme | {"scale_from": "s.safetensors"})
        peaks.append(
            peak_megabytes("quantize", folder / "in", folder / "out", "-r", given, "--no-sync")
        )
        for shard in (folder / "out").glob("*.safetensors"):
            shard.unlink()
    assert peaks[1] < peaks[0] + 20  # Two more layers have 55 MB of scales, as float32.


def test_overwrite_and_verify_take_no_more_for_each_tensor_than_the_readme_says(tmp_path):
    peaks, counts = [], []
    for layers in (60, 120):
        config = synthetic.moe(layers=layers, hidden=32, width=8, vocab=64)
        source, out = tmp_path / f"in{layers}", tmp_path / f"out{layers}"
        synthetic.write(source, config, synthetic.decoder(config), shards=4)
        counts.append(len(list(synthetic.decoder(config))))
        commands = [
            ["quantize", source, out, "-r", "int8", "--no-sync"],
            ["quantize", source, out, "--overwrite", "--no-sync"],
            ["verify", out, "--source", source],
        ]
        peaks.append(max(peak_megabytes(*command, "--workers", 2) for command in commands))
    assert (peaks[1] - peaks[0]) * 1000 / (counts[1] - counts[0]) < 4.5


def test_one_tensor_of_over_2_to_the_31_elements(tmp_path, device):
    out, shape = tmp_path / "out", (65537, 32768)
    synthetic.write(tmp_path / "in", SHAPELESS, iter([(UP, shape)]), shards=1, sparse=True)
    markers = bytes.fromhex("e0c30000603e")  # -448, 0 and 0.21875, which e4m3 holds exactly.
    with next((tmp_path / "in").glob("*.safetensors")).open("r+b") as file:
        file.seek(-len(markers), os.SEEK_END)
        file.write(markers)
    for arguments in (
        ["quantize", tmp_path / "in", out, "--no-sync"],
        ["verify", out, "--source", tmp_path / "in"],
        ["dequantize", out, tmp_path / "back", "--no-sync"],
    ):
        peak = peak_megabytes(*arguments, "--workers", 4, "--device", device)
        assert peak < (600 if device == "cuda" else 200)
    with (tmp_path / "back/model.safetensors").open("rb") as file:
        file.seek(-len(markers), os.SEEK_END)
        assert file.read() == markers
    for folder in (out, tmp_path / "back"):
        (folder / "model.safetensors").unlink()
