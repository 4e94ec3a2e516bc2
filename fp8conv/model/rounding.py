"""Rounds activations and the KV cache as a checkpoint's config tells an engine to."""

from functools import partial

import torch
from msgspec.structs import replace
from torch import Tensor

from fp8conv.checkpoint.floats import Floats
from fp8conv.checkpoint.weights import Weight, module_of, sibling
from fp8conv.dialects.base import DeclaredLayer
from fp8conv.dialects.kv_scales import find_kv_scale
from fp8conv.dialects.pairing import INPUT_SCALES
from fp8conv.formats.method import LEAST_E4M3, Method
from fp8conv.formats.types import INT8
from fp8conv.kernels.stacks import round_trip
from fp8conv.model.layered import LayeredModel
from fp8conv.model.watching import OnInput, watch_cache
from fp8conv.plan.statistics import scale_for
from fp8conv.recipes.scheme import Scheme


def round_as_engines_do(model: LayeredModel) -> list[str]:
    """Set the model's watchers. Returns what they round, in words."""
    declaration, rounded = model.contents.declaration, []
    for parameter in model.matrices():
        weights = [weight for weight in model.weights_of(parameter) if weight.encoding]
        layer = declaration.layer(module_of(weights[0].name)) if weights else None
        if layer and layer.activations:
            model.watchers[parameter] = _rounder(model, layer, layer.activations, weights)
    if model.watchers:
        rounded.append("activations")
    if scheme := declaration.kv_cache:
        watched = False
        for name, attention in model.attention_modules().items():
            methods = {letter: _kv_methods(model, scheme, name, letter) for letter in "kv"}
            watched |= watch_cache(attention, partial(_round_cache, scheme, methods))
        if watched:
            rounded.append("the KV cache")
    return rounded


def _rounder(
    model: LayeredModel, layer: DeclaredLayer, scheme: Scheme, weights: list[Weight]
) -> OnInput:
    # For a fused layer, and for all of a layer's experts, engines use the largest scale.
    scales = _stored(model, weights, INPUT_SCALES) if layer.static else []
    if layer.format.global_scale and layer.format.global_scale.divides:
        scales = [1 / each for each in scales]
    scale = max(scales, default=None)
    if layer.asymmetric_activations:
        zero = next(iter(_stored(model, weights, ("input_zero_point",))), 0.0)
        return lambda x, expert: _round_asymmetric(x, scheme, scale, zero)
    method = _method(scheme, scale)
    return lambda x, expert: round_trip(x, scheme.format, method)


def round_input(x: Tensor, scheme: Scheme, amax: float | None) -> Tensor:
    """`amax` is that which a static scale was made from."""
    scale = None if amax is None else scale_for(amax, scheme.format.largest)
    return round_trip(x, scheme.format, _method(scheme, scale))


def _method(scheme: Scheme, stored_scale: float | None) -> Method:
    """Engines use E4M3's subnormal scales for NVFP4 activations, though not for weights."""
    method = replace(scheme.method, rule=replace(scheme.method.rule, least_e4m3=LEAST_E4M3))
    return method if stored_scale is None else method.with_one_scale(scheme.format, stored_scale)


def _stored(model: LayeredModel, weights: list[Weight], leaves: tuple[str, ...]) -> list[float]:
    values, tensors = list[float](), model.checkpoint.tensors
    for name in (sibling(weight.name, leaf) for weight in weights for leaf in leaves):
        if tensor := tensors.get(name):
            if tensor.dtype == "I8":
                values += memoryview(tensor.read()).cast("b").tolist()
            else:
                values += Floats(tensor).array().tolist()
    return values


def _round_asymmetric(x: Tensor, scheme: Scheme, scale: float | None, zero: float) -> Tensor:
    """Other tools can give INT8 activations a zero point, which our kernels lack."""
    values = x.float()
    if scale is None:
        dimensions = (-1,) if scheme.group == "row" else tuple(range(x.dim()))
        low = values.amin(dimensions, keepdim=True).clamp(max=0)
        high = values.amax(dimensions, keepdim=True).clamp(min=0)
        step = ((high - low) / 255).clamp(min=2.0**-126)
        offset = (-128 - low / step).round()
    else:
        step, offset = values.new_tensor(scale), values.new_tensor(zero)
    return (((values / step + offset).round().clamp(-128, 127) - offset) * step).to(x.dtype)


def _kv_methods(model: LayeredModel, scheme: Scheme, attention: str, letter: str) -> list[Method]:
    """One for all heads, or one for each."""
    if tensor := find_kv_scale(model.checkpoint.tensors, attention, letter):
        scales = Floats(tensor).array().tolist()
    elif scheme.format.element == INT8:
        return [scheme.method]  # Integers need a scale, so it is taken from the values.
    else:
        scales = [1.0]
    return [_method(scheme, scale) for scale in scales]


def _round_cache(
    scheme: Scheme, methods: dict[str, list[Method]], x: Tensor, letter: str
) -> Tensor:
    parts = zip(x.chunk(len(methods[letter]), dim=1), methods[letter], strict=True)
    return torch.cat([round_trip(part, scheme.format, method) for part, method in parts], dim=1)
