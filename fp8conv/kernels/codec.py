"""The one sequence of kernel calls that encodes a matrix, and those that read codes back.

Every function adds what it finds to the report at the address `report`.
"""

import math
from functools import cache

from msgspec import Struct

from fp8conv import _native
from fp8conv._native import ScaleSource, Task
from fp8conv.formats.format import FP8_PER_TENSOR, Format, Part
from fp8conv.formats.method import (
    AlreadyStored,
    Fixed,
    FromFile,
    Method,
    Nearest,
    ScaleRule,
    Tolerance,
)
from fp8conv.formats.types import Packing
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
    amax: int = 0  # The address of a grid from `find_amax`, if some scale reaches beyond `values`.
    groups_before: int = 0  # Where these rows' scales start in the grid of a `FromFile`.


def encode(workspace: Workspace, request: EncodeRequest) -> None:
    """Write the scales, unless they are already stored, and then the codes."""
    backend, task = workspace.backend, _prepare(workspace, request)
    if request.values.by_columns:
        backend.encode_transposed(task, None)
        return
    if backend.needs_two_passes(task):
        _scales_from_amax(workspace, task, _new_amax_grid(workspace, task), request.format)
    backend.encode(task)


def encode_both_ways(workspace: Workspace, rows: EncodeRequest, columns: EncodeRequest) -> None:
    """Encode a matrix and its transpose, both in 1x32 groups, from one read."""
    workspace.backend.encode_transposed(_prepare(workspace, columns), _prepare(workspace, rows))


def amax_grid_bytes(format: Format, cols: int) -> int:
    """The size of a grid for `find_amax`, in a format that has scales over all rows."""
    return 4 * _widest_groups(format).grid(1, cols).cols


def find_amax(workspace: Workspace, values: Matrix, format: Format, grid: int, report: int) -> None:
    """Raise each entry of the grid to the largest magnitude that its scale covers here."""
    task = make_task(values, _widest_groups(format), _DEFAULT_METHOD, {}, report)
    workspace.backend.find_amax(task, grid)


def _widest_groups(format: Format) -> Format:
    return FP8_PER_TENSOR if format.global_scale else format


def _new_amax_grid(workspace: Workspace, task: Task) -> int:
    grid = workspace.scratch(4 * task.groups)
    workspace.backend.zero(grid, 4 * task.groups)
    workspace.backend.find_amax(task, grid)
    return grid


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
    native = native_format(format, method.rounding, method.rule)
    codes, scales = parts.get("codes", 0), parts.get("scales", 0)
    dtype = NATIVE_DTYPES[values.dtype]
    task = Task(native, dtype, values.rows, values.cols, values.address, codes, scales, report)
    if format.global_scale:
        task.set_global_scale(parts["global_scale"], format.global_scale.divides)
    return task


def _prepare(workspace: Workspace, request: EncodeRequest) -> Task:
    """The task, with its scales stored if they do not have to be found from its values."""
    values, format, choice = request.values, request.format, request.method.scales
    task = make_task(values, format, request.method, request.parts, request.report)
    task.measure = request.measure
    if format.global_scale:
        _store_global_scale(workspace, task, request, format.global_scale.divides)
    if isinstance(choice, AlreadyStored):
        task.scale_source = ScaleSource.given
        return task
    if format.scales.layout.tile_cols > 1:
        _clear_padding(workspace, request)
    if request.amax and not format.global_scale:
        _scales_from_amax(workspace, task, request.amax, format)
    elif isinstance(choice, Fixed):
        _store_given_scales(workspace, task, workspace.repeat(choice.value, task.groups))
    elif isinstance(choice, FromFile):
        grid = workspace.upload_bytes(choice.grid.read(request.groups_before, task.groups))
        _store_given_scales(workspace, task, grid)
    return task


def _store_global_scale(
    workspace: Workspace, task: Task, request: EncodeRequest, as_reciprocal: bool
) -> None:
    choice, largest = request.method.global_scale, 1.0
    if isinstance(choice, AlreadyStored):
        return
    if isinstance(choice, Fixed):
        amax = workspace.repeat(choice.value, 1)
    else:
        whole = make_task(request.values, FP8_PER_TENSOR, _DEFAULT_METHOD, {}, request.report)
        amax = request.amax or _new_amax_grid(workspace, whole)
        largest = request.method.rule.largest_under_global_scale(request.format.element)
    if as_reciprocal:  # The codes come from the scale itself, so they are the same in any dialect.
        task.set_global_scale(workspace.scratch(4), divides=False)
    reciprocal = request.parts["global_scale"] if as_reciprocal else 0
    workspace.backend.make_global_scale(task, amax, largest, reciprocal)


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
def native_format(format: Format, rounding: Nearest, rule: ScaleRule) -> _native.Format:
    lowest, highest = rounding.limits(format.element)
    packing = format.packing or Packing(dtype=format.element.dtype)
    return _native.Format(
        element=_native.Element[format.element.name],
        scale=_native.ScaleType[format.scales.type.name],
        layout=_native.Layout[_NATIVE_LAYOUTS[format.scales.layout.name]],
        group_rows=format.group.rows,
        group_cols=format.group.cols,
        pad_to=format.padded_cols(1),
        unsigned_codes=packing.unsigned,
        high_nibble_first=packing.high_nibble_first,
        power_of_two=rule.power_of_two or format.scales.type.power_of_two,
        search=rule.search,
        scale_rounding=_native.ScaleRounding[rule.rounding],
        least_scale=rule.least_e4m3,
        ties_away=rounding.ties_away_from_zero,
        lowest=lowest,
        highest=highest,
    )


_NATIVE_LAYOUTS = {"linear": "linear", "128x4": "tiles128x4", "8x4": "tiles8x4"}
