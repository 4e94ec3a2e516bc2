"""What the commands return."""

from collections.abc import Mapping

import msgspec
from msgspec import Struct

from fp8conv.errors import size_text
from fp8conv.manifest.version1 import Entry, ErrorFigures, FitRecord
from fp8conv.model.results import LayerHarm, Logits
from fp8conv.recipes.scheme import Scheme

WORST_LAYERS = 5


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
    resumed_blocks: int  # Of a fit.
    quantized: int
    exact: int  # How many of those have no error at all.
    kept: int
    kept_share: float
    worst: Worst | None
    schemes: dict[str, Scheme]
    tensor_parallel: list[int] | None
    fit: FitRecord | None
    left_out: dict[str, str]
    set_aside: dict[str, str]  # Where --overwrite moved each file that it could not delete.
    notes: list[str]
    load_with: str | None  # The Python call that loads the output, if it needs arguments.
    load_pipeline_with: str | None  # The lines that load it into the pipeline that it came from.
    problems: list[Finding]
    tensors: dict[str, Entry]


class Described(Struct, omit_defaults=True, gc=False):
    """One weight. `size` counts its scales too."""

    shape: tuple[int, ...]
    size: int
    scheme: str | None = None
    kept: str | None = None
    error: ErrorFigures | None = None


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


def devices_used(for_model: str | None, for_tensors: str) -> str:
    """Where a command ran. Running a model is most of its work, so a GPU for that comes first."""
    if for_model in (None, "cpu", for_tensors):
        return for_tensors
    return f"{for_model} for the model, and {for_tensors.partition(' (')[0]} for the files"


def ranked(tensors: Mapping[str, Entry | Described]) -> list[Worst]:
    """The tensors that have an error, the worst first."""
    return ranked_errors({name: tensor.error for name, tensor in tensors.items() if tensor.error})


def ranked_errors(errors: Mapping[str, ErrorFigures | None]) -> list[Worst]:
    found = [Worst(name, e.sqnr) for name, e in errors.items() if e and e.sqnr is not None]
    return sorted(found, key=lambda worst: worst.sqnr)


def keep_rules(layers: list[LayerHarm]) -> str:
    """The worst few layers, as YAML."""
    lines = ["rules:"]
    for layer in layers[:WORST_LAYERS]:
        lines.append(
            f"  # {layer.share:.1%} of the error; keeping it adds {size_text(layer.keep_bytes)}"
        )
        for pattern in layer.keep:
            lines.append(f"  - {{match: {msgspec.json.encode(pattern).decode()}, keep: true}}")
    return "\n".join(lines)
