"""Finds where the weights that a plan quantizes lie among a model's parameters."""

import re
from collections import defaultdict

import torch
from msgspec import Struct
from torch import Tensor

from fp8conv.architectures.experts import is_expert
from fp8conv.errors import DataError
from fp8conv.model.layered import LayeredModel, Parameters
from fp8conv.plan.jobs import Item, Job
from fp8conv.plan.operations import Encode
from fp8conv.recipes.recipe import LayerScheme

_EXPERT_NUMBER = re.compile(r"\.experts\.(\d+)\.")


def encoding_of(item: Item) -> Encode:
    operation = item.operations[0]
    assert isinstance(operation, Encode)
    return operation


class Layer(Struct, eq=False):
    """A quantized parameter: one matrix, or a stack with one for each expert."""

    parameter: str
    items: list[list[Item]]  # For each matrix, the weights that its rows are stored as, in order.
    is_transposed: bool = False  # The model holds it as [in, out].

    @property
    def operation(self) -> Encode:
        return encoding_of(self.items[0][0])

    @property
    def scheme(self) -> LayerScheme:
        scheme = self.items[0][0].scheme
        assert scheme
        return scheme

    @property
    def row_counts(self) -> list[int]:
        return [encoding_of(item).matrices[0].rows for item in self.items[0]]

    @property
    def cols(self) -> int:
        return self.operation.matrices[0].cols

    @property
    def is_routed(self) -> bool:
        """Whether a router chooses its tokens."""
        return is_expert(self.parameter) or len(self.items) > 1

    def matrices(self, tensor: Tensor) -> Tensor:
        """A view of the parameter as [matrices, out, in]."""
        stack = tensor if tensor.dim() == 3 else tensor[None]
        return stack.mT if self.is_transposed else stack


class PlannedWeights:
    """The items of a plan, by the model's parameters."""

    def __init__(self, model: LayeredModel, jobs: list[Job]) -> None:
        self._model = model
        self._items: dict[str, list[Item]] = defaultdict(list)
        for job in jobs:
            if job.sources:
                self._items[job.sources[0].name] += job.items

    def _items_of(self, parameter: str) -> list[Item]:
        names = dict.fromkeys(weight.name for weight in self._model.weights_of(parameter))
        return [item for name in names for item in self._items[name]]

    def has_quantized(self, block: str) -> bool:
        parameters = self._model.parameters_of[block]
        return any(item.scheme for name in parameters for item in self._items_of(name))

    def kept_item(self, parameter: str) -> Item | None:
        """The one unquantized tensor that the parameter is written as, if it is."""
        items = self._items_of(parameter)
        is_itself = self._is_loaded_as_stored(parameter) and len(items) == 1
        return items[0] if is_itself and not items[0].scheme else None

    def _is_loaded_as_stored(self, parameter: str) -> bool:
        mapping = self._model.mapping
        is_shared = parameter in mapping.tied or parameter in mapping.tied.values()
        route = mapping.routes.get(parameter)
        return route is not None and route.converter is None and not is_shared

    def layers(self, parameters: Parameters) -> list[Layer]:
        """Any weight that cannot be found is left to the plan, with those that share its scale."""
        found, lost = [], set()
        for name, tensor in parameters.items():
            items = self._items_of(name)
            if layer := self._locate(name, tensor, items):
                found.append(layer)
            else:
                lost |= {encoding_of(item).shared_amax for item in items if item.scheme}
        lost.discard(None)
        return [layer for layer in found if layer.operation.shared_amax not in lost]

    def _locate(self, parameter: str, tensor: Tensor, items: list[Item]) -> Layer | None:
        schemes = {item.scheme for item in items}
        if len(schemes) != 1 or None in schemes or tensor.dim() not in (2, 3):
            return None
        if tensor.dim() == 2 and self._is_loaded_as_stored(parameter):
            is_linear = isinstance(self._model.module_of(parameter), torch.nn.Linear)
            return Layer(parameter, [items]) if is_linear else None
        by_matrix = _by_matrix(items)
        candidates = (Layer(parameter, by_matrix, transposed) for transposed in (False, True))
        return next((layer for layer in candidates if self._holds(tensor, layer)), None)

    def _holds(self, tensor: Tensor, layer: Layer) -> bool:
        """transformers may rearrange a tensor in any way, so the last matrix is read to be sure."""
        matrices = layer.matrices(tensor)
        if matrices.shape != (len(layer.items), sum(layer.row_counts), layer.cols):
            return False
        stored = [encoding_of(item).matrices[-1] for item in layer.items[-1]]
        values = torch.cat([self._model.reader.read_matrix(each) for each in stored])
        return torch.equal(values.to(tensor.dtype), matrices[-1])


def _by_matrix(items: list[Item]) -> list[list[Item]]:
    if len(items) == 1:  # It may be a stack that stays one.
        return [items] * len(encoding_of(items[0]).matrices)
    experts: dict[int, list[Item]] = defaultdict(list)
    for item in sorted(items, key=lambda item: item.name):
        number = _EXPERT_NUMBER.search(item.name)
        experts[int(number[1]) if number else 0].append(item)
    return [experts[number] for number in sorted(experts)]


def largest_magnitudes(layers: list[Layer], parameters: Parameters) -> dict[str, Tensor]:
    """For each matrix, the amax of all the values that share a scale with the whole of it."""
    found, sharing = {}, defaultdict(list)
    for layer in layers:
        matrices, operation = layer.matrices(parameters[layer.parameter]), layer.operation
        found[layer.parameter] = torch.linalg.vector_norm(matrices, torch.inf, (1, 2)).float()
        if not found[layer.parameter].isfinite().all():
            raise DataError(f"{layer.parameter} holds NaN or Inf; repair the source")
        each_has_its_own = operation.format.global_scale and len(layer.items) > 1
        if operation.shared_amax and not each_has_its_own:
            sharing[operation.shared_amax].append(layer.parameter)
    for names in sharing.values():
        amax = torch.cat([found[name] for name in names]).max()
        found |= {name: amax.repeat(len(found[name])) for name in names}
    return found
