"""An adapter's two factors, as they must lie in order to be added to a weight."""

from msgspec import Struct

from fp8conv.checkpoint.derived import cast_tensor
from fp8conv.checkpoint.header import Shape
from fp8conv.checkpoint.strided import Spill, Strided
from fp8conv.checkpoint.weights import Update, Weight
from fp8conv.errors import InputError


class Product(Struct, frozen=True):
    """`left @ right`: two matrices, or two stacks of them."""

    left: Strided
    right: Strided

    @property
    def shape(self) -> Shape:
        return (*self.left.shape[:-1], self.right.shape[-1])

    def transposed(self) -> "Product":
        return Product(self.right.transposed(), self.left.transposed())

    def rows(self, start: int, count: int) -> "Product":
        return Product(self.left.narrowed(len(self.shape) - 2, start, count), self.right)

    def update(self, name: str, scale: float, is_rounded: bool, spill: Spill) -> Update:
        # Each stripe of a matrix reads all of the right factor.
        left = self.left.tensor(f"{name} (left)", spill)
        right = self.right.tensor(f"{name} (right)", spill, keep_local=True)
        return Update(cast_tensor(left, "F32"), cast_tensor(right, "F32"), scale, is_rounded)


def is_stored_transposed(weight: Weight) -> bool:
    return weight.encoding is not None and weight.encoding.format.transposed


def require_shape(module: str, shape: Shape, weight: Weight, wanted: Shape) -> None:
    if shape != wanted:
        raise InputError(
            f"the adapter's {module} is for a shape of {list(shape)}, but the base's {weight.name} "
            f"is {list(weight.shape)}; pass the base that it was trained on"
        )


def require_rank(module: str, rank: int, fits: bool) -> None:
    if not fits:
        raise InputError(
            f"the adapter's config gives {module} a rank of {rank}, which its tensors do not have; "
            "use the config that was saved with them"
        )
