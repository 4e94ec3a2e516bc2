"""What the dialects for serving engines and transformers have in common."""

from abc import abstractmethod

from msgspec.structs import replace

from fp8conv.architectures.experts import is_expert, parse_single
from fp8conv.architectures.names import is_latent_kv_projection
from fp8conv.checkpoint.files import CONFIG
from fp8conv.checkpoint.source import Checkpoint
from fp8conv.dialects.base import Json, Layers, Target, activations_of
from fp8conv.dialects.config import (
    EXPERT_DTYPE,
    QUANTIZATION_CONFIG,
    TRANSFORMERS_WEIGHTS,
    with_dtype,
)
from fp8conv.errors import InputError
from fp8conv.formats.format import ALL, Format, Size
from fp8conv.formats.types import E2M1
from fp8conv.recipes.recipe import LayerScheme

_ALTERNATIVES = "-r comfyui-fp8 (for ComfyUI) or --target raw (for your own kernels)"
_NOT_FOR_TRANSFORMERS = (
    "transformers would replace these quantized experts with random ones. vLLM and SGLang load "
    "them; for transformers, run fp8conv dequantize"
)
_LOSES_SCALES = (
    "transformers would split or merge some quantized layers, and lose their scales. vLLM and "
    "SGLang load them; for transformers, run fp8conv dequantize"
)


class EngineTarget(Target):
    for_engines = True
    note_on_refusal = "vLLM and SGLang load this output; for transformers, dequantize."

    @abstractmethod
    def quantization_config(self, layers: Layers) -> Json: ...

    def require_loadable(self, source: Checkpoint, single_file: bool) -> None:
        if source.diffusers_class:
            raise InputError(
                f"{source} is a diffusers model, and diffusers does not read target {self.name}; "
                "use -r diffusers-fp8 or -r diffusers-mxfp8, with a destination that ends in "
                ".safetensors"
            )
        if source.config is None:
            raise InputError(
                f"{source} has no config.json, which target {self.name} needs; pass the model's "
                f"folder, or choose {_ALTERNATIVES}"
            )
        if single_file:
            raise InputError(
                f"target {self.name} writes a folder; give one as the destination or, for one "
                f"file, choose {_ALTERNATIVES}"
            )

    def unsupported_shape_reason(self, module: str, format: Format, size: Size) -> str | None:
        """Engines need whole groups."""
        group = format.group
        if group.cols != ALL and size.cols % group.cols:
            return f"its input width is not a multiple of {group.cols}"
        if group.rows != ALL and size.rows % group.rows:
            # transformers divides the rows by the number of groups to get a group's height. It
            # objects to a remainder, and otherwise silently uses the wrong height.
            groups_down = format.grid(*size).rows
            is_misread = groups_down > 1 and size.rows % groups_down == 0
            if is_misread or not is_latent_kv_projection(module):
                return f"its output width is not a multiple of {group.rows}"
        return None

    def configs(self, config: Json, layers: Layers) -> dict[str, Json]:
        config = dict(config)
        if refusal := self.refusal_for_transformers(layers):
            # This is no file's name, so transformers raises an error that quotes it.
            config[TRANSFORMERS_WEIGHTS] = refusal
        if layers.family.needs_expert_dtype:
            config[EXPERT_DTYPE] = self.expert_dtype(layers)
        if self._must_become_bf16(layers):
            config = with_dtype(config, "bfloat16") | {"dtype": "bfloat16"}
        config[QUANTIZATION_CONFIG] = self.quantization_config(with_engines_names(layers))
        return {CONFIG: config}

    def notes(self, layers: Layers) -> list[str]:
        notes = []
        if self.refusal_for_transformers(layers):
            notes.append(self.note_on_refusal)
        if any(activations_of(s) != s.activations for s in layers.quantized):
            notes.append("The NVFP4 layers are weight-only, as W4A4 needs activations: static.")
        if name := self._must_become_bf16(layers):
            notes.append(f"The config's dtype is now bfloat16, as loaders run {name} in no other.")
        return notes

    def _must_become_bf16(self, layers: Layers) -> str | None:
        """The name of a format for whose sake the model's dtype must change."""
        if layers.dtype == "BF16":
            return None
        if any(scheme.format.is_mxfp8 for scheme in layers.quantized):
            return "MXFP8"
        has_fp4 = any(scheme.format.element == E2M1 for scheme in layers.quantized)
        return "FP4" if has_fp4 and not self.refusal_for_transformers(layers) else None

    def refusal_for_transformers(self, layers: Layers) -> str | None:
        """If transformers would load the output wrongly, the error that it must raise instead."""
        modules = (module for modules in layers.quantized.values() for module in modules)
        if any(map(layers.family.is_split_on_loading, modules)):
            return _LOSES_SCALES
        if layers.family.stays_stacked and expert_schemes(layers):
            return _NOT_FOR_TRANSFORMERS
        return _NOT_FOR_TRANSFORMERS if self.transformers_loses_experts(layers) else None

    def transformers_loses_experts(self, layers: Layers) -> bool:
        """Whether transformers would skip the experts' weights, with no more than a warning."""
        family = layers.family
        return (family.always_split or family.never_split) and has_single_experts(layers)

    def expert_dtype(self, layers: Layers) -> str:
        """Never plain fp4, by which vLLM knows DeepSeek's own layout and renames scales."""
        formats = [scheme.format for scheme in expert_schemes(layers)]
        if not formats:
            return layers.dtype.lower()
        if formats[0].element == E2M1:
            return "nvfp4" if formats[0].is_nvfp4 else "mxfp4"
        return "int8" if formats[0].element.is_integer else "fp8"


def with_engines_names(layers: Layers) -> Layers:
    add = layers.family.with_engines_names
    quantized = {scheme: add(modules) for scheme, modules in layers.quantized.items()}
    return replace(layers, quantized=quantized, kept=add(layers.kept), moved=add(layers.moved))


def has_single_experts(layers: Layers) -> bool:
    lists = [layers.kept, *layers.quantized.values()]
    return any(parse_single(f"{module}.weight") for modules in lists for module in modules)


def expert_schemes(layers: Layers) -> list[LayerScheme]:
    return [scheme for scheme, modules in layers.quantized.items() if any(map(is_expert, modules))]
