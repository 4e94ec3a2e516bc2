"""The pipeline against the reference: quantize, dequantize, requantize and verify."""

import re
import shutil
import threading
import time
import zlib

import msgspec
import pytest
import torch
from checkpoints import (
    DOWN,
    LLAMA,
    MOE,
    STACKED,
    UP,
    K,
    Q,
    V,
    load,
    model_tensors,
    quantization_config,
    random_tensors,
    read_json,
    recipe_file,
    save,
    snapshot,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file
from tensors import assert_same_bytes, awkward, raw, weights
from test_kernels import SCHEMES, schemes, schemes_of_4_bits

import fp8conv
from fp8conv import InputError, ops
from fp8conv.dialects import TARGETS
from fp8conv.formats import reference
from fp8conv.formats.format import FP8_PER_TENSOR
from fp8conv.formats.method import Method
from fp8conv.recipes.recipe import built_in_recipes, load_recipe
from fp8conv.recipes.scheme import Scheme

ENGINE_RECIPES = [
    name
    for name in built_in_recipes()
    if not name.startswith(("comfyui", "diffusers")) and "fp4" not in name
]
EVERYTHING = [{"match": "**"}]


def raw_recipe(folder, scheme, **fields):
    scheme = scheme if isinstance(scheme, dict) else msgspec.to_builtins(scheme)
    return recipe_file(folder, target="raw", scheme=scheme, rules=EVERYTHING, **fields)


def assert_verifies(path, source, device="cpu"):
    verdict = fp8conv.verify(path, source, device=device)
    assert verdict.ok, verdict.problems
    return verdict


def check_round_trip(folder, tensors, scheme, device, shards=1, **options):
    """Every output byte is what `ops` gives, which test_kernels.py holds to the reference."""
    source, out, back = save(folder / "in", tensors, None, shards), folder / "out", folder / "back"
    summary = fp8conv.quantize(
        source, out, raw_recipe(folder, scheme), device=device, sync=False, **options
    )
    fp8conv.dequantize(out, back, "f32", device=device, sync=False)
    written, decoded = load(out), load(back)
    verdict = assert_verifies(out, source, device)
    assert decoded.keys() == tensors.keys()
    for name, x in tensors.items():
        if x.dim() < 2:
            assert_same_bytes(written[name], x)
            continue
        expected = ops.quantize(x, scheme, measure=True)
        codes = expected.codes.mT if scheme.format.transposed else expected.codes
        assert written[name].shape == codes.shape
        assert_same_bytes(written[name], codes, name)
        assert_same_bytes(written[f"{name}_scale"], expected.scales, f"{name} scales")
        if scheme.format.global_scale:
            assert_same_bytes(written[f"{name}_scale_2"], expected.global_scale, name)
        assert_same_bytes(decoded[name], ops.dequantize(expected, torch.float32).values, name)
        report, error = expected.status.read(), summary.tensors[name].error
        assert (error.clipped, error.underflowed) == (report.clipped, report.underflowed)
        for figure in (error.sqnr, verdict.tensors[name].error.sqnr):
            assert figure == pytest.approx(report.sqnr, abs=0.02)
    assert_verifies(back, out, device)


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_every_scheme_in_stripes(tmp_path, scheme, device, small_stripes):
    tensors = {
        "a.weight": awkward(576, 256, torch.bfloat16),
        "b.weight": awkward(130, 257, torch.float16),
        "c.weight": weights(1, 1, dtype=torch.float32),
        "zeros.weight": torch.zeros(256, 256),
        "stack.weight": weights(3, 150, 70),
        "bias": weights(7),
    }
    check_round_trip(tmp_path, tensors, scheme, device, workers=3)


SHAPES = st.lists(st.integers(1, 200), min_size=0, max_size=2) | st.tuples(
    st.integers(1, 3), st.integers(1, 70), st.integers(1, 70)
)


@settings(max_examples=60)
@given(
    st.lists(SHAPES, max_size=5),
    schemes() | schemes_of_4_bits(),
    st.integers(1, 3),
    st.integers(1, 60_000),
    st.integers(1, 5),
)
def test_random_checkpoints_recipes_and_shardings(
    tmp_path_factory, device, small_stripes, shapes, scheme, shards, size, workers
):
    tensors = random_tensors(
        {f"é{i}.weight": s for i, s in enumerate([*shapes, (33, 65), (), (2,)])}
    )
    folder = tmp_path_factory.mktemp("random")
    check_round_trip(folder, tensors, scheme, device, shards, max_shard_size=size, workers=workers)


@pytest.mark.parametrize("recipe", ENGINE_RECIPES)
def test_built_in_recipes_write_the_references_bytes(tmp_path, recipe, device, small_stripes):
    tensors, scheme = model_tensors(), load_recipe(recipe, TARGETS).scheme
    summary = fp8conv.quantize(
        save(tmp_path / "in", shards=3), tmp_path / "out", recipe, device=device
    )
    written = load(tmp_path / "out")
    assert summary.device.startswith(device)
    assert (summary.quantized, summary.kept) == (14, 7)
    for name, x in tensors.items():
        if "_proj" not in name:
            assert_same_bytes(written.pop(name), x, name)
        elif "down" in name or scheme.group != "tensor":  # The others share their scales.
            codes, scales, _ = reference.quantize(x, scheme.format, scheme.method)
            if recipe == "int8-weight-only":
                assert written[f"{name}_shape"].tolist() == list(x.shape)
                assert_same_bytes(
                    written[f"{name}_packed"], (codes.int() + 128).byte().view(torch.int32)
                )
            else:
                assert_same_bytes(written[name], codes, name)
            stored = written[f"{name}_scale" + "_inv" * ("block" in recipe)]
            assert_same_bytes(stored, reference.lay_out(scales, scheme.format), name)
    assert_verifies(tmp_path / "out", tmp_path / "in", device)


@pytest.mark.parametrize(
    ("recipe", "leaf", "dtype", "shape"),
    [
        ("fp8-channel", "weight_scale", torch.float32, (256, 1)),
        ("fp8-tensor", "weight_scale", torch.float32, (1,)),
        ("fp8-block", "weight_scale_inv", torch.float32, (2, 3)),
        ("fp8-block-ue8m0", "weight_scale_inv", torch.float32, (2, 3)),
        ("mxfp8", "weight_scale", torch.uint8, (256, 12)),
        ("int8", "weight_scale", torch.float32, (256, 1)),
        ("comfyui-fp8", "weight_scale", torch.float32, ()),
        ("comfyui-mxfp8", "weight_scale", torch.uint8, (256, 12)),
    ],
)
@pytest.mark.parametrize("source_dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_scales_follow_the_target_not_the_source(
    tmp_path, recipe, leaf, dtype, shape, source_dtype
):
    out = tmp_path / ("out.safetensors" if "comfyui" in recipe else "out")
    fp8conv.quantize(
        save(tmp_path / "in", {DOWN: weights(256, 384, dtype=source_dtype)}), out, recipe
    )
    scales = load(out)[DOWN.replace("weight", leaf)]
    assert (scales.dtype, scales.shape) == (dtype, shape)


def test_ragged_shapes_keep_their_size_under_raw(tmp_path):
    shapes = {"a.weight": (576, 256), "b.weight": (130, 257), "c.weight": (1, 1)}
    source = save(tmp_path / "in", random_tensors(shapes), None)
    fp8conv.quantize(source, tmp_path / "out", raw_recipe(tmp_path, {"group": "128x128"}))
    written = {name: tuple(x.shape) for name, x in load(tmp_path / "out").items()}
    grids = {"a.weight_scale": (5, 2), "b.weight_scale": (2, 3), "c.weight_scale": (1, 1)}
    assert written == shapes | grids


@pytest.mark.parametrize("config", [LLAMA, MOE, STACKED], ids=["dense", "experts", "stacked"])
def test_fused_layers_share_one_scale_across_shards(tmp_path, config, device, small_stripes):
    tensors = model_tensors(config)
    source = save(tmp_path / "in", tensors, config, shards=4)
    fp8conv.quantize(source, tmp_path / "out", "fp8-tensor", max_shard_size=50_000, device=device)
    written = load(tmp_path / "out")
    others = (
        ("layers.1.mlp.gate_proj", "layers.1.mlp.up_proj")
        if config is LLAMA
        else ("layers.1.mlp.experts",)
    )
    for marks in ((Q, K, V), others):
        amax = max(x.float().abs().max() for n, x in tensors.items() if any(m in n for m in marks))
        names = [n for n in written if n.endswith("weight") and any(m in n for m in marks)]
        assert {written[f"{name}_scale"].item() for name in names} == {(amax / 448).item()}
    codes, *_ = reference.quantize(
        tensors[K], FP8_PER_TENSOR, Method(), written[f"{K}_scale"][None]
    )
    assert_same_bytes(written[K], codes)
    assert_verifies(tmp_path / "out", source, device)


@pytest.mark.parametrize("recipe", ["fp8-channel", "fp8-block", "mxfp8", "int8-weight-only"])
@pytest.mark.parametrize("form", ["transposed", "rows"])
@pytest.mark.parametrize("striped", [False, True])
def test_stacked_experts_become_single_ones(tmp_path, recipe, form, striped, device, request):
    """gate_up is square here, so its shape alone does not tell its orientation."""
    if striped:
        request.getfixturevalue("small_stripes")
    stacked, singles = model_tensors(STACKED), {}
    for name, x in stacked.items():
        if x.dim() < 3:
            singles[name] = x
            continue
        leaves = ["gate_proj", "up_proj"] if "gate_up" in name else ["down_proj"]
        for expert, matrix in enumerate(x.mT):
            for leaf, part in zip(leaves, matrix.chunk(len(leaves)), strict=True):
                singles[f"{name.rpartition('.')[0]}.{expert}.{leaf}.weight"] = part.contiguous()
    given_form = {
        n: x.mT.contiguous() if x.dim() == 3 and form == "rows" else x for n, x in stacked.items()
    }
    config = STACKED | {"model_type": "qwen3_vl_moe"} if form == "rows" else STACKED
    for name, tensors in (("stacked", given_form), ("singles", singles)):
        fp8conv.quantize(
            save(tmp_path / name, tensors, config), tmp_path / f"{name}8", recipe, device=device
        )
    written, expected = load(tmp_path / "stacked8"), load(tmp_path / "singles8")
    assert written.keys() == expected.keys()
    for name in written:
        assert_same_bytes(written[name], expected[name], name)
    assert_verifies(tmp_path / "stacked8", tmp_path / "stacked", device)

    fp8conv.dequantize(tmp_path / "stacked8", tmp_path / "back", device=device)
    back = load(tmp_path / "back")
    assert back.keys() == stacked.keys()
    for name, x in given_form.items():
        assert (back[name].float() - x).norm() <= 0.03 * x.float().norm(), name
    assert_verifies(tmp_path / "back", tmp_path / "stacked8", device)


@pytest.mark.parametrize("config", [LLAMA, STACKED], ids=["dense", "stacked"])
@pytest.mark.parametrize("group", ["row", "tensor", [128, 128], [1, 32]], ids=str)
def test_fake_output_equals_the_real_one_dequantized(
    tmp_path, config, group, device, small_stripes
):
    source = save(tmp_path / "in", config=config)
    scheme = {"group": group, "scale": "e8m0" if group == [1, 32] else "f32"}
    for output in ("fake", "quantized"):
        fp8conv.quantize(
            source,
            tmp_path / output,
            recipe_file(tmp_path, scheme=scheme, output=output),
            device=device,
        )
    fp8conv.dequantize(tmp_path / "quantized", tmp_path / "back", device=device)
    fake, back = load(tmp_path / "fake"), load(tmp_path / "back")
    assert fake.keys() == back.keys()
    for name in fake:
        assert_same_bytes(fake[name], back[name], name)
    assert read_json(tmp_path / "fake/config.json") == config
    assert_verifies(tmp_path / "fake", source, device)


@pytest.mark.parametrize(
    "scheme", [{"group": "column"}, {"group": "1x32", "scale": "e8m0"}, {"scale": "bf16"}], ids=str
)
def test_scales_alone_can_be_given_back(tmp_path, scheme, device, small_stripes):
    source = save(tmp_path / "in")
    fp8conv.quantize(
        source,
        tmp_path / "s.safetensors",
        raw_recipe(tmp_path, scheme, output="scales"),
        device=device,
    )
    assert all(name.endswith(".weight_scale") for name in load(tmp_path / "s.safetensors"))
    assert_verifies(tmp_path / "s.safetensors", source)
    for name, extra in (("computed", {}), ("given", {"scale_from": "s.safetensors"})):
        fp8conv.quantize(
            source, tmp_path / name, raw_recipe(tmp_path, scheme | extra), device=device
        )
    assert snapshot(tmp_path / "given") == snapshot(tmp_path / "computed")
    assert str(tmp_path) not in (tmp_path / "given/fp8conv-manifest.json").read_text()


@pytest.mark.parametrize("group", ["tensor", "row"])
@pytest.mark.parametrize("scale_from", [None, 0.002])
def test_smoothed_int8_is_stored_and_undone(tmp_path, group, scale_from, device, small_stripes):
    x, shift, smooth = weights(90, 100), weights(100, seed=1), 1 + 50 * weights(100, seed=2).abs()
    save_file({"m.shift": shift, "m.smooth": smooth}, tmp_path / "v.safetensors")
    fields = {
        "dtype": "int8",
        "group": group,
        "scale_from": scale_from,
        "ties": "away",
        "bounds": (-128, 127),
    }
    recipe = raw_recipe(tmp_path, fields | {"smoothing": "v.safetensors"})
    fp8conv.quantize(
        save(tmp_path / "in", {"m.weight": x}, None), tmp_path / "out", recipe, device=device
    )
    fp8conv.dequantize(tmp_path / "out", tmp_path / "back", device=device)
    expected, written = (
        ops.quantize(x, Scheme(**fields), smoothing=(shift, smooth)),
        load(tmp_path / "out"),
    )
    assert_same_bytes(written["m.weight"], expected.codes)
    assert_same_bytes(written["m.smooth"], smooth.float())
    assert load(tmp_path / "back").keys() == {"m.weight"}
    assert_same_bytes(load(tmp_path / "back")["m.weight"], ops.dequantize(expected).values)
    assert_verifies(tmp_path / "out", tmp_path / "in", device)


@pytest.mark.parametrize("rows", [40, 700])
def test_both_mx_directions_in_one_checkpoint(tmp_path, rows, device, small_stripes):
    x, scheme = (
        weights(rows, 130),
        Scheme(group=(1, 32), scale="e8m0", scale_layout="128x4", also_columnwise=True),
    )
    source = save(tmp_path / "in", {"m.weight": x}, None)
    summary = fp8conv.quantize(
        source, tmp_path / "out", raw_recipe(tmp_path, scheme), device=device
    )
    written, expected = load(tmp_path / "out"), ops.quantize(x, scheme)
    assert_same_bytes(written["m.weight"], expected.codes)
    assert_same_bytes(written["m.weight_columnwise"], expected.columnwise.codes.T)
    assert_same_bytes(written["m.weight_columnwise_scale"], expected.columnwise.scales)
    assert summary.tensors["m.weight"].source_crc32 == zlib.crc32(raw(x).numpy())
    assert_verifies(tmp_path / "out", source, device)
    fp8conv.dequantize(tmp_path / "out", tmp_path / "back")
    assert load(tmp_path / "back").keys() == {"m.weight"}


@pytest.mark.parametrize("first", ["fp8-block", "fp8-tensor", "int8-weight-only", "mxfp8-swizzled"])
@pytest.mark.parametrize("second", ["int8", "mxfp8", "fp8-tensor"])
def test_requantizing_equals_quantizing_the_decoded_source(
    tmp_path, first, second, device, small_stripes
):
    fp8conv.quantize(save(tmp_path / "in"), tmp_path / "first", first)
    fp8conv.dequantize(tmp_path / "first", tmp_path / "f32", "f32")
    summary = fp8conv.quantize(tmp_path / "first", tmp_path / "direct", second, device=device)
    fp8conv.quantize(tmp_path / "f32", tmp_path / "stepwise", second)
    assert (
        snapshot(tmp_path / "direct")["model.safetensors"]
        == snapshot(tmp_path / "stepwise")["model.safetensors"]
    )
    assert quantization_config(tmp_path / "direct") == quantization_config(tmp_path / "stepwise")
    assert "measured against the decoded source" in summary.notes[0]
    assert_verifies(tmp_path / "direct", tmp_path / "first", device)


def test_a_kept_layer_of_a_quantized_source_is_decoded_and_listed(tmp_path):
    fp8conv.quantize(save(tmp_path / "in"), tmp_path / "first", "fp8-block")
    fp8conv.dequantize(tmp_path / "first", tmp_path / "back")
    recipe = recipe_file(tmp_path, rules=[{"match": "**.down_proj", "keep": True}])
    fp8conv.quantize(tmp_path / "first", tmp_path / "out", recipe)
    written = load(tmp_path / "out")
    assert_same_bytes(written[DOWN], load(tmp_path / "back")[DOWN])
    assert not [name for name in written if name.startswith(f"{DOWN}_")]
    assert DOWN.removesuffix(".weight") in quantization_config(tmp_path / "out")["ignore"]
    assert_verifies(tmp_path / "out", tmp_path / "first")


def test_fnuz_converted_twice_keeps_its_values(tmp_path):
    recipe = raw_recipe(tmp_path, {"dtype": "e4m3fnuz"})
    fp8conv.quantize(save(tmp_path / "in"), tmp_path / "once", recipe)
    fp8conv.quantize(tmp_path / "once", tmp_path / "twice", recipe)
    once, twice = load(tmp_path / "once"), load(tmp_path / "twice")
    assert once[UP].dtype == torch.float8_e4m3fnuz
    assert_same_bytes(twice[UP], once[UP])
    torch.testing.assert_close(twice[f"{UP}_scale"], once[f"{UP}_scale"], rtol=2e-7, atol=0)


@pytest.mark.parametrize("recipe", ["fp8-channel", "fp8-tensor", "fp8-block", "mxfp8"])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_nan_or_inf_is_an_error_naming_the_tensor(tmp_path, recipe, bad, device):
    tensors = model_tensors()
    tensors[V][-1, -1] = bad
    with pytest.raises(InputError, match=f"{V} holds NaN or Inf"):
        fp8conv.quantize(save(tmp_path / "in", tensors), tmp_path / "out", recipe, device=device)
    assert not (tmp_path / "out").exists()


def test_a_value_that_overflows_f16_is_an_error(tmp_path, device):
    tensors = model_tensors()
    tensors[UP][3, 3] = 70000
    fp8conv.quantize(save(tmp_path / "in", tensors), tmp_path / "out")
    with pytest.raises(InputError, match=f"{UP} .* overflows its type; use a wider dtype"):
        fp8conv.dequantize(tmp_path / "out", tmp_path / "back", "f16", device=device)
    assert not (tmp_path / "back").exists()


@pytest.mark.parametrize("is_cut", [False, True])
def test_the_manifests_checksums_are_plain_crc32(tmp_path, request, device, is_cut):
    if is_cut:
        request.getfixturevalue("small_stripes")
    source, out = save(tmp_path / "in"), tmp_path / "out"
    fp8conv.quantize(source, out, "mxfp8", max_shard_size="300kB", device=device)
    manifest, written, originals = read_json(out / "fp8conv-manifest.json"), load(out), load(source)
    files = {
        name: {"size": len(data), "crc32": zlib.crc32(data)} for name, data in snapshot(out).items()
    }
    assert manifest["files"] == files
    index = read_json(out / "model.safetensors.index.json")
    assert index["metadata"]["total_size"] == sum(x.nbytes for x in written.values())
    for name, entry in manifest["tensors"].items():
        assert entry["source_crc32"] == zlib.crc32(raw(originals[name]).numpy())
        for part, stored in entry["stored"].items():
            assert stored["crc32"] == zlib.crc32(raw(written.pop(part)).numpy())
            assert index["weight_map"][part] == stored["file"]
    assert not written
    assert manifest["schemes"]["e4m3 1x32 e8m0"]["scale_rounding"] == "rceil"


@pytest.mark.parametrize("recipe", ["fp8-channel", "fp8-tensor", "mxfp8", "int8"])
def test_real_weights_give_the_same_bytes_on_any_device_and_workers(
    tmp_path, smollm, recipe, device
):
    fp8conv.quantize(smollm, tmp_path / "one", recipe, device="cpu", workers=1, sync=False)
    for devices in ["cuda", "cuda:0,0"] if device == "cuda" else ["cpu"]:
        summary = fp8conv.quantize(
            smollm, tmp_path / "many", recipe, device=devices, workers=7, sync=False
        )
        assert summary.device.startswith(devices)
        assert snapshot(tmp_path / "many") == snapshot(tmp_path / "one")
        shutil.rmtree(tmp_path / "many")


@pytest.mark.gpu
def test_auto_takes_the_gpu_only_for_a_large_job(tmp_path, monkeypatch):
    source = save(tmp_path / "in")
    assert "would not repay its start" in fp8conv.quantize(source, tmp_path / "small").device
    monkeypatch.setattr("fp8conv.runtime.devices.GPU_PAYS_FROM", 1)
    assert fp8conv.quantize(source, tmp_path / "large").device.startswith("cuda:0 (")
    with pytest.raises(fp8conv.MachineError, match="there is no cuda:99"):
        fp8conv.quantize(source, tmp_path / "none", device="cuda:99")


@pytest.mark.gpu
def test_the_cpu_works_while_the_gpu_starts(tmp_path, monkeypatch, small_stripes):
    """The GPU is held back until the CPU has done a part, and must then do the rest."""
    from fp8conv.runtime import devices, lanes

    source, kinds, half_done = save(tmp_path / "in"), [], threading.Event()
    fp8conv.quantize(source, tmp_path / "cpu", device="cpu")
    start, fresh_lane = fp8conv._native.cuda_start, lanes.Worker.fresh_lane

    def watched(worker, on_cpu):
        if len(kinds) == 100:
            half_done.set()
            time.sleep(2)
        kinds.append(type(lane := fresh_lane(worker, on_cpu)))
        return lane

    monkeypatch.setattr(devices, "CPU_BEGINS_FROM", 1)
    monkeypatch.setattr(fp8conv._native, "cuda_start", lambda gpu: half_done.wait() and start(gpu))
    monkeypatch.setattr(lanes.Worker, "fresh_lane", watched)
    summary = fp8conv.quantize(source, tmp_path / "both", device="cuda", workers=1)
    assert set(kinds[:100]) == {lanes.Lane} and lanes.CudaLane in kinds[100:]
    assert summary.device.startswith("cuda:0 (")
    assert snapshot(tmp_path / "both") == snapshot(tmp_path / "cpu")


def test_the_summary_does_not_name_a_gpu_that_started_too_late(tmp_path, monkeypatch):
    done = threading.Event()
    monkeypatch.setattr("fp8conv.runtime.devices.CPU_BEGINS_FROM", 1)
    monkeypatch.setattr(fp8conv._native, "cuda_device_count", lambda: 1)
    monkeypatch.setattr(fp8conv._native, "cuda_start", lambda gpu: done.wait(60))

    def progress(bytes_done, total):
        if bytes_done == total:
            done.set()

    source = save(tmp_path / "in")
    summary = fp8conv.quantize(source, tmp_path / "out", device="cuda", progress=progress)
    assert re.fullmatch(r"cpu \(\w+; it was done before the GPU had started\)", summary.device)


def test_the_summary_names_a_gpu_that_ran_only_the_model():
    from fp8conv.commands.results import devices_used

    cpu, gpu = "cpu (avx2; on 2 cores, a GPU would not repay its start)", "cuda:0 (H100)"
    assert devices_used(gpu, cpu) == "cuda:0 (H100) for the model, and cpu for the files"
    assert (
        devices_used(gpu, gpu) == gpu and devices_used("cpu", cpu) == devices_used(None, cpu) == cpu
    )


def test_a_dry_run_to_one_file_lists_every_tensor(tmp_path):
    arguments = save(tmp_path / "in"), tmp_path / "out.safetensors", "mxfp8-swizzled"
    planned = fp8conv.quantize(*arguments, dry_run=True)
    assert list(planned.tensors) == list(fp8conv.quantize(*arguments).tensors) != []


@pytest.mark.parametrize("recipe", ["fp8-block", "mxfp8", "int8-weight-only", "fp8-tensor"])
def test_a_dry_run_of_many_experts_foresees_the_manifest(tmp_path, recipe):
    source, options = save(tmp_path / "in", config=MOE), {"max_shard_size": "150kB"}
    planned = fp8conv.quantize(source, tmp_path / "out", recipe, dry_run=True, **options)
    written = fp8conv.quantize(source, tmp_path / "out", recipe, **options)

    def outline(summary):
        return (
            summary.output_bytes,
            summary.quantized,
            [
                (
                    name,
                    e.shape,
                    e.scheme,
                    e.source,
                    [(n, t.file, t.dtype, t.shape) for n, t in e.stored.items()],
                )
                for name, e in summary.tensors.items()
            ],
        )

    assert outline(planned) == outline(written)


@pytest.mark.parametrize("dry_run", [False, True])
def test_a_later_experts_name_cannot_clash_unseen(tmp_path, dry_run):
    stray = {"model.layers.0.mlp.experts.2.up_proj.weight_packed": torch.ones(1)}
    source = save(tmp_path / "in", model_tensors(MOE) | stray, MOE)
    with pytest.raises(InputError, match=r"two tensors named .*experts\.2\.up_proj\.weight_packed"):
        fp8conv.quantize(source, tmp_path / "out", "mxfp4", dry_run=dry_run)


@pytest.mark.gpu
def test_a_gpu_out_of_memory_ends_with_the_cause(tmp_path, monkeypatch):
    allocate = fp8conv._native.cuda_allocate
    monkeypatch.setattr(
        fp8conv._native,
        "cuda_allocate",
        lambda size: allocate(1 << 42),
    )
    with pytest.raises(fp8conv.MachineError, match="the GPU failed: out of memory"):
        fp8conv.quantize(save(tmp_path / "in"), tmp_path / "out", device="cuda")
    assert not (tmp_path / "out").exists()
