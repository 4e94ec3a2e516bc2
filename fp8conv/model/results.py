"""What running a model returns. This module does not import torch."""

from msgspec import Struct


class LayerHarm(Struct, kw_only=True):
    """What rounding one layer, or several that engines fuse, does to its block's output."""

    name: str
    error: float  # The root mean square of the change, relative to the output.
    share: float  # Of the squared errors of all layers.
    keep: list[str]  # The patterns of the rules that would keep it.
    keep_bytes: int  # How much larger that would make the checkpoint.


class Outlier(Struct, kw_only=True):
    """The largest input of a layer, in the source."""

    name: str
    amax: float
    ratio: float  # To the root mean square of its inputs.
    channel: int


class Logits(Struct, kw_only=True):
    """The checkpoint's outputs against the source's, on `tokens` tokens."""

    kind: str  # What was compared, such as "next token" or "embedding".
    tokens: int
    kl: float
    top1: float
    perplexity: float | None = None
    source_perplexity: float | None = None
    cosine: float | None = None  # The mean, for embeddings.
    device: str = ""
    rounded: list[str] = []  # What was rounded besides the weights.
    layers: list[LayerHarm] = []  # The worst first.
    outliers: list[Outlier] = []  # The same.


class Calibration(Struct):
    """The outcome of calibrate."""

    output: str
    scales: int
    tokens: int
    unreached_experts: int
    device: str
