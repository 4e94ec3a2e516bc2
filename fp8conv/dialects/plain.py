"""Checkpoints that declare no quantization."""

from fp8conv.checkpoint.source import Checkpoint
from fp8conv.dialects.base import Declaration, Dialect, Json

# What all the dialects call a weight's scales.
SCALE_LEAVES = ("weight_scale", "weight_scale_inv", "scale_weight", "scale", "scales")


class Plain(Dialect):
    name = "unquantized"

    def read(self, checkpoint: Checkpoint, quantization: Json) -> Declaration:
        return Declaration(
            dialect=self, label=self.name, layer=lambda module: None, scale_leaves=SCALE_LEAVES
        )

    def shard_stem(self, source: Checkpoint) -> str:
        return "diffusion_pytorch_model" if source.diffusers_class else "model"


PLAIN = Plain()
