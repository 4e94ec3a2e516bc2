"""The records of format version 1.

Every later release must read these. So they share no type with recipes, and a field may be added
only with a default.
"""

from typing import Literal

from msgspec import UNSET, Struct, UnsetType

FORMAT_VERSION = 1


class SchemeRecord(Struct, frozen=True, kw_only=True):
    """A recipe's scheme, with every key but `search` filled in. Files go by their bare names."""

    dtype: str = "e4m3"
    group: str | tuple[int, int] = "row"
    scale: str = "f32"
    scale_rounding: str = "rceil"
    scale_layout: str = "linear"
    alignment: int = 1
    scale_from: str | float | None = None
    ties: str = "even"
    bounds: tuple[int, int] | None = None
    smoothing: str | None = None
    also_columnwise: bool = False
    search: bool | UnsetType = UNSET


class StaticRecord(Struct, frozen=True):
    static: str | float


class RuleRecord(Struct, frozen=True, omit_defaults=True):
    match: str | tuple[str, ...] | None = None
    keep: bool = False
    scheme: SchemeRecord | None = None
    activations: str | StaticRecord | None = None
    layers: int | str | tuple[int | str, ...] | None = None


class FitOptionsRecord(Struct, frozen=True):
    smooth: bool


class RecipeRecord(Struct, frozen=True, kw_only=True, omit_defaults=True):
    target: str
    scheme: SchemeRecord
    output: str
    activations: str | StaticRecord
    rules: tuple[RuleRecord, ...]
    kv_cache: str = "source"
    fit: bool | FitOptionsRecord = False


class FitRecord(Struct, frozen=True, kw_only=True):
    """How the weights were fitted. `method` is `nearest` if fitting did no better than that.

    `seed` is null unless the model wrote the text. The KL divergences are from the source, on the
    held-out tokens. `smoothed` names the tensors whose values smoothing changed.
    """

    method: str
    tokens: int
    held_out_tokens: int
    tokens_sha256: str
    seed: int | None
    kl: float | None
    nearest_kl: float | None
    fitted: int
    smoothed: list[str]


class ErrorFigures(Struct, frozen=True, gc=False):
    """Decoded values against the source's. `sqnr` is in dB, and null if they are equal."""

    sqnr: float | None
    max_error: float
    clipped: int = 0
    underflowed: int = 0


class StoredTensor(Struct, frozen=True, omit_defaults=True, gc=False):
    """A tensor in an output file."""

    file: str
    dtype: str
    shape: tuple[int, ...]
    crc32: int | None = None


class Entry(Struct, frozen=True, omit_defaults=True, gc=False):
    """One weight: quantized by `scheme` (a key of the manifest's `schemes`), or `kept`, and why.

    `source_crc32` covers the bytes read for it, which belong to `source` if that is given. `fit`
    lists the steps of a fit that chose its codes.
    """

    shape: tuple[int, ...]
    stored: dict[str, StoredTensor]
    scheme: str | None = None
    kept: str | None = None
    source: str | None = None
    source_crc32: int | None = None
    error: ErrorFigures | None = None
    fit: str | None = None


class FileRecord(Struct, frozen=True, omit_defaults=True, gc=False):
    """A file's size. An output's also has its checksum, and a remote source's its ETag."""

    size: int
    crc32: int | None = None
    etag: str | None = None


class AdapterRecord(Struct, frozen=True, omit_defaults=True):
    """An adapter that was merged. `fingerprint` covers its settings, and not its values."""

    name: str
    fingerprint: str
    files: dict[str, FileRecord]
    revision: str | None = None


class SourceRecord(Struct, frozen=True, omit_defaults=True):
    """What was converted. `revision` is the commit of a Hub model."""

    name: str
    dialect: str
    files: dict[str, FileRecord]
    revision: str | None = None
    adapter: AdapterRecord | None = None


class Manifest(Struct, frozen=True, kw_only=True):
    """`fingerprint` covers all that decides the output, except the values of a local source."""

    format_version: int = FORMAT_VERSION
    tool: str
    operation: Literal["quantize", "dequantize"]
    fingerprint: str
    source: SourceRecord
    recipe: RecipeRecord | None
    dtype: str | None
    schemes: dict[str, SchemeRecord]
    tensor_parallel: list[int] | None
    notes: list[str]
    fit: FitRecord | None = None
    left_out: dict[str, str]
    files: dict[str, FileRecord]
    tensors: dict[str, Entry]
