"""verify checks that a checkpoint is whole, consistent and, given its source, close to that."""

import time
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module

from fp8conv.checkpoint.source import Checkpoint
from fp8conv.commands.checks.gates import Gates
from fp8conv.commands.checks.verification import Verification
from fp8conv.commands.collector import paused_collector
from fp8conv.commands.convert import require_number
from fp8conv.commands.inspect import describe
from fp8conv.commands.reporting import with_report
from fp8conv.commands.results import Finding, Verdict, devices_used, ranked_errors
from fp8conv.dialects.reading import Opened
from fp8conv.errors import CheckError, InputError
from fp8conv.model import importing_torch
from fp8conv.model.results import Logits
from fp8conv.model.text import TextFiles, TextOptions
from fp8conv.runtime.executor import Progress
from fp8conv.runtime.opening import open_executor
from fp8conv.storage.locate import PathOrUrl


def verify(
    path: PathOrUrl,
    source: PathOrUrl | None = None,
    *,
    adapter: PathOrUrl | None = None,
    min_sqnr: float | None = None,
    logits: bool = False,
    text: TextFiles = None,
    tokens: int | None = None,
    max_kl: float | None = None,
    min_top1: float | None = None,
    max_perplexity_ratio: float | None = None,
    device: str = "auto",
    workers: int | None = None,
    revision: str | None = None,
    ray: str | None = None,
    report: PathOrUrl | None = None,
    progress: Progress | None = None,
) -> Verdict:
    """Check a checkpoint. A failed check is not raised: it makes the verdict's `ok` false.

    `revision` is that of `source` if one is given, else that of `path`.
    """
    require_number(min_sqnr)
    data = TextOptions.checked(text, tokens)
    gates = Gates(max_kl=max_kl, min_top1=min_top1, max_perplexity_ratio=max_perplexity_ratio)
    if source is None and (logits or adapter is not None):
        raise InputError(f"{'--logits' if logits else '--adapter'} needs --source")
    if not logits and (data != TextOptions() or gates != Gates()):
        raise InputError(
            "--text, --tokens, --max-kl, --min-top1 and --max-perplexity-ratio need --logits"
        )

    def run() -> Verdict:
        start = time.monotonic()
        with open_executor(device, workers, ray) as executor:
            with paused_collector():
                check = Verification(Checkpoint(path, None if source else revision))
                if min_sqnr is not None and source is None and check.manifest is None:
                    raise InputError(
                        "--min-sqnr needs --source, as there is no manifest with figures"
                    )
                if source is not None:
                    check.open_source(source, revision, adapter)
            with ThreadPoolExecutor(1) as background:
                if logits:  # Importing torch takes seconds, and reading leaves Python mostly idle.
                    background.submit(import_module, "fp8conv.model.logits")
                check.read(executor, progress)
            used = executor.describe()

        if min_sqnr is not None:
            _check_min_sqnr(check, min_sqnr, measured=source is not None)
        measured = _run_model(check, data, gates, device, progress) if logits else None
        return _verdict(check, measured, used, start)

    return with_report(run, report, checkpoints=(path, source, adapter))


def _verdict(check: Verification, logits: Logits | None, device: str, start: float) -> Verdict:
    tensors = describe(check.contents, check.manifest, check.family)
    for name, described in tensors.items():
        described.error = check.errors.get(name)
    worst = ranked_errors(check.errors)
    problems = {problem.text: Finding(problem.name, problem.text) for problem in check.problems}
    return Verdict(
        ok=not problems,
        path=str(check.checkpoint),
        dialect=check.contents.declaration.label,
        device=devices_used(logits.device if logits else None, device),
        seconds=round(time.monotonic() - start, 3),
        problems=list(problems.values()),
        checked=check.checked,
        skipped=check.skipped,
        notes=check.notes,
        worst=worst[0] if worst else None,
        logits=logits,
        tensors=tensors,
    )


def _check_min_sqnr(check: Verification, min_sqnr: float, measured: bool) -> None:
    if not any(check.errors.values()):
        text = "has no error figures to hold against --min-sqnr"
        check.fail(str(check.checkpoint), text, fatal=False)
        return
    check.checked.append(
        "the least SQNR" if measured else "the least SQNR (as the manifest records it)"
    )
    for tensor in ranked_errors(check.errors):
        if tensor.sqnr < min_sqnr:
            text = f"has an SQNR of {tensor.sqnr} dB, below --min-sqnr {min_sqnr:g}"
            check.fail(tensor.name, text, fatal=False)


def _run_model(
    check: Verification, text: TextOptions, gates: Gates, device: str, progress: Progress | None
) -> Logits | None:
    if any(problem.fatal for problem in check.problems):
        check.skipped["logits"] = "other checks failed"
        return None
    if check.contents.declaration.scales_alone:
        raise InputError(f"{check.checkpoint} holds only scales, so --logits has no model to run")
    with importing_torch():
        from fp8conv.model.logits import compare_outputs

    assert check.source
    name, subject = str(check.checkpoint), Opened(check.checkpoint, check.contents)
    is_fitted = bool(check.manifest and check.manifest.fit and check.manifest.fit.fitted)
    if is_fitted:
        why = "fitted layers make up for one another; rank a conversion without --fit"
        check.skipped["which layers hurt"] = why
    try:
        comparison = compare_outputs(
            check.source, subject, check.unchanged, text, device, progress, ranks=not is_fitted
        )
    except CheckError as failure:
        check.fail(name, str(failure))
        return None
    logits, stock = comparison.logits, "transformers finds a place for every tensor"
    if comparison.stock_skipped:
        check.skipped[stock] = comparison.stock_skipped
    else:
        check.checked.append(stock)
    if comparison.stock_problem:
        check.fail(name, comparison.stock_problem)
    rounded = f" (with {' and '.join(logits.rounded)} rounded)" if logits.rounded else ""
    check.checked.append(f"logits{rounded}")
    for failure_text in gates.failures(logits, check.contents):
        check.fail(name, failure_text)
    return logits
