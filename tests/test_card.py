"""--card, read back by huggingface_hub."""

import re
import shutil

import pytest
import yaml
from adapters import Trained
from checkpoints import load, read_json, run, save, snapshot, write_json
from huggingface_hub import ModelCard
from test_hub import COMMIT, hub  # noqa: F401
from tiny_models import ids_file, save_tiny

import fp8conv
from fp8conv import InputError

TEXT = "# Mine\n\nCaf\u00e9 --- {{ not a template }} \\1\n\n---\n\nMore.\n"
CARD = f"---\nlicense: mit\ntags:\n- chat\n---\n{TEXT}"


def with_card(folder, data=None):
    (save(folder) / "README.md").write_bytes(data or CARD.encode())
    return folder


def test_a_real_card_keeps_its_text_and_metadata(tmp_path, smollm):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    summary = fp8conv.quantize(name, tmp_path / "out", card=True, sync=False)
    card, old = ModelCard.load(tmp_path / "out/README.md"), ModelCard.load(name)
    lineage = {"base_model": name, "base_model_relation": "quantized"}
    assert card.data.to_dict() == old.data.to_dict() | lineage
    assert card.text.startswith(old.text.rstrip()) and smollm.name in card.text
    assert f"{summary.worst.sqnr:.1f} dB worst" in card.text and "210 tensors" in card.text
    assert not fp8conv.verify(tmp_path / "out").notes
    assert fp8conv.quantize(name, tmp_path / "out", card=True).status == "up to date"
    with pytest.raises(InputError, match="another source, recipe or options"):
        fp8conv.quantize(name, tmp_path / "out")


def test_the_recipe_in_the_card_gives_the_same_tensors(tmp_path):
    rules = [
        {"layers": "last", "match": "**.mlp.*", "scheme": {"group": "tensor", "scale": "f32"}},
        {"match": ["**.o_proj"], "activations": "none", "scheme": {"ties": "even"}},
    ]
    recipe = {"scheme": {"dtype": "int8", "scale": "bf16", "ties": "away"}, "rules": rules}
    fp8conv.quantize(with_card(tmp_path / "in"), tmp_path / "a", recipe, card=True)
    text = re.search(r"(?s)```yaml\n(.*)```", (tmp_path / "a/README.md").read_text())[1]
    fp8conv.quantize(tmp_path / "in", tmp_path / "b", yaml.safe_load(text), card=True)
    assert snapshot(tmp_path / "a") == snapshot(tmp_path / "b") and "alignment" not in text


@pytest.mark.parametrize(
    "data", [CARD.encode("utf-8-sig"), CARD.replace("\n", "\r\n").encode(), f"\n{CARD}".encode()]
)
def test_a_card_as_editors_save_it(tmp_path, data):
    fp8conv.quantize(with_card(tmp_path / "in", data), tmp_path / "out", card=True)
    card = ModelCard.load(tmp_path / "out/README.md")
    assert card.data.to_dict() == {"license": "mit", "tags": ["chat"]}
    assert TEXT in card.text.replace("\r", "")


def test_a_local_source_gives_away_no_path_and_no_markup(tmp_path):
    source = with_card(tmp_path / "<b>my_*model*", TEXT.encode())
    result = run("quantize", source, tmp_path / "out", "--card")
    text = (tmp_path / "out/README.md").read_text()
    assert "names no base_model" in result.stdout and result.stderr == ""
    assert TEXT in text and str(tmp_path) not in text and "<b>" not in text and "*model" not in text


def test_a_fine_tune_keeps_the_base_that_its_card_names(tmp_path):
    source = with_card(tmp_path / "in", b"---\nbase_model: owner/base\n---\n")
    fp8conv.quantize(source, tmp_path / "out", card=True)
    data = ModelCard.load(tmp_path / "out/README.md").data
    assert (data.base_model, data["base_model_relation"]) == ("owner/base", "finetune")


def test_converting_again_replaces_the_section(tmp_path):
    fp8conv.quantize(with_card(tmp_path / "in"), tmp_path / "a", card=True)
    fp8conv.quantize(tmp_path / "a", tmp_path / "b", "int8", card=True)
    text = (tmp_path / "b/README.md").read_text()
    assert TEXT in text and text.count("## Quantization") == 1 and "e4m3" not in text


def test_a_model_without_a_card_gets_one_with_the_fits_figures(tmp_path):
    source = save_tiny("LlamaForCausalLM", tmp_path / "in")
    summary = fp8conv.quantize(
        source, tmp_path / "out", fit=True, card=True, text=ids_file(tmp_path)
    )
    assert f"| {summary.fit.kl} on " in ModelCard.load(tmp_path / "out/README.md").text


def test_an_adapter_on_the_hub_finds_its_base_there(tmp_path, hub):  # noqa: F811
    trained = Trained(tmp_path, use_dora=True, target_modules=["embed_tokens", "q_proj"])
    (trained.base / "README.md").write_text(CARD)
    fp8conv.quantize(trained.adapter, tmp_path / "local")
    config = read_json(trained.adapter / "adapter_config.json")
    base = tmp_path / "cache/models--owner--base/snapshots" / COMMIT
    shutil.copytree(trained.base, base)
    hub["files"] = snapshot(trained.base) | {
        f"lora/{n}": d for n, d in snapshot(trained.adapter).items()
    }
    refused = run("quantize", "owner/model/lora", tmp_path / "out")
    assert "neither a folder here nor a Hub model" in refused.stderr  # It names a local folder.

    write_json(
        trained.adapter / "adapter_config.json", config | {"base_model_name_or_path": "owner/base"}
    )
    hub["files"] |= {f"lora/{n}": d for n, d in snapshot(trained.adapter).items()}
    result = run("quantize", "owner/model/lora", tmp_path / "out", "--card")
    assert result.returncode == 0, result.stderr
    assert all(t.equal(load(tmp_path / "local")[n]) for n, t in load(tmp_path / "out").items())
    card = ModelCard.load(tmp_path / "out/README.md")
    assert (card.data.base_model, card.data["base_model_relation"]) == ("owner/base", "finetune")
    assert (card.data.license, card.data.library_name) == ("mit", "transformers")
    assert "lora" not in card.data.tags and "adapter owner/model/lora merged" in card.text


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"---\nlicense: [\n---\n", "valid metadata"),
        (b"---\n- a list\n---\n", "valid metadata"),
        (CARD.encode("utf-16"), "must be UTF-8"),
        (b"hf_" + b"aB" * 17, "holds a Hugging Face token"),
    ],
)
def test_a_bad_card_stops_the_run_before_it_starts(tmp_path, data, message):
    with pytest.raises(InputError, match=message):
        fp8conv.quantize(with_card(tmp_path / "in", data), tmp_path / "out", card=True)
    assert not (tmp_path / "out").exists()
    fp8conv.quantize(tmp_path / "in", tmp_path / "out", card=True, exclude=["README.md"])
    assert ModelCard.load(tmp_path / "out/README.md").text.strip().startswith("<!-- fp8conv")


def test_one_file_has_no_card(tmp_path):
    with pytest.raises(InputError, match="--card writes into a model's folder"):
        fp8conv.quantize(save(tmp_path / "in"), tmp_path / "o.safetensors", target="raw", card=True)
