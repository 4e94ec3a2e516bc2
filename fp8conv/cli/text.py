"""Results as plain text for 80 columns, or as JSON."""

import shutil
import textwrap
from collections.abc import Iterator
from typing import Any

import msgspec

from fp8conv import _native
from fp8conv.architectures.names import fold
from fp8conv.checkpoint.side_files import NOT_NEEDED
from fp8conv.commands.collector import paused_collector
from fp8conv.commands.inspect import Inspection, Row, fold_rows
from fp8conv.commands.results import Summary, Verdict, keep_rules
from fp8conv.dialects import TARGETS
from fp8conv.errors import InputError, counted, printable, size_text, some
from fp8conv.manifest.version1 import FitRecord, Manifest
from fp8conv.model.results import Calibration, Logits
from fp8conv.plan.fitted import NEAREST
from fp8conv.recipes.recipe import (
    AUTO,
    DEFAULT_RECIPE,
    Recipe,
    built_in_recipes,
    load_recipe,
    recipe_path,
)
from fp8conv.runtime.devices import gpu_names
from fp8conv.version import VERSION

MAX_PROBLEMS = 50


def result_text(result: Summary | Verdict | Inspection | Calibration) -> str:
    writers: dict[type, Any] = {
        Summary: _summary,
        Verdict: _verdict,
        Inspection: _inspection,
        Calibration: _calibration,
    }
    with paused_collector():
        return "\n".join(map(printable, writers[type(result)](result)))


def result_fields(result: Summary | Verdict | Inspection | Calibration) -> dict[str, Any]:
    """What --json prints."""
    fields = msgspec.structs.asdict(result)
    if isinstance(result, Summary) and result.status in ("written", "up to date"):
        del fields["tensors"]  # They are in the manifest.
    return {"ok": True} | fields


def _field(label: str, text: str) -> list[str]:
    """A labelled paragraph. Names are never broken, so that they can be searched for."""
    width = min(shutil.get_terminal_size().columns, 120)
    head = f"  {label:<10} " if label else "  "
    indent = " " * max(4, len(head))
    return textwrap.wrap(
        printable(text),
        width,
        initial_indent=head,
        subsequent_indent=indent,
        break_long_words=False,
        break_on_hyphens=False,
    )


def _table(rows: list[Row]) -> Iterator[str]:
    """Rows under a heading for each scheme, and for each reason to keep."""
    sections: dict[str, list[Row]] = {}
    for row in sorted(rows, key=lambda row: (row.scheme is None, row.name)):
        sections.setdefault(row.scheme or f"kept: {row.kept}", []).append(row)
    yield ""
    yield f"  {'name':<39} {'count':>6} {'shape':>12} {'size':>9} {'SQNR':>8}"
    for heading, members in sections.items():
        yield ""
        yield from textwrap.wrap(heading, 80, subsequent_indent="      ")
        for row in members:
            shape = "x".join(map(str, row.shape)) or "scalar"
            sqnr = "" if row.sqnr is None else f"{row.sqnr:.1f} dB"
            name = row.name.removesuffix(".weight")
            figures = f"{row.count:>6,} {shape:>12} {size_text(row.size):>9} {sqnr:>8}".rstrip()
            if len(name) > 39:
                yield f"  {name}"
            yield f"  {name if len(name) <= 39 else '':<39} {figures}"


