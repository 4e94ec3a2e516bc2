"""What a fit leaves for the plan: the bytes of weights, in files, and how they were chosen."""

from msgspec import Struct
from msgspec.structs import replace

from fp8conv.checkpoint.header import Output, Tensor
from fp8conv.manifest.version1 import ErrorFigures, FitRecord
from fp8conv.plan.jobs import Item, Job
from fp8conv.plan.operations import Checksum, Operation, Precomputed, outputs_of
from fp8conv.plan.statistics import Statistics
from fp8conv.storage.base import File

NEAREST, FEEDBACK, REFIT = "nearest", "search, feedback", "refit, search, feedback"


class Piece(Struct, frozen=True, array_like=True, gc=False):
    """Some of a tensor's bytes, in a file of the work folder."""

    file: str
    offset: int
    size: int


class FittedWeight(Struct, gc=False):
    """A kept weight has one too if smoothing changed it, and then has no steps and no error."""

    pieces: dict[str, list[Piece]] = {}  # By the name of each tensor that stores it.
    steps: str | None = None
    smoothed: bool = False
    error: ErrorFigures | None = None


class Fitted(Struct, kw_only=True):
    weights: dict[str, FittedWeight]
    files: dict[str, File]  # Those that the pieces name.
    record: FitRecord
    statistics: Statistics | None
    resumed_blocks: int


def with_fitted_weights(job: Job, fitted: Fitted) -> Job:
    """The job that copies the fit's bytes. It still reads its source, for the checksum."""
    if job.name not in fitted.weights:
        return job
    first, *others = (_copying(item, fitted) for item in job.items)
    operations = (*first.operations, *map(Checksum, job.inputs))
    return Job(job.sources, (replace(first, operations=operations), *others))


def _copying(item: Item, fitted: Fitted) -> Item:
    weight, (making, *constants) = fitted.weights[item.name], item.operations
    copies: list[Operation] = [
        Precomputed(_as_tensors(output, weight.pieces[output.name], fitted.files), output)
        for output in outputs_of(making)
    ]
    return replace(item, operations=(*copies, *constants), fit=weight.steps, error=weight.error)


def _as_tensors(output: Output, pieces: list[Piece], files: dict[str, File]) -> tuple[Tensor, ...]:
    tensors, left = [], output.size
    for piece in pieces:
        left -= piece.size
        file = files[piece.file]
        tensors.append(
            Tensor(output.name, "U8", (piece.size,), file, piece.offset, piece.size, left)
        )
    assert left == 0
    return tuple(tensors)
