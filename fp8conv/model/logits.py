"""Runs a checkpoint and its source on the same text, and compares their predictions."""

import math
import os
from importlib.util import find_spec
from pathlib import Path

import torch

from fp8conv.architectures.experts import is_expert
from fp8conv.checkpoint.source import Checkpoint
from fp8conv.dialects.reading import Contents, read_contents
from fp8conv.errors import CheckError, first_line, missing_extra, some
from fp8conv.formats.format import BLOCK
from fp8conv.model.loading import (
    as_folder,
    batches,
    forward,
    load_model,
    model_dtype,
    read_text,
    running,
    torch_device,
)
from fp8conv.model.results import Logits

MAX_TOKENS = 4096


def needs_decoding(contents: Contents) -> bool:
    """Whether transformers would fail on, or misread, a checkpoint that is right."""
    dialect = contents.declaration.label
    if dialect == "compressed-tensors" and not find_spec("compressed_tensors"):
        raise missing_extra("loading compressed-tensors", "transformers")
    for weight in contents.weights.values():
        if weight.encoding:
            block = weight.encoding.format.group == BLOCK
            ragged = block and any(size % 128 for size in weight.shape)
            if (
                ragged
                or is_expert(weight.name)
                or not (dialect == "compressed-tensors" or (dialect == "fp8" and block))
            ):
                return True
    return False


def compare_logits(
    checkpoint: Checkpoint,
    contents: Contents,
    source: Checkpoint,
    text: str | os.PathLike[str] | None,
    device: str,
) -> tuple[Logits, str]:
    """The figures, and how the checkpoint was loaded. Raises `CheckError` if it does not load."""
    content, device = (
        read_text(text or Path(__file__).with_name("sample.txt")),
        torch_device(device),
    )
    dtype = model_dtype(source, device)
    with as_folder(source, read_contents(source).quantized) as folder, running(source):
        model, sound = load_model(folder, device, dtype)
        work = batches(folder, model, content, MAX_TOKENS)
        expected = [forward(model, inputs).logits[0].cpu()[wanted >= 0] for inputs, wanted in work]
        del model

    # On a GPU, transformers would fetch a kernel for this dialect.
    decoded = needs_decoding(contents) or (device != "cpu" and contents.declaration.label == "fp8")
    # compressed-tensors decodes MXFP8 to bf16, whatever the model's dtype.
    mx = any(w.encoding and w.encoding.format.is_mxfp8 for w in contents.weights.values())
    with as_folder(checkpoint, decoded) as folder, running(checkpoint):
        try:
            model, loading = load_model(
                folder, device, torch.bfloat16 if mx and not decoded else dtype
            )
            found = [forward(model, inputs).logits[0].cpu()[wanted >= 0] for inputs, wanted in work]
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise CheckError(f"does not run in transformers: {first_line(error)}") from error
    if missing := {*loading["missing_keys"]} - {*sound["missing_keys"]}:
        raise CheckError(f"loads in transformers without {some(sorted(missing))}")

    totals, count = torch.zeros(4, dtype=torch.float64), 0
    for ours, theirs, (_, wanted) in zip(found, expected, work, strict=True):
        q, p, tokens = (
            ours.float().log_softmax(-1),
            theirs.float().log_softmax(-1),
            wanted[wanted >= 0, None],
        )
        divergence = torch.where(p > -math.inf, p.exp() * (p - q), 0)
        figures = (
            divergence,
            q.argmax(-1) == p.argmax(-1),
            -q.gather(1, tokens),
            -p.gather(1, tokens),
        )
        totals += torch.stack([figure.sum().double() for figure in figures])
        count += len(tokens)
    means = totals / count
    kl, top1, perplexity, source_perplexity = *means[:2].tolist(), *means[2:].exp().tolist()
    how = "dequantized first" if decoded else "as transformers loads it"
    return Logits(count, kl, top1, perplexity, source_perplexity), how
