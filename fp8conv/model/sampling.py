"""Lets a model write its own text, for when the user gives none."""

import math
import os

import torch

from fp8conv.errors import InputError
from fp8conv.model.layered import OUTSIDE, LayeredModel
from fp8conv.model.libraries import transformers
from fp8conv.model.tokens import Window

WIDTH = 256
MAX_SEQUENCES_AT_ONCE = 128


def sample_windows(model: LayeredModel, count: int, seed: int) -> list[Window]:
    """It needs the whole model in memory, since each token must pass all blocks before the next."""
    config = model.model.config.get_text_config()
    starts = [getattr(config, name, None) for name in ("bos_token_id", "eos_token_id")]
    start = next((token for token in starts if token is not None), None)
    if not model.model.can_generate() or model.model.config.is_encoder_decoder or start is None:
        raise InputError(f"{model.checkpoint} cannot write its own text; give it some with --text")
    if 1.5 * sum(map(model.bytes_of, [OUTSIDE, *model.blocks])) > _free_memory(model.device):
        raise InputError(
            f"{model.checkpoint} is too large to write its own text on {model.device}; give it "
            "some with --text"
        )

    for block in [OUTSIDE, *model.blocks]:
        model.hold(block, model.load(block))
    first_token = start[0] if isinstance(start, list) else start
    width = min(WIDTH, count, getattr(config, "max_position_embeddings", None) or WIDTH)
    # These settings replace the model's, so that no sequence ends early or loses its rare tokens.
    model.model.generation_config = transformers.GenerationConfig(
        do_sample=True, top_k=0, max_new_tokens=width - 1, use_cache=True
    )
    windows: list[Window] = []
    with torch.random.fork_rng([model.device] if model.device.type == "cuda" else []):
        torch.manual_seed(seed)
        while (left := math.ceil(count / width) - len(windows)) > 0:
            rows = min(left, MAX_SEQUENCES_AT_ONCE)
            tokens = torch.full((rows, 1), first_token, device=model.device)
            windows += model.model.generate(tokens, attention_mask=torch.ones_like(tokens)).tolist()
    for block in [*model.blocks, OUTSIDE]:
        model.release(block)
    del windows[-1][count - width * (len(windows) - 1) :]
    return windows


def _free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // 2
