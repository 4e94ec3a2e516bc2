"""A lane is one worker thread's memory and queue of kernels, on the CPU or on a CUDA stream."""

import struct
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from operator import itemgetter

from msgspec import Struct

from fp8conv import _native
from fp8conv._native import view
from fp8conv.checkpoint.header import TensorRange
from fp8conv.kernels.report import REPORT_BYTES
from fp8conv.kernels.workspace import NATIVE_DTYPES, Matrix, new_matrix
from fp8conv.runtime.checksums import CRC32_FUNCTION, Checksums
from fp8conv.runtime.memory import Arena, GpuMemory, Pages, PinnedPages
from fp8conv.storage.base import Bytes, File

_MAX_GAP = 1 << 14  # Reading so many unwanted bytes costs less than another call.
_FILE_AND_START = itemgetter(0, 1)


class _Span(Struct, gc=False):
    file: File
    start: int
    end: int
    address: int = 0


class Lane:
    """On the CPU, kernels use host memory as it is.

    Addresses last until `reset`. No kernel, copy or checksum runs before `run`.
    """

    def __init__(
        self, host: Arena, device: Arena | None = None, backend: _native.Backend | None = None
    ) -> None:
        self.backend = _native.Queue(backend or _native.cpu_backend(1), CRC32_FUNCTION)
        self._host, self._device = host, device or host
        self._read_ahead: list[_Span] = []
        self._awaiting_crcs: list[Callable[[int], object]] = []
        # Matrices that stripes share, by the id of their values.
        self.loaded: dict[int, Matrix] = {}
        self.host = host.take  # Gives memory to read into and `upload`.
        self.scratch = self._device.take  # Gives memory for kernels.

    def on_cpu(self) -> "Lane":
        """A CPU lane in the same host memory, for use between this one's batches."""
        return Lane(self._host)

    def run(self) -> None:
        """Do all that has been queued."""
        receivers, self._awaiting_crcs = self._awaiting_crcs, []
        for receive, crc in zip(receivers, self.backend.run(), strict=True):
            receive(crc)

    def checksum(self, data: memoryview, receive: Callable[[int], object], is_result: bool) -> None:
        """`run` passes the CRC-32 of this host memory to `receive`. Kernels have yet to fill a
        result."""
        self.backend.checksum(data, is_result)
        self._awaiting_crcs.append(receive)

    def reset(self) -> None:
        self.backend.clear()
        self._read_ahead, self._awaiting_crcs = [], []
        self.loaded.clear()
        self._host.reset()
        self._device.reset()

    def close(self) -> None:
        pass

    def read_ahead(self, ranges: list[TensorRange]) -> None:
        """Read neighbouring ranges in one call, for `read` to find."""
        spans: list[_Span] = []
        places = [
            (id(r.tensor.file), r.tensor.offset + r.start, r.size, r.tensor.file) for r in ranges
        ]
        places.sort(key=_FILE_AND_START)
        last = None
        for _, start, size, file in places:
            if last and last.file is file and start - last.end <= _MAX_GAP:
                last.end = max(last.end, start + size)
            else:
                spans.append(last := _Span(file, start, start + size))
        for span in spans:
            span.address = self._read(span.file, span.start, span.end - span.start)
        self._read_ahead = spans

    def read(self, wanted: TensorRange, checksums: Checksums, to: int = 0) -> int:
        """The host address of a tensor's bytes, which is `to` if that is given."""
        tensor, size = wanted.tensor, wanted.size
        address = self.fetch(tensor.file, tensor.offset + wanted.start, size, to)
        bytes_after = tensor.size + tensor.bytes_after - wanted.start - size
        receive = partial(checksums.add, tensor.name, size, bytes_after)
        self.checksum(view(address, size), receive, is_result=False)
        return address

    def fetch(self, file: File, start: int, size: int, to: int = 0) -> int:
        """The same, without a checksum."""
        for span in self._read_ahead:
            is_inside = span.file is file and span.start <= start <= span.end - size
            if is_inside and (start - span.start) % 4 == 0:  # Kernels need aligned floats.
                return span.address + start - span.start
        return self._read(file, start, size, to)

    def _read(self, file: File, start: int, size: int, to: int = 0) -> int:
        address = to or self.host(size)
        if size:
            file.store.read_into(file, start, view(address, size))
        return address

    def upload(self, host: int, size: int) -> int:
        """The address at which kernels will find these bytes of host memory."""
        return host

    def download(self, address: int, size: int) -> memoryview:
        """Host memory that will hold these bytes once the kernels have run."""
        return view(address, size)

    def upload_columns(self, host: int, rows: int, width: int, pitch: int) -> tuple[int, int]:
        """The address and the pitch of rows that lie `pitch` bytes apart in any host memory."""
        return host, pitch

    def transposed(self, address: int, rows: int, cols: int, pitch: int, dtype: str) -> Matrix:
        """The transpose of a matrix whose rows lie `pitch` values apart."""
        result = new_matrix(self, cols, rows, dtype)
        self.backend.transpose(result.address, address, rows, cols, pitch, NATIVE_DTYPES[dtype])
        return result

    def upload_bytes(self, data: Bytes) -> int:
        host = self.host(len(data))
        view(host, len(data))[:] = data
        return self.upload(host, len(data))

    def repeat(self, value: float, count: int) -> int:
        return self.upload_bytes(struct.pack("<f", value) * count)

    def new_report(self) -> int:
        address = self.scratch(REPORT_BYTES)
        self.backend.zero(address, REPORT_BYTES)
        return address


