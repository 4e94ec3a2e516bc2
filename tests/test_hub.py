"""Hub models: a real one, and a stand-in on loopback for what the real Hub cannot be made to do."""

import json
import os
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from checkpoints import UP, load, model_tensors, read_json, run, save, snapshot

import fp8conv

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
COMMIT, TOKEN = "c" * 40, "hf_dummytoken"


class Hub(BaseHTTPRequestHandler):
    """Redirects to signed URLs on another port, each of which expires after `reads allowed`
    and, like those of the Hub's CDN, is bound to the range that it was asked for with."""

    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", **headers):
        self.send_response(status)
        for key, value in (headers | {"Content_Length": len(body)}).items():
            self.send_header(key.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        state, path = self.server.state, self.path.split("?")[0]
        if path.startswith("/cdn/"):
            state["tokens at the cdn"].add(self.headers["Authorization"])
            state["reads"][self.path] = reads = state["reads"].get(self.path, 0) + 1
            start, end = map(int, re.findall(r"\d+", self.headers["Range"]))
            bound = self.path.partition("&range=")[2]
            if bound and bound != self.headers["Range"]:
                return self.reply(403)
            if reads > state["reads allowed"] or (state["broken"] and start > 0):
                return self.reply(403)
            state["sent"] += end + 1 - start
            return self.reply(206, state["files"][path[5:]][start : end + 1])
        if "owner/gated" in path and "/resolve/" in path:
            return self.reply(403, X_Error_Code="GatedRepo")
        if "owner/missing" in path:
            return self.reply(404, X_Error_Code="RepoNotFound")
        if path.endswith("/revision/v9"):
            return self.reply(404, X_Error_Code="RevisionNotFound")
        if f"/resolve/{COMMIT}/" in path:
            state["signed"] += 1
            signed = (
                f"{state['cdn']}/cdn/{path.split(COMMIT)[1][1:]}?Signature=secret{state['signed']}"
            )
            return self.reply(302, Location=f"{signed}&range={self.headers['Range'] or ''}")
        if path.endswith(f"/tree/{COMMIT}"):
            tree = [
                {"type": "file", "path": n, "size": len(d), "oid": "0"}
                for n, d in state["files"].items()
            ]
            return self.reply(200, json.dumps(tree).encode())
        if re.fullmatch(r"/api/models/owner/\w+(/revision/(v1|c{40}))?", path):
            return self.reply(200, json.dumps({"id": "owner/model", "sha": COMMIT}).encode())
        return self.reply(404)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    state = {
        "files": snapshot(save(tmp_path / "in", shards=2)),
        "reads": {},
        "sent": 0,
        "signed": 0,
        "broken": False,
        "reads allowed": 3,
        "tokens at the cdn": set(),
    }
    servers = [ThreadingHTTPServer(("127.0.0.1", 0), Hub) for _ in range(2)]
    for server in servers:
        server.state = state
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    endpoint, state["cdn"] = (f"http://127.0.0.1:{server.server_port}" for server in servers)
    for key, value in {
        "HF_ENDPOINT": endpoint,
        "HF_HUB_CACHE": tmp_path / "cache",
        "HF_TOKEN": TOKEN,
    }.items():
        monkeypatch.setenv(key, str(value))
    yield state
    for server in servers:
        server.shutdown(), server.server_close()


def test_a_model_streams_at_one_commit_and_is_not_kept(tmp_path, hub):
    size = sum(map(len, hub["files"].values()))
    assert COMMIT in run("inspect", "owner/model").stdout
    assert run("quantize", "owner/model", tmp_path / "out", "--dry-run").returncode == 0
    assert hub["sent"] < size / 5

    result = run(
        "quantize",
        "owner/model",
        tmp_path / "out",
        "--revision",
        "v1",
        "--max-shard-size",
        "200kB",
        "--json",
    )
    fp8conv.quantize(tmp_path / "in", tmp_path / "local", max_shard_size="200kB")
    assert snapshot(tmp_path / "out") == snapshot(tmp_path / "local")
    manifest = (tmp_path / "out/fp8conv-manifest.json").read_text()
    assert json.loads(manifest)["source"]["revision"] == COMMIT
    assert not re.search(f"secret|{TOKEN}", manifest + result.stdout + result.stderr)
    assert hub["tokens at the cdn"] == {None}
    assert not list((tmp_path / "cache").rglob("*.safetensors"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            ["owner/gated"],
            "is gated: ask for access at https://huggingface.co/owner/gated, then run",
        ),
        (["owner/missing"], "neither a folder here nor a model that you can see"),
        (["owner/model", "--revision", "v9"], "has no revision 'v9'"),
    ],
)
def test_a_model_out_of_reach_says_what_to_do(hub, arguments, message):
    result = run("inspect", *arguments)
    assert (result.returncode, message in result.stderr) == (2, True), result.stderr


