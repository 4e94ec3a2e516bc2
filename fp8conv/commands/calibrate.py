"""calibrate runs text through a model, and writes a static scale for each layer's input."""

from fp8conv.adapters.source import open_source
from fp8conv.architectures import experts
from fp8conv.checkpoint.header import Output, read_header, write_header
from fp8conv.checkpoint.weights import module_of
from fp8conv.dialects.reading import Contents
from fp8conv.errors import InputError
from fp8conv.formats.types import BYTE_ELEMENTS, Element
from fp8conv.model import importing_torch
from fp8conv.model.results import Calibration
from fp8conv.model.text import TextFiles, TextOptions
from fp8conv.plan.side_inputs import CALIBRATION_PRODUCER
from fp8conv.plan.statistics import Statistics, as_float32, scale_for
from fp8conv.runtime.executor import Progress
from fp8conv.storage.base import WORK_SUFFIX, WritableStore
from fp8conv.storage.locate import SUFFIX, PathOrUrl, Place, locate_destination


def calibrate(
    source: PathOrUrl,
    output: PathOrUrl,
    text: TextFiles = None,
    *,
    adapter: PathOrUrl | None = None,
    tokens: int | None = None,
    seed: int = 0,
    dtype: str = "e4m3",
    device: str = "auto",
    overwrite: bool = False,
    revision: str | None = None,
    progress: Progress | None = None,
) -> Calibration:
    """Write `M.input_scale`: the largest input of module M, over `dtype`'s largest code."""
    element = BYTE_ELEMENTS.get(dtype.lower())
    if element is None:
        raise InputError(f"dtype must be one of {', '.join(BYTE_ELEMENTS)}, not '{dtype}'")
    store, name = locate_destination(output, sync=True)
    if name is None:
        raise InputError(f"the output is one file; end its name in {SUFFIX}")
    _require_replaceable(store, name, overwrite)
    data = TextOptions.checked(text, tokens, seed)
    checkpoint, contents = open_source(source, revision, adapter)
    if Place(store, name).lies_in(Place(checkpoint.store, checkpoint.single_file or "")):
        raise InputError(f"{store.describe(name)} lies inside {checkpoint}; put it beside")

    with importing_torch():
        from fp8conv.model.statistics import measure_statistics

    work_folder = f".{name}{WORK_SUFFIX}"
    with store.claim(work_folder):
        statistics = measure_statistics(checkpoint, contents, data, device, progress)
        scales = _input_scales(contents, statistics, element)
        metadata = {"format": "pt", "producer": CALIBRATION_PRODUCER, "dtype": element.name}
        header = write_header([Output(scale, "F32", (1,)) for scale in scales], metadata)
        store.write(f"{work_folder}/scales.part", header + as_float32(*scales.values()))
        store.sync_file(f"{work_folder}/scales.part")
        store.rename(f"{work_folder}/scales.part", name)
        store.sync_folders()
    unreached = statistics.unreached_experts
    return Calibration(
        store.describe(name), len(scales), statistics.tokens, unreached, statistics.device
    )


def _require_replaceable(store: WritableStore, name: str, overwrite: bool) -> None:
    if not store.occupied(name):
        return
    old = store.file(name) if overwrite else None
    if old is None or read_header(old).metadata.get("producer") != CALIBRATION_PRODUCER:
        raise InputError(
            f"{store.describe(name)} exists; --overwrite replaces only a file that calibrate wrote"
        )


def _input_scales(contents: Contents, statistics: Statistics, element: Element) -> dict[str, float]:
    scales = {}
    for name, weight in contents.weights.items():
        modules = [module_of(name)] if len(weight.shape) == 2 else []
        if experts.is_stack(weight):
            modules = experts.all_single_modules(weight)
        for module in modules:
            scales[f"{module}.input_scale"] = scale_for(
                statistics.input_amax[name], element.largest
            )
    return scales
