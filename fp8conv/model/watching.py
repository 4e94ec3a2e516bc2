"""Lets us see, and replace, each layer's input and what enters the KV cache."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor

# It gets a layer's input and, for one expert of a stack, its number. It returns what to multiply.
OnInput = Callable[[Tensor, int | None], Tensor]
# It gets keys or values, as [batch, heads, tokens, size], and the letter k or v.
OnCache = Callable[[Tensor, str], Tensor]

_CACHE_ARGUMENTS = ("cache", "past_key_values", "layer_past")  # By family and by release.
_PRODUCTS = {
    torch.nn.functional.linear,
    torch.bmm,
    torch.matmul,
    Tensor.matmul,
    Tensor.__matmul__,
}
_VIEWS = {Tensor.t, Tensor.transpose, Tensor.to, Tensor.float, Tensor.contiguous, Tensor.view}
_VIEWS |= {Tensor.__getitem__, Tensor.T.__get__, Tensor.mT.__get__}  # type: ignore[attr-defined]


class WatchedWeight(Tensor):
    """A weight that reports what is multiplied by it.

    Watching products instead of modules also catches experts, which transformers keeps in stacks.
    """

    on_input: OnInput
    expert: int | None

    @staticmethod
    def wrap(weight: Tensor, on_input: OnInput, expert: int | None = None) -> Tensor:
        watched = weight.as_subclass(WatchedWeight)
        watched.on_input, watched.expert = on_input, expert
        return watched

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if func in _PRODUCTS and len(args) > 1 and isinstance(args[1], cls) and args[0].numel():
                args = (args[1].on_input(args[0], args[1].expert), *args[1:])
            result = func(*args, **(kwargs or {}))
            if func not in _VIEWS or not isinstance(args[0], cls) or result is args[0]:
                return result
            weight, expert = args[0], args[0].expert
            if func == Tensor.__getitem__ and (weight.dim(), result.dim()) == (3, 2):
                expert = int(args[1][0] if isinstance(args[1], tuple) else args[1])
            return cls.wrap(result, weight.on_input, expert)


class _CacheTap(transformers.DynamicCache):  # type: ignore[misc]
    """It stands in for a cache, and keeps nothing."""

    def __init__(self, on_cache: OnCache) -> None:
        super().__init__()
        self._on_cache = on_cache

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> list[Tensor]:
        return [self._on_cache(keys, "k"), self._on_cache(values, "v")]


def watch_cache(attention: Any, on_cache: OnCache) -> bool:
    """Keys reach a cache after any norm and after RoPE, which is where engines round them.

    Returns whether the module has such a cache. Linear attention has none.
    """
    forward = inspect.unwrap(type(attention).forward)
    parameters = inspect.signature(forward).parameters
    argument = next((name for name in _CACHE_ARGUMENTS if name in parameters), None)
    if argument is None or "update" not in forward.__code__.co_names:
        return False
    tap = _CacheTap(on_cache)
    attention.register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | {argument: tap}), with_kwargs=True
    )
    return True
