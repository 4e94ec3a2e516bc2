"""What commands return, and the figures that several of them derive alike."""

from collections.abc import Iterable

from msgspec import Struct

from fp8conv.checkpoint.manifest import Entry, Error
from fp8conv.kernels import Report
from fp8conv.scheme import Scheme


class Worst(Struct):
    name: str
    sqnr: float


class Finding(Struct):
    name: str  # Of a tensor or a file.
    problem: str


class Summary(Struct, kw_only=True):
    """The outcome of quantize or dequantize. `kept_share` is of the source's tensor bytes."""

    operation: str
    status: str  # "written", "up to date" or "planned"; in a `CheckError`, "failed".
    source: str
    destination: str
    manifest: str
    device: str | None
    seconds: float
    source_bytes: int
    output_bytes: int
    shards: int
    resumed_shards: int
    quantized: int
    kept: int
    kept_share: float
    worst: Worst | None
    schemes: dict[str, Scheme]
    tensor_parallel: list[int] | None
    left_out: dict[str, str]
    set_aside: dict[str, str]  # Where --overwrite moved each file that it could not delete.
    notes: list[str]
    load_with: str | None  # The Python call that loads the output, if it needs arguments.
    problems: list[Finding]
    tensors: dict[str, Entry]


class Described(Struct, omit_defaults=True, gc=False):
    """One weight. `size` counts its scales too."""

    shape: tuple[int, ...]
    size: int
    scheme: str | None = None
    kept: str | None = None
    error: Error | None = None


class Logits(Struct):
    """Next-token predictions against the source's, over `tokens` tokens."""

    tokens: int
    kl: float
    top1: float
    perplexity: float
    source_perplexity: float


class Verdict(Struct, kw_only=True):
    """The outcome of verify. `skipped` says, for each check that was not made, why."""

    ok: bool
    path: str
    dialect: str
    device: str
    seconds: float
    problems: list[Finding]
    checked: list[str]
    skipped: dict[str, str]
    notes: list[str]
    worst: Worst | None
    logits: Logits | None
    tensors: dict[str, Described]


class Calibration(Struct):
    """The outcome of calibrate."""

    output: str
    scales: int
    tokens: int


def error_of(report: Report) -> Error:
    sqnr = report.sqnr
    largest = float(f"{min(report.max_error, 3.4e38):.4g}")
    return Error(sqnr and round(sqnr, 2), largest, report.clipped, report.underflowed)


def ranked(errors: Iterable[tuple[str, Error | None]]) -> list[Worst]:
    """The inexact tensors, worst first."""
    found = [Worst(name, error.sqnr) for name, error in errors if error and error.sqnr is not None]
    return sorted(found, key=lambda worst: worst.sqnr)
