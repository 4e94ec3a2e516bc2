"""The whole of an output: its shards, and the config, index and manifest derived from them."""

import hashlib
import json
from typing import Any, Literal

import msgspec
from msgspec import Struct

from fp8conv.checkpoint.files import CONFIG
from fp8conv.checkpoint.header import Tensor, as_bytes
from fp8conv.checkpoint.manifest import NAME, Entry, FileRecord, Manifest, Source, Stored
from fp8conv.checkpoint.side_files import SOURCE_QUANTIZATION, Patterns
from fp8conv.checkpoint.source import Checkpoint
from fp8conv.errors import InputError
from fp8conv.planning.layout import index_name, lay_out
from fp8conv.planning.plan import Job, Product, Shard, copy_job
from fp8conv.planning.side_inputs import SideInputs
from fp8conv.recipe import Recipe
from fp8conv.scheme import Scheme
from fp8conv.storage.base import File
from fp8conv.storage.locate import SUFFIX
from fp8conv.targets import comfyui, diffusers, raw
from fp8conv.targets.base import Target
from fp8conv.targets.reading import CONFIG_KEYS, Contents
from fp8conv.version import VERSION

# A config may name its weight file under this key, which transformers then looks for.
TRANSFORMERS_WEIGHTS = "transformers_weights"
_DESCRIBES_STORAGE = (*CONFIG_KEYS, TRANSFORMERS_WEIGHTS, "expert_dtype")


class Work(Struct, kw_only=True):
    """What a command wants written, before it is laid out in files."""

    operation: Literal["quantize", "dequantize"]
    jobs: list[Job]
    config: dict[str, Any] | None
    target: type[Target] | Target = Target
    recipe: Recipe | None = None
    dtype: str | None = None
    with_side_files: bool = True
    tensor_parallel: list[int] | None = None
    notes: list[str] = []
    side_inputs: SideInputs = msgspec.field(default_factory=SideInputs)


