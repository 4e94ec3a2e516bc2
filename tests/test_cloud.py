"""Object storage, against a real S3 server on loopback."""

import itertools
import random
import subprocess
import time
import uuid

import boto3
import pytest
from bench import servers
from checkpoints import COMMAND, LLAMA, STACKED, UP, flip_bit, model_tensors, run, save, snapshot
from tensors import weights

import fp8conv
from fp8conv import CheckError, InputError, MachineError

SMALL = {"max_shard_size": "300kB"}
pytestmark = pytest.mark.xdist_group("s3")


@pytest.fixture(scope="module")
def port(tmp_path_factory):
    with servers.s3_server(tmp_path_factory.mktemp("s3")) as port:
        yield port


class Bucket:
    """A fresh prefix. The tests reach it through boto3, and fp8conv through the proxy."""

    def __init__(self, port):
        self.prefix, self.proxy = uuid.uuid4().hex, servers.Proxy(port)
        self.client = boto3.client("s3", endpoint_url=f"http://{servers.HOST}:{port}")

    def url(self, name):
        return f"s3://{servers.BUCKET}/{self.prefix}/{name}"

    def upload(self, folder, name):
        for file, data in snapshot(folder, manifest=True).items():
            self.client.put_object(
                Bucket=servers.BUCKET, Key=f"{self.prefix}/{name}/{file}", Body=data
            )
        return self.url(name)

    def snapshot(self, name, manifest=False):
        prefix = f"{self.prefix}/{name}/"
        listed = self.client.list_objects_v2(Bucket=servers.BUCKET, Prefix=prefix).get(
            "Contents", []
        )
        keys = [
            item["Key"] for item in listed if manifest or not item["Key"].endswith("manifest.json")
        ]
        return {
            key.removeprefix(prefix): self.client.get_object(Bucket=servers.BUCKET, Key=key)[
                "Body"
            ].read()
            for key in keys
        }


@pytest.fixture
def bucket(port, monkeypatch):
    for key, value in servers.environment(port).items():
        monkeypatch.setenv(key, value)
    bucket = Bucket(port)
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{servers.HOST}:{bucket.proxy.port}")
    yield bucket
    bucket.proxy.close()


@pytest.fixture
def source(tmp_path):
    folder = save(tmp_path / "in", shards=3)
    (folder / "sub dir").mkdir()
    (folder / "sub dir/é+%20#[1].txt").write_text("a")
    (folder / "empty").write_text("")
    return folder


@pytest.mark.parametrize("recipe", ["fp8-tensor", "mxfp8-swizzled", "int8-weight-only"])
def test_every_command_gives_the_same_bytes_as_on_disk(
    tmp_path, bucket, source, recipe, small_stripes
):
    remote = bucket.upload(source, "in")
    fp8conv.quantize(source, tmp_path / "out", recipe, **SMALL)
    fp8conv.quantize(remote, bucket.url("out"), recipe, **SMALL)
    assert bucket.snapshot("out") == snapshot(tmp_path / "out")
    assert fp8conv.verify(bucket.url("out"), remote).problems == []
    assert fp8conv.inspect(bucket.url("out")).rows == fp8conv.inspect(tmp_path / "out").rows
    fp8conv.dequantize(tmp_path / "out", tmp_path / "back")
    fp8conv.dequantize(bucket.url("out"), bucket.url("back/"))
    assert bucket.snapshot("back") == snapshot(tmp_path / "back")

    bucket.proxy.requests.clear()
    assert fp8conv.quantize(remote, bucket.url("out"), recipe, **SMALL).status == "up to date"
    assert {method for method, _ in bucket.proxy.requests} <= {"GET", "HEAD"}


def test_stacked_experts_are_read_once_and_headers_alone_suffice_to_plan(tmp_path, bucket):
    source = save(tmp_path / "in", config=STACKED)
    remote, size = bucket.upload(source, "in"), (source / "model.safetensors").stat().st_size
    fp8conv.inspect(remote), fp8conv.quantize(remote, tmp_path / "out", dry_run=True)
    assert bucket.proxy.bytes_sent < size / 10
    fp8conv.quantize(remote, tmp_path / "out")
    assert bucket.proxy.bytes_sent < size * 1.3


def test_one_file_to_one_file(tmp_path, bucket, source):
    remote = bucket.upload(save(tmp_path / "one", config=None, tensors=model_tensors()), "one")
    fp8conv.quantize(f"{remote}/model.safetensors", bucket.url("out/m.safetensors"), "comfyui-fp8")
    fp8conv.quantize(
        tmp_path / "one/model.safetensors", tmp_path / "out/m.safetensors", "comfyui-fp8"
    )
    assert bucket.snapshot("out") == snapshot(tmp_path / "out")
    assert "checksums" in fp8conv.verify(bucket.url("out/m.safetensors")).checked


