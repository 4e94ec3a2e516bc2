"""An S3 server on loopback, and a proxy in front of it that adds delay and faults."""

import itertools
import os
import re
import shutil
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

HOST, BUCKET = "127.0.0.1", "models"
KEY, SECRET = "dummy-key", "dummy-secret"


def environment(port: int) -> dict[str, str]:
    """With credentials at hand, no client looks for a metadata service."""
    return {
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_REGION": "us-east-1",
        "AWS_ENDPOINT_URL": f"http://{HOST}:{port}",
        "AWS_EC2_METADATA_DISABLED": "true",
    }


def free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server((HOST, 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]


@contextmanager
def s3_server(folder: Path) -> Iterator[int]:
    """The port of SeaweedFS if `weed` is on PATH, else of moto's server. BUCKET exists."""
    port, *others = free_ports(8)
    command = [sys.executable, "-m", "moto.server", "-H", HOST, "-p", str(port)]
    if shutil.which("weed"):
        names = [
            "s3.port.grpc",
            *(
                f"{part}.port{kind}"
                for part in ("master", "volume", "filer")
                for kind in ("", ".grpc")
            ),
        ]
        command = ["weed", "server", f"-dir={folder}", f"-ip={HOST}", f"-ip.bind={HOST}", "-s3"]
        command += [f"-s3.port={port}", *(f"-{n}={p}" for n, p in zip(names, others, strict=True))]
        command += [
            "-s3.port.iceberg=0",
            "-volume.max=100",
            "-master.volumeSizeLimitMB=1000",
            "-master.raftHashicorp",
        ]
    quiet = subprocess.DEVNULL
    with subprocess.Popen(
        command, stdout=quiet, stderr=quiet, cwd=folder, env=os.environ | environment(port)
    ) as server:
        try:
            _make_bucket(port, server)
            yield port
        finally:
            server.kill()


def _make_bucket(port: int, server: subprocess.Popen[bytes]) -> None:
    import boto3
    from botocore.exceptions import BotoCoreError, ClientError

    client = boto3.client(
        "s3",
        "us-east-1",
        endpoint_url=f"http://{HOST}:{port}",
        aws_access_key_id=KEY,
        aws_secret_access_key=SECRET,
    )
    deadline = time.monotonic() + 120
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(BotoCoreError, ClientError):
            client.create_bucket(Bucket=BUCKET)
        with suppress(BotoCoreError, ClientError):
            client.put_object(Bucket=BUCKET, Key="ready", Body=bytes(100_000))
            return
        time.sleep(0.2)
    raise RuntimeError("the S3 server did not start")


class Proxy:
    """`fault(method, path)` may return "drop" (before the answer), "cut" (within it), or a status
    line to answer with, such as "503 Slow Down"."""

    def __init__(self, upstream: int, delay: float = 0) -> None:
        self.upstream, self.delay = upstream, delay
        self.fault: Callable[[str, str], str | None] = lambda method, path: None
        self.requests: list[tuple[str, str]] = []
        self.bytes_sent = 0
        self._listener = socket.create_server((HOST, 0), backlog=256)
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self) -> None:
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=(client,), daemon=True).start()

    def _serve(self, client: socket.socket) -> None:
        with suppress(OSError), client, socket.create_connection((HOST, self.upstream)) as server:
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            cut = threading.Event()
            threading.Thread(target=self._answer, args=(server, client, cut), daemon=True).start()
            with suppress(OSError):
                self._forward(client, server, cut)
            server.shutdown(socket.SHUT_RDWR)
            client.shutdown(socket.SHUT_RDWR)

    def _forward(self, client: socket.socket, server: socket.socket, cut: threading.Event) -> None:
        stream = client.makefile("rb")
        while head := b"".join(itertools.takewhile(lambda line: line != b"\r\n", stream)):
            method, path = head.decode().split()[:2]
            length = re.search(rb"(?i)\ncontent-length: *(\d+)", head)
            body = stream.read(int(length[1]) if length else 0)
            self.requests.append((method, path))
            time.sleep(self.delay)
            fault = self.fault(method, path)
            if fault == "drop":
                return
            if fault and fault[0].isdigit():
                client.sendall(f"HTTP/1.1 {fault}\r\nContent-Length: 0\r\n\r\n".encode())
                continue
            if fault == "cut":
                cut.set()
            server.sendall(head + b"\r\n")
            server.sendall(body)

    def _answer(self, server: socket.socket, client: socket.socket, cut: threading.Event) -> None:
        buffer = memoryview(bytearray(1 << 20))
        with suppress(OSError):
            while (count := server.recv_into(buffer)) and not cut.is_set():
                self.bytes_sent += count
                client.sendall(buffer[:count])
            client.sendall(buffer[: count * 3 // 4])
            client.shutdown(socket.SHUT_RDWR)
