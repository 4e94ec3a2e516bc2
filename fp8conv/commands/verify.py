"""verify: proves a checkpoint whole, consistent and, given its source, close to it."""

import math
import os
import struct
import time
from collections.abc import Iterator

from zlib_ng.zlib_ng import crc32_combine

from fp8conv.checkpoint.header import FLOATS, Tensor, as_bytes
from fp8conv.checkpoint.manifest import Error, Manifest, manifest_name
from fp8conv.checkpoint.source import Checkpoint, Problem, in_parallel
from fp8conv.checkpoint.weights import Weight
from fp8conv.commands.consistency import check_config, check_inventory
from fp8conv.commands.convert import require_number
from fp8conv.commands.inspect import describe
from fp8conv.commands.machines import open_engine, paused_collector, run_unwritten
from fp8conv.commands.summary import Finding, Logits, Verdict, error_of, ranked
from fp8conv.engine.pipeline import Engine, Progress
from fp8conv.errors import CheckError, InputError
from fp8conv.kernels import Report
from fp8conv.planning.dequantize import plan_dequantize
from fp8conv.planning.families import Family
from fp8conv.planning.plan import Job, Product, copy_job
from fp8conv.planning.quantize import plan_quantize
from fp8conv.planning.verify import encoded_weights, plan_against, scan_job
from fp8conv.scheme import QMAX
from fp8conv.storage.locate import PathOrUrl
from fp8conv.targets.base import Dialect
from fp8conv.targets.reading import Contents, read_contents

# A model is broken past any of these. Sound 8-bit conversions of small models reach a KL of 0.1.
MOST_KL, LEAST_TOP1, MOST_PERPLEXITY_RATIO = 0.5, 0.5, 1.5


def verify(
    path: PathOrUrl,
    source: PathOrUrl | None = None,
    *,
    min_sqnr: float | None = None,
    logits: bool = False,
    text: str | os.PathLike[str] | None = None,
    device: str = "auto",
    workers: int | None = None,
    revision: str | None = None,
    ray: str | None = None,
    progress: Progress | None = None,
) -> Verdict:
    """Check a checkpoint. A failed check is not raised: it makes the verdict's `ok` false.

    `revision` is that of `source` if one is given, else that of `path`.
    """
    require_number(min_sqnr)
    if (logits and source is None) or (text and not logits):
        raise InputError("--logits needs --source, and --text needs --logits")
    start = time.monotonic()
    with open_engine(device, workers, ray) as engine:
        with paused_collector():
            check = _Verification(Checkpoint(path, None if source else revision))
            if min_sqnr is not None and source is None and check.manifest is None:
                raise InputError("--min-sqnr needs --source, as there is no manifest with figures")
            original = None if source is None else check.open_source(source, revision)
        check.read(engine, progress)
        used = engine.describe()

    worst = ranked(check.errors.items())
    if min_sqnr is not None:
        check.checked.append("the least SQNR" + " (as the manifest records it)" * (source is None))
        for low in (tensor for tensor in worst if tensor.sqnr < min_sqnr):
            check.fail(low.name, f"has an SQNR of {low.sqnr} dB, below --min-sqnr {min_sqnr:g}")
    measured = check.run_model(original, text, device) if logits and original else None

    problems = {problem.text: Finding(problem.name, problem.text) for problem in check.problems}
    tensors = describe(check.contents, check.manifest, Family(check.checkpoint.config))
    for name, described in tensors.items():
        described.error = check.errors.get(name)
    return Verdict(
        ok=not problems,
        path=str(check.checkpoint),
        dialect=check.contents.dialect.name,
        device=used,
        seconds=round(time.monotonic() - start, 3),
        problems=list(problems.values()),
        checked=check.checked,
        skipped=check.skipped,
        worst=worst[0] if worst else None,
        logits=measured,
        tensors=tensors,
    )


