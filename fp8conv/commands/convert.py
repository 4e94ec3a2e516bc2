"""quantize and dequantize. They make different plans, and write them in the same way."""

import math
import time
from collections.abc import Callable, Sequence
from typing import TypedDict, Unpack

from msgspec.structs import replace

from fp8conv.adapters.source import open_source
from fp8conv.checkpoint.side_files import Patterns
from fp8conv.checkpoint.source import Checkpoint
from fp8conv.commands.collector import paused_collector, running_collector
from fp8conv.commands.fitting import Fitting
from fp8conv.commands.reporting import with_report
from fp8conv.commands.results import Finding, Summary, devices_used, ranked
from fp8conv.dialects import TARGETS
from fp8conv.dialects.reading import Opened, read_sound_contents
from fp8conv.errors import CheckError, InputError, nearest, some
from fp8conv.manifest.recipes import recorded_scheme
from fp8conv.manifest.version1 import Manifest
from fp8conv.model import importing_torch
from fp8conv.model.text import TextFiles, TextOptions
from fp8conv.output.destination import Destination
from fp8conv.output.writing import Writing, require_usable
from fp8conv.plan.conversion import Conversion
from fp8conv.plan.dequantize import plan_dequantize
from fp8conv.plan.dry_run import take_entries
from fp8conv.plan.plan import Plan
from fp8conv.plan.quantize import plan_quantize
from fp8conv.recipes.recipe import (
    AUTO,
    DEFAULT_RECIPE,
    DIFFUSERS_RECIPE,
    Recipe,
    RecipeSource,
    load_recipe,
)
from fp8conv.runtime.executor import Progress
from fp8conv.runtime.opening import open_executor
from fp8conv.storage.locate import PathOrUrl, Place


class Options(TypedDict, total=False):
    """The options of both commands; each is the command-line option of that name."""

    device: str
    workers: int | None
    max_shard_size: int | str | None
    sync: bool  # False is --no-sync.
    overwrite: bool
    dry_run: bool
    revision: str | None
    ray: str | None
    include: Sequence[str]
    exclude: Sequence[str]
    progress: Progress | None  # It gets the source bytes done and their total, in each phase.


def quantize(
    source: PathOrUrl,
    destination: PathOrUrl,
    recipe: RecipeSource | None = None,
    *,
    target: str | None = None,
    adapter: PathOrUrl | None = None,
    fit: bool = False,
    card: bool = False,
    min_sqnr: float | None = None,
    text: TextFiles = None,
    tokens: int | None = None,
    seed: int = 0,
    report: PathOrUrl | None = None,
    **options: Unpack[Options],
) -> Summary:
    """Quantize a checkpoint by a built-in recipe, a YAML file or a dict. Raises an `Fp8convError`.

    The default recipe is `fp8-channel` or, for a diffusers model, `diffusers-fp8`.
    """
    loaded = _with_options(DEFAULT_RECIPE if recipe is None else recipe, target, fit)
    require_number(min_sqnr)
    data = TextOptions.checked(text, tokens, seed)
    if data != TextOptions() and not loaded.takes_text:
        raise InputError(
            "--text, --tokens and --seed are for --fit, and for recipes with activations: static "
            "or kv_cache: fp8"
        )
    device, progress = options.get("device", "auto"), options.get("progress")
    dry_run = options.get("dry_run", False)

    def plan(place: Destination) -> Plan:
        checkpoint, contents = opened = open_source(source, options.get("revision"), adapter)
        _require_apart(checkpoint, place)
        chosen, single_file = loaded, place.single_file is not None
        if recipe is None and target is None and checkpoint.diffusers_class:
            chosen = _with_options(DIFFUSERS_RECIPE, target, fit)
        # Planning first, without statistics, reports a wrong recipe before the model is run.
        conversion = plan_quantize(checkpoint, contents, chosen, single_file, dry_run=dry_run)
        first = _make_plan(opened, conversion, place, options, card)
        if chosen.fit or not chosen.needs_statistics or dry_run:
            return first
        with importing_torch():
            from fp8conv.model.statistics import measure_statistics

        require_usable(place)
        with running_collector():
            statistics = measure_statistics(checkpoint, contents, data, device, progress)
        return first.with_conversion(
            plan_quantize(checkpoint, contents, chosen, single_file, statistics)
        )

    fitting = Fitting(loaded, data, device, progress) if loaded.fit else None
    return with_report(
        lambda: _convert(destination, plan, min_sqnr, options, fitting),
        report,
        checkpoints=(source, destination, adapter),
    )


