"""One verification under way: what it has checked, skipped, noted and found wrong."""

from msgspec.structs import replace
from zlib_ng.zlib_ng import crc32_combine

from fp8conv.adapters.source import open_source
from fp8conv.architectures.families import Family
from fp8conv.architectures.names import layer_number
from fp8conv.architectures.structure import Structure
from fp8conv.checkpoint.files import manifest_name
from fp8conv.checkpoint.header import as_bytes
from fp8conv.checkpoint.source import Checkpoint, Problem
from fp8conv.checkpoint.weights import plain_weight
from fp8conv.commands.checks import inventory
from fp8conv.commands.checks.methods import ForeignMethod, declared_method
from fp8conv.commands.checks.quantization_config import check_quantization_config
from fp8conv.commands.checks.scales import check_fused_global_scales, check_scales, other_scales
from fp8conv.dialects.plain import PLAIN
from fp8conv.dialects.reading import Contents, Opened, read_contents
from fp8conv.errors import InputError
from fp8conv.kernels.report import Report
from fp8conv.manifest.files import manifest_or_problem
from fp8conv.manifest.version1 import AdapterRecord, ErrorFigures, Manifest, SourceRecord
from fp8conv.output.resuming import source_checksum
from fp8conv.plan.dequantize import plan_dequantize
from fp8conv.plan.jobs import Item, Job, checksum_job, single_job
from fp8conv.plan.operations import Checksum, CompareCodes, CompareFloats, ScanFloats
from fp8conv.plan.verify import (
    NEAREST_SUFFIX,
    Comparison,
    encoded_weights,
    scan_job,
    smoothed_names,
    sources_of,
)
from fp8conv.runtime.executor import Executor, Progress
from fp8conv.runtime.tally import JobResult
from fp8conv.storage.locate import PathOrUrl

AGAINST_SOURCE = "error against the source"
MIN_SQNR = 10.0  # In dB. No sound rounding is worse.
ADJUSTING_ALLOWANCE = 10.0  # In dB. GPTQ and the like lose less than this against nearest rounding.
_COMPARISONS = (CompareCodes, CompareFloats)


