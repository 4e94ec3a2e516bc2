"""Kills conversions at random moments and checks what is left: kill_test.py [KILLS] [SEED].

After each kill the destination must be either whole or no model at all, the rerun must give the
clean run's bytes, and the source must be untouched.
"""

import hashlib
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import synthetic

# Slows each change to the destination, so that kills land in publishing too, not only in writing.
SLOWED = """
import os, time
def slow(call):
    return lambda *arguments, **options: (time.sleep(0.004), call(*arguments, **options))[1]
os.rename, os.unlink, os.rmdir, os.fsync = map(slow, (os.rename, os.unlink, os.rmdir, os.fsync))
import fp8conv.commands.convert
from fp8conv.cli.app import main
print(flush=True)
main()
"""
Digests = dict[str, str]


def digests(folder: Path) -> Digests:
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(p.relative_to(folder)): hashlib.sha256(p.read_bytes()).hexdigest() for p in files}


def convert(arguments: list[str], kill_after: float | None = None) -> float:
    """Seconds from the end of start-up."""
    command = [sys.executable, "-P", "-c", SLOWED, *arguments, "--quiet", "--max-shard-size", "3MB"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout
        process.stdout.readline()
        start = time.monotonic()
        if kill_after is not None:
            time.sleep(kill_after)
            process.kill()
        assert process.wait() == 0 or kill_after is not None, f"{arguments} failed"
    return time.monotonic() - start


def run(scratch: Path, kills: int, seed: int) -> Counter[str]:
    """How many kills left each state."""
    source, out, rng = scratch / "source", scratch / "out", random.Random(seed)
    config = synthetic.llama(layers=4, hidden=512, width=1536, vocab=2000)
    synthetic.write(source, config, synthetic.decoder(config), shards=3)
    (source / "tokenizer.json").write_text("{}")
    untouched, old = digests(source), scratch / "old"
    convert(["quantize", str(source), str(old), "-r", "int8-weight-only"])
    commands = [
        ["quantize", str(source), str(out), "-r", "fp8-tensor"],
        ["quantize", str(source), str(out), "-r", "mxfp8", "--overwrite"],
        ["dequantize", str(old), str(out)],
    ]

    def prepare(arguments: list[str]) -> list[Digests]:
        shutil.rmtree(out, ignore_errors=True)
        return [digests(shutil.copytree(old, out))] if "--overwrite" in arguments else []

    clean = []
    for arguments in commands:
        prepare(arguments)
        clean.append((arguments, convert(arguments), digests(out)))

    states: Counter[str] = Counter()
    while states.total() < kills:
        arguments, seconds, expected = rng.choice(clean)
        earlier = prepare(arguments)
        for _ in range(min(rng.choice([1, 1, 2]), kills - states.total())):  # Reruns die too.
            convert(arguments, rng.uniform(0, seconds))
            found = digests(out)
            visible = {name: digest for name, digest in found.items() if "-work/" not in name}
            if "config.json" in visible:
                assert visible in [expected, *earlier], f"a partial model after {arguments}"
                states["new, whole" if visible == expected else "old, whole"] += 1
            else:
                states["no config, publishing" if visible else "no config"] += 1
        convert(arguments)
        assert digests(out) == expected, f"other bytes after rerunning {arguments}"
    assert digests(source) == untouched
    return states


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        kills, seed = map(int, [*sys.argv[1:], *["200", "0"][len(sys.argv) - 1 :]])
        print(dict(run(Path(folder), kills, seed)))