class _Verification:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint, self.problems = checkpoint, checkpoint.problems
        self.checked = ["index, config and tensors agree", "codes and scales are numbers"]
        self.skipped = {"error against the source": "no --source"}
        self.source_jobs: list[Job] = []
        self.errors: dict[str, Error | None] = {}
        self.manifest = manifest = checkpoint.manifest_or_problem()
        try:
            self.contents = read_contents(checkpoint)
        except InputError as error:
            if manifest_name(checkpoint.single_file) not in checkpoint.files:
                raise
            # We wrote it, so it is damaged rather than foreign.
            self.problems.append(Problem(str(checkpoint), str(error)))
            self.contents = Contents(Dialect("unreadable", lambda module: None), {}, [])
        self.problems += check_config(checkpoint, self.contents)
        if manifest:
            self.problems += check_inventory(checkpoint, manifest)
            self.checked += ["nothing is missing or extra", "checksums"]
            self.errors = {name: entry.error for name, entry in manifest.tensors.items()}
        else:
            why = f"no {manifest_name(checkpoint.single_file)}"
            self.skipped |= {"missing or extra files": why, "checksums": why}

    def fail(self, name: str, text: str) -> None:
        self.problems.append(Problem(name, f"{name} {text}"))

    def open_source(self, source: PathOrUrl, revision: str | None) -> Checkpoint:
        manifest = self.manifest
        if manifest and revision is None and manifest.source.name == str(source):
            revision = manifest.source.revision  # The commit that was converted.
        original = Checkpoint(source, revision)
        original.require_sound()
        contents = read_contents(original)
        original.require_sound()
        has_codes = any(weight.encoding for weight in self.contents.weights.values())
        if (
            manifest
            and not has_codes
            and not self.problems
            and (jobs := _replayed(original, contents, manifest))
        ):
            self.source_jobs = jobs
        else:
            family = Family(original.config)
            against = plan_against(self.contents.weights, contents.weights, family, manifest)
            self.source_jobs = against.jobs
            if not any(problem.fatal for problem in self.problems):  # Else that says why.
                for name in against.missing:
                    self.fail(name, "is in the source, but missing here")
            self.problems += against.problems
        self.checked.append("error against the source" + " (decoded)" * contents.quantized)
        del self.skipped["error against the source"]
        return original

    def read(self, engine: Engine, progress: Progress | None) -> None:
        """Read each byte that some check needs, once."""
        checkpoint, manifest = self.checkpoint, self.manifest
        products = [product for job in self.source_jobs for product in job.products]
        compared = {product.name for product in products if product.against}
        remade = {output.name for product in products for output in product.outputs}
        encoded = encoded_weights(self.contents.weights)
        jobs = [scan_job(weight) for weight in encoded if weight.name not in compared]
        covered = {part.name for weight in encoded for part in weight.parts[:2]}
        rest = [
            t
            for t in checkpoint.tensors.values()
            if t.name not in covered and (manifest or t.name in remade)
        ]
        jobs += [copy_job(tensor, write=False) for tensor in rest]
        heads = {header.file.name: header.size for header in checkpoint.headers}
        files = [f for f in checkpoint.files.values() if manifest and f.name in manifest.files]
        file_jobs = [copy_job(as_bytes(file, heads.get(file.name)), write=False) for file in files]

        results = iter(run_unwritten(engine, jobs + self.source_jobs + file_jobs, progress))
        sums: dict[str, int] = {}
        expected: dict[str, int] = {}
        for i, job in enumerate(jobs + self.source_jobs):
            result = next(results)
            sums |= result.read if i < len(jobs) else result.compared
            expected |= result.written
            for product, report in zip(job.products, result.reports, strict=True):
                self._judge(product, report)
        for name, crc in expected.items():
            if name not in checkpoint.tensors:
                self.fail(name, "is missing")
            elif sums[name] != crc:
                self.fail(name, "differs from what the source gives")
        self.problems += _check_input_scales(encoded, checkpoint)
        if manifest:
            self._check_sums(manifest, sums, {f.name: next(results).read[f.name] for f in files})

    def _judge(self, product: Product, report: Report) -> None:
        name, against = product.name, product.against
        if report.fault:
            self.fail(name, report.fault)
        elif against and product.scheme:
            recorded, error = self.errors.get(name), error_of(report)
            self.errors[name] = error
            if recorded:
                error.clipped, error.underflowed = recorded.clipped, recorded.underflowed
            # Scales far too large lose everything while each value stays within half a step.
            wasted = report.max_code < QMAX[product.scheme.dtype] / 4 and not recorded
            if report.excess:
                self.fail(
                    name,
                    f"is further from the source than {product.scheme} allows, "
                    f"in {report.excess:,} values (SQNR {error.sqnr} dB)",
                )
            elif wasted and error.sqnr is not None and error.sqnr < 15:
                self.fail(name, f"has scales too large for its values (SQNR {error.sqnr} dB)")

    def _check_sums(self, manifest: Manifest, sums: dict[str, int], starts: dict[str, int]) -> None:
        damaged = set()
        for entry in manifest.tensors.values():
            for name, stored in entry.stored.items():
                if sums.get(name, stored.crc32) != stored.crc32:
                    self.fail(name, f"does not match its checksum (in {stored.file})")
                    damaged.add(stored.file)
        for header in self.checkpoint.headers:
            for tensor in header.tensors if header.file.name in starts else ():
                whole = crc32_combine(
                    starts[header.file.name], sums.get(tensor.name, 0), tensor.size
                )
                starts[header.file.name] = whole
        for name, crc in starts.items():
            if crc != manifest.files[name].crc32 and name not in damaged:
                self.fail(name, "does not match its checksum")

    def run_model(
        self, original: Checkpoint, text: str | os.PathLike[str] | None, device: str
    ) -> Logits | None:
        from fp8conv.models.logits import compare_logits

        if any(problem.fatal for problem in self.problems):
            self.skipped["logits"] = "other checks failed"
            return None
        try:
            measured, how = compare_logits(self.checkpoint, self.contents, original, text, device)
        except CheckError as failure:
            self.fail(str(self.checkpoint), str(failure))
            return None
        self.checked.append(f"logits ({how})")
        ratio = measured.perplexity / measured.source_perplexity
        if not (
            measured.kl <= MOST_KL
            and measured.top1 >= LEAST_TOP1
            and ratio <= MOST_PERPLEXITY_RATIO
        ):
            self.fail(
                str(self.checkpoint),
                f"is broken: KL {measured.kl:.3f}, top-1 agreement {measured.top1:.0%}, perplexity "
                f"{measured.perplexity:.1f} against {measured.source_perplexity:.1f}",
            )
        return measured


