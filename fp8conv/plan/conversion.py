"""What a command wants written, before that is divided among files."""

from typing import Literal

from msgspec import Struct, field

from fp8conv.dialects.base import Dialect, Json
from fp8conv.manifest.version1 import FitRecord
from fp8conv.plan.jobs import Job
from fp8conv.plan.side_inputs import SideInputs
from fp8conv.recipes.recipe import Recipe


class Conversion(Struct, kw_only=True):
    operation: Literal["quantize", "dequantize"]
    dialect: Dialect
    jobs: list[Job]
    configs: dict[str, Json]  # By file name.
    recipe: Recipe | None = None
    dtype: str | None = None  # What is dequantized to.
    copies_side_files: bool = True
    tensor_parallel: list[int] | None = None
    notes: list[str] = []
    fit: FitRecord | None = None
    model_device: str | None = None  # Where the model ran, if that gave its scales.
    carried: set[str] = set()  # Tensors of the source that are no weights, and yet live on.
    side_inputs: SideInputs = field(default_factory=SideInputs)
