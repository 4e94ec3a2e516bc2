"""verify: proves a checkpoint whole, consistent and, given its source, close to it."""

import os
import time

from fp8conv.checkpoint.source import Checkpoint
from fp8conv.commands.checks.verification import Verification
from fp8conv.commands.convert import require_number
from fp8conv.commands.inspect import describe
from fp8conv.engine.machines import open_engine, paused_collector
from fp8conv.engine.pipeline import Progress
from fp8conv.errors import CheckError, InputError
from fp8conv.results import Finding, Logits, Verdict, ranked
from fp8conv.storage.locate import PathOrUrl

# A model is broken past any of these. Sound 8-bit conversions of small models reach a KL of 0.1.
MOST_KL, LEAST_TOP1, MOST_PERPLEXITY_RATIO = 0.5, 0.5, 1.5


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
    with open_engine(device, workers, ray) as engine:
        with paused_collector():
            check = Verification(Checkpoint(path, None if source else revision))
            if min_sqnr is not None and source is None and check.manifest is None:
                raise InputError("--min-sqnr needs --source, as there is no manifest with figures")
            original = None if source is None else check.open_source(source, revision)
        check.read(engine, progress)
        used = engine.describe()

    worst = ranked(check.errors.items())
    if min_sqnr is not None and not any(check.errors.values()):
        check.fail(str(check.checkpoint), "has no error figures to hold against --min-sqnr", False)
    elif min_sqnr is not None:
        check.checked.append("the least SQNR" + " (as the manifest records it)" * (source is None))
        for low in (tensor for tensor in worst if tensor.sqnr < min_sqnr):
            check.fail(
                low.name, f"has an SQNR of {low.sqnr} dB, below --min-sqnr {min_sqnr:g}", False
            )
    measured = _run_model(check, original, text, device) if logits and original else None

    problems = {problem.text: Finding(problem.name, problem.text) for problem in check.problems}
    tensors = describe(check.contents, check.manifest, check.family)
    for name, described in tensors.items():
        described.error = check.errors.get(name)
    return Verdict(
        ok=not problems,
        path=str(check.checkpoint),
        dialect=check.contents.dialect.name,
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


def _run_model(
    check: Verification, original: Checkpoint, text: str | os.PathLike[str] | None, device: str
) -> Logits | None:
    from fp8conv.models.logits import compare_logits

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
    close = measured.kl <= MOST_KL and measured.top1 >= LEAST_TOP1
    if not (close and ratio <= MOST_PERPLEXITY_RATIO):
        check.fail(
            str(check.checkpoint),
            f"is broken: KL {measured.kl:.3f}, top-1 agreement {measured.top1:.0%}, perplexity "
            f"{measured.perplexity:.1f} against {measured.source_perplexity:.1f}",
        )
    return measured