def _with_options(recipe: RecipeSource, target: str | None, fit: bool) -> Recipe:
    loaded = load_recipe(recipe, TARGETS)
    if target is not None:
        if target.lower() not in (AUTO, *TARGETS):
            raise InputError(
                f"there is no target '{target}'; use one of {nearest(target, TARGETS, 9)}"
            )
        loaded = replace(loaded, target=target.lower())
    if fit and not loaded.fit:
        loaded = replace(loaded, fit=True)
    loaded.require_can_fit()
    return loaded


def dequantize(
    source: PathOrUrl, destination: PathOrUrl, dtype: str = "bf16", **options: Unpack[Options]
) -> Summary:
    """Decode a quantized checkpoint to `bf16`, `f16` or `f32`. Raises an `Fp8convError`."""

    def plan(place: Destination) -> Plan:
        checkpoint = Checkpoint(source, options.get("revision"))
        _require_apart(checkpoint, place)
        opened = Opened(checkpoint, read_sound_contents(checkpoint))
        return _make_plan(opened, plan_dequantize(*opened, dtype.lower()), place, options)

    return _convert(destination, plan, None, options)


def require_number(min_sqnr: float | None) -> None:
    if min_sqnr is not None and math.isnan(min_sqnr):
        raise InputError("--min-sqnr must be a number of decibels, such as 30")


def _require_apart(source: Checkpoint, destination: Destination) -> None:
    written = Place(destination.store, destination.single_file or "")
    # Through links, a source's files can lie anywhere.
    read = [Place(file.store, file.name) for file in source.own_files()]
    read += [Place(source.store, name) for name in sorted(source.needed_files.names)]
    wholes = [Place(source.location.store, source.single_file or "")]
    wholes += [Place(source.adapter.store)] if source.adapter else []
    if any(map(written.lies_in, wholes)) or any(place.lies_in(written) for place in wholes + read):
        inputs = f"{source} (or its adapter)" if source.adapter else source
        raise InputError(
            f"{inputs} and {destination} are the same or lie one inside the other; choose a "
            "destination apart from the source"
        )


def _patterns(options: Options) -> Patterns:
    include, exclude = options.get("include") or (), options.get("exclude") or ()
    return Patterns(
        include=[include] if isinstance(include, str) else include,
        exclude=[exclude] if isinstance(exclude, str) else exclude,
    )


def _make_plan(
    source: Opened, conversion: Conversion, place: Destination, options: Options, card: bool = False
) -> Plan:
    shard_size = options.get("max_shard_size")
    return Plan(*source, conversion, place.single_file, shard_size, _patterns(options), card)


