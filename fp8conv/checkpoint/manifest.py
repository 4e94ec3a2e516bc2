"""The manifest: what was written, from what, how, and how well."""

import sys
from typing import Literal

import msgspec
from msgspec import Struct

from fp8conv.errors import InputError
from fp8conv.recipe import Recipe
from fp8conv.scheme import Scheme
from fp8conv.storage.base import File, require_inside

FORMAT_VERSION = 1
NAME = "fp8conv-manifest.json"
MOST_BYTES = 2_000_000_000


class DamagedManifest(InputError):
    def __init__(self, file: File, cause: object) -> None:
        super().__init__(
            f"{file} is damaged ({cause}); restore it, or convert again with --overwrite"
        )


class Error(Struct, gc=False):
    """Decoded values against the source's. `sqnr` is in dB, and null if they are equal."""

    sqnr: float | None
    max_error: float
    clipped: int = 0
    underflowed: int = 0


class Stored(Struct, omit_defaults=True, gc=False):
    """A tensor in an output file."""

    file: str
    dtype: str
    shape: tuple[int, ...]
    crc32: int | None = None


class Entry(Struct, omit_defaults=True, gc=False):
    """One weight: quantized by `scheme` (a key of the manifest's `schemes`), or `kept`, and why.

    `source_crc32` covers the bytes read for it, which belong to `source` if that is given.
    """

    shape: tuple[int, ...]
    stored: dict[str, Stored]
    scheme: str | None = None
    kept: str | None = None
    source: str | None = None
    source_crc32: int | None = None
    error: Error | None = None


class FileRecord(Struct, omit_defaults=True, gc=False):
    """A file's size and, for an output, its checksum or, for a remote source, its ETag."""

    size: int
    crc32: int | None = None
    etag: str | None = None


class Source(Struct, omit_defaults=True):
    """What was converted. `revision` is the commit of a Hub model."""

    name: str
    dialect: str
    files: dict[str, FileRecord]
    revision: str | None = None


class Manifest(Struct, kw_only=True):
    """`fingerprint` covers all that decides the output except the values of a local source."""

    format_version: int = FORMAT_VERSION
    tool: str
    operation: Literal["quantize", "dequantize"]
    fingerprint: str
    source: Source
    recipe: Recipe | None
    dtype: str | None
    schemes: dict[str, Scheme]
    tensor_parallel: list[int] | None
    notes: list[str]
    left_out: dict[str, str]
    files: dict[str, FileRecord]
    tensors: dict[str, Entry]


class _Versioned(Struct):
    format_version: int


def manifest_name(single_file: str | None) -> str:
    return f"{single_file.removesuffix('.safetensors')}.{NAME}" if single_file else NAME


def encode_manifest(manifest: Manifest) -> bytes:
    """JSON with a line per tensor, which keeps a large one quick to write and easy to grep."""
    encode = msgspec.json.encode
    head = msgspec.json.format(encode(msgspec.structs.replace(manifest, tensors={})), indent=1)
    lines = b",".join(b"\n  %b: %b" % (encode(k), encode(v)) for k, v in manifest.tensors.items())
    return b"%b{%b\n }\n}\n" % (head.removesuffix(b"{}\n}"), lines)


def read_manifest(file: File) -> Manifest:
    if file.size > MOST_BYTES:
        raise InputError(f"{file} is over the limit of {MOST_BYTES:,} bytes for a manifest")
    data = file.read().removeprefix(b"\xef\xbb\xbf")
    try:
        version = msgspec.json.decode(data, type=_Versioned).format_version
        if version != FORMAT_VERSION:
            raise InputError(f"{file} has format version {version}; upgrade fp8conv to read it")
        manifest = msgspec.json.decode(data, type=Manifest)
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
    """Keep one copy of each shape and name that repeats, which takes a third off its memory."""
    shapes: dict[tuple[int, ...], tuple[int, ...]] = {}
    for entry in manifest.tensors.values():
        entry.shape = shapes.setdefault(entry.shape, entry.shape)
        entry.scheme = entry.scheme and sys.intern(entry.scheme)
        for stored in entry.stored.values():
            stored.shape = shapes.setdefault(stored.shape, stored.shape)
            stored.file, stored.dtype = sys.intern(stored.file), sys.intern(stored.dtype)
