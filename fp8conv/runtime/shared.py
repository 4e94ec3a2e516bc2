"""Work that several stripes wait for, such as a first pass or the loading of a band."""

import threading
from collections.abc import Callable, Iterator

from fp8conv.runtime.lanes import Worker


class SharedWork:
    """Steps to be done once. The workers that need the result do them together, so none idles."""

    def __init__(self, steps: Iterator[Callable[[Worker], object]]) -> None:
        self._steps, self._running, self._done = steps, 0, False
        self._failure: BaseException | None = None
        self._changed = threading.Condition()

    def finish(self, worker: Worker) -> None:
        """Return once all steps are done. If one fails, every worker raises its error."""
        while not self._done:
            with self._changed:
                step = None if self._failure else next(self._steps, None)
                if step is None:
                    self._changed.wait_for(lambda: not self._running)
                    if self._failure:
                        raise self._failure
                    self._done = True
                    return
                self._running += 1
            try:
                step(worker)
            except BaseException as error:
                self._failure = error
            with self._changed:
                self._running -= 1
                self._changed.notify_all()
