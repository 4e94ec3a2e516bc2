"""Makes 8-bit checkpoints with other tools' own libraries: run_producers.py FOLDER TOKENIZER.

It has a process of its own because importing them patches transformers. Beside each checkpoint
NAME it writes NAME.pt, which has what the tool's own reader gives for each quantized weight.
"""

import gc
import sys
from pathlib import Path

import bitsandbytes
import sdnq
import torch
import torchao.quantization as ao
import transformers
from auto_round import AutoRound
from auto_round.utils.device import CpuInfo
from auto_round_extension.torch.qlinear_torch_zp import QuantLinear
from checkpoints import load
from optimum.quanto import QuantizedModelForCausalLM
from safetensors.torch import save_file
from tiny_models import save_tiny
from torchao.prototype.mx_formats import MXDynamicActivationMXWeightConfig
from torchao.prototype.safetensors.safetensors_support import flatten_tensor_state_dict

gc.freeze()  # AutoRound keeps searching for garbage, which is slow among the libraries' objects.
FOLDER = Path(sys.argv[1])
DENSE = save_tiny("Qwen3ForCausalLM", FOLDER / "dense")
EXPERTS = save_tiny("Qwen3MoeForCausalLM", FOLDER / "experts", save_original_format=False)


def loaded(config=None, source=DENSE):
    options = {"quantization_config": config, "device_map": "cpu"}
    return transformers.AutoModelForCausalLM.from_pretrained(source, **options)


def keep(name, model, decode):
    modules = {n: m for n, m in model.named_modules() if n.endswith("_proj")}
    torch.save(
        {f"{n}.weight": decode(m).float() for n, m in modules.items()}, FOLDER / f"{name}.pt"
    )


def through_transformers(name, config, decode):
    model = loaded(config)
    model.save_pretrained(FOLDER / name)
    keep(name, model, decode)


def with_torchao():
    configs = {
        "torchao-fp8": ao.Float8WeightOnlyConfig(),
        "torchao-fp8-tensor": ao.Float8WeightOnlyConfig(granularity=ao.PerTensor()),
        "torchao-int8": ao.Int8DynamicActivationInt8WeightConfig(version=2),
        "torchao-int8-groups": ao.Int8WeightOnlyConfig(granularity=ao.PerGroup(32), version=2),
        "torchao-intx": ao.IntxWeightOnlyConfig(),
        "torchao-mxfp8": MXDynamicActivationMXWeightConfig(),
    }
    for name, config in configs.items():
        config = transformers.TorchAoConfig(config)
        through_transformers(name, config, lambda m: m.weight.dequantize())
    stacks = ao.FqnToConfig({r"re:.*experts\.(gate_up|down)_proj": ao.Float8WeightOnlyConfig()})
    model = loaded(source=EXPERTS)
    ao.quantize_(model, stacks, filter_fn=None)
    model.config.quantization_config = transformers.TorchAoConfig(stacks)
    state = model.state_dict()
    save_flattened(state, model.config, FOLDER / "torchao-experts")
    decoded = {n: x.dequantize(torch.float32) for n, x in state.items() if ".experts." in n}
    torch.save(decoded, FOLDER / "torchao-experts.pt")


def save_flattened(state, config, folder):
    config.save_pretrained(folder)
    tensors, metadata = flatten_tensor_state_dict(state)
    save_file(tensors, folder / "model.safetensors", metadata)


def with_bitsandbytes():
    def decode(module):
        return bitsandbytes.functional.int8_vectorwise_dequant(
            module.weight.data, module.weight.SCB
        )

    through_transformers("bitsandbytes", transformers.BitsAndBytesConfig(load_in_8bit=True), decode)


def with_quanto():
    for kind in ("qint8", "qfloat8"):
        model = QuantizedModelForCausalLM.quantize(loaded(), weights=kind, exclude="lm_head")
        model.save_pretrained(FOLDER / f"quanto-{kind}")
        keep(f"quanto-{kind}", model, lambda module: module.weight.dequantize())


def with_sdnq():
    def decode(module):
        options = {"skip_quantized_matmul": module.sdnq_dequantizer.use_quantized_matmul}
        return module.sdnq_dequantizer(module.weight, module.scale, **options)

    for name, options in {
        "sdnq-fp8": {"weights_dtype": "float8_e4m3fn"},
        "sdnq-groups": {"group_size": 32},
        "sdnq-transposed": {"use_quantized_matmul": True},
    }.items():
        through_transformers(name, sdnq.SDNQConfig(**options), decode)


def with_auto_round():
    CpuInfo.bf16 = True  # On a CPU without such instructions, it would save float32.
    tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[2])
    for name, scheme, format in [
        ("gptq", "W8A16", "auto_gptq"),
        ("auto-round-int8", "W8A16", "auto_round"),
        ("auto-round-mxfp8", "MXFP8", "auto_round"),
        ("auto-round-blocks", "FP8_BLOCK", "auto_round"),
    ]:
        rounder = AutoRound(loaded(), tokenizer, scheme=scheme, iters=0, disable_opt_rtn=True)
        rounder.quantize_and_save(str(FOLDER / "written"), format=format)
        (written,) = (FOLDER / "written").iterdir()
        written.rename(FOLDER / name)
    torch.save(dict(decoded_gptq(load(FOLDER / "gptq"))), FOLDER / "gptq.pt")


def decoded_gptq(tensors):
    for module in (name.removesuffix(".qweight") for name in tensors if name.endswith(".qweight")):
        words, rows = tensors[f"{module}.qweight"].shape
        layer = QuantLinear(8, 128, 4 * words, rows, bias=False)
        for part in ("qweight", "qzeros", "scales"):
            setattr(layer, part, tensors[f"{module}.{part}"])
        yield f"{module}.weight", layer(torch.eye(4 * words)).T.float()


def with_modelopt():
    from run_modelopt import export  # It comes last, as importing it changes how models load.

    export(
        save_tiny("Llama4ForCausalLM", FOLDER / "llama4"), FOLDER / "modelopt", "FP8_DEFAULT_CFG"
    )


for produce in (with_torchao, with_bitsandbytes, with_quanto, with_sdnq, with_auto_round):
    produce()
with_modelopt()
