"""Runs shards on this machine's threads and GPUs."""

import math
import threading
from collections.abc import Iterator
from functools import partial

from fp8conv._native import CudaError
from fp8conv.errors import InputError, MachineError
from fp8conv.plan.jobs import Job, Shard
from fp8conv.plan.operations import MatrixOperation
from fp8conv.runtime.devices import Devices, cores
from fp8conv.runtime.executor import Executor, OnFinished, Progress
from fp8conv.runtime.jobs import Cutter, row_step
from fp8conv.runtime.lanes import Worker
from fp8conv.runtime.scheduler import Scheduler, window_for
from fp8conv.runtime.shards import ShardRun
from fp8conv.storage.base import WritableStore

MAX_WORKERS, MAX_DEFAULT_WORKERS = 256, 16
CPU_STRIPE, GPU_STRIPE, REMOTE_STRIPE = 4 << 20, 8 << 20, 8 << 20
STRIPE_MEMORY = 320 << 20  # For all workers together, so very wide tensors get fewer of them.
_BYTES_PER_VALUE = 3  # A bf16 value and its code.
_RANK_AS_COSTLY_AS_ENCODING = 32


class LocalExecutor(Executor):
    def __init__(self, device: str = "auto", workers: int | None = None) -> None:
        if workers is not None and not 1 <= workers <= MAX_WORKERS:
            raise InputError(f"--workers must be from 1 to {MAX_WORKERS}, not {workers}")
        self._devices, self._workers = Devices(device), workers

    def describe(self) -> str:
        return self._devices.describe()

    def prepare(self, shards: list[Shard], store: WritableStore | None) -> None:
        jobs = (job for shard in shards for job in shard.jobs)
        kernel_bytes = sum(_kernel_bytes(job) for job in jobs if _uses_kernels(job))
        self._devices.choose(kernel_bytes, self._workers or MAX_DEFAULT_WORKERS)

    def run(
        self,
        shards: list[Shard],
        store: WritableStore | None,
        on_finished: OnFinished,
        progress: Progress | None,
    ) -> None:
        stores = {store, *(t.file.store for s in shards for job in s.jobs[:1] for t in job.inputs)}
        remote = any(each and each.remote for each in stores)
        stripe_bytes = GPU_STRIPE if self._devices.gpus else CPU_STRIPE
        cutter = Cutter(REMOTE_STRIPE if remote else stripe_bytes)
        workers = self._worker_count(shards, remote)
        weight_files = sum(shard.metadata is not None for shard in shards)
        open_files = max(1, min(window_for(workers), weight_files))

        def open_worker(number: int, stop: threading.Event) -> Worker:
            size = 2 * cutter.stripe_bytes  # A full batch of bf16 values, its codes and scales.
            return Worker(size, partial(self._devices.lane, number), stop)

        runs = [ShardRun(shard, store, cutter, open_files) for shard in shards]
        try:
            Scheduler(runs, workers, open_worker).run(on_finished, progress)
        except CudaError as error:
            remedy = "run the command again to resume, with --device cpu if it recurs"
            raise MachineError(f"the GPU failed: {error}; {remedy}") from None
        except MemoryError:
            raise MachineError(
                "out of memory; run the command again with fewer --workers"
            ) from None

    def _worker_count(self, shards: list[Shard], remote: bool) -> int:
        # Remote reads mostly wait, so they get more workers than there are cores.
        default = MAX_DEFAULT_WORKERS if remote else min(MAX_DEFAULT_WORKERS, cores())
        widest = max(_smallest_stripes(shards), default=1)
        return max(1, min(self._workers or default, STRIPE_MEMORY // (widest * _BYTES_PER_VALUE)))


def _uses_kernels(job: Job) -> bool:
    return isinstance(job.items[0].operations[0], MatrixOperation)


def _kernel_bytes(job: Job) -> int:
    """Merging an adapter counts as so many bytes as would keep a core busy for as long."""
    update = job.sources[0].update
    rank = update.left.shape[-1] if update else 0
    return job.source_bytes + job.source_bytes * rank // _RANK_AS_COSTLY_AS_ENCODING


def _smallest_stripes(shards: list[Shard]) -> Iterator[int]:
    """For each job, the fewest values that a stripe can have."""
    for shard in shards:
        for job in shard.jobs:
            for item in job.items:
                operation = item.operations[0]
                if isinstance(operation, MatrixOperation):
                    matrix = operation.matrices[0]
                    yield min(matrix.rows, row_step(operation)) * matrix.cols
            if job.sources and (update := job.sources[0].update):
                yield 2 * math.prod(update.right.shape[-2:])  # Each stripe holds all of it.
