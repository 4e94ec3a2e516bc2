"""Turns each decision into a job, with the operations that the recipe's `output` asks for."""

from functools import cache
from typing import NamedTuple

from msgspec.structs import replace

from fp8conv.architectures.roles import Role
from fp8conv.checkpoint.floats import Floats
from fp8conv.checkpoint.header import Output, Shape
from fp8conv.checkpoint.weights import module_of, sibling
from fp8conv.dialects.base import Target
from fp8conv.dialects.raw import COLUMNWISE_SUFFIX, RAW
from fp8conv.errors import InputError
from fp8conv.formats.format import Format, Part
from fp8conv.formats.method import Fixed, FromFile, Method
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
from fp8conv.plan.repeats import borrowing, can_be_repeated, repeated
from fp8conv.plan.sharing import Sharing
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
from fp8conv.recipes.recipe import Activations, LayerScheme, Recipe, Static, is_static

MAX_VALUES_IN_ROW_OF_GROUPS = 64 << 20  # They must be in memory together.


class _Rounding(NamedTuple):
    """How all the weights of one job are quantized."""

    scheme: LayerScheme
    method: Method
    shared: SharedAmax | None


class JobBuilder:
    def __init__(
        self,
        recipe: Recipe,
        target: Target,
        statistics: Statistics | None,
        sharing: Sharing,
        dry_run: bool,
    ) -> None:
        self._examples: dict[tuple[int, int], Job] = {}
        self._repeat = borrowing if dry_run else repeated
        self._recipe, self._target, self._statistics = recipe, target, statistics
        self._sharing = sharing
        self._stored_format = cache(target.stored_format)
        self.side_inputs = SideInputs()

    def job(self, decision: Decision) -> Job:
        weight = decision.weight
        if decision.scheme is None:
            return plain_job(weight, weight.plain_dtype, decision.kept)
        key = decision.kind, id(decision.scheme)
        if weight.update is None and (example := self._examples.get(key)):
            return self._repeat(example, weight)
        job = self._quantizing_job(decision, decision.scheme, whole(weight))
        if can_be_repeated(job):
            self._examples[key] = job
        return job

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

    def _quantizing_job(self, decision: Decision, scheme: LayerScheme, source: Source) -> Job:
        if len(source.weight.shape) > 2 and source.weight.is_one_matrix:
            raise InputError(
                f"{decision.module} is a convolution with codes or an adapter's update, so it "
                "cannot be quantized as a stack of matrices; keep it"
            )
        is_fake = self._recipe.output == "fake"
        if is_fake:
            scheme = _rounding_in_place(scheme, decision)
        method, shared = self._sharing.method(decision, scheme), None
        if isinstance(method.global_scale, Fixed):
            self.side_inputs.add_to_checksum(as_float32(method.global_scale.value))
        else:
            shared = self._sharing.shared_amax(decision, source)
        rounding = _Rounding(scheme, method, shared)
        if is_fake:
            dtype = source.weight.plain_dtype
            items = [self._round_trip(derived, rounding, dtype) for derived in source.derived]
        else:
            items = [self._encode(derived, rounding) for derived in source.derived]
        if scheme.also_columnwise:
            copy = replace(source.derived[0], name=source.weight.name + COLUMNWISE_SUFFIX)
            down_columns = rounding._replace(scheme=scheme.columnwise())
            items.append(self._encode(copy, down_columns, is_copy=True))

        if shared and scheme.smoothing:
            matrices = [
                m for each in source.derived for m in self._matrices(each, scheme, scheme.format)
            ]
            shared.sources.append(AmaxSource(items[0].name, tuple(matrices)))
        elif shared:  # Cutting and transposing a matrix do not change its amax, so skip them.
            stored = tuple(map(in_file, source.weight.matrices()))
            shared.sources.append(AmaxSource(items[0].name, stored))
        return Job((source.weight,), tuple(items))

    def _round_trip(self, derived: Derived, rounding: _Rounding, dtype: str) -> Item:
        name, shape, scheme = derived.name, derived.shape, rounding.scheme
        matrices = self._matrices(derived, scheme, scheme.format)
        method, output = self._method(derived, rounding), Output(name, dtype, shape)
        operation = RoundTrip(matrices, scheme.format, method, rounding.shared, output)
        return Item(name, shape, (operation,), scheme)

    def _encode(self, derived: Derived, rounding: _Rounding, is_copy: bool = False) -> Item:
        name, shape, scheme, shared = derived.name, derived.shape, rounding.scheme, rounding.shared
        scales_alone = self._recipe.output == "scales"
        format = scheme.format if scales_alone else self._stored_format(scheme)
        matrices, method = self._matrices(derived, scheme, format), self._method(derived, rounding)
        if scales_alone:  # They are for `scale_from`, which takes plain grids.
            outputs = RAW.outputs(name, shape, format)
            del outputs["codes"]
            return Item(name, shape, (Encode(matrices, format, method, shared, outputs),), scheme)

        activations = scheme.activations
        outputs = self._outputs(name, shape, format, activations)
        operations: list[Operation] = [Encode(matrices, format, method, shared, outputs)]
        for constant in self._target.constants(name, shape, format, activations):
            operations.append(Constant(constant.data, constant.output))
        if isinstance(matrices[0], Smoothed):
            vectors = matrices[0].smoothing
            for leaf, tensor in (("shift", vectors.shift), ("smooth", vectors.smooth)):
                output = Output(sibling(name, leaf), "F32", (matrices[0].cols,))
                operations.append(Constant(Floats(tensor), output))
        input_scale = None
        if is_static(activations) and not is_copy:
            input_scale = self._input_scale(derived, format, activations)
            constant = self._target.input_scale(name, format, input_scale)
            self.side_inputs.add_to_checksum(constant.data)
            operations.append(Constant(constant.data, constant.output))
        return Item(name, shape, tuple(operations), scheme, input_scale=input_scale)

    def _outputs(
        self, name: str, shape: Shape, format: Format, activations: Activations
    ) -> dict[Part, Output]:
        outputs, target = self._target.outputs(name, shape, format), self._target
        if len(shape) == 2 or not target.for_engines or target.quantizes is not Role.LINEAR:
            return outputs
        if format.is_packed or format.group.is_whole_tensor or is_static(activations):
            raise InputError(
                f"vLLM takes {name} only as a stack, which can be written in FP8 or INT8 with "
                "dynamic activations and scales for rows or groups; use -r fp8-channel"
            )
        scales = replace(outputs["scales"], name=f"{module_of(name)}.{target.scale_leaf}")
        return outputs | {"scales": scales}

    def _input_scale(self, derived: Derived, format: Format, activations: Activations) -> float:
        if not isinstance(activations, Static):
            amax = self._statistics.input_amax[derived.source_name] if self._statistics else 0.0
            return scale_for(amax, format.largest)
        if isinstance(activations.static, str):
            module = module_of(derived.name)
            return self.side_inputs.activation_scale(activations.static, module, format.largest)
        return activations.static

    def _matrices(
        self, derived: Derived, scheme: LayerScheme, format: Format
    ) -> tuple[Values, ...]:
        """The values that the format's kernels take."""
        matrices = as_format_stores(derived.matrices, format)
        if matrices[0].rows * matrices[0].cols > MAX_VALUES_IN_ROW_OF_GROUPS:
            _require_groups_fit_in_memory(derived.name, matrices[0], format)
        if scheme.smoothing is None:
            return matrices
        module, cols = module_of(derived.name), matrices[0].cols
        smoothing = self.side_inputs.smoothing(scheme.smoothing, module, cols)
        return tuple(smoothed(matrix, smoothing) for matrix in matrices)

    def _method(self, derived: Derived, rounding: _Rounding) -> Method:
        scheme = rounding.scheme
        if not isinstance(scheme.scale_from, str):
            return rounding.method
        grid = scheme.format.grid(*scheme.format.stored_size(derived.shape))
        shape = (*derived.shape[:-2], *grid)
        scales = self.side_inputs.scales(scheme.scale_from, module_of(derived.name), shape)
        return replace(rounding.method, scales=FromFile(scales))


def _rounding_in_place(scheme: LayerScheme, decision: Decision) -> LayerScheme:
    """The scheme that rounds a weight in the same way while it keeps its shape."""
    if decision.is_stack and (scheme.smoothing or isinstance(scheme.scale_from, str)):
        raise InputError(f"output: fake cannot apply files to the stack {decision.module}; keep it")
    if decision.is_transposed and scheme.format.is_packed:
        raise InputError(
            f"output: fake cannot round {decision.module} to 4 bits, as it is stored transposed; "
            "quantize the model, and dequantize the result"
        )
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
