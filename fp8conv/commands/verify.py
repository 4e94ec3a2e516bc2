"""verify checks that a checkpoint is whole, consistent and, given its source, close to that."""

import os
import time

from fp8conv.checkpoint.source import Checkpoint
from fp8conv.commands.checks.verification import Verification
from fp8conv.commands.collector import paused_collector
from fp8conv.commands.convert import require_number
from fp8conv.commands.inspect import describe
from fp8conv.commands.results import Finding, Verdict, Worst, ranked_errors
from fp8conv.errors import CheckError, InputError
from fp8conv.model.results import Logits
from fp8conv.runtime.executor import Progress
from fp8conv.runtime.opening import open_executor
from fp8conv.storage.locate import PathOrUrl

# A model is broken past any of these. Sound 8-bit conversions of small models reach a KL of 0.1.
MAX_KL, MIN_TOP1, MAX_PERPLEXITY_RATIO = 0.5, 0.5, 1.5


def verify(
    path: PathOrUrl,
    source: PathOrUrl | None = None,
    *,
    min_sqnr: float | None = None,
    logits: bool = False,
    text: str | os.PathLike[str] | None = None,
    device: str = "auto",
    workers: int | None = None,
    revision: str | None = None,
    ray: str | None = None,
    progress: Progress | None = None,
) -> Verdict:
    """Check a checkpoint. A failed check is not raised: it makes the verdict's `ok` false.

    `revision` is that of `source` if one is given, else that of `path`.
    """
    require_number(min_sqnr)
    if (logits and source is None) or (text and not logits):
        raise InputError("--logits needs --source, and --text needs --logits")
    start = time.monotonic()
    with open_executor(device, workers, ray) as executor:
        with paused_collector():
            check = Verification(Checkpoint(path, None if source else revision))
            if min_sqnr is not None and source is None and check.manifest is None:
                raise InputError("--min-sqnr needs --source, as there is no manifest with figures")
            original = None if source is None else check.open_source(source, revision)
        check.read(executor, progress)
        used = executor.describe()

    tensors = describe(check.contents, check.manifest, check.family)
    for name, described in tensors.items():
        described.error = check.errors.get(name)
    worst = ranked_errors(check.errors)
    if min_sqnr is not None:
        _check_min_sqnr(check, worst, min_sqnr, measured=source is not None)
    measured = _run_model(check, original, text, device) if logits and original else None

    problems = {problem.text: Finding(problem.name, problem.text) for problem in check.problems}
    return Verdict(
        ok=not problems,
        path=str(check.checkpoint),
        dialect=check.contents.declaration.label,
        device=used,
        seconds=round(time.monotonic() - start, 3),
        problems=list(problems.values()),
        checked=check.checked,
        skipped=check.skipped,
        notes=check.notes,
        worst=worst[0] if worst else None,
        logits=measured,
        tensors=tensors,
    )


def _check_min_sqnr(
    check: Verification, worst: list[Worst], min_sqnr: float, measured: bool
) -> None:
    if not any(check.errors.values()):
        text = "has no error figures to hold against --min-sqnr"
        check.fail(str(check.checkpoint), text, fatal=False)
        return
    check.checked.append(
        "the least SQNR" if measured else "the least SQNR (as the manifest records it)"
    )
    for tensor in worst:
        if tensor.sqnr < min_sqnr:
            text = f"has an SQNR of {tensor.sqnr} dB, below --min-sqnr {min_sqnr:g}"
            check.fail(tensor.name, text, fatal=False)


def _run_model(
    check: Verification, original: Checkpoint, text: str | os.PathLike[str] | None, device: str
) -> Logits | None:
    from fp8conv.model.logits import compare_logits

    if any(problem.fatal for problem in check.problems):
        check.skipped["logits"] = "other checks failed"
        return None
    try:
        measured, how = compare_logits(check.checkpoint, check.contents, original, text, device)
    except CheckError as failure:
        check.fail(str(check.checkpoint), str(failure))
        return None
    check.checked.append(f"logits ({how})")
    ratio = measured.perplexity / measured.source_perplexity
    close = measured.kl <= MAX_KL and measured.top1 >= MIN_TOP1
    if not (close and ratio <= MAX_PERPLEXITY_RATIO):
        check.fail(
            str(check.checkpoint),
            f"is broken: KL {measured.kl:.3f}, top-1 agreement {measured.top1:.0%}, perplexity "
            f"{measured.perplexity:.1f} against {measured.source_perplexity:.1f}",
        )
    return measured
