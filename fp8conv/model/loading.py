"""Gets a checkpoint and a text into transformers, and runs one through the other."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from fp8conv.checkpoint.side_files import Patterns
from fp8conv.checkpoint.source import Checkpoint
from fp8conv.dialects.reading import read_contents
from fp8conv.errors import Fp8convError, InputError, MachineError, first_line, missing_extra
from fp8conv.output.destination import Destination
from fp8conv.output.writing import Writing
from fp8conv.plan.dequantize import plan_dequantize
from fp8conv.plan.plan import Plan
from fp8conv.runtime.devices import parse_device
from fp8conv.runtime.local import LocalExecutor
from fp8conv.storage.base import require_inside
from fp8conv.storage.hub import HubStore
from fp8conv.storage.local import LocalStore

try:
    import transformers
except ImportError:
    raise missing_extra("running a model", "transformers") from None

WINDOW = 512
MAX_CHARACTERS = 4_000_000


def read_text(path: str | os.PathLike[str]) -> str:
    try:
        with Path(path).open(encoding="utf-8-sig") as file:
            text = file.read(MAX_CHARACTERS)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; check --text") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    if not text.strip():
        raise InputError(f"{path} is empty; give --text a few pages of text")
    return text


def torch_device(device: str) -> str:
    gpus = parse_device(device)
    if gpus and gpus[0] >= torch.cuda.device_count():
        raise MachineError(f"torch has no cuda:{gpus[0]} to run the model on; use --device cpu")
    if gpus is None:
        return "cuda" if torch.cuda.is_available() else "cpu"
    return f"cuda:{gpus[0]}" if gpus else "cpu"


@contextmanager
def as_folder(checkpoint: Checkpoint, decoded: bool) -> Iterator[str]:
    """A local folder with the checkpoint, or with its dequantized form."""
    if checkpoint.config is None:
        raise InputError(
            f"{checkpoint} has no config.json, so it cannot be run; pass a model's folder"
        )
    with tempfile.TemporaryDirectory(prefix="fp8conv-") as scratch:
        if decoded:
            _dequantize(checkpoint, scratch)
        else:
            _gather(checkpoint, scratch)
        yield scratch


def _dequantize(checkpoint: Checkpoint, folder: str) -> None:
    contents = read_contents(checkpoint)
    conversion = plan_dequantize(checkpoint, contents, "bf16")
    plan = Plan(checkpoint, contents, conversion, None, None, Patterns())
    destination = Destination(folder, sync=False)
    Writing(plan, destination, LocalExecutor(), overwrite=False, gate=None, progress=None).run()


def _gather(checkpoint: Checkpoint, folder: str) -> None:
    """Put the checkpoint's files in a folder, without neighbours that transformers would prefer."""
    store, own = checkpoint.store, [file.name for file in checkpoint.own_files()]
    needed = checkpoint.needed_files
    names = sorted({*own, *(needed.names & needed.files.keys())})
    root = store.root if isinstance(store, LocalStore) else None
    if isinstance(store, HubStore):
        root = store.download(names)
    only_file = own[-1] if len(checkpoint.headers) == 1 and checkpoint.index is None else None
    for name in names:
        inside = "model.safetensors" if name == only_file else require_inside(name, str(checkpoint))
        if root:
            Path(folder, inside).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, inside).symlink_to(Path(root, name))
        else:
            LocalStore(folder, sync=False).copy_from(needed.files[name], inside)


def model_dtype(checkpoint: Checkpoint, device: str) -> torch.dtype:
    """Most CPUs are several times faster in float32, which a small model can afford."""
    return torch.float32 if device == "cpu" and checkpoint.size < 4e9 else torch.bfloat16


def load_model(
    folder: str, device: str, dtype: torch.dtype, **options: Any
) -> tuple[Any, dict[str, Any]]:
    """The model, and transformers' account of the loading. Remote code is never run."""
    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    kind = getattr(
        transformers, (config.architectures or [""])[0], transformers.AutoModelForCausalLM
    )
    model, loading = kind.from_pretrained(
        folder, dtype=dtype, device_map=device, output_loading_info=True, **options
    )
    return model.eval(), loading


@contextmanager
def running(checkpoint: Checkpoint) -> Iterator[None]:
    """Report whatever transformers raises for a model that it cannot load or feed with text."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise MachineError(f"{checkpoint} does not fit on the GPU; use --device cpu") from None
    except Fp8convError:
        raise
    except Exception as error:
        raise InputError(
            f"transformers cannot run {checkpoint} on text: {first_line(error)}"
        ) from error


def batches(
    folder: str, model: Any, text: str, most_tokens: int
) -> list[tuple[dict[str, Any], torch.Tensor]]:
    """For each window of the text: the model's inputs, and the token that each position should
    predict, or -1 where it predicts none."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    tokens = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"][:most_tokens]
    if len(tokens) < 8:
        raise InputError("the text is too short, or the model has no tokenizer; give --text more")
    config, made = model.config, []
    width = min(WINDOW, getattr(config, "max_position_embeddings", None) or WINDOW) - 4
    masked = type(model).__name__.endswith("ForMaskedLM")
    opening = tokenizer.cls_token_id if masked else tokenizer.bos_token_id
    for start in range(0, len(tokens) - 4, width):
        window = tokens[start : start + width]
        ids = torch.tensor([window if opening is None else [opening, *window]])
        if config.is_encoder_decoder:  # It continues the first half.
            first, second = ids.chunk(2, dim=1)
            made.append(({"input_ids": first, "labels": second}, second[0]))
        elif masked:
            hidden = torch.arange(ids.shape[1]) % 7 == 3
            inputs = ids.masked_fill(hidden, tokenizer.mask_token_id)
            made.append(({"input_ids": inputs}, ids[0].masked_fill(~hidden, -1)))
        else:
            made.append(({"input_ids": ids}, torch.cat([ids[0, 1:], torch.tensor([-1])])))
    return made


def forward(model: Any, inputs: dict[str, Any]) -> Any:
    with torch.no_grad():
        return model(**{key: value.to(model.device) for key, value in inputs.items()})
