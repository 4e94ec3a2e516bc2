"""A model whose blocks get their weights only while they are in use."""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from fp8conv.architectures.families import Family
from fp8conv.architectures.names import attention_of
from fp8conv.checkpoint.source import Checkpoint
from fp8conv.checkpoint.weights import Weight, module_of
from fp8conv.dialects.reading import Contents
from fp8conv.errors import some
from fp8conv.kernels.torch_workspace import DTYPE_NAMES
from fp8conv.model.libraries import cannot_run
from fp8conv.model.mapping import Mapping, Route
from fp8conv.model.reader import WeightReader
from fp8conv.model.skeleton import blocks_of, build_skeleton, make_buffers
from fp8conv.model.watching import OnInput, WatchedWeight
from fp8conv.output.resuming import source_checksum
from fp8conv.plan.dequantize import plain_jobs
from fp8conv.runtime.checksums import Checksums

OUTSIDE = ""  # Stands for all that lies in no block: the embedding, the head and the last norm.
EXPERTS_AT_ONCE = 16  # Stacking holds several copies of them.
MAX_FLOAT32_BYTES = 4_000_000_000

Parameters = dict[str, Tensor]


def run_dtype(source: Checkpoint, device: torch.device) -> torch.dtype:
    """Most CPUs are several times faster in float32. A GPU uses it for a small float32 model."""
    in_float32 = sum(tensor.size for tensor in source.tensors.values() if tensor.dtype == "F32")
    is_small_float32 = source.size < MAX_FLOAT32_BYTES and 2 * in_float32 > source.size
    return torch.float32 if device.type == "cpu" or is_small_float32 else torch.bfloat16


