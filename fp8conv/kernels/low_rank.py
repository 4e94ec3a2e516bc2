"""The kernels that merge an adapter into a matrix."""

from msgspec import Struct

from fp8conv.kernels.workspace import NATIVE_DTYPES, Matrix, Workspace


class LowRank(Struct, gc=False):
    """`scale * left @ right`. The factors are float32, and are given by their addresses."""

    left: int
    right: int
    rank: int
    scale: float
    is_rounded: bool  # To the type of the matrix, before it is added.


def add_low_rank(
    workspace: Workspace, base: Matrix, update: LowRank, sums: Matrix, report: int
) -> None:
    """`sums` has the type of `base`, or is float32."""
    is_wider = sums.dtype != base.dtype
    workspace.backend.add_low_rank(
        dtype=NATIVE_DTYPES[base.dtype],
        rows=base.rows,
        cols=base.cols,
        rank=update.rank,
        base=base.address,
        left=update.left,
        right=update.right,
        scale=update.scale,
        rounds_update=update.is_rounded,
        sums=sums.address,
        wide_sums=sums.address if is_wider else 0,
        report=report,
    )


def rescale(
    workspace: Workspace, sums: Matrix, vector: int, by_columns: bool, values: Matrix, report: int
) -> None:
    """Give each row of float32 `sums` its length in `vector` or, `by_columns`, multiply by that."""
    workspace.backend.rescale(
        dtype=NATIVE_DTYPES[values.dtype],
        rows=sums.rows,
        cols=sums.cols,
        sums=sums.address,
        vector=vector,
        by_columns=by_columns,
        values=values.address,
        report=report,
    )