def _convert(
    destination: PathOrUrl,
    planner: Callable[[Destination], Plan],
    min_sqnr: float | None,
    options: Options,
    fitting: Fitting | None = None,
) -> Summary:
    if unknown := options.keys() - Options.__annotations__:
        raise TypeError(f"unexpected keyword argument {unknown.pop()!r}")
    start, place = time.monotonic(), Destination(destination, options.get("sync", True))
    if options.get("dry_run"):
        with paused_collector():
            return _dry_run(planner(place), place, start)

    device, workers, ray = options.get("device", "auto"), options.get("workers"), options.get("ray")
    with open_executor(device, workers, ray) as executor:  # A GPU starts while the plan is made.
        with paused_collector():
            plan = planner(place)

        def gate(manifest: Manifest) -> None:
            assert min_sqnr is not None
            _require_min_sqnr(_summary(plan, place, manifest, "failed", start), min_sqnr)

        writing = Writing(
            plan,
            place,
            executor,
            overwrite=options.get("overwrite", False),
            gate=None if min_sqnr is None else gate,
            progress=options.get("progress"),
            fitter=fitting.prepare(plan, place) if fitting else None,
        )
        manifest = writing.run()
        status = "up to date" if writing.up_to_date else "written"
        summary = _summary(plan, place, manifest, status, start)
        summary.resumed_shards, summary.set_aside = writing.resumed, writing.publisher.set_aside
        model_device = plan.conversion.model_device
        if fitting and fitting.device:
            model_device, summary.resumed_blocks = fitting.device, fitting.resumed_blocks
        if not writing.up_to_date:
            summary.device = devices_used(model_device, executor.describe())
        return summary


def _dry_run(plan: Plan, place: Destination, start: float) -> Summary:
    manifest = plan.manifest(fingerprint="", files={}, tensors={})
    summary = _summary(plan, place, manifest, "planned", start)
    summary.tensors = take_entries(plan)  # It comes last, as the summary counts the plan's jobs.
    summary.seconds = round(time.monotonic() - start, 3)
    return summary


def _require_min_sqnr(summary: Summary, min_sqnr: float) -> None:
    low = [tensor for tensor in ranked(summary.tensors) if tensor.sqnr < min_sqnr]
    if not low:
        return
    summary.problems = [
        Finding(tensor.name, f"{tensor.name} has an SQNR of {tensor.sqnr} dB, below {min_sqnr:g}")
        for tensor in low
    ]
    listed = some(f"{tensor.name} ({tensor.sqnr} dB)" for tensor in low)
    raise CheckError(
        f"{len(low)} tensors are below --min-sqnr {min_sqnr:g}: {listed}. Nothing was written; "
        "keep them with a rule, or use a finer scheme",
        summary,
    )


def _summary(
    plan: Plan, place: Destination, manifest: Manifest, status: str, start: float
) -> Summary:
    conversion, checkpoint = plan.conversion, plan.source
    if conversion.operation == "quantize":
        converted = [job for job in conversion.jobs if job.items[0].scheme]
    else:
        converted = [job for job in conversion.jobs if job.sources[0].encoding]
    count = sum(len(job.items) for job in converted)
    total_bytes = sum(weight.tensor.size for weight in plan.contents.weights.values())
    converted_bytes = sum(job.source_bytes for job in converted)
    worst = ranked(manifest.tensors)
    return Summary(
        operation=conversion.operation,
        status=status,
        source=str(checkpoint),
        destination=str(place),
        manifest=place.store.describe(place.manifest_name),
        device=None,
        seconds=round(time.monotonic() - start, 3),
        source_bytes=sum(tensor.size for tensor in checkpoint.tensors.values()),
        output_bytes=sum(shard.data_bytes for shard in plan.shards),
        shards=len(plan.shards),
        resumed_shards=0,
        resumed_blocks=0,
        quantized=count,
        exact=sum(bool(e.error and e.error.max_error == 0) for e in manifest.tensors.values()),
        kept=sum(len(job.items) for job in conversion.jobs if job.sources) - count,
        kept_share=round(1 - converted_bytes / max(total_bytes, 1), 4),
        worst=worst[0] if worst else None,
        schemes={label: recorded_scheme(record) for label, record in manifest.schemes.items()},
        tensor_parallel=manifest.tensor_parallel,
        fit=manifest.fit,
        left_out=plan.left_out,
        set_aside={},
        notes=manifest.notes,
        load_with=conversion.dialect.loading_call(checkpoint, str(place)),
        load_pipeline_with=conversion.dialect.pipeline_script(checkpoint, str(place)),
        problems=[],
        tensors=manifest.tensors,
    )
