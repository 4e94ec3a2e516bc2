"""An adapter's adapter_config.json."""

import math
import re
from typing import Any

import msgspec
from msgspec import Struct

from fp8conv.checkpoint.files import read_json
from fp8conv.errors import InputError
from fp8conv.storage.base import File

ADAPTER_CONFIG = "adapter_config.json"
MERGE_IN_PEFT = "merge it with PEFT's merge_and_unload, and convert the result"

# Any other way of initializing changed the base's weights, and the adapter is for those.
_HARMLESS_INITS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
# PEFT turns each variant on by such a key. A new one is refused until it is known to be a sum.
_VARIANT = re.compile(r"use_\w+|\w+_config|alora_invocation_tokens|layer_replication")
_KNOWN_VARIANTS = {"use_rslora", "use_dora", "megatron_config", "runtime_config", "velora_config"}
_KNOWN_VARIANTS |= {f"{init}_config" for init in ("eva", "loftq", "corda", "astra", "lora_ga")}


class AdapterConfig(Struct, frozen=True):
    """The settings that decide a merge, under PEFT's names and with its defaults."""

    r: int = 8
    lora_alpha: float = 8
    rank_pattern: dict[str, int] = {}
    alpha_pattern: dict[str, float] = {}
    use_rslora: bool = False
    use_dora: bool = False
    fan_in_fan_out: bool = False
    ensure_weight_tying: bool = False
    modules_to_save: list[str] = []
    target_parameters: list[str] = []
    trainable_token_indices: list[int] | dict[str, list[int]] = []
    base_model_name_or_path: str = ""
    revision: str | None = None
    peft_version: str = ""

    def rank_of(self, module: str) -> int:
        return int(_first_match(self.rank_pattern, module, self.r))

    def scale_of(self, module: str) -> float:
        alpha, rank = (
            _first_match(self.alpha_pattern, module, self.lora_alpha),
            self.rank_of(module),
        )
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def targets_parameter(self, name: str) -> bool:
        return _is_named(name, self.target_parameters)

    def has_own_copy_of(self, module: str) -> bool:
        return _is_named(module, self.modules_to_save)

    def tokens_of(self, module: str) -> list[int]:
        indices = self.trainable_token_indices
        if isinstance(indices, list):
            return indices
        return next((indices[key] for key in indices if module.endswith(key)), [])

    @property
    def release(self) -> tuple[int, ...]:
        return tuple(map(int, re.findall(r"\d{1,9}", self.peft_version)[:3]))


def _is_named(name: str, tails: list[str]) -> bool:
    return any(f".{name}".endswith(f".{tail}") for tail in tails)


def _first_match(patterns: dict[str, Any], module: str, default: float) -> float:
    found = (patterns[key] for key in patterns if re.fullmatch(rf"(.*\.)?({key})", module))
    return next(found, default)


def read_adapter_config(file: File) -> AdapterConfig:
    fields = {key: value for key, value in read_json(file).items() if value is not None}
    _require_a_sum(file, fields)
    try:
        config = msgspec.convert(fields, AdapterConfig)
        for pattern in (*config.rank_pattern, *config.alpha_pattern):
            re.compile(f"({pattern})")
    except (msgspec.ValidationError, re.error) as error:
        raise InputError(f"{file} has a wrong value ({error}); correct it") from None
    if min([config.r, *config.rank_pattern.values()]) < 1:
        raise InputError(f"{file} has a rank below 1; correct it")
    return config


def _require_a_sum(file: File, fields: dict[str, Any]) -> None:
    if (kind := fields.get("peft_type")) != "LORA":
        raise InputError(f"{file} has peft_type {kind}, and only LORA is merged; {MERGE_IN_PEFT}")
    if (init := fields.get("init_lora_weights", True)) not in _HARMLESS_INITS:
        raise InputError(
            f"{file} has init_lora_weights: {init}, which changed the base's weights before "
            f"training; {MERGE_IN_PEFT}"
        )
    for key, value in fields.items():
        if value and _VARIANT.fullmatch(key) and key not in _KNOWN_VARIANTS:
            raise InputError(
                f"{file} has {key}, so the adapter is not known to be a sum with the base's "
                f"weights; if PEFT can, {MERGE_IN_PEFT}"
            )
