"""One shard under way: its batches, its output file and its result."""

import threading
from collections.abc import Iterator
from operator import itemgetter

from zlib_ng.zlib_ng import crc32

from fp8conv.plan.jobs import FileLayout, Shard
from fp8conv.runtime.batches import Batch, Stripe, Write, batches
from fp8conv.runtime.checksums import shifted
from fp8conv.runtime.executor import ShardResult
from fp8conv.runtime.jobs import Cutter
from fp8conv.runtime.lanes import Worker
from fp8conv.runtime.small_jobs import SmallJob, small_job
from fp8conv.runtime.tally import JobResult, Tally
from fp8conv.storage.base import Bytes, Sink, WritableStore

MAX_BACKLOG = 32 << 20  # Of bytes that wait in memory for an earlier part of an upload.


class ShardRun:
    def __init__(
        self, shard: Shard, store: WritableStore | None, cutter: Cutter, open_files: int
    ) -> None:
        self.shard, self.source_bytes = shard, shard.source_bytes
        self._store, self._cutter, self._open_files = store, cutter, open_files
        self._tallies: list[Tally | SmallJob] = []
        self._batches = batches(self._stripes(), cutter.stripe_bytes)
        self._layout: FileLayout | None = None
        self._sink: Sink | None = None
        self._opening = threading.Lock()

    @property
    def is_backlogged(self) -> bool:
        return self._sink is not None and self._sink.backlog > MAX_BACKLOG

    def next_batch(self) -> Batch | None:
        return next(self._batches, None)

    def run(self, batch: Batch, worker: Worker) -> None:
        layout = self._layout or self._open()
        writes = batch.run(worker)
        if self._sink:
            for offset, parts in _adjoining(writes, layout).items():
                self._sink.write(offset, parts)

    def finish(self) -> ShardResult:
        """Call this once all the batches have been run."""
        shard, layout = self.shard, self._open()
        for file in {tensor.file for job in shard.jobs for w in job.sources for tensor in w.inputs}:
            file.require_unchanged()
        results = [tally.result(job) for tally, job in zip(self._tallies, shard.jobs, strict=True)]
        first_passes = dict(item for tally in self._tallies for item in tally.first_passes.items())
        self._tallies, self._layout = [], None
        if self._sink and self._store and shard.path:
            self._sink.finish()
            self._sink = None
            self._store.sync_file(shard.path)
        return ShardResult(
            size=layout.size,
            crc32=_file_checksum(shard, layout, results) if shard.name else 0,
            jobs=results,
            amax_sources={job: tally.read.totals() for job, tally in first_passes.items()},
        )

    def abandon(self) -> None:
        if self._sink:
            self._sink.abandon()

    def _stripes(self) -> Iterator[Stripe]:
        for job in self.shard.jobs:
            if small := small_job(job, self._cutter.stripe_bytes):
                self._tallies.append(small)
                yield small
            else:
                self._tallies.append(tally := Tally())
                yield from self._cutter.stripes(job, tally)

    def _open(self) -> FileLayout:
        with self._opening:
            if self._layout is None:
                shard = self.shard
                layout = shard.layout() if shard.name else FileLayout(b"", {}, 0)
                if self._store and shard.path:
                    self._sink = self._store.create(shard.path, layout.size, self._open_files)
                    self._sink.write(0, [layout.header])
                self._layout = layout
            return self._layout


def _adjoining(writes: list[Write], layout: FileLayout) -> dict[int, list[Bytes]]:
    """The writes, joined into runs, by the offset in the file at which each run starts."""
    placed = [(layout.offsets[w.output.name] + w.offset, w.data) for w in writes if len(w.data)]
    placed.sort(key=itemgetter(0))
    runs: dict[int, list[Bytes]] = {}
    run: list[Bytes] = []
    end = -1
    for offset, data in placed:
        if offset != end:
            run = runs[offset] = []
        run.append(data)
        end = offset + len(data)
    return runs


def _file_checksum(shard: Shard, layout: FileLayout, results: list[JobResult]) -> int:
    crc = shifted(crc32(layout.header), layout.size - len(layout.header))
    written = {name: each for result in results for name, each in result.written.items()}
    for output in shard.outputs:
        end = layout.offsets[output.name] + output.size
        crc ^= shifted(written[output.name], layout.size - end)
    return crc
