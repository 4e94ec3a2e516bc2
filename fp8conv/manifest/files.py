"""Reads and writes a manifest's file."""

import codecs
import sys

import msgspec
from msgspec import Struct
from msgspec.structs import force_setattr, replace

from fp8conv.checkpoint.source import Checkpoint
from fp8conv.errors import InputError
from fp8conv.manifest.recipes import recorded_scheme
from fp8conv.manifest.version1 import FORMAT_VERSION, Manifest
from fp8conv.storage.base import File, require_inside

MAX_BYTES = 2_000_000_000


class DamagedManifest(InputError):
    def __init__(self, file: File, cause: object) -> None:
        super().__init__(
            f"{file} is damaged ({cause}); restore it, or convert again with --overwrite"
        )


class _Versioned(Struct):
    format_version: int


def encode_manifest(manifest: Manifest) -> memoryview:
    """JSON with a line for each tensor, which keeps a large one quick to write and easy to grep."""
    encode = msgspec.json.encode
    without_tensors = msgspec.json.format(encode(replace(manifest, tensors={})), indent=1)
    text, separator = bytearray(without_tensors.removesuffix(b"}\n}")), b""
    for name, entry in manifest.tensors.items():
        text += b"%b\n  %b: %b" % (separator, encode(name), encode(entry))
        separator = b","
    text += b"\n }\n}\n"
    return memoryview(text)


def manifest_or_problem(checkpoint: Checkpoint) -> Manifest | None:
    """The checkpoint's manifest, if it has one. A damaged one becomes one of its problems."""
    file = checkpoint.manifest_file
    if file is None:
        return None
    return checkpoint.attempt(file.name, lambda: read_manifest(file))


def read_manifest(file: File) -> Manifest:
    if file.size > MAX_BYTES:
        raise InputError(f"{file} is over the limit of {MAX_BYTES:,} bytes for a manifest")
    data = file.read().removeprefix(codecs.BOM_UTF8)
    try:
        version = msgspec.json.decode(data, type=_Versioned).format_version
        if version != FORMAT_VERSION:
            raise InputError(f"{file} has format version {version}; upgrade fp8conv to read it")
        manifest = msgspec.json.decode(data, type=Manifest)
        for record in manifest.schemes.values():
            recorded_scheme(record)
    except (ValueError, RecursionError) as error:
        raise DamagedManifest(file, error) from None
    for name in manifest.files:
        require_inside(name, str(file))
    for name, entry in manifest.tensors.items():
        if entry.scheme is not None and entry.scheme not in manifest.schemes:
            raise DamagedManifest(file, f"{name} has an unlisted scheme")
    _share_repeats(manifest)
    return manifest


def _share_repeats(manifest: Manifest) -> None:
    """Keep one copy of each shape and name, as thousands of entries repeat them."""
    shapes: dict[tuple[int, ...], tuple[int, ...]] = {}
    for entry in manifest.tensors.values():
        force_setattr(entry, "shape", shapes.setdefault(entry.shape, entry.shape))
        force_setattr(entry, "scheme", entry.scheme and sys.intern(entry.scheme))
        for stored in entry.stored.values():
            force_setattr(stored, "shape", shapes.setdefault(stored.shape, stored.shape))
            force_setattr(stored, "file", sys.intern(stored.file))
            force_setattr(stored, "dtype", sys.intern(stored.dtype))
