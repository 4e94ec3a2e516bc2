"""Every kernel against the reference, byte for byte."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensors import assert_same_bytes, awkward, every_finite, weights

from fp8conv import InputError, ops
from fp8conv.formats import reference
from fp8conv.kernels import report as flags
from fp8conv.ops import Scheme

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
ELEMENTS = ["e4m3", "e5m2", "e4m3fnuz", "int8"]
SCALES = ["f32", "bf16", "f16", "pow2", "e8m0"]
MX = {"group": (1, 32), "scale": "e8m0"}
FP4 = {"dtype": "e2m1"}
NVFP4 = FP4 | {"group": (1, 16), "scale": "e4m3"}
SCHEMES = [
    *(
        Scheme(dtype=dtype, group=group)
        for dtype in ("e4m3", "int8")
        for group in ("tensor", "row", "column", (128, 128), (1, 32))
    ),
    Scheme(**MX),
    Scheme(**MX, scale_rounding="floor", scale_layout="128x4"),
    Scheme(**MX, scale_layout="8x4", alignment=128),
    Scheme(group=(32, 1), scale="e8m0"),
    Scheme(group=(32, 1), scale="e8m0", scale_layout="128x4", alignment=64, dtype="e5m2"),
    Scheme(group=(128, 128), scale="pow2"),
    Scheme(group=(1, 128), dtype="e5m2", scale="bf16"),
    Scheme(group=(64, 64), dtype="e4m3fnuz", scale="f16"),
    Scheme(group=(3, 5), dtype="int8", ties="away", bounds=(-128, 100)),
    Scheme(group=(2, 24), alignment=7),
    Scheme(group=(300, 3000)),
    Scheme(**FP4, **MX, scale_rounding="even"),
    Scheme(**NVFP4),
    Scheme(**NVFP4, search=True, scale_layout="128x4"),
    Scheme(**NVFP4, search=True, alignment=48),
    Scheme(**FP4, group=(1, 48), scale="bf16"),
]
SHAPES = [(1, 1), (1, 33), (7, 5), (130, 257), (576, 256), (40, 4100), (3, 33000), (5, 96)]


def check(x, scheme, device, scales=None):
    """Codes, scales, decoded values and error figures all equal the reference's, or both refuse."""
    stored = x.T if scheme.format.transposed else x
    laid_out = None if scales is None else reference.lay_out(scales, scheme.format).to(device)
    plain, measured = (
        ops.quantize(x.to(device), scheme, scales=laid_out, measure=m) for m in (False, True)
    )
    try:
        right = reference.quantize(stored, scheme.format, scheme.method, scales)
    except ValueError:
        assert plain.status.read().flags == measured.status.read().flags == flags.OVERFLOW
        return
    codes, grid, global_scale = right
    for result in (plain, measured):
        result.status.check()
        if scheme.format.global_scale:
            assert_same_bytes(result.global_scale, global_scale, f"global scale, {scheme}")
        assert_same_bytes(
            result.scales, reference.lay_out(grid, scheme.format), f"scales, {scheme}"
        )
        assert_same_bytes(result.codes, codes.T if scheme.format.transposed else codes, f"{scheme}")

    decoded = reference.dequantize(right, scheme.format, stored.shape[1])
    for dtype in DTYPES:
        expected = (decoded.T if scheme.format.transposed else decoded).to(dtype)
        values, status = ops.dequantize(plain, dtype)
        assert_same_bytes(values, expected, f"{dtype}, {scheme}")
        assert int(status.flags) == (0 if expected.isfinite().all() else flags.OVERFLOW)

    report, error = measured.status.read(), decoded.double() - stored.double()
    v = stored.float() / reference.scale_of_each(grid, global_scale, scheme.format, *stored.shape)
    low, high = (
        bound * (1 + 2**-20) for bound in scheme.method.rounding.limits(scheme.format.element)
    )
    assert report.clipped == ((v < low) | (v > high)).sum()
    code_values = reference.code_values(codes, scheme.format)[:, : v.shape[1]]
    assert report.underflowed == ((code_values == 0) & (stored != 0)).sum()
    if stored.abs().max().item() > 2.0**-60 and 1e-6 < v.abs().max() < 1e9:
        assert report.signal == pytest.approx(stored.double().square().sum().item(), rel=1e-4)
        assert report.noise == pytest.approx(error.square().sum().item(), rel=1e-4, abs=1e-70)
        assert report.max_error == pytest.approx(error.abs().max().item(), rel=1e-4, abs=1e-35)


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_ragged_and_tiny_shapes(scheme, every_device):
    for seed, shape in enumerate(SHAPES):
        for dtype in DTYPES:
            check(awkward(*shape, dtype, seed), scheme, every_device)


