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


def _telling(tail: str) -> bool:
    return any(part not in _IN_ENGINES and not part.isdigit() for part in tail.split("."))


def tail_regex(tail: str) -> str:
    """Matches names that end in these segments, # being any number. A final dot takes all below."""
    body = re.escape(tail).replace(r"\#", r"\d+")
    return rf"re:(.*\.)?{body}" + (".*" if tail.endswith(".") else "$")


def by_suffix(modules: Iterable[str], others: Iterable[str]) -> list[str]:
    """For each module, a regex on the shortest tail of its name that none of `others` has."""
    taken = {suffix for other in _fold(others) for suffix in _suffixes(other)}
    found = []
    for module in _fold(modules):
        # transformers knows the experts' group by the word in its targets.
        tails = [tail for tail in _suffixes(module) if "#" not in module or "experts.#" in tail]
        tail = next((tail for tail in tails if tail not in taken and _telling(tail)), None)
        found.append(tail_regex(tail) if tail else tail_regex(module).replace(r"(.*\.)?", "", 1))
    return list(dict.fromkeys(found))


def twins(modules: list[str], aliases: list[str], others: list[str]) -> list[str]:
    """Regexes for `modules` and for the tails in `aliases`, none of which matches any of `others`.
    A top-level part of the model in which none of those lies is taken whole."""
    if not modules and not aliases:
        return []
    folded = [other.replace("#", "0") for other in _fold(others)]
    taken = {segment for other in folded for segment in other.split(".")}
    found, scattered = [], []
    for module in modules:
        own = [part for part in module.split(".")[:-1][:2] if part not in taken and _telling(part)]
        if own:
            found.append(tail_regex(f"{own[0]}."))
        else:
            scattered.append(module)
    for regex in map(tail_regex, aliases):
        if not any(map(re.compile(regex[3:]).match, folded)):
            found.append(regex)
    return list(dict.fromkeys(found + by_suffix(scattered, others)))
