"""Runs the README's and the manual's commands, recipes and Python, and follows their links."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from adapters import TIED, Trained
from checkpoints import random_tensors
from safetensors.torch import save_file
from test_cloud import Bucket
from tiny_models import SAMPLE, save_with_tokenizer

import fp8conv
from fp8conv.dialects import TARGETS
from fp8conv.recipes.recipe import load_recipe

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page):
    return re.findall(
        r"^```(sh|yaml|python)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL
    )


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(
            page, id=page.name, marks=[pytest.mark.xdist_group("s3")] * (page.stem == "scaling")
        )
        for page in PAGES
        if blocks(page)
    ],
)
def test_examples_run(page, tmp_path, smollm, monkeypatch, request):
    model = save_with_tokenizer("LlamaForCausalLM", tmp_path / "model", smollm)
    (tmp_path / "sample.txt").write_text(SAMPLE.read_text()[:1500])
    if "--adapter" in "".join(text for _, text in blocks(page)):
        Trained(tmp_path, TIED, model)
    save_file(
        random_tensors({"double_blocks.0.img_attn.qkv.weight": (96, 32)}),
        tmp_path / "flux.safetensors",
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    if "s3://" in "".join(text for _, text in blocks(page)):
        request.getfixturevalue("s3_environment")
        bucket = Bucket(request.getfixturevalue("port"))
        bucket.prefix = "bf16"
        bucket.upload(model, "llama")
        bucket.proxy.close()

    for i, (kind, text) in enumerate(blocks(page)):
        if kind == "yaml":
            Path("example.yaml").write_text(text)
            sample = "sample.txt" if load_recipe("example.yaml", TARGETS).takes_text else None
            assert fp8conv.quantize("model", f"example-{i}", "example.yaml", text=sample).quantized
        elif kind == "python":
            exec(text, {})
        else:  # The set-up and the tests themselves have run by now.
            script = re.sub(r"(?m)^python3 -m venv .* && \.venv/bin/|^scripts/.*", "", text)
            result = subprocess.run(["bash", "-ec", script], capture_output=True, text=True)
            assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", page.read_text()):
        headings = re.findall(r"(?m)^#+ (.*)", (page.parent / file).read_text())
        assert not anchor or anchor in [heading.lower().replace(" ", "-") for heading in headings]