@pytest.mark.parametrize("scale", SCALES)
@pytest.mark.parametrize("element", ELEMENTS)
def test_every_finite_value_as_a_maximum(element, scale, every_device):
    for dtype in (torch.bfloat16, torch.float16):
        values = every_finite(dtype)
        x = (values.float()[:, None] * torch.tensor([1, 0.73, -0.31, 0.004])).to(dtype)
        scheme = Scheme(dtype=element, scale=scale)
        for limit in (1e6, 1e38, math.inf):  # The upper ones overflow some schemes.
            check(x[values.float().abs() < limit], scheme, every_device)


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_every_finite_bf16_value_in_each_group_shape(scheme, every_device):
    x = every_finite(torch.bfloat16).reshape(-1, 256)
    for limit in (1e38, math.inf):
        check(torch.where(x.abs() < limit, x, 0), scheme, every_device)


@pytest.mark.parametrize("element", ELEMENTS)
@pytest.mark.parametrize("group", ["tensor", "column"])
def test_given_scales_of_any_size_divide_exactly(element, group, every_device):
    x = every_finite(torch.bfloat16).reshape(-1, 256)
    x = torch.where(x.abs() < 1e38, x, 0)
    scheme = Scheme(dtype=element, group=group)
    for scale in (2.0**-149, 2.0**-126, 3e-20, 0.1, 1 / 3, 1, 2 - 2.0**-23, 7e30, 3e38):
        check(x, scheme, every_device, torch.full(scheme.format.grid(*x.shape), float(scale)))


@pytest.mark.parametrize("ties", ["even", "away"])
def test_float32_values_next_to_a_tie(ties, every_device):
    scales = weights(2000, 1, dtype=torch.float32).abs() + 1e-6
    middle = (torch.arange(-127, 127) + 0.5) * scales
    x = torch.cat([(middle.view(torch.int32) + step).view(torch.float32) for step in (-1, 0, 1)], 1)
    check(x, Scheme(dtype="int8", ties=ties), every_device, scales)


@st.composite
def schemes(draw):
    sizes = st.sampled_from([1, 2, 8, 16, 24, 32, 100, 128, 512])
    group = draw(st.sampled_from(["tensor", "row", "column"]) | st.tuples(sizes, sizes))
    scale = draw(st.sampled_from(SCALES))
    layouts = ["linear"] if isinstance(group, str) else ["linear", "128x4", "8x4"]
    return Scheme(
        dtype=draw(st.sampled_from(ELEMENTS)),
        group=group,
        scale=scale,
        scale_rounding=draw(st.sampled_from(["rceil", "floor"][: 1 + (scale in SCALES[3:])])),
        scale_layout=draw(st.sampled_from(layouts)),
        alignment=draw(st.sampled_from([1, 1, 3, 32, 128])),
    )


@st.composite
def schemes_of_4_bits(draw):
    options = {
        "scale_layout": draw(st.sampled_from(["linear", "128x4", "8x4"])),
        "alignment": draw(st.sampled_from([1, 1, 3, 32, 128])),
    }
    if draw(st.booleans()):
        return Scheme(**NVFP4, search=draw(st.booleans()), **options)
    scale = draw(st.sampled_from(SCALES))
    roundings = ["rceil", "floor", "even"] if scale in SCALES[3:] else ["rceil"]
    options["scale_rounding"] = draw(st.sampled_from(roundings))
    group = (1, draw(st.sampled_from([16, 32, 48, 128, 1024])))
    return Scheme(**FP4, group=group, scale=scale, **options)


@settings(max_examples=150)
@given(schemes_of_4_bits(), st.integers(1, 300), st.integers(1, 2500), st.sampled_from(DTYPES))
def test_random_4_bit_schemes_and_shapes(device, scheme, rows, cols, dtype):
    check(awkward(rows, cols, dtype, seed=rows), scheme, device)


@pytest.mark.parametrize("search", [False, True])
@pytest.mark.parametrize("size", [2.0**-140, 2.0**-120, 1e-20, 1, 1e20, 1e38])
def test_nvfp4_of_any_magnitude(size, search, every_device):
    x = weights(64, 272, dtype=torch.float32) * 2.0 ** -torch.arange(64)[:, None].div(3)
    check((x.double() * size * 30).float(), Scheme(**NVFP4, search=search), every_device)


def test_float32_values_next_to_an_e2m1_tie(every_device):
    scales = weights(2000, 1, dtype=torch.float32).abs() + 1e-6
    ties = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 7])
    middle = torch.cat([ties, -ties]) * scales
    x = torch.cat([(middle.view(torch.int32) + step).view(torch.float32) for step in (-1, 0, 1)], 1)
    check(x, Scheme(**FP4, group=(1, 48)), every_device, scales)


