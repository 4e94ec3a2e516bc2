"""The command line: streams, exit statuses and what people read."""

import json
import os
import pty
import re
import subprocess
import sys
from html.parser import HTMLParser

import jsonschema
import pytest
import synthetic
import torch
from checkpoints import COMMAND, SHAPELESS, UP, model_tensors, read_json, run, save
from tensors import weights

import fp8conv
from fp8conv.cli import progress
from fp8conv.cli.app import app
from fp8conv.commands.inspect import describe_entries
from fp8conv.commands.report import heat_maps
from fp8conv.plan.layout import parse_size
from fp8conv.recipes.recipe import built_in_recipes

NASTY = 'model.layers.0.<img src=x onerror="a()">\x1b[31m[bold]{{ 7*7 }}.up_proj.weight'


@pytest.fixture
def folder(tmp_path, monkeypatch):
    save(tmp_path / "in")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_each_command_prints_one_json_document(folder):
    commands = [
        "quantize in out --dry-run",
        "quantize in out",
        "verify out --source in",
        "inspect out",
        "dequantize out back",
        "recipes",
    ]
    plan, summary, verdict, inspection, back, recipes = (
        json.loads(run(*c.split(), "--json").stdout) for c in commands
    )
    assert (plan["status"], plan["tensors"][UP]["scheme"]) == ("planned", "e4m3 row")
    assert (summary["quantized"], summary["kept"], summary["output_bytes"]) == (
        14,
        7,
        plan["output_bytes"],
    )
    assert verdict["ok"] and verdict["worst"]["sqnr"] == pytest.approx(
        summary["worst"]["sqnr"], abs=0.02
    )
    assert (inspection["dialect"], back["operation"]) == ("compressed-tensors", "dequantize")
    assert recipes.keys() == built_in_recipes().keys()
    jsonschema.validate(
        read_json(folder / "out/fp8conv-manifest.json"),
        json.loads(run("schema", "manifest").stdout),
    )


@pytest.mark.parametrize("name", ["quantize", "dequantize"])
def test_a_command_waits_for_the_disk_unless_told_not_to(name):
    def sync(*flags):
        return app.commands[name].make_context(name, ["in", "out", *flags]).params["sync"]

    assert (sync(), sync("--no-sync")) == (True, False)


@pytest.mark.parametrize("command", ["", "quantise", "quantize in", "quantize in out --workers x"])
def test_a_mistyped_command_gives_the_usage_and_status_2(command):
    result = run(*command.split())
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr.startswith("Usage: fp8conv")


def test_a_dry_run_writes_nothing_and_quiet_prints_nothing(folder):
    assert "kept: an embedding" in run("quantize", "in", "out", "--dry-run").stdout
    assert os.listdir(folder) == ["in"]
    result = run("quantize", "in", "out", "--quiet")
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


def test_text_fits_80_columns_and_has_no_control_codes(folder):
    commands = [
        "quantize in out --dry-run",
        "quantize in out",
        "verify out",
        "inspect out",
        "recipes",
        "--help",
    ]
    commands += [
        f"{name} --help"
        for name in ("quantize", "verify", "dequantize", "inspect", "calibrate", "recipes")
    ]
    for command in commands:
        result = run(*command.split(), env=os.environ | {"COLUMNS": "80"})
        assert result.returncode == 0
        assert all(len(line) <= 80 and line.isprintable() for line in result.stdout.splitlines()), (
            command
        )
        assert "--help" not in command or "Example" in result.stdout


