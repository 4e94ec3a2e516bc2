"""The tensor API: odd inputs, its options, and agreement with other libraries."""

from pathlib import Path

import ml_dtypes
import pytest
import torch
from tensors import assert_same_bytes, awkward, every_finite, weights
from test_kernels import FP4, MX, NVFP4, SCHEMES

from fp8conv import InputError, ops
from fp8conv.formats import reference
from fp8conv.ops import Scheme


def assert_same_result(actual, expected):
    assert_same_bytes(actual.codes, expected.codes, "codes")
    assert_same_bytes(actual.scales, expected.scales, "scales")


@pytest.mark.parametrize("rounding", ["floor", "rceil"])
@pytest.mark.parametrize("element", ["e4m3", "e5m2"])
@pytest.mark.parametrize("rows", [1, 127, 256, 333])
def test_mxfp8_equals_torchao(rounding, element, rows, device):
    from torchao.prototype.mx_formats.config import ScaleCalculationMode
    from torchao.prototype.mx_formats.mx_tensor import to_mx
    from torchao.prototype.mx_formats.utils import to_blocked

    x = weights(rows, 224, seed=rows) * 2.0 ** torch.arange(-14, 14).repeat_interleave(8).bfloat16()
    code_type = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}[element]
    scales, codes = to_mx(x, code_type, 32, ScaleCalculationMode[rounding.upper()])
    for layout, expected in (("linear", scales), ("128x4", to_blocked(scales))):
        options = {"dtype": element, "scale_rounding": rounding, "scale_layout": layout}
        along = ops.quantize(x.to(device), Scheme(**MX, **options))
        assert_same_bytes(along.codes, codes)
        assert_same_bytes(along.scales, expected)
        down = ops.quantize(
            x.T.contiguous().to(device), Scheme(group=(32, 1), scale="e8m0", **options)
        )
        assert down.codes.shape == (224, rows)
        assert down.codes.T.is_contiguous()
        assert_same_bytes(down.codes.T, codes)
        assert_same_bytes(down.scales, expected)


@pytest.mark.parametrize(
    ("element", "theirs"),
    [
        ("e4m3", ml_dtypes.float8_e4m3fn),
        ("e5m2", ml_dtypes.float8_e5m2),
        ("e4m3fnuz", ml_dtypes.float8_e4m3fnuz),
    ],
)
def test_casts_equal_ml_dtypes(element, theirs, every_device):
    x = every_finite(torch.bfloat16)
    x = x[x.abs() <= float(ml_dtypes.finfo(theirs).max)]
    expected = x.float().numpy().astype(theirs)
    result = ops.quantize(x.to(every_device), Scheme(dtype=element, scale_from=1.0))
    assert_same_bytes(result.codes, torch.from_numpy(expected.view("uint8")))
    decoded = ops.dequantize(result, torch.float32).values
    assert_same_bytes(decoded, torch.from_numpy(expected.astype("float32")))


def test_mxfp4_equals_torchao(device):
    from torchao.prototype.mx_formats.config import ScaleCalculationMode
    from torchao.prototype.mx_formats.mx_tensor import to_mx

    x = weights(333, 224) * 2.0 ** torch.arange(-14, 14).repeat_interleave(8).bfloat16()
    for rounding in ("even", "floor", "rceil"):
        scales, codes = to_mx(x, torch.float4_e2m1fn_x2, 32, ScaleCalculationMode[rounding.upper()])
        ours = ops.quantize(x.to(device), Scheme(**FP4, **MX, scale_rounding=rounding))
        assert_same_bytes(ours.scales, scales, rounding)
        assert_same_bytes(ours.codes, codes, rounding)


@pytest.mark.parametrize("seed", range(4))
def test_nvfp4_equals_torchao_but_for_exact_ties(seed, device):
    """It divides in another order than ModelOpt, so the two part where a quotient is a tie."""
    from torchao.prototype.mx_formats import nvfp4_tensor as theirs

    x = weights(333, 224, seed=seed)
    global_scale = theirs.per_tensor_amax_to_scale(x.abs().max().float())
    scales, codes = theirs.nvfp4_quantize(x, 16, global_scale)
    ours = ops.quantize(x.to(device), Scheme(**NVFP4))
    assert_same_bytes(ours.global_scale, global_scale)
    assert_same_bytes(ours.scales, scales)
    format = ours.scheme.format
    differ = reference.code_values(ours.codes.cpu(), format) != reference.code_values(codes, format)
    quotients = x.abs() / reference.scale_of_each(scales, global_scale, format, *x.shape)
    ties = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5])
    assert ((quotients[differ][:, None] / ties - 1).abs().amin(1) < 2**-22).all()
    assert differ.float().mean() < 0.003


