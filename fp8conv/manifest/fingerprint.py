"""A digest of all that decides an output's bytes, except the values of a local source."""

import hashlib
from collections.abc import Iterable

import msgspec
from msgspec import Struct

from fp8conv.manifest.version1 import FileRecord, RecipeRecord


class PlanFacts(Struct, kw_only=True, array_like=True):
    operation: str
    recipe: RecipeRecord | None
    recipe_files_crc32: int  # Of the values that were taken from the files that the recipe names.
    source_config: str
    remote_files: dict[str, FileRecord] | None  # A local source is judged by checksums instead.
    revision: str | None
    documents: dict[str, bytes]


class TensorFacts(Struct, array_like=True, gc=False):
    name: str
    dtype: str
    shape: tuple[int, ...]


class FileFacts(Struct, kw_only=True, array_like=True):
    name: str
    metadata: dict[str, str] | None
    source_formats: list[str]
    inputs: list[TensorFacts]
    outputs: list[TensorFacts]


def fingerprint(plan: PlanFacts, files: Iterable[FileFacts]) -> str:
    digest = hashlib.sha256(msgspec.msgpack.encode(plan))
    for file in files:
        digest.update(msgspec.msgpack.encode(file))
    return digest.hexdigest()
