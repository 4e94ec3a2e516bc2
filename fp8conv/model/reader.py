"""Reads weights from any storage into torch's memory, decoding them with our own kernels."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial

import torch
from safetensors.torch import _getdtype
from torch import Tensor

from fp8conv._native import CudaError
from fp8conv.checkpoint.header import Output, TensorRange
from fp8conv.errors import MachineError
from fp8conv.kernels.report import REPORT_BYTES, Report
from fp8conv.plan.jobs import Job
from fp8conv.plan.operations import Cast, Copy
from fp8conv.plan.values import Concatenated, InFile, RowSlice, Stored, Transposed, Values
from fp8conv.runtime.checksums import Checksums
from fp8conv.runtime.devices import cores, gpu_names, parse_device
from fp8conv.runtime.lanes import CudaLane, Lane
from fp8conv.runtime.memory import Arena, Pages
from fp8conv.runtime.rows import cut_rows, data_error, read_rows

PIECE_BYTES = 8 << 20
MAX_THREADS = 12

_Piece = Callable[[Lane, Checksums], None]


def choose_device(device: str) -> torch.device:
    """A GPU must suit both torch and our kernels."""
    gpus = parse_device(device)
    if gpus == []:
        return torch.device("cpu")
    number = gpus[0] if gpus else 0
    try:
        if number < min(torch.cuda.device_count(), len(gpu_names())):
            return torch.device("cuda", number)
        problem = f"torch has no cuda:{number}"
    except CudaError as error:
        problem = str(error)
    if gpus:
        raise MachineError(f"no usable GPU to run the model on: {problem}; use --device cpu")
    return torch.device("cpu")


def describe_device(device: torch.device) -> str:
    return f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else "cpu"


class WeightReader:
    """It takes the jobs that would dequantize a checkpoint, and writes to tensors, not to files."""

    def __init__(self, device: torch.device, remote: bool) -> None:
        self.device = device
        self._pool = ThreadPoolExecutor(MAX_THREADS if remote else min(MAX_THREADS, cores()))
        self._own = threading.local()
        self._lanes: list[Lane] = []

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        while self._lanes:
            self._lanes.pop().close()

    def read(self, jobs: list[Job], checksums: Checksums) -> list[Tensor]:
        operations = (job.items[0].operations[0] for job in jobs)
        return self._read([each for each in operations if isinstance(each, Copy | Cast)], checksums)

    def read_matrix(self, values: Values) -> Tensor:
        if isinstance(values, RowSlice):
            return self.read_matrix(values.inner)[values.start :][: values.rows]
        output = Output("", values.dtype, (values.rows, values.cols))
        return self._read([Cast((values,), output)], Checksums())[0]

    def _read(self, operations: list[Copy | Cast], checksums: Checksums) -> list[Tensor]:
        pieces: list[_Piece] = []
        tensors = [self._allocate(operation, pieces) for operation in operations]
        if self.device.type == "cuda":
            # torch's stream may still be using this memory for what it held before.
            torch.cuda.current_stream(self.device).record_event().synchronize()
        futures = [self._pool.submit(self._run, piece, checksums) for piece in pieces]
        wait(futures)  # Even after a failure, no thread may be left writing to the tensors.
        for future in futures:
            future.result()
        return tensors

    def _allocate(self, operation: Copy | Cast, pieces: list[_Piece]) -> Tensor:
        """The operation's tensor. The work that will fill it is added to `pieces`."""
        shape, dtype = operation.output.shape, _getdtype(operation.output.dtype)
        if isinstance(operation, Copy):
            tensor = torch.empty(shape, dtype=dtype, device=self.device)
            size = operation.tensor.size
            for start in range(0, size, PIECE_BYTES):
                part = TensorRange(operation.tensor, start, min(PIECE_BYTES, size - start))
                pieces.append(partial(_copy, part, tensor.data_ptr() + start))
            return tensor

        is_transposed = isinstance(operation.matrices[0], Transposed)
        if is_transposed:  # It is read as it lies, and torch gives a transposed view of that.
            shape = (*shape[:-2], shape[-1], shape[-2])
        tensor = torch.empty(shape, dtype=dtype, device=self.device)
        address = tensor.data_ptr()
        for values in (each for matrix in operation.matrices for each in _in_files(matrix)):
            for rows in cut_rows(
                range(values.rows), values.row_bytes, values.row_step, PIECE_BYTES
            ):
                pieces.append(partial(_decode, values, rows, address))
                address += len(rows) * values.row_bytes
        return tensor.mT if is_transposed else tensor

    def _run(self, piece: _Piece, checksums: Checksums) -> None:
        if not hasattr(self._own, "lane"):
            if self.device.type == "cuda":
                self._own.lane = CudaLane(PIECE_BYTES, self.device.index)
            else:
                self._own.lane = Lane(Arena(Pages, PIECE_BYTES))
            self._lanes.append(self._own.lane)
        self._own.lane.reset()
        piece(self._own.lane, checksums)


def _in_files(values: Values) -> tuple[InFile, ...]:
    if isinstance(values, Transposed):
        return _in_files(values.inner)
    if isinstance(values, Concatenated):
        return values.pieces
    assert isinstance(values, InFile)
    return (values,)


def _copy(part: TensorRange, to: int, lane: Lane, checksums: Checksums) -> None:
    lane.backend.copy(to, lane.read(part, checksums), part.size)
    lane.run()


def _decode(values: InFile, rows: range, to: int, lane: Lane, checksums: Checksums) -> None:
    if isinstance(values, Stored):
        _copy(values.ranges(rows)[0], to, lane, checksums)
        return
    address = lane.new_report()
    read_rows(lane, values, rows, checksums, address, to)
    downloaded = lane.download(address, REPORT_BYTES)
    lane.run()
    report = Report.unpack(downloaded)
    if report.flags:
        raise data_error(report, values.tensor.name, values.dtype)
