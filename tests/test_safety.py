"""Kills, full disks, failing calls and reruns: nothing is lost, and nothing unfinished loads."""

import errno
import itertools
import os
import resource
import signal
import stat
import subprocess
import threading
import time

import kill_test
import pytest
import synthetic
from checkpoints import (
    COMMAND,
    UP,
    K,
    flip_bit,
    read_json,
    recipe_file,
    run,
    save,
    snapshot,
    write_json,
)

import fp8conv
from fp8conv import Fp8convError, InputError, MachineError
from fp8conv.output.work_folder import WorkFolder

SMALL = {"max_shard_size": "200kB", "workers": 1}


@pytest.fixture
def source(tmp_path):
    folder = save(tmp_path / "in")
    (folder / "tokenizer").mkdir()
    (folder / "tokenizer/vocab.txt").write_text("a")
    return folder


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def stamps(folder):
    return {path: path.stat().st_ctime_ns for path in [folder, *folder.rglob("*")]}


def interrupt(monkeypatch, after, *arguments, **options):
    """Stops a conversion as Ctrl-C would, once so many files are finished."""
    record, count = WorkFolder.record, itertools.count(1)

    def record_then_stop(*record_arguments):
        record(*record_arguments)
        if next(count) == after:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(WorkFolder, "record", record_then_stop)
        fp8conv.quantize(*arguments, **options)


def test_kills_at_random_moments(tmp_path):
    landed = kill_test.run(tmp_path, kill_test.Folder(tmp_path / "out"), kills=16, seed=1)
    assert landed["writing"] >= 2 and landed["publishing"] >= 2, landed


def test_a_rerun_redoes_only_unfinished_or_damaged_shards(tmp_path, source, out, monkeypatch):
    fp8conv.quantize(source, tmp_path / "clean", "fp8-tensor", **SMALL)
    interrupt(monkeypatch, 5, source, out, "fp8-tensor", **SMALL)
    assert os.listdir(out) == [".fp8conv-work"]
    with pytest.raises(InputError, match="is an unfinished conversion"):
        fp8conv.verify(out)
    parts = [p.with_suffix(".part") for p in out.glob("*/*.json") if p.stem != "started"]
    parts[0].write_bytes(bytes(parts[0].stat().st_size))
    kept = {part.stat().st_ino for part in parts[1:]}
    assert fp8conv.quantize(source, out, "fp8-tensor", **SMALL | {"workers": 3}).resumed_shards == 4
    assert kept < {path.stat().st_ino for path in out.iterdir()}
    assert snapshot(out, manifest=True) == snapshot(tmp_path / "clean", manifest=True)


@pytest.mark.parametrize("finished", [False, True])
@pytest.mark.parametrize("change", ["value", "recipe", "config", "side file"])
def test_old_and_new_are_never_mixed(tmp_path, source, out, monkeypatch, finished, change):
    if finished:
        fp8conv.quantize(source, out, **SMALL)
    else:
        interrupt(
            monkeypatch,
            fp8conv.quantize(source, out, dry_run=True, **SMALL).shards + 1,
            source,
            out,
            **SMALL,
        )
    recipe, before = "int8" if change == "recipe" else "fp8-channel", snapshot(out)
    times = (source / "model.safetensors").stat()
    if change == "value":
        flip_bit(source, UP, byte=1)
        os.utime(source / "model.safetensors", ns=(times.st_atime_ns, times.st_mtime_ns))
    elif change == "config":
        write_json(source / "config.json", read_json(source / "config.json") | {"a": 1})
    elif change == "side file":
        (source / "tokenizer/vocab.txt").write_text("b")
    with pytest.raises(InputError, match="add --overwrite"):
        fp8conv.quantize(source, out, recipe, **SMALL)
    assert snapshot(out) == before
    fp8conv.quantize(source, out, recipe, overwrite=True, **SMALL)
    fp8conv.quantize(source, tmp_path / "clean", recipe, **SMALL)
    assert snapshot(out) == snapshot(tmp_path / "clean")


