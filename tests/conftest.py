import gc
import os
from pathlib import Path

import pytest
import torch
from bench import servers
from hypothesis import HealthCheck, settings

from fp8conv import _native
from fp8conv.runtime import devices, local, values

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")
# The tests run side by side, so each takes one thread, as do the commands that they start.
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["TORCH_COMPILE_DISABLE"] = "1"  # Other tools would compile kernels for tiny models.
if hub_timeout := os.environ.get("HF_HUB_ETAG_TIMEOUT"):  # httpcore2 2.19 overflows past 24 days.
    os.environ["HF_HUB_ETAG_TIMEOUT"] = str(min(int(hub_timeout), 24 * 3600))
gc.set_threshold(100_000)  # Searching the libraries' objects for garbage takes long.


def pytest_xdist_auto_num_workers():
    """One more than there are cores, as some tests wait for servers or for the disk."""
    return devices.cores() + 1


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


CUDA = pytest.param("cuda", marks=pytest.mark.gpu)


@pytest.fixture(params=["cpu", CUDA])
def device(request):
    return request.param


@pytest.fixture(params=[*_native.cpu_instruction_sets(), CUDA])
def every_device(request):
    """CUDA, and the CPU once for each instruction set that it runs."""
    if request.param == "cuda":
        yield "cuda"
        return
    _native.use_instruction_set(request.param)
    yield "cpu"
    _native.use_instruction_set(_native.cpu_instruction_sets()[0])


@pytest.fixture
def small_stripes(monkeypatch):
    """Tiny tensors then take the paths of huge ones: many stripes, and several bands."""
    for name in ("CPU_STRIPE", "GPU_STRIPE", "REMOTE_STRIPE"):
        monkeypatch.setattr(local, name, 8192)
    monkeypatch.setattr(values, "MAX_BAND_BYTES", 100_000)


@pytest.fixture(scope="session")
def hub_model():
    """Downloads a real model, once. FP8CONV_TEST_MODELS names a folder of copies to use instead."""

    def fetch(name):
        if folder := os.environ.get("FP8CONV_TEST_MODELS"):
            return Path(folder, name.rpartition("/")[2])
        from huggingface_hub import snapshot_download

        wanted = ["*.json", "*.txt", "*.model", "model.safetensors"]
        return Path(snapshot_download(name, allow_patterns=wanted, ignore_patterns=["onnx/*"]))

    return fetch


@pytest.fixture(scope="session")
def smollm(hub_model):
    return hub_model("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session")
def port(tmp_path_factory):
    """Of an S3 server, which is slow to start. Its tests are in the xdist group `s3`."""
    with servers.s3_server(tmp_path_factory.mktemp("s3")) as port:
        yield port


@pytest.fixture
def s3_environment(port, monkeypatch):
    for key, value in servers.environment(port).items():
        monkeypatch.setenv(key, value)
