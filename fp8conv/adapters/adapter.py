"""Opens an adapter's folder, and sorts its tensors by what they are for."""

import re
from collections import defaultdict

from fp8conv.adapters.config import ADAPTER_CONFIG, read_adapter_config
from fp8conv.checkpoint.files import refuse_training_run
from fp8conv.checkpoint.header import FLOATS, Tensor
from fp8conv.checkpoint.source import read_any_header
from fp8conv.errors import InputError
from fp8conv.storage.base import Store

ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
WRAPPED = ".base_layer"  # PEFT adds this to the name of a module that it wraps.
_PREFIX = "base_model.model."
_OWN = re.compile(
    r"(?P<module>.+?)\.(?P<kind>lora_[AB]\.weight|lora_B\.bias|lora_embedding_[AB]"
    r"|lora_magnitude_vector|(token_adapter\.)?trainable_tokens_delta)(\.weight)?"
)
_WRAPPERS = re.compile(r"\.(base_layer|token_adapter|modules_to_save)(?=\.)")


class Adapter:
    """Names are those of the model in memory, which may differ from its checkpoint's."""

    def __init__(self, store: Store) -> None:
        self.store, self.listing = store, store.list_files()
        files = self.listing.files
        weights = next((files[name] for name in ADAPTER_WEIGHTS if name in files), None)
        if weights is None or ADAPTER_CONFIG not in files:
            refuse_training_run(store, files)
            raise InputError(
                f"{self} is not a PEFT adapter, which has {ADAPTER_CONFIG} and "
                f"{ADAPTER_WEIGHTS[0]}; pass the folder that save_pretrained wrote"
            )
        self.files = [files[ADAPTER_CONFIG], weights]
        self.config = read_adapter_config(files[ADAPTER_CONFIG])
        self.factors: dict[str, dict[str, Tensor]] = defaultdict(dict)  # By module, then by kind.
        self.token_rows: dict[str, Tensor] = {}  # By module.
        self.saved: dict[str, Tensor] = {}  # Whole tensors, by the name of the one they replace.
        tensors = read_any_header(weights).tensors
        if not tensors:
            raise InputError(
                f"{weights} has no tensors, as happens when sharded training saves without "
                "gathering them; save the adapter again"
            )
        for tensor in tensors:
            self._sort(tensor)

    def __str__(self) -> str:
        return self.store.describe()

    def _sort(self, tensor: Tensor) -> None:
        name = tensor.name.removeprefix(_PREFIX)
        match = _OWN.fullmatch(name)
        if match is None:
            if ".original_module." not in name:  # That is the base's own, beside a trained copy.
                self.saved[_WRAPPERS.sub("", name)] = tensor
        elif tensor.dtype not in FLOATS or not all(tensor.shape):
            raise InputError(
                f"{tensor.name} in {self} is {tensor.dtype} {list(tensor.shape)}, but must hold "
                "values in bf16, f16 or f32; save the adapter again"
            )
        elif match["kind"].endswith("trainable_tokens_delta"):
            self.token_rows[match["module"].removesuffix(WRAPPED)] = tensor
        else:
            self.factors[match["module"]][match["kind"]] = tensor
