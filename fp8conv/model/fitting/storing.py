"""Writes a block's fitted weights to the work folder, and reads them back."""

from collections import defaultdict

import torch
from safetensors.torch import _getdtype
from torch import Tensor

from fp8conv.kernels.report import Report
from fp8conv.kernels.stacks import Parts, decode_stack
from fp8conv.model.fitting.layers import Layer, PlannedWeights, encoding_of
from fp8conv.model.fitting.quantizer import stored_format
from fp8conv.model.fitting.solver import Solution
from fp8conv.model.layered import Parameters
from fp8conv.output.fit_folder import FitFolder, FittedBlock
from fp8conv.plan.fitted import NEAREST, FittedWeight, Piece
from fp8conv.plan.jobs import Item


class BlockWriter:
    def __init__(self, folder: FitFolder, block: FittedBlock) -> None:
        self._folder, self._block = folder, block
        self._reports: dict[str, Report] = defaultdict(Report)

    def add_kept(self, item: Item, tensor: Tensor) -> None:
        """For an unquantized tensor that smoothing changed."""
        (output,) = item.outputs
        data = tensor.to(_getdtype(output.dtype)).flatten().view(torch.uint8).cpu().numpy().data
        pieces = {output.name: [self._folder.add(data)]}
        self._block.weights[item.name] = FittedWeight(pieces, smoothed=True)

    def add(
        self,
        layer: Layer,
        some: range,
        solution: Solution,
        weights: Tensor,
        values: Tensor,
        smoothed: bool,
    ) -> None:
        """`values` are what the solution decodes to, for the layer's matrices in `some`."""
        on_host = {part: each.to("cpu", non_blocking=True) for part, each in solution.parts.items()}
        figures = _error_figures(weights, values, layer.row_counts)  # This waits for the copies.
        arrays, format, top = {p: x.numpy() for p, x in on_host.items()}, layer.operation.format, 0
        for place, row_count in enumerate(layer.row_counts):
            ranges = format.byte_ranges(range(top, top + row_count), layer.cols)
            top += row_count
            for index, matrix in enumerate(some):
                item = layer.items[matrix][place]
                weight = self._block.weights.setdefault(item.name, FittedWeight(smoothed=smoothed))
                for part, output in encoding_of(item).outputs.items():
                    data = arrays[part][index, ranges[part].start :][: ranges[part].size].data
                    weight.pieces.setdefault(output.name, []).append(self._folder.add(data))
                if weight.steps in (None, NEAREST):
                    weight.steps = solution.steps[index]
                signal, noise, max_error = figures[place][index]
                self._reports[item.name].add(Report(signal, noise, max_error=max_error))
                weight.error = self._reports[item.name].figures()


def _error_figures(
    weights: Tensor, values: Tensor, row_counts: list[int]
) -> list[list[list[float]]]:
    """For each run of rows, and each matrix: the signal, the noise and the largest error."""
    norm, figures = torch.linalg.vector_norm, []
    for exact, rounded in zip(
        weights.split(row_counts, 1), values.split(row_counts, 1), strict=True
    ):
        error = rounded - exact
        sums = [norm(each, dim=2).double().square().sum(1) for each in (exact, error)]
        figures.append(torch.stack([*sums, norm(error, torch.inf, (1, 2)).double()], 1))
    return torch.stack(figures).tolist()


class BlockReader:
    def __init__(self, folder: FitFolder, block: FittedBlock) -> None:
        self._weights = block.weights
        self._files = {name: folder.file(name) for name in block.files}

    def changed_kept(self, planned: PlannedWeights, parameters: Parameters) -> Parameters:
        changed = {}
        for name, tensor in parameters.items():
            item = planned.kept_item(name)
            if item and item.name in self._weights:
                (output,) = item.outputs
                stored = self._read(self._weights[item.name].pieces[output.name][0])
                changed[name] = stored.view(_getdtype(output.dtype)).view(tensor.shape).to(tensor)
        return changed

    def fill(self, layer: Layer, matrices: Tensor) -> None:
        for index, items in enumerate(layer.items):
            for item, rows in zip(items, matrices[index].split(layer.row_counts), strict=True):
                operation, pieces = encoding_of(item), self._weights[item.name].pieces
                number = index if len(operation.matrices) > 1 else 0
                parts: Parts = {
                    part: self._read(pieces[output.name][number]).to(rows.device)
                    for part, output in operation.outputs.items()
                }
                format = stored_format(operation)
                rows.copy_(decode_stack(parts, format, rows.shape, torch.float32))

    def _read(self, piece: Piece) -> Tensor:
        data = self._files[piece.file].read(piece.offset, piece.size)
        return torch.frombuffer(data, dtype=torch.uint8)
