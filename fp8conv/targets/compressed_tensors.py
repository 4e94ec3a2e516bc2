"""compressed-tensors: read by vLLM, SGLang, TensorRT-LLM and transformers."""

import re
import struct
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec import Struct

from fp8conv.checkpoint.header import Output, Shape
from fp8conv.checkpoint.weights import sibling
from fp8conv.recipe import Activations, Static
from fp8conv.scheme import Group, Scheme
from fp8conv.targets.base import (
    BLOCK,
    MX,
    Declared,
    Dialect,
    Layers,
    Target,
    is_mx,
    is_plain,
    ragged,
    unreadable,
)
from fp8conv.targets.suffixes import by_suffix, twins

_PACKED = "pack-quantized"


class CompressedTensors(Target):
    name = "compressed-tensors"
    for_engines = True

    def refusal(self, scheme: Scheme, activations: Activations, experts: bool) -> str | None:
        static = isinstance(activations, Static)
        groups: list[Group] = ["row", "tensor"]
        if scheme.dtype not in ("e4m3", "int8") or not is_plain(scheme):
            return "e4m3 or int8 with linear scales, no padding and no smoothing"
        if is_mx(scheme):
            return "MXFP8 with dynamic activations or none" if static else None
        if scheme.scale == "e8m0":
            return "e8m0 scales only as MXFP8 (e4m3, 1x32)"
        if scheme.dtype == "e4m3":
            if experts and activations == "none":
                return "FP8 experts only with quantized activations"
            groups = ["tensor"] if experts and static else groups if static else [*groups, BLOCK]
        elif activations == "none":
            groups = ["row", (1, 32), (1, 64), (1, 128)]
        elif experts:
            groups = [] if static else ["row"]
        if scheme.group in groups:
            return None
        names = " or ".join(str(Scheme(dtype=scheme.dtype, group=group)) for group in groups)
        return f"{names or 'FP8'} {'for experts ' * experts}with these activations"

    def misfit(self, module: str, scheme: Scheme, rows: int, cols: int) -> str | None:
        return ragged(module, scheme, rows, cols)

    def packs(self, scheme: Scheme, activations: Activations) -> bool:
        return scheme.dtype == "int8" and activations == "none"

    def scale_shape(self, scheme: Scheme, rows: int, cols: int) -> Shape:
        return (1,) if scheme.group == "tensor" else scheme.grid(rows, cols)

    def outputs(
        self, name: str, shape: Shape, scheme: Scheme, activations: Activations
    ) -> tuple[Output, ...]:
        plain = super().outputs(name, shape, scheme, activations)
        if not self.packs(scheme, activations):
            return plain
        return (
            Output(f"{name}_packed", "I32", (shape[0], -(-shape[1] // 4))),
            plain[1],
            Output(sibling(name, "weight_shape"), "I64", (2,), struct.pack("<2q", *shape)),
        )

    def config(self, layers: Layers) -> dict[str, Any]:
        def known_as(modules: list[str]) -> list[str]:
            return [name for m in modules for name in (m, *layers.in_transformers(m))]

        quantized = known_as([m for modules in layers.quantized.values() for m in modules])
        groups = {}
        for i, (scheme, modules) in enumerate(layers.quantized.items()):
            # vLLM's head is no Linear, and must be named.
            targets = ["Linear", *(module for module in modules if module.endswith("lm_head"))]
            if len(layers.quantized) > 1:
                own = dict.fromkeys(known_as(modules))
                others = [name for name in quantized + known_as(layers.kept) if name not in own]
                targets = by_suffix(own, others)
            groups[f"group_{i}"] = {"targets": targets} | self._group(scheme, layers)
        formats = {group["format"] for group in groups.values()}
        return {
            "quant_method": self.name,
            "format": formats.pop() if len(formats) == 1 else "mixed-precision",
            "quantization_status": "compressed",
            # Engines pass over this key. With it, transformers uses one scheme for all layers.
            **({"dequantize": True} if layers.decode_on_load and len(groups) == 1 else {}),
            "config_groups": groups,
            "ignore": layers.kept + twins(known_as(layers.renamed), layers.kept_stacks, quantized),
        }

    def _group(self, scheme: Scheme, layers: Layers) -> dict[str, Any]:
        """As few keys as will do: engines pin old releases, which refuse keys they do not know."""
        kind = "int" if scheme.dtype == "int8" else "float"
        common = {"num_bits": 8, "type": kind, "symmetric": True}
        weights: dict[str, Any]
        inputs: dict[str, Any] = {"strategy": "token"}
        form = f"{kind}-quantized"
        if is_mx(scheme):
            form = "mxfp8-quantized"
            weights = inputs = {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
        elif scheme.group == BLOCK:
            weights = {"strategy": "block", "block_structure": list(BLOCK)}
            inputs = {"strategy": "group", "group_size": BLOCK[1]}
        elif isinstance(scheme.group, tuple):
            weights = {"strategy": "group", "group_size": scheme.group[1]}
        else:
            weights = {"strategy": "channel" if scheme.group == "row" else "tensor"}
        static = isinstance(layers.activations, Static)
        # vLLM's experts take per-tensor weights only with per-tensor activations.
        if static or (scheme.group == "tensor" and layers.has_experts):
            inputs = {"strategy": "tensor"}
        group = {"format": form, "weights": common | {"dynamic": False} | weights}
        if layers.activations != "none":
            return group | {"input_activations": common | {"dynamic": not static} | inputs}
        weight_only = _PACKED if kind == "int" else form if is_mx(scheme) else "naive-quantized"
        return group | {"format": weight_only, "input_activations": None}

    def notes(self, layers: Layers) -> list[str]:
        def decoded(scheme: Scheme) -> bool:
            fp8 = scheme.dtype == "e4m3" and isinstance(scheme.group, str)
            return fp8 or self.packs(scheme, layers.activations)

        if any(
            not decoded(scheme) and any(".experts." in module for module in modules)
            for scheme, modules in layers.quantized.items()
        ):
            return ["transformers cannot decode experts in this scheme; vLLM and SGLang can."]
        if layers.decode_on_load and len(layers.quantized) > 1:
            return [
                "With several schemes, transformers decodes this model only when it is first "
                "called, so call it once before `generate` or sentence-transformers' `encode`."
            ]
        return []


class _Arguments(Struct):
    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: int | None = None
    block_structure: tuple[int, int] | str | None = None
    dynamic: bool | str = False
    actorder: str | bool | None = None


class _Group(Struct):
    targets: list[str]
    format: str | None = None
    weights: _Arguments | None = None
    input_activations: _Arguments | None = None


class _Config(Struct):
    config_groups: dict[str, _Group] | None = None
    format: str | None = None
    ignore: list[str] | None = None
    sparsity_config: dict[str, Any] | None = None
    transform_config: dict[str, Any] | None = None
    kv_cache_scheme: _Arguments | None = None


def _matcher(entries: list[str]) -> Callable[[str], bool]:
    names = set(entries)
    patterns = [re.compile(entry[3:]) for entry in entries if entry.startswith("re:")]
    return lambda module: module in names or any(p.match(module) for p in patterns)


def _declared(group: _Group, form: str | None) -> Declared | None:
    weights, inputs = group.weights, group.input_activations
    if weights is None or form == "dense":
        return None
    if weights.num_bits != 8:
        unreadable(f"{weights.num_bits}-bit")
    if not weights.symmetric or weights.actorder in ("group", "dynamic", True):
        unreadable("asymmetric or reordered")
    size, block = weights.group_size, weights.block_structure
    if isinstance(block, str):
        block = msgspec.convert(block.split("x"), tuple[int, int], strict=False)
    strategy = weights.strategy or ("tensor" if not size else "channel" if size < 0 else "group")
    shapes = {"tensor": "tensor", "channel": "row", "group": size and (1, size), "block": block}
    shape: Any = shapes.get(strategy) or unreadable(f"quantized by the strategy '{strategy}'")
    mx = weights.type == "float" and shape == MX and form == "mxfp8-quantized"
    dtype: Any = "int8" if weights.type == "int" else "e4m3"
    scheme = Scheme(dtype=dtype, group=shape, scale="e8m0" if mx else "f32")
    return Declared(scheme, form == _PACKED, bool(inputs and not inputs.dynamic), True)


def read(quantization: dict[str, Any]) -> Dialect:
    config = msgspec.convert(quantization, _Config)
    if config.transform_config or (config.sparsity_config or {}).get("format", "dense") != "dense":
        unreadable("rotated or stored sparse")
    ignored, by_name, by_class = _matcher(config.ignore or []), [], None
    for group in (config.config_groups or {}).values():
        declared = _declared(group, group.format or config.format)
        by_name.append((set(group.targets), _matcher(group.targets), declared))
        if "Linear" in group.targets:
            by_class = by_class or declared

    def resolve(module: str) -> Declared | None:
        if ignored(module):
            return None
        exact = (declared for names, _, declared in by_name if module in names)
        matching = (declared for _, matches, declared in by_name if matches(module))
        return next(exact, next(matching, by_class))

    kv_scales = config.kv_cache_scheme is not None and not config.kv_cache_scheme.dynamic
    return Dialect(CompressedTensors.name, resolve, kv_scales=kv_scales)
