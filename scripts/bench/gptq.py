"""llm-compressor's GPTQ as a whole process: gptq.py SRC DST IDS.jsonl SCHEME [OBSERVER [STEP]].

STEP is SmoothQuant or AWQ, to go before it. With a DST of -, nothing is saved.
"""

import json
import sys
from pathlib import Path

import torch
import transformers
from compressed_tensors.quantization import preset_name_to_scheme
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import GPTQModifier
from llmcompressor.modifiers.transform import AWQModifier, SmoothQuantModifier

STEPS = {"SmoothQuant": SmoothQuantModifier, "AWQ": AWQModifier}


def main(source: str, out: str, ids: str, preset: str, observer: str = "", step: str = "") -> None:
    scheme = preset_name_to_scheme(preset.replace("FP8A16", "FP8_DYNAMIC"), ["Linear"])
    if preset == "FP8A16":  # It has no preset for FP8 weights alone.
        scheme.input_activations = None
    if observer:
        scheme.weights = scheme.weights.model_copy(update={"observer": observer})
    recipe = [STEPS[step]()] if step else []
    recipe.append(GPTQModifier(config_groups={"all": scheme}, ignore=["lm_head", "re:.*mlp.gate$"]))
    rows = torch.tensor(
        [json.loads(line)["input_ids"] for line in Path(ids).read_text().splitlines()]
    )
    # Its default is one sequence at a time. Short ones are batched here, which only saves time.
    batches = [{"input_ids": each} for each in rows.split(1 if rows.shape[1] > 512 else 32)]
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    data = torch.utils.data.DataLoader(batches, batch_size=None)  # type: ignore[arg-type,var-annotated]
    oneshot(model, recipe=recipe, dataset=data, processor=source)
    if out != "-":
        model.save_pretrained(out)


if __name__ == "__main__":
    main(*sys.argv[1:])
