"""The updates of experts that the model holds in stacks, however its checkpoint stores them.

For a stack of E matrices and a rank r, expert e takes r neighbouring rows of PEFT's A, and every
E-th column of its B.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from fp8conv.adapters.adapter import WRAPPED
from fp8conv.adapters.config import MERGE_IN_PEFT, AdapterConfig
from fp8conv.adapters.layers import OF_LAYER, require_kinds
from fp8conv.adapters.names import Names
from fp8conv.adapters.product import Product, is_stored_transposed, require_rank, require_shape
from fp8conv.architectures import experts
from fp8conv.architectures.families import Family
from fp8conv.checkpoint.header import Tensor
from fp8conv.checkpoint.strided import Spill, Strided
from fp8conv.checkpoint.weights import Update, Weight, module_of
from fp8conv.errors import InputError
from fp8conv.formats.format import Size

_SINGLE = re.compile(r".*\.experts\.(\d{1,6})\.((?:gate|up|down)_proj)")
_GATE, _UP, _DOWN = "gate_proj", "up_proj", "down_proj"
# Earlier releases turned the product round in other cases.
_SETTLED_RELEASE = (0, 19, 1)


class _Holder(NamedTuple):
    """One stack, or each expert's weight in order, for some neighbouring projections."""

    weights: list[Weight]
    expert_count: int
    size: Size  # The [out, in] of each one's matrix.
    is_transposed: bool


class _Target(NamedTuple):
    """A stack in memory."""

    parameter: str
    holders: list[_Holder]  # In the order of its rows.
    product: Product

    @property
    def size(self) -> Size:
        return Size(sum(holder.size.rows for holder in self.holders), self.holders[0].size.cols)


def is_for_stack(module: str) -> bool:
    return module.removesuffix(WRAPPED).endswith(".experts")


class ExpertUpdates:
    def __init__(
        self, weights: dict[str, Weight], family: Family, names: Names, config: AdapterConfig
    ) -> None:
        self._weights, self._family, self._names, self._config = weights, family, names, config
        # By block, and then by the first projection that they hold.
        self._found: dict[str, dict[str, dict[int, Weight]]] = defaultdict(
            lambda: defaultdict(dict)
        )
        for name, weight in weights.items():
            if experts.is_stack(weight):
                stack = experts.parse_stack(weight)
                self._found[names.block_of(name)][stack.naming[stack.tail][0]][0] = weight
            elif match := _SINGLE.fullmatch(experts.with_usual_leaf(module_of(name))):
                self._found[names.block_of(name)][match[2]][int(match[1])] = weight

    def has_place_for(self, module: str) -> bool:
        found = self._found.get(self._names.block_of(module), {})
        return _DOWN in found and len(found) > 1

    def updates(
        self, module: str, factors: dict[str, dict[str, Tensor]], spill: Spill
    ) -> Iterator[tuple[Weight, Update]]:
        """For the experts of one block. `factors` has all the adapter's, by module."""
        found = self._found[self._names.block_of(module)]
        first = f"{module}.gate_up_proj" if _GATE in found else f"{module}.{_UP}"
        down = f"{module}.{_DOWN}"
        # The keys do not name the parameter. With two wrappers, the inner one has the first.
        if module + WRAPPED in factors:
            keys = {first: module + WRAPPED, down: module}
        else:
            keys = {down if self._config.targets_parameter(down) else first: module}
        targets = []
        for parameter, key in keys.items():
            require_kinds(key, factors.get(key, {}), set(OF_LAYER))
            held = [p for p in ((_DOWN,) if parameter == down else (_GATE, _UP)) if p in found]
            targets.append(self._target(parameter, [found[p] for p in held], factors[key]))
        is_turned = self._is_turned(targets)
        for target in targets:
            product = target.product.transposed() if is_turned else target.product
            yield from self._deal_out(target._replace(product=product), spill)

    def _target(
        self, parameter: str, held: list[dict[int, Weight]], factors: dict[str, Tensor]
    ) -> _Target:
        holders = list(map(self._holder, held))
        (a, b), count = (factors[kind] for kind in OF_LAYER), holders[0].expert_count
        rank = self._config.rank_of(parameter)
        require_rank(parameter, rank, a.shape[:-1] == b.shape[1:] == (count * rank,))
        left = Strided.of(b, (b.shape[0], rank, count)).permuted(2, 0, 1)
        return _Target(parameter, holders, Product(left, Strided.of(a, (count, rank, a.shape[1]))))

    def _holder(self, by_number: dict[int, Weight]) -> _Holder:
        weights = [by_number[number] for number in sorted(by_number)]
        first = weights[0]
        if experts.is_stack(first):
            is_transposed = self._family.is_stack_transposed(first, self._weights)
            count, rows, cols = first.shape
            size = Size(cols, rows) if is_transposed else Size(rows, cols)
            return _Holder(weights, count, size, is_transposed)
        kinds = {(weight.shape, is_stored_transposed(weight)) for weight in weights}
        if len(kinds) > 1 or len(first.shape) != 2 or max(by_number) >= len(weights):
            raise InputError(
                f"the experts beside {first.name} are incomplete or differ; repair the base"
            )
        return _Holder(weights, len(weights), Size(*first.shape), is_transposed=False)

    def _is_turned(self, targets: list[_Target]) -> bool:
        """Whether the products are [in, out]. A stack that is not square shows that for both."""
        for target in targets:
            if target.size.rows != target.size.cols:
                return target.product.shape[1:] != target.size
        if self._config.release < _SETTLED_RELEASE:
            raise InputError(
                f"{targets[0].parameter} is square, so its update fits both ways round, and "
                "releases of PEFT before 0.19.1 differ in that; with the release that trained it, "
                f"{MERGE_IN_PEFT}"
            )
        return self._family.peft_transposes_stacks

    def _deal_out(self, target: _Target, spill: Spill) -> Iterator[tuple[Weight, Update]]:
        scale, top = self._config.scale_of(target.parameter), 0
        for holder in target.holders:
            first = holder.weights[0]
            wanted = (holder.expert_count, *target.size)
            require_shape(target.parameter, target.product.shape, first, wanted)
            product = target.product.rows(top, holder.size.rows)
            if holder.is_transposed != is_stored_transposed(first):
                product = product.transposed()
            # PEFT rounds a parameter's update before it adds it.
            update = product.update(f"{target.parameter}[{top}:]", scale, True, spill)
            top += holder.size.rows
            for number, weight in enumerate(holder.weights):
                yield weight, update if experts.is_stack(weight) else update.of_matrix(number)
