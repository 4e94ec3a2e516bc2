"""Finds the checkpoint's tensor that an adapter means by a name of the model in memory."""

import re
from collections import defaultdict
from collections.abc import Iterable

from fp8conv.architectures.families import Family
from fp8conv.errors import InputError, some

# Classes and releases of transformers put these around the same modules in different ways.
_CONTAINERS = frozenset({"model", "language_model", "transformer"})
_SYNONYMS = {"block_sparse_moe": "mlp"}
_BLOCK = re.compile(r".*?\.\d+(?=\.)")


class Names:
    def __init__(self, tensors: Iterable[str], family: Family) -> None:
        self._family, self._containers = family, _CONTAINERS | {family.settings.model_type}
        self._exact: dict[str, list[str]] = defaultdict(list)
        self._loose: dict[str, list[str]] = defaultdict(list)
        for name in tensors:
            module, dot, leaf = name.rpartition(".")
            spellings = [each + dot + leaf for each in (module, *family.renames.of(module))]
            for spelling in spellings:
                self._exact[spelling].append(name)
            for spelling in set(map(self._without_containers, spellings)):
                self._loose[spelling].append(name)

    def find(self, name: str) -> str | None:
        found = self._exact.get(name) or self._loose.get(self._without_containers(name))
        if not found:
            return None
        module = found[0].rpartition(".")[0]
        is_changed = self._family.is_reordered_on_loading(module)
        if len(found) > 1 or (is_changed and name != found[0]):
            raise InputError(
                f"transformers makes {name} by rearranging the base's {some(found)}, so the "
                "adapter's values have no certain place"
            )
        return found[0]

    def block_of(self, name: str) -> str:
        """The same for a transformer block's tensors in the checkpoint and in memory."""
        match = _BLOCK.match(name)
        return self._without_containers(match[0] if match else name)

    def _without_containers(self, name: str) -> str:
        segments = (each for each in name.split(".") if each not in self._containers)
        return ".".join(_SYNONYMS.get(each, each) for each in segments)
