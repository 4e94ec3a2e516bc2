"""Turns each decision into a job, with the operations that the recipe's `output` asks for."""

from functools import cache

from msgspec.structs import replace

from fp8conv.checkpoint.floats import Floats
from fp8conv.checkpoint.header import Output
from fp8conv.checkpoint.weights import module_of, sibling
from fp8conv.dialects.base import Target
from fp8conv.dialects.raw import COLUMNWISE_SUFFIX, RAW
from fp8conv.errors import InputError
from fp8conv.formats.format import Format
from fp8conv.formats.method import FromFile, Method
from fp8conv.formats.types import Element
from fp8conv.plan.decisions import Decision
from fp8conv.plan.jobs import Item, Job, cast, plain_job
from fp8conv.plan.operations import (
    AmaxSource,
    Constant,
    Encode,
    Operation,
    RoundTrip,
    SharedAmax,
)
from fp8conv.plan.side_inputs import SideInputs
from fp8conv.plan.sources import Derived, Source, whole
from fp8conv.plan.statistics import Statistics, as_float32, scale_for
from fp8conv.plan.values import (
    Smoothed,
    Values,
    as_format_stores,
    in_file,
    smoothed,
)
from fp8conv.recipes.recipe import Recipe, Static, is_static
from fp8conv.recipes.scheme import Scheme

MAX_VALUES_IN_ROW_OF_GROUPS = 64 << 20  # They must be in memory together.


