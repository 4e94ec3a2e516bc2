"""The stripe is the unit of work. Stripes are run in batches: read, run the kernels, write."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator

from msgspec import Struct

from fp8conv.checkpoint.header import Output, TensorRange
from fp8conv.runtime.lanes import Lane, Worker
from fp8conv.runtime.shared import SharedWork
from fp8conv.storage.base import Bytes

MAX_STRIPES_IN_BATCH = 256


class Write(Struct, gc=False):
    output: Output
    offset: int  # Within that tensor.
    data: Bytes


class Stripe(ABC):
    progress_bytes: int
    buffer_bytes: int
    band_bytes = 0
    needs: tuple[SharedWork, ...] = ()
    shares: object = None  # Stripes that have the same one go in one batch, which reads it once.
    prefers_cpu = False
    requires_cpu = False

    @abstractmethod
    def ranges(self) -> list[TensorRange]:
        """What it will read."""

    @abstractmethod
    def start(self, lane: Lane) -> None:
        """Read, and queue the kernels."""

    @abstractmethod
    def finish(self) -> list[Write]:
        """Call this once the lane has run its queue."""


class Batch:
    def __init__(self) -> None:
        self.stripes: list[Stripe] = []
        self.progress_bytes = self.buffer_bytes = self.band_bytes = 0

    def run(self, worker: Worker) -> list[Write]:
        """What to write. The bytes last until the worker's next batch."""
        stripes = self.stripes
        prefers_cpu, requires_cpu = True, False
        for stripe in stripes:
            for work in stripe.needs:
                work.finish(worker)
            prefers_cpu &= stripe.prefers_cpu
            requires_cpu |= stripe.requires_cpu
        lane = worker.fresh_lane(on_cpu=prefers_cpu or requires_cpu)
        if len(stripes) > 1:
            lane.read_ahead([each for stripe in stripes for each in stripe.ranges() if each.size])
        for stripe in stripes:
            stripe.start(lane)
        lane.run()
        writes = []
        for stripe in stripes:
            writes += stripe.finish()
        return writes

    def release(self) -> None:
        """Let go of the stripes, and so of their bands."""
        self.stripes.clear()


def batches(stripes: Iterable[Stripe], stripe_bytes: int) -> Iterator[Batch]:
    """Small stripes go together.

    Each call that waits hands Python's lock to another thread, which costs tens of microseconds.
    On object storage it also costs a round trip.
    """
    batch, limit, shared = Batch(), stripe_bytes + stripe_bytes // 4, None
    for stripe in stripes:
        is_full = batch.buffer_bytes + stripe.buffer_bytes > limit
        is_full |= len(batch.stripes) >= MAX_STRIPES_IN_BATCH
        must_join = stripe.shares is not None and stripe.shares is shared
        shared = stripe.shares or shared
        if batch.stripes and is_full and not must_join:
            yield batch
            batch = Batch()
        batch.stripes.append(stripe)
        batch.progress_bytes += stripe.progress_bytes
        batch.buffer_bytes += stripe.buffer_bytes
        batch.band_bytes = stripe.band_bytes
    if batch.stripes:
        yield batch
