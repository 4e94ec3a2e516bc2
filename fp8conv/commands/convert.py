"""quantize and dequantize: two plans for the same writing."""

import math
import os
import time
from collections.abc import Callable
from typing import TypedDict, Unpack

from msgspec.structs import replace

from fp8conv.checkpoint.source import Checkpoint
from fp8conv.commands.destination import Destination
from fp8conv.commands.machines import open_engine, paused_collector
from fp8conv.commands.summary import Summary, ranked
from fp8conv.commands.writing import Writing
from fp8conv.engine.pipeline import Progress, source_bytes
from fp8conv.errors import InputError, nearest
from fp8conv.planning.conversion import Conversion, Work
from fp8conv.planning.dequantize import plan_dequantize
from fp8conv.planning.quantize import plan_quantize
from fp8conv.recipe import DEFAULT_RECIPE, load_recipe
from fp8conv.storage.locate import PathOrUrl, canonical
from fp8conv.targets import TARGETS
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
    written = canonical(destination.store, destination.single_file)
    # Through links, a source's files can lie anywhere.
    places = [canonical(source.store, name) for name in (source.single_file, *source.files)]
    if written.startswith(places[0]) or any(place.startswith(written) for place in places):
        raise InputError(
            f"{source} and {destination} are the same or lie one inside the other; choose a "
            "destination apart from the source"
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
            conversion = Conversion(
                checkpoint, contents, work, options.get("max_shard_size"), place.single_file
            )
            if dry_run:
                tensors = {
                    k: v
                    for shard in conversion.shards
                    for k, v in conversion.entries(shard).items()
                }
                manifest = conversion.manifest("", {}, tensors)
                status, resumed, device = "planned", 0, None
            else:
                writing = Writing(
                    conversion,
                    place,
                    engine,
                    options.get("overwrite", False),
                    min_sqnr,
                    options.get("progress"),
                )
        if not dry_run:
            manifest = writing.run()
            status = "up to date" if writing.up_to_date else "written"
            resumed, device = writing.resumed, None if writing.up_to_date else engine.describe()

    converted = [
        job
        for job in work.jobs
        if job.products[0].scheme or (work.dtype and job.matrices[0][0].encoding)
    ]
    count = sum(len(job.products) for job in converted)
    total = sum(weight.tensor.size for weight in contents.weights.values())
    worst = ranked((name, entry.error) for name, entry in manifest.tensors.items())
    return Summary(
        operation=work.operation,
        status=status,
        source=str(checkpoint),
        destination=str(place),
        manifest=place.store.describe(place.manifest_name),
        device=device,
        seconds=round(time.monotonic() - start, 3),
        source_bytes=sum(tensor.size for tensor in checkpoint.tensors.values()),
        output_bytes=sum(shard.size for shard in conversion.shards),
        shards=len(conversion.shards),
        resumed_shards=resumed,
        quantized=count,
        kept=len(manifest.tensors) - count,
        kept_share=round(1 - sum(map(source_bytes, converted)) / max(total, 1), 4),
        worst=worst[0] if worst else None,
        schemes=manifest.schemes,
        tensor_parallel=manifest.tensor_parallel,
        left_out=manifest.left_out,
        notes=manifest.notes,
        tensors=manifest.tensors,
    )
