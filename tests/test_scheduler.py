"""The scheduler by itself, on shards whose batches are Python functions."""

import threading
import time
from functools import partial
from types import SimpleNamespace

import pytest

from fp8conv.runtime import scheduler
from fp8conv.runtime.scheduler import Scheduler, window_for
from fp8conv.runtime.shared import SharedWork

PATIENCE = 10  # Seconds. Only a test that is failing waits this long.


class FakeShard:
    """It logs what happens to it, in one list with the other shards."""

    is_backlogged = False

    def __init__(self, name, log, steps, band_bytes=0, on_finish=lambda: None):
        self.shard, self.source_bytes = name, 10 * len(steps)
        self._log, self._steps, self._band_bytes = log, iter(steps), band_bytes
        self._on_finish = on_finish

    def next_batch(self):
        step = next(self._steps, None)
        return step and SimpleNamespace(
            step=step, progress_bytes=10, band_bytes=self._band_bytes, release=lambda: None
        )

    def run(self, batch, worker):
        self._log.append(("start", self.shard))
        batch.step()
        self._log.append(("end", self.shard))

    def finish(self):
        self._on_finish()
        self._log.append(("finish", self.shard))
        return self.shard

    def abandon(self):
        self._log.append(("abandon", self.shard))


def schedule(shards, workers, on_finished=lambda *_: None, progress=None):
    def open_worker(number, stop):
        return SimpleNamespace(close=lambda: None)

    Scheduler(shards, workers, open_worker).run(on_finished, progress)


def nap():
    time.sleep(0.002)


def peak(log, up, down):
    level = highest = 0
    for event, _ in log:
        level += (event == up) - (event == down)
        highest = max(highest, level)
    return highest


@pytest.mark.parametrize("workers", [1, 2, 7])
def test_each_shard_is_finished_once_after_all_its_batches(workers):
    log, finished, seen = [], [], []
    shards = [FakeShard(count, log, [nap] * count) for count in range(12)]
    schedule(
        shards,
        workers,
        lambda shard, _: finished.append((shard, threading.current_thread())),
        lambda done, total: seen.append((done, total)),
    )
    assert sorted(finished) == [(count, threading.current_thread()) for count in range(12)]
    for count in range(12):
        events = [event for event, shard in log if shard == count and event in ("end", "finish")]
        assert events == ["end"] * count + ["finish"]
    assert seen == sorted(seen) and seen[-1] == (660, 660)


def test_workers_spread_over_shards_and_start_with_the_largest():
    log, together = [], threading.Barrier(3)
    wait = partial(together.wait, PATIENCE)
    shards = [FakeShard(size, log, [wait] + [nap] * size) for size in (4, 5, 6)]
    schedule([FakeShard("small", log, [nap]), *shards], workers=3)
    assert {shard for _, shard in log[:3]} == {4, 5, 6}


def test_only_a_window_of_shards_is_under_way():
    log = []
    schedule([FakeShard(name, log, [nap] * 5) for name in range(40)], workers=4)
    started, under_way = set(), []
    for event, shard in log:
        if event == "start":
            started.add(shard)
        elif event == "finish":
            started.remove(shard)
        under_way.append(len(started))
    assert max(under_way) <= window_for(4) + 4  # Each worker may be completing one more.


@pytest.mark.parametrize("slow_in", ["batch", "finish"])
def test_a_failure_waits_for_a_slow_shard_and_starts_nothing_more(slow_in):
    log, is_slow = [], threading.Event()

    def be_slow():
        is_slow.set()
        time.sleep(0.5)

    def fail():
        assert is_slow.wait(PATIENCE)
        raise ValueError("a NaN")

    if slow_in == "batch":
        slow = FakeShard("slow", log, [be_slow, nap, nap])
    else:
        slow = FakeShard("slow", log, [nap], on_finish=be_slow)
    with pytest.raises(ValueError, match="a NaN"):
        schedule([slow, FakeShard("bad", log, [fail])], workers=2)
    after_return = list(log)
    assert after_return[-3] == ("end" if slow_in == "batch" else "finish", "slow")
    assert sorted(after_return[-2:]) == [("abandon", "bad"), ("abandon", "slow")]
    assert after_return.count(("start", "slow")) == 1
    time.sleep(0.05)
    assert log == after_return


def test_an_error_in_the_callback_stops_the_workers_too():
    log = []

    def refuse(*_):
        raise OSError("the disk is full")

    with pytest.raises(OSError, match="disk is full"):
        schedule([FakeShard(name, log, [nap] * 3) for name in range(200)], 2, refuse)
    assert log[-1][0] == "abandon"
    assert sum(event == "finish" for event, _ in log) < 100


def test_an_interruption_does_not_wait_for_a_stuck_worker():
    release = threading.Event()

    def interrupt(*_):
        raise KeyboardInterrupt

    log = []
    with pytest.raises(KeyboardInterrupt):
        schedule(
            [FakeShard("stuck", log, [partial(release.wait, PATIENCE)])], 1, progress=interrupt
        )
    assert log == [("start", "stuck")]
    release.set()


def test_a_backlogged_upload_gets_one_worker():
    log = []
    shard = FakeShard("upload", log, [nap] * 30)
    shard.is_backlogged = True
    schedule([shard], workers=4)
    assert peak(log, "start", "end") == 1


def test_no_second_band_is_started_past_the_limit():
    log = []
    shards = [FakeShard(name, log, [nap] * 10, scheduler.MAX_BAND_MEMORY) for name in range(3)]
    schedule(shards, workers=3)
    starts = [shard for event, shard in log if event == "start"]
    # A shard's last batches may start just after the next shard's first.
    assert all(starts[10 * name + 2 : 10 * name + 8] == [name] * 6 for name in range(3))


def test_shared_work_is_done_once_and_its_failure_reaches_every_worker():
    done, errors = [], []

    def fail(worker):
        raise ValueError("a NaN")

    work = SharedWork(iter([*(lambda _, i=i: (nap(), done.append(i)) for i in range(20)), fail]))

    def finish():
        with pytest.raises(ValueError) as error:
            work.finish(None)
        errors.append((len(done), error.value))

    threads = [threading.Thread(target=finish) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(done) == list(range(20))
    assert errors == [(20, errors[0][1])] * 4