class Verification:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint, self.problems = checkpoint, checkpoint.problems
        self.family = Family(checkpoint.config)
        self.checked: list[str] = []
        self.skipped = {AGAINST_SOURCE: "no --source"}
        self.notes = list(inventory.notes_on_secrets(checkpoint))
        self.errors: dict[str, ErrorFigures | None] = {}
        self.source: Opened | None = None
        self.unchanged: set[str] = set()  # The tensors that were found to equal the source's.
        self._source_jobs: list[Job] = []
        self._method, self._rescaled = ForeignMethod(), 0
        self.manifest = manifest_or_problem(checkpoint)
        self._smoothed = smoothed_names(self.manifest)
        if self.manifest:
            checkpoint.look_up(self.manifest.files)
        self.contents = self._read_contents()
        self._check_headers()

    def fail(self, name: str, text: str, fatal: bool = True) -> None:
        self.problems.append(Problem(name, f"{name} {text}", fatal))

    def _file_differs(self, problem: Problem) -> None:
        if inventory.affects_loading(self.checkpoint, problem.name):
            self.problems.append(problem)
        else:
            self.notes.append(f"{problem.text}; no loader reads it.")

    def _read_contents(self) -> Contents:
        checkpoint = self.checkpoint
        try:
            return read_contents(checkpoint)
        except InputError as error:
            if checkpoint.manifest_file is None:
                raise
            # We wrote it, so it is damaged rather than foreign.
            self.problems.append(Problem(str(checkpoint), str(error)))
            declaration = replace(PLAIN.read(checkpoint, {}), label="unreadable")
            return Contents(declaration, weights={}, dropped=[], quantized=True)

    def _check_headers(self) -> None:
        checkpoint, contents, manifest = self.checkpoint, self.contents, self.manifest
        whole = not any(problem.fatal for problem in self.problems)
        if checkpoint.index:
            self.checked.append("the index lists the tensors")
        if contents.quantized and contents.weights:
            self.problems += check_quantization_config(checkpoint, contents, self.family)
            self.checked.append(
                "scales fit their codes" + (" and the config" if checkpoint.config else "")
            )
        elif whole and not manifest:
            self.fail(
                str(checkpoint),
                "is not quantized and has no manifest: nothing to verify",
                fatal=False,
            )
        self._check_structure(whole)
        if manifest:
            for problem in inventory.check_files(checkpoint, manifest):
                self._file_differs(problem)
            self.problems += inventory.check_tensors(checkpoint, manifest)
            self.checked += ["nothing is missing or extra", "checksums"]
            self.errors = {name: entry.error for name, entry in manifest.tensors.items()}
        else:
            why = f"no {manifest_name(checkpoint.single_file)}"
            self.skipped |= {"missing or extra files": why, "checksums": why}
            self._method = declared_method(checkpoint)

    def _check_structure(self, whole: bool) -> None:
        if self.checkpoint.config is None:
            return
        what = "tensors against the model's config"
        if not whole:  # The tensors that could not be read would all count as missing.
            self.skipped[what] = "other checks failed"
            return
        structure = Structure(self.contents.weights, self.family)
        problems = list(structure.problems())
        if problems and "auto_map" in self.checkpoint.config:
            # Its code may read the config in another way, so only a missing layer is certain.
            doubtful = [problem.text for problem in problems if not problem.fatal]
            problems = [problem for problem in problems if problem.fatal]
            if doubtful:
                self.notes.append(f"{doubtful[0]}, unless the model's own code reads it otherwise.")
                structure.checked = ["layers"]
        self.problems += problems
        if structure.checked:
            self.checked.append(f"the config fits the {', '.join(structure.checked)}")
        elif self.family.settings.language_number("vocab_size"):
            self.skipped[what] = "its layout is not known"

    def open_source(
        self, source: PathOrUrl, revision: str | None, adapter: PathOrUrl | None
    ) -> None:
        manifest = self.manifest
        # The commit that was converted. A denoiser's name is longer than that of its pipeline.
        if manifest and revision is None and f"{manifest.source.name}/".startswith(f"{source}/"):
            revision = manifest.source.revision
        original, contents = open_source(source, revision, adapter)
        if manifest and manifest.source.adapter:
            self._check_adapter(original, manifest.source, manifest.source.adapter)
        family, label = Family(original.config), AGAINST_SOURCE
        if manifest and self.contents.declaration.scales_alone:
            label = "the source is the one that the scales were made from"
            for each in sources_of(contents.weights, set(manifest.tensors), family):
                name, checksums = each.derived[0].name, tuple(map(Checksum, each.weight.inputs))
                if name in manifest.tensors:
                    self._source_jobs.append(Job((each.weight,), (Item(name, (), checksums),)))
            if not self._source_jobs:
                self.fail(str(original), "has none of the weights that these scales are for")
        elif manifest and manifest.dtype and contents.quantized and not self.problems:
            label = "each tensor is what the source decodes to"
            self._source_jobs = plan_dequantize(original, contents, manifest.dtype).jobs
        else:
            comparison = Comparison(
                self.contents.weights, contents.weights, family, manifest, self._method.adjusts
            )
            self._source_jobs = comparison.jobs
            if not any(problem.fatal for problem in self.problems):  # That would say why.
                for name in comparison.missing:
                    self.fail(name, "is in the source, but missing here")
            self.problems += comparison.problems
            label += " (decoded)" if contents.quantized else ""
        self.checked.append(label)
        del self.skipped[AGAINST_SOURCE]
        self.source = Opened(original, contents)

    def _check_adapter(self, source: Checkpoint, base: SourceRecord, merged: AdapterRecord) -> None:
        """A source other than the base may be a model that has the adapter merged already."""
        if source.adapter is None and source.public_name == base.name:
            raise InputError(
                f"{self.checkpoint} was made with the adapter {merged.name}; add --adapter with "
                "its path, or pass that as --source"
            )
        if source.adapter and source.adapter.fingerprint != merged.fingerprint:
            text = f"has other settings than the adapter that was merged, {merged.name}"
            self.fail(source.adapter.store.describe(), text, fatal=False)

    def read(self, executor: Executor, progress: Progress | None) -> None:
        """Read each byte that some check needs, once."""
        checkpoint, manifest = self.checkpoint, self.manifest
        own_jobs = self._own_jobs()
        header_sizes = {header.file.name: header.size for header in checkpoint.headers}
        listed = manifest.files if manifest else {}
        files = [f for f in checkpoint.files.values() if f.name in listed]
        files = [file for file in files if file.size == listed[file.name].size]
        file_jobs = [checksum_job(as_bytes(file, header_sizes.get(file.name))) for file in files]
        results = iter(executor.run_unwritten(own_jobs + self._source_jobs + file_jobs, progress))

        sums: dict[str, int] = {}
        expected: dict[str, int] = {}
        for job, result in zip(own_jobs, results, strict=False):
            sums |= result.read
            self._judge(job, result)
        for job, result in zip(self._source_jobs, results, strict=False):
            sums |= result.compared
            expected |= result.written
            self._judge(job, result)
            self._check_source_checksum(job, result)
        for name, crc in expected.items():
            if name not in checkpoint.tensors:
                self.fail(name, "is missing")
            elif sums[name] == crc:
                self.unchanged.add(name)
            elif not self._may_be_rescaled(name):
                self.fail(name, "differs from what the source gives", fatal=False)
        if self._rescaled:
            what = f"{AGAINST_SOURCE} in {self._rescaled:,} tensors"
            self.skipped[what] = f"{self._method.rescales} changes them; --logits judges the model"
        if self._smoothed and self.source:
            what = f"{AGAINST_SOURCE} in {len(self._smoothed):,} tensors"
            self.skipped[what] = "smoothing changed them; checksums show that they came from it"
        if checkpoint.tensors:
            self.problems += check_scales(checkpoint, other_scales(checkpoint, self.contents))
            self.checked.append("no value is NaN")
        if any(weight.encoding for weight in self.contents.weights.values()):
            self.problems += check_fused_global_scales(checkpoint, self.contents, self.family)
            self.checked.append("scales are positive and finite")
        if manifest:
            starts = {f.name: result.read[f.name] for f, result in zip(files, results, strict=True)}
            self._check_sums(manifest, sums, starts)

    def _own_jobs(self) -> list[Job]:
        """The jobs that read whatever no comparison with the source reads."""
        items = (item for job in self._source_jobs for item in job.items)
        compared = {item.name for item in items if isinstance(item.operations[0], _COMPARISONS)}
        encoded = encoded_weights(self.contents.weights)
        jobs = [scan_job(weight) for weight in encoded if weight.name not in compared]
        encodings = (weight.encoding for weight in encoded if weight.encoding)
        covered = compared | {t.name for encoding in encodings for t in encoding.parts.values()}
        rest = (tensor for name, tensor in self.checkpoint.tensors.items() if name not in covered)
        return jobs + [single_job(plain_weight(tensor), ScanFloats(tensor)) for tensor in rest]

    def _may_be_rescaled(self, name: str) -> bool:
        """Count a tensor that differs from the source, if the checkpoint's method changes it."""
        rescales = self._method.rescales
        if rescales is None or (rescales != "SpinQuant" and layer_number(name) is None):
            return False
        self._rescaled += 1
        return True

    def _judge(self, job: Job, result: JobResult) -> None:
        reports = {item.name: each for item, each in zip(job.items, result.reports, strict=True)}
        for item in job.items:
            name, operation, report = item.name, item.operations[0], reports[item.name]
            if name.endswith(NEAREST_SUFFIX):
                continue
            if report.fault:
                self.fail(name, report.fault)
            elif isinstance(operation, _COMPARISONS):
                recorded, error = self.errors.get(name), report.figures()
                nearest = reports.get(name + NEAREST_SUFFIX)
                if recorded and self.manifest and self.manifest.tensors[name].fit:
                    why = _why_not_as_fitted(error, recorded)
                else:
                    why = _why_too_far(operation, report, nearest, is_ours=recorded is not None)
                if why and self._may_be_rescaled(name):
                    continue
                if recorded:  # A comparison cannot tell what clipped or underflowed.
                    error = replace(recorded, sqnr=error.sqnr, max_error=error.max_error)
                self.errors[name] = error
                if why:
                    self.fail(name, f"{why} (SQNR {error.sqnr} dB)", fatal=False)

    def _check_source_checksum(self, job: Job, result: JobResult) -> None:
        """Rounded values and scales alone have no codes to judge, and smoothed values are not the
        source's. But the manifest knows what they were made from."""
        manifest = self.manifest
        if manifest is None or manifest.recipe is None:
            return
        entry = manifest.tensors.get(job.name)
        # A fit moves the weights further than one adapter differs from another.
        hides_adapter = entry and entry.fit and manifest.source.adapter and job.sources[0].update
        has_no_codes = manifest.recipe.output != "quantized" and entry and entry.scheme
        was_changed = job.name in self._smoothed or has_no_codes or hides_adapter
        if entry and was_changed and entry.source_crc32 != source_checksum(result.read):
            self.fail(job.name, "was made from other values than the source's", fatal=False)

    def _check_sums(self, manifest: Manifest, sums: dict[str, int], starts: dict[str, int]) -> None:
        """`starts` has the checksum of each weight file's header, and of each other file."""
        damaged = set()
        for entry in manifest.tensors.values():
            for name, stored in entry.stored.items():
                if sums.get(name, stored.crc32) != stored.crc32:
                    self.fail(name, f"does not match its checksum (in {stored.file})")
                    damaged.add(stored.file)
        tensors_in = {header.file.name: header.tensors for header in self.checkpoint.headers}
        for name, crc in starts.items():
            for tensor in tensors_in.get(name, ()):
                crc = crc32_combine(crc, sums.get(tensor.name, 0), tensor.size)
            if crc != manifest.files[name].crc32 and name not in damaged:
                self._file_differs(Problem(name, f"{name} does not match its checksum"))


