"""What someone sees when the CUDA kernels cannot be built."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

TOOLKIT = Path(__file__).parents[1] / "csrc/cuda/toolkit.cmake"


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
