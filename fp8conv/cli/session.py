"""What surrounds each command: signals, progress, errors and the printing of its result."""

import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from typing import Any, NoReturn

from fp8conv.cli.progress import ProgressDisplay
from fp8conv.errors import CheckError, Fp8convError, MachineError, printable

MACHINE_FAILED, INTERRUPTED = MachineError.exit_status, 130


def _complain(message: str) -> None:
    if sys.stderr:  # Without it, print would write to stdout.
        with suppress(OSError):
            print(f"error: {printable(message)}", file=sys.stderr)


def show(content: str | bytes) -> None:
    """Write a result to stdout, and end the command if it does not arrive."""
    if sys.stdout is None:
        _complain("cannot write the result, as stdout is closed; redirect it, or add --quiet")
        raise SystemExit(MACHINE_FAILED)
    if isinstance(content, str):
        content = content.encode(sys.stdout.encoding, "backslashreplace")
    try:
        sys.stdout.buffer.writelines([content, b"\n"])
        sys.stdout.flush()
    except OSError as error:
        # Python would otherwise try again at exit, and print a traceback.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):  # A reader such as `head` has had enough.
            _complain(f"cannot write the result to stdout: {error.strerror}; the rest is done")
        raise SystemExit(MACHINE_FAILED) from None


def _show_json(fields: dict[str, Any]) -> None:
    import msgspec

    show(msgspec.json.encode(fields))


def _fail(message: str, status: int, json: bool, result: Any = None) -> NoReturn:
    _complain(message)
    if json:
        from fp8conv.cli.text import result_fields

        fields = result_fields(result) if result else {}
        text = message.encode(errors="backslashreplace").decode()
        _show_json(fields | {"ok": False, "error": text, "exit_status": status})
    raise SystemExit(status)


@contextmanager
def _reporting(json: bool) -> Iterator[None]:
    try:
        yield
    except CheckError as error:
        _fail(str(error), error.exit_status, json, error.summary)
    except Fp8convError as error:
        _fail(str(error), error.exit_status, json)
    except KeyboardInterrupt:
        _fail("interrupted; run the same command again to resume", INTERRUPTED, json)


@contextmanager
def session(json: bool, quiet: bool) -> Iterator[Callable[[int, int], None] | None]:
    """Yield the progress callback. Whatever libraries print meanwhile goes to stderr."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    with _reporting(json), redirect_stdout(sys.stderr), ProgressDisplay() as display:
        yield None if quiet else display.update


def finish(result: Any, json: bool, quiet: bool) -> None:
    with _reporting(json):
        if json or not quiet:
            from fp8conv.cli.text import result_fields, result_text

            if json:
                _show_json(result_fields(result))
            else:
                show(result_text(result))
