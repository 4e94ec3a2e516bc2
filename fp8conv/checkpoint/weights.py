"""A weight: a plain tensor, or codes together with all that decodes them."""

import math

from msgspec import Struct, field
from msgspec.structs import replace

from fp8conv.checkpoint.header import Shape, Tensor
from fp8conv.checkpoint.lazy import Lazy
from fp8conv.formats.format import Format, Part


class Smoothing(Struct, frozen=True):
    """A value for each column. What is quantized is `(x + shift) * smooth`."""

    shift: Tensor
    smooth: Tensor


class Unscaled(Struct, frozen=True):
    """The values were cast to FP8, and have no scale."""

    is_layer: bool  # A layer's weights are small, so large codes show that its scales were lost.


class RowMaxima(Struct, frozen=True):
    """What is stored for each row is its largest magnitude, and not its scale."""


class WordsDownColumns(Struct, frozen=True):
    """Each 32-bit word holds the codes of four rows in one column."""


class Slabs(Struct, frozen=True):
    """The rows lie in several places of a tensor that other weights share, as do their scales."""

    pieces: tuple[Tensor, ...]  # Of the codes, in order. All have the same size.
    scale_rows: tuple[int, ...]  # For each row of groups, its row in the tensor of scales.


# How another tool's tensors differ from their format. runtime/quirks.py undoes that as it reads.
Quirk = Unscaled | RowMaxima | WordsDownColumns | Slabs


class Encoding(Struct, frozen=True, gc=False):
    """How a weight is stored, and in which tensors."""

    format: Format
    parts: dict[Part, Tensor]
    smoothing: Smoothing | None = None
    extras: tuple[Tensor, ...] = ()  # They belong to the weight, but play no part in decoding it.
    columnwise: "Weight | None" = None  # A second copy of the values, quantized column-wise.
    quirk: Quirk | None = None
    is_one_matrix: bool = False  # Whatever its shape, as a bias or a convolution's filters can be.

    @property
    def inputs(self) -> list[Tensor]:
        """The tensors that are read to decode the weight."""
        if isinstance(self.quirk, Slabs):
            return [*self.quirk.pieces, self.parts["scales"]]
        vectors = [self.smoothing.shift, self.smoothing.smooth] if self.smoothing else []
        return [*self.parts.values(), *vectors]


class Lengths(Struct, frozen=True):
    """DoRA's length for each row or, `of_columns`, for each column."""

    tensor: Tensor
    of_columns: bool
    factors: Lazy[bytes] = field(default_factory=Lazy)  # Those of columns take a pass of their own.


class Update(Struct, frozen=True, gc=False):
    """An adapter adds `scale * left @ right` to a matrix as it is stored, or to each of a stack.

    All its tensors are float32.
    """

    left: Tensor
    right: Tensor
    scale: float
    is_rounded: bool = False  # To the weight's type, before it is added.
    lengths: Lengths | None = None

    @property
    def inputs(self) -> list[Tensor]:
        return [self.left, self.right, *([self.lengths.tensor] if self.lengths else ())]

    def of_matrix(self, index: int) -> "Update":
        """The update of one matrix of a stack."""
        left, right = (_part_of(each, index, each.shape[0]) for each in (self.left, self.right))
        return replace(
            self,
            left=replace(left, shape=left.shape[1:]),
            right=replace(right, shape=right.shape[1:]),
        )


class Weight(Struct, frozen=True, gc=False):
    """`name` and `shape` are those of the values. `tensor` holds the values, or their codes."""

    name: str
    shape: Shape
    tensor: Tensor
    encoding: Encoding | None = None
    update: Update | None = None

    @property
    def inputs(self) -> list[Tensor]:
        """The tensors that are read to get the values."""
        own = self.encoding.inputs if self.encoding else [self.tensor]
        return own + self.update.inputs if self.update else own

    @property
    def tensors(self) -> list[Tensor]:
        """Every tensor that belongs to it."""
        if self.encoding is None:
            return [self.tensor]
        copy = self.encoding.columnwise
        return [*self.encoding.inputs, *self.encoding.extras, *(copy.inputs if copy else ())]

    @property
    def plain_dtype(self) -> str:
        """Its dtype if it is written unquantized and nobody has asked for another."""
        return "BF16" if self.encoding else self.tensor.dtype

    @property
    def is_one_matrix(self) -> bool:
        """Whether its codes or its update treat it as one matrix, whatever its shape."""
        if self.update:
            return len(self.update.left.shape) == 2
        return self.encoding is not None and self.encoding.is_one_matrix

    def matrices(self) -> list["Weight"]:
        """A weight of more than two dimensions is a stack of matrices. These are they."""
        if len(self.shape) == 2:
            return [self]
        if self.is_one_matrix:
            return [self.as_one_matrix()]
        count = math.prod(self.shape[:-2])
        return [self._matrix(index, count) for index in range(count)]

    def as_one_matrix(self) -> "Weight":
        return replace(self, shape=one_matrix(self.shape))

    def _matrix(self, index: int, count: int) -> "Weight":
        def cut(tensor: Tensor) -> Tensor:
            is_for_all = math.prod(tensor.shape) == 1  # One scale serves the whole stack.
            return tensor if is_for_all else _part_of(tensor, index, count)

        encoding = self.encoding
        if encoding:
            encoding = replace(encoding, parts={p: cut(t) for p, t in encoding.parts.items()})
        update = self.update.of_matrix(index) if self.update else None
        return Weight(self.name, self.shape[-2:], cut(self.tensor), encoding, update)


def _part_of(tensor: Tensor, index: int, count: int) -> Tensor:
    size = tensor.size // count
    offset, bytes_after = tensor.offset + index * size, (count - 1 - index) * size
    return replace(tensor, offset=offset, size=size, bytes_after=bytes_after)


def one_matrix(shape: Shape) -> Shape:
    """All but the first dimension make a row. A vector is one row."""
    return (shape[0], math.prod(shape[1:])) if len(shape) > 1 else (1, math.prod(shape))


def plain_weight(tensor: Tensor) -> Weight:
    return Weight(tensor.name, tensor.shape, tensor)


def module_of(name: str) -> str:
    return name.removesuffix(".weight")


def sibling(name: str, leaf: str) -> str:
    """The name of a tensor that goes with a weight.

    `M.weight` and `input_scale` give `M.input_scale`. A bare parameter `P` and `weight_scale` give
    `P_scale`.
    """
    if name.endswith(".weight"):
        return name.removesuffix("weight") + leaf
    return f"{name}_{leaf.removeprefix('weight_')}"
