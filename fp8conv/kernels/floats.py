"""The kernels that work on floats alone."""

from typing import NamedTuple

from fp8conv import _native
from fp8conv.checkpoint.header import BITS
from fp8conv.formats.format import FP8_PER_TENSOR
from fp8conv.formats.method import Method
from fp8conv.kernels.codec import make_task
from fp8conv.kernels.workspace import NATIVE_DTYPES, Matrix, Workspace

# The bits of infinity in each float type. Every larger magnitude is NaN.
_INFINITY = {
    "BF16": 0x7F80,
    "F16": 0x7C00,
    "F32": 0x7F80_0000,
    "F64": 0x7FF0 << 48,
    "F8_E5M2": 0x7C,
}
_E4M3_NAN = 0x7F  # That type has no infinity.


class SmoothingVectors(NamedTuple):
    """The addresses of two float32 vectors with a value for each column."""

    shift: int
    smooth: int


def smooth(
    workspace: Workspace, plain: Matrix, vectors: SmoothingVectors, smoothed: int, report: int
) -> None:
    """Write `(plain + shift) * smooth` to the address `smoothed`, as float32."""
    workspace.backend.smooth(_task(plain, report), smoothed, *vectors, undo=False)


def undo_smoothing(
    workspace: Workspace, smoothed: int, vectors: SmoothingVectors, plain: Matrix, report: int
) -> None:
    workspace.backend.smooth(_task(plain, report), smoothed, *vectors, undo=True)


def compare_floats(queue: _native.Queue, expected: Matrix, actual: Matrix, report: int) -> None:
    """It runs on the CPU, so all three addresses must be the host's."""
    queue.compare_floats(
        expected=expected.address,
        expected_dtype=NATIVE_DTYPES[expected.dtype],
        actual=actual.address,
        actual_dtype=NATIVE_DTYPES[actual.dtype],
        count=expected.rows * expected.cols,
        report=report,
    )


def has_non_finite(address: int, size: int, dtype: str, allow_infinity: bool) -> bool:
    """Whether a tensor's bytes in host memory hold NaN, or an infinity that is not allowed."""
    if dtype not in _INFINITY and dtype != "F8_E4M3":
        return False
    item_bytes = BITS[dtype] // 8
    largest = _native.largest_magnitude(address, size // item_bytes, item_bytes)
    if dtype == "F8_E4M3":
        return largest == _E4M3_NAN
    return largest > _INFINITY[dtype] if allow_infinity else largest >= _INFINITY[dtype]


def _task(values: Matrix, report: int) -> _native.Task:
    """These kernels use only a task's values, so any format will do."""
    return make_task(values, FP8_PER_TENSOR, Method(), {}, report)
