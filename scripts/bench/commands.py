"""Whole commands beside their floor and their peer, in seconds."""

import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import synthetic

Record = dict[str, Any]
HERE = Path(__file__).parent
FP8CONV = [sys.executable, "-P", "-m", "fp8conv"]
PEER_SCHEMES = {
    "fp8-channel": "FP8_DYNAMIC",
    "fp8-tensor": "FP8_TENSOR",
    "fp8-block": "FP8_BLOCK",
    "fp8-block-ue8m0": "FP8_BLOCK",
    "mxfp8": "MXFP8",
    "mxfp8-swizzled": "MXFP8",
    "int8": "W8A8",
    "int8-weight-only": "W8A16",
    "comfyui-fp8": "FP8_TENSOR",
    "comfyui-mxfp8": "MXFP8",
    "nvfp4": "NVFP4A16",
    "mxfp4": "MXFP4A16",
    "comfyui-nvfp4": "NVFP4A16",
}
# The other recipes repeat these.
GPU_PEERS = ("fp8-channel", "fp8-tensor", "fp8-block", "mxfp8", "int8", "nvfp4")
FROM_4_BITS = [
    ("nvfp4", None),
    ("nvfp4", "fp8-block"),
    ("mxfp4", None),
    ("mxfp4", "fp8-block"),
    ("mxfp4", "nvfp4"),
]
# The first pattern that matches a row's work gives its target. "Over floor" is a greatest ratio.
TARGETS = {
    r"llama-16gb fp8-channel$": "25x the peer, or 1.3 over floor",
    r"moe-16gb fp8-block, no sync": "40x the peer",
    r"stacked-16gb fp8-block$": "1.7 over floor",
    r"llama-16gb (dequantize|requantize|verify --source)": "1.5 over floor",
    r"llama-16gb from": "2 over floor",
    r"16gb.*durable": "1.1 over floor",
    r"llama-16gb fp8-channel, with an adapter": "twice the plain conversion, in 1 GB",
    r"llama-16gb fp8-channel, from .bin": "the plain conversion and importing torch",
    r"small-tensors": "3.5 over floor",
    r"llama-4gb [\w-]+$": "15x the peer",
}
_FETCH_SMOLLM = """from huggingface_hub import snapshot_download
wanted = ["*.json", "*.txt", "*.safetensors"]
print(snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=wanted))"""
_PARSE_HEADERS = """import json, sys, time
headers = [(f := open(p, "rb")).read(int.from_bytes(f.read(8), "little")) for p in sys.argv[1:]]
start = time.perf_counter()
parsed = [json.loads(header) for header in headers]
print(time.perf_counter() - start)"""


def shards(checkpoint: Path) -> list[Path]:
    if not checkpoint.is_dir():
        return [checkpoint]
    return sorted([*checkpoint.glob("*.safetensors"), *checkpoint.glob("*.bin")])


def run_once(command: list[Any]) -> tuple[float, float]:
    """Seconds, and the peak resident memory in GB."""
    with tempfile.TemporaryFile() as log:
        start = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            log.seek(0)
            raise RuntimeError(f"{command} failed:\n{log.read()[-2000:].decode(errors='replace')}")
    return seconds, usage.ru_maxrss * 1024 / 1e9