def test_a_change_in_another_shard_of_a_shared_scale_is_seen(source, out, monkeypatch):
    """Its scales rest on tensors that no finished shard holds."""
    options = {"recipe": "fp8-tensor", "max_shard_size": 100_000, "workers": 1}
    interrupt(monkeypatch, 4, source, out, **options)
    records = [read_json(path) for path in out.glob("*/*.json") if path.stem != "started"]
    written = {name for record in records for name in record["entries"]}
    other = min({name for record in records for name in record["sources"]} - written)
    flip_bit(source, other, byte=1, bit=5)
    with pytest.raises(InputError, match=f"{other} has since changed"):
        fp8conv.quantize(source, out, **options)


def test_a_finished_output_is_left_untouched(source, out):
    fp8conv.quantize(source, out)
    os.utime(source / "model.safetensors", (1, 1))
    before = stamps(out)
    for overwrite in (False, True):
        assert fp8conv.quantize(source, out, overwrite=overwrite).status == "up to date"
    assert stamps(out) == before
    flip_bit(out, K)
    with pytest.raises(InputError, match=r"model\.safetensors changed or went missing"):
        fp8conv.quantize(source, out)
    assert fp8conv.quantize(source, out, overwrite=True).status == "written"


@pytest.mark.parametrize("overwrite", [False, True])
def test_other_peoples_files_are_never_replaced(tmp_path, source, out, overwrite):
    out.mkdir()
    (out / "notes.txt").write_text("mine")
    (tmp_path / "one.safetensors").write_text("mine")
    before = snapshot(tmp_path)
    for destination in (out, tmp_path / "one.safetensors"):
        with pytest.raises(InputError, match="which fp8conv did not write"):
            fp8conv.quantize(source, destination, target="raw", overwrite=overwrite)
    with pytest.raises(InputError, match="exists and is not a folder"):
        fp8conv.quantize(source, out / "notes.txt", overwrite=overwrite)
    assert snapshot(tmp_path) == before


def test_overwrite_replaces_only_what_we_wrote(tmp_path, source, out):
    fp8conv.quantize(source, out, **SMALL)
    (out / "notes.txt").write_text("mine")
    (out / "model.safetensors").write_text("mine")
    with pytest.raises(InputError, match=r"would replace model\.safetensors"):
        fp8conv.quantize(source, out, overwrite=True)
    (out / "model.safetensors").unlink()
    fp8conv.quantize(source, out, overwrite=True)
    fp8conv.quantize(source, tmp_path / "clean")
    assert snapshot(out) == snapshot(tmp_path / "clean") | {"notes.txt": b"mine"}


def test_a_manifest_cannot_make_us_remove_files_elsewhere(source, out):
    fp8conv.quantize(source, out)
    manifest = read_json(out / "fp8conv-manifest.json")
    manifest["files"]["../in/config.json"] = {"size": 1}
    write_json(out / "fp8conv-manifest.json", manifest)
    with pytest.raises(InputError, match="outside its folder"):
        fp8conv.quantize(source, out, "int8", overwrite=True)
    assert (source / "config.json").exists()


def test_source_and_destination_must_be_apart(tmp_path, source):
    (tmp_path / "link").symlink_to(source)
    (tmp_path / "view").mkdir()
    for name in ("config.json", "model.safetensors"):
        (tmp_path / "view" / name).symlink_to(source / name)
    before, file = snapshot(source), source / "model.safetensors"
    pairs = [
        (source, d)
        for d in (source, source / "x", tmp_path, tmp_path / "link", tmp_path / "link/x", file)
    ]
    for pair in [*pairs, (tmp_path / "view", source), (file, file), (file, source)]:
        with pytest.raises(InputError, match="the same or lie one inside the other"):
            fp8conv.quantize(*pair, target="raw", overwrite=True)
    assert snapshot(source) == before


