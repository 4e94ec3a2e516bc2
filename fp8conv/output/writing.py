"""Carries out a conversion: resumes what stands, writes the rest, and publishes."""

from collections.abc import Callable
from contextlib import closing, suppress

from msgspec.structs import replace
from zlib_ng.zlib_ng import crc32

from fp8conv.checkpoint.side_files import CARD
from fp8conv.errors import CheckError, DataError, Fp8convError, InputError, some
from fp8conv.manifest.files import DamagedManifest, encode_manifest, read_manifest
from fp8conv.manifest.version1 import FileRecord, Manifest
from fp8conv.output.destination import Destination, is_weights
from fp8conv.output.fit_folder import FitFolder
from fp8conv.output.publishing import OldFiles, Publisher
from fp8conv.output.records import finished_record
from fp8conv.output.resuming import Expected, changed_source, intact_files
from fp8conv.output.staleness import why_stale
from fp8conv.output.work_folder import Finished, WorkFolder
from fp8conv.plan.jobs import Shard
from fp8conv.plan.plan import Plan
from fp8conv.runtime.executor import Executor, Progress, ShardResult
from fp8conv.storage.base import Bytes, File

_HEADER_BYTES_PER_JOB = 1000  # A generous guess, for checking the free space.

# Raises `CheckError` if an output, described by its manifest, must not be published.
Gate = Callable[[Manifest], None]
# Fits the weights, and gives the plan that copies them. That has the same files as the first.
Fitter = Callable[[FitFolder], Plan]


