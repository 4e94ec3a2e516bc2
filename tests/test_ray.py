"""A Ray cluster on loopback: a head that takes no tasks, and two worker nodes."""

import os
import signal
import socketserver
import subprocess
import sys
import threading

import psutil
import pytest
import synthetic
from checkpoints import UP, flip_bit, model_tensors, save, snapshot
from tiny_models import save_tiny

import fp8conv
from fp8conv import InputError, MachineError
from fp8conv.runtime.local_ray import LOOPBACK, offline_environment

pytestmark = pytest.mark.xdist_group("ray")
SMALL = {"max_shard_size": "100kB"}  # Parts q from k and v, and gate from up.


class Recorder(socketserver.StreamRequestHandler):
    def handle(self):
        self.server.requests.append(self.rfile.readline().decode().strip())
        self.wfile.write(b"HTTP/1.1 502 Bad Gateway\r\nContent-Length: 0\r\n\r\n")


@pytest.fixture(scope="module", autouse=True)
def outside_requests():
    """A proxy that records requests for other hosts and forwards none, so that no test here can
    reach a metadata service, even when it fails."""
    with (
        socketserver.ThreadingTCPServer((LOOPBACK, 0), Recorder) as proxy,
        pytest.MonkeyPatch.context() as patch,
    ):
        proxy.requests = []
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://{LOOPBACK}:{proxy.server_address[1]}"
        for name, value in {"http_proxy": url, "https_proxy": url, "no_proxy": LOOPBACK}.items():
            patch.setenv(name, value)
            patch.setenv(name.upper(), value)
        yield proxy.requests
        proxy.shutdown()


@pytest.fixture(scope="module")
def address(tmp_path_factory, outside_requests):
    import ray
    from ray.cluster_utils import Cluster

    node = {"node_ip_address": LOOPBACK, "object_store_memory": 100 << 20}
    with offline_environment(tmp_path_factory.mktemp("home")):
        cluster = Cluster(True, head_node_args=node | {"num_cpus": 0, "include_dashboard": False})
        try:
            for _ in range(2):
                cluster.add_node(num_cpus=1, **node)
            ray.init(cluster.address, _node_ip_address=LOOPBACK)
        except BaseException:
            cluster.shutdown()
            raise
    yield cluster.address
    ray.shutdown()
    cluster.shutdown()
    assert outside_requests == []


def test_every_command_gives_the_bytes_of_one_process(tmp_path, address):
    source, seen = save(tmp_path / "in", shards=3), []
    for name, options in (("one", {}), ("ray", {"ray": address})):
        summary = fp8conv.quantize(
            source,
            tmp_path / name,
            "fp8-tensor",
            progress=lambda *p: seen.append(p),
            **SMALL,
            **options,
        )
        fp8conv.dequantize(tmp_path / name, tmp_path / f"{name}-back", **SMALL, **options)
    assert summary.device.startswith("Ray, 2 nodes: cpu")
    assert seen[-1][0] == seen[-1][1] > 0
    assert snapshot(tmp_path / "ray") == snapshot(tmp_path / "one")
    assert snapshot(tmp_path / "ray-back") == snapshot(tmp_path / "one-back")
    assert fp8conv.verify(tmp_path / "ray", source, ray=address).ok
    flip_bit(tmp_path / "ray", UP)
    assert [problem.name for problem in fp8conv.verify(tmp_path / "ray", ray=address).problems] == [
        UP
    ]


def test_workers_write_what_the_driver_fitted(tmp_path, address):
    source = save_tiny("LlamaForCausalLM", tmp_path / "in")
    options = {"fit": True, "tokens": 2048} | SMALL
    assert fp8conv.quantize(source, tmp_path / "one", "nvfp4", **options).fit.fitted
    fp8conv.quantize(source, tmp_path / "ray", "nvfp4", ray=address, **options)
    assert snapshot(tmp_path / "ray") == snapshot(tmp_path / "one")


