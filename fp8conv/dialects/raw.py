"""Any scheme at any shape, described by the manifest, for people who feed their own kernels.

Stock loaders must fail on it instead of loading noise. Its shards are not named model*, which stops
transformers, and its config has a method of its own, which stops vLLM.
"""

from fp8conv.checkpoint.files import CONFIG
from fp8conv.checkpoint.source import Checkpoint
from fp8conv.checkpoint.weights import module_of, sibling
from fp8conv.dialects.base import (
    NVFP4_ACTIVATIONS,
    ONE_FP8_SCALE,
    Declaration,
    DeclaredLayer,
    Json,
    Layers,
    Target,
    quant_method,
)
from fp8conv.dialects.config import QUANTIZATION_CONFIG
from fp8conv.dialects.kv_scales import is_kv_scale
from fp8conv.errors import InputError
from fp8conv.manifest.files import read_manifest
from fp8conv.manifest.recipes import recorded_scheme
from fp8conv.manifest.version1 import Entry
from fp8conv.recipes.recipe import LayerScheme
from fp8conv.recipes.scheme import Scheme

COLUMNWISE_SUFFIX = "_columnwise"
_METHOD = "fp8conv"


class Raw(Target):
    name = "raw"
    metadata = (*Target.metadata, (_METHOD, "raw"))
    metadata_keys = (_METHOD,)
    kv_scales = ("tensor", "head")
    takes_any_tensor = True

    def read(self, checkpoint: Checkpoint, quantization: Json) -> Declaration | None:
        if quant_method(quantization) != _METHOD and _METHOD not in checkpoint.metadata:
            return None
        if checkpoint.manifest_file is None:
            raise InputError("raw output cannot be read without its manifest; put that beside it")
        manifest = read_manifest(checkpoint.manifest_file)
        recipe = manifest.recipe
        schemes = {label: recorded_scheme(record) for label, record in manifest.schemes.items()}
        layers = {
            module_of(name): _declared(name, entry, schemes[entry.scheme])
            for name, entry in manifest.tensors.items()
            if entry.scheme
        }
        scales_alone = recipe is not None and recipe.output == "scales"
        return Declaration(
            dialect=self,
            label=self.name,
            layer=layers.get,
            scales_alone=scales_alone,
            kv_cache=ONE_FP8_SCALE if any(map(is_kv_scale, checkpoint.tensors.values())) else None,
        )

    def shard_stem(self, source: Checkpoint) -> str:
        return _METHOD

    def unsupported_reason(self, scheme: LayerScheme, for_experts: bool) -> str | None:
        if scheme.smoothing and (scheme.format.transposed or scheme.also_columnwise):
            return "smoothing is not supported together with column-wise MX"
        return None

    def configs(self, config: Json, layers: Layers) -> dict[str, Json]:
        return {CONFIG: config | {QUANTIZATION_CONFIG: {"quant_method": _METHOD}}}


def _declared(name: str, entry: Entry, scheme: Scheme) -> DeclaredLayer:
    """No engine runs this dialect, so only stored scales say how inputs are rounded."""
    static = sibling(name, "input_scale") in entry.stored
    inputs = (
        NVFP4_ACTIVATIONS if scheme.dtype == "e2m1" else Scheme(dtype=scheme.dtype, group="tensor")
    )
    return DeclaredLayer(
        format=scheme.format,
        activations=inputs if static else None,
        static=static,
        shape=entry.shape,
        smoothed=scheme.smoothing is not None,
        also_columnwise=scheme.also_columnwise,
    )


RAW = Raw()
