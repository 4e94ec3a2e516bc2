"""`quant_method: mxfp4`, in which gpt-oss is released: stacked MXFP4 experts, and nothing else."""

from msgspec.structs import replace

from fp8conv.architectures.experts import DOWN, GATE_UP
from fp8conv.architectures.families import Family
from fp8conv.architectures.roles import Role
from fp8conv.checkpoint.source import Checkpoint
from fp8conv.dialects.base import Declaration, DeclaredLayer, Json, Layers, is_plain, quant_method
from fp8conv.dialects.engines import EngineTarget
from fp8conv.errors import InputError
from fp8conv.formats.format import MXFP4, Format
from fp8conv.formats.types import Packing
from fp8conv.recipes.recipe import LayerScheme, is_static

_METHOD = "mxfp4"
# The plain model's stacks are [in, out], and these are [out, in].
_FORMAT = replace(MXFP4, packing=Packing(dtype="U8", by_group=True), transposed=True)
_EXPERTS = DeclaredLayer(format=_FORMAT, exact_scale_shape=True)


class GptOss(EngineTarget):
    name = "gpt-oss"
    quantizes = Role.INTERLEAVED_STACK
    packed_suffix = "_blocks"
    scale_leaf = "scales"

    def read(self, checkpoint: Checkpoint, quantization: Json) -> Declaration | None:
        if quant_method(quantization) not in (_METHOD, "gpt_oss_mxfp4"):
            return None
        return Declaration(
            dialect=self,
            label=self.name,
            layer=lambda module: _EXPERTS if module.endswith((GATE_UP, DOWN)) else None,
            scale_leaves=(self.scale_leaf,),
            for_transformers=True,
        )

    def require_loadable(self, source: Checkpoint, single_file: bool) -> None:
        super().require_loadable(source, single_file)
        if not Family(source.config).has_interleaved_experts:
            raise InputError(
                f"target {self.name} is for gpt-oss alone, and {source} is another model; use "
                "--target compressed-tensors"
            )

    def unsupported_reason(self, scheme: LayerScheme, for_experts: bool) -> str | None:
        if not for_experts:
            return "engines quantize only the experts in this dialect"
        if not scheme.format.is_mxfp4 or not is_plain(scheme) or is_static(scheme.activations):
            return "it supports only MXFP4, with linear scales and no static activations"
        return None

    def stored_format(self, scheme: LayerScheme) -> Format:
        return _FORMAT

    def quantization_config(self, layers: Layers) -> Json:
        if layers.kept_stacks:
            raise InputError(
                f"vLLM takes all of gpt-oss's experts for MXFP4, so {layers.kept_stacks[0]}* "
                "cannot be kept; remove the rule that keeps them"
            )
        return {"quant_method": _METHOD, "modules_to_not_convert": layers.kept}
