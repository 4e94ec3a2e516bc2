"""What someone sees when the kernels cannot be built."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
TOOLKIT = ROOT / "csrc/cuda/toolkit.cmake"


@pytest.mark.skipif(not shutil.which("cmake"), reason="needs CMake")
@pytest.mark.parametrize("named", [False, True])
def test_an_nvcc_that_rejects_the_system_leads_to_the_cpu_build(tmp_path, named):
    nvcc = tmp_path / "nvcc"
    nvcc.write_text("#!/bin/sh\necho unsupported GNU version >&2; exit 1\n")
    nvcc.chmod(0o755)
    environment = {"PATH": str(tmp_path)} | ({"CUDACXX": str(nvcc)} if named else {})
    python = os.path.realpath(sys.executable)  # Outside the venv, which may have NVIDIA's wheels.
    command = [shutil.which("cmake"), f"-DPython_EXECUTABLE={python}", "-P", TOOLKIT]
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode != 0
    assert "unsupported GNU version" in result.stdout
    assert "FP8CONV_CUDA=OFF" in result.stderr


@pytest.mark.parametrize("enum", ["Element", "ScaleType", "Layout", "Dtype"])
def test_a_type_without_its_rules_does_not_compile(tmp_path, enum):
    assert "-Werror=switch" in (ROOT / "CMakeLists.txt").read_text()
    shutil.copytree(ROOT / "csrc", tmp_path, dirs_exist_ok=True)
    header, opening = tmp_path / "task.h", f"enum class {enum} {{"
    header.write_text(header.read_text().replace(opening, f"{opening} forgotten,"))
    command = ["c++", "-std=c++17", "-fsyntax-only", "-Werror=switch", "-DKERNELS=kernels_baseline"]
    result = subprocess.run(
        [*command, tmp_path / "cpu/kernels.cpp"], capture_output=True, text=True
    )
    assert result.returncode != 0
    assert "forgotten" in result.stderr