class JobBuilder:
    def __init__(self, recipe: Recipe, target: Target, statistics: Statistics | None) -> None:
        self._recipe, self._target, self._statistics = recipe, target, statistics
        self._shared: dict[str, SharedAmax] = {}
        self._stored_format = cache(lambda s: target.stored_format(s, recipe.activations))
        self.side_inputs = SideInputs()

    def job(self, decision: Decision) -> Job:
        weight = decision.weight
        if decision.scheme is None:
            return plain_job(weight, weight.plain_dtype, decision.kept)
        return self._quantizing_job(decision, decision.scheme, whole(weight))

    def expert_job(self, decision: Decision, expert: Source) -> Job:
        """The job for one expert of a stack that is split."""
        scheme, dtype = decision.scheme, expert.weight.plain_dtype
        if scheme and (scheme.format.transposed or scheme.also_columnwise):
            raise InputError(f"column-wise MX cannot split the stack {decision.module}; keep it")
        if scheme:
            return self._quantizing_job(decision, scheme, expert)
        items = []
        for derived in expert.derived:
            operation = cast(derived.matrices, Output(derived.name, dtype, derived.shape))
            items.append(Item(derived.name, derived.shape, (operation,), kept=decision.kept))
        return Job((expert.weight,), tuple(items))

    def _quantizing_job(self, decision: Decision, scheme: Scheme, source: Source) -> Job:
        shared = self._shared_amax(decision, scheme)
        if self._recipe.output == "fake":
            scheme = _rounding_in_place(scheme, decision)
            dtype = source.weight.plain_dtype
            items = [self._round_trip(derived, scheme, shared, dtype) for derived in source.derived]
        else:
            items = [self._encode(derived, scheme, shared) for derived in source.derived]
        if scheme.also_columnwise:
            copy = replace(source.derived[0], name=source.weight.name + COLUMNWISE_SUFFIX)
            items.append(self._encode(copy, scheme.columnwise(), shared, is_copy=True))

        if shared and scheme.smoothing:
            matrices = [m for each in source.derived for m in self._matrices(each, scheme)]
            shared.sources.append(AmaxSource(items[0].name, tuple(matrices)))
        elif shared:  # Cutting and transposing a matrix do not change its amax, so skip them.
            stored = tuple(map(in_file, source.weight.matrices()))
            shared.sources.append(AmaxSource(items[0].name, stored))
        return Job((source.weight,), tuple(items))

    def _shared_amax(self, decision: Decision, scheme: Scheme) -> SharedAmax | None:
        """Engines use one scale for a fused layer, so its weights must be quantized with one."""
        has_one_scale = scheme.group == "tensor" and scheme.scale_from is None
        if not (has_one_scale and decision.fusion and self._target.for_engines):
            return None
        return self._shared.setdefault(decision.fusion, SharedAmax(decision.fusion, []))

    def _round_trip(
        self, derived: Derived, scheme: Scheme, shared: SharedAmax | None, dtype: str
    ) -> Item:
        name, shape = derived.name, derived.shape
        matrices, method = self._matrices(derived, scheme), self._method(derived, scheme)
        operation = RoundTrip(matrices, scheme.format, method, shared, Output(name, dtype, shape))
        return Item(name, shape, (operation,), scheme)

    def _encode(
        self, derived: Derived, scheme: Scheme, shared: SharedAmax | None, is_copy: bool = False
    ) -> Item:
        name, shape = derived.name, derived.shape
        matrices, method = self._matrices(derived, scheme), self._method(derived, scheme)
        if self._recipe.output == "scales":  # They are for `scale_from`, which takes plain grids.
            outputs = RAW.outputs(name, shape, scheme.format)
            del outputs["codes"]
            operation = Encode(matrices, scheme.format, method, shared, outputs)
            return Item(name, shape, (operation,), scheme)

        format, activations = self._stored_format(scheme), self._recipe.activations
        outputs = self._target.outputs(name, shape, format)
        operations: list[Operation] = [Encode(matrices, format, method, shared, outputs)]
        for constant in self._target.constants(name, shape, format, activations):
            operations.append(Constant(constant.data, constant.output))
        if isinstance(matrices[0], Smoothed):
            vectors = matrices[0].smoothing
            for leaf, tensor in (("shift", vectors.shift), ("smooth", vectors.smooth)):
                output = Output(sibling(name, leaf), "F32", (matrices[0].cols,))
                operations.append(Constant(Floats(tensor), output))
        if is_static(activations) and not is_copy:
            scale = as_float32(self._input_scale(derived, format.element))
            self.side_inputs.add_to_checksum(scale)
            operations.append(Constant(scale, self._target.input_scale(name)))
        return Item(name, shape, tuple(operations), scheme)

    def _input_scale(self, derived: Derived, element: Element) -> float:
        activations = self._recipe.activations
        if isinstance(activations, Static):
            module = module_of(derived.name)
            return self.side_inputs.activation_scale(activations.static, module, element)
        amax = self._statistics.input_amax[derived.source_name] if self._statistics else 0.0
        return scale_for(amax, element)

    def _matrices(self, derived: Derived, scheme: Scheme) -> tuple[Values, ...]:
        """The values that the scheme's kernels take."""
        format = scheme.format
        matrices = as_format_stores(derived.matrices, format)
        if matrices[0].rows * matrices[0].cols > MAX_VALUES_IN_ROW_OF_GROUPS:
            _require_groups_fit_in_memory(derived.name, matrices[0], format)
        if scheme.smoothing is None:
            return matrices
        module, cols = module_of(derived.name), matrices[0].cols
        smoothing = self.side_inputs.smoothing(scheme.smoothing, module, cols)
        return tuple(smoothed(matrix, smoothing) for matrix in matrices)

    def _method(self, derived: Derived, scheme: Scheme) -> Method:
        if not isinstance(scheme.scale_from, str):
            return scheme.method
        grid = scheme.format.grid(*scheme.format.stored_size(derived.shape))
        shape = (*derived.shape[:-2], *grid)
        scales = self.side_inputs.scales(scheme.scale_from, module_of(derived.name), shape)
        return replace(scheme.method, scales=FromFile(scales))


def _rounding_in_place(scheme: Scheme, decision: Decision) -> Scheme:
    """The scheme that rounds a weight in the same way while it keeps its shape."""
    if decision.is_stack and (scheme.smoothing or isinstance(scheme.scale_from, str)):
        raise InputError(f"output: fake cannot apply files to the stack {decision.module}; keep it")
    scheme = replace(scheme, also_columnwise=False, scale_layout="linear", alignment=1)
    if decision.is_transposed:
        scheme = scheme.transposed()
    # pow2 scales have the same values as e8m0 ones, and do not make a format transposed.
    return replace(scheme, scale="pow2") if scheme.format.transposed else scheme


def _require_groups_fit_in_memory(name: str, matrix: Values, format: Format) -> None:
    if min(matrix.rows, format.row_step) * matrix.cols > MAX_VALUES_IN_ROW_OF_GROUPS:
        raise InputError(
            f"one row of groups of {name} is over the limit of "
            f"{MAX_VALUES_IN_ROW_OF_GROUPS >> 20} Mi values; use a smaller group, or keep it"
        )
