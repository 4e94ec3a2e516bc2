"""A plan is plain data: shards hold jobs, jobs hold items, and items hold operations."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import force_setattr

from fp8conv.checkpoint.header import BITS, Output, Shape, Tensor, write_header
from fp8conv.checkpoint.weights import Weight, plain_weight
from fp8conv.manifest.version1 import ErrorFigures
from fp8conv.plan.operations import Cast, Checksum, Copy, Operation, outputs_of
from fp8conv.plan.values import Values, decoded_as, values_of
from fp8conv.recipes.recipe import LayerScheme


class Item(Struct, frozen=True, gc=False):
    """One weight of the result, and one entry of the manifest. It has a scheme, or is kept."""

    name: str
    shape: Shape
    operations: tuple[Operation, ...]
    scheme: LayerScheme | None = None
    kept: str | None = None
    input_scale: float | None = None
    fit: str | None = None  # The steps of a fit that chose its codes.
    error: ErrorFigures | None = None  # If a fit has measured it already.
    outputs: tuple[Output, ...] = ()  # Those of the operations. It is filled in.

    def __post_init__(self) -> None:
        if not self.outputs:
            force_setattr(self, "outputs", sum(map(outputs_of, self.operations), ()))


class Job(Struct, frozen=True, gc=False):
    """The items that are made from the same weights of the source, which are then read once."""

    sources: tuple[Weight, ...]
    items: tuple[Item, ...]
    source_bytes: int = 0  # Of the values or codes, without scales. It is filled in.
    # In a dry run, a job may borrow the items of one that differs from it only in its names.
    borrows_items: bool = False

    def __post_init__(self) -> None:
        if not self.source_bytes:
            force_setattr(self, "source_bytes", sum([each.tensor.size for each in self.sources]))

    @property
    def name(self) -> str:
        return self.items[0].name

    @property
    def inputs(self) -> list[Tensor]:
        return [tensor for weight in self.sources for tensor in weight.inputs]

    def reading_only(self) -> "Job":
        """The job that only takes the checksums of what this one reads."""
        return Job(self.sources, (Item(self.name, (), tuple(map(Checksum, self.inputs))),))


class FileLayout(Struct):
    header: bytes
    offsets: dict[str, int]  # Of each output, from the start of the file.
    size: int


class Shard(Struct, frozen=True, kw_only=True):
    """One output file, and the unit of resuming and of work on a cluster."""

    jobs: list[Job]
    name: str = ""  # Empty if the jobs make no file.
    data_bytes: int = 0
    metadata: dict[str, str] | None = None  # None for a file that is not safetensors.
    path: str | None = None  # Where to write it. If None, only its checksums are computed.

    @property
    def source_bytes(self) -> int:
        return sum([job.source_bytes for job in self.jobs])

    @property
    def outputs(self) -> list[Output]:
        return [output for job in self.jobs for item in job.items for output in item.outputs]

    def layout(self) -> FileLayout:
        """Tensors lie in the order of their jobs, so that a file can be uploaded as it is made.

        Those whose size would put the next one out of alignment go last, the widest type first.
        """
        outputs = self.outputs
        odd = [output for output in outputs if output.size % 8]
        outputs = [output for output in outputs if output.size % 8 == 0]
        outputs += sorted(odd, key=lambda output: -BITS[output.dtype])
        header = b"" if self.metadata is None else write_header(outputs, self.metadata)
        offsets, position = {}, len(header)
        for output in outputs:
            offsets[output.name] = position
            position += output.size
        return FileLayout(header, offsets, position)


def single_job(weight: Weight, operation: Operation, kept: str | None = None) -> Job:
    return Job((weight,), (Item(weight.name, weight.shape, (operation,), kept=kept),))


def copy_job(tensor: Tensor) -> Job:
    return plain_job(plain_weight(tensor), tensor.dtype, kept=None)


def checksum_job(tensor: Tensor) -> Job:
    return single_job(plain_weight(tensor), Checksum(tensor))


def plain_job(weight: Weight, dtype: str, kept: str | None) -> Job:
    """A weight as an ordinary tensor. It is copied if it is one, and else decoded to `dtype`.

    One with an adapter's update keeps the type in which that is added.
    """
    if weight.update:
        dtype = weight.plain_dtype
    elif weight.encoding is None:
        output = Output(weight.name, weight.tensor.dtype, weight.shape)
        return single_job(weight, Copy(weight.tensor, output), kept)
    matrices = [values_of(matrix) for matrix in weight.matrices()]
    return single_job(weight, cast(matrices, Output(weight.name, dtype, weight.shape)), kept)


def cast(matrices: Sequence[Values], output: Output) -> Cast:
    return Cast(tuple(decoded_as(matrix, output.dtype) for matrix in matrices), output)