class Conversion:
    """Everything about an output that is known before a tensor is read."""

    def __init__(
        self,
        source: Checkpoint,
        contents: Contents,
        work: Work,
        max_shard_size: int | str | None,
        single_file: str | None,
        patterns: Patterns,
    ) -> None:
        self.source, self.work, self.single_file = source, work, single_file
        self._dialect = contents.dialect.name
        metadata = dict(work.target.metadata)
        if single_file:  # Its metadata is all the description that such a file has.
            stale = (comfyui.METADATA_KEY, raw.METHOD)
            metadata = {k: v for k, v in source.metadata.items() if k not in stale} | metadata
        self._stem = work.target.stem
        if source.diffusers_class and work.target is Target:
            self._stem = diffusers.STEM
        self.shards = lay_out(work.jobs, self._stem, metadata, max_shard_size, single_file)

        self.side_files: list[Shard] = []
        self.left_out = {tensor.name: SOURCE_QUANTIZATION for tensor in contents.dropped}
        if not single_file and work.with_side_files:
            chosen = source.side_files(contents.quantized, patterns)
            self.side_files = [
                Shard(f.name, [copy_job(as_bytes(f))], f.size) for f in chosen.copied
            ]
            self.left_out |= chosen.left_out
        elif patterns.include:
            raise InputError(
                "--include copies files into a model's folder, and this output is none"
            )
        ours = {shard.name for shard in self.shards} | {index_name(self._stem), NAME}
        if clash := next((shard.name for shard in self.side_files if shard.name in ours), None):
            raise InputError(f"{source} has a stray {clash}, a name that the output needs; move it")

        self.scheme_keys: dict[Scheme, str] = {}
        for scheme in {product.scheme: None for job in work.jobs for product in job.products}:
            if scheme:
                taken = sum(str(other) == str(scheme) for other in self.scheme_keys)
                self.scheme_keys[scheme] = f"{scheme} ({taken + 1})" if taken else str(scheme)

    def files_read(self) -> list[File]:
        """The files that the plan rests on, but for those that are only copied."""
        return self.source.own_files() + self.work.side_inputs.files()

    def documents(self) -> dict[str, bytes]:
        """The index and the config, in the order in which they must appear."""
        documents = {}
        # Without an index, vLLM would load every safetensors file beside the model's.
        crowded = any(f.name.endswith(SUFFIX) and "/" not in f.name for f in self.side_files)
        if len(self.shards) > 1 or crowded:
            files = {o.name: s.name for s in self.shards for job in s.jobs for o in job.outputs}
            total = sum(shard.size for shard in self.shards)
            index = {"metadata": {"total_size": total}, "weight_map": dict(sorted(files.items()))}
            text = msgspec.json.format(msgspec.json.encode(index), indent=2)
            documents[index_name(self._stem)] = text + b"\n"
        if self.work.config is not None and not self.single_file:
            documents[CONFIG] = json.dumps(self.work.config, indent=2).encode() + b"\n"
        return documents

    def entries(self, shard: Shard) -> dict[str, Entry]:
        """The manifest's entries for a shard, still without checksums and error figures."""
        entries, file, keys = {}, shard.name, self.scheme_keys
        for job in shard.jobs:
            source = job.matrices[0][0].name
            for product in job.products:
                entries[product.name] = Entry(
                    product.shape,
                    {o.name: Stored(file, o.dtype, o.shape) for o in product.outputs},
                    keys[product.scheme] if product.scheme else None,
                    product.kept,
                    None if source == product.name else source,
                )
        return entries

    def manifest(
        self, fingerprint: str, files: dict[str, FileRecord], tensors: dict[str, Entry]
    ) -> Manifest:
        work = self.work
        return Manifest(
            tool=f"fp8conv {VERSION}",
            operation=work.operation,
            fingerprint=fingerprint,
            source=self._identity(),
            recipe=work.recipe and _without_folders(work.recipe, Recipe),
            dtype=work.dtype,
            schemes={key: _without_folders(s, Scheme) for s, key in self.scheme_keys.items()},
            tensor_parallel=work.tensor_parallel,
            notes=work.notes,
            left_out=self.left_out,
            files=files,
            tensors=tensors,
        )

    def _identity(self) -> Source:
        store = self.source.store
        read = [header.file for header in self.source.headers]
        read += [shard.jobs[0].inputs[0].file for shard in self.side_files]
        files = {
            file.name: FileRecord(file.size, etag=file.version or None)
            if file.immutable
            else FileRecord(file.size)
            for file in read
        }
        name = str(self.source) if store.remote else self.source.short_name
        return Source(name, self._dialect, files, store.revision)

    def fingerprint(self, documents: dict[str, bytes]) -> str:
        """A digest of the plan. Values of a local source are judged by their checksums instead."""
        identity = self._identity()
        remote = (identity.files, identity.revision) if self.source.store.remote else None
        recipe = self.work.recipe and _without_folders(self.work.recipe, Recipe)
        digest = hashlib.sha256(
            msgspec.msgpack.encode([self.work.operation, recipe, remote, documents])
        )
        if self.work.side_inputs.checksum:
            digest.update(self.work.side_inputs.checksum.to_bytes(4))
        for shard in self.shards + self.side_files:
            digest.update(
                msgspec.msgpack.encode([shard.name, shard.metadata, [*map(_essence, shard.jobs)]])
            )
        return digest.hexdigest()


def _essence(job: Job) -> list[tuple[Any, ...]]:
    return [
        *(
            (w.name, w.shape, w.tensor.dtype, w.encoding and w.encoding.scheme)
            for m in job.matrices
            for w in m
        ),
        *((p.outputs, p.transposed, p.share, _given(p), p.smoothing) for p in job.products),
    ]


def _given(product: Product) -> str | float | None:
    return product.given.name if isinstance(product.given, Tensor) else product.given


def _without_folders(value: Any, kind: type) -> Any:
    """A recipe or scheme whose files go by bare names, as a manifest is made to be shared."""

    def strip(item: Any, key: str = "") -> Any:
        if isinstance(item, dict):
            return {k: strip(v, k) for k, v in item.items()}
        if isinstance(item, list | tuple):
            return [strip(v) for v in item]
        is_path = key in ("scale_from", "smoothing", "static") and isinstance(item, str)
        return item.rpartition("/")[2] if is_path else item

    return msgspec.convert(strip(msgspec.to_builtins(value)), kind)


def unquantized_config(config: dict[str, Any] | None, **changes: str) -> dict[str, Any] | None:
    """A config without any quantization config, at any depth, and with existing keys changed."""
    if config is None:
        return None
    return {
        key: unquantized_config(value, **changes)
        if isinstance(value, dict)
        else changes.get(key, value)
        for key, value in config.items()
        if key not in _DESCRIBES_STORAGE
    }
