"""Checks the files and tensors that are there against those that the manifest lists."""

from collections.abc import Iterator

from fp8conv.checkpoint.files import manifest_name
from fp8conv.checkpoint.side_files import (
    QUANTIZATION_FILES,
    TRAINING,
    is_document,
    is_read_by_loaders,
    never_needed,
)
from fp8conv.checkpoint.source import Checkpoint, Problem
from fp8conv.errors import some
from fp8conv.manifest.version1 import Manifest
from fp8conv.output.destination import SET_ASIDE, is_weights
from fp8conv.storage.base import WORK_SUFFIX

# Downloading, committing or converting a model adds these.
_BOOKKEEPING = (".cache/", ".git/", ".gitattributes", WORK_SUFFIX, SET_ASIDE)


def affects_loading(checkpoint: Checkpoint, name: str) -> bool:
    """Whether a loader reads a file. A change to any other is worth a note, but fails nothing."""
    if is_document(name):
        return False
    if is_weights(name) or name in ("adapter_config.json", *(QUANTIZATION_FILES - {"recipe.yaml"})):
        return True
    own = (checkpoint.single_file, checkpoint.config_name)
    if name in own or name in checkpoint.needed_files.names:
        return True
    # What is missing can no longer be found among the needed files, so go by its name.
    missing = name not in checkpoint.files and not never_needed(name)
    return missing and (is_read_by_loaders(name) or name in checkpoint.needed_files.named)


def check_files(checkpoint: Checkpoint, manifest: Manifest) -> Iterator[Problem]:
    """Find the files that are missing, extra, or not of the recorded size."""
    files = checkpoint.files
    for name, record in manifest.files.items():
        if name not in files:
            yield Problem(name, f"{name} is missing")
        elif files[name].size != record.size:
            yield Problem(name, f"{name} has {files[name].size:,} bytes, not {record.size:,}")
    if checkpoint.single_file:
        return
    for name in sorted(files.keys() - manifest.files.keys() - {manifest_name(None)}):
        if not name.startswith(_BOOKKEEPING):
            yield Problem(name, f"{name} is not in the manifest")


def check_tensors(checkpoint: Checkpoint, manifest: Manifest) -> Iterator[Problem]:
    """Find the tensors that are missing, extra, or not of the recorded file, type and shape."""
    readable = {header.file.name for header in checkpoint.headers}
    unlisted = set(checkpoint.tensors)
    for entry in manifest.tensors.values():
        for name, stored in entry.stored.items():
            tensor = checkpoint.tensors.get(name)
            unlisted.discard(name)
            if tensor is None:
                if stored.file in readable:
                    yield Problem(name, f"{name} is missing from {stored.file}")
                continue
            found = tensor.file.name, tensor.dtype, tensor.shape
            if found != (stored.file, stored.dtype, stored.shape):
                yield Problem(
                    name,
                    f"{name} is {tensor.dtype} {list(tensor.shape)} in {tensor.file.name}, but the "
                    f"manifest says {stored.dtype} {list(stored.shape)} in {stored.file}",
                )
    for name in sorted(unlisted):
        yield Problem(name, f"{name} is not in the manifest")


def notes_on_secrets(checkpoint: Checkpoint) -> Iterator[str]:
    """Point out the files that should not be published."""
    if checkpoint.single_file:
        return
    if private := [name for name in checkpoint.files if never_needed(name) == TRAINING]:
        yield (
            f"Training left {some(private)} here. Remove such files before you publish: "
            "training_args.bin can hold a Hugging Face token, so if it was published, replace "
            "the token."
        )
    for name in sorted(checkpoint.needed_files.with_token):
        yield f"{name} holds a Hugging Face token. Remove it and, if it was published, replace it."
