"""Wakes the GPU's driver, which takes as long as importing a command does."""

import threading
from contextlib import suppress


def wake_driver(device: str, ray: str | None) -> None:
    """Only if a GPU of this machine is named. The command reports any failure later."""
    if ray is None and device.lower().startswith("cuda"):
        from fp8conv import _native

        def count_gpus() -> None:
            with suppress(_native.CudaError):
                _native.cuda_device_count()

        threading.Thread(target=count_gpus, name="fp8conv-driver").start()