def test_an_empty_mount_point_a_bare_name_and_the_umask(tmp_path, source, out):
    (out / "lost+found").mkdir(parents=True)
    folder = out.stat().st_ino
    assert run("quantize", "in", "out", cwd=tmp_path, umask=0o027).returncode == 0
    assert out.stat().st_ino == folder
    made = [path for path in out.rglob("*") if path.name != "lost+found"]
    assert {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in made} == {
        (False, 0o640),
        (True, 0o750),
    }


def test_a_second_run_on_the_same_destination_is_refused(source, out):
    outcomes = []

    def second_run(*_):
        if not outcomes:
            outcomes.append(run("quantize", source, out, "--overwrite"))

    fp8conv.quantize(source, out, progress=second_run)
    assert (outcomes[0].returncode, "another fp8conv is writing" in outcomes[0].stderr) == (2, True)
    assert fp8conv.verify(out).ok


def test_every_file_and_folder_is_synced_before_success(source, out, monkeypatch):
    synced, fsync = [], os.fsync
    monkeypatch.setattr(os, "fsync", lambda fd: (synced.append(os.fstat(fd).st_ino), fsync(fd)))
    fp8conv.quantize(source, out, **SMALL)
    assert {path.stat().st_ino for path in [out.parent, out, *out.rglob("*")]} <= set(synced)
    synced.clear()
    fp8conv.quantize(source, out, "int8", overwrite=True, sync=False)
    assert synced == []
    assert fp8conv.quantize(source, out, "int8").status == "up to date"
    assert (out / "model.safetensors").stat().st_ino in synced


def test_space_and_permissions_are_checked_before_any_work(source, out, monkeypatch):
    def refuse(*_):
        raise PermissionError(errno.EACCES, "Permission denied")

    def work(*_):
        raise AssertionError

    with (
        monkeypatch.context() as patch,
        pytest.raises(MachineError, match=r"needs 1 MB .* has 0 MB free"),
    ):
        patch.setattr(
            os, "statvfs", lambda _: os.statvfs_result((1, 1, 10**9, 9, 9, 0, 0, 0, 0, 255))
        )
        fp8conv.quantize(source, out, progress=work)
    assert not out.exists()
    with (
        monkeypatch.context() as patch,
        pytest.raises(InputError, match="Permission denied; check"),
    ):
        patch.setattr(os, "mkdir", refuse)
        fp8conv.quantize(source, out, progress=work)


def test_a_real_file_size_limit(source, out):
    fp8conv.quantize(source, out, "int8")
    before = snapshot(out)
    limited = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, 500_000))}
    result = run("quantize", source, out, "--overwrite", **limited)
    assert (result.returncode, "File too large; make room" in result.stderr) == (3, True)
    assert {name: data for name, data in snapshot(out).items() if "-work/" not in name} == before
    assert run("quantize", source, out, "--overwrite").returncode == 0


@pytest.mark.parametrize("call", ["preadv", "pwritev", "fsync", "rename", "unlink", "open"])
def test_a_failure_of_any_call_leaves_a_whole_model_and_a_rerun_succeeds(
    tmp_path, source, out, monkeypatch, call
):
    options = {"max_shard_size": "700kB", "workers": 2, "overwrite": True}
    models = {}
    for recipe in ("int8", "fp8-tensor"):
        fp8conv.quantize(source, tmp_path / recipe, recipe, **options)
        models[recipe] = snapshot(tmp_path / recipe)
    fp8conv.quantize(source, out, "int8", **options)
    real, failures = getattr(os, call), 0
    for nth, recipe in zip(
        range(0, 1000, 1 if call in ("rename", "fsync") else 3),
        itertools.cycle(["fp8-tensor", "int8"]),
    ):
        calls = itertools.count()

        def failing(*arguments, nth=nth, calls=calls, **keywords):
            if next(calls) == nth:
                raise OSError(errno.EIO, "Input/output error")
            return real(*arguments, **keywords)

        with monkeypatch.context() as patch:
            patch.setattr(os, call, failing)
            try:
                fp8conv.quantize(source, out, recipe, **options)
            except Fp8convError as error:
                assert (error.exit_status, "Input/output error" in str(error)) == (3, True)
                failures += 1
        assert {
            name: data for name, data in snapshot(out).items() if "-work/" not in name
        } in models.values()
        fp8conv.quantize(source, out, recipe, **options)
        assert snapshot(out) == models[recipe]
        if next(calls) <= nth:
            break
    assert failures >= 3