@dataclass
class Bench:
    scratch: Path
    device: str
    peer_python: str | None
    repeats: int
    only: str

    def __post_init__(self) -> None:
        self.out = self.scratch / "out"
        self.peers: dict[tuple[Any, ...], tuple[float, float]] = {}

    def model(self, kind: str) -> Path:
        """A synthetic checkpoint, made in a process of its own to keep this one small."""
        if not (self.scratch / kind).exists():
            run_once([sys.executable, synthetic.__file__, kind, self.scratch / kind])
            os.sync()
        return self.scratch / kind

    def quantized(self, kind: str, recipe: str) -> Path:
        folder = self.scratch / f"{kind}-{recipe}"
        if not folder.exists():
            run_once([*FP8CONV, "quantize", self.model(kind), folder, "-r", recipe])
        return folder

    def drop(self, *kinds: str) -> None:
        for folder in (folder for kind in kinds for folder in self.scratch.glob(f"{kind}*")):
            shutil.rmtree(folder)

    def clear_output(self) -> None:
        with ThreadPoolExecutor(16) as threads:
            threads.map(Path.unlink, shards(self.out) if self.out.exists() else [])
        shutil.rmtree(self.out, ignore_errors=True)
        self.out.mkdir()

    def once(
        self, command: list[Any], reads: list[Path], cold: bool = False
    ) -> tuple[float, float]:
        self.clear_output()
        for path in reads if cold else ():
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return run_once(command)

    def case(
        self,
        work: str,
        arguments: list[Any],
        inputs: list[Path],
        sync: bool = False,
        cold: bool = False,
        device: str | None = None,
        peer: list[Any] | None = None,
    ) -> Record:
        """Runs of ours and of the floor alternate, so that both meet the same machine."""
        device, reads = (
            device or self.device,
            [path for folder in inputs for path in shards(folder)],
        )
        command = [*FP8CONV, *arguments, "--device", device, "--quiet"]
        if not sync and arguments[0] != "verify":
            command.append("--no-sync")
        self.once([*command, "--no-sync"] if sync else command, reads)  # Warms the cache.
        floor = {
            "read": list(map(str, reads)),
            "write": {str(path): path.stat().st_size for path in shards(self.out)},
            "threads": min(16, len(os.sched_getaffinity(0))),
            "sync": sync,
            "cuda": device != "cpu",
        }
        commands = command, [sys.executable, HERE / "floor.py", json.dumps(floor)]
        runs = [[self.once(each, reads, cold) for each in commands] for _ in range(self.repeats)]
        record: Record = {
            "work": work,
            "fp8conv": round(statistics.median(ours[0] for ours, _ in runs), 2),
            "floor": round(statistics.median(theirs[0] for _, theirs in runs), 2),
            "GB": round(max(ours[1] for ours, _ in runs), 2),
        }
        if peer and self.peer_python:
            if tuple(peer) not in self.peers:  # One run is enough for a slow peer.
                self.peers[tuple(peer)] = self.once(
                    [self.peer_python, "-P", HERE / "peers.py", *peer], reads
                )
            seconds, memory = self.peers[tuple(peer)]
            record |= {
                "peer": round(seconds, 1),
                "peer GB": round(memory, 1),
                "speed-up": round(seconds / record["fp8conv"], 1),
            }
        record["over floor"] = round(record["fp8conv"] / record["floor"], 2)
        return record | {"target": next((TARGETS[p] for p in TARGETS if re.search(p, work)), "")}

    def quantize(
        self, work: str, source: Path, recipe: str, with_peer: bool = False, **options: Any
    ) -> Record:
        out = self.out / "model.safetensors" if recipe.startswith("comfyui") else self.out
        peer = (
            ["quantize", source, self.out, PEER_SCHEMES[recipe], self.device] if with_peer else None
        )
        return self.case(
            work, ["quantize", source, out, "-r", recipe], [source], peer=peer, **options
        )

    def merge(self, work: str, kind: str, recipe: str) -> Record:
        source, adapter = self.model(kind), self.model(f"{kind}+lora")
        arguments = ["quantize", source, self.out, "-r", recipe, "--adapter", adapter]
        return self.case(work, arguments, [source, adapter])

    def median(self, command: list[Any]) -> float:
        return round(statistics.median(run_once(command)[0] for _ in range(self.repeats + 2)), 3)

    def wanted(self, work: str) -> bool:
        return re.search(self.only, work) is not None

    def conversions(self) -> Iterator[Record]:
        gpu = self.device != "cpu"
        dense, stacked = ("llama-16gb", "stacked-16gb") if gpu else ("llama-4gb", "stacked-4gb")
        for recipe in PEER_SCHEMES:
            if self.wanted(work := f"{dense} {recipe}"):
                with_peer = not gpu or recipe in GPU_PEERS
                yield self.quantize(work, self.model(dense), recipe, with_peer)
        variants: dict[str, Any] = {
            "durable": {"sync": True},
            "durable, cold": {"sync": True, "cold": True},
        }
        for label, options in (
            variants | {"on the CPU": {"device": "cpu"}} if gpu else variants
        ).items():
            if self.wanted(work := f"{dense} fp8-channel, {label}"):
                yield self.quantize(work, self.model(dense), "fp8-channel", **options)
        for recipe in ("fp8-channel", "nvfp4"):
            if self.wanted(work := f"{dense} {recipe}, with an adapter"):
                yield self.merge(work, dense, recipe)
        if self.wanted(work := f"{dense} fp8-channel, from .bin"):
            record = self.quantize(work, self.model(f"{dense}+bin"), "fp8-channel")
            yield record | {"import torch": self.median([sys.executable, "-c", "import torch"])}
            self.drop(f"{dense}+bin")
        for work in filter(
            self.wanted, ["dequantize", "requantize to int8", "verify", "verify --source"]
        ):
            fp8, source = self.quantized(dense, "fp8-channel"), self.model(dense)
            arguments, inputs = {
                "dequantize": (["dequantize", fp8, self.out], [fp8]),
                "requantize to int8": (["quantize", fp8, self.out, "-r", "int8"], [fp8]),
                "verify": (["verify", fp8], [fp8]),
                "verify --source": (["verify", fp8, "--source", source], [fp8, source]),
            }[work]
            peer = ["dequantize", fp8, self.out] if work == "dequantize" and not gpu else None
            yield self.case(f"{dense} {work}", arguments, inputs, peer=peer)
        for first, second in FROM_4_BITS:
            if self.wanted(work := f"{dense} from {first} to {second or 'bf16'}"):
                source = self.quantized(dense, first)
                if second:
                    yield self.quantize(work, source, second)
                else:
                    yield self.case(work, ["dequantize", source, self.out], [source])
        self.drop(dense)
        for label, options in ({"no sync": {"with_peer": True}} | variants).items() if gpu else ():
            if self.wanted(work := f"moe-16gb fp8-block, {label}"):
                yield self.quantize(work, self.model("moe-16gb"), "fp8-block", **options)
        if gpu and self.wanted(work := "moe-16gb nvfp4"):
            yield self.quantize(work, self.model("moe-16gb"), "nvfp4")
        self.drop("moe-16gb")
        for kind in (stacked, "small-tensors"):
            if self.wanted(work := f"{kind} fp8-block"):
                yield self.quantize(work, self.model(kind), "fp8-block")
            if kind == stacked and self.wanted(work := f"{kind} fp8-block, with an adapter"):
                yield self.merge(work, kind, "fp8-block")
            self.drop(kind)
        if not gpu and self.wanted(work := "SmolLM2-135M fp8-channel"):
            folder = subprocess.check_output(
                [sys.executable, "-c", _FETCH_SMOLLM], text=True
            ).strip()
            yield self.quantize(work, Path(folder), "fp8-channel", True)

    def start_up(self) -> Iterator[Record]:
        """Commands that read headers alone, each beside its baseline."""
        bare = self.median([sys.executable, "-c", "import click"])
        for arguments in (
            ["--help"],
            ["recipes"],
            ["inspect", self.quantized("llama-1gb", "fp8-channel")],
        ):
            yield {
                "work": arguments[0],
                "fp8conv": self.median(FP8CONV + arguments),
                "import click": bare,
            }
        big = self.model("headers-280k")
        parse = [sys.executable, "-c", _PARSE_HEADERS, *map(str, shards(big))]
        baseline = round(
            statistics.median(float(subprocess.check_output(parse)) for _ in range(3)), 3
        )
        for arguments in (
            ["quantize", big, self.out, "--dry-run", "-r", "fp8-block"],
            ["inspect", big],
        ):
            yield {
                "work": f"{'--dry-run' if len(arguments) > 2 else 'inspect'}, 280,000 tensors",
                "fp8conv": self.median(FP8CONV + arguments),
                "GB": round(run_once(FP8CONV + arguments)[1], 3),
                "json.loads": baseline,
                "target": "3.3 s and 0.305 GB",
            }
        self.drop("llama-1gb", "headers-280k")