@pytest.mark.parametrize(
    ("command", "status", "message"),
    [
        ("quantize missing out", 2, "missing does not exist"),
        ("quantize in out -r fp8", 2, "neither a file nor built in"),
        ("quantize in out --target vllm", 2, "no target 'vllm'"),
        ("quantize in out --device tpu", 2, "--device must be"),
        ("quantize in out --workers 0", 2, "--workers must be"),
        ("quantize in out --max-shard-size big", 2, "is not a size"),
        ("quantize in out --revision v1", 2, "--revision is for Hub models"),
        ("quantize in out --report in/config.json", 2, "ends in .html"),
        ("quantize in out --report out/r.html", 2, "inside the checkpoint"),
        ("quantize in out --min-sqnr 99", 1, "below --min-sqnr 99"),
        ("dequantize in out", 2, "nothing to dequantize"),
        ("verify in --logits", 2, "--logits needs --source"),
    ],
)
def test_errors_have_a_status_and_one_line(folder, command, status, message):
    result = run(*command.split(), "--json")
    assert (result.returncode, json.loads(result.stdout)["exit_status"]) == (status, status)
    assert re.fullmatch(f"error: .*{re.escape(message)}.*\n", result.stderr)
    assert os.listdir(folder) == ["in"]


def test_without_a_gpu_cuda_is_an_error_and_auto_is_not(folder, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    result = run("quantize", "in", "out", "--device", "cuda")
    assert (result.returncode, result.stderr.startswith("error: no usable GPU: ")) == (3, True)
    assert re.fullmatch(r"fp8conv \S+\nCPU: \w+\nGPU: none usable: .+\n", run("--version").stdout)
    if not torch.cuda.is_available():
        monkeypatch.setattr("fp8conv.runtime.devices.GPU_PAYS_FROM", 1)
        assert "no usable GPU" in fp8conv.quantize("in", "out").device


def test_conversions_import_neither_torch_nor_numpy(folder):
    script = "import sys, fp8conv as f; f.quantize('in', 'a'); f.verify('a', 'in'); "
    script += "f.dequantize('a', 'b'); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-P", "-c", script], text=True).split()
    assert not {"torch", "numpy", "huggingface_hub"} & set(loaded)


@pytest.mark.parametrize("missing", ["torch", "transformers"])
@pytest.mark.parametrize(
    "command",
    [
        "quantize in new --fit",
        "quantize in new -r static.yaml",
        "calibrate in new.safetensors",
        "verify out --source in --logits",
    ],
)
def test_running_a_model_names_the_extra_that_it_lacks(folder, missing, command):
    (folder / "static.yaml").write_text("{scheme: {group: tensor}, activations: static}")
    fp8conv.quantize("in", "out")
    result = run_without(missing, command)
    assert result.returncode == 2 and "pip install '.[transformers]'" in result.stderr
    assert not list(folder.glob("new*"))


def test_a_torch_file_names_the_extra_that_it_lacks(folder):
    torch.save(model_tensors(), "state.pt")
    result = run_without("torch", "inspect state.pt")
    assert result.returncode == 2 and "reading state.pt needs the 'torch' extra" in result.stderr


def run_without(module, command):
    script = f"import sys; sys.modules['{module}'] = None; import fp8conv.__main__"
    line = [sys.executable, "-P", "-c", script, *command.split()]
    return subprocess.run(line, capture_output=True, text=True)


@pytest.mark.parametrize("command", ["inspect in", "--help", "verify --help"])
def test_a_closed_pipe_is_no_traceback(folder, command):
    with subprocess.Popen(
        [*COMMAND, *command.split()], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 3)


@pytest.mark.parametrize(
    ("text", "size"),
    [("5GB", 5e9), ("500 mb", 5e8), ("1.5GiB", 1.5 * 2**30), ("2k", 2e3), (77, 77)],
)
def test_sizes(text, size):
    assert parse_size(text) == size


def test_a_large_model_gets_enough_shards(tmp_path):
    config = synthetic.llama()
    synthetic.write(tmp_path / "in", config, synthetic.decoder(config), shards=4, sparse=True)
    assert 15 <= fp8conv.quantize(tmp_path / "in", tmp_path / "out", dry_run=True).shards <= 20


def test_a_log_gets_a_progress_line_now_and_then(capsys, monkeypatch):
    clock = iter([0, 0, 5, 10, 15, 20])
    monkeypatch.setattr(progress.time, "monotonic", lambda: next(clock))
    display = progress.ProgressDisplay()
    for gigabytes in range(5):
        display.update(gigabytes * 10**9, 40 * 10**9)
    assert capsys.readouterr().err.splitlines() == [
        "  5%  2.00 GB of 40.0 GB, 200.0 MB/s, 3:10 left",
        " 10%  4.00 GB of 40.0 GB, 200.0 MB/s, 3:00 left",
    ]