@settings(max_examples=300)
@given(schemes(), st.integers(1, 300), st.integers(1, 2500), st.sampled_from(DTYPES))
def test_random_schemes_and_shapes(device, scheme, rows, cols, dtype):
    check(awkward(rows, cols, dtype, seed=rows), scheme, device)


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_a_matrix_large_enough_for_threads_and_strided_blocks(scheme, device, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    check(weights(*((4500, 4096) if device == "cuda" else (790, 1024))), scheme, device)


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_non_finite_input_is_flagged(scheme, bad, device):
    for dtype in DTYPES:
        x = weights(130, 257, dtype=dtype)
        sound = ops.quantize(x.to(device), scheme)
        x[129, 256] = bad
        one = {"global_scale": sound.global_scale}
        for known in ({}, one, one | {"scales": sound.scales}):
            with pytest.raises(InputError, match="NaN or Inf"):
                ops.quantize(x.to(device), scheme, **known).status.check()


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_zeros_get_positive_scales_and_come_back_exactly(scheme, device):
    zeros = torch.zeros(256, 256, device=device)
    result = ops.quantize(zeros, scheme, measure=True)
    values, status = ops.dequantize(result)
    status.check()
    assert_same_bytes(values, zeros)
    assert result.status.read().sqnr is None


def test_scaled_values_past_the_range_saturate(device):
    x = torch.tensor([448, 464, 480, 1e4, -448, -464, -480, -1e4], device=device)
    result = ops.quantize(x, Scheme(scale_from=1.0), measure=True)
    assert result.codes.view(torch.uint8).tolist() == [0x7E] * 4 + [0xFE] * 4
    assert result.status.read().clipped == 6


def test_int8_rows_use_the_whole_range(device):
    for x in (weights(8, 512) / 2, (weights(8, 512).float() * 3e-5).half()):
        result = ops.quantize(x.to(device), "int8")
        assert result.codes.abs().amax(1).tolist() == [127] * 8
        assert (result.scales > 0).all()


@pytest.mark.parametrize(
    ("maximum", "rounding", "byte"),
    [(500, "rceil", 128), (500, "floor", 127), (255.9, "floor", 126)],
)
def test_mx_scale_bytes(maximum, rounding, byte, device):
    x = torch.full((1, 32), float(maximum), device=device)
    scales = ops.quantize(x, Scheme(**MX, scale_rounding=rounding)).scales
    assert scales.view(torch.uint8).item() == byte


def test_fnuz_has_no_negative_zero(device):
    x = torch.tensor([-0.0, -1e-7, 3.0, -3.0], device=device)
    codes = ops.quantize(x, Scheme(dtype="e4m3fnuz")).codes
    assert codes.view(torch.uint8).tolist() == [0, 0, 0x7F, 0xFF]


def test_every_scale_byte_against_every_code_byte(every_device):
    def e4m3(byte):
        exponent, fraction = byte >> 3 & 15, byte & 7
        size = (8 + fraction) * 2.0 ** (exponent - 10) if exponent else fraction * 2.0**-9
        return math.nan if byte & 127 == 127 else -size if byte & 128 else size

    scales = [2.0 ** (byte - 127) for byte in range(255)] + [math.nan]
    table = torch.tensor([[e4m3(c) * s for c in range(256)] for s in scales], dtype=torch.float64)
    every = torch.arange(256, dtype=torch.uint8, device=every_device)
    codes = every.repeat(256, 1).view(torch.float8_e4m3fn)
    quantized = ops.Quantized(codes, every[:, None].repeat(1, 8), Scheme(**MX))
    values, status = ops.dequantize(quantized, torch.float32)
    torch.testing.assert_close(values.cpu(), table.float(), rtol=0, atol=0, equal_nan=True)
    assert int(status.flags) == flags.BAD_CODE | flags.BAD_SCALE | flags.OVERFLOW


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_the_reference_is_the_same_on_cuda(scheme):
    x = awkward(130, 257, torch.bfloat16)
    pairs = zip(
        reference.quantize(x.cuda(), scheme.format, scheme.method),
        reference.quantize(x, scheme.format, scheme.method),
        strict=True,
    )
    for on_gpu, on_cpu in pairs:
        if on_cpu is not None:
            assert_same_bytes(on_gpu, on_cpu)


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", [*SCHEMES[:4], *SCHEMES[11:14:2], SCHEMES[-3]], ids=str)
def test_more_than_2_to_the_31_elements(scheme):
    x = torch.empty(65537, 32768, dtype=torch.bfloat16, device="cuda").normal_()
    on_gpu, on_cpu = ops.quantize(x, scheme), ops.quantize(x.cpu(), scheme)
    for ours, theirs in ((on_gpu.codes, on_cpu.codes), (on_gpu.scales, on_cpu.scales)):
        assert torch.equal(ours.view(torch.uint8), theirs.view(torch.uint8).cuda())
    decoded = ops.dequantize(on_gpu).values
    assert torch.equal(decoded, ops.dequantize(on_cpu).values.cuda())
    allowed = 0.1 if scheme.dtype == "e2m1" else 0.04
    assert (decoded[-1].float() - x[-1]).norm() < allowed * x[-1].float().norm()