def test_e2m1_casts_equal_ml_dtypes(every_device):
    x = every_finite(torch.bfloat16)
    x = x[x.abs() <= 6]
    expected = x.float().numpy().astype(ml_dtypes.float4_e2m1fn)
    scheme = Scheme(**FP4, group=(1, 16), scale_from=1.0)
    result = ops.quantize(x.to(every_device), scheme)
    nibbles = torch.from_numpy(expected.view("uint8"))
    assert_same_bytes(result.codes, nibbles[0::2] + 16 * nibbles[1::2])
    decoded = ops.dequantize(ops.Quantized(result.codes, result.scales, scheme), torch.float32)
    assert_same_bytes(decoded.values, torch.from_numpy(expected.astype("float32")))


def test_a_search_cuts_the_squared_error_by_a_quarter(device):
    x = weights(256, 1024).to(device)
    plain, searched = (
        ops.quantize(x, scheme, measure=True).status.read().noise
        for scheme in (Scheme(**NVFP4), "nvfp4")
    )
    assert searched < 0.75 * plain


def test_no_nvfp4_scale_is_one_that_marlin_takes_for_zero(device):
    x = awkward(130, 256, torch.bfloat16).to(device)
    for scheme in (Scheme(**NVFP4), "nvfp4"):
        assert ops.quantize(x, scheme).scales.float().min() == 2.0**-6
        assert ops.quantize(0 * x, scheme).global_scale == 1


