"""Convert safetensors checkpoints to FP8, INT8 or FP4, verify them, and convert them back.

Names load on first use, so that the command starts quickly and torch only where it is needed.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from fp8conv.errors import CheckError, Fp8convError, InputError, MachineError
from fp8conv.version import VERSION as __version__

if TYPE_CHECKING:
    from fp8conv import ops
    from fp8conv.commands.calibrate import calibrate
    from fp8conv.commands.convert import dequantize, quantize
    from fp8conv.commands.inspect import inspect
    from fp8conv.commands.verify import verify

__all__ = [
    "CheckError",
    "Fp8convError",
    "InputError",
    "MachineError",
    "__version__",
    "calibrate",
    "dequantize",
    "inspect",
    "ops",
    "quantize",
    "verify",
]
_HOMES = {
    "quantize": "commands.convert",
    "dequantize": "commands.convert",
    "inspect": "commands.inspect",
    "verify": "commands.verify",
    "calibrate": "commands.calibrate",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name == "ops":
            return import_module("fp8conv.ops")
        if name not in _HOMES:
            raise AttributeError(f"module 'fp8conv' has no attribute {name!r}")
        return getattr(import_module(f"fp8conv.{_HOMES[name]}"), name)
