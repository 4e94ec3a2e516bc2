"""Each `fp8conv.ops` kernel beside a plain copy, `torch.compile` and torchao, in GB/s.

Bytes are those that one pass must move: each input read once and each output written once.

On the two tuned shapes, the targets are 90% of a copy for the one-pass kernels of 8 bits, 85% for
those of 4 bits, and at least the best peer. An odd width should cost at most 25%.
"""

import itertools
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fp8conv import ops
from fp8conv.ops import Scheme

Call = Callable[[], object]
FP8 = torch.float8_e4m3fn
MX = Scheme(group=(1, 32), scale="e8m0")
SCHEMES = {
    "row": Scheme(),
    "128x128": Scheme(group=(128, 128)),
    "mxfp8": MX,
    "mxfp8 128x4": Scheme(group=(1, 32), scale="e8m0", scale_layout="128x4"),
    "int8": Scheme(dtype="int8"),
    "mxfp8 column-wise": Scheme(group=(32, 1), scale="e8m0"),
    "tensor": Scheme(group="tensor"),
    "column": Scheme(group="column"),
}
ONE_PASS = list(SCHEMES)[:5]
TUNED = [(16384, 16384, torch.bfloat16), (4096, 14336, torch.bfloat16)]
UNTUNED = [
    (576, 1536, torch.bfloat16),
    (128256, 4096, torch.bfloat16),
    (7168, 18432, torch.bfloat16),
    (8192, 8192, torch.bfloat16),
    (8192, 8191, torch.bfloat16),
    (8192, 8192, torch.float16),
    (8192, 8192, torch.float32),
]


def seconds(call: Call, device: str) -> float:
    """The median time of a call. On a GPU, the L2 cache is flushed before each."""
    call()
    if device == "cpu":
        starts = [(call(), time.perf_counter())[1] for _ in range(6)]
        return statistics.median(b - a for a, b in itertools.pairwise(starts))
    flush = torch.empty(1 << 30, dtype=torch.uint8, device=device)
    spans = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(25)]
    for start, end in spans:
        flush.zero_()
        start.record()
        call()
        end.record()
    torch.cuda.synchronize()
    return float(statistics.median(start.elapsed_time(end) for start, end in spans)) / 1e3


