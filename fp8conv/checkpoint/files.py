"""Finds a folder's config, index and weight files."""

import json
import re
from collections.abc import Collection
from typing import Any, NamedTuple

from fp8conv.checkpoint.header import refuse_lfs_pointer
from fp8conv.checkpoint.side_files import MANIFEST, TRAINING, never_needed
from fp8conv.errors import InputError, some
from fp8conv.storage.base import File, Store, require_inside
from fp8conv.storage.locate import SUFFIX, TORCH_SUFFIXES

CONFIG = "config.json"
MISTRAL_CONFIG, MISTRAL_STEM = "params.json", "consolidated"
INDEX_SUFFIX = ".safetensors.index.json"
PIPELINE_INDEX, DIFFUSERS_STEM = "model_index.json", "diffusion_pytorch_model"
_TORCH_NAMES = ("pytorch_model.bin", f"{DIFFUSERS_STEM}.bin")
MAX_CONFIG_BYTES = 100_000_000
MAX_INDEX_BYTES = 500_000_000

_NUMBERED = re.compile(
    r"(?P<stem>.*-)(?P<number>\d{5})(?P<ending>-of-(?P<count>\d{5,6})\.safetensors)"
)
_TORCH_SHARD = re.compile(r"-\d{5}-of-(?P<count>\d{5})\.bin$")


class ShardSet(NamedTuple):
    """What the numbered shards of one model have in common."""

    stem: str
    size: int


def manifest_name(single_file: str | None) -> str:
    return f"{single_file.removesuffix(SUFFIX)}.{MANIFEST}" if single_file else MANIFEST


def read_json(file: File, max_bytes: int = MAX_CONFIG_BYTES) -> dict[str, Any]:
    if file.size > max_bytes:
        raise InputError(f"{file} is over the limit of {max_bytes:,} bytes")
    data = file.read()
    refuse_lfs_pointer(file, data)
    try:
        value = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file} is not valid JSON ({error}); correct it") from None
    if not isinstance(value, dict):
        raise InputError(f"{file} must hold a JSON object; correct it")
    return value


def has_mistrals_config(names: Collection[str]) -> bool:
    """Whether params.json describes these files. A release may hold transformers' form as well."""
    stems = {re.split(r"[-.]", name)[0] for name in names if name.endswith(SUFFIX)}
    has_its_weights = MISTRAL_STEM in stems or "fp8conv" in stems  # The second is target raw's.
    return MISTRAL_CONFIG in names and has_its_weights and "model" not in stems


def read_mistrals_config(files: dict[str, File]) -> dict[str, Any]:
    """As vLLM completes it, but with Mistral's own names for the sizes."""
    config = read_json(files[MISTRAL_CONFIG])
    if "quantization" in config:
        config["quantization_config"] = config.pop("quantization")
    length = "max_position_embeddings"
    if CONFIG in files and not config.get(length) and length in (other := read_json(files[CONFIG])):
        config[length] = other[length]
    return config


def read_index(file: File) -> dict[str, str]:
    """Each tensor's file."""
    listed = read_json(file, MAX_INDEX_BYTES).get("weight_map")
    if not (isinstance(listed, dict) and listed and {*map(type, listed.values())} == {str}):
        raise InputError(f"{file} has no weight_map from tensor names to files; correct it")
    names = {name: require_inside(name, str(file)) for name in set(listed.values())}
    if all(name == normal for name, normal in names.items()):
        return listed
    return {tensor: names[name] for tensor, name in listed.items()}


def find_index(store: Store, files: dict[str, File]) -> File | None:
    names = [name for name in files if name.endswith(INDEX_SUFFIX) and "/" not in name]
    names = [name for name in names if not never_needed(name)] or names
    if f"model{INDEX_SUFFIX}" in names:
        names = [f"model{INDEX_SUFFIX}"]
    if not names and not _has_safetensors(files):
        names = [index for name in _TORCH_NAMES if (index := f"{name}.index.json") in files]
    if len(names) > 1:
        raise InputError(f"{store.describe()} has several indexes ({some(names)}); keep one")
    return files[names[0]] if names else None


