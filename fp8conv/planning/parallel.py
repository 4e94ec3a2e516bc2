"""The tensor-parallel sizes at which no GPU's slice of a weight cuts through a group."""

from fp8conv.planning.families import Family
from fp8conv.planning.selection import Choice

SIZES = (1, 2, 4, 8, 16, 32)


def tensor_parallel_sizes(choices: list[Choice], family: Family) -> list[int]:
    heads, kv_heads = family.number("num_attention_heads"), family.number("num_key_value_heads")
    sizes = [size for size in SIZES if not heads or heads % size == 0]
    if kv_heads:
        sizes = [size for size in sizes if kv_heads % size == 0 or size % kv_heads == 0]
    kinds = {(c.module.rpartition(".")[2], c.scheme, c.shape, c.stack) for c in choices if c.scheme}
    for leaf, scheme, shape, stack in kinds:
        axis = family.split_axis(leaf)
        if axis is None:
            continue
        # Past one key-value head a GPU, heads are repeated instead of cut.
        most = kv_heads if kv_heads and leaf in ("k_proj", "v_proj") else SIZES[-1]
        length = shape[axis]
        if leaf == "gate_up_proj" and not stack and length % 2 == 0:  # Each half is cut by itself.
            length //= 2
        extent = scheme.extents[axis] or 1
        sizes = [size for size in sizes if size == 1 or length % (min(size, most) * extent) == 0]
    return sizes