def grouped(x: Tensor, name: str) -> tuple[Tensor, tuple[int, ...]]:
    """A view of `x`, and the dimensions that a group spans."""
    rows, cols = x.shape
    if name == "128x128":
        return x.view(rows // 128, 128, cols // 128, 128), (1, 3)
    if name.startswith("mxfp8"):
        return x.view(rows, cols // 32, 32), (2,)
    return x, {"tensor": (0, 1), "column": (0,)}.get(name, (1,))


def torch_quantize(x: Tensor, name: str, measure: bool) -> tuple[Tensor, ...]:
    """What one would write for `torch.compile`; MXFP8 is torchao's own."""
    if name.startswith("mxfp8"):
        from torchao.prototype.mx_formats.config import ScaleCalculationMode
        from torchao.prototype.mx_formats.mx_tensor import to_mx
        from torchao.prototype.mx_formats.utils import to_blocked

        x = x.t().contiguous() if name.endswith("column-wise") else x
        stored, codes = to_mx(x, FP8, 32, ScaleCalculationMode.FLOOR)  # Its faster mode.
        values, codes = grouped(x.float(), name)[0], grouped(codes, name)[0]
        scales = torch.exp2(stored.view(torch.uint8).float() - 127).view(*codes.shape[:2], 1)
        stored = to_blocked(stored) if name.endswith("128x4") else stored
    else:
        values, dims = grouped(x.float(), name)
        qmax = 127 if name == "int8" else 448
        stored = scales = (values.abs().amax(dims, keepdim=True) / qmax).clamp(min=2.0**-126)
        v = (values / scales).clamp(-qmax, qmax)
        codes = v.round().to(torch.int8) if name == "int8" else v.to(FP8)
    if not measure:
        return codes, stored
    return codes, stored, values.square().sum(), (codes.float() * scales - values).square().sum()


def torch_dequantize(codes: Tensor, scales: Tensor, name: str) -> Tensor:
    view, dims = grouped(codes, name)
    if name.startswith("mxfp8"):
        scales = (scales.view(torch.uint8).int() << 23).view(torch.float32)
    shape = [1 if i in dims else size for i, size in enumerate(view.shape)]
    return (view.float() * scales.view(shape)).bfloat16()


def compiled(function: Callable[..., Any], *args: object) -> Call:
    torch.compiler.reset()
    return partial(torch.compile(function, dynamic=False), *args)


Case = tuple[str, float, Call, dict[str, Callable[[], Call]]]


def cases(x: Tensor) -> Iterator[Case]:
    """(kernel, bytes per element, our call, a maker of each peer's call)."""
    size = x.element_size() + 1
    for name, scheme in SCHEMES.items():
        peers: dict[str, Callable[[], Call]] = {
            "torch.compile": partial(compiled, torch_quantize, x, name, False)
        }
        if name == "128x128" and x.is_cuda:
            from torchao.prototype.blockwise_fp8_training import kernels as triton

            peers["torchao"] = lambda: partial(
                triton.triton_fp8_blockwise_weight_quant_transposed_rhs, x
            )
        yield name, size, partial(ops.quantize, x, scheme), peers
    for name in ONE_PASS:
        peers = {"torch.compile": partial(compiled, torch_quantize, x, name, True)}
        call = partial(ops.quantize, x, SCHEMES[name], measure=True)
        yield f"{name}, with error figures", size, call, peers
    for name in [*ONE_PASS, "tensor", "column"]:
        q = ops.quantize(x, SCHEMES[name])
        peers = {"torch.compile": partial(compiled, torch_dequantize, q.codes, q.scales, name)}
        yield f"{name}, dequantize", size, partial(ops.dequantize, q), peers
    both = Scheme(group=(1, 32), scale="e8m0", also_columnwise=True)
    yield "mxfp8 both ways", size + 1, partial(ops.quantize, x, both), {}
    yield "row, scales only", size - 1, partial(ops.compute_scales, x), {}
    yield "row, fake-quantize", 2 * size - 2, partial(ops.fake_quantize, x), {}


def cases_of_4_bits(x: Tensor) -> Iterator[Case]:
    """NVFP4 is given its global scale, as a conversion's kernels are."""
    plain = Scheme(dtype="e2m1", group=(1, 16), scale="e4m3")
    schemes: dict[str, Scheme | str] = {"mxfp4": "mxfp4", "nvfp4": plain, "nvfp4 searched": "nvfp4"}
    for name, scheme in schemes.items():
        q = ops.quantize(x, scheme)
        size = (x.nbytes + q.codes.nbytes + q.scales.nbytes) / x.numel()
        call = partial(ops.quantize, x, scheme, global_scale=q.global_scale)
        yield name, size, call, {}
        yield f"{name}, with error figures", size, partial(call, measure=True), {}
        if not q.scheme.search:
            yield f"{name}, dequantize", size, partial(ops.dequantize, q), {}


def run(device: str, with_peers: bool, only: str) -> Iterator[dict[str, Any]]:
    """One record per kernel and shape. Peers run on the two tuned shapes, on a GPU."""
    for rows, cols, dtype in TUNED + UNTUNED:
        rows = rows if device == "cuda" else min(rows, 4096)
        x = torch.randn(rows, cols, device=device).mul_(0.02).to(dtype)
        copy = 2 * x.nbytes / seconds(partial(torch.empty_like(x).copy_, x), device) / 1e9
        for kernel, size, call, peers in itertools.chain(cases(x), cases_of_4_bits(x)):
            if not re.search(only, kernel):
                continue
            gigabytes = x.numel() * size / 1e9
            rates = {"fp8conv": gigabytes / seconds(call, device), "copy": copy}
            if with_peers and device == "cuda" and (rows, cols, dtype) in TUNED:
                for peer, make in peers.items():
                    try:
                        rates[peer] = gigabytes / seconds(make(), device)
                    except Exception as error:  # Its column stays empty.
                        print(f"{peer} cannot run {kernel}: {error!r:.200}", file=sys.stderr)
            shape = f"{rows}x{cols} {str(dtype).removeprefix('torch.')}"
            yield {"kernel": kernel, "shape": shape} | {k: round(v, 1) for k, v in rates.items()}
