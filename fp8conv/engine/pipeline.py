"""Runs shards on worker threads, keeping a window of output files open."""

import queue
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial

from msgspec import Struct
from zlib_ng.zlib_ng import crc32, crc32_combine

from fp8conv._native import CudaError
from fp8conv.engine.devices import Devices, cores
from fp8conv.engine.jobs import Context, JobResult, JobRun, product_step
from fp8conv.engine.lanes import Worker
from fp8conv.engine.stripes import Stripe, batches, run_batch
from fp8conv.errors import InputError, MachineError
from fp8conv.planning.plan import Job, Shard
from fp8conv.storage.base import Bytes, Sink, WritableStore

MOST_DEFAULT_WORKERS = 16
CPU_STRIPE, GPU_STRIPE, REMOTE_STRIPE = 4 << 20, 8 << 20, 8 << 20
STRIPE_MEMORY = 320 << 20  # For all workers; wide tensors get fewer of them.
BAND_MEMORY = 128 << 20  # Past this, no further band is started.
SINK_BACKLOG = 32 << 20

Progress = Callable[[int, int], None]  # Source bytes done, and in all.


class ShardResult(Struct):
    size: int
    crc32: int
    jobs: list[JobResult]
    sharers: dict[str, dict[str, int]]  # What first passes read, by job: its scales depend on that.


def source_bytes(job: Job) -> int:
    return sum([weight.tensor.size for matrix in job.matrices for weight in matrix])


def _decodes(job: Job) -> bool:
    return job.products[0].action in ("values", "scan")


OnFinished = Callable[[Shard, ShardResult], None]


class Engine(ABC):
    """Something that runs shards."""

    @abstractmethod
    def prepare(self, shards: list[Shard], store: WritableStore | None) -> None:
        """Fail now if the shards cannot be run."""

    @abstractmethod
    def run(
        self,
        shards: list[Shard],
        store: WritableStore | None,
        on_finished: OnFinished,
        progress: Progress | None,
    ) -> None:
        """Call `on_finished`, on this thread, for each shard once it is complete and synced.

        If anything fails, all work has stopped by the time that the error is raised.
        """

    @abstractmethod
    def describe(self) -> str:
        """What did the work."""

    def close(self) -> None:  # noqa: B027
        pass


