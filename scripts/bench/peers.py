"""The other tools, each as a whole process: peers.py quantize|dequantize SRC DST [SCHEME DEVICE].

They run with their default settings, and with the ignore list that they need to be right. But they
do not search for scales: for 4 bits, llm-compressor 0.16 would then take over ten times as long.
"""

import sys

IGNORE = ["lm_head", "re:.*embed_tokens", "re:.*mlp.gate$"]
NO_SEARCH = "memoryless_minmax"


def quantize(
    source: str, destination: str, scheme: str, device: str, observer: str = NO_SEARCH
) -> None:
    from compressed_tensors.quantization import preset_name_to_scheme
    from llmcompressor import model_free_ptq

    chosen = preset_name_to_scheme("FP8_DYNAMIC" if scheme == "FP8_TENSOR" else scheme, ["Linear"])
    if scheme == "FP8_TENSOR":  # Its preset for this needs calibration.
        chosen.weights = preset_name_to_scheme("FP8", ["Linear"]).weights
    chosen.weights = chosen.weights.model_copy(update={"observer": observer})
    model_free_ptq(source, destination, scheme=chosen, ignore=IGNORE, device=device)


def dequantize(source: str, destination: str) -> None:
    from compressed_tensors.entrypoints import convert

    converter = convert.CompressedTensorsDequantizer(source, ignore=["re:.*norm"])
    convert.convert_checkpoint(source, destination, converter=converter)


if __name__ == "__main__":
    if sys.argv[1] == "quantize":
        quantize(*sys.argv[2:])
    else:
        dequantize(*sys.argv[2:])