def test_short_reads_and_writes_are_completed(tmp_path, source, out, monkeypatch):
    fp8conv.quantize(source, tmp_path / "clean")
    preadv, pwritev = os.preadv, os.pwritev
    monkeypatch.setattr(os, "preadv", lambda fd, buffers, at: preadv(fd, [buffers[0][:999]], at))
    monkeypatch.setattr(
        os, "pwritev", lambda fd, parts, at: pwritev(fd, [b"".join(parts)[:777]], at)
    )
    fp8conv.quantize(source, out)
    assert snapshot(out) == snapshot(tmp_path / "clean")
    monkeypatch.setattr(os, "pwritev", lambda *_: 0)
    with pytest.raises(MachineError, match="nothing was written"):
        fp8conv.quantize(source, tmp_path / "stuck")


@pytest.mark.parametrize("change", ["rewrite", "truncate", "remove"])
def test_a_source_that_changes_mid_run(source, out, monkeypatch, change):
    pwritev, calls, file = os.pwritev, itertools.count(), source / "model.safetensors"

    def write_and_change(*arguments):
        if next(calls) == 5:
            time.sleep(0.02)  # File times are coarse.
            {
                "rewrite": lambda: flip_bit(source, UP),
                "truncate": lambda: os.truncate(file, 9999),
                "remove": file.unlink,
            }[change]()
        return pwritev(*arguments)

    monkeypatch.setattr(os, "pwritev", write_and_change)
    with pytest.raises(MachineError, match="changed while it was being read"):
        fp8conv.quantize(source, out, workers=1)
    assert not (out / "config.json").exists()


def test_a_slow_disk_does_not_let_bytes_pile_up(source, out, monkeypatch, small_stripes):
    preadv, pwritev, lock = os.preadv, os.pwritev, threading.Lock()
    moved = {"read": 0, "written": 0, "most": 0}

    def read(fd, buffers, at):
        with lock:
            moved["read"] += len(buffers[0])
            moved["most"] = max(moved["most"], moved["read"] - moved["written"])
        return preadv(fd, buffers, at)

    def write(fd, data, at):
        with lock:
            time.sleep(0.001)
            moved["written"] += sum(map(len, data))
        return pwritev(fd, data, at)

    monkeypatch.setattr(os, "preadv", read)
    monkeypatch.setattr(os, "pwritev", write)
    fp8conv.quantize(
        source, out, recipe_file(out.parent, output="fake"), workers=16, max_shard_size="300kB"
    )
    assert moved["most"] < 16 * 10_240 + 70_000 < moved["read"] / 10


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_signals_stop_within_a_second_and_leave_it_resumable(tmp_path, out, number):
    config = synthetic.llama(layers=2, vocab=64)
    synthetic.write(tmp_path / "big", config, synthetic.decoder(config), shards=2, sparse=True)
    arguments = [
        "quantize",
        tmp_path / "big",
        out,
        "--max-shard-size",
        "30MB",
        "--workers",
        "1",
        "--no-sync",
    ]
    with subprocess.Popen([*COMMAND, *arguments], stderr=subprocess.PIPE, text=True) as process:
        while len(list(out.glob("*/*.json"))) < 3 and process.poll() is None:
            time.sleep(0.002)
        process.send_signal(number)
        assert process.wait(timeout=1) == 130
        assert process.stderr.read() == "error: interrupted; run the same command again to resume\n"
    assert " resumed" in run(*arguments).stdout