class LayeredModel:
    def __init__(
        self, checkpoint: Checkpoint, contents: Contents, reader: WeightReader, dtype: torch.dtype
    ) -> None:
        self.checkpoint, self.contents, self.reader = checkpoint, contents, reader
        self.family, self.device = Family(checkpoint.config), reader.device
        self.model = build_skeleton(checkpoint, dtype)
        self.blocks = blocks_of(self.model)
        jobs = plain_jobs(contents.weights, self.family, DTYPE_NAMES[dtype])
        self._jobs = {job.name: job for job in jobs}
        self.mapping = Mapping(self.model, self._jobs)
        self.watchers: dict[str, OnInput] = {}  # By parameter. Set them before any is held.
        self.held: dict[str, Parameters] = {}  # By block.
        self._checksums: dict[str, Checksums] = {}

        self._empty = self.model.state_dict(keep_vars=True)
        strict = self.model._get_dtype_plan(dtype)
        self._in_float32 = re.compile("|".join(strict).replace("*", ".*") or "(?!)")
        self.parameters_of: dict[str, list[str]] = defaultdict(list)  # By block.
        for name in self._empty:
            self.parameters_of[self._block_of(name)].append(name)
        make_buffers(self.model, self.device)

    def _block_of(self, parameter: str) -> str:
        prefixes = (parameter[: dot.start()] for dot in re.finditer(r"\.", parameter))
        return next((prefix for prefix in prefixes if prefix in self.blocks), OUTSIDE)

    def require_complete(self) -> None:
        if missing := self.mapping.needed_but_missing():
            raise cannot_run(self.checkpoint, f"transformers finds no tensor for {some(missing)}")

    def weights_of(self, parameter: str) -> list[Weight]:
        """The checkpoint's weights that a parameter is made from."""
        route = self.mapping.routes.get(self.mapping.tied.get(parameter, parameter))
        keys = route.all_keys if route else []
        return [weight for key in keys for weight in self._jobs[key].sources]

    def matrices(self) -> list[str]:
        """The parameters that an input may be multiplied by."""
        return [name for name, empty in self._empty.items() if empty.dim() in (2, 3)]

    def attention_modules(self) -> dict[str, Any]:
        """Each module that has a KV cache, by the checkpoint's name for it."""
        return {name: self.model.get_submodule(path) for name, path in self.attention_paths.items()}

    @cached_property
    def attention_paths(self) -> dict[str, str]:
        """The model's names for those modules."""
        found = {}
        for parameter in self.matrices():
            for weight in self.weights_of(parameter)[:1]:
                if attention := attention_of(module_of(weight.name)):
                    found[attention] = parameter.rsplit(".", 2)[0]
        return found

    def module_of(self, parameter: str) -> Any:
        return self.model.get_submodule(parameter.rpartition(".")[0])

    def checksum_of(self, block: str) -> int:
        """Of the bytes that were read for a block, once it is loaded."""
        return source_checksum(self._checksums[block].totals())

    def shape_of(self, parameter: str) -> tuple[int, ...]:
        return tuple(self._empty[parameter].shape)

    def bytes_of(self, block: str) -> int:
        return sum(self._empty[name].nbytes for name in self.parameters_of[block])

    def load(self, block: str, known: Parameters | None = None) -> Parameters:
        """Read a block's parameters, except those that are `known`. Any thread may call this."""
        names, mapping = self.parameters_of[block], self.mapping
        loaded = self.held.get(OUTSIDE, {}) | (known or {})
        origins = {name: mapping.tied.get(name, name) for name in names}
        wanted = [
            name for name in origins.values() if name in mapping.routes and name not in loaded
        ]
        routes = list(dict.fromkeys(mapping.routes[name] for name in wanted))

        whole = [route for route in routes if not route.expert_count]
        checksums = self._checksums[block] = Checksums()
        tensors = self._read([key for route in whole for key in route.all_keys], checksums)
        for route in routes:
            if route.expert_count:
                made = self._stack(route, checksums)
            else:
                made = route.convert(tensors, self.model)
            loaded |= {
                name: self._checked(name, x) for name, x in made.items() if name in self._empty
            }
        for name, origin in origins.items():
            if origin not in loaded and isinstance(self._empty[name], torch.nn.Parameter):
                loaded[origin] = torch.zeros_like(self._empty[name], device=self.device)
        return {name: loaded[origin] for name, origin in origins.items() if origin in loaded}

    def _read(self, keys: list[str], checksums: Checksums) -> dict[str, Tensor]:
        tensors = self.reader.read([self._jobs[key] for key in keys], checksums)
        return dict(zip(keys, tensors, strict=True))

    def _stack(self, route: Route, checksums: Checksums) -> Parameters:
        (name,) = route.parameters
        stack = None
        for first in range(0, route.expert_count, EXPERTS_AT_ONCE):
            some_experts = slice(first, first + EXPERTS_AT_ONCE)
            tensors = self._read(
                [key for keys in route.keys.values() for key in keys[some_experts]], checksums
            )
            part = route.convert(tensors, self.model)[name]
            if stack is None:
                stack = part.new_empty((route.expert_count, *part.shape[1:]))
            stack[some_experts] = part
        assert stack is not None
        return {name: stack}

    def _checked(self, name: str, tensor: Tensor) -> Tensor:
        """The tensor in the parameter's dtype."""
        empty = self._empty[name]
        if tensor.shape != empty.shape:
            shapes = f"{list(tensor.shape)}, but config.json gives {list(empty.shape)}"
            raise cannot_run(self.checkpoint, f"{name} is {shapes}")
        return tensor.to(torch.float32 if self._in_float32.search(name) else empty.dtype)

    def hold(self, block: str, parameters: Parameters) -> None:
        self.held[block] = parameters
        self.install(self.watched(parameters, parameters))

    def release(self, block: str) -> None:
        self.install({name: self._empty[name] for name in self.held.pop(block)})

    def watched(self, parameters: Parameters, names: Iterable[str]) -> Parameters:
        """Those of the parameters that have these names, each with its watcher if it has one."""
        return {
            name: WatchedWeight.wrap(parameters[name], self.watchers[name])
            if name in self.watchers
            else parameters[name]
            for name in names
        }

    def install(self, parameters: Parameters) -> None:
        for name, tensor in parameters.items():
            module, leaf = self.module_of(name), name.rpartition(".")[2]
            (module._parameters if leaf in module._parameters else module._buffers)[leaf] = tensor
