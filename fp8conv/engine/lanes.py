"""A lane is one worker thread's memory and kernels: the CPU's, or a CUDA stream's."""

import ctypes
import mmap
import threading
from collections.abc import Callable
from contextlib import suppress

from fp8conv import _native
from fp8conv._native import view
from fp8conv.scheme import round_up
from fp8conv.storage.base import File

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
    """On the CPU, kernels use host memory as it is. Addresses last until `reset`."""

    def __init__(self, size: int) -> None:
        self.backend = _native.cpu_backend(1)
        self._host = self._device = _Arena(Pages, size)

    def host(self, size: int) -> int:
        """Memory to read into and `upload`."""
        return self._host.take(size)

    def scratch(self, size: int) -> int:
        """Memory for kernels."""
        return self._device.take(size)

    def upload(self, host: int, size: int) -> int:
        return host

    def upload_bytes(self, data: bytes | memoryview) -> int:
        host = self.host(len(data))
        view(host, len(data))[:] = data
        return self.upload(host, len(data))

    def download(self, address: int, size: int) -> memoryview:
        """The view holds the bytes once `wait` has returned."""
        return view(address, size)

    def wait(self) -> None:
        pass

    def reset(self) -> None:
        self._host.reset()
        self._device.reset()

    def close(self) -> None:
        pass


class CudaLane(Lane):
    """Each has its own stream and pinned memory, so one lane's copies overlap another's kernels."""

    def __init__(self, size: int, device: int) -> None:
        self._stream = _native.cuda_create_stream(device)
        self.backend = _native.cuda_backend(device, self._stream)
        self._host = _Arena(lambda size: _CudaMemory(size, pinned=True), size)
        self._device = _Arena(lambda size: _CudaMemory(size, pinned=False), size)

    def upload(self, host: int, size: int) -> int:
        address = self.scratch(size)
        _native.cuda_copy(address, host, size, self._stream)
        return address

    def download(self, address: int, size: int) -> memoryview:
        host = self.host(size)
        _native.cuda_copy(host, address, size, self._stream)
        return view(host, size)

    def wait(self) -> None:
        _native.cuda_synchronize(self._stream)

    def close(self) -> None:
        with suppress(_native.CudaError):
            self.wait()
            _native.cuda_destroy_stream(self._stream)


class Worker:
    """One thread's lanes. Copies, first passes and transposition always take the CPU's: they cost
    less there than the trip to a GPU would, and need not wait for one to start."""

    def __init__(
        self, size: int, open_lane: Callable[[int], Lane | None], stop: threading.Event
    ) -> None:
        self.cpu = Lane(size)
        self.fetched: list[tuple[File, int, memoryview]] = []  # Ranges read ahead.
        self._size, self._open_lane, self._stop = size, open_lane, stop
        self._lane: Lane | None = None

    @property
    def lane(self) -> Lane:
        if self._lane is None:
            self._lane = self._open_lane(self._size)
            if self._lane:
                self.cpu = Lane(self._size)  # Gives back the memory of the head start.
        return self._lane or self.cpu

    def read_into(self, file: File, offset: int, into: memoryview) -> None:
        if self._stop.is_set():
            raise InterruptedError
        for known, start, data in self.fetched:
            if known is file and start <= offset <= start + len(data) - len(into):
                into[:] = data[offset - start : offset - start + len(into)]
                return
        file.store.read_into(file, offset, into)

    def close(self) -> None:
        if self._lane:
            self._lane.close()
