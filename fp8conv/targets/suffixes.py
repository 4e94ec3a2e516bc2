"""Regexes that still pick out modules after a loader has renamed their prefixes."""

import re
from collections.abc import Iterable

_EXPERT = re.compile(r"(?<=experts\.)\d+")
# Names that engines give to fused layers, or to parts that checkpoints name otherwise.
_IN_ENGINES = {"qkv_proj", "gate_up_proj", "experts", "mlp", "self_attn", "attention", "layers"}
_IN_ENGINES |= {"model", "language_model", "transformer", "encoder", "decoder", "text_model"}


def _suffixes(module: str) -> list[str]:
    """Shortest first."""
    segments = module.split(".")
    return [".".join(segments[i:]) for i in reversed(range(len(segments)))]


def _fold(modules: Iterable[str]) -> dict[str, None]:
    return dict.fromkeys(_EXPERT.sub("#", module) for module in modules)


def by_suffix(modules: Iterable[str], others: Iterable[str]) -> list[str]:
    """For each module, a regex on the shortest tail of its name that none of `others` has."""
    taken = _IN_ENGINES | {suffix for other in _fold(others) for suffix in _suffixes(other)}
    found = {}
    for module in _fold(modules):
        # transformers knows the experts' group by the word in its targets.
        tails = [tail for tail in _suffixes(module) if "#" not in module or "experts.#" in tail]
        tail = next((tail for tail in tails if tail not in taken), None)
        body = re.escape(tail or module).replace(r"\#", r"\d+")
        found[rf"re:(.*\.)?{body}$" if tail else f"re:{body}$"] = None
    return list(found)


def by_ancestor(modules: Iterable[str], others: Iterable[str]) -> list[str]:
    """A regex for all below each module's outermost ancestor that none of `others` has."""
    taken = _IN_ENGINES | {segment for other in _fold(others) for segment in other.split(".")}
    found = {}
    for module in modules:
        own = [part for part in module.split(".")[:-1] if part not in taken and not part.isdigit()]
        if own and module.split(".").index(own[0]) < 2:
            found[rf"re:(.*\.)?{re.escape(own[0])}\..*"] = None
    return list(found)