class Writing:
    def __init__(
        self,
        plan: Plan,
        destination: Destination,
        executor: Executor,
        overwrite: bool,
        gate: Gate | None,
        progress: Progress | None,
        fitter: Fitter | None = None,
    ) -> None:
        self.fitter = fitter
        self.plan, self.destination, self.executor = plan, destination, executor
        self.overwrite, self.gate, self.progress = overwrite, gate, progress
        self.store, self.work = destination.store, WorkFolder(destination)
        self.publisher = Publisher(destination, self.work)
        self.files = plan.shards + plan.side_files
        self.documents = plan.documents()
        self.names = [*(f.name for f in self.files), *self.documents, destination.manifest_name]
        self.fingerprint = plan.fingerprint(self.documents)
        self.up_to_date, self.resumed = False, 0

    def run(self) -> Manifest:
        # Looking first, without claiming the folder, lets a finished output stay untouched.
        seen = self._manifest_version()
        found = None if self.work.exists() else self._survey()
        if not isinstance(found, Manifest):
            self.executor.prepare(self.files, None)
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
            _require_empty(destination, present)
            return {}
        try:
            old = read_manifest(manifest_file)
        except DamagedManifest:
            if not self.overwrite:
                raise
            # Nothing says any more which files are ours, so none is deleted.
            return dict.fromkeys(destination.in_the_way(present, self.names))
        self._require_room(present - {*old.files, destination.manifest_name})

        why = why_stale(old, self.plan, self.fingerprint, self.executor, self.progress)
        if why is None or self.overwrite:
            intact = intact_files(self.executor, self.store, old.files, self.progress)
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

    def _resume(self) -> dict[str, Finished] | None:
        """The finished files of an earlier run of this conversion, if there was one."""
        work, started = self.work, self.work.started
        if started is None or not work.has_finished_files():
            return None
        why = "another source, recipe or options"
        if started.fingerprint == self.fingerprint and self.fitter:
            return {}  # A fit resumes by its blocks. If one is fitted again, any shard may change.
        if started.fingerprint == self.fingerprint:
            records = {f.name: record for f in self.files if (record := work.finished(f.name))}
            jobs = {job.name: job for shard in self.files for job in shard.jobs}
            sums = {pair for record in records.values() for pair in record.sources.items()}
            expected = [Expected(jobs[name], crc) for name, crc in sorted(sums)]
            changed = changed_source(self.executor, expected, self.progress)
            if changed is None:
                staged = {work.path(name): record.file for name, record in records.items()}
                intact = intact_files(self.executor, self.store, staged, self.progress)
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
        self.resumed = sum(shard.name in finished for shard in self.plan.shards)
        try:
            self._require_apart_from_source()
            if self.fitter:
                self._fit(self.fitter)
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
        source = self.plan.source
        if source.single_file != self.destination.single_file or not source.store.listable:
            return
        if self.work.is_visible_in(source.store):
            raise InputError(
                f"{source} and {self.destination} are the same, mounted twice; choose a "
                "destination apart from the source"
            )

    def _fit(self, fitter: Fitter) -> None:
        for file in self.files:
            self.work.delete(file.name)
        items = (item for job in self.plan.conversion.jobs for item in job.items if item.scheme)
        fitted_bytes = sum(output.size for item in items for output in item.outputs)
        with closing(FitFolder(self.work, self.store)) as folder:
            self.store.require_space(_bytes_for(self.files) + fitted_bytes - folder.stored_bytes())
            self.plan = fitter(folder)
        self.files = self.plan.shards + self.plan.side_files

    def _write_files(self, shards: list[Shard], finished: dict[str, Finished]) -> None:
        if finished and not self.store.remote:
            for shard in shards:
                self.work.delete(shard.name)  # This frees the space of a file that was cut short.
        self.store.require_space(_bytes_for(shards))
        shards = [replace(shard, path=self.work.path(shard.name)) for shard in shards]

        def note(shard: Shard, result: ShardResult) -> None:
            record = finished_record(self.plan, shard, result)
            self.work.record(shard.name, record)
            finished[shard.name] = record

        self.executor.prepare(shards, self.store)
        self.executor.run(shards, self.store, note, self.progress)
        for file in self.plan.files_read():
            file.require_unchanged()

    def _write_documents(self, finished: dict[str, Finished]) -> Manifest:
        records = {file.name: finished[file.name].file for file in self.files}
        tensors = {k: v for file in self.files for k, v in finished[file.name].entries.items()}
        documents: dict[str, Bytes] = dict(self.documents)
        if self.plan.card:
            documents[CARD] = self.plan.card.finished(self.plan.manifest("", {}, tensors))
        for name, data in documents.items():
            records[name] = FileRecord(len(data), crc32(data))
        manifest = self.plan.manifest(self.fingerprint, records, tensors)
        if self.gate:
            self.gate(manifest)
        documents[self.destination.manifest_name] = encode_manifest(manifest)
        for name, content in documents.items():
            self.store.write(self.work.path(name), content)
            self.store.sync_file(self.work.path(name))
        return manifest

    def _tidy_up(self, error: Fp8convError, finished: dict[str, Finished]) -> None:
        """Unless the data is at fault the same command can succeed, so finished files stay."""
        self.work.require_still_ours()
        has_work = finished or (self.fitter and self.work.has_finished_files())
        if isinstance(error, CheckError | DataError) or not has_work:
            self.work.discard()
            return
        for file in self.files:
            if file.name not in finished:
                self.work.delete(file.name)


def _bytes_for(shards: list[Shard]) -> int:
    return sum(shard.data_bytes + _HEADER_BYTES_PER_JOB * len(shard.jobs) for shard in shards)


def require_usable(destination: Destination) -> None:
    """A quick check that needs no plan, for use before any long work."""
    is_ours = destination.store.occupied(destination.manifest_name)
    if not is_ours and not WorkFolder(destination).exists():
        _require_empty(destination, destination.present())


def _require_empty(destination: Destination, present: set[str]) -> None:
    if present:
        state = "would replace" if destination.single_file else "is not empty: it holds"
        raise destination.refusal(present, state)


def _old_files(old: Manifest, present: set[str], intact: dict[str, File]) -> OldFiles:
    names = (present & old.files.keys()) | intact.keys()
    return {name: intact[name].version if name in intact else None for name in names}
