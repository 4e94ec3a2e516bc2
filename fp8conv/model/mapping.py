"""Maps a checkpoint's names to a model's parameters, by transformers' own conversion tables."""

import copy
import re
from collections.abc import Iterable
from typing import Any

from msgspec import Struct
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

# transformers leaves these out of its own reports of what did not load.
_OLD_BUFFERS = [r"rotary_emb\.inv_freq", r"(^|\.)position_ids$"]


class Route(Struct, eq=False):
    """Some tensors of the checkpoint, and the parameters that they become."""

    parameters: list[str]
    converter: Any | None  # None if one tensor is one parameter.
    keys: dict[str, list[str]] = {}  # By the converter's pattern that they match, in order.

    @property
    def all_keys(self) -> list[str]:
        return [key for keys in self.keys.values() for key in keys]

    @property
    def expert_count(self) -> int:
        """If it stacks experts that can be converted one by one, how many. Otherwise 0."""
        operations = self.converter.operations if self.converter else []
        stacks = any(isinstance(each, MergeModulelist) and each.dim == 0 for each in operations)
        counts = set(map(len, self.keys.values()))
        return counts.pop() if stacks and len(counts) == len(self.parameters) == 1 else 0

    def convert(self, tensors: dict[str, Tensor], model: Any) -> dict[str, Tensor]:
        """The parameters that these tensors make. If they are only some experts', so is that."""
        if self.converter is None:
            return {self.parameters[0]: tensors[self.all_keys[0]]}
        converter = copy.deepcopy(self.converter)
        for pattern, keys in self.keys.items():
            for key in keys:
                if key in tensors:
                    converter.add_tensor(self.parameters[0], key, pattern, tensors[key])
        made = converter.convert(self.parameters[0], model=model, config=model.config)
        return {name: x[0] if isinstance(x, list) else x for name, x in made.items()}


class Mapping:
    def __init__(self, model: Any, keys: Iterable[str], quantizer: Any = None) -> None:
        self._model, state = model, model.state_dict()
        transforms = get_model_conversion_mapping(model, hf_quantizer=quantizer)
        renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        converters = [each for each in transforms if isinstance(each, WeightConverter)]
        by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}

        self.routes: dict[str, Route] = {}  # By parameter.
        self.unused: list[str] = []
        prefix = model.base_model_prefix
        for key in sorted(keys, key=dot_natural_key):
            name, pattern = rename_source_key(key, renamings, converters, prefix, state)
            if name not in state and key in state:
                name, pattern = key, None
            if name not in state:
                self.unused.append(key)
                continue
            if name not in self.routes:
                converter = by_pattern.get(pattern)
                route = Route([p for p in _parts(name, converter) if p in state], converter)
                self.routes |= dict.fromkeys(route.parameters, route)
            self.routes[name].keys.setdefault(pattern or key, []).append(key)

        self.tied = self._find_ties()
        self.missing = [name for name in state if name not in self.routes and name not in self.tied]

    def _find_ties(self) -> dict[str, str]:
        """For each parameter that has no tensor of its own, the one whose tensor it shares."""
        declared = self._model.get_expanded_tied_weights_keys(all_submodels=True)
        tied: dict[str, str] = {}
        for origin in set(declared.values()):
            names = [origin, *(name for name, other in declared.items() if other == origin)]
            if present := next((name for name in names if name in self.routes), None):
                tied |= {name: present for name in names if name not in self.routes}
        return tied

    def needed_but_missing(self) -> list[str]:
        """What transformers would fill with random numbers. Few users need a pooler."""
        optional = [*(self._model._keys_to_ignore_on_load_missing or ()), *_OLD_BUFFERS, "pooler"]
        return [name for name in self.missing if not re.search("|".join(optional), name)]


def _parts(first: str, converter: Any | None) -> list[str]:
    """A tensor that is split is renamed to its first part. These are the names of all its parts."""
    if converter is None:
        return [first]
    first_pattern, *others = converter.target_patterns
    return list(dict.fromkeys([first, *(first.replace(first_pattern, other) for other in others)]))
