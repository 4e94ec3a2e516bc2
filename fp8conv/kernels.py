"""The compiled kernels in terms of schemes and addresses, for the pipeline and `ops` alike."""

import math
import struct
from collections.abc import Callable
from functools import cache
from typing import Self

from msgspec import Struct

from fp8conv import _native
from fp8conv._native import Backend, Task
from fp8conv.scheme import QMAX, Scheme, round_up

DTYPES = {"BF16": _native.Dtype.bf16, "F16": _native.Dtype.f16, "F32": _native.Dtype.f32}

NON_FINITE, OVERFLOW, BAD_CODE, BAD_SCALE = 1, 2, 4, 8
_FAULTS = {
    NON_FINITE: "holds NaN or Inf",
    OVERFLOW: "has a scale or a decoded value that overflows its type",
    BAD_CODE: "holds a code that is NaN or Inf",
    BAD_SCALE: "has a scale that is zero, negative, NaN or Inf",
}
_REPORT = struct.Struct("ddQQQffI4x")  # Report in csrc/task.h.
REPORT_BYTES = _REPORT.size
FLAGS_OFFSET = REPORT_BYTES - 8


class Report(Struct, gc=False):
    """What kernels measured, and the faults they met."""

    signal: float = 0.0
    noise: float = 0.0
    clipped: int = 0
    underflowed: int = 0
    excess: int = 0
    max_error: float = 0.0
    max_code: float = 0.0
    flags: int = 0

    @classmethod
    def unpack(cls, data: bytes | memoryview) -> Self:
        return cls(*_REPORT.unpack_from(data))

    def add(self, other: Self) -> None:
        self.signal += other.signal
        self.noise += other.noise
        self.clipped += other.clipped
        self.underflowed += other.underflowed
        self.excess += other.excess
        self.max_error = max(self.max_error, other.max_error)
        self.max_code = max(self.max_code, other.max_code)
        self.flags |= other.flags

    @property
    def sqnr(self) -> float | None:
        """Signal over noise in dB; None if there is no noise."""
        if self.noise == 0:  # Or too small to square, next to a given scale.
            return None if self.signal or not self.max_error else 0.0
        ratio = self.signal / self.noise
        return 10 * math.log10(ratio) if 0 < ratio < math.inf else 0.0

    @property
    def fault(self) -> str | None:
        """The end of a sentence that starts with the tensor's name, if a flag was raised."""
        return next((text for flag, text in _FAULTS.items() if self.flags & flag), None)


class Codec:
    """A scheme, ready for the kernels. `packed` codes are stored as code + 128, four to a word."""

    def __init__(self, scheme: Scheme, packed: bool) -> None:
        self.scheme = scheme
        self._alignment = 4 if packed else scheme.alignment
        self._extents = scheme.extents
        self._format = _native.Format(
            _native.Element[scheme.dtype],
            _native.ScaleType[scheme.scale],
            _native.Layout[scheme.scale_layout],
            scheme.scale_rounding == "floor",
            scheme.ties == "away",
            packed,
            *scheme.limits,
        )

    def pitch(self, cols: int) -> int:
        return round_up(cols, self._alignment)

    def task(
        self,
        dtype: str,
        rows: int,
        cols: int,
        values: int,
        codes: int,
        scales: int,
        report: int,
        measure: bool = False,
    ) -> Task:
        """Describe one stored matrix. The caller answers for the memory behind the addresses."""
        geometry = rows, cols, self.pitch(cols), *self._extents
        return Task(self._format, DTYPES[dtype], *geometry, values, codes, scales, report, measure)

    def clear_padding(self, backend: Backend, rows: int, cols: int, scales: int) -> None:
        """Zero the scales first if their layout has places that no kernel writes."""
        scheme = self.scheme
        if scheme.scale_layout == "linear":
            return
        if scheme.scale_shape(rows, cols) != scheme.grid(rows, cols):
            backend.zero(scales, scheme.scale_bytes(rows, cols))

    def quantize(self, backend: Backend, task: Task, scratch: Callable[[int], int]) -> None:
        """Write the task's codes, and its scales unless given. `scratch` lends so many bytes."""
        if not task.given and not backend.one_pass(task):
            grid = scratch(4 * task.groups)
            backend.zero(grid, 4 * task.groups)
            backend.find_max(task, grid)
            backend.make_scales(task, grid, QMAX[self.scheme.dtype])
            task.given = task.fitted = True
        backend.encode(task)


@cache
def codec_for(scheme: Scheme, packed: bool = False) -> Codec:
    return Codec(scheme, packed)
