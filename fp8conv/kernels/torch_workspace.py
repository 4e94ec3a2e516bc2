"""A workspace whose memory is torch's, on the CPU or on the current CUDA stream."""

from collections.abc import Iterator
from itertools import repeat

import torch
from torch import Tensor

from fp8conv import _native
from fp8conv.errors import InputError
from fp8conv.kernels.report import FLAGS_OFFSET, REPORT_BYTES, Report

DTYPE_NAMES = {torch.bfloat16: "BF16", torch.float16: "F16", torch.float32: "F32"}
_STATUSES_AT_ONCE = 1024


class Status:
    """What the kernels reported, still on their device."""

    def __init__(self, block: Tensor, index: int) -> None:
        self._block, self._index = block, index
        self.address = block.data_ptr() + index * REPORT_BYTES

    @property
    def flags(self) -> Tensor:
        """An int32 scalar that is 0 if all was well."""
        return self._block[self._index].view(torch.int32)[FLAGS_OFFSET // 4]

    def read(self) -> Report:
        """Wait, and return the flags and, after `measure=True`, the error figures."""
        return Report.unpack(self._block[self._index].cpu().numpy().tobytes())

    def check(self) -> None:
        """Wait, and raise `InputError` if a flag was raised."""
        if fault := self.read().fault:
            raise InputError(f"the tensor {fault}")


_unused_statuses: dict[tuple[torch.device, int | None], Iterator[Status]] = {}


class TorchWorkspace:
    """It may be dropped before its kernels run, because torch reuses memory in stream order."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._stream = device, None
        self._held: list[Tensor] = []
        if device.type == "cuda":
            stream = self._stream = torch.cuda.current_stream(device).cuda_stream
            self.backend = _native.cuda_backend(device.index, stream)
        elif device.type == "cpu":
            self.backend = _native.cpu_backend(torch.get_num_threads())
        else:
            raise InputError(f"tensors must be on the CPU or a CUDA device, not on {device}")

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def scratch(self, size: int) -> int:
        return self.hold(self.empty((size,), torch.uint8))

    def upload_bytes(self, data: bytes) -> int:
        return self.hold(torch.frombuffer(bytearray(data), dtype=torch.uint8).to(self.device))

    def repeat(self, value: float, count: int) -> int:
        return self.hold(self.empty((count,), torch.float32).fill_(value))

    def hold(self, tensor: Tensor) -> int:
        """The tensor's address, which stays valid for as long as the workspace lives."""
        self._held.append(tensor)
        return tensor.data_ptr()

    def new_status(self) -> Status:
        """Statuses are zeroed many at a time, as one more launch a call would cost several percent.

        A CUDA graph must zero its own each time that it is replayed, so it gets a single one.
        """
        if self._stream is not None and torch.cuda.is_current_stream_capturing():
            return Status(self.empty((1, REPORT_BYTES), torch.uint8).zero_(), 0)
        key = self.device, self._stream
        if status := next(_unused_statuses.get(key, iter(())), None):
            return status
        block = self.empty((_STATUSES_AT_ONCE, REPORT_BYTES), torch.uint8).zero_()
        _unused_statuses[key] = map(Status, repeat(block), range(1, _STATUSES_AT_ONCE))
        return Status(block, 0)

    def checked(self, what: str, tensor: Tensor, count: int, *dtypes: torch.dtype) -> Tensor:
        """The tensor, made contiguous, if kernels can safely read `count` items from it."""
        if tensor.device != self.device or tensor.dtype not in dtypes or tensor.numel() != count:
            raise InputError(
                f"{what} must be {count} values of {dtypes[0]} on {self.device}, not "
                f"{list(tensor.shape)} of {tensor.dtype} on {tensor.device}"
            )
        return in_memory(tensor)


def in_memory(tensor: Tensor) -> Tensor:
    """The tensor with its values lying in order in memory, which is how kernels read them."""
    if tensor.layout != torch.strided or tensor.is_nested:
        raise InputError("tensors must be dense; call to_dense() or to_padded_tensor() first")
    return tensor.resolve_neg().contiguous()  # torch may negate a tensor by only marking it.
