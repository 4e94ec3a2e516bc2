"""The embedding and the head, which an adapter may grow, and may make differ if they are tied."""

from typing import Any, NamedTuple

from msgspec.structs import replace

from fp8conv.architectures.families import Family
from fp8conv.architectures.roles import Role
from fp8conv.checkpoint.weights import Weight, module_of

Json = dict[str, Any]
_COMPARED_AT_ONCE = 8 << 20


class Tie(NamedTuple):
    """Two names for the same values. A checkpoint mostly holds them only under the first."""

    embedding: str
    head: str


def find_tie(weights: dict[str, Weight], family: Family) -> Tie | None:
    settings = family.settings
    has_head = settings.generates or "ForMaskedLM" in settings.architecture
    tables = [name for name, weight in weights.items() if is_token_table(weight, family)]
    embedding = next((n for n in tables if family.layer_role(module_of(n)) is Role.EMBEDDING), None)
    head = next((name for name in tables if family.is_head(module_of(name))), None)
    if not has_head or embedding is None or settings.unties_head:
        return None
    # transformers does not tie a stored head whose values differ, whatever the config says.
    if head and not (settings.ties_head and have_same_values(weights[embedding], weights[head])):
        return None
    prefix = "language_model." if embedding.startswith("language_model.") else ""
    return Tie(embedding, head or f"{prefix}{family.heads[-1]}.weight")


def is_token_table(weight: Weight, family: Family) -> bool:
    """Whether it has a row, or a bias, for each token."""
    module, vocabulary = (
        weight.name.rpartition(".")[0],
        family.settings.language_number("vocab_size"),
    )
    return weight.shape[:1] == (vocabulary,) and family.may_be_tied(module)


def renamed(weight: Weight, name: str) -> Weight:
    tensor = weight.tensor if weight.encoding else replace(weight.tensor, name=name)
    return replace(weight, name=name, tensor=tensor)


def have_same_values(first: Weight, second: Weight) -> bool:
    """Adapters save a tied head as a second copy, so this may have to read both."""
    one, other = first.tensor, second.tensor
    if first.update or second.update or (one.dtype, one.shape) != (other.dtype, other.shape):
        return False
    if one.file is other.file and one.offset == other.offset:
        return True
    for start in range(0, one.size, _COMPARED_AT_ONCE):
        size = min(_COMPARED_AT_ONCE, one.size - start)
        if one.file.read(one.offset + start, size) != other.file.read(other.offset + start, size):
            return False
    return True


def with_setting(config: Json, key: str, old: object, new: object) -> Json:
    """The config, with a value changed wherever it or one of its parts has it."""
    changed: Json = {}
    for name, value in config.items():
        if isinstance(value, dict):
            changed[name] = with_setting(value, key, old, new)
        else:
            changed[name] = new if name == key and value == old else value
    return changed


def untied(config: Json) -> Json:
    """The model's own config and that of its language model must both say so."""
    key = "tie_word_embeddings"
    config = with_setting(config, key, True, False) | {key: False}
    if isinstance(config.get("text_config"), dict):
        config["text_config"] |= {key: False}
    return config
