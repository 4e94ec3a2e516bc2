"""How another tool chose its codes, which decides how far they may lie from the source."""

import re

from msgspec import Struct

from fp8conv.checkpoint.source import Checkpoint

_RECIPE = "recipe.yaml"  # llm-compressor writes the steps that it took there.
_MAX_RECIPE_BYTES = 1 << 20
_ADJUSTING = re.compile(
    r"(GPTQ|AutoRound|SparseGPT)Modifier|observer\W+\w*(mse|imatrix)|actorder\W+(weight|static)"
    r"|quant_method\W+(gptq|auto-round)"
)
_RESCALING = re.compile(r"(SmoothQuant|AWQ|LogarithmicEqualization|SpinQuant)Modifier")


class ForeignMethod(Struct):
    """With neither field set, each value was rounded to the nearest code."""

    adjusts: bool = False  # It trades the error of single values for that of a layer's output.
    rescales: str | None = None  # A step that moves factors between tensors, as SmoothQuant does.


def declared_method(checkpoint: Checkpoint) -> ForeignMethod:
    """What a checkpoint without a manifest says of its own making."""
    file, text = checkpoint.files.get(_RECIPE), ""
    if file and file.size <= _MAX_RECIPE_BYTES:
        text = file.read().decode(errors="replace")
    text += str((checkpoint.config or {}).get("quantization_config"))
    rescaling = _RESCALING.search(text)
    return ForeignMethod(adjusts=bool(_ADJUSTING.search(text)), rescales=rescaling and rescaling[1])
