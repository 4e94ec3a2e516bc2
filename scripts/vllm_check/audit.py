"""Follows each tensor into vLLM's model, whose loader casts, crops and skips without complaint."""

import traceback
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

Weights = Iterator[tuple[str, Tensor]]

WIDE_FLOATS = {torch.bfloat16, torch.float16, torch.float32, torch.float64}
GLOBAL_SCALES = ("weight_global_scale", "weight_scale_2")
KV_SCALES = (".k_scale", ".v_scale", ".q_scale")
SKIPPED = "skipped by vLLM"
INPUT_SCALES = ("input_global_scale", "input_scale")


def storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def explain(error: Exception) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    text = " ".join(str(error).split()) or frame.line or ""
    return f"{type(error).__name__} in {Path(frame.filename).name}:{frame.lineno}: {text[:300]}"


def named_parameters(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Like the module's own, but with each online transform's matrix in place of its holder."""
    for name, parameter in model.named_parameters():
        yield name, next(iter(getattr(parameter, "partitions", {0: parameter}).values()))


def covered(whole: Tensor, views: list[Tensor]) -> int:
    """Count the elements of `whole` that lie in at least one of its `views`."""
    mask = torch.zeros(whole.untyped_storage().nbytes() // whole.element_size(), dtype=torch.bool)
    for view in views:
        mask.as_strided(view.shape, view.stride(), view.storage_offset()).fill_(True)
    return int(mask.sum())


class CopyLog(TorchDispatchMode):
    """Records (source view, destination view) of each copy, keyed by source storage."""

    def __init__(self) -> None:
        super().__init__()
        self.copies: dict[int, list[tuple[Tensor, Tensor]]] = defaultdict(list)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in (torch.ops.aten.copy_.default, torch.ops.aten.fill_.Tensor):
            self.copies[storage(args[1])].append((args[1].detach(), args[0].detach()))
        elif func in (torch.ops.aten.clone.default, torch.ops.aten._to_copy.default):
            self.copies[storage(args[0])].append((args[0].detach(), result.detach()))
        return result


def audit_tensor(name: str, tensor: Tensor, copies: list[tuple[Tensor, Tensor]]) -> str | None:
    """Say why a checkpoint tensor did not arrive in the model whole and unchanged, if so."""
    if not copies:
        return SKIPPED
    if name.endswith(".A_log"):
        return None  # vLLM holds its exponential.
    if name.endswith(".weight_shape"):
        return None  # The shards of a fused layer overwrite one another's, by design.
    for source, target in copies:
        if source.dtype != target.dtype and not {source.dtype, target.dtype} <= WIDE_FLOATS:
            return f"is {source.dtype}, silently cast to {target.dtype}"
        if source.numel() != target.numel():
            return f"shape {list(tensor.shape)} silently broadcast to {list(target.shape)}"
        # vLLM may hold KV-cache scales in the model's dtype; it writes and reads with the same one.
        exact = "scale" in name and not name.endswith(KV_SCALES)
        expected = source if exact else source.to(target.dtype)
        if not torch.equal(expected.double().flatten(), target.double().flatten()):
            return f"loaded values ({target.dtype}) differ from the checkpoint's, or are NaN"
    used = covered(tensor, [source for source, _ in copies])
    if used != tensor.numel():
        return f"shape {list(tensor.shape)} silently cropped to {used} elements"
    return None


def promises_kv_scales(method: Any) -> bool:
    """Only compressed-tensors does: ModelOpt may omit the scales to mean 1.0."""
    return getattr(method.quant_config, "kv_cache_scheme", None) is not None


def is_weight_only(method: Any) -> bool:
    spec = getattr(method, "spec", None)  # ModelOpt's dense layers.
    return getattr(method, "use_a16", False) or (spec is not None and spec.activation is None)


def audit_global_scales(model: nn.Module) -> Iterator[str]:
    """Report fused NVFP4 layers whose shards disagree: vLLM keeps one scale and only warns."""
    for name, parameter in model.named_parameters():
        is_fused_scale = name.endswith(GLOBAL_SCALES) and ".w2_" not in name
        if is_fused_scale and (parameter != parameter[..., :1]).any():
            yield f"parameter {name}: the fused shards have different global scales"


def audit_parameters(model: nn.Module, targets: list[Tensor]) -> Iterator[str]:
    """Report each parameter that the checkpoint did not fill completely."""
    from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod

    for name, parameter in named_parameters(model):
        module = model.get_submodule(name.rpartition(".")[0])
        method = getattr(module, "quant_method", None)
        if isinstance(method, BaseKVCacheMethod):
            if not (name.endswith(("k_scale", "v_scale")) and promises_kv_scales(method)):
                continue
        elif name.endswith(INPUT_SCALES) and is_weight_only(method):
            continue  # Allocated, then never used.
        needed = parameter.data
        if hasattr(module, "num_embeddings_padded"):
            needed = needed[: module.org_vocab_size]  # vLLM pads the vocabulary.
        filled = covered(needed, [t for t in targets if storage(t) == storage(needed)])
        if filled < needed.numel():
            yield f"parameter {name}: {needed.numel() - filled} of {needed.numel()} never loaded"


def load(model: Any, weights: Weights) -> list[str]:
    """Run the model's `load_weights`; return the problems."""
    tensors: dict[str, Tensor] = {}
    rejected: dict[str, str] = {}

    def stream() -> Weights:
        for name, tensor in weights:
            # A storage of its own identifies it in the log.
            with _disable_current_modes():
                tensors[name] = tensor.clone()
            yield name, tensors[name]

    with CopyLog() as log:
        while True:  # vLLM stops at the first bad tensor; resume after it to find the rest.
            offered = len(tensors)
            try:
                model.load_weights(stream())
                break
            except Exception as error:
                if len(tensors) == offered:
                    raise
                rejected[next(reversed(tensors))] = f"rejected: {explain(error)}"

    problems, targets = [], []
    parameters = {storage(t) for _, t in (*named_parameters(model), *model.named_buffers())}

    def follow(name: str, tensor: Tensor) -> str | None:
        """Audit a tensor's way into the model, through any temporaries (permuted, transposed)."""
        copies, problem = [], None
        for source, target in log.copies.pop(storage(tensor), []):
            if storage(target) in parameters:
                targets.append(target)
            elif (later := follow(name, target)) == SKIPPED:
                continue
            else:
                problem = problem or later
            copies.append((source, target))
        return audit_tensor(name, tensor, copies) or problem

    for name, tensor in tensors.items():
        problem = follow(name, tensor)
        if problem := rejected.get(name, problem):
            problems.append(f"tensor {name}: {problem}")
    problems += [*audit_parameters(model, targets), *audit_global_scales(model)]
    return problems


def schemes(model: nn.Module) -> dict[str, str]:
    """Map each linear, embedding and expert module, as configs must name it, to its vLLM class."""
    from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod

    found = {}
    for name, module in model.named_modules():
        method = getattr(module, "scheme", None) or getattr(module, "quant_method", None)
        if method and module._parameters and not isinstance(method, BaseKVCacheMethod):
            kind = type(method).__name__ + (" (weight-only)" if _is_weight_only(method) else "")
            found[getattr(module, "prefix", None) or name] = (
                "unquantized" if "Unquantized" in kind else kind
            )
    return found


def _is_weight_only(method: object) -> bool:
    """For the classes that serve layers both with and without quantized activations."""
    if spec := getattr(method, "spec", None):
        return spec.activation is None
    return bool(getattr(method, "use_a16", False))
