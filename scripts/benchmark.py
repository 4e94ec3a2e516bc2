"""Times every command, recipe and kernel beside its peer and its floor, and prints Markdown tables.

The tables give each target. docs/performance.md has the results.
"""

import argparse
import json
import os
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

from bench.commands import Bench, Record


def table(records: Iterable[Record], log: Path | None) -> None:
    rows = []
    for record in records:
        print(json.dumps(record), file=sys.stderr, flush=True)
        rows.append(record)
        if log:
            with log.open("a") as file:
                print(json.dumps(record), file=file)
    columns = list({key: None for row in rows for key in row})
    for cells in (
        columns,
        ["---"] * len(columns),
        *([r.get(c, "") for c in columns] for r in rows),
    ):
        print("|", " | ".join(map(str, cells)), "|", flush=True)
    print()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "suites", nargs="+", choices=["conversions", "start-up", "s3", "survey", "kernels"]
    )
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--scratch", type=Path, help="on the disk to measure; needs 45 GB for cuda")
    parser.add_argument("--peer-python", help="a Python that has llmcompressor; else no peers run")
    parser.add_argument("--only", default="", help="a regex: the conversions or kernels to run")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--log", type=Path, help="append each result to this file, as JSON")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.scratch) as scratch:
        print(f"{len(os.sched_getaffinity(0))} cores, --device {options.device}\n")
        bench = Bench(
            Path(scratch), options.device, options.peer_python, options.repeats, options.only
        )
        # The last two import torch, whose memory child processes would be charged with.
        if "conversions" in options.suites:
            table(bench.conversions(), options.log)
        if "start-up" in options.suites:
            table(bench.start_up(), options.log)
        if "s3" in options.suites:
            from bench.s3 import run

            table(run(bench), options.log)
        if "survey" in options.suites:
            from bench import survey

            table(survey.run(bench), options.log)
        if "kernels" in options.suites:
            from bench import kernels

            with_peers = bool(options.peer_python)
            table(kernels.run(options.device, with_peers, options.only), options.log)


if __name__ == "__main__":
    main()
