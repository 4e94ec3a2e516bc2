"""--report: one self-contained HTML page about a conversion or a verification."""

import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import jinja2
from msgspec import Struct

from fp8conv.architectures.names import fold
from fp8conv.commands.inspect import describe_entries, fold_rows
from fp8conv.commands.results import Described, Summary, Verdict, keep_rules, ranked
from fp8conv.errors import InputError, MachineError, size_text
from fp8conv.storage.locate import PathOrUrl, is_within, local_path

MAX_COLUMNS, MAX_ROWS, MAX_MAPS = 96, 60, 8
SHADES = 8
_LAYERED = re.compile(r"(?:(?P<stack>.*?)\.)??(?P<layer>\d{1,9})\.(?P<part>.*)", re.DOTALL)


class Cell(Struct):
    """The worst of the tensors that fall in one place of a map."""

    name: str
    sqnr: float
    count: int = 1


class _Member(NamedTuple):
    layer: int
    part: str
    cell: Cell


class HeatMap(Struct):
    title: str
    columns: list[str]
    rows: dict[str, list[Cell | None]]


def _path(report: str) -> Path:
    path = local_path(report)
    if path is None or path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise InputError(f"--report {report} must name a local file that ends in .html")
    return Path(os.path.realpath(path))


def require_writable(report: str, checkpoints: Iterable[PathOrUrl | None]) -> None:
    """Checked before the work, so that none is lost."""
    path = _path(report)
    for checkpoint in filter(None, checkpoints):
        folder = local_path(checkpoint)
        if folder and is_within(path, folder):
            raise InputError(
                f"--report {report} lies inside the checkpoint {checkpoint}; put it beside"
            )
    if not os.access(path.parent, os.W_OK):
        raise InputError(f"--report {report}: its folder is missing or not writable; create it")
    if path.exists() and not _is_report_or_empty(path):
        raise InputError(f"--report {report} exists and is not a report; choose another name")


def _is_report_or_empty(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        start = file.read(1024)
        return not start or b"<title>fp8conv: " in start
    return False


def _decibels(error: float) -> float:
    return -20 * math.log10(max(error, 1e-15))


def heat_maps(tensors: dict[str, Described]) -> list[HeatMap]:
    errors = {name: tensor.error.sqnr for name, tensor in tensors.items() if tensor.error}
    return _maps({name: math.inf if sqnr is None else sqnr for name, sqnr in errors.items()})


def _maps(decibels: dict[str, float]) -> list[HeatMap]:
    """One for each stack of layers. Experts, and the layers of a very deep model, share cells."""
    stacks = defaultdict(list)
    for name, sqnr in decibels.items():
        if match := _LAYERED.fullmatch(name.removesuffix(".weight")):
            member = _Member(int(match["layer"]), fold(match["part"]), Cell(name, sqnr))
            stacks[match["stack"] or "layers"].append(member)
        else:
            stacks["other"].append(_Member(0, fold(name), Cell(name, sqnr)))
    maps = []
    for title, members in sorted(stacks.items(), key=lambda item: -len(item[1]))[:MAX_MAPS]:
        layers = sorted({member.layer for member in members})
        width = math.ceil(len(layers) / MAX_COLUMNS)
        column_of = {layer: i // width for i, layer in enumerate(layers)}
        columns = [str(layer) for layer in layers[::width]]
        rows: dict[str, list[Cell | None]] = {}
        for layer, part, cell in members:
            row = rows.get(part) or rows.setdefault(part, [None] * len(columns))
            if other := row[column_of[layer]]:
                cell = min(cell, other, key=lambda cell: cell.sqnr)
                cell.count = other.count + 1
            row[column_of[layer]] = cell
        worst_first = sorted(rows, key=lambda part: min(cell.sqnr for cell in rows[part] if cell))
        if width > 1:
            title += f", {width} layers to a column"
        if len(rows) > MAX_ROWS:
            title += f", the worst {MAX_ROWS} of {len(rows)} projections"
        maps.append(
            HeatMap(title, columns, {part: rows[part] for part in sorted(worst_first[:MAX_ROWS])})
        )
    return maps


def write_report(result: Summary | Verdict, report: str) -> None:
    tensors = describe_entries(result.tensors) if isinstance(result, Summary) else result.tensors
    worst = ranked(tensors)
    # At least 4 dB of range, or a uniformly good model would look patchy.
    high = math.ceil(worst[-1].sqnr) if worst else 0
    low = min(math.floor(worst[0].sqnr), high - 4) if worst else -4
    sizes = Counter[str]()
    for tensor in tensors.values():
        sizes[tensor.scheme or "kept"] += tensor.size

    def shade(sqnr: float) -> int:
        return min(SHADES - 1, int(max(0, high - sqnr) / (high - low) * SHADES))

    logits = result.logits if isinstance(result, Verdict) else None
    layers = logits.layers if logits else []

    def harm_shade(decibels: float) -> int:
        """The darkest is the worst layer, and each lighter shade has half the squared error."""
        worst_decibels = _decibels(layers[0].error)
        return max(0, SHADES - 1 - int(min(decibels - worst_decibels, 99) / 3))

    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"size": size_text, "number": "{:,}".format}
    page = environment.from_string(Path(__file__).with_suffix(".html").read_text("utf-8")).render(
        summary=result if isinstance(result, Summary) else None,
        verdict=result if isinstance(result, Verdict) else None,
        tensors=tensors,
        maps=heat_maps(tensors),
        shade_of=shade,
        harm_shade=harm_shade,
        logits=logits,
        harm_maps=_maps({layer.name: _decibels(layer.error) for layer in layers}),
        keep_rules=keep_rules(layers),
        worst=worst[:15],
        kept=sorted(
            (row for row in fold_rows(tensors) if not row.scheme), key=lambda row: -row.size
        ),
        sizes=sizes.most_common(),
        total=sum(sizes.values()),
        low=low,
        high=high,
        shades=SHADES,
        exact=math.inf,
    )
    try:
        _path(report).write_text(page, "utf-8", "backslashreplace")
    except OSError as error:
        raise MachineError(f"cannot write {report}: {error.strerror}; the rest is done") from None
