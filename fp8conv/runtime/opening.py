"""Opens the executor that a command runs on."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from fp8conv.runtime.executor import Executor
from fp8conv.runtime.local import LocalExecutor


@contextmanager
def open_executor(
    device: str = "cpu", workers: int | None = None, ray: str | None = None
) -> Iterator[Executor]:
    executor: Executor
    if ray is None:
        executor = LocalExecutor(device, workers)
    else:
        from fp8conv.runtime.cluster import RayExecutor

        executor = RayExecutor(ray, device, workers)
    with closing(executor):
        yield executor
