"""The one sequence of kernel calls that encodes a matrix, and those that read codes back.

Every function adds what it finds to the report at the address `report`.
"""

import math
from functools import cache

from msgspec import Struct

from fp8conv import _native
from fp8conv._native import ScaleSource, Task
from fp8conv.formats.format import Format, Part
from fp8conv.formats.method import AlreadyStored, Fixed, FromFile, Method, Nearest, Tolerance
from fp8conv.kernels.workspace import NATIVE_DTYPES, Matrix, Workspace

Addresses = dict[Part, int]
_DEFAULT_METHOD = Method()


class EncodeRequest(Struct, gc=False):
    values: Matrix
    format: Format
    method: Method
    parts: Addresses  # If the codes' address is 0, only the scales are computed.
    report: int
    measure: bool = True
    amax: int = 0  # The address of a grid from `find_amax`, if the groups reach beyond `values`.
    groups_before: int = 0  # Where these rows' scales start in the grid of a `FromFile`.


def encode(workspace: Workspace, request: EncodeRequest) -> None:
    """Write the scales, unless they are already stored, and then the codes."""
    backend, task = workspace.backend, _prepare(workspace, request)
    if request.values.by_columns:
        backend.encode_transposed(task, None)
        return
    if backend.needs_two_passes(task):
        grid = workspace.scratch(4 * task.groups)
        backend.zero(grid, 4 * task.groups)
        backend.find_amax(task, grid)
        _scales_from_amax(workspace, task, grid, request.format)
    backend.encode(task)


def encode_both_ways(workspace: Workspace, rows: EncodeRequest, columns: EncodeRequest) -> None:
    """Encode a matrix and its transpose, both in 1x32 groups, from one read."""
    workspace.backend.encode_transposed(_prepare(workspace, columns), _prepare(workspace, rows))


def amax_grid_bytes(format: Format, cols: int) -> int:
    """The size of a grid for `find_amax`, in a format whose groups span all rows."""
    return 4 * format.grid(1, cols).cols


def find_amax(workspace: Workspace, values: Matrix, format: Format, grid: int, report: int) -> None:
    """Raise each entry of the grid to its group's largest magnitude in these values."""
    task = make_task(values, format, _DEFAULT_METHOD, {}, report)
    workspace.backend.find_amax(task, grid)


def decode(
    workspace: Workspace, format: Format, parts: Addresses, values: Matrix, report: int
) -> None:
    """Fill `values`. If their address is 0, only check the codes and the scales."""
    workspace.backend.decode(make_task(values, format, _DEFAULT_METHOD, parts, report))


def compare_codes(
    workspace: Workspace,
    expected: Matrix,
    format: Format,
    rounding: Nearest,
    parts: Addresses,
    tolerance: Tolerance,
    report: int,
) -> None:
    task = make_task(expected, format, Method(rounding=rounding), parts, report)
    workspace.backend.compare(task, clip=tolerance.clip, slack=tolerance.slack)


def make_task(
    values: Matrix, format: Format, method: Method, parts: Addresses, report: int
) -> Task:
    native = _native_format(format, method.rounding, method.round_scales_down)
    codes, scales = parts.get("codes", 0), parts.get("scales", 0)
    dtype = NATIVE_DTYPES[values.dtype]
    return Task(native, dtype, values.rows, values.cols, values.address, codes, scales, report)


def _prepare(workspace: Workspace, request: EncodeRequest) -> Task:
    """The task, with its scales stored if they do not have to be found from its values."""
    values, format, choice = request.values, request.format, request.method.scales
    task = make_task(values, format, request.method, request.parts, request.report)
    task.measure = request.measure
    if isinstance(choice, AlreadyStored):
        task.scale_source = ScaleSource.given
        return task
    if format.scales.layout.tile_cols > 1:
        _clear_padding(workspace, request)
    if request.amax:
        _scales_from_amax(workspace, task, request.amax, format)
    elif isinstance(choice, Fixed):
        _store_given_scales(workspace, task, workspace.repeat(choice.value, task.groups))
    elif isinstance(choice, FromFile):
        grid = workspace.upload_bytes(choice.grid.read(request.groups_before, task.groups))
        _store_given_scales(workspace, task, grid)
    return task


def _clear_padding(workspace: Workspace, request: EncodeRequest) -> None:
    """Tiles of scales can reach past the grid, and no kernel writes those places."""
    format, rows, cols = request.format, request.values.rows, request.values.cols
    if math.prod(format.padded_grid(rows, cols)) > math.prod(format.grid(rows, cols)):
        size = format.byte_ranges(range(rows), cols)["scales"].size
        workspace.backend.zero(request.parts["scales"], size)


def _scales_from_amax(workspace: Workspace, task: Task, grid: int, format: Format) -> None:
    workspace.backend.make_scales(task, grid, format.element.largest)
    task.scale_source = ScaleSource.from_amax


def _store_given_scales(workspace: Workspace, task: Task, grid: int) -> None:
    """The scale that takes a number to the code 1 is that number, rounded to the stored type."""
    workspace.backend.make_scales(task, grid, 1.0)
    task.scale_source = ScaleSource.given


@cache
def _native_format(format: Format, rounding: Nearest, round_scales_down: bool) -> _native.Format:
    lowest, highest = rounding.limits(format.element)
    return _native.Format(
        element=_native.Element[format.element.name],
        scale=_native.ScaleType[format.scales.type.name],
        layout=_native.Layout[_NATIVE_LAYOUTS[format.scales.layout.name]],
        group_rows=format.group.rows,
        group_cols=format.group.cols,
        pad_to=format.padded_cols(1),
        unsigned_codes=format.packing is not None and format.packing.unsigned,
        round_scales_down=round_scales_down,
        ties_away=rounding.ties_away_from_zero,
        lowest=lowest,
        highest=highest,
    )


_NATIVE_LAYOUTS = {"linear": "linear", "128x4": "tiles128x4", "8x4": "tiles8x4"}
