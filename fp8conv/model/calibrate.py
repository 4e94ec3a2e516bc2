"""calibrate: runs text through a model and writes a static scale for each layer's input."""

import math
import os
import re
from collections import defaultdict
from typing import Any

import safetensors.torch
import torch
from torch.overrides import TorchFunctionMode

from fp8conv.architectures import experts
from fp8conv.architectures.families import Family
from fp8conv.architectures.roles import Role
from fp8conv.checkpoint.header import read_header
from fp8conv.checkpoint.source import Checkpoint
from fp8conv.checkpoint.weights import module_of
from fp8conv.dialects.reading import Contents, read_contents
from fp8conv.errors import InputError
from fp8conv.formats.types import ELEMENTS
from fp8conv.model.loading import (
    as_folder,
    batches,
    forward,
    load_model,
    model_dtype,
    read_text,
    running,
    torch_device,
)
from fp8conv.model.results import Calibration
from fp8conv.plan.side_inputs import CALIBRATION_PRODUCER
from fp8conv.storage.base import WORK_SUFFIX
from fp8conv.storage.locate import SUFFIX, PathOrUrl, Place, locate_destination

MAX_TOKENS = 262_144
_MARK = {"format": "pt", "producer": CALIBRATION_PRODUCER}
_PRODUCTS = (
    torch.nn.functional.linear,
    torch.bmm,
    torch.matmul,
    torch.Tensor.matmul,
    torch.Tensor.__matmul__,
)
_EXPERT = re.compile(r"experts\.\d+\.(\w+)$")


class _Maxima(TorchFunctionMode):
    """The largest magnitude that is multiplied by each parameter. Watching products rather than
    modules also catches experts, which transformers keeps in stacked parameters."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self._names = {
            p.untyped_storage().data_ptr(): module_of(n) for n, p in model.named_parameters()
        }
        self.found: dict[str, torch.Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _PRODUCTS and len(args) > 1 and args[0].numel():
            weight = args[1]._base if args[1]._base is not None else args[1]
            if name := self._names.get(weight.untyped_storage().data_ptr()):
                most = args[0].abs().amax().float()
                self.found[name] = torch.maximum(self.found.get(name, most), most)
        return func(*args, **(kwargs or {}))


def calibrate(
    source: PathOrUrl,
    output: PathOrUrl,
    text: str | os.PathLike[str],
    *,
    dtype: str = "e4m3",
    device: str = "auto",
    overwrite: bool = False,
    revision: str | None = None,
) -> Calibration:
    """Write `M.input_scale`, the largest input of module M over `dtype`'s largest code."""
    if dtype.lower() not in ELEMENTS:
        raise InputError(f"dtype must be one of {', '.join(ELEMENTS)}, not '{dtype}'")
    store, name = locate_destination(output, sync=True)
    if name is None:
        raise InputError(f"the output is one file; end its name in {SUFFIX}")
    if store.occupied(name):
        old = store.file(name)
        if not (
            overwrite and old and read_header(old).metadata.get("producer") == _MARK["producer"]
        ):
            raise InputError(
                f"{store.describe(name)} exists; "
                "--overwrite replaces only a file that calibrate wrote"
            )
    content, device = read_text(text), torch_device(device)
    checkpoint = Checkpoint(source, revision)
    if Place(store, name).lies_in(Place(checkpoint.store, checkpoint.single_file or "")):
        raise InputError(f"{store.describe(name)} lies inside {checkpoint}; put it beside")
    checkpoint.require_sound()
    contents = read_contents(checkpoint)

    work_folder = f".{name}{WORK_SUFFIX}"
    with store.claim(work_folder):
        with as_folder(checkpoint, contents.quantized) as folder, running(checkpoint):
            model, _ = load_model(
                folder, device, model_dtype(checkpoint, device), experts_implementation="eager"
            )
            work = batches(folder, model, content, MAX_TOKENS)
            with _Maxima(model) as maxima:
                for inputs, _ in work:
                    forward(model, inputs)
        measured = {module: most.item() for module, most in maxima.found.items()}
        scales = {}
        for module, most in _by_checkpoint_name(
            measured, contents, Family(checkpoint.config)
        ).items():
            if not math.isfinite(most):
                raise InputError(
                    f"the input of {module} is NaN or Inf on this text; repair the model"
                )
            scales[f"{module}.input_scale"] = torch.tensor(
                [most / ELEMENTS[dtype.lower()].largest or 1.0]
            )
        metadata = _MARK | {"dtype": dtype.lower()}
        store.write(f"{work_folder}/scales.part", safetensors.torch.save(scales, metadata))
        store.sync_file(f"{work_folder}/scales.part")
        store.rename(f"{work_folder}/scales.part", name)
        store.sync_folders()
    return Calibration(store.describe(name), len(scales), sum(len(wanted) for _, wanted in work))


def _by_checkpoint_name(
    measured: dict[str, float], contents: Contents, family: Family
) -> dict[str, float]:
    """transformers renames modules as it loads them. Each of the checkpoint's takes the figure of
    the one whose name has the most in common with it, given the same leaf and layer numbers."""

    def key(module: str) -> tuple[str, ...]:
        if expert := _EXPERT.search(module):  # A layer's experts share their scales.
            leaf = "down_proj" if expert[1] in ("down_proj", "w2") else "gate_up_proj"
            module = f"{module[: expert.start()]}experts.{leaf}"
        *parents, leaf = module.split(".")
        return (leaf, *(part for part in parents if part.isdigit() or part.endswith("experts")))

    candidates = defaultdict(list)
    for module in measured:
        candidates[key(module)].append(module)
    found = {}
    for weight in contents.weights.values():
        modules = [module_of(weight.name)] if len(weight.shape) == 2 else []
        if experts.is_stack(weight):
            modules = [m for i in range(weight.shape[0]) for m in experts.single_modules(weight, i)]
        for module in modules:
            if module in measured:
                found[module] = measured[module]
            elif family.layer_role(module) is Role.LINEAR and (
                alike := candidates.get(key(module))
            ):
                parts = set(module.split("."))
                found[module] = measured[
                    max(alike, key=lambda other: len(parts & set(other.split("."))))
                ]
    return found
