"""Lets a model write its own text, for when the user gives none."""

import math
import os

import torch
import transformers

from fp8conv.errors import InputError
from fp8conv.model.layered import OUTSIDE, LayeredModel
from fp8conv.model.tokens import Window

WIDTH = 256
MAX_SEQUENCES_AT_ONCE = {"cuda": 512, "cpu": 128}


def require_can_sample(model: LayeredModel) -> None:
    """It needs the whole model in memory, since each token must pass all blocks before the next."""
    is_causal = model.model.can_generate() and not model.model.config.is_encoder_decoder
    if not is_causal or _first_token(model) is None:
        raise InputError(f"{model.checkpoint} cannot write its own text; give it some with --text")
    if 1.5 * _size(model) > _free_and_total_memory(model.device)[0]:
        raise InputError(
            f"{model.checkpoint} is too large to write its own text on {model.device}; give it "
            "some with --text"
        )


def _first_token(model: LayeredModel) -> int | None:
    config = model.model.config.get_text_config()
    starts = [getattr(config, name, None) for name in ("bos_token_id", "eos_token_id")]
    start = next((token for token in starts if token is not None), None)
    return start[0] if isinstance(start, list) else start


def _size(model: LayeredModel) -> int:
    return sum(map(model.bytes_of, [OUTSIDE, *model.blocks]))


def _sequences_at_once(model: LayeredModel) -> int:
    """Their KV cache may take a third of the memory beside the model. What is free is not asked, as
    the text would then depend on what else is running."""
    settings = model.family.settings
    heads = settings.number("num_attention_heads") or 1
    kv_share = (settings.number("num_key_value_heads") or heads) / heads
    per_token = 2 * len(model.blocks) * (settings.number("hidden_size") or 4096) * kv_share
    room = (_free_and_total_memory(model.device)[1] - _size(model)) / 3
    fitting = int(room / (WIDTH * per_token * model.model.dtype.itemsize))
    return max(1, min(fitting, MAX_SEQUENCES_AT_ONCE[model.device.type]))


def sample_windows(model: LayeredModel, count: int, seed: int) -> list[Window]:
    require_can_sample(model)
    config, first_token = model.model.config.get_text_config(), _first_token(model) or 0
    for block in [OUTSIDE, *model.blocks]:
        model.hold(block, model.load(block))
    width = min(WIDTH, count, getattr(config, "max_position_embeddings", None) or WIDTH)
    # These settings replace the model's, so that no sequence ends early or loses its rare tokens.
    model.model.generation_config = transformers.GenerationConfig(
        do_sample=True, top_k=0, max_new_tokens=width - 1, use_cache=True
    )
    windows: list[Window] = []
    with torch.random.fork_rng([model.device] if model.device.type == "cuda" else []):
        torch.manual_seed(seed)
        while (left := math.ceil(count / width) - len(windows)) > 0:
            rows = min(left, _sequences_at_once(model))
            tokens = torch.full((rows, 1), first_token, device=model.device)
            windows += model.model.generate(tokens, attention_mask=torch.ones_like(tokens)).tolist()
    for block in [*model.blocks, OUTSIDE]:
        model.release(block)
    del windows[-1][count - width * (len(windows) - 1) :]
    return windows


def _free_and_total_memory(device: torch.device) -> tuple[int, int]:
    """On the host, half of the memory counts as ours."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)
    half = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // 2
    return half, half
