"""Object storage, against a real S3 server on loopback."""

import itertools
import random
import shutil
import signal
import subprocess
import sys
import threading
import time
import uuid
from urllib.parse import unquote

import boto3
import kill_test
import pytest
from adapters import Trained
from bench import servers
from checkpoints import COMMAND, LLAMA, STACKED, UP, flip_bit, model_tensors, run, save, snapshot
from tensors import weights
from tiny_models import ids_file, save_tiny

import fp8conv
from fp8conv import CheckError, InputError, MachineError
from fp8conv.runtime.shards import ShardRun

SMALL = {"max_shard_size": "300kB"}
pytestmark = pytest.mark.xdist_group("s3")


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
def bucket(port, s3_environment, monkeypatch):
    bucket = Bucket(port)
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{servers.HOST}:{bucket.proxy.port}")
    yield bucket
    bucket.proxy.close()


@pytest.fixture
def source(tmp_path):
    folder = save(tmp_path / "in", shards=3)
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/é +%20#[1].jinja").write_text("a")
    (folder / "README.md").write_text("")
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


def test_a_model_runs_from_a_bucket_as_from_disk(tmp_path, bucket):
    source = save_tiny("MixtralForCausalLM", tmp_path / "tiny")
    fp8conv.quantize(source, tmp_path / "out")
    remote = bucket.upload(tmp_path / "out", "out"), bucket.upload(source, "in")
    options = {"logits": True, "text": ids_file(tmp_path)}
    expected = fp8conv.verify(tmp_path / "out", source, **options).logits
    assert expected.kl > 0
    assert fp8conv.verify(*remote, **options).logits == expected


def test_a_changed_side_file_of_a_remote_adapter_makes_the_output_stale(tmp_path, bucket):
    trained = Trained(tmp_path)
    (trained.adapter / "chat_template.jinja").write_text("old")
    options = {"adapter": bucket.upload(trained.adapter, "lora")}
    fp8conv.quantize(trained.base, tmp_path / "out", **options)
    assert fp8conv.quantize(trained.base, tmp_path / "out", **options).status == "up to date"
    key = f"{bucket.prefix}/lora/chat_template.jinja"
    bucket.client.put_object(Bucket=servers.BUCKET, Key=key, Body=b"new")
    fp8conv.quantize(trained.base, tmp_path / "out", overwrite=True, **options)
    assert (tmp_path / "out/chat_template.jinja").read_text() == "new"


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


@pytest.mark.parametrize("fault", ["503 Slow Down", "drop", "cut"])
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
    monkeypatch.setattr("fp8conv.storage.cloud.MAX_COPY_BYTES", 1000)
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
    bucket.proxy.fault = lambda *_: "503 Slow Down"
    for url in (signed, bucket.url("one")):
        with pytest.raises(MachineError, match="503") as failure:
            fp8conv.inspect(url)
        texts.append(str(failure.value))
    assert len(texts) == 6
    for secret in (servers.KEY, servers.SECRET, signed.rpartition("=")[2]):
        assert not any(secret in text for text in texts)


def test_kills_at_random_moments(tmp_path, s3_environment):
    landed = kill_test.run(tmp_path, kill_test.Prefix("killed"), kills=10, seed=1)
    assert landed["writing"] >= 2 and landed["publishing"] >= 2, landed


def is_shard_upload(method, path):
    return method == "PUT" and path.endswith(".safetensors")


def test_a_second_run_on_a_prefix_is_refused_while_the_first_lives(tmp_path, bucket, source):
    outcomes = []

    def second_run(*_):
        if not outcomes:
            outcomes.append(run("quantize", source, bucket.url("out"), "-r", "int8", "--overwrite"))

    fp8conv.quantize(source, bucket.url("out"), progress=second_run, **SMALL)
    assert (outcomes[0].returncode, "another fp8conv is writing" in outcomes[0].stderr) == (2, True)
    assert fp8conv.verify(bucket.url("out"), source).problems == []


@pytest.mark.parametrize("ending", ["finishes", "fails"])
def test_a_run_that_was_given_up_for_dead_touches_nothing(bucket, source, monkeypatch, ending):
    """The first run is frozen for longer than its lease, as on a machine that is suspended."""
    short_lease = "from fp8conv.storage import lease; lease.EXPIRES_AFTER = 1; "
    script = short_lease + "from fp8conv.cli.app import main; main()"
    arguments = [
        "quantize",
        source,
        bucket.url("out"),
        "--max-shard-size",
        "300kB",
        "--workers",
        "1",
    ]
    frozen = threading.Event()

    def freeze(method, path):
        if is_shard_upload(method, path) and not frozen.is_set():
            first.send_signal(signal.SIGSTOP)
            frozen.set()

    bucket.proxy.fault = freeze
    command = [sys.executable, "-P", "-c", script, *arguments]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as first:
        try:
            assert frozen.wait(60)
            monkeypatch.setattr("fp8conv.storage.lease.EXPIRES_AFTER", 1, raising=False)
            fp8conv.quantize(source, bucket.url("out"), "int8", overwrite=True, **SMALL)
            published = bucket.snapshot("out", manifest=True)
            if ending == "fails":
                shutil.rmtree(source)
        finally:
            first.send_signal(signal.SIGCONT)
        assert first.wait() == 3
    assert bucket.snapshot("out", manifest=True) == published