def _has_safetensors(files: Collection[str]) -> bool:
    """A release may have torch's files as well, and loaders then take these."""
    names = (name for name in files if name.endswith(SUFFIX) and "/" not in name)
    return any(not never_needed(name) for name in names)


def unindexed_weights(store: Store, files: dict[str, File]) -> list[str]:
    """The weight files of a folder with no index, including missing ones of a numbered set."""
    usual = [f"model{SUFFIX}", f"{DIFFUSERS_STEM}{SUFFIX}"]
    if not _has_safetensors(files):
        usual += _TORCH_NAMES
    if found := next((name for name in usual if name in files), None):
        return [found]
    names = [name for name in files if name.endswith(SUFFIX) and "/" not in name]
    names = [name for name in names if not never_needed(name)] or names
    if not names:
        return [_only_torch_file(store, files)]
    if numbered := [match for name in names if (match := _NUMBERED.fullmatch(name))]:
        first = 0 if any(int(match["number"]) == 0 for match in numbered) else 1
        one_of_each_set = {(match["stem"], match["ending"]): match for match in numbered}
        expected = {
            f"{match['stem']}{number:05}{match['ending']}"
            for match in one_of_each_set.values()
            for number in range(first, first + int(match["count"]))
        }
        return sorted(expected | {match.string for match in numbered})
    if len(names) > 1 and CONFIG not in files and MISTRAL_CONFIG not in files:
        raise InputError(f"{store.describe()} holds {some(names)} and no index; pass one file")
    return names


def _only_torch_file(store: Store, files: dict[str, File]) -> str:
    at_top = [name for name in files if "/" not in name and never_needed(name) != TRAINING]
    names = [name for name in at_top if name.endswith(TORCH_SUFFIXES)]
    if any(map(_TORCH_SHARD.search, names)):
        raise InputError(f"{store.describe()} has shards but not their index; finish the download")
    if len(names) == 1:
        return names[0]
    if names:
        raise InputError(f"{store.describe()} holds {some(names)} and no index; pass one file")
    refuse_training_run(store, files)
    remedy = "pass the folder that holds them"
    if any(name.endswith((".gguf", ".ckpt", ".h5", ".msgpack", ".onnx")) for name in at_top):
        remedy = "load the model in its own library, and save it as safetensors"
    raise InputError(f"{store.describe()} has no {SUFFIX} or torch files; {remedy}")


def refuse_training_run(store: Store, files: Collection[str]) -> None:
    """For a folder without weights. Trainer leaves them in checkpoint-N until the run has ended."""
    saved = (name for name in files if name.endswith((SUFFIX, "model.bin", ".bin.index.json")))
    steps = [match for name in saved if (match := re.match(r"checkpoint-(\d{1,18})(?=/)", name))]
    if steps:
        latest = max(steps, key=lambda match: int(match[1]))[0]
        raise InputError(
            f"{store.describe()} has no weights of its own, only a training run's checkpoints; "
            f"the latest is {store.describe(latest)}, so pass that or another one"
        )


def denoiser_of(store: Store, files: Collection[str]) -> str:
    """The folder of a diffusers pipeline's denoiser."""
    pattern = re.compile(rf"\w*(transformer|unet)\w*(?=/{CONFIG}$)")
    folders = [match[0] for name in files if (match := pattern.match(name))]
    if len(folders) == 1:
        return folders[0]
    found = some(map(store.describe, folders)) or "none named transformer or unet"
    raise InputError(
        f"{store.describe()} is a diffusers pipeline, and has not exactly one denoiser ({found}); "
        "pass the folder of the one to convert"
    )


def is_one_of_several_shards(name: str) -> bool:
    match = _NUMBERED.fullmatch(name) or _TORCH_SHARD.search(name)
    return match is not None and int(match["count"]) > 1


def shard_set(name: str) -> ShardSet | None:
    match = _NUMBERED.fullmatch(name)
    return ShardSet(match["stem"], int(match["count"])) if match else None
