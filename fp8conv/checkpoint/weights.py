"""A weight: a plain tensor, or codes together with all that decodes them."""

import math

from msgspec import Struct
from msgspec.structs import replace

from fp8conv.checkpoint.header import Shape, Tensor
from fp8conv.scheme import Scheme


class Encoding(Struct, frozen=True, gc=False):
    scheme: Scheme
    scales: Tensor
    packed: bool = False
    smoothing: tuple[Tensor, ...] = ()  # Shift and smooth.
    extras: tuple[Tensor, ...] = ()  # Belong to it, but play no part in decoding.
    twin: "Weight | None" = None  # The same values again, quantized column-wise.


class Weight(Struct, frozen=True, gc=False):
    """`name` and `shape` are those of the values, whatever form they are stored in."""

    name: str
    shape: Shape
    tensor: Tensor
    encoding: Encoding | None = None

    @property
    def column_major(self) -> bool:
        return self.encoding is not None and self.encoding.scheme.column_major

    @property
    def stored_shape(self) -> tuple[int, int]:
        """The rows and columns of one matrix as it lies, without padding."""
        rows, cols = self.shape[-2:]
        return (cols, rows) if self.column_major else (rows, cols)

    @property
    def parts(self) -> tuple[Tensor, ...]:
        """The tensors that are read to get the values."""
        if self.encoding is None:
            return (self.tensor,)
        return (self.tensor, self.encoding.scales, *self.encoding.smoothing)

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        """Every tensor that belongs to it."""
        if self.encoding is None:
            return (self.tensor,)
        twin = self.encoding.twin
        return (*self.parts, *self.encoding.extras, *(twin.parts[:2] if twin else ()))

    def matrices(self) -> list["Weight"]:
        """A stack as its matrices."""
        if len(self.shape) == 2:
            return [self]
        count, encoding = math.prod(self.shape[:-2]), self.encoding

        def cut(tensor: Tensor, i: int) -> Tensor:
            size = tensor.size // count
            after = (count - 1 - i) * size
            return replace(tensor, offset=tensor.offset + i * size, size=size, after=after)

        return [
            Weight(
                self.name,
                self.shape[-2:],
                cut(self.tensor, i),
                encoding and replace(encoding, scales=cut(encoding.scales, i)),
            )
            for i in range(count)
        ]


def module_of(name: str) -> str:
    return name.removesuffix(".weight")


def sibling(name: str, leaf: str) -> str:
    """The name of a tensor that goes with a weight: `M.weight` and `input_scale` give
    `M.input_scale`; a bare parameter `P` and `weight_scale` give `P_scale`."""
    if name.endswith(".weight"):
        return name[:-6] + leaf
    return f"{name}_{leaf.removeprefix('weight_')}"
