"""What running a model returns. This module does not import torch."""

from msgspec import Struct


class Logits(Struct):
    """Next-token predictions against the source's, over `tokens` tokens."""

    tokens: int
    kl: float
    top1: float
    perplexity: float
    source_perplexity: float


class Calibration(Struct):
    """The outcome of calibrate."""

    output: str
    scales: int
    tokens: int
