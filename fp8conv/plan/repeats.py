"""Makes the job of one expert from that of another, which is several times quicker than afresh."""

from msgspec.structs import replace

from fp8conv.checkpoint.header import Output
from fp8conv.checkpoint.weights import Weight
from fp8conv.formats.method import FromFile
from fp8conv.plan.jobs import Item, Job
from fp8conv.plan.operations import Encode
from fp8conv.plan.values import Stored


def lone_encoding(job: Job) -> tuple[Encode, Stored] | None:
    """The job's operation and values, if all that it does is encode one plain matrix by itself."""
    operations = job.items[0].operations
    if (
        len(job.items) > 1
        or len(operations) > 1
        or not isinstance(operation := operations[0], Encode)
    ):
        return None
    if operation.shared_amax or isinstance(operation.method.scales, FromFile):
        return None
    values = operation.matrices[0]
    return (
        (operation, values) if len(operation.matrices) == 1 and isinstance(values, Stored) else None
    )


def can_be_repeated(job: Job) -> bool:
    return job.name.endswith(".weight") and lone_encoding(job) is not None


def borrowing(example: Job, weight: Weight) -> Job:
    return Job((weight,), example.items, example.source_bytes, borrows_items=True)


def repeated(example: Job, weight: Weight) -> Job:
    (item,) = example.items
    (operation,) = item.operations
    assert isinstance(operation, Encode)
    stem, cut = weight.name.removesuffix("weight"), len(item.name) - len("weight")
    outputs = {
        part: Output(stem + each.name[cut:], each.dtype, each.shape, each.size)
        for part, each in operation.outputs.items()
    }
    values = replace(operation.matrices[0], tensor=weight.tensor)
    own = Encode((values,), operation.format, operation.method, None, outputs)
    item = Item(weight.name, weight.shape, (own,), item.scheme, outputs=tuple(outputs.values()))
    return Job((weight,), (item,), example.source_bytes)
