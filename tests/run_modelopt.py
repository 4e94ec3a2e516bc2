"""Runs NVIDIA's ModelOpt as an oracle: run_modelopt.py SOURCE OUT CONFIG [SOURCE OUT CONFIG]...

It has a process of its own because importing it patches transformers. Beside each export it
writes OUT.pt, which has what ModelOpt's own reader gives for each NVFP4 weight.
"""

import copy
import sys
from pathlib import Path

import modelopt.torch.quantization as mtq
import torch
import transformers
from checkpoints import load
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.quantization.qtensor import NVFP4QTensor
from tiny_models import token_rows


def export(source, out, name):
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    config = copy.deepcopy(getattr(mtq, name))
    export_hf_checkpoint(mtq.quantize(model, config, lambda m: m(token_rows())), export_dir=out)


def decoded(tensors):
    for name in (name.removesuffix("_scale_2") for name in tensors if name.endswith("_scale_2")):
        rows, words = tensors[name].shape
        packed = NVFP4QTensor((rows, 2 * words), torch.float32, tensors[name])
        scales = {"scale": tensors[f"{name}_scale"], "double_scale": tensors[f"{name}_scale_2"]}
        yield name, packed.dequantize(block_sizes={-1: 16}, **scales)


if __name__ == "__main__":
    for start in range(1, len(sys.argv), 3):
        source, out, name = sys.argv[start : start + 3]
        export(source, out, name)
        torch.save(dict(decoded(load(Path(out)))), Path(out).with_suffix(".pt"))
