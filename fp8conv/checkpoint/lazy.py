"""A value that is made when it is first needed."""

import threading
from collections.abc import Callable
from typing import Any


class Lazy[T]:
    """One thread makes it while any others wait. A pickled copy starts without the value."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._value: T | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Lazy, ()

    def get(self, make: Callable[[], T]) -> T:
        with self._lock:
            if self._value is None:
                self._value = make()
            return self._value
