"""An executor runs shards: on this machine's threads, or on a Ray cluster."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from msgspec import Struct

from fp8conv.plan.jobs import Job, Shard
from fp8conv.plan.layout import unwritten_shards
from fp8conv.runtime.tally import JobResult
from fp8conv.storage.base import WritableStore

Progress = Callable[[int, int], None]  # It is called with the source bytes done, and their total.


class ShardResult(Struct, kw_only=True):
    size: int
    crc32: int
    jobs: list[JobResult]
    # For each shared amax that the shard uses, the checksums of what every job fed into it.
    amax_sources: dict[str, dict[str, int]]


OnFinished = Callable[[Shard, ShardResult], None]


class Executor(ABC):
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

    def run_unwritten(self, jobs: list[Job], progress: Progress | None) -> list[JobResult]:
        """The results, in order, of jobs whose outputs are only checksummed."""
        shards, results = unwritten_shards(jobs), {}

        def keep(shard: Shard, result: ShardResult) -> None:
            results[id(shard)] = result.jobs

        self.prepare(shards, None)
        self.run(shards, None, keep, progress)
        return [result for shard in shards for result in results[id(shard)]]
