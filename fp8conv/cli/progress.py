"""Progress on stderr: a bar on a terminal, and a line now and then in a log."""

import os
import sys
import time
from typing import Any, Self

from fp8conv.errors import size_text

BAR_AFTER = 0.3  # Seconds. Shorter jobs are done before a bar could be read.
LINE_EVERY = 10.0


class ProgressDisplay:
    def __init__(self) -> None:
        self._terminal = os.isatty(2) and os.environ.get("TERM") != "dumb"
        self._bar: Any = None
        self._done = self._total = -1
        self._start = self._last_line = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar:
            self._bar.stop()

    def update(self, done: int, total: int) -> None:
        now = time.monotonic()
        if total != self._total or done < self._done:  # A new phase.
            self._start = now
            if self._bar:
                self._bar.reset(0, total=total)
        self._done, self._total = done, total
        if self._terminal:
            if self._bar is None and now - self._start >= BAR_AFTER:
                self._bar = _start_bar(total)
            if self._bar:
                self._bar.update(0, completed=done)
        elif now - self._last_line >= LINE_EVERY and done and now > self._start:
            self._last_line, rate = now, done / (now - self._start)
            minutes, seconds = divmod(round((total - done) / rate), 60)
            figures = f"{size_text(done)} of {size_text(total)}, {size_text(rate)}/s"
            print(f"{done / total:4.0%}  {figures}, {minutes}:{seconds:02} left", file=sys.stderr)


def _start_bar(total: int) -> Any:
    from rich import progress
    from rich.console import Console

    bar = progress.Progress(
        progress.BarColumn(bar_width=30),
        progress.TaskProgressColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    )
    bar.add_task("", total=total)
    bar.start()
    return bar
