"""Checkpoint dialects: how each is written and read back, and what its loaders take."""

from fp8conv.targets.base import Target
from fp8conv.targets.comfyui import ComfyUi
from fp8conv.targets.compressed_tensors import CompressedTensors
from fp8conv.targets.deepseek import DeepSeek
from fp8conv.targets.diffusers import Diffusers
from fp8conv.targets.raw import Raw

TARGETS: dict[str, Target] = {
    target.name: target
    for target in (CompressedTensors(), DeepSeek(), ComfyUi(), Diffusers(), Raw())
}
