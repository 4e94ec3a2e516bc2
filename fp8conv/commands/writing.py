"""Carries out a conversion: resumes what stands, writes the rest, and publishes."""

from contextlib import closing, suppress

from zlib_ng.zlib_ng import crc32

from fp8conv.checkpoint.manifest import FileRecord, Manifest, encode_manifest
from fp8conv.commands.destination import Destination, Finished
from fp8conv.commands.resuming import changed_source, intact_files, source_checksum
from fp8conv.commands.summary import error_of, ranked
from fp8conv.engine.pipeline import Engine, Progress, ShardResult
from fp8conv.errors import CheckError, DataError, Fp8convError, InputError, some
from fp8conv.planning.conversion import Conversion
from fp8conv.planning.plan import Shard


class Writing:
    def __init__(
        self,
        conversion: Conversion,
        destination: Destination,
        engine: Engine,
        overwrite: bool,
        min_sqnr: float | None,
        progress: Progress | None,
    ) -> None:
        self.conversion, self.destination, self.engine = conversion, destination, engine
        self.overwrite, self.min_sqnr, self.progress = overwrite, min_sqnr, progress
        self.files = conversion.shards + conversion.side_files
        self.documents = conversion.documents()
        self.names = [*(f.name for f in self.files), *self.documents, destination.manifest_name]
        self.fingerprint = conversion.fingerprint(self.documents)
        self.up_to_date, self.resumed = False, 0

    def run(self) -> Manifest:
        destination = self.destination
        # Looking first, without claiming the folder, lets a finished output stay untouched.
        tidy = not destination.has_work()
        old = self._survey() if tidy else None
        if not self.up_to_date:
            self.engine.prepare(self.files, None)
            with destination.claim():
                if not tidy or destination.manifest() != old:
                    old = self._survey()
                if not self.up_to_date:
                    return self._write(old)
                if self.overwrite or not destination.has_finished_files():
                    destination.discard()
        assert old
        self._require_quality(old)
        return old

    def _survey(self) -> Manifest | None:
        """The manifest of the output that is there, which is up to date or may be replaced."""
        old = self.destination.manifest()
        if old:
            why = self._why_stale(old)
            self.up_to_date = why is None
            if self.up_to_date:
                return old
            if not self.overwrite:
                raise InputError(
                    f"{self.destination} is not empty: it holds an earlier output, {why}; add "
                    "--overwrite to replace it, or choose another destination"
                )
        self.destination.require_room(self.names, old)
        return old

    def _why_stale(self, old: Manifest) -> str | None:
        if old.fingerprint != self.fingerprint:
            return "of another source, recipe or options"
        sums = {name: entry.source_crc32 for name, entry in old.tensors.items()}
        sums |= {name: record.crc32 for name, record in old.files.items()}
        expected = [(job, sums.get(job.name)) for shard in self.files for job in shard.jobs]
        if name := changed_source(self.engine, expected, self.progress):
            return f"made before the source's {name} changed"
        intact = intact_files(self.engine, self.destination.store, old.files, self.progress)
        damaged = [name for name in self.names[:-1] if name not in intact]
        return f"in which {some(damaged, 3)} changed or went missing" if damaged else None

    def _resume(self) -> dict[str, Finished] | None:
        """The finished files of an earlier run of this conversion, if there was one."""
        destination, started = self.destination, self.destination.started
        if started is None or not destination.has_finished_files():
            return None
        why = "another source, recipe or options"
        if started.fingerprint == self.fingerprint:
            records = {f.name: r for f in self.files if (r := destination.finished(f.name))}
            jobs = {job.name: job for shard in self.files for job in shard.jobs}
            sums = {pair for record in records.values() for pair in record.sources.items()}
            changed = changed_source(
                self.engine, [(jobs[name], crc) for name, crc in sorted(sums)], self.progress
            )
            if changed is None:
                staged = {destination.path(name): record.file for name, record in records.items()}
                intact = intact_files(self.engine, destination.store, staged, self.progress)
                return {name: r for name, r in records.items() if destination.path(name) in intact}
            why = f"a source whose {changed} has since changed"
        if self.overwrite:
            return None
        raise InputError(
            f"{destination} holds an unfinished conversion of {why}, which cannot be resumed; add "
            "--overwrite to start afresh, or choose another destination"
        )

    def _write(self, old: Manifest | None) -> Manifest:
        destination, store = self.destination, self.destination.store
        finished = self._resume()
        if finished is None:
            # Object storage has no cheap rename, and shows no object until it is whole. So shards
            # go straight to their names, unless that could replace or publish anything too early.
            direct = (
                store.remote and not old and self.min_sqnr is None and not destination.single_file
            )
            destination.start(self.fingerprint, [f.name for f in self.files] if direct else [])
            finished = {}
        self.resumed = sum(shard.name in finished for shard in self.conversion.shards)
        try:
            self._write_files(
                [shard for shard in self.files if shard.name not in finished], finished
            )
            records = {shard.name: finished[shard.name].file for shard in self.files}
            for name, data in self.documents.items():
                records[name] = FileRecord(len(data), crc32(data))
            tensors = {
                k: v for shard in self.files for k, v in finished[shard.name].entries.items()
            }
            manifest = self.conversion.manifest(self.fingerprint, records, tensors)
            self._require_quality(manifest)
            for name, data in (
                self.documents | {destination.manifest_name: encode_manifest(manifest)}
            ).items():
                store.write(destination.path(name), data)
                store.secure(destination.path(name))
        except Fp8convError as error:
            # Unless the data is at fault the same command can succeed, so finished files stay.
            with suppress(Fp8convError):
                if isinstance(error, CheckError | DataError) or not finished:
                    destination.discard()
                for shard in self.files if destination.started else ():
                    if shard.name not in finished:
                        store.delete(destination.path(shard.name))
            raise
        destination.require_room(self.names, old)
        destination.publish(self.names, old)
        return manifest

    def _write_files(self, shards: list[Shard], finished: dict[str, Finished]) -> None:
        store = self.destination.store
        for shard in shards:
            shard.path = self.destination.path(shard.name)
            if finished and not store.remote:
                store.delete(shard.path)  # Frees the space of a file that was cut short.
        store.require_space(sum(shard.size + 1000 * len(shard.jobs) for shard in shards))
        self.engine.prepare(shards, store)
        with closing(self.engine.run(shards, store, self.progress)) as results:
            for shard, result in results:
                record = self._record(shard, result)
                self.destination.record(shard.name, record)
                finished[shard.name] = record
        for header in self.conversion.source.headers:
            header.file.store.check_unchanged(header.file)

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

    def _require_quality(self, manifest: Manifest) -> None:
        if self.min_sqnr is None:
            return
        worst = ranked((name, entry.error) for name, entry in manifest.tensors.items())
        if low := [f"{w.name} ({w.sqnr} dB)" for w in worst if w.sqnr < self.min_sqnr]:
            raise CheckError(
                f"{len(low)} tensors are below --min-sqnr {self.min_sqnr:g}: {some(low)}. Nothing "
                "was written; keep them with a rule, or use a finer scheme"
            )
