"""Holds the tensors against the quantization config, from headers alone."""

from collections.abc import Iterator

from fp8conv.checkpoint.files import CONFIG
from fp8conv.checkpoint.header import FLOATS
from fp8conv.checkpoint.source import Checkpoint, Problem
from fp8conv.checkpoint.weights import Weight, module_of
from fp8conv.planning.families import HEAD, LINEAR, ROUTER, TIED_HEAD, Family, Role
from fp8conv.targets.base import Dialect
from fp8conv.targets.compressed_tensors import CompressedTensors
from fp8conv.targets.reading import Contents

_LANGUAGE_HEADS = ("lm_head", "embed_out")


def check_quantization_config(
    checkpoint: Checkpoint, contents: Contents, family: Family
) -> Iterator[Problem]:
    """Find the layers that a loader would take for quantized, or fuse with others, wrongly."""
    dialect = contents.dialect
    layers = {
        module_of(name): weight
        for name, weight in contents.weights.items()
        if len(weight.shape) == 2 and name.endswith(".weight")
    }
    first_in_group: dict[str, Weight] = {}
    for module, weight in layers.items():
        role, group = family.classify(module)
        plain = weight.encoding is None and weight.tensor.dtype in FLOATS
        if plain and _is_taken_for_quantized(module, role, dialect, family):
            yield Problem(
                weight.name,
                f"{weight.name} is {weight.tensor.dtype} but is not in the config's ignore list, "
                "so a loader would take it for 8-bit",
            )
        if group and role is LINEAR and checkpoint.config and dialect.name != "raw":
            first = first_in_group.setdefault(group, weight)
            if _kind(weight) != _kind(first):
                text = f"{weight.name} and {first.name} are fused by engines, but differ in scheme"
                yield Problem(weight.name, text)

    has_head = any(module.endswith("lm_head") for module in layers)
    tied = "ForCausalLM" in family.architecture and not has_head and family.heads == ["lm_head"]
    if dialect.name == CompressedTensors.name and tied and dialect.declared("lm_head"):
        yield Problem(
            "lm_head", "lm_head is tied to the embedding, but is not in the config's ignore list"
        )
    has_codes = any(weight.encoding for weight in contents.weights.values())
    if contents.quantized and not (has_codes or dialect.scales_alone or dialect.kv_scales):
        yield Problem(CONFIG, f"{CONFIG} has a quantization config, but no weight is quantized")
    yield from _missing_kv_scales(checkpoint, dialect, family, list(layers))


def _kind(weight: Weight) -> object:
    scheme = weight.encoding and weight.encoding.scheme
    return scheme and (scheme.dtype, scheme.group)


def _is_taken_for_quantized(module: str, role: Role, dialect: Dialect, family: Family) -> bool:
    if role is LINEAR or (role.reason == ROUTER and family.quantizes_routers):
        return dialect.declared(module) is not None
    is_head = role is TIED_HEAD or role.reason == HEAD
    if not is_head or not module.endswith(_LANGUAGE_HEADS) or dialect.skips_head:
        return False
    # Other tools list the head under the name that transformers gives it.
    names = [module, module.rpartition(".")[2], *family.renames.of(module)]
    return all(dialect.declared(name) for name in names)


def _missing_kv_scales(
    checkpoint: Checkpoint, dialect: Dialect, family: Family, modules: list[str]
) -> Iterator[Problem]:
    """Engines use 1 for a missing scale, and say nothing. So if one layer has them, all must."""
    tensors = checkpoint.tensors
    if not dialect.kv_scales and not any(name.endswith(".k_scale") for name in tensors):
        return
    layer_count = family.number("num_hidden_layers")
    for module in modules:
        attention, _, leaf = module.rpartition(".")
        if leaf != "k_proj" or family.classify(module)[0] is not LINEAR:
            continue
        number = next((int(part) for part in module.split(".") if part.isdigit()), 0)
        if module.startswith("mtp.") or (layer_count and number >= layer_count):
            continue  # Calibration does not run the layers of multi-token prediction.
        for part in "kv":
            name = f"{attention}.{part}_scale"
            if name not in tensors and f"{attention}.{part}_proj.{part}_scale" not in tensors:
                yield Problem(name, f"{name} is missing", fatal=False)