def _replayed(original: Checkpoint, contents: Contents, manifest: Manifest) -> list[Job] | None:
    """The jobs that made an output which holds no codes to compare: their bytes must recur."""
    if manifest.dtype:  # Unless it is being held against the model from before quantization.
        return (
            plan_dequantize(original, contents, manifest.dtype).jobs if contents.quantized else None
        )
    return (
        plan_quantize(original, contents, manifest.recipe, False).jobs if manifest.recipe else None
    )


def _check_input_scales(weights: list[Weight], checkpoint: Checkpoint) -> Iterator[Problem]:
    extras = (tensor for weight in weights if weight.encoding for tensor in weight.encoding.extras)
    scales = [
        t
        for t in extras
        if "scale" in t.name.rpartition(".")[2] and t.dtype in FLOATS and t.size < 65536
    ]
    for tensor, data in zip(
        scales, in_parallel(Tensor.read, scales, checkpoint.store), strict=True
    ):
        if tensor.dtype == "BF16":
            data = bytearray(b"".join(b"\0\0" + data[i : i + 2] for i in range(0, len(data), 2)))
        values = struct.iter_unpack("<e" if tensor.dtype == "F16" else "<f", data)
        if not all(0 < value < math.inf for (value,) in values):
            yield Problem(tensor.name, f"{tensor.name} is zero, negative, NaN or Inf")
