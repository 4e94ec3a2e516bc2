"""The stripe is the unit of work. Stripes are run in batches: read, run the kernels, write."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator

from msgspec import Struct

from fp8conv.checkpoint.header import TensorRange
from fp8conv.runtime.lanes import Lane, Worker
from fp8conv.runtime.shared import SharedWork
from fp8conv.storage.base import Bytes

MAX_STRIPES_IN_BATCH = 256


class Write(Struct, gc=False):
    output: str
    offset: int  # Within that tensor.
    data: Bytes


class Stripe(ABC):
    ranges: list[TensorRange]  # What it reads.
    progress_bytes: int
    buffer_bytes: int
    band_bytes = 0
    needs: tuple[SharedWork, ...] = ()
    uses_kernels = True
    prefers_cpu = False
    requires_cpu = False

    @abstractmethod
    def start(self, lane: Lane) -> None:
        """Read, and queue the kernels."""

    @abstractmethod
    def finish(self) -> list[Write]:
        """Call this once the lane has run its queue."""


class Batch:
    def __init__(self, stripes: list[Stripe]) -> None:
        self._stripes = stripes
        self.progress_bytes = sum([stripe.progress_bytes for stripe in stripes])
        self.band_bytes = stripes[-1].band_bytes

    def run(self, worker: Worker) -> list[Write]:
        """What to write. The bytes last until the worker's next batch."""
        stripes = self._stripes
        for stripe in stripes:
            for work in stripe.needs:
                work.finish(worker)
        on_cpu = all(s.prefers_cpu for s in stripes) or any(s.requires_cpu for s in stripes)
        lane = worker.fresh_lane(on_cpu)
        if len(stripes) > 1:
            lane.read_ahead([each for stripe in stripes for each in stripe.ranges if each.size])
        for stripe in stripes:
            stripe.start(lane)
        if any(stripe.uses_kernels for stripe in stripes):
            lane.backend.wait()
        return [write for stripe in stripes for write in stripe.finish()]

    def release(self) -> None:
        """Let go of the stripes, and so of their bands."""
        self._stripes.clear()


def batches(stripes: Iterable[Stripe], stripe_bytes: int) -> Iterator[Batch]:
    """Small stripes go together.

    Each call that waits hands Python's lock to another thread, which costs tens of microseconds.
    On object storage it also costs a round trip.
    """
    batch: list[Stripe] = []
    size, limit = 0, stripe_bytes + stripe_bytes // 4
    for stripe in stripes:
        if batch and (size + stripe.buffer_bytes > limit or len(batch) == MAX_STRIPES_IN_BATCH):
            yield Batch(batch)
            batch, size = [], 0
        batch.append(stripe)
        size += stripe.buffer_bytes
    if batch:
        yield Batch(batch)
