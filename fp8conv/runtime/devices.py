"""Chooses between the CPU and GPUs, and starts the GPUs in the background."""

import os
import re
import threading

from fp8conv import _native
from fp8conv.errors import InputError, MachineError, counted
from fp8conv.runtime.lanes import CudaLane, Lane

# A GPU repays its start from so many source bytes a core. docs/performance.md has the method.
GPU_PAYS_FROM = 1_000_000_000
# From this size on, the CPU works while the GPU starts. Both give the same bytes.
CPU_BEGINS_FROM = 1_000_000_000


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def gpu_names() -> list[str]:
    """Raises `_native.CudaError`, saying why, if there are none that the kernels run on."""
    count = _native.cuda_device_count()
    for gpu in range(count):
        _native.cuda_start(gpu)
    return [_native.cuda_device_name(gpu) for gpu in range(count)]


def parse_device(device: str) -> list[int] | None:
    """The GPUs that `device` names: none for `cpu`, and None for `auto`."""
    text = device.lower().replace(" ", "")
    if not re.fullmatch(r"auto|cpu|cuda(:\d{1,4}(,(cuda:)?\d{1,4})*)?", text):
        raise InputError(
            f"--device must be auto, cpu, cuda or a list like cuda:0,1, not '{device}'"
        )
    if text == "auto":
        return None
    if text == "cpu":
        return []
    return [int(number) for number in re.findall(r"\d+", text)] or [0]


class Devices:
    """Create this early: GPUs that are asked for by name start while the plan is made."""

    def __init__(self, device: str) -> None:
        named = parse_device(device)
        self._auto, self.gpus = named is None, named or []
        self._why_cpu = ""
        self._cpu_begins = self._gpu_has_worked = False
        self._failure: str | None = None
        self._found, self._started = threading.Event(), threading.Event()
        if self.gpus:
            self._start()

    def choose(self, size: int, threads: int) -> None:
        """Settle `auto` for so many bytes of kernel work, and fail if a named GPU is not there."""
        threads = min(threads, cores())
        self._cpu_begins = size >= CPU_BEGINS_FROM
        if self._auto and not self.gpus and self._failure is None:
            self._why_cpu = f"; on {counted(threads, 'core')}, a GPU would not repay its start"
            if size >= GPU_PAYS_FROM * threads:
                self.gpus = [0]
                self._start()
        if self.gpus and not self._auto:
            self._found.wait()
            self._gpus_work()

    def lane(self, number: int, size: int) -> Lane | None:
        """A GPU's lane, or None if the CPU is to do the next batch."""
        gpus = self.gpus
        if gpus and (self._started.is_set() or not self._cpu_begins):
            self._started.wait()
            if self._gpus_work():
                self._gpu_has_worked = True
                return CudaLane(size, gpus[number % len(gpus)])
        return None

    def describe(self) -> str:
        """What has done the work."""
        if self.gpus:
            self._started.wait()
        if self.gpus and self._gpus_work():
            if self._gpu_has_worked or not self._cpu_begins:
                names = dict.fromkeys(map(_native.cuda_device_name, self.gpus))
                return f"cuda:{','.join(map(str, self.gpus))} ({', '.join(names)})"
            self._why_cpu = "; it was done before the GPU had started"
        return f"cpu ({_native.cpu_instruction_sets()[0]}{self._why_cpu})"

    def _gpus_work(self) -> bool:
        """If they do not, `auto` falls back to the CPU, and any other choice raises."""
        if self._failure is None:
            return True
        if not self._auto:
            raise MachineError(f"no usable GPU: {self._failure}; --device cpu gives the same bytes")
        self.gpus, self._why_cpu = [], f"; no usable GPU: {self._failure}"
        return False

    def _start(self) -> None:
        def start() -> None:
            try:
                count = _native.cuda_device_count()
                if max(self.gpus) >= count:
                    raise _native.CudaError(f"there is no cuda:{max(self.gpus)} among {count} GPUs")
                self._found.set()
                for gpu in set(self.gpus):
                    _native.cuda_start(gpu)
            except _native.CudaError as error:
                self._failure = str(error)
            finally:
                self._found.set()
                self._started.set()

        threading.Thread(target=start, name="fp8conv-cuda").start()
