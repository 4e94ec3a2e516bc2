"""Kills conversions at random moments, on disk and in a bucket, and checks what is left.

After each kill the destination must be either whole or no model at all, the rerun must give the
clean run's bytes, and the source must be untouched. Usage: kill_test.py [KILLS] [SEED].
"""

import hashlib
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import synthetic
from bench import servers

# Slows each change to a disk, and prints a line as writing and publishing begin.
SLOWED = """
import os, time
def slow(call):
    return lambda *arguments, **options: (time.sleep(0.004), call(*arguments, **options))[1]
def announced(call):
    return lambda *arguments: (os.write(1, b"\\n"), call(*arguments))[1]
os.rename, os.unlink, os.rmdir, os.fsync = map(slow, (os.rename, os.unlink, os.rmdir, os.fsync))
from fp8conv.output.publishing import Publisher
from fp8conv.output.writing import Writing
Writing.run, Publisher.publish = announced(Writing.run), announced(Publisher.publish)
from fp8conv.cli.app import main
main()
"""
Digests = dict[str, str]


class Place(Protocol):
    """A destination, reached without fp8conv."""

    url: str

    def files(self) -> Iterator[tuple[str, bytes]]: ...
    def reset(self, contents: Path | None) -> None: ...


class Folder:
    def __init__(self, path: Path) -> None:
        self.path, self.url = path, str(path)

    def files(self) -> Iterator[tuple[str, bytes]]:
        for file in filter(Path.is_file, self.path.rglob("*")):
            yield str(file.relative_to(self.path)), file.read_bytes()

    def reset(self, contents: Path | None) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        if contents:
            shutil.copytree(contents, self.path)


class Prefix:
    """In the bucket of the server that the environment names."""

    def __init__(self, name: str) -> None:
        import boto3

        self.prefix, self.url = f"{name}/", f"s3://{servers.BUCKET}/{name}"
        self.bucket: Any = boto3.resource("s3").Bucket(servers.BUCKET)

    def files(self) -> Iterator[tuple[str, bytes]]:
        for item in self.bucket.objects.filter(Prefix=self.prefix):
            yield item.key.removeprefix(self.prefix), item.get()["Body"].read()

    def reset(self, contents: Path | None) -> None:
        self.bucket.objects.filter(Prefix=self.prefix).delete()
        for name, data in Folder(contents).files() if contents else ():
            self.bucket.put_object(Key=self.prefix + name, Body=data)


def digests(place: Place) -> Digests:
    return {name: hashlib.sha256(data).hexdigest() for name, data in place.files()}


@dataclass
class Kill:
    phase: int  # 0 is writing, and 1 publishing.
    after: float  # Seconds into it.


def convert(arguments: list[str], kill: Kill | None = None) -> list[float]:
    """How many seconds each phase took."""
    command = [sys.executable, "-P", "-c", SLOWED, *arguments, "--quiet", "--max-shard-size", "3MB"]
    starts: list[float] = []
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout
        for phase, _ in enumerate(process.stdout):
            starts.append(time.monotonic())
            if kill and phase == kill.phase:
                time.sleep(kill.after)
                process.kill()
        assert process.wait() == 0 or kill, f"{arguments} failed"
    return [end - start for start, end in zip(starts, [*starts[1:], time.monotonic()], strict=True)]


def state_after_kill(found: Digests, whole_models: list[Digests]) -> str:
    """Where the kill landed, judged by what it left. Fails if that could load as half a model."""
    visible = {name: digest for name, digest in found.items() if "-work/" not in name}
    assert "config.json" not in visible or visible in whole_models, "a partial model"
    if ".fp8conv-work/publishing.json" in found:
        return "publishing"
    return "writing" if ".fp8conv-work/started.json" in found else "before or after"


def _needs_more(states: Counter[str], kills: int) -> bool:
    """On a busy machine many kills miss their phase, so more follow, up to a limit."""
    has_missed = min(states["writing"], states["publishing"]) < kills // 5
    return states.total() < (10 * kills if has_missed else kills)


def run(scratch: Path, out: Place, kills: int, seed: int) -> Counter[str]:
    """How many kills landed in each phase."""
    source, old, rng = scratch / "source", scratch / "old", random.Random(seed)
    config = synthetic.llama(layers=4, hidden=512, width=1536, vocab=2000)
    synthetic.write(source, config, synthetic.decoder(config), shards=3)
    (source / "tokenizer.json").write_text("{}")
    untouched = digests(Folder(source))
    convert(["quantize", str(source), str(old), "-r", "int8-weight-only"])
    commands = [
        ["quantize", str(source), out.url, "-r", "fp8-tensor"],
        ["quantize", str(source), out.url, "-r", "mxfp8", "--overwrite"],
        ["dequantize", str(old), out.url],
    ]
    clean = []
    for arguments in commands:
        out.reset(old if "--overwrite" in arguments else None)
        clean.append((arguments, convert(arguments), digests(out)))

    states: Counter[str] = Counter()
    while _needs_more(states, kills):
        arguments, seconds, expected = rng.choice(clean)
        out.reset(old if "--overwrite" in arguments else None)
        whole_models = [expected, digests(out)]
        for _ in range(rng.choice([1, 1, 2])):  # Reruns die too.
            phase = int(states["publishing"] < states["writing"])
            convert(arguments, Kill(phase, rng.uniform(0, seconds[phase])))
            time.sleep(0.05)  # A request that was under way may still arrive.
            states[state_after_kill(digests(out), whole_models)] += 1
        convert(arguments)
        assert digests(out) == expected, f"other bytes after rerunning {arguments}"
    assert digests(Folder(source)) == untouched
    return states


def main(kills: int = 200, seed: int = 0) -> None:
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        print("disk:", dict(run(scratch / "disk", Folder(scratch / "out"), kills, seed)))
        with servers.s3_server(scratch) as port:
            os.environ.update(servers.environment(port))
            print("bucket:", dict(run(scratch / "bucket", Prefix("out"), kills, seed)))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