@pytest.mark.parametrize("colour", [True, False])
def test_a_terminal_gets_a_bar(folder, colour):
    ours, theirs = pty.openpty()
    script = "from fp8conv.cli import app, progress; progress.BAR_AFTER = 0; app.main()"
    environment = {"TERM": "xterm-256color"} | ({} if colour else {"NO_COLOR": "1"})
    subprocess.run(
        [sys.executable, "-P", "-c", script, "quantize", "in", "out"],
        stderr=theirs,
        env=environment | {"PYTHONPATH": os.environ.get("PYTHONPATH", "")},
        check=True,
    )
    shown = os.read(ours, 65536).decode()
    os.close(ours), os.close(theirs)
    assert "100%" in shown
    assert bool(re.search(r"\x1b\[[0-9;]*3[0-8][0-9;]*m", shown)) == colour


def test_the_shell_completes_recipe_names():
    words = {
        "_FP8CONV_COMPLETE": "bash_complete",
        "COMP_WORDS": "fp8conv quantize a b -r int",
        "COMP_CWORD": "5",
    }
    assert run(env=os.environ | words).stdout.split() == ["plain,int8", "plain,int8-weight-only"]


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.text = set(), [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data


def test_reports_are_self_contained_and_names_stay_text(folder):
    save(
        folder / "in", model_tensors() | {NASTY: weights(8, 8), NASTY + "s": weights(8)}, SHAPELESS
    )
    for command in ("quantize in out", "verify out --source in"):
        assert run(*command.split(), "--report", "r.html").returncode == 0
        page = Page((folder / "r.html").read_text())
        assert not page.tags & {"img", "script", "link"}
        assert not {key for key, _ in page.attributes} & {"src", "href", "onerror"}
        assert sum(key == "title" for key, _ in page.attributes) == 15
        assert NASTY + "s" in page.text
        assert "an embedding" in page.text
    assert r"\x1b[31m[bold]" in run("inspect", "out").stdout


def test_the_heat_map_shows_each_cells_worst_expert(tmp_path):
    tensors = {
        f"model.layers.{i}.mlp.experts.{e}.up_proj.weight": weights(8, 64, seed=e)
        for i in range(200)
        for e in range(3)
    }
    worst = "model.layers.100.mlp.experts.1.up_proj.weight"
    tensors[worst][:, 0] = 1
    summary = fp8conv.quantize(save(tmp_path / "in", tensors), tmp_path / "out", "int8")
    (found,) = heat_maps(describe_entries(summary.tensors))
    cell = found.rows["mlp.experts.#.up_proj"][found.columns.index("99")]
    assert (len(found.columns), cell.name, cell.count) == (67, worst, 9)


@pytest.mark.parametrize("redirection", [">/dev/full", ">&-"])
@pytest.mark.parametrize("command", ["inspect in", "quantize in out --json", "recipes"])
def test_a_full_or_closed_stdout_is_an_error(folder, command, redirection):
    script = f'"$@" {command} {redirection}'
    result = subprocess.run(["sh", "-c", script, "-", *COMMAND], capture_output=True, text=True)
    assert result.returncode == 3
    assert re.fullmatch("error: cannot write the result.*\n", result.stderr)


def test_a_failed_gate_still_gives_the_whole_report_and_json(folder):
    result = run("quantize", "in", "out", "--min-sqnr", "99", "--report", "r.html", "--json")
    printed, page = json.loads(result.stdout), Page((folder / "r.html").read_text())
    low = {name for name in model_tensors() if "_proj" in name}
    assert (result.returncode, printed["ok"], printed["exit_status"]) == (1, False, 1)
    assert {finding["name"] for finding in printed["problems"]} == low
    assert all(printed["tensors"][name]["error"]["sqnr"] and name in page.text for name in low)
    assert not (folder / "out").exists()
