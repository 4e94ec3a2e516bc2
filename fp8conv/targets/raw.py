"""Any scheme at any shape, described by the manifest, for people who feed their own kernels."""

from typing import Any

from fp8conv.checkpoint.manifest import Manifest
from fp8conv.checkpoint.weights import module_of
from fp8conv.recipe import Activations, Static
from fp8conv.scheme import Scheme
from fp8conv.targets.base import Declared, Dialect, Layers, Target

METHOD = "fp8conv"
TWIN_SUFFIX = "_columnwise"


class Raw(Target):
    # So that stock loaders fail instead of loading noise, the shards are not named model*, which
    # stops transformers, and the config has a method of its own, which stops vLLM.
    name = "raw"
    stem = METHOD
    metadata = (*Target.metadata, (METHOD, "raw"))

    def refusal(self, scheme: Scheme, activations: Activations, experts: bool) -> str | None:
        if scheme.smoothing and (scheme.column_major or scheme.also_columnwise):
            return "smoothing or column-wise MX, not both"
        return None

    def config(self, layers: Layers) -> dict[str, Any]:
        return {"quant_method": METHOD}


def read(manifest: Manifest) -> Dialect:
    static = manifest.recipe is not None and isinstance(manifest.recipe.activations, Static)
    layers = {
        module_of(name): Declared(
            manifest.schemes[entry.scheme],
            static=static and not name.endswith(TWIN_SUFFIX),
            shape=entry.shape,
        )
        for name, entry in manifest.tensors.items()
        if entry.scheme
    }
    alone = manifest.recipe is not None and manifest.recipe.output == "scales"
    return Dialect(Raw.name, layers.get, scales_alone=alone)
