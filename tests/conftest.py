import pytest
import torch
from hypothesis import HealthCheck, settings

from fp8conv import _native

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")
torch.set_num_threads(1)  # The tests run side by side.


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
