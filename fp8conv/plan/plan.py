"""All that is known about an output before a tensor is read: its files and its manifest."""

import json
from typing import TYPE_CHECKING

import msgspec

from fp8conv.checkpoint.files import INDEX_SUFFIX
from fp8conv.checkpoint.header import as_bytes
from fp8conv.checkpoint.side_files import CARD, MANIFEST, SOURCE_QUANTIZATION, Patterns
from fp8conv.checkpoint.source import Checkpoint, MergedAdapter, public_name
from fp8conv.dialects import DIALECTS
from fp8conv.dialects.reading import Contents
from fp8conv.errors import InputError
from fp8conv.manifest.fingerprint import FileFacts, PlanFacts, TensorFacts, fingerprint
from fp8conv.manifest.recipes import recipe_record, scheme_record
from fp8conv.manifest.version1 import (
    AdapterRecord,
    Entry,
    ErrorFigures,
    FileRecord,
    Manifest,
    SourceRecord,
    StoredTensor,
)
from fp8conv.plan.conversion import Conversion
from fp8conv.plan.jobs import Item, Job, Shard, copy_job
from fp8conv.plan.layout import numbered_shards, one_file
from fp8conv.recipes.recipe import LayerScheme
from fp8conv.storage.base import File
from fp8conv.storage.locate import SUFFIX
from fp8conv.version import VERSION

if TYPE_CHECKING:
    from fp8conv.plan.card import Card


class Plan:
    def __init__(
        self,
        source: Checkpoint,
        contents: Contents,
        conversion: Conversion,
        single_file: str | None,
        max_shard_size: int | str | None,
        patterns: Patterns,
        writes_card: bool = False,
    ) -> None:
        self.source, self.contents, self.conversion = source, contents, conversion
        self.single_file = single_file
        self._max_shard_size, self._patterns = max_shard_size, patterns
        self.recipe = recipe_record(conversion.recipe) if conversion.recipe else None
        self._stem = conversion.dialect.shard_stem(source)
        self._scheme_labels = _scheme_labels(conversion.jobs)
        self.shards = self._lay_out(max_shard_size)
        dropped = [t.name for t in contents.dropped if t.name not in conversion.carried]
        self.left_out = dict.fromkeys(dropped, SOURCE_QUANTIZATION)
        self._copied = self._choose_side_files(patterns)
        self.card = self._take_card() if writes_card else None
        self.side_files = [
            Shard(name=file.name, jobs=[copy_job(as_bytes(file))], data_bytes=file.size)
            for file in self._copied
        ]

    def with_conversion(self, conversion: Conversion) -> "Plan":
        options = self.single_file, self._max_shard_size, self._patterns, self.card is not None
        return Plan(self.source, self.contents, conversion, *options)

    def _lay_out(self, max_shard_size: int | str | None) -> list[Shard]:
        jobs, metadata = self.conversion.jobs, dict(self.conversion.dialect.metadata)
        if self.single_file is None:
            return numbered_shards(jobs, self._stem, metadata, max_shard_size)
        if max_shard_size is not None:
            raise InputError("--max-shard-size is for folders, and this output is one file")
        # A single file has no description but its metadata, so the source's is carried over.
        stale = {key for dialect in DIALECTS for key in dialect.metadata_keys}
        carried = {key: text for key, text in self.source.metadata.items() if key not in stale}
        return [one_file(jobs, self.single_file, carried | metadata)]

    def _choose_side_files(self, patterns: Patterns) -> list[File]:
        if self.single_file or not self.conversion.copies_side_files:
            if patterns.include:
                raise InputError(
                    "--include copies files into a model's folder, and this output is not one"
                )
            return []
        chosen = self.source.side_files(self.contents.quantized, patterns)
        self.left_out |= chosen.left_out
        ours = {shard.name for shard in self.shards} | self.conversion.configs.keys()
        ours |= {self._stem + INDEX_SUFFIX, MANIFEST}
        for file in chosen.copied:
            if file.name in ours:
                raise InputError(
                    f"{self.source} has a stray {file.name}, a name that the output needs; move it"
                )
        return chosen.copied

    def _take_card(self) -> "Card":
        """The card is written anew, and so is not copied."""
        if self.single_file or not self.conversion.copies_side_files:
            raise InputError("--card writes into a model's folder, and this output is not one")
        from fp8conv.plan.card import Card  # huggingface_hub is slow to import.

        file = next((file for file in self._copied if file.name.lower() == CARD.lower()), None)
        self._copied = [each for each in self._copied if each is not file]
        return Card(self.source, file, starts_afresh=self._patterns.excludes(CARD))

    def files_read(self) -> list[File]:
        """The files that the plan rests on, except those that are only copied."""
        return self.source.own_files() + self.conversion.side_inputs.files()

    def documents(self) -> dict[str, bytes]:
        """The index, the configs and any card, which as yet has no figures."""
        documents = {CARD: self.card.draft()} if self.card else {}
        # Without an index, vLLM would load every safetensors file beside the model's.
        has_other_weights = any(f.name.endswith(SUFFIX) and "/" not in f.name for f in self._copied)
        if len(self.shards) > 1 or has_other_weights:
            documents[self._stem + INDEX_SUFFIX] = self._index()
        if not self.single_file:
            for name, config in self.conversion.configs.items():
                documents[name] = json.dumps(config, indent=2).encode() + b"\n"
        return documents

    def _index(self) -> bytes:
        files = {output.name: shard.name for shard in self.shards for output in shard.outputs}
        total = sum(shard.data_bytes for shard in self.shards)
        index = {"metadata": {"total_size": total}, "weight_map": dict(sorted(files.items()))}
        return msgspec.json.format(msgspec.json.encode(index), indent=2) + b"\n"

    def entry(
        self,
        shard: Shard,
        job: Job,
        item: Item,
        checksums: dict[str, int],
        source_crc32: int | None = None,
        error: ErrorFigures | None = None,
    ) -> Entry:
        """An item's entry in the manifest. `checksums` has those of its tensors, once written."""
        stored = {
            output.name: StoredTensor(
                shard.name, output.dtype, output.shape, checksums.get(output.name)
            )
            for output in item.outputs
        }
        source = job.sources[0].name if job.sources else item.name
        return Entry(
            shape=item.shape,
            stored=stored,
            scheme=self._scheme_labels[item.scheme] if item.scheme else None,
            kept=item.kept,
            source=None if source == item.name else source,
            source_crc32=source_crc32,
            error=error,
            fit=item.fit,
        )

    def manifest(
        self, fingerprint: str, files: dict[str, FileRecord], tensors: dict[str, Entry]
    ) -> Manifest:
        conversion = self.conversion
        return Manifest(
            tool=f"fp8conv {VERSION}",
            operation=conversion.operation,
            fingerprint=fingerprint,
            source=self._source_record(),
            recipe=self.recipe,
            dtype=conversion.dtype,
            schemes={label: scheme_record(s) for s, label in self._scheme_labels.items()},
            tensor_parallel=conversion.tensor_parallel,
            notes=conversion.notes + (self.card.notes if self.card else []),
            fit=conversion.fit,
            left_out=self.left_out,
            files=files,
            tensors=tensors,
        )

    def _source_record(self) -> SourceRecord:
        source = self.source
        files = [*(header.file for header in source.headers), *self._copied]
        label, revision = self.contents.declaration.label, source.store.revision
        adapter = _adapter_record(source.adapter) if source.adapter else None
        return SourceRecord(source.public_name, label, _file_records(files), revision, adapter)

    def fingerprint(self, documents: dict[str, bytes]) -> str:
        store, adapter = self.source.store, self.source.adapter
        is_remote = store.remote or (adapter is not None and adapter.store.remote)
        if adapter:  # It is no field of the facts, as that would change every other fingerprint.
            record = _adapter_record(adapter)
            known = record if adapter.store.remote else record.fingerprint
            documents = documents | {"the adapter": msgspec.json.encode(known)}
        facts = PlanFacts(
            operation=self.conversion.operation,
            recipe=self.recipe,
            recipe_files_crc32=self.conversion.side_inputs.checksum,
            source_config=json.dumps(self.source.config),
            remote_files=self._source_record().files if is_remote else None,
            revision=store.revision,
            documents=documents,
        )
        return fingerprint(facts, map(_file_facts, self.shards + self.side_files))


