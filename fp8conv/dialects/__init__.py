"""A dialect is one convention for naming quantized tensors and describing them in a config.

To add one, write its class and list it here. One that is only another label needs a row in
labels.py.
"""

from fp8conv.dialects.base import Dialect, Target
from fp8conv.dialects.comfyui import ComfyUi
from fp8conv.dialects.compressed_tensors import CompressedTensors
from fp8conv.dialects.deepseek import DeepSeek
from fp8conv.dialects.diffusers import Diffusers
from fp8conv.dialects.gpt_oss import GptOss
from fp8conv.dialects.labels import Labelled
from fp8conv.dialects.libraries import Quanto, Sdnq, Torchao
from fp8conv.dialects.mistral import Mistral
from fp8conv.dialects.modelopt import ModelOpt
from fp8conv.dialects.quark import Quark
from fp8conv.dialects.raw import RAW

DIALECTS: tuple[Dialect, ...] = (
    CompressedTensors(),
    Mistral(),
    DeepSeek(),
    ModelOpt(),
    GptOss(),
    Quark(),
    Labelled(),
    Torchao(),
    Quanto(),
    Sdnq(),
    ComfyUi(),
    Diffusers(),
    RAW,
)
TARGETS = {dialect.name: dialect for dialect in DIALECTS if isinstance(dialect, Target)}
