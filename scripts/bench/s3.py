"""S3 to S3 with 30 ms added to each request, beside obstore moving the same bytes."""

import json
import os
import statistics
import sys
from collections.abc import Iterator

from bench import servers
from bench.commands import FP8CONV, Bench, Record, run_once, shards

# Sixteen ranged reads at a time and, alongside, a multipart upload for each output file.
BASELINE = """
import json, sys, obstore
from concurrent.futures import ThreadPoolExecutor
from obstore.store import from_url
source, sink = (from_url(url, client_options={"allow_http": True}) for url in sys.argv[1:3])
PART, sizes = 8 << 20, json.loads(sys.argv[3])
data = open("/dev/urandom", "rb").read(PART)
def get(path, start, end): obstore.get_range(source, path, start=start, end=end)
def put(i):
    parts = (data[: min(PART, sizes[i] - at)] for at in range(0, sizes[i], PART))
    obstore.put(sink, str(i), parts, chunk_size=PART, max_concurrency=12)
with ThreadPoolExecutor(16) as reads, ThreadPoolExecutor(16) as writes:
    jobs = [writes.submit(put, i) for i in range(len(sizes))]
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
            sizes = json.dumps(
                [p.stat().st_size for p in shards(bench.quantized(kind, "fp8-channel"))]
            )
            bench.drop(kind)
            ours, theirs = [], []
            for i in range(bench.repeats):
                ours.append(run_once([*FP8CONV, "quantize", source, f"{source}-ours-{i}"]))
                theirs.append(
                    run_once(
                        [sys.executable, "-c", BASELINE, source, f"{source}-theirs-{i}", sizes]
                    )
                )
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