def test_a_worker_killed_mid_shard_is_replaced(tmp_path, address):
    config, killed = synthetic.llama(layers=1, vocab=64), []
    synthetic.write(tmp_path / "in", config, synthetic.decoder(config), shards=2)

    def kill_a_busy_worker(*_):
        for process in psutil.Process().children(recursive=True) if not killed else ():
            try:
                if any(file.path.endswith(".part") for file in process.open_files()):
                    process.send_signal(signal.SIGKILL)
                    return killed.append(process)
            except psutil.NoSuchProcess:
                pass

    options = {"max_shard_size": "60MB", "sync": False}
    fp8conv.quantize(
        tmp_path / "in",
        tmp_path / "ray",
        "fp8-tensor",
        ray=address,
        progress=kill_a_busy_worker,
        **options,
    )
    fp8conv.quantize(tmp_path / "in", tmp_path / "one", "fp8-tensor", **options)
    assert killed
    assert snapshot(tmp_path / "ray") == snapshot(tmp_path / "one")


def test_a_workers_error_arrives_as_itself(tmp_path, address):
    tensors = model_tensors()
    tensors[UP][0, 0] = float("nan")
    with pytest.raises(InputError, match=f"^{UP} holds NaN"):
        fp8conv.quantize(save(tmp_path / "in", tensors), tmp_path / "out", ray=address)
    assert not (tmp_path / "out").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="uses /proc")
def test_unfit_workers_are_reported_at_the_start(tmp_path, address, monkeypatch):
    source = save(tmp_path / "in")
    (tmp_path / "out").mkdir()
    monkeypatch.chdir(tmp_path)
    # Each process has its own /proc/self/cwd, as each machine has its own local disk.
    with pytest.raises(InputError, match=r"Ray node .* cannot see the same"):
        fp8conv.quantize("/proc/self/cwd/in", tmp_path / "out", ray=address)
    with pytest.raises(InputError, match=r"Ray node .* cannot see /proc/self/cwd/out"):
        fp8conv.quantize(source, "/proc/self/cwd/out", ray=address)
    with pytest.raises(MachineError, match="has no GPUs"):
        fp8conv.quantize(source, tmp_path / "out", ray=address, device="cuda")
    monkeypatch.setattr("fp8conv.runtime.cluster.VERSION", "9.9")
    with pytest.raises(InputError, match=r"has fp8conv \S+; install fp8conv 9\.9"):
        fp8conv.quantize(source, tmp_path / "out", ray=address)
    assert os.listdir(tmp_path / "out") == []


def test_gpus_that_we_cannot_use_leave_auto_on_the_cpu(tmp_path):
    script = """
import pathlib, sys, ray, fp8conv
from fp8conv.runtime.local_ray import LOOPBACK, offline_environment
with offline_environment(pathlib.Path(sys.argv[3])):
    ray.init("local", num_gpus=1, include_dashboard=False, _node_ip_address=LOOPBACK)
print(fp8conv.quantize(*sys.argv[1:3], ray="auto").device)
"""
    (tmp_path / "home").mkdir()
    arguments = [save(tmp_path / "in"), tmp_path / "out", tmp_path / "home"]
    no_such_gpu = os.environ | {"CUDA_VISIBLE_DEVICES": "99"}
    device = subprocess.check_output(
        [sys.executable, "-P", "-c", script, *arguments], text=True, timeout=200, env=no_such_gpu
    )
    assert "Ray, 1 node: cpu" in device


def test_an_empty_address_starts_no_cluster(tmp_path):
    with pytest.raises(InputError, match="--ray is empty"):
        fp8conv.quantize(save(tmp_path / "in"), tmp_path / "out", ray="")


def test_nothing_of_ray_local_leaves_loopback(tmp_path, outside_requests):
    """Ray is imported first, as a user's program may have done."""
    script = """
import os, sys, time, psutil, ray, fp8conv
hosts, environment = set(), dict(os.environ)
def look(*_):
    time.sleep(0 if hosts else 2)  # Ray's usage module starts in the background.
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        try: hosts.update(c.laddr.ip for c in process.net_connections() if c.status == "LISTEN")
        except psutil.NoSuchProcess: pass
print(fp8conv.quantize(*sys.argv[1:], ray="local", progress=look).device, *hosts, sep="\\n")
assert os.environ["HOME"] == environment["HOME"]
"""
    command = [sys.executable, "-P", "-c", script, save(tmp_path / "in"), tmp_path / "out"]
    device, *hosts = subprocess.check_output(command, text=True, timeout=200).splitlines()
    assert device.startswith("Ray, 1 node")
    assert outside_requests == []
    assert hosts and all(host.endswith(LOOPBACK) or host == "::1" for host in hosts), hosts
    assert fp8conv.verify(tmp_path / "out").ok
