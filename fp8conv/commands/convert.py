"""quantize and dequantize: two plans for the same writing."""

import math
import os
import time
from collections.abc import Callable, Sequence
from typing import TypedDict, Unpack

from msgspec.structs import replace

from fp8conv.checkpoint.manifest import Manifest
from fp8conv.checkpoint.side_files import Patterns
from fp8conv.checkpoint.source import Checkpoint
from fp8conv.engine.machines import open_engine, paused_collector
from fp8conv.engine.pipeline import Progress, source_bytes
from fp8conv.errors import CheckError, InputError, nearest, some
from fp8conv.output.destination import Destination
from fp8conv.output.writing import Writing
from fp8conv.planning.conversion import Conversion, Work
from fp8conv.planning.dequantize import plan_dequantize
from fp8conv.planning.quantize import plan_quantize
from fp8conv.recipe import DEFAULT_RECIPE, load_recipe
from fp8conv.results import Finding, Summary, ranked
from fp8conv.storage.locate import PathOrUrl, Place
from fp8conv.targets import TARGETS
from fp8conv.targets.diffusers import Diffusers, loading_call
from fp8conv.targets.reading import Contents, read_contents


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
    progress: Progress | None  # Called with the source bytes done and in all, for each phase.


def quantize(
    source: PathOrUrl,
    destination: PathOrUrl,
    recipe: str | os.PathLike[str] = DEFAULT_RECIPE,
    *,
    target: str | None = None,
    min_sqnr: float | None = None,
    **options: Unpack[Options],
) -> Summary:
    """Quantize a checkpoint by a built-in recipe or a YAML file. Raises an `Fp8convError`."""
    loaded = load_recipe(recipe)
    if target is not None:
        if target.lower() not in TARGETS:
            raise InputError(
                f"there is no target '{target}'; use one of {nearest(target, TARGETS, 9)}"
            )
        loaded = replace(loaded, target=target.lower())
    require_number(min_sqnr)

    def plan(checkpoint: Checkpoint, contents: Contents, single_file: bool) -> Work:
        return plan_quantize(checkpoint, contents, loaded, single_file)

    return _convert(source, destination, plan, min_sqnr, options)


def dequantize(
    source: PathOrUrl, destination: PathOrUrl, dtype: str = "bf16", **options: Unpack[Options]
) -> Summary:
    """Decode a quantized checkpoint to `bf16`, `f16` or `f32`. Raises an `Fp8convError`."""

    def plan(checkpoint: Checkpoint, contents: Contents, single_file: bool) -> Work:
        return plan_dequantize(checkpoint, contents, dtype.lower())

    return _convert(source, destination, plan, None, options)


def require_number(min_sqnr: float | None) -> None:
    if min_sqnr is not None and math.isnan(min_sqnr):
        raise InputError("--min-sqnr must be a number of decibels, such as 30")


def _require_apart(source: Checkpoint, destination: Destination) -> None:
    written = Place(destination.store, destination.single_file or "")
    # Through links, a source's files can lie anywhere.
    names = [file.name for file in source.own_files()] + sorted(source.needed_files.names)
    read = [Place(source.store, name) for name in names]
    whole = Place(source.store, source.single_file or "")
    if written.lies_in(whole) or any(place.lies_in(written) for place in (whole, *read)):
        raise InputError(
            f"{source} and {destination} are the same or lie one inside the other; choose a "
            "destination apart from the source"
        )


def _patterns(options: Options) -> Patterns:
    include, exclude = options.get("include") or (), options.get("exclude") or ()
    return Patterns(
        include=[include] if isinstance(include, str) else include,
        exclude=[exclude] if isinstance(exclude, str) else exclude,
    )