@pytest.mark.parametrize("overwrite", [[], ["--overwrite"]])
def test_uploads_after_a_kill_are_not_replaced(tmp_path, bucket, source, overwrite, monkeypatch):
    def kill_at_the_first_file(method, path):
        if method == "PUT" and "-work/" not in path:
            process.kill()
            return "drop"

    bucket.proxy.fault = kill_at_the_first_file
    with subprocess.Popen([*COMMAND, "quantize", source, bucket.url("out")]) as process:
        assert process.wait() == -9
    # The proxy may still hold uploads of the killed run. It goes on dropping those.
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{servers.HOST}:{bucket.proxy.upstream}")
    (mine := tmp_path / "mine").mkdir()
    for name in ("README.md", "model.safetensors"):
        (mine / name).write_text("mine")
    bucket.upload(mine, "out")
    result = run("quantize", source, bucket.url("out"), *overwrite)
    assert (result.returncode, "which fp8conv did not write" in result.stderr) == (2, True)
    assert snapshot(mine).items() <= bucket.snapshot("out").items()


def test_an_upload_during_the_run_is_not_replaced(tmp_path, bucket, source):
    (mine := tmp_path / "mine").mkdir()
    (mine / "README.md").write_text("mine")

    def upload(method, path):
        if method == "PUT" and path.endswith("started.json"):
            bucket.upload(mine, "out")

    bucket.proxy.fault = upload
    with pytest.raises(InputError, match=r"README\.md appeared during the run"):
        fp8conv.quantize(source, bucket.url("out"))
    assert bucket.snapshot("out")["README.md"] == b"mine"


def test_a_failure_waits_for_uploads_that_are_closing(tmp_path, bucket, monkeypatch):
    """The NaN is reported only once another shard's upload is under way."""
    tensors, uploading, run_batch = model_tensors(), threading.Event(), ShardRun.run
    tensors[UP][-1, -1] = float("nan")

    def upload_slowly(*request):
        if is_shard_upload(*request):
            uploading.set()
            time.sleep(1.5)

    def fail_during_an_upload(*arguments):
        try:
            run_batch(*arguments)
        except InputError:
            uploading.wait(60)
            raise

    bucket.proxy.fault = upload_slowly
    monkeypatch.setattr(ShardRun, "run", fail_during_an_upload)
    with pytest.raises(InputError, match="holds NaN"):
        fp8conv.quantize(save(tmp_path / "in", tensors), bucket.url("out"), workers=4, **SMALL)
    assert uploading.is_set()
    time.sleep(2)
    assert bucket.snapshot("out", manifest=True) == {}


def test_overwrite_sets_aside_an_edited_card(tmp_path, bucket, source):
    fp8conv.quantize(source, bucket.url("out"))
    (mine := tmp_path / "mine").mkdir()
    (mine / "README.md").write_text("mine")
    bucket.upload(mine, "out")
    summary = fp8conv.quantize(source, bucket.url("out"), "int8", overwrite=True)
    place = summary.set_aside["README.md"].removeprefix(bucket.url("out/"))
    assert bucket.snapshot("out")[place] == b"mine"
    verdict = fp8conv.verify(bucket.url("out"), source)
    assert (verdict.problems, verdict.notes) == ([], [])


@pytest.mark.parametrize("key", ["run#2", "run?2", "run%202", "run 2"])
def test_a_key_is_taken_as_typed(bucket, source, key):
    summary = fp8conv.quantize(source, bucket.url(key))
    assert summary.destination == bucket.url(key)
    assert "config.json" in bucket.snapshot(key)
    assert fp8conv.verify(bucket.url(key)).ok


def test_single_files_need_no_permission_to_list(tmp_path, bucket, port):
    remote = bucket.upload(save(tmp_path / "one", model_tensors(), None), "one")

    def deny_listing_and_what_is_missing(method, path):
        if "list-type" in path:
            return "403 Forbidden"
        if method in ("GET", "HEAD"):
            key = unquote(path).split("/", 2)[2]
            listed = bucket.client.list_objects_v2(Bucket=servers.BUCKET, Prefix=key)
            if key not in [item["Key"] for item in listed.get("Contents", [])]:
                return "403 Forbidden"

    bucket.proxy.fault = deny_listing_and_what_is_missing
    out = bucket.url("out/m.safetensors")
    fp8conv.quantize(f"{remote}/model.safetensors", out, "comfyui-fp8")
    assert fp8conv.verify(out, f"{remote}/model.safetensors").ok
    assert len(bucket.snapshot("out", manifest=True)) == 2
    with pytest.raises(InputError, match="s3:ListBucket"):
        fp8conv.inspect(remote)


def test_bulk_deletion_is_not_needed(tmp_path, bucket, source, monkeypatch):
    monkeypatch.setattr("fp8conv.storage.cloud.RETRIES", 1)
    bucket.proxy.fault = lambda _, path: "400 Bad Request" if "?delete" in path else None
    fp8conv.quantize(source, bucket.url("out"))
    assert fp8conv.verify(bucket.url("out")).ok


def test_a_bucket_in_another_region_is_named(bucket):
    bucket.proxy.fault = lambda *_: "301 Moved Permanently\r\nx-amz-bucket-region: eu-north-1"
    with pytest.raises(InputError, match="set AWS_REGION=eu-north-1"):
        fp8conv.inspect(bucket.url("model"))


def test_a_fit_gives_the_same_bytes_as_on_disk(tmp_path, bucket):
    source = save_tiny("LlamaForCausalLM", tmp_path / "in")
    options = {"fit": True, "tokens": 2048}
    assert fp8conv.quantize(source, tmp_path / "out", "nvfp4", **options).fit.fitted
    fp8conv.quantize(bucket.upload(source, "in"), bucket.url("out"), "nvfp4", **options)
    assert bucket.snapshot("out") == snapshot(tmp_path / "out")
