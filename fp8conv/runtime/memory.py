"""Memory on the host and on GPUs, and an arena that hands it out."""

import ctypes
import mmap
from collections.abc import Callable
from contextlib import suppress

from fp8conv import _native
from fp8conv.formats.format import round_up

_HUGE_PAGE = 2 << 20
ALIGNMENT = 256


class Pages:
    """Zeroed host memory, which goes back to the system with this object."""

    def __init__(self, size: int) -> None:
        self.size = size
        mapped = round_up(size, _HUGE_PAGE) if size > _HUGE_PAGE // 2 else size
        self._map = mmap.mmap(-1, mapped, mmap.MAP_PRIVATE)
        with suppress(AttributeError, OSError):
            self._map.madvise(mmap.MADV_HUGEPAGE)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self._map))


class PinnedPages(Pages):
    """Host memory that a GPU copies at full speed. Pinning huge pages is far quicker than asking
    CUDA for pinned memory."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        _native.cuda_pin(self.address, size)

    def __del__(self) -> None:
        with suppress(_native.CudaError, AttributeError):
            _native.cuda_unpin(self.address)


class GpuMemory:
    def __init__(self, size: int) -> None:
        self.size, self.address = size, _native.cuda_allocate(size)

    def __del__(self) -> None:
        with suppress(_native.CudaError, AttributeError):
            _native.cuda_release(self.address)


class Arena:
    """Hands out memory until it is reset. It grows to fit the largest batch."""

    def __init__(self, allocate: Callable[[int], Pages | GpuMemory], size: int) -> None:
        self._allocate, self._size = allocate, size
        self._blocks: list[Pages | GpuMemory] = []
        self._next = self._end = self._taken = 0

    def take(self, size: int) -> int:
        size = (size + ALIGNMENT - 1) & -ALIGNMENT
        if self._next + size > self._end or not self._blocks:
            # The first block has the full size. Any other is only for what did not fit.
            self._use(self._allocate(size if self._blocks else max(size, self._size)))
        address = self._next
        self._next += size
        self._taken += size
        return address

    def reset(self) -> None:
        if len(self._blocks) > 1:  # The next batch gets one block that would have held this one.
            self._size = max(self._size, self._taken + self._taken // 8)
            self._blocks.clear()
        elif self._blocks:
            self._next = self._blocks[0].address
        self._taken = 0

    def _use(self, block: Pages | GpuMemory) -> None:
        self._blocks.append(block)
        self._next, self._end = block.address, block.address + block.size