def _summary(summary: Summary) -> Iterator[str]:
    verb = f"{summary.operation}d"
    if summary.status == "planned":
        yield "Plan (nothing was written):"
        yield from _table(fold_rows(summary.tensors))
        yield ""
    heading = {"written": verb.capitalize(), "planned": "Would write", "up to date": "Up to date:"}
    yield f"{heading[summary.status]} {summary.destination}"
    resumed = f", {summary.resumed_shards} resumed" if summary.resumed_shards else ""
    sizes = f"{size_text(summary.source_bytes)} -> {size_text(summary.output_bytes)}"
    yield from _field("size", f"{sizes} in {counted(summary.shards, 'shard')}{resumed}")
    if summary.device:
        rate = size_text(summary.source_bytes / max(summary.seconds, 1e-3))
        yield from _field("time", f"{summary.seconds:.2f} s ({rate}/s) on {summary.device}")
    schemes = f" as {', '.join(summary.schemes)}" if summary.schemes else ""
    kept = f"{summary.kept:,} kept ({summary.kept_share:.1%} of the bytes)"
    yield from _field("tensors", f"{summary.quantized:,} {verb}{schemes}; {kept}")
    if summary.fit:
        yield from _fit(summary, summary.fit)
    if summary.exact:
        share = "all" if summary.exact == summary.quantized else f"{summary.exact:,} of the"
        yield from _field("exact", f"{share} quantized tensors hold the source's values exactly")
    if summary.worst:
        yield from _field("worst SQNR", f"{summary.worst.sqnr:.1f} dB in {summary.worst.name}")
    if summary.tensor_parallel:
        yield from _field(
            "parallel", f"tensor-parallel sizes {', '.join(map(str, summary.tensor_parallel))}"
        )
    if summary.left_out:
        yield from _left_out(summary.left_out)
    for name, place in summary.set_aside.items():
        yield from _field("set aside", f"{name}, which had changed, is now {place}")
    for note in summary.notes:
        yield from _field("note", note)
    if script := summary.load_pipeline_with or summary.load_with:
        yield "Load it with:"
        yield from script.split("\n")  # Neither wrapped nor indented, so that it can be copied.


def _fit(summary: Summary, fit: FitRecord) -> Iterator[str]:
    text = "its own" if fit.seed is not None else "the given"
    data = f"{fit.tokens:,} tokens of {text} text (SHA-256 {fit.tokens_sha256[:12]})"
    if fit.method == NEAREST:
        yield from _field("fit", f"no better than nearest rounding on {data}, so that was written")
    else:
        resumed = f"; {counted(summary.resumed_blocks, 'block')} resumed"
        done = f"{counted(fit.fitted, 'tensor')} by {fit.method}, on {data}"
        yield from _field("fit", done + (resumed if summary.resumed_blocks else ""))
    against = f"against {fit.nearest_kl} with nearest rounding"
    yield from _field("KL", f"{fit.kl} on {fit.held_out_tokens:,} held-out tokens, {against}")
    if fit.smoothed:
        names = some(dict.fromkeys(fold(name).removesuffix(".weight") for name in fit.smoothed), 12)
        yield from _field("smoothed", f"{counted(len(fit.smoothed), 'tensor')}, among {names}")


def _left_out(left_out: dict[str, str]) -> Iterator[str]:
    by_reason: dict[str, list[str]] = {}
    for name, reason in left_out.items():
        by_reason.setdefault(reason, []).append(name)
    for number, (reason, names) in enumerate(by_reason.items()):
        yield from _field(" " if number else "left out", f"{some(names, 8)} ({reason})")
    if NOT_NEEDED in by_reason:
        yield from _field(" ", "--include PATTERN copies more files")


def _verdict(verdict: Verdict) -> Iterator[str]:
    outcome = "OK" if verdict.ok else f"FAILED, {counted(len(verdict.problems), 'problem')}"
    yield f"{outcome}: {verdict.path} ({verdict.dialect})"
    for finding in verdict.problems[:MAX_PROBLEMS]:
        yield from _field("", f"- {finding.problem}")
    if len(verdict.problems) > MAX_PROBLEMS:
        yield f"  - and {len(verdict.problems) - MAX_PROBLEMS:,} more, which --json lists"
    yield from _field("checked", "; ".join(verdict.checked) or "nothing")
    if verdict.skipped:
        yield from _field(
            "skipped", "; ".join(f"{k} ({why})" for k, why in verdict.skipped.items())
        )
    for note in verdict.notes:
        yield from _field("note", note)
    if verdict.worst:
        yield from _field("worst SQNR", f"{verdict.worst.sqnr:.1f} dB in {verdict.worst.name}")
    yield from _field("time", f"{verdict.seconds:.2f} s on {verdict.device}")
    if verdict.logits:
        yield from _logits(verdict.logits)