@pytest.mark.parametrize("fault", ["503", "drop", "cut"])
def test_faults_on_the_way_are_retried(tmp_path, bucket, fault):
    source = save(
        tmp_path / "in", model_tensors() | {UP: weights(5000, 4096)}, LLAMA
    )  # Several parts.
    remote, seen, rng, injected = bucket.upload(source, "in"), set(), random.Random(0), []

    def first_try_fails(method, path):
        if (method, path) in seen and (method != "GET" or rng.random() < 0.7):
            return None
        seen.add((method, path))
        injected.append(method)
        return None if fault == "cut" and method == "POST" else fault

    bucket.proxy.fault = first_try_fails
    fp8conv.quantize(remote, bucket.url("out"))
    fp8conv.quantize(source, tmp_path / "out")
    assert bucket.snapshot("out") == snapshot(tmp_path / "out")
    assert {"GET", "PUT", "POST"} <= set(injected)


def test_a_kill_leaves_no_model_and_a_rerun_resumes(tmp_path, bucket, source):
    remote, shards = bucket.upload(source, "in"), itertools.count()
    command = ["quantize", remote, bucket.url("out"), "--max-shard-size", "300kB", "--workers", "1"]

    def kill_at_the_fourth_shard(method, path):
        if method == "PUT" and path.endswith(".safetensors") and next(shards) == 3:
            time.sleep(0.5)
            process.kill()

    bucket.proxy.fault = kill_at_the_fourth_shard
    with subprocess.Popen([*COMMAND, *command]) as process:
        assert process.wait() == -9
    assert not {"config.json", "model.safetensors.index.json"} & bucket.snapshot("out").keys()
    assert "3 resumed" in run(*command).stdout
    fp8conv.quantize(source, tmp_path / "out", **SMALL)
    assert bucket.snapshot("out") == snapshot(tmp_path / "out")


def test_a_changed_source_is_never_mixed_in(tmp_path, bucket, source):
    remote, out = bucket.upload(source, "in"), bucket.url("out")
    fp8conv.quantize(remote, out, **SMALL)
    before = bucket.snapshot("out")
    flip_bit(source, UP, byte=1)
    bucket.upload(source, "in")
    with pytest.raises(InputError, match="add --overwrite"):
        fp8conv.quantize(remote, out, **SMALL)

    def change_it_again(method, path):
        if path.endswith("started.json") and method == "PUT":
            flip_bit(source, UP, byte=3)
            bucket.upload(source, "in")

    bucket.proxy.fault = change_it_again
    with pytest.raises(MachineError, match="changed while it was being read"):
        fp8conv.quantize(remote, out, overwrite=True, **SMALL)
    assert {
        name: data for name, data in bucket.snapshot("out").items() if "-work/" not in name
    } == before

    bucket.proxy.fault = lambda *_: None
    fp8conv.quantize(remote, out, overwrite=True)
    fp8conv.quantize(source, tmp_path / "out")
    assert bucket.snapshot("out") == snapshot(tmp_path / "out")


def test_objects_too_large_to_copy_are_moved_in_parts(tmp_path, bucket, source, monkeypatch):
    monkeypatch.setattr("fp8conv.storage.cloud.LARGEST_COPY", 1000)
    fp8conv.quantize(source, bucket.url("out"), min_sqnr=1)
    assert fp8conv.verify(bucket.url("out"), source).problems == []


def test_refusals_publish_nothing(bucket, source):
    remote = bucket.upload(source, "in")
    with pytest.raises(CheckError):
        fp8conv.quantize(remote, bucket.url("out"), min_sqnr=99)
    assert bucket.snapshot("out", manifest=True) == {}
    with pytest.raises(InputError, match="which fp8conv did not write"):
        fp8conv.quantize(source, remote, overwrite=True)
    with pytest.raises(InputError, match="one inside the other"):
        fp8conv.quantize(remote, f"{remote}/out")
    with pytest.raises(InputError, match="is empty or does not exist"):
        fp8conv.inspect(bucket.url("nothing"))
    with pytest.raises(InputError, match="NoSuchBucket"):
        fp8conv.inspect("s3://no-such-bucket/x")


def test_signatures_and_secrets_reach_no_output(tmp_path, bucket, source, monkeypatch):
    bucket.upload(save(tmp_path / "one", model_tensors(), None), "one")
    signer = boto3.client("s3", config=boto3.session.Config(signature_version="s3v4"))
    where = {"Bucket": servers.BUCKET, "Key": f"{bucket.prefix}/one/model.safetensors"}
    signed = signer.generate_presigned_url("get_object", where)
    result = run(
        "quantize",
        signed,
        tmp_path / "out.safetensors",
        "-r",
        "comfyui-fp8",
        "--json",
        "--report",
        tmp_path / "r.html",
    )
    assert result.returncode == 0, result.stderr
    texts = [result.stdout, result.stderr, *(path.read_text() for path in tmp_path.glob("*.[jh]*"))]

    monkeypatch.setattr("fp8conv.storage.cloud.RETRIES", 1)
    bucket.proxy.fault = lambda *_: "503"
    for url in (signed, bucket.url("one")):
        with pytest.raises(MachineError, match="503") as failure:
            fp8conv.inspect(url)
        texts.append(str(failure.value))
    assert len(texts) == 6
    for secret in (servers.KEY, servers.SECRET, signed.rpartition("=")[2]):
        assert not any(secret in text for text in texts)
