"""What kernels measure, and the faults that they meet."""

import math
import struct
from typing import Self

from msgspec import Struct

from fp8conv.manifest.version1 import ErrorFigures

NON_FINITE, OVERFLOW, BAD_CODE, BAD_SCALE = 1, 2, 4, 8
_FAULTS = {
    NON_FINITE: "holds NaN or Inf",
    OVERFLOW: "has a scale or a decoded value that overflows its type",
    BAD_CODE: "holds a code that is NaN or Inf",
    BAD_SCALE: "has a scale that is zero, negative, NaN or Inf",
}
_LAYOUT = struct.Struct("ddQQQffIf")  # That of Report in csrc/task.h.
REPORT_BYTES = _LAYOUT.size
FLAGS_OFFSET = REPORT_BYTES - 8
_LARGEST_FLOAT = 3.4e38  # JSON has no infinity.


class Report(Struct, gc=False):
    signal: float = 0.0  # The sum of the squared values.
    noise: float = 0.0  # The sum of the squared errors.
    clipped: int = 0
    underflowed: int = 0
    excess: int = 0  # How many codes are further from their values than the tolerance allows.
    max_error: float = 0.0
    max_code: float = 0.0
    flags: int = 0
    max_value: float = 0.0  # The largest magnitude that the CPU decoded.

    @classmethod
    def unpack(cls, data: bytes | memoryview) -> Self:
        return cls(*_LAYOUT.unpack_from(data))

    def add(self, other: Self) -> None:
        self.signal += other.signal
        self.noise += other.noise
        self.clipped += other.clipped
        self.underflowed += other.underflowed
        self.excess += other.excess
        self.max_error = max(self.max_error, other.max_error)
        self.max_code = max(self.max_code, other.max_code)
        self.max_value = max(self.max_value, other.max_value)
        self.flags |= other.flags

    @property
    def sqnr(self) -> float | None:
        """Signal over noise in dB, or None if there is no noise."""
        if self.noise == 0:
            # Beside a huge given scale, both the values and their errors are too small to square.
            all_is_lost = self.signal == 0 and self.max_error > 0
            return 0.0 if all_is_lost else None
        ratio = self.signal / self.noise
        return 10 * math.log10(ratio) if 0 < ratio < math.inf else 0.0

    @property
    def fault(self) -> str | None:
        """If a flag was raised, the end of a sentence that starts with the tensor's name."""
        return next((text for flag, text in _FAULTS.items() if self.flags & flag), None)

    def figures(self) -> ErrorFigures:
        """The error, rounded as the manifest records it."""
        sqnr = self.sqnr
        return ErrorFigures(
            sqnr=None if sqnr is None else round(sqnr, 2),
            max_error=float(f"{min(self.max_error, _LARGEST_FLOAT):.4g}"),
            clipped=self.clipped,
            underflowed=self.underflowed,
        )
