"""Checkpoints that declare no quantization."""

from fp8conv.checkpoint.files import DIFFUSERS_STEM
from fp8conv.checkpoint.source import Checkpoint
from fp8conv.dialects.base import Declaration, Dialect, Json
from fp8conv.dialects.scale_shapes import SCALE_LEAVES, ScaleShapes


class Plain(Dialect):
    name = "unquantized"

    def read(self, checkpoint: Checkpoint, quantization: Json) -> Declaration:
        layer = ScaleShapes(checkpoint.tensors).layer
        return Declaration(dialect=self, label=self.name, layer=layer, scale_leaves=SCALE_LEAVES)

    def shard_stem(self, source: Checkpoint) -> str:
        return DIFFUSERS_STEM if source.diffusers_class else super().shard_stem(source)


PLAIN = Plain()
