"""What a module is, judged by its name and the model's type. The knowledge is in families.yaml."""

import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import msgspec
import yaml
from msgspec import Struct

from fp8conv.planning.renames import Renames
from fp8conv.scheme import Scheme


class Role(Struct, frozen=True, eq=False):
    """Why a tensor is kept by default."""

    reason: str
    listed: bool = True  # A loader might take it for a linear layer, so configs must name it.
    loadable: bool = False  # Engines can load it quantized, so a rule may opt it in.
    unknown: bool = False
    renamed: bool = False  # It is worth naming in a way that survives a loader's renaming.


LINEAR = Role("", loadable=True, renamed=True)
UNKNOWN = Role("not known to be a linear layer", loadable=True, unknown=True, renamed=True)
OUTSIDE = Role("outside the repeated layers", loadable=True, renamed=True)
TIED_HEAD = Role("the output head, tied to the embedding")
EMBEDDING, ROUTER, HEAD = "an embedding", "an expert router", "the output head"
_INTERLEAVED = Role("stacked experts with gate and up interleaved, which no loader takes quantized")
OTHER_STACK = Role("stacked experts in a layout that no loader is known to take quantized")
_SPLIT = Role(
    "transformers splits or merges it while loading, and would lose its scales", loadable=True
)
USED_DIRECTLY = Role("part of torch's MultiheadAttention, which bypasses the layer", renamed=True)
_TEXT_SETTINGS = ("bos_token_id", "pad_token_id", "type_vocab_size")
_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")


class _Keep(Struct, forbid_unknown_fields=True):
    reason: str
    names: frozenset[str] = frozenset()
    within: str = "(?!)"
    loadable: bool = True
    only: frozenset[str] = frozenset()
    unless: frozenset[str] = frozenset()


class _OnlyGroups(Struct, forbid_unknown_fields=True):
    reason: str
    families: frozenset[str]
    names: frozenset[str]
    groups: frozenset[str]


class _Table(Struct, forbid_unknown_fields=True):
    linear: frozenset[str]
    keep: list[_Keep]
    fused: list[list[str]]
    split_by_columns: frozenset[str]
    not_split: frozenset[str]
    heads: dict[str, frozenset[str]]
    split: dict[str, frozenset[str]]
    only_groups: list[_OnlyGroups]
    stacked: dict[str, frozenset[str]]
    always_split: frozenset[str]
    never_split: frozenset[str]
    quantizes_routers: frozenset[str]
    irregular: frozenset[str]


@cache
def _table() -> _Table:
    text = Path(__file__).with_suffix(".yaml").read_bytes()
    return msgspec.convert(yaml.load(text, yaml.CBaseLoader), _Table, strict=False)


def fold(name: str) -> str:
    """The name with # for each numbered segment: one name for all repeats of a layer."""
    return _NUMBER.sub("#", name)


def _nested(config: dict[str, Any], depth: int = 3) -> list[dict[str, Any]]:
    """A config and its sub-configs, the language model's first."""
    parts = [(key, part) for key, part in config.items() if isinstance(part, dict) and depth]
    parts.sort(key=lambda item: not item[0].startswith(("text", "llm", "language", "thinker")))
    return [config, *(inner for _, part in parts for inner in _nested(part, depth - 1))]


def _numbers_in(value: Any, keys: re.Pattern[str], wanted: bool) -> Iterator[int]:
    """Settings may be lists, with a number for each layer, or be overridden for single layers."""
    if isinstance(value, dict):
        for key, item in value.items():
            if isinstance(item, dict) and "model_type" in item:
                continue  # The config of another part of the model.
            yield from _numbers_in(item, keys, wanted or bool(keys.search(str(key))))
    elif isinstance(value, list):
        for item in value:
            yield from _numbers_in(item, keys, wanted)
    elif wanted and type(value) is int and value > 0:
        yield value


def _language_settings(config: dict[str, Any]) -> dict[str, Any]:
    for key in ("text_config", "llm_config", "language_config"):
        if isinstance(config.get(key), dict):
            return dict(config[key])
    return config