def test_the_8x4_layout_follows_flashinfers_formula(device):
    x = awkward(21, 160, torch.bfloat16).to(device)
    linear = ops.quantize(x, Scheme(**MX, alignment=64)).scales.view(torch.uint8).cpu()
    expected = torch.zeros(32 * 2 * 3, dtype=torch.uint8)
    for r in range(21):
        for c in range(6):
            expected[32 * (2 * (r // 8) + c // 4) + 4 * (r % 8) + c % 4] = linear[r, c]
    result = ops.quantize(x, Scheme(**MX, alignment=64, scale_layout="8x4"))
    assert_same_bytes(result.scales, expected)
    assert result.codes.shape == (21, 192)
    assert not result.codes.view(torch.uint8)[:, 160:].any()
    assert not linear[:, 5].any()
    assert ops.dequantize(result).values.shape == (21, 160)


@pytest.mark.parametrize("shape", [(256, 512), (130, 257), (2, 40, 96)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_both_directions_at_once(shape, dtype, device):
    x = weights(*shape, dtype=dtype).to(device)
    options = {"scale": "e8m0", "scale_layout": "128x4", "alignment": 64}
    both = ops.quantize(x, Scheme(group=(1, 32), also_columnwise=True, **options), measure=True)
    for result, group in ((both, (1, 32)), (both.columnwise, (32, 1))):
        alone = ops.quantize(x, Scheme(group=group, **options), measure=True)
        assert_same_result(result, alone)
        assert result.status.read().sqnr == pytest.approx(alone.status.read().sqnr, abs=1e-3)


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_strided_and_unaligned_input(scheme, device):
    x = weights(96, 160).to(device)
    expected = ops.quantize(x, scheme)
    shifted = torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape)
    for twin in (x.T.contiguous().T, x.repeat_interleave(2, 1)[:, ::2], shifted):
        assert_same_result(ops.quantize(twin, scheme), expected)


@pytest.mark.parametrize("scheme", [*SCHEMES, Scheme(group="column", scale="e8m0")], ids=str)
@pytest.mark.parametrize("rows", [5, 32, 128])
def test_more_dimensions_are_a_stack_of_matrices(scheme, rows, device):
    x = weights(2, 3, rows, 72).to(device)
    stacked = ops.quantize(x, scheme)
    decoded = ops.dequantize(stacked).values
    for i, j in ((0, 0), (0, 2), (1, 1)):
        single = ops.quantize(x[i, j], scheme)
        assert_same_bytes(stacked.codes[i, j], single.codes)
        assert_same_bytes(stacked.scales[i, j], single.scales)
        assert_same_bytes(decoded[i, j], ops.dequantize(single).values)


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
@pytest.mark.parametrize("shape", [(), (40,), (0, 32), (4, 0), (0, 4, 32)])
def test_vectors_scalars_and_empty_tensors(scheme, shape, device):
    x = weights(*shape).to(device)
    values, status = ops.fake_quantize(x, scheme)
    status.check()
    assert values.shape == shape
    assert (values.float() - x).norm() <= 0.25 * x.float().norm()


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_scales_alone_then_given_scales_then_fake(scheme, device):
    x = awkward(130, 257, torch.float16).to(device)
    whole = ops.quantize(x, scheme)
    scales = ops.compute_scales(x, scheme).values
    given = ops.quantize(x, scheme, scales=scales, global_scale=whole.global_scale)
    assert_same_result(given, whole)
    assert_same_bytes(scales, whole.scales)
    assert_same_bytes(ops.fake_quantize(x, scheme).values, ops.dequantize(whole).values)


def test_int8_with_a_given_scale_ties_and_bounds(device):
    x = torch.tensor([0.25, 0.75, 1.25, -0.25, -1.25, 90, -90], device=device)
    even = Scheme(dtype="int8", scale_from=0.5)
    away = Scheme(dtype="int8", scale_from=0.5, ties="away", bounds=(-128, 100))
    assert ops.quantize(x, even).codes.tolist() == [0, 2, 2, 0, -2, 127, -127]
    assert ops.quantize(x, away).codes.tolist() == [1, 2, 3, -1, -3, 100, -128]


def test_smoothing_is_applied_and_undone(device):
    x = weights(3, 37, 50).to(device)
    shift, smooth = weights(50, seed=1).to(device), 1 + weights(50, seed=2).abs().to(device) * 99
    result = ops.quantize(x, "int8", smoothing=(shift, smooth))
    plain = ops.quantize((x.float() + shift.float()) * smooth.float(), "int8")
    assert_same_result(result, plain)
    undone = ops.dequantize(plain).values / smooth.float() - shift.float()
    assert_same_bytes(ops.dequantize(result).values, undone.bfloat16())


def test_arguments_that_kernels_could_not_read_safely_are_refused():
    x = weights(4, 64)
    for call, message in (
        (lambda: ops.quantize(x.double()), "bfloat16, float16 or float32"),
        (lambda: ops.quantize(x, scales=torch.ones(3, 1)), "must be 4 values"),
        (lambda: ops.quantize(x, scales=torch.ones(4, 1).half()), "float32"),
        (lambda: ops.quantize(x, Scheme(group=(1, 32)), scales=torch.ones(2, 4)), "shape"),
        (lambda: ops.quantize(x, smoothing=(torch.ones(4), torch.ones(4))), "64 values"),
        (lambda: ops.quantize(x, global_scale=torch.ones(())), "no other has one"),
        (lambda: ops.quantize(x, "nvfp4", global_scale=torch.ones(2)), "must be 1 values"),
        (lambda: ops.quantize(x, "nvfp4", global_scale=torch.zeros(())).status.check(), "zero"),
        (lambda: ops.quantize(x, "nvfp4", scales=ops.quantize(x, "nvfp4").scales), "global_scale"),
        (lambda: ops.quantize(x.to("meta")), "CPU or a CUDA device"),
        (lambda: ops.quantize(x, Scheme(scale_from="s.safetensors")), "reads no files"),
        (lambda: ops.quantize(x, scales=torch.zeros(4, 1)).status.check(), "scale that is zero"),
    ):
        with pytest.raises(InputError, match=message):
            call()
    assert Scheme(group=[1, 32]) == Scheme(group=(1, 32))
    with pytest.raises(ValueError, match="dtype must be one of"):
        Scheme(dtype="fp8")


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_calls_use_the_current_stream_and_never_wait(scheme):
    """A CUDA graph captures only its own stream, and refuses any synchronization."""
    x = torch.zeros(256, 512, dtype=torch.bfloat16, device="cuda")
    ops.fake_quantize(x, scheme)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        values, status = ops.fake_quantize(x, scheme)
    x[0, 0] = torch.nan
    graph.replay()
    assert status.flags
    x.copy_(weights(256, 512))
    graph.replay()
    status.check()
    assert_same_bytes(values, ops.fake_quantize(x.cpu(), scheme).values)


@pytest.mark.gpu
def test_contiguous_input_is_not_copied():
    x = weights(2048, 2048).cuda()
    for scheme in SCHEMES[:5] + SCHEMES[10:14]:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        ops.quantize(x, scheme)
        assert torch.cuda.max_memory_allocated() - before < 0.6 * x.nbytes


def test_a_lazily_negated_tensor_keeps_its_sign(device):
    x = weights(4, 64).to(device)
    assert_same_result(ops.quantize(torch._neg_view(x)), ops.quantize(-x))


def test_a_sparse_tensor_is_refused():
    with pytest.raises(InputError, match="must be dense"):
        ops.quantize(weights(4, 64).to_sparse())


@pytest.mark.parametrize(("rounding", "expected"), [("rceil", 0.5), ("floor", 0.25)])
def test_a_given_scale_is_rounded_as_the_manual_says(rounding, expected):
    scheme = Scheme(scale="pow2", scale_rounding=rounding, scale_from=0.3)
    assert ops.quantize(weights(1, 8), scheme).scales.item() == expected
    manual = " ".join((Path(__file__).parents[1] / "docs/recipes.md").read_text().split())
    assert "A given scale is rounded up to its stored type, or down under `floor`." in manual


@pytest.mark.gpu
def test_smoothing_of_more_than_2_to_the_31_elements():
    x = torch.empty(65537, 32768, dtype=torch.bfloat16, device="cuda").normal_()
    smoothing = weights(32768).cuda(), 1 + weights(32768, seed=1).abs().cuda()
    values, status = ops.fake_quantize(x, "int8", smoothing=smoothing)
    status.check()
    assert_same_bytes(values[-3:], ops.fake_quantize(x[-3:], "int8", smoothing=smoothing).values)
