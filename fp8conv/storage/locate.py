"""Turns what the user typed into a store."""

import os
import re
from pathlib import Path
from urllib.parse import unquote, urlsplit

from fp8conv.errors import InputError, redact
from fp8conv.storage.base import Store, WritableStore
from fp8conv.storage.local import LocalStore

PathOrUrl = str | os.PathLike[str]
SUFFIX = ".safetensors"
_URL = re.compile(r"(?!file:)[a-z][a-z0-9]*://")
_MODEL_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


def _local_path(text: str) -> Path:
    if not text:
        raise InputError("a path is empty; is a variable unset?")
    return Path(
        os.path.expanduser(unquote(urlsplit(text).path) if text.startswith("file://") else text)
    )


def _open_url(url: str) -> tuple[WritableStore, str | None]:
    from fp8conv.storage.cloud import CloudStore, split_url

    folder, name = split_url(url)
    if name.endswith(SUFFIX):
        return CloudStore(folder), name
    if url.startswith("http"):
        raise InputError(f"{redact(url)} is not a {SUFFIX} file; name a Hub model as owner/name")
    return CloudStore(url.rstrip("/")), None


def locate_source(source: PathOrUrl, revision: str | None = None) -> tuple[Store, str | None]:
    """The folder to read and, if the user named one file, that file."""
    text = os.fspath(source)
    model = text.removeprefix("hf://")
    on_hub = model != text or (
        isinstance(source, str)
        and _MODEL_ID.fullmatch(text)
        and not text.endswith(SUFFIX)
        and not os.path.lexists(text)
    )
    if on_hub:
        from fp8conv.storage.hub import HubStore

        owner, _, rest = model.partition("/")
        name, _, file = rest.partition("/")
        return HubStore(f"{owner}/{name}", revision), file or None
    if revision:
        raise InputError(f"--revision is for Hub models, and {redact(text)} is not one")
    if _URL.match(text):
        return _open_url(text)
    path = _local_path(text)
    if not os.path.exists(path):
        raise InputError(
            f"{text} does not exist; give a folder, a {SUFFIX} file, a URL or a Hub model as "
            "owner/name"
        )
    return (LocalStore(path), None) if path.is_dir() else (LocalStore(path.parent), path.name)


def locate_destination(destination: PathOrUrl, sync: bool) -> tuple[WritableStore, str | None]:
    """The folder to write and, if the output is one file, that file."""
    text = os.fspath(destination)
    if text.startswith(("http://", "https://", "hf://")):
        raise InputError(f"cannot write to {redact(text)}; give a folder or a bucket")
    if _URL.match(text):
        return _open_url(text)
    path = _local_path(text)
    if path.name.endswith(SUFFIX) and not os.path.isdir(path):
        return LocalStore(path.parent, sync), path.name
    if os.path.lexists(path) and not os.path.isdir(path):
        raise InputError(f"{text} exists and is not a folder; choose another destination")
    return LocalStore(path, sync), None


def canonical(store: Store, name: str | None) -> str:
    """A path with every link resolved, or a URL, ending in a slash, to compare with others."""
    if isinstance(store, LocalStore):
        return os.path.realpath(os.path.join(store.root, name or "")).rstrip("/") + "/"
    return re.sub(r"^s3a:", "s3:", store.describe(name or "")) + "/"
