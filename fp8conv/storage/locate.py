"""Turns what the user typed into a store."""

import os
import re
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from msgspec import Struct

from fp8conv.errors import InputError, redact
from fp8conv.storage.base import Store, WritableStore
from fp8conv.storage.local import LocalStore

PathOrUrl = str | os.PathLike[str]
SUFFIX = ".safetensors"
TORCH_SUFFIXES = (".bin", ".pt", ".pth")
_SOURCE_SUFFIXES = (SUFFIX, *TORCH_SUFFIXES)
_URL = re.compile(r"(?!file:)[a-z][a-z0-9]*://")
MODEL_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


class Location(NamedTuple):
    store: Store
    single_file: str | None = None  # If the user named one file, and not the whole folder.


class WritableLocation(NamedTuple):
    store: WritableStore
    single_file: str | None = None


def _local_path(text: str) -> Path:
    if not text:
        raise InputError("a path is empty; is a variable unset?")
    if text.startswith("file://"):
        return Path("/", unquote(text.removeprefix("file://").partition("/")[2]))
    return Path(os.path.expanduser(text))


def _open_url(url: str, file_suffixes: tuple[str, ...]) -> WritableLocation:
    from fp8conv.storage.cloud import CloudStore

    if url.startswith("http"):
        parts = urlsplit(url)
        folder, _, name = parts.path.rpartition("/")
        if not name.endswith(file_suffixes):
            raise InputError(
                f"{redact(url)} is not a {SUFFIX} file; name a Hub model as owner/name"
            )
        return WritableLocation(CloudStore(parts._replace(path=folder).geturl()), unquote(name))
    # A bucket's URL has no query, fragment or escapes: all after the bucket is the key as typed.
    scheme, _, rest = url.partition("://")
    bucket, _, key = rest.partition("/")
    key = key.rstrip("/")
    if key and {"", ".", ".."} & set(key.split("/")):
        raise InputError(f"{redact(url)} has an empty, '.' or '..' part; correct it")
    folder, _, name = key.rpartition("/")
    if name.endswith(file_suffixes):
        return WritableLocation(CloudStore(f"{scheme}://{bucket}", folder), name)
    return WritableLocation(CloudStore(f"{scheme}://{bucket}", key))


def _means_hub(text: str) -> bool:
    """`owner/name`, or `owner/name/folder` if there is no local `owner` that it could lie in."""
    parts = text.rstrip("/").split("/")
    if not MODEL_ID.fullmatch("/".join(parts[:2])) or parts[1].endswith(_SOURCE_SUFFIXES):
        return False
    return not os.path.lexists(text if len(parts) == 2 else parts[0])


def locate_source(source: PathOrUrl, revision: str | None = None) -> Location:
    text = os.fspath(source)
    if text.startswith("hf://") or (isinstance(source, str) and _means_hub(text)):
        from fp8conv.storage.hub import HubStore

        owner, _, rest = text.removeprefix("hf://").rstrip("/").partition("/")
        name, _, inside = rest.partition("/")
        store = HubStore(f"{owner}/{name}", revision)
        if inside.endswith(_SOURCE_SUFFIXES):
            return Location(store, inside)
        return Location(store.below(inside) if inside else store)
    if revision:
        raise InputError(f"--revision is for Hub models, and {redact(text)} is not one")
    if _URL.match(text):
        return Location(*_open_url(text, _SOURCE_SUFFIXES))
    path = _local_path(text)
    if not os.path.exists(path):
        raise InputError(
            f"{text} does not exist; give a folder, a {SUFFIX} file, a URL or a Hub model as "
            "owner/name"
        )
    if path.is_dir():
        return Location(LocalStore(path))
    return Location(LocalStore(path.parent), path.name)


def locate_destination(destination: PathOrUrl, sync: bool) -> WritableLocation:
    text = os.fspath(destination)
    if text.startswith(("http://", "https://", "hf://")):
        raise InputError(f"cannot write to {redact(text)}; give a folder or a bucket")
    if _URL.match(text):
        return _open_url(text, (SUFFIX,))
    path = _local_path(text)
    if path.name.endswith(SUFFIX) and not os.path.isdir(path):
        return WritableLocation(LocalStore(path.parent, sync), path.name)
    if os.path.lexists(path) and not os.path.isdir(path):
        raise InputError(f"{text} exists and is not a folder; choose another destination")
    return WritableLocation(LocalStore(path, sync))


def local_path(location: PathOrUrl) -> Path | None:
    """The path that the user means, or None for a URL that is not file://."""
    text = os.fspath(location)
    return None if _URL.match(text) else _local_path(text)


class Place(Struct, frozen=True):
    """A file of a store or, with an empty name, the store's folder. It need not exist."""

    store: Store
    name: str = ""

    def lies_in(self, other: "Place") -> bool:
        """Whether it is `other` or lies below it, however either is spelled, linked or mounted."""
        if isinstance(self.store, LocalStore) and isinstance(other.store, LocalStore):
            return is_within(Path(self.store.root, self.name), Path(other.store.root, other.name))
        return self._url().startswith(other._url())

    def _url(self) -> str:
        return re.sub(r"^s3a:", "s3:", self.store.describe(self.name)) + "/"


def is_within(inner: Path, outer: Path) -> bool:
    """Whether `inner` is `outer` or lies below it. What exists is compared by identity."""
    inner, outer = Path(os.path.realpath(inner)), Path(os.path.realpath(outer))
    if not os.path.exists(outer):
        return inner.is_relative_to(outer)
    existing = (path for path in (inner, *inner.parents) if os.path.exists(path))
    return any(os.path.samefile(path, outer) for path in existing)
