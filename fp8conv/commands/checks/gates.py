"""The limits within which a model's outputs must stay of its source's."""

import math
from collections.abc import Iterator

from msgspec import Struct

from fp8conv.dialects.reading import Contents
from fp8conv.errors import InputError
from fp8conv.model.results import Logits


class Gates(Struct, frozen=True, kw_only=True):
    """None stands for the default."""

    max_kl: float | None = None
    min_top1: float | None = None
    max_perplexity_ratio: float | None = None

    def __post_init__(self) -> None:
        if self.max_kl is not None and not self.max_kl >= 0:
            raise InputError("--max-kl must be 0 or more, such as 0.05")
        if self.min_top1 is not None and not 0 <= self.min_top1 <= 1:
            raise InputError("--min-top1 is a share from 0 to 1; for 90%, write 0.9")
        if self.max_perplexity_ratio is not None and not self.max_perplexity_ratio >= 1:
            raise InputError("--max-perplexity-ratio must be 1 or more; for 5% worse, write 1.05")

    def failures(self, logits: Logits, contents: Contents) -> Iterator[str]:
        """Each ends a sentence that starts with the checkpoint's name. NaN fails every gate."""
        encodings = (weight.encoding for weight in contents.weights.values() if weight.encoding)
        is_4_bit = any(encoding.format.element.bits <= 4 for encoding in encodings)
        max_kl = _given_or(self.max_kl, 0.5 if is_4_bit else 0.1)
        min_top1 = _given_or(self.min_top1, 0.5)
        max_ratio = _given_or(self.max_perplexity_ratio, 1.5 if is_4_bit else 1.15)
        if logits.perplexity is None and self.max_perplexity_ratio is not None:
            raise InputError(
                f"a model for {logits.kind} has no perplexity; use --max-kl, not "
                "--max-perplexity-ratio"
            )
        if not logits.kl <= max_kl:
            yield f"has a KL divergence of {logits.kl:.4g}, above --max-kl {max_kl:g}"
        if not logits.top1 >= min_top1:
            yield f"has a top-1 agreement of {logits.top1:.3f}, below --min-top1 {min_top1:g}"
        if logits.perplexity is not None:
            ratio = logits.perplexity / (logits.source_perplexity or math.nan)
            if not ratio <= max_ratio:
                yield (
                    f"has {ratio:.3f} times the source's perplexity, above --max-perplexity-ratio "
                    f"{max_ratio:g}"
                )


def _given_or(given: float | None, default: float) -> float:
    return default if given is None else given
