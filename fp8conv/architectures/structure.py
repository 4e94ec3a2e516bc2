"""Checks the tensors against the model's own config: layers, experts, widths, embedding and head.

It reads headers alone and knows no model's code. So it goes by the names that transformers' models
share, and claims a check only where it found what that check needs.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from fp8conv.architectures.families import Family
from fp8conv.checkpoint.files import CONFIG
from fp8conv.checkpoint.header import Shape
from fp8conv.checkpoint.source import Problem
from fp8conv.checkpoint.weights import Weight, module_of
from fp8conv.errors import some

# The layers of a language model that has one stack of them, and what lies in each.
_LAYER = re.compile(
    r"((?:(?:model|transformer|backbone|language_model|text_model|gpt_neox|decoder|\w*bert\w*)\.)*"
    r"(?:layers|h|blocks|encoder\.layer|transformer\.layer))\.(\d{1,6})\.(.+)"
)
_EXPERT = re.compile(r"(.*\bexperts)\.(\d{1,6})\.(.+)")
_CORE = re.compile(
    r"(.*\.)?((q|k|v|o|qkv|gate|up|down|gate_up)_proj|w[123]|fc[12]|query|key|value)"
)
_LAYER_COUNTS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")
# With any of these, a model's layers may rightly lack parts that others have.
_UNEVEN = ("num_kv_shared_layers", "attention_k_eq_v", "block_configs", "per_layer_config")

# A layer's weights, by their names within it and without `.weight`.
Layer = dict[str, Shape]


class _Widths(NamedTuple):
    """The sizes that a matrix may have. An empty set allows any."""

    rows: set[int]
    cols: set[int]


class Structure:
    """`checked` names what `problems` has been able to check."""

    def __init__(self, weights: dict[str, Weight], family: Family) -> None:
        self._family, self._settings = family, family.settings
        self._outside: list[Weight] = []  # Of the layers.
        self.checked: list[str] = []
        stacks: dict[str, dict[int, Layer]] = defaultdict(lambda: defaultdict(dict))
        for name, weight in weights.items():
            if match := _LAYER.fullmatch(name):
                stacks[match[1]][int(match[2])][match[3].removesuffix(".weight")] = weight.shape
            else:
                self._outside.append(weight)
        self._stacks = stacks

    def problems(self) -> Iterator[Problem]:
        settings = self._settings
        if self._family.irregular:
            return
        yield from self._check_embedding()
        yield from self._check_head()
        count = next(filter(None, map(settings.language_number, _LAYER_COUNTS)), None)
        if len(self._stacks) != 1 or settings.is_encoder_decoder or count is None:
            return
        ((stack, layers),) = self._stacks.items()
        self.checked.append("layers")
        yield from self._check_count(stack, layers, count)
        yield from self._check_parts(stack, {i: layers[i] for i in layers if i < count})
        for number, layer in sorted(layers.items()):
            yield from self._check_experts(f"{stack}.{number}", layer)
            yield from self._check_widths(f"{stack}.{number}", layer)

    def _note(self, what: str) -> None:
        if what not in self.checked:
            self.checked.append(what)

    def _check_embedding(self) -> Iterator[Problem]:
        vocabulary = self._settings.language_number("vocab_size")
        if vocabulary is None or not self._stacks or not self._settings.reads_text:
            return
        self._note("embedding")
        # A head that is tied to the embedding can stand in for it.
        tables = [w for w in self._outside if self._settings.ties_head or not self._is_head(w)]
        if not any(len(w.shape) == 2 and w.shape[0] >= vocabulary for w in tables):
            yield Problem(
                CONFIG,
                f"no embedding has the {vocabulary:,} tokens that {CONFIG} gives",
                fatal=False,
            )

    def _is_head(self, weight: Weight) -> bool:
        return self._family.layer_role(module_of(weight.name)).is_head

    def _check_head(self) -> Iterator[Problem]:
        settings = self._settings
        if not settings.generates or not settings.unties_head or not self._stacks:
            return
        self._note("head")
        vocabulary = settings.language_number("vocab_size") or 0
        matrices = [weight for weight in self._outside if len(weight.shape) >= 2]
        heads = [w for w in matrices if self._is_head(w)]
        # A head of another name is known by being a second table of the vocabulary's size.
        if not heads and sum(w.shape[0] >= vocabulary for w in matrices) < 2:
            yield Problem(
                "lm_head",
                f"lm_head is missing, and {CONFIG} does not tie it to the embedding",
                fatal=False,
            )
        for head in heads:
            if head.name == "lm_head.weight" and head.shape[0] < vocabulary:
                yield _wrong_shape(head.name, head.shape, f"{vocabulary:,} tokens")

    def _check_count(self, stack: str, layers: dict[int, Layer], count: int) -> Iterator[Problem]:
        # Layers for multi-token prediction may follow the model's own.
        extra = self._settings.language_number("num_nextn_predict_layers") or 0
        absent = [f"{stack}.{i}" for i in range(min(count, 100_000)) if i not in layers]
        if absent:
            yield Problem(
                absent[0], f"{some(absent)}: missing, though {CONFIG} gives {count} layers"
            )
        surplus = [i for i in layers if i >= count + extra and "eh_proj" not in layers[i]]
        if surplus:
            text = f"{CONFIG} gives {count} layers, but there are tensors of {stack}.{max(surplus)}"
            yield Problem(CONFIG, text)

    def _check_parts(self, stack: str, layers: dict[int, Layer]) -> Iterator[Problem]:
        """A layer that has only some of another layer's matrices has lost the others."""
        if any(part.get(key) for part in self._settings.parts for key in _UNEVEN):
            return
        parts = {
            number: frozenset(n for n, s in layer.items() if len(s) >= 2 and not _EXPERT.match(n))
            for number, layer in layers.items()
        }
        kinds = set(parts.values())
        for number, own in sorted(parts.items()):
            fuller = min((kind for kind in kinds if own < kind), key=len, default=own)
            for part in sorted(filter(_CORE.fullmatch, fuller - own)):
                name = f"{stack}.{number}.{part}.weight"
                yield Problem(
                    name, f"{name} is missing, though layers like this one have it", fatal=False
                )

    def _check_experts(self, prefix: str, layer: Layer) -> Iterator[Problem]:
        count = next(filter(None, map(self._settings.language_number, _EXPERT_COUNTS)), None)
        found: dict[tuple[str, str], set[int]] = defaultdict(set)
        for name, shape in layer.items() if count else ():
            if len(shape) == 2 and (match := _EXPERT.fullmatch(name)):
                found[match[1], match[3]].add(int(match[2]))
        for (experts, part), numbers in found.items():
            self._note("experts")
            if absent := [i for i in range(min(count or 0, 100_000)) if i not in numbers]:
                name = f"{prefix}.{experts}.{absent[0]}.{part}.weight"
                yield Problem(name, f"{name} is missing, though {CONFIG} gives {count} experts")

    def _check_widths(self, prefix: str, layer: Layer) -> Iterator[Problem]:
        hidden = self._settings.language_number("hidden_size")
        for name, shape in layer.items() if hidden else ():
            parent, _, leaf = name.rpartition(".")
            if len(shape) == 2 and (wanted := self._expected(parent, leaf, layer, hidden or 0)):
                self._note("widths")
                rows, cols = wanted
                if (rows and shape[0] not in rows) or (cols and shape[1] not in cols):
                    fits = " by ".join(" or ".join(map(str, sorted(s))) or "any" for s in wanted)
                    yield _wrong_shape(f"{prefix}.{name}.weight", shape, fits)

    def _expected(self, parent: str, leaf: str, layer: Layer, hidden: int) -> _Widths | None:
        if parent == "mlp" or (_EXPERT.fullmatch(f"{parent}.{leaf}") and parent.startswith("mlp.")):
            up = layer.get(f"{parent}.up_proj") if f"{parent}.gate_proj" in layer else None
            widths = self._settings.language_numbers("intermediate|ffn")
            width = widths if len(widths) == 1 or not up else {up[0]}
            if up and leaf in ("gate_proj", "up_proj"):
                return _Widths(width, {hidden})
            return _Widths({hidden}, width) if up and leaf == "down_proj" else None
        if parent != "self_attn" or f"{parent}.k_proj" not in layer:
            return None
        queries = self._settings.language_numbers(r"(?<!key_value_)(attention|query|q)_heads")
        keys = self._settings.language_numbers("key_value_heads|kv_heads")
        sizes = self._settings.language_numbers("^(?!linear_).*(head_dim|head_size|kv_channels)")
        if not sizes:  # A config may leave it to its class, and o_proj then shows it.
            o_proj = layer.get(f"{parent}.o_proj", (0,))
            sizes = {o_proj[-1] // heads for heads in queries} - {0}

        def total(heads: set[int], parts: int = 1) -> set[int]:
            return {count * size * n for count in heads for size in sizes for n in (1, parts)}

        # Some models keep a gate for each query in q_proj, which doubles it.
        by_leaf = {"q_proj": total(queries, 2), "k_proj": total(keys), "v_proj": total(keys)}
        if leaf == "o_proj":
            return _Widths({hidden}, total(queries))
        return _Widths(by_leaf[leaf], {hidden}) if leaf in by_leaf else None


def _wrong_shape(name: str, shape: Shape, wanted: str) -> Problem:
    return Problem(name, f"{name} is {list(shape)}, but {CONFIG} gives {wanted}", fatal=False)