def test_a_failing_read_shows_no_signature(tmp_path, hub):
    hub["broken"] = True
    result = run("quantize", "owner/model", tmp_path / "out")
    assert result.returncode in (2, 3)
    assert "secret" not in result.stderr


def test_a_real_model_gives_the_same_bytes_streamed_and_cached(tmp_path, smollm):
    uncached = os.environ | {"HF_HUB_CACHE": str(tmp_path / "cache")}
    assert run("quantize", SMOLLM, tmp_path / "streamed", "--no-sync", env=uncached).returncode == 0
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    result = run("quantize", SMOLLM, tmp_path / "cached", "--no-sync", env=offline)
    assert result.returncode == 0, result.stderr
    streamed, cached = (
        read_json(tmp_path / name / "fp8conv-manifest.json") for name in ("streamed", "cached")
    )
    assert streamed["source"]["revision"] == cached["source"]["revision"] == smollm.name
    assert streamed["files"]["model.safetensors"] == cached["files"]["model.safetensors"]


def test_cached_files_are_not_fetched_again(tmp_path, hub):
    folder = tmp_path / "cache/models--owner--model/snapshots" / COMMIT
    folder.parent.mkdir(parents=True)
    (tmp_path / "in").rename(folder)
    assert run("quantize", "owner/model", tmp_path / "out").returncode == 0
    assert hub["sent"] == 0


def test_each_file_is_resolved_once(tmp_path, hub):
    hub["reads allowed"] = 1000
    result = run("quantize", "owner/model", tmp_path / "out", "--max-shard-size", "200kB")
    assert result.returncode == 0
    assert hub["signed"] == len(hub["files"]) < sum(hub["reads"].values()) / 3


class PlainServer(Hub):
    def do_GET(self):
        state = self.server.state
        start, end = map(int, re.findall(r"\d+", self.headers["Range"]))
        headers = {"Content_Range": f"bytes {start}-{end}/{len(state['data'])}"} | state["headers"]
        self.reply(206, state["data"][start : end + 1], **headers)


@pytest.mark.parametrize("headers", [{}, {"ETag": 'W/"weak"'}])
def test_a_url_without_a_strong_etag_is_judged_by_its_content(tmp_path, headers):
    first, second = (
        snapshot(save(tmp_path / str(seed), model_tensors(seed=seed)))["model.safetensors"]
        for seed in (0, 1)
    )
    with ThreadingHTTPServer(("127.0.0.1", 0), PlainServer) as server:
        server.state = {"data": first, "headers": headers}
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/model.safetensors"
        arguments = url, tmp_path / "out.safetensors", "comfyui-fp8"
        statuses = [fp8conv.quantize(*arguments).status for _ in range(2)]
        server.state["data"] = second
        statuses.append(fp8conv.quantize(*arguments, overwrite=True).status)
        server.shutdown()
    assert statuses == ["written", "up to date", "written"]
    assert fp8conv.verify(tmp_path / "out.safetensors", tmp_path / "1").ok


def test_torchs_files_stream_too(tmp_path, hub):
    from test_torch_files import as_bytes, save_bin

    tensors = model_tensors()
    tensors[UP] = tensors[UP].T.contiguous().T
    hub["files"] = snapshot(save_bin(tmp_path / "bin", tensors, shards=2))
    result = run("quantize", "owner/model", tmp_path / "out")
    assert result.returncode == 0, result.stderr
    fp8conv.quantize(tmp_path / "in", tmp_path / "local")
    assert as_bytes(load(tmp_path / "out")) == as_bytes(load(tmp_path / "local"))
    assert hub["sent"] < 1.2 * sum(map(len, hub["files"].values()))
