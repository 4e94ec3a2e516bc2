"""The names that transformers gives to a checkpoint's linear layers as it loads them.

A quantization config is matched against those names, not against the checkpoint's. renames.json
has them for each model type, as scripts/renames.py observed them. There, # is a layer's number,
and a name that ends in a dot stands for all that lies below it.
"""

import re
from functools import cache
from pathlib import Path

import msgspec
from msgspec import Struct

from fp8conv.architectures.experts import is_expert


class _Rule(Struct):
    old: re.Pattern[str]
    new: list[str]  # Releases and model classes differ.


@cache
def _table() -> dict[str, dict[str, list[str]]]:
    text = Path(__file__).with_suffix(".json").read_bytes()
    return msgspec.json.decode(text, type=dict[str, dict[str, list[str]]])


def _rules(model_type: str, nested: bool) -> list[_Rule]:
    """Longest first. A model that is part of another may lie under any prefix."""
    entries = _table().get(model_type, {})
    rules = []
    for old in sorted(entries, key=len, reverse=True):
        body = re.escape(old).replace(r"\#", r"(\d+)") + ("" if old.endswith(".") else "$")
        rules.append(_Rule(re.compile((r"(?<![^.])" if nested else "^") + body), entries[old]))
    return rules


class Renames:
    def __init__(self, model_type: str, nested_types: list[str]) -> None:
        rule_sets = [_rules(model_type, nested=False)]
        rule_sets += [_rules(nested, nested=True) for nested in nested_types]
        self._rule_sets = [rules for rules in rule_sets if rules]

    def __bool__(self) -> bool:
        return bool(self._rule_sets)

    def of(self, module: str) -> list[str]:
        """The other names that a module may have in transformers. Experts have none: they merge."""
        if not self._rule_sets or is_expert(module):
            return []
        names = [module]
        for rules in self._rule_sets:
            names += [new for name in names for new in _apply_first(rules, name)]
        return [name for name in dict.fromkeys(names) if name != module]


def _apply_first(rules: list[_Rule], name: str) -> list[str]:
    for rule in rules:
        if match := rule.old.search(name):
            before, after = name[: match.start()], name[match.end() :]
            return [
                before + new.replace("#", "{}").format(*match.groups()) + after for new in rule.new
            ]
    return []