def _logits(logits: Logits) -> Iterator[str]:
    figures = [f"KL {logits.kl:.4f}", f"top-1 agreement {logits.top1:.1%}"]
    if logits.perplexity is not None:
        figures.append(f"perplexity {logits.perplexity:.2f} against {logits.source_perplexity:.2f}")
    if logits.cosine is not None:
        figures.append(f"cosine {logits.cosine:.5f}")
    method = f"{logits.kind}, {logits.tokens:,} tokens, on {logits.device}"
    yield from _field("logits", f"{', '.join(figures)} ({method})")
    for number, outlier in enumerate(logits.outliers[:3]):
        text = f"{outlier.name}: {outlier.amax:g}, {outlier.ratio:,.0f}x its inputs' RMS"
        yield from _field(" " if number else "outliers", f"{text}, in channel {outlier.channel}")
    if logits.layers:
        yield ""
        yield "These layers hurt most. To keep one, put its rules first in the recipe:"
        yield from keep_rules(logits.layers).splitlines()


def _inspection(inspection: Inspection) -> Iterator[str]:
    yield inspection.path + (f" at {inspection.revision}" if inspection.revision else "")
    manifest = "with" if inspection.has_manifest else "without"
    yield from _field("dialect", f"{inspection.dialect}, {manifest} a manifest")
    by_dtype = inspection.bytes_by_dtype
    total = f"{size_text(sum(by_dtype.values()))} in {counted(inspection.shards, 'shard')}"
    yield from _field(
        "size", f"{total}: {', '.join(f'{size_text(n)} {t}' for t, n in by_dtype.items())}"
    )
    counts = [f"{count:,} {scheme}" for scheme, count in inspection.schemes.items()]
    yield from _field("weights", ", ".join([*counts, f"{sum(inspection.kept.values()):,} kept"]))
    if inspection.activation_scales:
        yield from _field(
            "inputs", counted(inspection.activation_scales, "static activation scale")
        )
    if inspection.kv_scales:
        yield from _field("KV cache", counted(inspection.kv_scales, "scale"))
    if inspection.tensor_parallel:
        yield from _field(
            "parallel", f"tensor-parallel sizes {', '.join(map(str, inspection.tensor_parallel))}"
        )
    for i, worst in enumerate(inspection.worst[:5]):
        yield from _field(" " if i else "worst SQNR", f"{worst.sqnr:.1f} dB in {worst.name}")
    for problem in inspection.problems[:5]:
        yield from _field("problem", problem)
    yield from _table(inspection.rows)


def _calibration(calibration: Calibration) -> Iterator[str]:
    yield f"Calibrated {calibration.output}"
    measured = f"{calibration.tokens:,} tokens, on {calibration.device}"
    yield from _field("scales", f"{calibration.scales:,}, from {measured}")
    if calibration.unreached_experts:
        experts = counted(calibration.unreached_experts, "expert")
        yield from _field(
            "note", f"No token reached {experts}; each got its layer's largest scale."
        )
    yield from _field("recipe", f"activations: {{static: {calibration.output}}}")


def _pretty(value: object) -> str:
    return msgspec.json.format(msgspec.json.encode(value)).decode()


def recipes_text(name: str | None, json: bool) -> str:
    if name:
        recipe = load_recipe(name, TARGETS)
        return (
            _pretty(recipe)
            if json
            else recipe_path(name).read_text("utf-8-sig", "replace").rstrip()
        )
    known = built_in_recipes()
    if json:
        return _pretty({name: load_recipe(name, TARGETS) for name in known})
    lines = []
    for name, path in known.items():
        recipe, about = (
            load_recipe(name, TARGETS),
            path.read_text().splitlines()[0].removeprefix("# "),
        )
        label = f"{name} (default)" if name == DEFAULT_RECIPE else name
        lines += [
            f"{label:<23} {recipe.target:<19} {recipe.scheme}",
            f"  {about}",
        ]
    return "\n".join(lines)


def schema_text(of: str) -> str:
    kinds = {"recipe": Recipe, "manifest": Manifest}
    if of not in kinds:
        raise InputError(f"there are schemas for 'recipe' and 'manifest', not for '{of}'")
    schema = msgspec.json.schema(kinds[of])
    if kinds[of] is Recipe:
        schema["$defs"]["Recipe"]["properties"]["target"]["enum"] = [AUTO, *TARGETS]
    return _pretty({"$schema": "https://json-schema.org/draft/2020-12/schema"} | schema)


def version_text() -> str:
    try:
        gpus = ", ".join(f"cuda:{i} {name}" for i, name in enumerate(gpu_names()))
    except _native.CudaError as error:
        gpus = f"none usable: {error}"
    return f"fp8conv {VERSION}\nCPU: {_native.cpu_instruction_sets()[0]}\nGPU: {gpus}"