class Family:
    """The table, as it applies to one model."""

    def __init__(self, config: dict[str, Any] | None) -> None:
        table, self._configs = _table(), _nested(config or {})
        self._described = config is not None
        types = {str(part.get("model_type")) for part in self._configs}
        own = str(self._configs[0].get("model_type"))
        self._keep = [
            (
                keep,
                re.compile(keep.within),
                Role(keep.reason, True, keep.loadable, False, keep.reason != EMBEDDING),
            )
            for keep in table.keep
            if (not keep.only or keep.only & types) and own not in keep.unless
        ]
        self._fused = {leaf: group[0] for group in table.fused for leaf in group}
        self._known: dict[str, Role] = {}
        self.tied = any(part.get("tie_word_embeddings") for part in self._configs)

        self.heads = ["lm_head", *(head for head, users in table.heads.items() if users & types)]
        self.types, self.renames = types, Renames(own, sorted(types - {own}))
        self._only_groups = [entry for entry in table.only_groups if entry.families & types]
        self._split = {name for kind in types for name in table.split.get(kind, ())}
        self.stacked = {form for form, users in table.stacked.items() if users & types}
        self.encoder_decoder = bool(self._configs[0].get("is_encoder_decoder"))
        self.architecture = str(self._configs[0].get("architectures") or "")
        self.always_split = bool(table.always_split & types)
        self.never_split = bool(table.never_split & types)
        self.quantizes_routers = bool(table.quantizes_routers & types)
        self.irregular = bool(table.irregular & types)
        self._language, self._numbers = _language_settings(config or {}), dict[str, set[int]]()
        self.hidden_sizes = [part.get("hidden_size") for part in self._configs]
        self.stack_role = (
            _INTERLEAVED
            if "interleaved" in self.stacked
            else LINEAR
            if self.stacked
            else OTHER_STACK
        )

    def number(self, key: str) -> int | None:
        """A setting of the language model."""
        return next((p[key] for p in self._configs if isinstance(p.get(key), int)), None)

    @property
    def generates(self) -> bool:
        return bool(re.search("ForCausalLM|LMHead|ForConditionalGeneration", self.architecture))

    @property
    def reads_text(self) -> bool:
        """Some models of images and sound have a vocabulary that their checkpoints do not use."""
        return self.generates or any(key in self._language for key in _TEXT_SETTINGS)

    def language_number(self, key: str) -> int | None:
        """A positive setting of the language model alone, never of a vision tower."""
        value = self._language.get(key)
        return value if type(value) is int and value > 0 else None

    def language_numbers(self, pattern: str) -> set[int]:
        """All positive numbers in the language model's settings whose keys hold the pattern."""
        if pattern not in self._numbers:
            self._numbers[pattern] = set(_numbers_in(self._language, re.compile(pattern), False))
        return self._numbers[pattern]

    def settings(self) -> list[dict[str, Any]]:
        """The config and its sub-configs, the language model's first."""
        return self._configs

    def group_refusal(self, module: str, scheme: Scheme) -> str | None:
        """Why engines cannot take this family's module in the scheme's groups, if they cannot."""
        for entry in self._only_groups:
            if module.rpartition(".")[2] in entry.names and scheme.group_name not in entry.groups:
                return entry.reason
        return None

    def classify(self, module: str) -> tuple[Role, str | None]:
        """The role of a 2-D weight's module, and the group that engines fuse it into, if any."""
        parent, _, leaf = module.rpartition(".")
        key = fold(module)
        role = self._known.get(key) or self._known.setdefault(key, self._role(key))
        if ".experts.#." in key or ".experts.expert_" in key:
            return role, module[: module.rindex(".experts.")] + ".experts"
        return role, f"{parent}.{self._fused[leaf]}" if leaf in self._fused else None

    def stack_role_for(self, module: str) -> Role | None:
        """The role of a 3-D tensor under other names than the usual, if it holds experts."""
        return OTHER_STACK if re.search(r"experts|moe\.", module) and "bias" not in module else None

    def split_axis(self, leaf: str) -> int | None:
        """The dimension that tensor parallelism cuts."""
        return None if leaf in _table().not_split else int(leaf in _table().split_by_columns)

    def _role(self, module: str) -> Role:
        segments = module.split(".")
        tails = {".".join(segments[i:]) for i in range(len(segments))}
        for keep, within, role in self._keep:
            if tails & keep.names or any(map(within.fullmatch, segments)):
                return (
                    TIED_HEAD if role.reason == HEAD and self.tied and "lm_head" in tails else role
                )
        if tails & self._split:
            return _SPLIT
        if tails.isdisjoint(_table().linear):
            return UNKNOWN
        return LINEAR if "#" in segments or not self._described else OUTSIDE
