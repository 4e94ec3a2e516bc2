"""The tensor-parallel sizes at which no GPU's slice of a weight cuts through a group."""

from collections.abc import Iterable
from typing import NamedTuple

from fp8conv.architectures.families import Family
from fp8conv.formats.format import Group, Size

SIZES = (1, 2, 4, 8, 16, 32)


class LayerKind(NamedTuple):
    """Quantized layers that tensor parallelism treats alike."""

    leaf: str
    size: Size
    group: Group


def tensor_parallel_sizes(kinds: Iterable[LayerKind], family: Family) -> list[int]:
    heads = family.settings.number("num_attention_heads")
    kv_heads = family.settings.number("num_key_value_heads")
    sizes = [size for size in SIZES if not heads or heads % size == 0]
    if kv_heads:
        sizes = [size for size in sizes if kv_heads % size == 0 or size % kv_heads == 0]
    for kind in kinds:
        axis = family.parallel_axis(kind.leaf)
        if axis is None:
            continue
        length, group_length = kind.size[axis], kind.group[axis] or 1
        if kind.leaf == "gate_up_proj" and length % 2 == 0:  # Each half is cut by itself.
            length //= 2
        # With more GPUs than key-value heads, the heads are repeated instead of cut.
        max_slices = kv_heads if kv_heads and kind.leaf in ("k_proj", "v_proj") else SIZES[-1]
        sizes = [
            size
            for size in sizes
            if size == 1 or length % (min(size, max_slices) * group_length) == 0
        ]
    return sizes