class Pipeline(Engine):
    """The workers of this machine."""

    def __init__(self, device: str = "auto", workers: int | None = None) -> None:
        if workers is not None and not 1 <= workers <= 256:
            raise InputError(f"--workers must be from 1 to 256, not {workers}")
        self.devices, self._workers = Devices(device), workers

    def describe(self) -> str:
        return self.devices.describe()

    def prepare(self, shards: list[Shard], store: WritableStore | None) -> None:
        jobs = (j for shard in shards for j in shard.jobs if j.products[0].scheme or _decodes(j))
        self.devices.choose(sum(map(source_bytes, jobs)), self._workers or MOST_DEFAULT_WORKERS)

    def run(
        self,
        shards: list[Shard],
        store: WritableStore | None,
        on_finished: OnFinished,
        progress: Progress | None,
    ) -> None:
        stores = {store, *(s.jobs[0].inputs[0].file.store for s in shards if s.jobs)}
        remote = any(store and store.remote for store in stores)
        stripe = REMOTE_STRIPE if remote else GPU_STRIPE if self.devices.gpus else CPU_STRIPE
        # Remote reads mostly wait, so they get more workers than there are cores.
        count = self._workers or min(MOST_DEFAULT_WORKERS, 99 if remote else cores())
        products = (product for shard in shards for job in shard.jobs for product in job.products)
        widest = max((min(p.rows, product_step(p)) * p.cols * 3 for p in products), default=0)
        count = max(1, min(count, STRIPE_MEMORY // max(widest, 1)))
        _Run(shards, store, stripe, count, self.devices).run(on_finished, progress)


class _ShardRun:
    """One open shard. `busy`, `band_bytes` and `left` belong to the scheduler's lock."""

    def __init__(self, shard: Shard, size: int, run: "_Run") -> None:
        self.shard, self.size, self._run = shard, size, run
        self.busy, self.band_bytes, self.left = 0, 0, size
        self.sink: Sink | None = None
        self._header: bytes | None = None
        self._opening = threading.Lock()
        self._jobs: list[JobRun] = []
        self.batches = batches(self._stripes(), run.context.stripe)

    def _stripes(self) -> Iterator[Stripe]:
        context, shard = self._run.context, self.shard
        for job in shard.jobs:
            share = job.products[0].share
            run = JobRun(
                job, context, context.share(share, shard.sharers[share]) if share else None
            )
            self._jobs.append(run)
            yield from run.stripes()

    def open(self) -> bytes:
        with self._opening:
            if self._header is None:
                header, store = self.shard.header(), self._run.store
                if store and self.shard.path:
                    self.sink = store.create(
                        self.shard.path, len(header) + self.shard.size, self._run.streams
                    )
                    self.sink.write(0, [header])
                self._header = header
            return self._header

    def run(self, batch: list[Stripe], worker: Worker) -> None:
        start, writes = len(self.open()), run_batch(batch, worker)
        if self.sink is None:
            return
        runs: list[tuple[int, list[Bytes]]] = []
        end = -1
        for offset, data in sorted(writes, key=lambda write: (write[0], len(write[1]))):
            if offset != end:
                runs.append((offset, []))
            runs[-1][1].append(data)
            end = offset + len(data)
        for offset, parts in runs:
            self.sink.write(start + offset, parts)

    def finish(self) -> ShardResult:
        shard, header = self.shard, self.open()
        for file in {tensor.file for job in shard.jobs for tensor in job.inputs}:
            file.require_unchanged()
        results = [run.result() for run in self._jobs]
        crc = crc32_combine(crc32(header), 0, shard.size)
        for job, result in zip(shard.jobs, results, strict=True):
            for output in job.outputs if shard.path else ():
                crc ^= crc32_combine(
                    result.written[output.name], 0, shard.size - output.offset - output.size
                )
        passes = (self._run.context.first_passes[share] for share in shard.sharers)
        sharers = {run.job.name: run.result().read for first in passes for run in first.runs}
        self._jobs = []
        if self.sink and self._run.store and shard.path:
            self.sink.finish()
            self.sink = None
            self._run.store.sync_file(shard.path)
        return ShardResult(len(header) + shard.size, crc, results, sharers)


def _urgency(run: _ShardRun) -> tuple[int, int]:
    """Writes to one file take turns, so spread the workers, and let no file be left to the end."""
    return run.busy, -run.left


class _Run:
    def __init__(
        self,
        shards: list[Shard],
        store: WritableStore | None,
        stripe: int,
        workers: int,
        devices: Devices,
    ) -> None:
        self.store, self.context = store, Context(stripe)
        self._devices, self._workers = devices, workers
        # A few more files than workers, so that the last ones are not left to be written alone.
        self._window = workers + workers // 4
        self.streams = max(
            1, min(self._window, sum(shard.metadata is not None for shard in shards))
        )
        runs = [_ShardRun(shard, sum(map(source_bytes, shard.jobs)), self) for shard in shards]
        self._all, self._waiting = runs, deque(sorted(runs, key=lambda run: -run.size))
        self._open: list[_ShardRun] = []
        self._done = 0
        self._stop = threading.Event()
        self._changed = threading.Condition()
        self._events: queue.SimpleQueue[tuple[Shard, ShardResult] | BaseException] = (
            queue.SimpleQueue()
        )

    def run(self, on_finished: OnFinished, progress: Progress | None) -> None:
        total, left = sum(run.size for run in self._all), len(self._all)
        threads = [
            threading.Thread(target=self._work, args=(i,), daemon=True)
            for i in range(self._workers)
        ]
        self._running, patience = len(threads), None
        for thread in threads:
            thread.start()
        try:
            while left:
                try:
                    event = self._events.get(timeout=0.1)
                except queue.Empty:
                    event = None
                if isinstance(event, BaseException):
                    raise event
                if event:
                    left -= 1
                    on_finished(*event)
                if progress:
                    progress(self._done if left else total, total)
        except KeyboardInterrupt:
            patience = 0.5  # Nothing is deleted after an interruption, so a stuck worker can stay.
            raise
        finally:
            self._stop.set()
            with self._changed:
                self._changed.notify_all()
                self._changed.wait_for(lambda: not self._running, timeout=patience)

    def _take(self) -> tuple[_ShardRun, list[Stripe]] | None:
        """The next batch of the least busy open shard or, with no batch, a shard to finish."""
        with self._changed:
            while not self._stop.is_set():
                while self._waiting and len(self._open) < self._window:
                    self._open.append(self._waiting.popleft())
                if not self._open:
                    return None
                ready = self._open
                if sum([run.band_bytes for run in ready]) >= BAND_MEMORY:
                    ready = [run for run in ready if run.band_bytes]
                ready = [
                    r for r in ready if not (r.busy and r.sink and r.sink.backlog > SINK_BACKLOG)
                ]
                if not ready:
                    self._changed.wait()
                    continue
                run = min(ready, key=_urgency)
                if batch := next(run.batches, None):
                    run.left -= sum([stripe.size for stripe in batch])
                    run.busy += 1
                    run.band_bytes = batch[-1].band.size if batch[-1].band else 0
                    return run, batch
                self._open.remove(run)
                if not run.busy:
                    return run, []
            return None

    def _work(self, number: int) -> None:
        worker = Worker(
            self.context.stripe * 8 // 5, partial(self._devices.lane, number), self._stop
        )
        try:
            while taken := self._take():
                run, batch = taken
                if batch:
                    run.run(batch, worker)
                    with self._changed:
                        self._done += sum([stripe.size for stripe in batch])
                        batch.clear()  # Lets go of its bands.
                        run.busy -= 1
                        self._changed.notify_all()
                        if run.busy or run in self._open:
                            continue
                self._events.put((run.shard, run.finish()))
        except CudaError as error:
            remedy = "run the command again to resume, with --device cpu if it recurs"
            self._events.put(MachineError(f"the GPU failed: {error}; {remedy}"))
        except MemoryError:
            self._events.put(
                MachineError("out of memory; run the command again with fewer --workers")
            )
        except BaseException as error:
            self._events.put(error)
        finally:
            worker.close()
            with self._changed:
                self._running -= 1
                for run in self._all if not self._running else ():
                    if run.sink:
                        run.sink.abandon()
                self._changed.notify_all()
