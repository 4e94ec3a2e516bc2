"""The floor: a process that only moves the bytes of a conversion.

Its one argument is JSON: `read` (files), `write` (sizes by path), `threads`, `sync` and `cuda`.
"""

import ctypes
import itertools
import json
import os
import sys
import threading

STRIPE = 4 << 20


def start_cuda() -> None:
    driver, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    if driver.cuInit(0) or driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0):
        os._exit(3)


def main(read: list[str], write: dict[str, int], threads: int, sync: bool, cuda: bool) -> None:
    if cuda:
        start_cuda()
    libc, big = ctypes.CDLL(None), ctypes.c_int64
    sources = [os.open(path, os.O_RDONLY) for path in read]
    reads = [(fd, at) for fd in sources for at in range(0, os.fstat(fd).st_size, STRIPE)]
    sinks = {os.open(path, os.O_WRONLY | os.O_CREAT, 0o666): size for path, size in write.items()}
    for fd, size in sinks.items():
        libc.fallocate(fd, 0, big(0), big(size))
    piece = max(4096, sum(sinks.values()) // len(reads) // 4096 * 4096)
    writes = [
        (fd, at, min(piece, size - at))
        for fd, size in sinks.items()
        for at in range(0, size, piece)
    ]
    writes.sort(key=lambda job: job[1] / sinks[job[0]])  # The files take turns, and end together.
    # Each thread reads a run of its own, so that read-ahead works on a cold cache.
    run = -(-len(reads) // threads)
    reads = [job for i in range(run) for job in reads[i::run]]
    steps, unsynced = iter(list(itertools.zip_longest(reads, writes))), iter(list(sinks))
    written = threading.Barrier(threads)

    def work() -> None:
        buffer = memoryview(bytearray(max(STRIPE, piece)))
        for source, sink in steps:
            if source:
                os.preadv(source[0], [buffer[:STRIPE]], source[1])
            if sink:
                os.pwrite(sink[0], buffer[: sink[2]], sink[1])
                if sync:
                    libc.sync_file_range(sink[0], big(sink[1]), big(sink[2]), 2)
        written.wait()
        for fd in unsynced if sync else ():
            os.fsync(fd)

    workers = [threading.Thread(target=work) for _ in range(threads)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    os._exit(0)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
