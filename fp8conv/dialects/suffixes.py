"""Regexes for a config that still pick out modules after a loader has renamed their prefixes."""

import re
from collections.abc import Iterable

from fp8conv.architectures.names import GENERIC_SEGMENTS, tails_of

_EXPERT_NUMBER = re.compile(r"experts\.\d+")
_ANY_PREFIX = r"(.*\.)?"


def target_patterns(modules: Iterable[str], others: Iterable[str]) -> list[str]:
    """For each module, a regex for the shortest tail of its name that none of `others` has."""
    taken = {tail for other in _fold_experts(others) for tail in tails_of(other)}
    regexes = []
    for module in _fold_experts(modules):
        tails = [tail for tail in tails_of(module) if tail not in taken and _is_distinctive(tail)]
        if "#" in module:  # transformers finds the experts' scheme by this word in its targets.
            tails = [tail for tail in tails if "experts.#" in tail]
        regexes.append(_regex(tails[0]) if tails else _regex(module, prefix=""))
    return [f"re:{regex}" for regex in dict.fromkeys(regexes)]


def ignore_patterns(modules: list[str], tails: list[str], quantized: list[str]) -> list[str]:
    """Regexes for `modules` and for names that end in `tails`, which match nothing quantized.

    A top-level part of the model that has nothing quantized, such as a vision tower, gets one.
    """
    if not modules and not tails:
        return []
    folded = _fold_experts(quantized)
    examples = [module.replace("#", "0") for module in folded]
    used = {segment for module in examples for segment in module.split(".")}
    regexes, scattered = [], []
    for module in modules:
        parents = module.split(".")[:-1]
        parts = [name for name in parents[:2] if name not in used and _is_distinctive(name)]
        if parts:
            regexes.append(_regex(f"{parts[0]}."))
        else:
            scattered.append(module)
    for regex in map(_regex, tails):
        if not any(map(re.compile(regex).match, examples)):
            regexes.append(regex)
    patterns = [f"re:{regex}" for regex in regexes] + target_patterns(scattered, folded)
    return list(dict.fromkeys(patterns))


def _fold_experts(modules: Iterable[str]) -> dict[str, None]:
    """The names with # for an expert's number, each once and in order."""
    return dict.fromkeys(_EXPERT_NUMBER.sub("experts.#", module) for module in modules)


def _is_distinctive(tail: str) -> bool:
    return any(part not in GENERIC_SEGMENTS and not part.isdigit() for part in tail.split("."))


def _regex(tail: str, prefix: str = _ANY_PREFIX) -> str:
    """It matches names that end in this tail. # is any number, and a final dot takes all below."""
    body = re.escape(tail).replace(r"\#", r"\d+")
    return prefix + body + (".*" if tail.endswith(".") else "$")
