"""Runs shards as Ray tasks. Each task runs one shard on its node's threads."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from fp8conv._native import CudaError
from fp8conv.errors import (
    Fp8convError,
    InputError,
    MachineError,
    counted,
    first_line,
    importing_extra,
    redact,
)
from fp8conv.plan.jobs import Shard
from fp8conv.runtime.devices import gpu_names, parse_device
from fp8conv.runtime.executor import Executor, OnFinished, Progress, ShardResult
from fp8conv.runtime.local import LocalExecutor
from fp8conv.runtime.local_ray import LOOPBACK, offline_environment
from fp8conv.storage.base import LOCK, WORK_SUFFIX, File, WritableStore
from fp8conv.version import VERSION

RETRIES = 3
GRACE_TIMEOUT = 2  # Seconds.
CANCEL_TIMEOUT = 60  # Seconds. Only a task on a node that is lost takes so long to be killed.
CORES_PER_TASK = 4  # Writes to one file take turns, so more threads on a shard gain little.


class _Answer(NamedTuple):
    result: ShardResult
    device: str


def _run_shard(
    shard: Shard, store: WritableStore | None, device: str, workers: int | None
) -> _Answer | Fp8convError:
    """Our own errors come back as values, which Ray neither wraps nor retries."""
    try:
        executor = LocalExecutor(_gpu_if_usable() if device == "auto" else device, workers)
        executor.prepare([shard], store)
        results: list[ShardResult] = []
        executor.run([shard], store, lambda _, result: results.append(result), None)
        return _Answer(results[0], executor.describe())
    except Fp8convError as error:
        return error


def _gpu_if_usable() -> str:
    """Ray counts every GPU, including those that this build or its driver cannot use."""
    try:
        return "cuda" if gpu_names() else "cpu"
    except CudaError:
        return "cpu"


def _probe(files: list[File], store: WritableStore | None, work: str) -> str | None:
    """Why this node cannot see what the driver sees, if it cannot."""
    try:
        for file in files:
            file.read(0, min(1, file.size))
            file.require_unchanged()
    except Fp8convError as error:
        if file.store.remote:
            return f"cannot read the same {file} ({error})"
        return f"cannot see the same {file}"
    with suppress(Fp8convError):
        if store is None or store.occupied(f"{work}/{LOCK}"):
            return None
    return f"cannot see {store and store.describe()}"


class RayExecutor(Executor):
    def __init__(self, address: str, device: str, workers: int | None) -> None:
        self._address, self._gpus, self._workers = address, parse_device(device), workers
        self._ray: Any = None
        self._cleanup = ExitStack()
        self._used: dict[str, None] = {}
        if not address.strip():  # Ray would start a cluster that listens on the network.
            raise InputError("--ray is empty; give a cluster's address, auto or local")
        if self._gpus and self._gpus != [0]:
            raise InputError("Ray assigns the GPUs; with --ray, --device is auto, cpu or cuda")

    def describe(self) -> str:
        return f"Ray, {counted(len(self._nodes()), 'node')}: {', '.join(self._used) or 'idle'}"

    def _nodes(self) -> list[dict[str, Any]]:
        nodes = self._ray.nodes() if self._ray else []
        return [node for node in nodes if node["Alive"] and node["Resources"].get("CPU")]

    def _connect(self) -> None:
        with importing_extra("--ray", "ray"):
            import ray
        self._ray = ray
        if ray.is_initialized():
            return
        quiet: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
        try:
            if self._address == "local":
                self._start_locally(quiet)
            else:
                ray.init(self._address, **quiet)
        except (OSError, ValueError, RuntimeError) as error:
            raise MachineError(
                f"cannot reach Ray at {redact(self._address)}: {first_line(error)}; "
                "check the address with `ray status`"
            ) from None
        self._cleanup.callback(ray.shutdown)

    def _start_locally(self, options: dict[str, Any]) -> None:
        home = self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="fp8conv-ray-"))
        with offline_environment(Path(home)):
            self._ray.init(
                "local",
                include_dashboard=False,
                _node_ip_address=LOOPBACK,
                object_store_memory=200 << 20,  # Only plans and checksums pass through it.
                resources={"TPU": 0},  # Ray would ask a metadata service about any that it found.
                **options,
            )

    def close(self) -> None:
        self._cleanup.close()

    @contextmanager
    def _watching(self) -> Iterator[None]:
        try:
            yield
        except self._ray.exceptions.RayError as error:
            cause = redact(str(error).strip().splitlines()[-1])
            raise MachineError(
                f"a Ray task failed ({cause}); run the command again to resume"
            ) from None

    def prepare(self, shards: list[Shard], store: WritableStore | None) -> None:
        if self._ray is None:
            self._connect()
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        nodes = self._nodes()
        has_gpus = any(node["Resources"].get("GPU") for node in nodes)
        if not nodes or (self._gpus and not has_gpus):
            raise MachineError(f"the Ray cluster has no {'GPUs' if nodes else 'workers'}; add some")
        self._use_gpus = has_gpus and self._gpus != []

        def version() -> str | None:  # It is nested so that it travels to nodes that lack fp8conv.
            try:
                return str(__import__("fp8conv").__version__)
            except ImportError:
                return None

        def ask_all(function: Any, *arguments: object) -> dict[str, Any]:
            places = [NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in nodes]
            task = self._ray.remote(function)
            asked = [
                task.options(num_cpus=0, scheduling_strategy=place).remote(*arguments)
                for place in places
            ]
            with self._watching():
                answers = self._ray.get(asked)
            names = (f"{node['NodeManagerAddress']} ({node['NodeID'][:8]})" for node in nodes)
            return dict(zip(names, answers, strict=True))

        for node, theirs in ask_all(version).items():
            if theirs != VERSION:
                has = f"fp8conv {theirs}" if theirs else "no fp8conv"
                raise InputError(
                    f"Ray node {node} has {has}; install fp8conv {VERSION} on every node"
                )
        files = {
            tensor.file.store: tensor.file
            for shard in shards
            for job in shard.jobs[:1]
            for tensor in job.inputs
        }
        staged = (shard.path for shard in shards if shard.path and WORK_SUFFIX in shard.path)
        work = next(staged, WORK_SUFFIX).partition("/")[0]
        for node, fault in ask_all(_probe, list(files.values()), store, work).items():
            if fault:
                raise InputError(
                    f"Ray node {node} {fault}; use shared or object storage, "
                    "mounted alike on every node"
                )

    def run(
        self,
        shards: list[Shard],
        store: WritableStore | None,
        on_finished: OnFinished,
        progress: Progress | None,
    ) -> None:
        ray, nodes = self._ray, [node["Resources"] for node in self._nodes()]
        nodes = [node for node in nodes if node.get("GPU") or not self._use_gpus]
        cpus = int(min(self._workers or CORES_PER_TASK, *(node["CPU"] for node in nodes))) or 1
        # A node's tasks share its GPUs, which have time to spare.
        gpus = 0.0
        if self._use_gpus:
            gpus = min(1, max(0.125, *(node["GPU"] * cpus / node["CPU"] for node in nodes)))
        task = ray.remote(max_calls=0)(_run_shard).options(
            num_cpus=cpus,
            num_gpus=gpus,
            max_retries=RETRIES,
            scheduling_strategy="SPREAD",
        )
        device = "cpu"
        if self._use_gpus:
            device = "cuda" if self._gpus else "auto"
        sizes = {id(s): s.source_bytes for s in shards}
        pending = {
            task.remote(s, store, device, self._workers or 2 * cpus): s
            for s in sorted(shards, key=lambda s: -sizes[id(s)])
        }
        done = 0
        try:
            while pending:
                with self._watching():
                    ready, _ = ray.wait(list(pending), timeout=0.1)
                    answer = ray.get(ready[0]) if ready else None
                if isinstance(answer, Fp8convError):
                    raise answer
                if answer:
                    shard = pending.pop(ready[0])
                    done += sizes[id(shard)]
                    self._used[answer.device] = None
                    on_finished(shard, answer.result)
                if progress:
                    progress(done, sum(sizes.values()))
        finally:
            if pending:  # None may write after the caller has tidied up.
                self._stop(list(pending))

    def _stop(self, tasks: list[Any]) -> None:
        # Ray can abort this process if a task ends just as it is cancelled, so short ones may end.
        _, unfinished = self._ray.wait(tasks, num_returns=len(tasks), timeout=GRACE_TIMEOUT)
        for task in unfinished:
            self._ray.cancel(task, force=True)
        self._ray.wait(tasks, num_returns=len(tasks), timeout=CANCEL_TIMEOUT)