def _why_not_as_fitted(measured: ErrorFigures, recorded: ErrorFigures) -> str | None:
    """A fit moves single values freely, but it recorded how far they moved in all.

    It may have had the source in bf16, whose own error is allowed for.
    """
    now, then = (0.0 if e.sqnr is None else 10 ** (-e.sqnr / 10) for e in (measured, recorded))
    return "is further from the source than when fitted" if now > 1.02 * then + 2.0**-16 else None


def _why_too_far(
    comparison: CompareCodes | CompareFloats, report: Report, nearest: Report | None, is_ours: bool
) -> str | None:
    """Why a weight is further from its source than its making explains, if it is."""
    sqnr = report.sqnr
    if sqnr is None:
        return None
    if isinstance(comparison, CompareFloats):
        return "is far from the source" if sqnr < MIN_SQNR and not is_ours else None
    if nearest:
        least = max(MIN_SQNR, (nearest.sqnr or 0) - ADJUSTING_ALLOWANCE)
        return "is further from the source than its method allows" if sqnr < least else None
    format = comparison.actual[0].encoding.format
    if report.excess:
        return f"is further from the source than {format} allows, in {report.excess:,} values"
    # With scales that are far too large, all is lost while each value stays within half a step.
    if report.max_code < format.element.largest / 4 and sqnr < 15 and not is_ours:
        return "has scales too large for its values"
    return None
