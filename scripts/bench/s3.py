"""S3 to S3 with 30 ms added to each request, beside obstore moving the same bytes."""

import os
import statistics
import sys
from collections.abc import Iterator

from bench import servers
from bench.commands import FP8CONV, Bench, Record, run_once

# Sixteen ranged reads at a time and, alongside, a multipart upload of each real output file: the
# server's work depends on the bytes, which it compresses.
BASELINE = """
import pathlib, sys, obstore
from concurrent.futures import ThreadPoolExecutor
from obstore.store import from_url
source, sink = (from_url(url, client_options={"allow_http": True}) for url in sys.argv[1:3])
PART = 8 << 20
def get(path, start, end): obstore.get_range(source, path, start=start, end=end)
def put(path): obstore.put(sink, path.name, path, chunk_size=PART)
with ThreadPoolExecutor(16) as reads, ThreadPoolExecutor(16) as writes:
    jobs = [writes.submit(put, path) for path in pathlib.Path(sys.argv[3]).iterdir()]
    for file in obstore.list(source).collect():
        spans = [(at, min(file["size"], at + PART)) for at in range(0, file["size"], PART)]
        jobs += [reads.submit(get, file["path"], *span) for span in spans]
    for job in jobs: job.result()
"""
UPLOAD = """
import sys, pathlib, obstore
store = obstore.store.from_url(sys.argv[2], client_options={"allow_http": True})
for path in pathlib.Path(sys.argv[1]).iterdir(): obstore.put(store, path.name, path)
"""


def run(bench: Bench) -> Iterator[Record]:
    (folder := bench.scratch / "s3").mkdir()
    with servers.s3_server(folder) as port:
        proxy = servers.Proxy(port, delay=0.03)
        os.environ.update(servers.environment(proxy.port))
        for kind in ("llama-4gb", "small-tensors"):
            source = f"s3://{servers.BUCKET}/{kind}"
            run_once([sys.executable, "-c", UPLOAD, bench.model(kind), source])
            output = bench.quantized(kind, "fp8-channel")
            ours, theirs = [], []
            for i in range(bench.repeats):
                ours.append(run_once([*FP8CONV, "quantize", source, f"{source}-ours-{i}"]))
                theirs.append(
                    run_once(
                        [sys.executable, "-c", BASELINE, source, f"{source}-theirs-{i}", output]
                    )
                )
            bench.drop(kind)
            seconds, baseline = (
                statistics.median(run[0] for run in runs) for runs in (ours, theirs)
            )
            yield {
                "work": f"{kind}, S3 to S3",
                "fp8conv": round(seconds, 1),
                "obstore": round(baseline, 1),
                "ratio": round(seconds / baseline, 2),
                "GB": round(max(memory for _, memory in ours), 2),
            }
