"""Which weights of the output come from which of the source's, for converting and verifying."""

from msgspec import Struct

from fp8conv.architectures import experts
from fp8conv.checkpoint.header import Shape
from fp8conv.checkpoint.weights import Weight
from fp8conv.plan.values import Values, row_slice, transposed, values_of


class Derived(Struct, frozen=True, gc=False):
    """A weight of the output, before it is known how that will be stored."""

    name: str
    shape: Shape
    source_name: str
    origin: Weight | Values  # All of a weight of the source, or a part of one of its matrices.

    @property
    def matrices(self) -> tuple[Values, ...]:
        origin = self.origin
        return tuple(map(values_of, origin.matrices())) if isinstance(origin, Weight) else (origin,)


class Source(Struct, frozen=True, gc=False):
    """A weight of the source, or one expert's matrix of it, and the weights that it becomes."""

    weight: Weight
    derived: tuple[Derived, ...]


def whole(weight: Weight) -> Source:
    return Source(weight, (Derived(weight.name, weight.shape, weight.name, weight),))


def split_stack(stack: Weight, is_transposed: bool) -> list[Source]:
    """Loaders take quantized experts one by one, each as [out, in] weights."""
    size, sources = experts.single_size(stack, is_transposed), []
    shape = tuple(size)
    for expert, matrix in enumerate(stack.matrices()):
        values = transposed(values_of(matrix)) if is_transposed else values_of(matrix)
        derived = [
            Derived(
                f"{module}.weight", shape, stack.name, row_slice(values, i * size.rows, size.rows)
            )
            for i, module in enumerate(experts.single_modules(stack, expert))
        ]
        sources.append(Source(matrix, tuple(derived)))
    return sources