class CudaLane(Lane):
    """Each has its own stream and pinned memory, so one lane's copies overlap another's kernels."""

    def __init__(self, size: int, device: int) -> None:
        self._stream = _native.cuda_create_stream(device)
        backend = _native.cuda_backend(device, self._stream)
        # The GPU also holds decoded or transposed values, and growing its memory takes long.
        super().__init__(Arena(PinnedPages, size), Arena(GpuMemory, 2 * size), backend)

    def upload(self, host: int, size: int) -> int:
        address = self.scratch(size)
        self.backend.copy(address, host, size)
        return address

    def upload_columns(self, host: int, rows: int, width: int, pitch: int) -> tuple[int, int]:
        pinned = self.host(rows * width)
        self.backend.copy_rows(pinned, host, rows, width, source_pitch=pitch)
        return self.upload(pinned, rows * width), width

    def download(self, address: int, size: int) -> memoryview:
        host = self.host(size)
        self.backend.copy(host, address, size)
        return view(host, size)

    def close(self) -> None:
        self.backend.clear()
        with suppress(_native.CudaError):
            self.backend.run()
            _native.cuda_destroy_stream(self._stream)


class Worker:
    """One thread's lanes.

    Copies, first passes and bands always take the CPU. They cost less there than the trip to a GPU
    would, and they need not wait for one to start.
    """

    def __init__(
        self, size: int, open_gpu: Callable[[int], Lane | None], stop: threading.Event
    ) -> None:
        """`open_gpu` gives None for as long as the CPU is to do the work."""
        self._size, self._open_gpu, self._stop = size, open_gpu, stop
        self._cpu = Lane(Arena(Pages, size))
        self._gpu: Lane | None = None

    def fresh_lane(self, on_cpu: bool) -> Lane:
        """A lane with nothing in it. Raises InterruptedError if the run is being stopped."""
        if self._stop.is_set():
            raise InterruptedError
        if not on_cpu and self._gpu is None:
            self._gpu = self._open_gpu(self._size)
            if self._gpu:
                self._cpu = self._gpu.on_cpu()
        lane = self._cpu if on_cpu or self._gpu is None else self._gpu
        lane.reset()
        return lane

    def close(self) -> None:
        if self._gpu:
            self._gpu.close()
