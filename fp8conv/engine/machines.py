"""Opens the engine that a command runs on: this machine's workers, or a Ray cluster's."""

import gc
from collections.abc import Iterator
from contextlib import closing, contextmanager

from fp8conv.engine.jobs import JobResult
from fp8conv.engine.pipeline import Engine, Pipeline, Progress, ShardResult
from fp8conv.planning.layout import unwritten
from fp8conv.planning.plan import Job


@contextmanager
def open_engine(device: str, workers: int | None, ray: str | None) -> Iterator[Engine]:
    engine: Engine
    if ray is None:
        engine = Pipeline(device, workers)
    else:
        from fp8conv.engine.cluster import Cluster

        engine = Cluster(ray, device, workers)
    with closing(engine):
        yield engine


@contextmanager
def paused_collector() -> Iterator[None]:
    """Planning makes many objects and no garbage, and collections would double its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def run_unwritten(engine: Engine, jobs: list[Job], progress: Progress | None) -> list[JobResult]:
    """The results, in order, of jobs whose outputs are only checksummed."""
    shards = unwritten(jobs)
    engine.prepare(shards, None)
    results: dict[int, ShardResult] = {}
    engine.run(shards, None, lambda shard, result: results.update({id(shard): result}), progress)
    return [result for shard in shards for result in results[id(shard)].jobs]
