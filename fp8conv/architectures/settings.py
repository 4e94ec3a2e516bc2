"""Looks up settings in a model's config.json, which may nest the configs of several models."""

import re
from collections.abc import Iterator
from typing import Any

_LANGUAGE_KEYS = ("text_config", "llm_config", "language_config")
_TEXT_SETTINGS = ("bos_token_id", "pad_token_id", "type_vocab_size")
_GENERATING = re.compile("ForCausalLM|LMHead|ForConditionalGeneration")
_NOT_MISTRALS = {"model_type", "_class_name"}
_MISTRALS_KEYS = {
    "dim": "hidden_size",
    "hidden_dim": "intermediate_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "tied_embeddings": "tie_word_embeddings",
}


class Settings:
    def __init__(self, config: dict[str, Any] | None) -> None:
        self.exists, config = config is not None, config or {}
        if "dim" in config and "n_layers" in config and not config.keys() & _NOT_MISTRALS:
            config = config | {usual: config.get(own) for own, usual in _MISTRALS_KEYS.items()}
        self.parts = _nested(config)  # The config and its sub-configs, the language model's first.
        self.model_type = str(config.get("model_type"))
        self.model_types = {str(part.get("model_type")) for part in self.parts}
        # diffusers' configs name a class. A file without any config is most often for ComfyUI.
        self.may_be_denoiser = not self.exists or "_class_name" in config
        self.architecture = str(config.get("architectures") or "")
        self.is_encoder_decoder = bool(config.get("is_encoder_decoder"))
        self.generates = bool(_GENERATING.search(self.architecture))
        self.ties_head = any(part.get("tie_word_embeddings") for part in self.parts)
        is_denied = any(part.get("tie_word_embeddings") is False for part in self.parts)
        self.unties_head = is_denied and not self.ties_head  # Old configs say neither.
        language = (config[key] for key in _LANGUAGE_KEYS if isinstance(config.get(key), dict))
        self._language = next(language, config)
        self._numbers: dict[str, set[int]] = {}

    @property
    def reads_text(self) -> bool:
        """Some models of images and sound have a vocabulary that their checkpoints do not use."""
        return self.generates or any(key in self._language for key in _TEXT_SETTINGS)

    @property
    def is_one_model(self) -> bool:
        """With no vocabulary, parts or code of its own, it is no language model with a tower."""
        keys = (str(key) for part in self.parts for key in part)
        has_text_or_code = any("vocab" in key or key == "auto_map" for key in keys)
        return self.exists and len(self.model_types - {"None"}) <= 1 and not has_text_or_code

    def number(self, key: str) -> int | None:
        """A setting of the language model or, failing that, of any other part."""
        return next((part[key] for part in self.parts if isinstance(part.get(key), int)), None)

    def language_number(self, key: str) -> int | None:
        """A positive setting of the language model alone, never of a vision tower."""
        value = self._language.get(key)
        return value if type(value) is int and value > 0 else None

    def language_numbers(self, pattern: str) -> set[int]:
        """All positive numbers in the language model's settings whose keys hold the pattern."""
        if pattern not in self._numbers:
            found = _numbers_in(self._language, re.compile(pattern), wanted=False)
            self._numbers[pattern] = set(found)
        return self._numbers[pattern]


def _nested(config: dict[str, Any], depth: int = 3) -> list[dict[str, Any]]:
    if depth == 0:
        return [config]
    keys = [key for key, part in config.items() if isinstance(part, dict)]
    keys.sort(key=lambda key: not key.startswith(("text", "llm", "language", "thinker")))
    return [config, *(part for key in keys for part in _nested(config[key], depth - 1))]


def _numbers_in(value: Any, keys: re.Pattern[str], wanted: bool) -> Iterator[int]:
    """Settings may be lists, with a number for each layer, or be overridden for single layers."""
    if isinstance(value, dict):
        for key, item in value.items():
            if isinstance(item, dict) and "model_type" in item:
                continue  # It is the config of another part of the model.
            yield from _numbers_in(item, keys, wanted or bool(keys.search(str(key))))
    elif isinstance(value, list):
        for item in value:
            yield from _numbers_in(item, keys, wanted)
    elif wanted and type(value) is int and value > 0:
        yield value
