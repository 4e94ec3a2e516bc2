"""Runs a command, and writes its report if one is wanted."""

import os
from collections.abc import Callable, Iterable

from fp8conv.commands.results import Summary, Verdict
from fp8conv.errors import CheckError
from fp8conv.storage.locate import PathOrUrl


def with_report[Result: (Summary, Verdict)](
    command: Callable[[], Result], report: PathOrUrl | None, checkpoints: Iterable[PathOrUrl | None]
) -> Result:
    """The report may lie in none of the `checkpoints`. A failed check gets one too."""
    if not report:
        return command()
    from fp8conv.commands.report import require_writable, write_report  # jinja2 is slow to import.

    report = os.fspath(report)
    require_writable(report, checkpoints)
    try:
        result = command()
    except CheckError as failure:
        if isinstance(failure.summary, Summary):
            write_report(failure.summary, report)
        raise
    write_report(result, report)
    return result
