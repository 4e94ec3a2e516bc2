"""What surrounds each command: signals, progress, errors and the printing of its result."""

import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any, NoReturn

import typer

from fp8conv.cli.progress import ProgressDisplay
from fp8conv.errors import Fp8convError, printable

INTERRUPTED = 130


def _fail(message: str, status: int, json: bool) -> NoReturn:
    print(f"error: {printable(message)}", file=sys.stderr)
    if json:
        from json import dumps

        print(dumps({"ok": False, "error": message, "exit_status": status}))
    raise typer.Exit(status)


@contextmanager
def _reporting(json: bool) -> Iterator[None]:
    try:
        yield
    except Fp8convError as error:
        _fail(str(error), error.exit_status, json)
    except KeyboardInterrupt:
        _fail("interrupted; run the same command again to resume", INTERRUPTED, json)


@contextmanager
def session(
    json: bool, quiet: bool, report: str | None = None, checkpoints: tuple[str | None, ...] = ()
) -> Iterator[Callable[[int, int], None] | None]:
    """Yield the progress callback. Whatever libraries print meanwhile goes to stderr."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    with _reporting(json), redirect_stdout(sys.stderr), ProgressDisplay() as display:
        if report:
            from fp8conv.cli.report import require_writable

            require_writable(report, checkpoints)
        yield None if quiet else display.update


def finish(result: Any, json: bool, quiet: bool, report: str | None = None) -> None:
    with _reporting(json):
        if report:
            from fp8conv.cli.report import write_report

            write_report(result, report)
        if json or not quiet:
            from fp8conv.cli.text import print_result

            print_result(result, json)
