"""A lane is one worker thread's memory and kernels: the CPU's, or a CUDA stream's."""

import ctypes
import mmap
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from fp8conv import _native
from fp8conv._native import view
from fp8conv.scheme import round_up
from fp8conv.storage.base import Bytes, File

_HUGE_PAGE = 2 << 20


class Pages:
    """Zeroed host memory, which goes back to the system with this object."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._map = mmap.mmap(
            -1, round_up(size, _HUGE_PAGE) if size > 1 << 20 else size, mmap.MAP_PRIVATE
        )
        with suppress(AttributeError, OSError):
            self._map.madvise(mmap.MADV_HUGEPAGE)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self._map))


class _CudaMemory:
    """A GPU's memory or, with `pinned`, host memory that the GPU copies from at full speed."""

    def __init__(self, size: int, pinned: bool) -> None:
        self.size = size
        if pinned:  # Pinning huge pages is far quicker than allocating pinned memory.
            pages = Pages(size)
            self.address = pages.address
            _native.cuda_pin(pages.address, size)
            self.release = lambda: _native.cuda_unpin(pages.address)
        else:
            self.address = address = _native.cuda_allocate(size)
            self.release = lambda: _native.cuda_release(address)

    def __del__(self) -> None:
        with suppress(_native.CudaError, AttributeError):
            self.release()


class _Arena:
    """Hands out memory until it is reset, and grows to fit the largest stripe."""

    def __init__(self, allocate: Callable[[int], Pages | _CudaMemory], size: int) -> None:
        self._allocate, self._size = allocate, size
        self._blocks: list[Pages | _CudaMemory] = []
        self._free = self._taken = 0

    def take(self, size: int) -> int:
        size = (size + 255) & -256
        if size > self._free or not self._blocks:
            self._blocks.append(
                self._allocate(size if self._blocks and size else max(size, self._size))
            )
            self._free = self._blocks[-1].size
        block = self._blocks[-1]
        self._free -= size
        self._taken += size
        return block.address + block.size - self._free - size

    def reset(self) -> None:
        if len(self._blocks) > 1:
            self._size = max(self._size, self._taken + self._taken // 8)
            self._blocks.clear()
        self._free, self._taken = self._blocks[0].size if self._blocks else 0, 0


class Lane:
    """On the CPU, kernels use host memory as it is. Addresses last until `reset`, and nothing
    happens before `queue.wait()`."""

    def __init__(
        self, host: _Arena, device: _Arena | None = None, backend: _native.Backend | None = None
    ) -> None:
        self.queue = _native.Queue(backend or _native.cpu_backend(1))
        self._arenas = host, device or host
        self.host = host.take  # Memory to read into and `upload`.
        self.scratch = (device or host).take  # Memory for kernels.

    def on_cpu(self) -> "Lane":
        """A CPU lane in the same host memory, for use between this one's batches."""
        return Lane(self._arenas[0])

    def upload(self, host: int, size: int) -> int:
        return host

    def upload_bytes(self, data: Bytes) -> int:
        host = self.host(len(data))
        view(host, len(data))[:] = data
        return self.upload(host, len(data))

    def download(self, address: int, size: int) -> memoryview:
        return view(address, size)

    def reset(self) -> None:
        self.queue.clear()
        for arena in self._arenas:
            arena.reset()

    def close(self) -> None:
        pass


class CudaLane(Lane):
    """Each has its own stream and pinned memory, so one lane's copies overlap another's kernels."""

    def __init__(self, size: int, device: int) -> None:
        self._stream = _native.cuda_create_stream(device)
        host, own = (_Arena(partial(_CudaMemory, pinned=pinned), size) for pinned in (True, False))
        super().__init__(host, own, _native.cuda_backend(device, self._stream))

    def upload(self, host: int, size: int) -> int:
        address = self.scratch(size)
        self.queue.copy(address, host, size)
        return address

    def download(self, address: int, size: int) -> memoryview:
        host = self.host(size)
        self.queue.copy(host, address, size)
        return view(host, size)

    def close(self) -> None:
        self.queue.clear()
        with suppress(_native.CudaError):
            self.queue.wait()
            _native.cuda_destroy_stream(self._stream)


class Worker:
    """One thread's lanes. Copies, first passes and transposition always take the CPU: they cost
    less there than the trip to a GPU would, and need not wait for one to start."""

    def __init__(
        self, size: int, open_gpu: Callable[[int], Lane | None], stop: threading.Event
    ) -> None:
        self.cpu = Lane(_Arena(Pages, size))
        self._size, self._open_gpu, self._stop = size, open_gpu, stop
        self._lane: Lane | None = None
        self._fetched: list[tuple[File, int, int, int]] = []  # A start, an end and an address.

    @property
    def lane(self) -> Lane:
        if self._lane is None:
            self._lane = self._open_gpu(self._size) or self.cpu
            self.cpu = self._lane.on_cpu()
        return self._lane

    def reset(self, lane: Lane) -> None:
        if self._stop.is_set():
            raise InterruptedError
        self._fetched = []
        lane.reset()

    def read_ahead(self, lane: Lane, spans: list[tuple[File, int, int]]) -> None:
        self._fetched = [(file, a, b, self.fetch(lane, file, a, b - a)) for file, a, b in spans]

    def fetch(self, lane: Lane, file: File, offset: int, size: int, to: int = 0) -> int:
        """The host address of a range of a file: `to`, or one in the lane's memory."""
        for known, start, end, address in self._fetched:
            if known is file and start <= offset <= end - size and (offset - start) % 4 == 0:
                return address + offset - start
        to = to or lane.host(size)
        if size:
            file.store.read_into(file, offset, view(to, size))
        return to

    def close(self) -> None:
        if self._lane:
            self._lane.close()