def _file_records(files: list[File]) -> dict[str, FileRecord]:
    return {
        file.name: FileRecord(
            file.size, etag=file.version if file.immutable and file.version else None
        )
        for file in files
    }


def _adapter_record(adapter: MergedAdapter) -> AdapterRecord:
    store, files = adapter.store, _file_records(adapter.files)
    return AdapterRecord(public_name(store), adapter.fingerprint, files, store.revision)


def _file_facts(shard: Shard) -> FileFacts:
    jobs = shard.jobs
    formats = {weight.encoding.format for job in jobs for weight in job.sources if weight.encoding}
    return FileFacts(
        name=shard.name,
        metadata=shard.metadata,
        source_formats=sorted(map(str, formats)),
        inputs=[TensorFacts(t.name, t.dtype, t.shape) for job in jobs for t in job.inputs],
        outputs=[TensorFacts(o.name, o.dtype, o.shape) for o in shard.outputs],
    )


def _scheme_labels(jobs: list[Job]) -> dict[LayerScheme, str]:
    """Schemes that differ only in what their text leaves out are numbered."""
    labels: dict[LayerScheme, str] = {}
    for scheme in dict.fromkeys(
        item.scheme for job in jobs if not job.borrows_items for item in job.items
    ):
        if scheme:
            earlier = sum(str(other) == str(scheme) for other in labels)
            labels[scheme] = f"{scheme} ({earlier + 1})" if earlier else str(scheme)
    return labels
