"""A plan is plain data: shards of jobs, each of which makes products from a few source tensors."""

from typing import Literal

from msgspec import Struct

from fp8conv.checkpoint.header import Output, Shape, Tensor, write_header
from fp8conv.checkpoint.weights import Weight
from fp8conv.scheme import Scheme

Action = Literal[
    "copy",  # The bytes as they are, which must hold no NaN.
    "check",  # Nothing is written: their checksum, and whether they hold NaN.
    "checksum",  # Nothing is written: only their checksum.
    "values",  # The values, decoded if need be, in the output's dtype.
    "encode",  # Codes and scales.
    "scales",  # Scales alone.
    "fake",  # Encoded, then decoded again.
    "scan",  # Nothing is written: look for codes and scales that are no numbers.
    "compare",  # Nothing is written: measure `against`.
    "maxima",  # Nothing is written: the first pass of groups that span stripes.
]

BYTE_ACTIONS = ("copy", "check", "checksum")

# Weights that lie one above the other. Nearly always, one.
Matrix = tuple[Weight, ...]


class Comparison(Struct, gc=False):
    """Encoded values to hold against a source; `clip` and `slack` are as in csrc/task.h."""

    matrices: list[Weight]
    clip: float
    slack: float


class Product(Struct, gc=False):
    """One weight of the result, made from rows [start, start + rows) of each of its job's
    matrices, or of their transposes."""

    name: str
    shape: Shape
    action: Action
    outputs: tuple[Output, ...] = ()  # What the action makes comes first, then any with `data`.
    rows: int = 0
    cols: int = 0
    start: int = 0
    transposed: bool = False
    scheme: Scheme | None = None
    packed: bool = False
    share: str | None = None  # Products with the same one have one scale.
    given: Tensor | float | None = None  # A grid of scales in a file, or one for all.
    smoothing: bytes | None = None  # The float32 shift vector, then the smooth vector.
    against: Comparison | None = None
    kept: str | None = None  # Why it is not quantized.


class Job(Struct, gc=False):
    matrices: tuple[Matrix, ...]
    products: tuple[Product, ...]

    @property
    def name(self) -> str:
        return self.products[0].name

    @property
    def inputs(self) -> list[Tensor]:
        return [part for matrix in self.matrices for weight in matrix for part in weight.parts]

    @property
    def outputs(self) -> list[Output]:
        return [output for product in self.products for output in product.outputs]

    def reading_only(self) -> "Job":
        """The job that just checksums this one's source."""
        return Job(self.matrices, (Product(self.name, (), "checksum"),))


class Shard(Struct):
    """One output file, and the unit of resuming and of work on a cluster.

    Without `metadata` it is a bare file, not safetensors. Without a `path`, nothing is written.
    """

    name: str
    jobs: list[Job]
    size: int = 0  # Of the data.
    metadata: dict[str, str] | None = None
    sharers: dict[str, list[Job]] = {}  # All the jobs, in any shard, of each share in this one.
    path: str | None = None

    def header(self) -> bytes:
        if self.metadata is None:
            return b""
        outputs = [output for job in self.jobs for output in job.outputs]
        return write_header(sorted(outputs, key=lambda output: output.offset), self.metadata)


def copy_job(tensor: Tensor, kept: str | None = None, write: bool = True) -> Job:
    outputs = (Output(tensor.name, tensor.dtype, tensor.shape),) if write else ()
    product = Product(tensor.name, tensor.shape, "copy" if write else "check", outputs, kept=kept)
    return Job(((Weight(tensor.name, tensor.shape, tensor),),), (product,))


def checksum_job(tensor: Tensor) -> Job:
    return copy_job(tensor).reading_only()


def matrices_of(weight: Weight) -> tuple[Matrix, ...]:
    if len(weight.shape) == 2:
        return ((weight,),)
    return tuple((matrix,) for matrix in weight.matrices())


def plain_job(weight: Weight, dtype: str, kept: str) -> Job:
    """A weight as an ordinary tensor: copied if it is one, else decoded to `dtype`."""
    if weight.encoding is None:
        return copy_job(weight.tensor, kept)
    outputs = (Output(weight.name, dtype, weight.shape),)
    rows, cols = weight.shape[-2:]
    product = Product(weight.name, weight.shape, "values", outputs, rows, cols, kept=kept)
    product.transposed = weight.column_major
    return Job(matrices_of(weight), (product,))