def _convert(
    source: PathOrUrl,
    destination: PathOrUrl,
    plan: Callable[[Checkpoint, Contents, bool], Work],
    min_sqnr: float | None,
    options: Options,
) -> Summary:
    if unknown := options.keys() - Options.__annotations__:
        raise TypeError(f"unexpected keyword argument {unknown.pop()!r}")
    start, dry_run = time.monotonic(), options.get("dry_run")
    machines = options.get("device", "auto"), options.get("workers"), options.get("ray")
    with open_engine(*(("cpu", None, None) if dry_run else machines)) as engine:
        with paused_collector():
            place = Destination(destination, options.get("sync", True))
            checkpoint = Checkpoint(source, options.get("revision"))
            _require_apart(checkpoint, place)
            checkpoint.require_sound()
            contents = read_contents(checkpoint)
            checkpoint.require_sound()
            work = plan(checkpoint, contents, place.single_file is not None)
            shard_size = options.get("max_shard_size")
            conversion = Conversion(
                checkpoint, contents, work, shard_size, place.single_file, _patterns(options)
            )
            if dry_run:
                entries = (conversion.entries(shard) for shard in conversion.shards)
                planned = conversion.manifest("", {}, {k: v for e in entries for k, v in e.items()})
                return _summary(conversion, contents, place, planned, "planned", start)

        def require_min_sqnr(manifest: Manifest) -> None:
            assert min_sqnr is not None
            worst = ranked((name, entry.error) for name, entry in manifest.tensors.items())
            if low := [tensor for tensor in worst if tensor.sqnr < min_sqnr]:
                failed = _summary(conversion, contents, place, manifest, "failed", start)
                failed.problems = [
                    Finding(t.name, f"{t.name} has an SQNR of {t.sqnr} dB, below {min_sqnr:g}")
                    for t in low
                ]
                raise CheckError(
                    f"{len(low)} tensors are below --min-sqnr {min_sqnr:g}: "
                    f"{some(f'{t.name} ({t.sqnr} dB)' for t in low)}. Nothing was written; keep "
                    "them with a rule, or use a finer scheme",
                    failed,
                )

        gate = None if min_sqnr is None else require_min_sqnr
        overwrite, progress = options.get("overwrite", False), options.get("progress")
        writing = Writing(conversion, place, engine, overwrite, gate, progress)
        manifest = writing.run()
        status = "up to date" if writing.up_to_date else "written"
        summary = _summary(conversion, contents, place, manifest, status, start)
        summary.resumed_shards, summary.set_aside = writing.resumed, writing.publisher.set_aside
        summary.device = None if writing.up_to_date else engine.describe()
        return summary


def _summary(
    conversion: Conversion,
    contents: Contents,
    place: Destination,
    manifest: Manifest,
    status: str,
    start: float,
) -> Summary:
    work, checkpoint = conversion.work, conversion.source
    converted = [
        job
        for job in work.jobs
        if job.products[0].scheme or (work.dtype and job.matrices[0][0].encoding)
    ]
    count = sum(len(job.products) for job in converted)
    total = sum(weight.tensor.size for weight in contents.weights.values())
    worst = ranked((name, entry.error) for name, entry in manifest.tensors.items())
    for_diffusers = isinstance(work.target, Diffusers)
    return Summary(
        operation=work.operation,
        status=status,
        source=str(checkpoint),
        destination=str(place),
        manifest=place.store.describe(place.manifest_name),
        device=None,
        seconds=round(time.monotonic() - start, 3),
        source_bytes=sum(tensor.size for tensor in checkpoint.tensors.values()),
        output_bytes=sum(shard.size for shard in conversion.shards),
        shards=len(conversion.shards),
        resumed_shards=0,
        quantized=count,
        kept=len(manifest.tensors) - count,
        kept_share=round(1 - sum(map(source_bytes, converted)) / max(total, 1), 4),
        worst=worst[0] if worst else None,
        schemes=manifest.schemes,
        tensor_parallel=manifest.tensor_parallel,
        left_out=conversion.left_out,
        set_aside={},
        notes=manifest.notes,
        load_with=loading_call(checkpoint, str(place)) if for_diffusers else None,
        problems=[],
        tensors=manifest.tensors,
    )
