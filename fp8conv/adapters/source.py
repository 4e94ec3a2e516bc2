"""Opens the source of a command: a checkpoint, with any adapter merged into its weights."""

import hashlib
import os
import re
from pathlib import Path

import msgspec
from msgspec.structs import replace

from fp8conv.adapters.adapter import ADAPTER_WEIGHTS, Adapter
from fp8conv.adapters.config import ADAPTER_CONFIG
from fp8conv.checkpoint.side_files import CARD, NeededFiles, is_document
from fp8conv.checkpoint.source import Checkpoint, MergedAdapter, public_name
from fp8conv.dialects.reading import Opened, read_sound_contents
from fp8conv.errors import InputError, counted
from fp8conv.storage.locate import MODEL_ID, Location, PathOrUrl, locate_source

_WHOLE_MODEL = re.compile(r"(diffusion_)?(pytorch_)?model[^/]*\.(safetensors|bin)")
# The base's would override what a newer tokenizer_config.json says.
_PARTS_OF_A_TOKENIZER = ("special_tokens_map.json", "added_tokens.json", "chat_template.jinja")


def open_source(source: PathOrUrl, revision: str | None, adapter: PathOrUrl | None) -> Opened:
    """A source that is itself an adapter names its base."""
    location = locate_source(source, revision)
    lora = Adapter(_locate_adapter(adapter).store) if adapter is not None else None
    if not _is_adapter(location):
        checkpoint = Checkpoint(location)
    elif lora:
        raise InputError(f"{location.store.describe()} is an adapter too; pass its base instead")
    else:
        lora = Adapter(location.store)
        checkpoint = _base_of(lora)
    opened = Opened(checkpoint, read_sound_contents(checkpoint))
    if lora:
        _merge(opened, lora)
    return opened


def _locate_adapter(adapter: PathOrUrl) -> Location:
    location = locate_source(adapter)
    if location.single_file not in (None, ADAPTER_CONFIG, *ADAPTER_WEIGHTS):
        raise InputError(
            f"--adapter {location.store.describe(location.single_file or '')} is one file; pass a "
            f"folder that PEFT saved, with {ADAPTER_CONFIG} and {ADAPTER_WEIGHTS[0]}"
        )
    return location


def _is_adapter(location: Location) -> bool:
    """A folder that holds a whole model too is taken for that."""
    store, single_file = location
    if single_file not in (None, *ADAPTER_WEIGHTS) or not store.listable:
        return False
    if not store.occupied(ADAPTER_CONFIG):
        return False
    return single_file is not None or not any(map(_WHOLE_MODEL.fullmatch, store.list_files().files))


def _base_of(adapter: Adapter) -> Checkpoint:
    """A config comes from other people, so it can lead to no URL, and a remote one to no path."""
    name, remedy = adapter.config.base_model_name_or_path, f"pass its base, and --adapter {adapter}"
    try:
        if not adapter.store.remote and os.path.isdir(name):
            return Checkpoint(Path(name))
        if MODEL_ID.fullmatch(name):
            return Checkpoint(f"hf://{name}", adapter.config.revision)
    except InputError as error:
        raise InputError(
            f"{adapter} is an adapter, and its base failed: {error}, or {remedy}"
        ) from None
    raise InputError(
        f"{adapter} is an adapter, and the base that its config names ({name[:200] or 'none'}) is "
        f"neither a folder here nor a Hub model as owner/name; {remedy}"
    )


def _merge(opened: Opened, adapter: Adapter) -> None:
    from fp8conv.adapters.merging import Merge  # Most commands can start without it.

    checkpoint, contents = opened
    merge = Merge(contents.weights, checkpoint.config, adapter)
    changed = sum(weight != contents.weights.get(name) for name, weight in merge.weights.items())
    note = f"The adapter {public_name(adapter.store)} was merged into {counted(changed, 'tensor')}."
    contents.weights, checkpoint.config = merge.weights, merge.config
    contents.notes += [note, *merge.notes]
    settings = replace(adapter.config, base_model_name_or_path="", revision=None)
    checkpoint.adapter = MergedAdapter(
        store=adapter.store,
        files=adapter.files,
        fingerprint=hashlib.sha256(msgspec.json.encode(settings)).hexdigest(),
        base_name=adapter.config.base_model_name_or_path,
        card=adapter.listing.files.get(CARD),
    )
    if not checkpoint.single_file or checkpoint.config:
        _adopt_side_files(checkpoint, adapter)


def _adopt_side_files(checkpoint: Checkpoint, adapter: Adapter) -> None:
    """Training may have changed the tokenizer, the chat template or the settings for generating."""
    needed = NeededFiles(adapter.store, adapter.listing)
    names = {name for name in needed.names & needed.files.keys() if not is_document(name)}
    if "tokenizer_config.json" in names:
        for name in _PARTS_OF_A_TOKENIZER:
            checkpoint.files.pop(name, None)
    checkpoint.files |= {name: needed.files[name] for name in names - {checkpoint.config_name}}
