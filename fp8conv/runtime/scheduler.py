"""Deals batches out to worker threads, keeping a window of shards open."""

import queue
import threading
from collections import deque
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import NamedTuple

from msgspec import Struct

from fp8conv.runtime.batches import Batch
from fp8conv.runtime.executor import OnFinished, Progress, ShardResult
from fp8conv.runtime.lanes import Worker
from fp8conv.runtime.shards import ShardRun

MAX_BAND_MEMORY = 128 << 20  # Past this, no further band is started.
PROGRESS_EVERY = 0.1  # Seconds.
INTERRUPT_PATIENCE = 0.5


def window_for(workers: int) -> int:
    """How many shards are open at once. A few extra keep the last from being written alone."""
    return workers + workers // 4


class _Slot:
    """A shard's state in the scheduler. It belongs to the scheduler's lock."""

    def __init__(self, run: ShardRun) -> None:
        self.run = run
        self.bytes_dealt_less_total = -run.source_bytes  # The lower, the more is left.
        self.workers = self.band_bytes = 0
        self.is_dealt_out = False


_URGENCY = attrgetter("workers", "bytes_dealt_less_total")
_BAND_BYTES = attrgetter("band_bytes")


class _Finished(NamedTuple):
    run: ShardRun
    result: ShardResult


class _Assignment(Struct):
    slot: _Slot
    batch: Batch | None  # None means that the shard is to be finished.


class Scheduler:
    def __init__(
        self,
        runs: Sequence[ShardRun],
        workers: int,
        open_worker: Callable[[int, threading.Event], Worker],
    ) -> None:
        self._runs, self._workers, self._open_worker = runs, workers, open_worker
        largest_first = sorted(runs, key=lambda run: -run.source_bytes)
        self._waiting = deque(map(_Slot, largest_first))
        self._window = window_for(workers)
        self._open: list[_Slot] = []
        self._bytes_done, self._threads_running = 0, workers
        self._stop, self._changed = threading.Event(), threading.Condition()
        self._events: queue.SimpleQueue[_Finished | BaseException] = queue.SimpleQueue()

    def run(self, on_finished: OnFinished, progress: Progress | None) -> None:
        """If anything fails, every worker has stopped before the error is raised."""
        for number in range(self._workers):
            threading.Thread(target=self._work, args=(number,), daemon=True).start()
        patience = None
        try:
            self._report(on_finished, progress)
        except KeyboardInterrupt:
            patience = INTERRUPT_PATIENCE  # Nothing is deleted next, so a stuck worker can stay.
            raise
        finally:
            self._stop.set()
            with self._changed:
                self._changed.notify_all()
                self._changed.wait_for(lambda: not self._threads_running, timeout=patience)

    def _report(self, on_finished: OnFinished, progress: Progress | None) -> None:
        total, unfinished = sum(run.source_bytes for run in self._runs), len(self._runs)
        while unfinished:
            try:
                event = self._events.get(timeout=PROGRESS_EVERY)
            except queue.Empty:
                event = None
            if isinstance(event, BaseException):
                raise event
            if event:
                unfinished -= 1
                on_finished(event.run.shard, event.result)
            if progress:
                progress(min(self._bytes_done, total) if unfinished else total, total)

    def _work(self, number: int) -> None:
        worker = self._open_worker(number, self._stop)
        try:
            while assignment := self._next_assignment():
                slot, batch = assignment.slot, assignment.batch
                if batch:
                    slot.run.run(batch, worker)
                if batch is None or self._was_last(slot, batch):
                    self._events.put(_Finished(slot.run, slot.run.finish()))
        except BaseException as error:
            self._events.put(error)
        finally:
            worker.close()
            self._leave()

    def _next_assignment(self) -> _Assignment | None:
        with self._changed:
            while not self._stop.is_set():
                while self._waiting and len(self._open) < self._window:
                    self._open.append(self._waiting.popleft())
                if not self._open:
                    return None
                slot = self._most_urgent()
                if slot is None:
                    self._changed.wait()
                elif batch := slot.run.next_batch():
                    slot.bytes_dealt_less_total += batch.progress_bytes
                    slot.workers += 1
                    slot.band_bytes = batch.band_bytes
                    return _Assignment(slot, batch)
                else:
                    self._open.remove(slot)
                    slot.is_dealt_out = True
                    if not slot.workers:
                        return _Assignment(slot, None)
            return None

    def _most_urgent(self) -> _Slot | None:
        """Writes to one file take turns. So spread the workers, and leave no file to the end."""
        ready = sorted(self._open, key=_URGENCY)
        holds_enough_bands = sum(map(_BAND_BYTES, ready)) >= MAX_BAND_MEMORY
        for slot in ready:
            would_start_band = holds_enough_bands and not slot.band_bytes
            if not would_start_band and not (slot.workers and slot.run.is_backlogged):
                return slot
        return None

    def _was_last(self, slot: _Slot, batch: Batch) -> bool:
        """Note that a batch is done, and say whether its shard has no other left."""
        with self._changed:
            batch.release()
            self._bytes_done += batch.progress_bytes
            slot.workers -= 1
            self._changed.notify_all()
            return slot.is_dealt_out and not slot.workers

    def _leave(self) -> None:
        with self._changed:
            self._threads_running -= 1
            if not self._threads_running:
                for run in self._runs:
                    run.abandon()
            self._changed.notify_all()
