"""Sets torch and transformers up for running a model, and reports their failures."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from fp8conv._native import CudaError
from fp8conv.checkpoint.source import Checkpoint
from fp8conv.errors import Fp8convError, InputError, MachineError, first_line

# cuDNN's attention is left out, as it compiles a kernel for each shape of batch that it meets.
_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class OutOfGpuMemory(MachineError):
    pass


def cannot_run(checkpoint: Checkpoint, reason: str) -> InputError:
    return InputError(f"{checkpoint} cannot be run on text: {reason}")


@contextmanager
def running(checkpoint: Checkpoint) -> Iterator[None]:
    """Report whatever transformers raises for a model that it cannot build or run."""
    try:
        with torch.no_grad(), sdpa_kernel(_ATTENTION):
            yield
    except Fp8convError:
        raise
    except torch.OutOfMemoryError:
        raise OutOfGpuMemory(
            f"the GPU has too little free memory for one block of {checkpoint} and these tokens; "
            "lower --tokens, or use --device cpu"
        ) from None
    except CudaError as error:
        raise MachineError(f"the GPU failed: {error}; try --device cpu") from None
    except MemoryError:
        raise MachineError(f"out of memory while running {checkpoint}; lower --tokens") from None
    except Exception as error:
        raise cannot_run(checkpoint, f"transformers says: {first_line(error)}") from error
