"""Carries out a conversion: resumes what stands, writes the rest, and publishes."""

from collections.abc import Callable
from contextlib import suppress

from zlib_ng.zlib_ng import crc32

from fp8conv.checkpoint.manifest import (
    DamagedManifest,
    FileRecord,
    Manifest,
    encode_manifest,
    read_manifest,
)
from fp8conv.engine.pipeline import Engine, Progress, ShardResult
from fp8conv.errors import CheckError, DataError, Fp8convError, InputError, some
from fp8conv.output.destination import Destination, is_weights
from fp8conv.output.publishing import OldFiles, Publisher
from fp8conv.output.resuming import changed_source, intact_files, source_checksum
from fp8conv.output.work_folder import Finished, WorkFolder
from fp8conv.planning.conversion import Conversion
from fp8conv.planning.plan import Shard
from fp8conv.results import error_of
from fp8conv.storage.base import File

# Raises `CheckError` if an output, described by its manifest, must not be published.
Gate = Callable[[Manifest], None]


class Writing:
    def __init__(
        self,
        conversion: Conversion,
        destination: Destination,
        engine: Engine,
        overwrite: bool,
        gate: Gate | None,
        progress: Progress | None,
    ) -> None:
        self.conversion, self.destination, self.engine = conversion, destination, engine
        self.overwrite, self.gate, self.progress = overwrite, gate, progress
        self.store, self.work = destination.store, WorkFolder(destination)
        self.publisher = Publisher(destination, self.work)
        self.files = conversion.shards + conversion.side_files
        self.documents = conversion.documents()
        self.names = [*(f.name for f in self.files), *self.documents, destination.manifest_name]
        self.fingerprint = conversion.fingerprint(self.documents)
        self.up_to_date, self.resumed = False, 0

    def run(self) -> Manifest:
        # Looking first, without claiming the folder, lets a finished output stay untouched.
        seen = self._manifest_version()
        found = None if self.work.exists() else self._survey()
        if not isinstance(found, Manifest):
            self.engine.prepare(self.files, None)
            with self.store.claim(self.destination.work):
                self.work.reopen()
                self.publisher.complete_earlier()
                if found is None or self._manifest_version() != seen:
                    found = self._survey()
                if not isinstance(found, Manifest):
                    return self._write(found)
                if self.overwrite or not self.work.has_finished_files():
                    self.work.discard()
        self.up_to_date = True
        for name in found.files:  # The run that wrote them may not have synced them.
            self.store.sync_file(name)
        if self.gate:
            self.gate(found)
        return found

    def _manifest_version(self) -> str | None:
        file = self.store.file(self.destination.manifest_name)
        return file.version if file else None

    def _survey(self) -> Manifest | OldFiles:
        """The manifest of an output that is up to date, or else the files that ours replaces."""
        destination, present = self.destination, self._others_files()
        manifest_file = self.store.file(destination.manifest_name)
        if manifest_file is None:
            if present:
                state = "would replace" if destination.single_file else "is not empty: it holds"
                raise destination.refusal(present, state)
            return {}
        try:
            old = read_manifest(manifest_file)
        except DamagedManifest:
            if not self.overwrite:
                raise
            # Nothing says any more which files are ours, so none is deleted.
            return dict.fromkeys(destination.in_the_way(present, self.names))
        self._require_room(present - {*old.files, destination.manifest_name})

        why = self._why_stale(old)
        if why is None or self.overwrite:
            intact = intact_files(self.engine, self.store, old.files, self.progress)
            changed = [name for name in old.files if name not in intact]
            if why is None and not changed:
                return old
            if self.overwrite:
                return _old_files(old, present, intact | {manifest_file.name: manifest_file})
            why = f"in which {some(changed, 3)} changed or went missing"
        raise InputError(
            f"{destination} is not empty: it holds an earlier output, {why}; add --overwrite to "
            "replace it, which sets aside any file that was changed, or choose another destination"
        )

    def _others_files(self) -> set[str]:
        present = self.destination.present()
        return present - self.work.uploaded_in_place(present)

    def _require_room(self, foreign: set[str]) -> None:
        """Other people's files may stay, unless ours would replace them or be mistaken for them."""
        in_the_way = self.destination.in_the_way(foreign, self.names)
        if replaced := {name for name in in_the_way if name in self.names or not is_weights(name)}:
            raise self.destination.refusal(replaced, "would replace")
        if in_the_way:
            raise self.destination.refusal(in_the_way, "would be loaded with the stray weights")

    def _why_stale(self, old: Manifest) -> str | None:
        if old.fingerprint != self.fingerprint:
            return "of another source, recipe or options"
        sums = {name: entry.source_crc32 for name, entry in old.tensors.items()}
        sums |= {name: record.crc32 for name, record in old.files.items()}
        expected = [(job, sums.get(job.name)) for shard in self.files for job in shard.jobs]
        if name := changed_source(self.engine, expected, self.progress):
            return f"made before the source's {name} changed"
        return None

    def _resume(self) -> dict[str, Finished] | None:
        """The finished files of an earlier run of this conversion, if there was one."""
        work, started = self.work, self.work.started
        if started is None or not work.has_finished_files():
            return None
        why = "another source, recipe or options"
        if started.fingerprint == self.fingerprint:
            records = {f.name: record for f in self.files if (record := work.finished(f.name))}
            jobs = {job.name: job for shard in self.files for job in shard.jobs}
            sums = {pair for record in records.values() for pair in record.sources.items()}
            changed = changed_source(
                self.engine, [(jobs[name], crc) for name, crc in sorted(sums)], self.progress
            )
            if changed is None:
                staged = {work.path(name): record.file for name, record in records.items()}
                intact = intact_files(self.engine, self.store, staged, self.progress)
                for path in intact:
                    self.store.sync_file(path)
                return {name: r for name, r in records.items() if work.path(name) in intact}
            why = f"a source whose {changed} has since changed"
        if self.overwrite:
            return None
        raise InputError(
            f"{self.destination} holds an unfinished conversion of {why}, which cannot be resumed; "
            "add --overwrite to start afresh, or choose another destination"
        )

    def _start(self, old_files: OldFiles) -> None:
        # Object storage shows no object until it is whole. So files go straight to their names,
        # unless that could replace or publish anything too early.
        direct = self.store.remote and not (old_files or self.gate or self.destination.single_file)
        in_place = {file.name for file in self.files} if direct else set()
        self.work.start(self.fingerprint, self.names, in_place)

    def _write(self, old_files: OldFiles) -> Manifest:
        finished = self._resume()
        if finished is None:
            self._start(old_files)
            finished = {}
        self.resumed = sum(shard.name in finished for shard in self.conversion.shards)
        try:
            self._require_apart_from_source()
            self._write_files([file for file in self.files if file.name not in finished], finished)
            manifest = self._write_documents(finished)
        except Fp8convError as error:
            with suppress(Fp8convError):
                self._tidy_up(error, finished)
            raise
        self._require_room(self._others_files() - old_files.keys())
        self.publisher.publish(old_files)
        return manifest

    def _require_apart_from_source(self) -> None:
        """Two mounts of one folder can look like two folders, until one shows the other's files."""
        source = self.conversion.source
        if source.single_file != self.destination.single_file or not source.store.listable:
            return
        if self.work.is_visible_in(source.store):
            raise InputError(
                f"{source} and {self.destination} are the same, mounted twice; choose a "
                "destination apart from the source"
            )

    def _write_files(self, shards: list[Shard], finished: dict[str, Finished]) -> None:
        for shard in shards:
            shard.path = self.work.path(shard.name)
            if finished and not self.store.remote:
                self.work.delete(shard.name)  # Frees the space of a file that was cut short.
        self.store.require_space(sum(shard.size + 1000 * len(shard.jobs) for shard in shards))

        def note(shard: Shard, result: ShardResult) -> None:
            record = self._record(shard, result)
            self.work.record(shard.name, record)
            finished[shard.name] = record

        self.engine.prepare(shards, self.store)
        self.engine.run(shards, self.store, note, self.progress)
        for file in self.conversion.files_read():
            file.require_unchanged()

    def _write_documents(self, finished: dict[str, Finished]) -> Manifest:
        records = {file.name: finished[file.name].file for file in self.files}
        for name, data in self.documents.items():
            records[name] = FileRecord(len(data), crc32(data))
        tensors = {k: v for file in self.files for k, v in finished[file.name].entries.items()}
        manifest = self.conversion.manifest(self.fingerprint, records, tensors)
        if self.gate:
            self.gate(manifest)
        documents = self.documents | {self.destination.manifest_name: encode_manifest(manifest)}
        for name, data in documents.items():
            self.store.write(self.work.path(name), data)
            self.store.sync_file(self.work.path(name))
        return manifest

    def _tidy_up(self, error: Fp8convError, finished: dict[str, Finished]) -> None:
        """Unless the data is at fault the same command can succeed, so finished files stay."""
        self.work.require_still_ours()
        if isinstance(error, CheckError | DataError) or not finished:
            self.work.discard()
            return
        for file in self.files:
            if file.name not in finished:
                self.work.delete(file.name)

    def _record(self, shard: Shard, result: ShardResult) -> Finished:
        entries = {} if shard.metadata is None else self.conversion.entries(shard)
        sources = {name: source_checksum(read) for name, read in result.sharers.items()}
        for job, done in zip(shard.jobs, result.jobs, strict=True):
            checksum = source_checksum(done.read)
            if sources.setdefault(job.name, checksum) != checksum:
                raise job.inputs[0].file.changed()
            for product, report in zip(job.products, done.reports, strict=True) if entries else ():
                entry = entries[product.name]
                entry.source_crc32 = checksum
                entry.error = error_of(report) if product.scheme else None
                for name, stored in entry.stored.items():
                    stored.crc32 = done.written[name]
        return Finished(FileRecord(result.size, result.crc32), entries, sources)


def _old_files(old: Manifest, present: set[str], intact: dict[str, File]) -> OldFiles:
    names = (present & old.files.keys()) | intact.keys()
    return {name: intact[name].version if name in intact else None for name in names}
