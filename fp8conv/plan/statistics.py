"""What was measured by running a model, and the scales that follow from it."""

import struct

from msgspec import Struct

_MIN_SCALE = 2.0**-126


class KvAmax(Struct):
    k: float
    v: float


class Statistics(Struct, kw_only=True):
    """Each amax is the largest magnitude over all the tokens."""

    tokens: int
    device: str  # Where the model ran.
    input_amax: dict[str, float]  # By the name of each of the source's matrices and stacks.
    kv_amax: dict[str, KvAmax]  # By attention module.
    # What no token reached has the largest amax of the layers like it.
    unreached_weights: set[str]
    unreached_experts: int


def scale_for(amax: float, largest: float) -> float:
    """Any scale suits inputs that are all zero, and those get 1."""
    return max(amax / largest, _MIN_SCALE) if amax else 1.0


def as_float32(*values: float) -> bytes:
    return struct.pack(f"<{len(values)}f", *values)
