"""Checks the tensors against the quantization config, from headers alone."""

from collections.abc import Iterator

from fp8conv.architectures.families import Family
from fp8conv.architectures.names import LM_HEAD, is_language_head, layer_number, leaf_of
from fp8conv.architectures.roles import Role
from fp8conv.checkpoint.files import CONFIG
from fp8conv.checkpoint.header import FLOATS
from fp8conv.checkpoint.source import Checkpoint, Problem
from fp8conv.checkpoint.weights import Weight, module_of
from fp8conv.dialects.base import Declaration
from fp8conv.dialects.kv_scales import find_kv_scale
from fp8conv.dialects.reading import Contents


def check_quantization_config(
    checkpoint: Checkpoint, contents: Contents, family: Family
) -> Iterator[Problem]:
    """Find the layers that a loader would wrongly take for quantized, or could not fuse."""
    declaration = contents.declaration
    layers = {
        module_of(name): weight
        for name, weight in contents.weights.items()
        if len(weight.shape) == 2 and name.endswith(".weight")
    }
    for module, weight in layers.items():
        is_plain = weight.encoding is None and weight.tensor.dtype in FLOATS
        if is_plain and _is_taken_for_quantized(module, declaration, family):
            yield Problem(
                weight.name,
                f"{weight.name} is {weight.tensor.dtype} but is not in the config's ignore list, "
                "so a loader would take it for quantized",
            )
    if checkpoint.config and not declaration.dialect.takes_any_tensor:
        yield from _unequal_fused_layers(layers, family)

    has_head = any(module.endswith(LM_HEAD) for module in layers)
    is_causal = "ForCausalLM" in family.settings.architecture
    is_tied = is_causal and not has_head and family.heads == [LM_HEAD]
    if is_tied and declaration.dialect.must_ignore_tied_head and declaration.layer(LM_HEAD):
        text = f"{LM_HEAD} is tied to the embedding, but is not in the config's ignore list"
        yield Problem(LM_HEAD, text)
    has_codes = any(weight.encoding for weight in contents.weights.values())
    if not (has_codes or declaration.scales_alone or declaration.kv_scales):
        yield Problem(CONFIG, f"{CONFIG} has a quantization config, but no weight is quantized")
    yield from _missing_kv_scales(checkpoint, declaration, family, list(layers))


def _unequal_fused_layers(layers: dict[str, Weight], family: Family) -> Iterator[Problem]:
    first_of_fusion: dict[str, Weight] = {}
    for module, weight in layers.items():
        fusion = family.fusion_of(module)
        if fusion and family.layer_role(module) is Role.LINEAR:
            first = first_of_fusion.setdefault(fusion, weight)
            if not _can_be_fused(weight, first):
                text = f"{weight.name} and {first.name} are fused by engines, but differ in scheme"
                yield Problem(weight.name, text)


def _can_be_fused(weight: Weight, other: Weight) -> bool:
    if weight.encoding is None or other.encoding is None:
        return weight.encoding is other.encoding
    format, other_format = weight.encoding.format, other.encoding.format
    return format.element == other_format.element and format.group == other_format.group


def _is_taken_for_quantized(module: str, declaration: Declaration, family: Family) -> bool:
    role = family.layer_role(module)
    if role is Role.LINEAR or (role is Role.ROUTER and family.quantizes_routers):
        return declaration.layer(module) is not None
    if not role.is_head or not is_language_head(module) or declaration.skips_head:
        return False
    # Other tools list the head under the name that transformers gives it.
    names = [module, leaf_of(module), *family.renames.of(module)]
    return all(declaration.layer(name) for name in names)


def _missing_kv_scales(
    checkpoint: Checkpoint, declaration: Declaration, family: Family, modules: list[str]
) -> Iterator[Problem]:
    """Engines use 1 for a missing scale, and say nothing. So if one layer has them, all must."""
    tensors = checkpoint.tensors
    if not declaration.kv_scales and not any(name.endswith(".k_scale") for name in tensors):
        return
    layer_count = family.settings.number("num_hidden_layers")
    for module in modules:
        attention, _, leaf = module.rpartition(".")
        if leaf != "k_proj" or family.layer_role(module) is not Role.LINEAR:
            continue
        is_past_the_last = layer_count and (layer_number(module) or 0) >= layer_count
        if module.startswith("mtp.") or is_past_the_last:
            continue  # Calibration does not run the layers of multi-token prediction.
        for part in "kv":
            name = f"{attention}.{part}_scale"
            if find_kv_scale(tensors, attention, part) is None:
                yield Problem(name, f"{name} is missing", fatal=False)
