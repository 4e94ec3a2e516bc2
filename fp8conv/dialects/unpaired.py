"""Weights that are not one tensor of codes beside its own scales, in whichever dialect."""

import math
import re

from msgspec.structs import replace

from fp8conv.architectures.families import Family
from fp8conv.architectures.roles import Role
from fp8conv.checkpoint.header import FLOATS, Tensor
from fp8conv.checkpoint.source import Checkpoint
from fp8conv.checkpoint.weights import Encoding, Slabs, Unscaled, Weight, module_of
from fp8conv.dialects.base import Declaration
from fp8conv.dialects.pairing import SCALE_TYPES_BY_DTYPE
from fp8conv.dialects.scale_shapes import ELEMENTS_BY_DTYPE, SCALE_LEAVES, siblings
from fp8conv.errors import InputError
from fp8conv.formats.format import PER_TENSOR, Format, Group, ScaleLevel, ceil_div
from fp8conv.formats.types import E4M3, E5M2

Found = dict[str, list[Weight]]  # By the name of the tensor of codes.
_TABLE_SHARD = re.compile(r"(.*)\.shard_\d+\.weight")
_SLAB_FAMILIES = {"mimo_v2", "mimo_v2_flash"}


def unpaired_weights(checkpoint: Checkpoint, declaration: Declaration, casts: bool) -> Found:
    """With `casts`, an FP8 tensor that has no scale holds the values themselves."""
    tensors = checkpoint.tensors
    in_fp8 = [tensor for tensor in tensors.values() if tensor.dtype in (E4M3.dtype, E5M2.dtype)]
    if not any(len(tensor.shape) > 1 for tensor in in_fp8):
        return {}
    family, found = Family(checkpoint.config), Found()
    has_slabs = bool(family.settings.model_types & _SLAB_FAMILIES)
    for codes in in_fp8:
        if ".shard_" in codes.name and (shard := _table_shard(codes, tensors)):
            found[codes.name] = [shard]
        elif has_slabs and codes.name.endswith(".qkv_proj.weight"):
            found |= _slabs(codes, tensors, declaration, family)
        elif casts and _is_cast(codes, tensors, declaration):
            is_embedding = family.layer_role(module_of(codes.name)) is Role.EMBEDDING
            found[codes.name] = [_cast(codes, len(codes.shape) > 1 and not is_embedding)]
    return found


def _with_one_scale(codes: Tensor, scale_dtype: str) -> Format:
    return Format(
        ELEMENTS_BY_DTYPE[codes.dtype], ScaleLevel(PER_TENSOR, SCALE_TYPES_BY_DTYPE[scale_dtype])
    )


def _is_cast(codes: Tensor, tensors: dict[str, Tensor], declaration: Declaration) -> bool:
    name = codes.name
    if name in declaration.markers or codes.size == 0 or siblings(tensors, name, SCALE_LEAVES):
        return False
    if name.endswith(".weight_scale"):  # NVFP4's scales are FP8 too.
        return False
    return declaration.layer(module_of(name)) is None


def _cast(codes: Tensor, is_layer: bool) -> Weight:
    encoding = Encoding(
        _with_one_scale(codes, "F32"),
        {"codes": codes},
        quirk=Unscaled(is_layer),
        is_one_matrix=len(codes.shape) != 3,
    )
    return Weight(codes.name, codes.shape, codes, encoding)


def _table_shard(codes: Tensor, tensors: dict[str, Tensor]) -> Weight | None:
    """All the shards of a large embedding have one scale."""
    match = _TABLE_SHARD.fullmatch(codes.name)
    scale = tensors.get(f"{match[1]}.weight_scale") if match else None
    if not scale or scale.dtype not in FLOATS or math.prod(scale.shape) != 1:
        return None
    encoding = Encoding(_with_one_scale(codes, scale.dtype), {"codes": codes, "scales": scale})
    return Weight(codes.name, codes.shape, codes, encoding)


def _slabs(
    codes: Tensor, tensors: dict[str, Tensor], declaration: Declaration, family: Family
) -> Found:
    """MiMo's qkv_proj has a slab of q, k and v for each key-value head, each with its own blocks.

    Loaders take that order only in FP8 blocks, so it is read as three ordinary weights.
    """
    layer, grid = declaration.layer(module_of(codes.name)), tensors.get(f"{codes.name}_scale_inv")
    if layer is None or grid is None or not layer.format.group.rows:
        return {}
    block, (slab_count, heights) = layer.format.group, _slab_heights(codes, tensors, family)
    slab_rows, cols = sum(heights), codes.shape[1]
    blocks_in_slab, across = ceil_div(slab_rows, block.rows), ceil_div(cols, block.cols or cols)
    if grid.dtype not in FLOATS:
        return {}
    if grid.shape == (slab_count * blocks_in_slab, across):
        pitch = blocks_in_slab * block.rows  # Each slab starts a new block.
    elif grid.shape == (ceil_div(codes.shape[0], block.rows), across):
        pitch = slab_rows
    else:
        return {}
    step = math.gcd(block.rows, *heights)  # So many rows always lie in one block.
    format = Format(E4M3, ScaleLevel(Group(step, block.cols), SCALE_TYPES_BY_DTYPE[grid.dtype]))

    weights, top = [], 0
    for letter, height in zip("qkv", heights, strict=True):
        pieces, scale_rows = [], list[int]()
        for slab in range(slab_count):
            offset = codes.offset + (slab * slab_rows + top) * cols
            name = f"{codes.name}[{slab}].{letter}"  # Each has a checksum of its own.
            pieces.append(replace(codes, name=name, offset=offset, size=height * cols))
            first = slab * pitch + top
            scale_rows += (row // block.rows for row in range(first, first + height, step))
        shape = (slab_count * height, cols)
        own = replace(codes, shape=shape, size=math.prod(shape))
        quirk = Slabs(tuple(pieces), tuple(scale_rows))
        encoding = Encoding(format, {"codes": own, "scales": grid}, quirk=quirk)
        name = codes.name.replace("qkv_proj", f"{letter}_proj")
        weights.append(Weight(name, shape, own, encoding))
        top += height
    return {codes.name: weights}


def _slab_heights(
    codes: Tensor, tensors: dict[str, Tensor], family: Family
) -> tuple[int, list[int]]:
    """The number of slabs, and the rows of q, k and v in each. Layers differ in their heads."""
    number = family.settings.number
    slabs, key_size = number("num_key_value_heads") or 0, number("head_dim") or 0
    value_size = number("v_head_dim") or key_size
    output = tensors.get(codes.name.replace("qkv_proj", "o_proj"))
    swa_sizes = number("swa_head_dim") or key_size, number("swa_v_head_dim") or value_size
    if slabs and key_size and output and swa_sizes == (key_size, value_size):
        heads = output.shape[-1] // value_size
        kv_heads = (codes.shape[0] - heads * key_size) // (key_size + value_size)
        sizes = [(heads, key_size), (kv_heads, key_size), (kv_heads, value_size)]
        heights = [count // slabs * size for count, size in sizes]
        if min(heights) > 0 and slabs * sum(heights) == codes.shape[0]:
            return slabs, heights
    raise InputError(
        f"{codes.name} does not divide into the heads that config.json gives; use the config.json "
        "that it was released with"
    )
