"""What can be done with a tensor. A plan is made of these, and `runtime/` carries them out.

An operation with `matrices` works on each of them in turn, and its outputs hold the results one
after another. Nearly always there is just one.
"""

from msgspec import Struct

from fp8conv.checkpoint.floats import Floats
from fp8conv.checkpoint.header import Output, Tensor
from fp8conv.formats.format import Format, Part
from fp8conv.formats.method import Method, Nearest, Tolerance
from fp8conv.plan.values import Decoded, Stored, Values


class _Operation(Struct, frozen=True, gc=False, tag=True):
    pass


class AmaxSource(Struct, frozen=True, gc=False):
    job: str
    matrices: tuple[Values, ...]


class SharedAmax(Struct, frozen=True, eq=False):
    """The largest magnitude in several fused weights, which may lie in different shards."""

    name: str
    sources: list[AmaxSource]


class Copy(_Operation, frozen=True):
    """Writes a tensor's bytes as they are. Floats must not be NaN."""

    tensor: Tensor
    output: Output


class Constant(_Operation, frozen=True):
    """Writes a small tensor that does not come from the source."""

    data: bytes | Floats
    output: Output


class Precomputed(_Operation, frozen=True):
    """Writes a tensor that a fit has made. Its bytes lie in these pieces, in order."""

    pieces: tuple[Tensor, ...]
    output: Output


class Cast(_Operation, frozen=True):
    """Writes values as floats. Their dtype is the output's."""

    matrices: tuple[Values, ...]
    output: Output


class Encode(_Operation, frozen=True):
    """Quantizes, measures the error, and writes those parts that have an output.

    The matrices are as the format stores them.
    """

    matrices: tuple[Values, ...]
    format: Format
    method: Method
    shared_amax: SharedAmax | None
    outputs: dict[Part, Output]


class RoundTrip(_Operation, frozen=True):
    """Quantizes, measures the error, and writes what the codes decode to."""

    matrices: tuple[Values, ...]
    format: Format
    method: Method
    shared_amax: SharedAmax | None
    output: Output


class Checksum(_Operation, frozen=True):
    """Only reads a tensor, for its checksum."""

    tensor: Tensor


class ScanFloats(_Operation, frozen=True):
    """Looks for NaN in a tensor."""

    tensor: Tensor


class ScanCodes(_Operation, frozen=True):
    """Looks for codes and scales that are no numbers."""

    matrices: tuple[Decoded, ...]


class CompareCodes(_Operation, frozen=True):
    """Measures how far codes lie from the values in `matrices`."""

    matrices: tuple[Values, ...]
    actual: tuple[Decoded, ...]
    rounding: Nearest
    tolerance: Tolerance


class CompareFloats(_Operation, frozen=True):
    """Measures how far floats lie from the values in `matrices`."""

    matrices: tuple[Values, ...]
    actual: tuple[Stored, ...]


TensorOperation = Copy | Checksum | ScanFloats
MatrixOperation = Cast | Encode | RoundTrip | ScanCodes | CompareCodes | CompareFloats
Operation = Constant | Precomputed | TensorOperation | MatrixOperation


def outputs_of(operation: Operation) -> tuple[Output, ...]:
    if isinstance(operation, Encode):
        return tuple(operation.outputs.values())
    return (operation.output,) if isinstance(operation, _WITH_ONE_OUTPUT) else ()


_WITH_ONE_OUTPUT = (Copy, Constant, Precomputed, Cast, RoundTrip)
