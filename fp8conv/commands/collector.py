"""Pauses Python's garbage collector."""

import gc
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager


def paused_collector() -> AbstractContextManager[None]:
    """Planning makes many objects and no garbage, and collections would double its time."""
    return _collector(enabled=False)


def running_collector() -> AbstractContextManager[None]:
    """For running a model within a pause. That does make garbage, which holds GPU memory."""
    return _collector(enabled=True)


@contextmanager
def _collector(enabled: bool) -> Iterator[None]:
    was_enabled = gc.isenabled()
    _set_enabled(enabled)
    try:
        yield
    finally:
        _set_enabled(was_enabled)


def _set_enabled(enabled: bool) -> None:
    if enabled:
        gc.enable()
    else:
        gc.disable()
