"""What stands in for a GPU: the platform, the choice of kernels, and libraries."""

import importlib
import importlib.util
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from typing import Any
from unittest.mock import MagicMock

import torch

GPU_MODULES = (
    "cutlass",
    "cuda.bindings",
    "quack",
    "vllm.models.minimax_m3.nvidia.ops",
    "vllm.model_executor.kernels.linear.cute_dsl.gemm_rs_ar",
)
QUANT = "vllm.model_executor.layers.quantization."
CT_LINEAR = QUANT + "compressed_tensors.schemes.compressed_tensors_"
CT_MOE = QUANT + "compressed_tensors.compressed_tensors_moe.compressed_tensors_moe_"
KERNEL_CHOOSERS = [
    (
        "vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method",
        "select_unquantized_moe_backend",
    ),
    (QUANT + "fp8", "init_fp8_linear_kernel"),
    (QUANT + "fp8", "select_fp8_moe_backend"),
    (CT_LINEAR + "w8a8_fp8", "init_fp8_linear_kernel"),
    (CT_LINEAR + "w8a16_fp8", "init_wfp8_a16_linear_kernel"),
    (CT_LINEAR + "w8a8_mxfp8", "init_mxfp8_linear_kernel"),
    (CT_LINEAR + "w8a8_int8", "init_int8_linear_kernel"),
    (CT_LINEAR + "wNa16", "choose_mp_linear_kernel"),
    (CT_LINEAR + "w4a4_nvfp4", "init_nvfp4_linear_kernel"),
    (CT_LINEAR + "w4a4_mxfp4", "init_mxfp4_linear_kernel"),
    (CT_LINEAR + "w4a8_fp8", "choose_mp_linear_kernel"),
    (CT_MOE + "w8a8_fp8", "select_fp8_moe_backend"),
    (CT_MOE + "w8a8_mxfp8", "select_mxfp8_moe_backend"),
    (CT_MOE + "w8a8_int8", "select_int8_moe_backend"),
    (CT_MOE + "wna16", "select_wna16_moe_backend"),
    (CT_MOE + "w4a4_nvfp4", "select_nvfp4_moe_backend"),
    (CT_MOE + "w4a4_mxfp4", "select_mxfp4_moe_backend"),
    (CT_MOE + "w4a8_fp8", "select_w4a8_moe_backend"),
    (QUANT + "mxfp4", "select_mxfp4_moe_backend"),
    (QUANT + "mxfp4", "select_deepseek_v4_mxfp4_moe_backend"),
    (QUANT + "modelopt", "init_fp8_linear_kernel"),
    (QUANT + "modelopt", "init_wfp8_a16_linear_kernel"),
    (QUANT + "modelopt", "init_mxfp8_linear_kernel"),
    (QUANT + "modelopt", "init_nvfp4_linear_kernel"),
    (QUANT + "modelopt", "select_fp8_moe_backend"),
    (QUANT + "modelopt", "select_mxfp8_moe_backend"),
    (QUANT + "modelopt", "select_nvfp4_moe_backend"),
]


def stub_all(sm: int) -> None:
    _stub_hardware(sm)
    _stub_torchvision()
    _stub_gpu_libraries()
    _name_deepseeks_input_scales_as_on_a_gpu()


def _stub_hardware(sm: int) -> None:
    """Make vLLM accept GPU-only schemes without looking for kernels to run them."""
    from vllm.platforms import current_platform
    from vllm.platforms.interface import DeviceCapability

    platform = type(current_platform)
    platform.get_device_capability = MagicMock(return_value=DeviceCapability(*divmod(sm, 10)))
    platform.check_and_update_config = MagicMock()  # CPU runtime setup; wants triton-cpu.
    for module_name, function in KERNEL_CHOOSERS:
        module = importlib.import_module(module_name)
        getattr(module, function)  # Fail loudly if another vLLM release has moved it.
        kernel = MagicMock(__name__="StubKernel")
        choice = (kernel, kernel) if "moe" in function else kernel
        setattr(module, function, MagicMock(return_value=choice))
    # Per-channel integer experts load only on the Marlin backend, which a GPU would pick.
    wna16: Any = importlib.import_module(CT_MOE + "wna16")
    wna16.select_wna16_moe_backend.return_value = (wna16.WNA16MoEBackend.MARLIN, MagicMock())
    _stub_sparse_attention(platform)
    # vLLM inspects the model class in a subprocess only to keep CUDA uninitialized.
    registry: Any = importlib.import_module("vllm.model_executor.models.registry")
    registry._run_in_subprocess = lambda inspect: inspect()


def _stub_sparse_attention(platform: Any) -> None:
    """The CPU has no backend for it. Which backend it is does not matter to the weights."""
    choose = platform.get_attn_backend_cls

    def choose_dense(selected: Any, attn_selector_config: Any, **options: Any) -> Any:
        return choose(selected, attn_selector_config._replace(use_sparse=False), **options)

    platform.get_attn_backend_cls = staticmethod(choose_dense)
    backends: Any = importlib.import_module("vllm.v1.attention.backend")
    backends.AttentionImplBase.is_sparse = True


class _GpuLibraries(MetaPathFinder, Loader):
    """Gives a mock for each module of a library that some models import for their kernels."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        is_wanted = name.startswith(GPU_MODULES)
        return ModuleSpec(name, self, is_package=True) if is_wanted else None

    def create_module(self, spec: ModuleSpec) -> Any:
        return MagicMock(__spec__=spec, __path__=[])

    def exec_module(self, module: Any) -> None:
        pass


def _stub_gpu_libraries() -> None:
    sys.meta_path.insert(0, _GpuLibraries())
    cuda: Any = torch.cuda
    cuda.Event = cuda.Stream = MagicMock
    operators: Any = torch.ops._C
    operators.gelu_quick = MagicMock()
    kernels: Any = importlib.import_module("vllm.models.minimax_m3.nvidia.ops")
    kernels.dense_gemm1_mxfp8.can_fuse_gemm1.return_value = False


def _name_deepseeks_input_scales_as_on_a_gpu() -> None:
    """vLLM's DeepSeek-V4 for CPUs renames them, and that for NVIDIA's GPUs does not."""
    model: Any = importlib.import_module("vllm.models.deepseek_v4.cpu.model")
    make = model._make_deepseek_v4_weights_mapper

    def without_the_rename(*arguments: Any, **options: Any) -> Any:
        mapper = make(*arguments, **options)
        del mapper.orig_to_new_suffix[".input_scale"]
        return mapper

    model._make_deepseek_v4_weights_mapper = without_the_rename


def _stub_torchvision() -> None:
    """Let image processors be imported. Call after transformers has probed for torchvision."""
    if importlib.util.find_spec("torchvision") is None:
        for suffix in ("", ".io", ".transforms", ".transforms.functional", ".transforms.v2"):
            sys.modules["torchvision" + suffix] = MagicMock(__spec__=None)
