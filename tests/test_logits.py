"""verify --logits: its figures, its gates, its ranking of layers, and the text that it takes."""

import json

import pytest
import torch
import transformers
import yaml
from checkpoints import load, read_json, recipe_file, run, write_json
from safetensors.torch import save_file
from tiny_models import (
    ENCODER,
    MODELS,
    SAMPLE,
    ids_file,
    save_tiny,
    save_with_tokenizer,
    token_rows,
)

import fp8conv
from fp8conv import InputError, MachineError
from fp8conv.cli.text import keep_rules
from fp8conv.model import tasks

LLAMA = "LlamaForCausalLM"


@pytest.fixture
def source(tmp_path):
    return save_tiny(LLAMA, tmp_path / "in", torch.float32)


@pytest.fixture
def out(tmp_path, source):
    fp8conv.quantize(source, tmp_path / "out", "fp8-channel", sync=False)
    return tmp_path / "out"


def measure(out, source, **options):
    if "text" not in options:
        options["text"] = ids_file(out.parent)
    return fp8conv.verify(out, source, logits=True, **options)


def with_tokenizer(name, folder, smollm, monkeypatch, **fields):
    monkeypatch.setitem(MODELS, name, MODELS.get(name, ENCODER) | fields)
    save_with_tokenizer(name, folder, smollm)
    settings = read_json(folder / "tokenizer_config.json") | {"mask_token": "<|im_end|>"}
    write_json(folder / "tokenizer_config.json", settings)
    return folder


@pytest.mark.parametrize(
    "fields",
    [
        {"activations": "none"},
        {"activations": "dynamic"},
        {"activations": "static", "scheme": {"group": "tensor"}},
        {"activations": "none", "kv_cache": "fp8"},
    ],
    ids=str,
)
def test_figures_equal_those_of_compressed_tensors_own_rounding(tmp_path, source, fields, device):
    is_measured = "static" in fields.values() or "kv_cache" in fields
    options = {"text": ids_file(tmp_path)} if is_measured else {}
    fp8conv.quantize(source, tmp_path / "out", recipe_file(tmp_path, **fields), **options)
    logits, rows = measure(tmp_path / "out", source, device=device).logits, token_rows()
    with torch.no_grad():
        p, q = (
            transformers.AutoModelForCausalLM.from_pretrained(folder)(rows).logits[:, :-1]
            for folder in (source, tmp_path / "out")
        )
    p, q = p.log_softmax(-1), q.log_softmax(-1)
    assert logits.kl == pytest.approx((p.exp() * (p - q)).sum(-1).mean().item(), rel=0.05)
    perplexity = p.gather(2, rows[:, 1:, None]).mean().neg().exp().item()
    assert logits.source_perplexity == pytest.approx(perplexity, rel=1e-3)


def test_each_gate_fails_alone(tmp_path, source, out):
    logits = measure(out, source).logits
    assert measure(out, source, max_kl=logits.kl * 1.01, min_top1=logits.top1).ok
    for gate, value in (("max_kl", logits.kl * 0.99), ("min_top1", logits.top1 + 0.001)):
        (finding,) = measure(out, source, **{gate: value}).problems
        assert f"--{gate.replace('_', '-')}" in finding.problem

    # The source's own choices are the text on which any other model is the more perplexed.
    whole = transformers.AutoModelForCausalLM.from_pretrained(source)
    rows = whole.generate(token_rows(8, 1), min_new_tokens=31, max_new_tokens=31, do_sample=False)
    text = ids_file(tmp_path, rows)
    arguments = ["--source", source, "--logits", "--text", text, "--max-perplexity-ratio", "1"]
    result = run("verify", out, *arguments, "--json")
    (finding,) = json.loads(result.stdout)["problems"]
    assert (result.returncode, "--max-perplexity-ratio 1" in finding["problem"]) == (1, True)


@pytest.mark.parametrize(
    "options",
    [{"max_kl": -1}, {"min_top1": 90}, {"max_perplexity_ratio": 0.05}, {"tokens": 1 << 40}],
)
def test_a_senseless_limit_is_refused(source, out, options):
    with pytest.raises(InputError, match=f"--{next(iter(options)).replace('_', '-')}"):
        measure(out, source, **options)


def test_a_layer_with_an_outlier_ranks_first_and_its_printed_rule_keeps_it(tmp_path, source):
    tensors, mlp = load(source), "model.layers.1.mlp"
    tensors[f"{mlp}.up_proj.weight"][7] *= 1000  # The same function, with one huge activation.
    tensors[f"{mlp}.down_proj.weight"][:, 7] /= 1000
    save_file(tensors, source / "model.safetensors", {"format": "pt"})
    first = fp8conv.quantize(source, tmp_path / "all", "int8")
    before = measure(tmp_path / "all", source).logits
    assert before.layers[0].name == before.outliers[0].name == f"{mlp}.down_proj"
    assert before.outliers[0].channel == 7

    rules = yaml.safe_load(keep_rules(before.layers[:1]))["rules"]
    recipe = recipe_file(tmp_path, scheme={"dtype": "int8"}, rules=rules)
    assert fp8conv.quantize(source, tmp_path / "kept", recipe).quantized == first.quantized - 1
    assert measure(tmp_path / "kept", source).logits.kl < before.kl / 10
    sizes = [sum(t.nbytes for t in load(tmp_path / name).values()) for name in ("all", "kept")]
    assert before.layers[0].keep_bytes == sizes[1] - sizes[0]


@pytest.mark.parametrize("name", ["MixtralForCausalLM", "Qwen3VLMoeForConditionalGeneration"])
def test_the_printed_rule_for_experts_keeps_them_all(tmp_path, name):
    source = save_tiny(name, tmp_path / "in")
    first = fp8conv.quantize(source, tmp_path / "all")
    layers = measure(tmp_path / "all", source).logits.layers
    experts = next(layer for layer in layers if layer.name.endswith("experts"))
    recipe = recipe_file(tmp_path, rules=yaml.safe_load(keep_rules([experts]))["rules"])
    assert fp8conv.quantize(source, tmp_path / "kept", recipe).quantized == first.quantized - 12


@pytest.mark.parametrize(
    ("name", "fields", "kind"),
    [
        ("BertForMaskedLM", {}, "masked token"),
        ("BertModel", {}, "embedding"),
        ("BertForSequenceClassification", {"num_labels": 1}, "reranking"),
        ("BertForSequenceClassification", {"num_labels": 3}, "classification"),
        ("BertForQuestionAnswering", {}, "classification"),
        ("T5ForConditionalGeneration", {}, "next token"),
    ],
)
def test_each_kind_is_compared_by_its_outputs(tmp_path, smollm, monkeypatch, name, fields, kind):
    source = with_tokenizer(name, tmp_path / "in", smollm, monkeypatch, **fields)
    fp8conv.quantize(source, tmp_path / "out")
    logits = measure(tmp_path / "out", source, text=None, tokens=512).logits
    assert (logits.kind, 0 < logits.kl < 0.05) == (kind, True)

    tensors = load(tmp_path / "out")
    for tensor_name, tensor in tensors.items():
        if tensor_name.endswith("weight_scale"):
            tensor *= 3
    save_file(tensors, tmp_path / "out/model.safetensors", {"format": "pt"})
    (tmp_path / "out/fp8conv-manifest.json").unlink()
    assert measure(tmp_path / "out", source, text=None, tokens=512).logits.kl > 10 * logits.kl


def test_text_as_people_save_it_gives_the_same_figures(tmp_path, smollm, monkeypatch):
    source = with_tokenizer(LLAMA, tmp_path / "in", smollm, monkeypatch)
    fp8conv.quantize(source, tmp_path / "out")

    def logits_on(name, data):
        (tmp_path / name).write_bytes(data)
        return measure(tmp_path / "out", source, text=tmp_path / name).logits

    plain = SAMPLE.read_bytes()[:600]
    windows = b"\xef\xbb\xbf" + plain.replace(b"\n", b"\r\n")
    assert logits_on("windows.txt", windows) == logits_on("plain.txt", plain)

    messages = [{"role": "user", "content": "Hello?"}, {"role": "assistant", "content": "Hello."}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    chat = json.dumps({"id": 1, "messages": messages}).encode()
    rendered = tokenizer.apply_chat_template(messages, tokenize=False).encode()
    assert logits_on("chat.txt", b"\n" + chat + b"\r\n\r\n") == logits_on("plain.txt", rendered)

    for name, data, message in (
        ("a.txt", b" \n", "is empty"),
        ("a.txt", b"Hi", "too short"),
        ("a.txt", plain.decode().encode("utf-16"), "not UTF-8"),
        ("a.jsonl", chat + b"\n{", "line 2"),
        ("a.jsonl", b'{"prompt": "Hi"}', "none of the known keys"),
        ("a.jsonl", json.dumps({"input_ids": [60000] * 9}).encode(), "token 60000"),
    ):
        with pytest.raises(InputError, match=message):
            logits_on(name, data)


def test_batches_shrink_when_memory_runs_out(tmp_path, source, out, monkeypatch):
    text, add = ids_file(tmp_path, token_rows(32, 32)), tasks.NextToken.add
    expected, room = measure(out, source, text=text, device="cpu").logits, 512

    def add_if_small(self, batch, *outputs):
        if batch.targets.numel() > room:
            raise torch.OutOfMemoryError
        add(self, batch, *outputs)

    monkeypatch.setattr(tasks.NextToken, "add", add_if_small)
    actual = measure(out, source, text=text, device="cpu").logits
    assert (actual.tokens, actual.kl) == (1024, pytest.approx(expected.kl, rel=0.02))
    room = 0
    with pytest.raises(MachineError, match="lower --tokens, or use --device cpu"):
        measure(out, source, text=text, device="cpu")


def test_remote_code_is_never_run(tmp_path, source):
    (source / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    auto_map = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    config = read_json(source / "config.json") | {"auto_map": auto_map, "model_type": "custom"}
    write_json(source / "config.json", config)
    fp8conv.quantize(source, tmp_path / "out")
    with pytest.raises(InputError, match="needs its own code, which fp8conv never runs"):
        measure(tmp_path / "out", source)
    assert not (tmp_path / "ran").exists()


def test_scales_that_transformers_would_not_load_are_found(tmp_path):
    source = save_tiny("GPTNeoXForCausalLM", tmp_path / "in")
    fp8conv.quantize(source, tmp_path / "out", "fp8-block")
    assert measure(tmp_path / "out", source).ok
    tensors = {
        name.replace("weight_scale_inv", "weight_scale"): tensor
        for name, tensor in load(tmp_path / "out").items()
    }
    save_file(tensors, tmp_path / "out/model.safetensors", {"format": "pt"})
    (tmp_path / "out/fp8conv-manifest.json").unlink()
    problems = " ".join(finding.problem for finding in measure(tmp_path / "out", source).problems)
    assert "loads in transformers without gpt_neox.layers.0" in problems


def test_progress_moves_with_each_block(source, out):
    calls = []
    measure(out, source, progress=lambda done, total: calls.append(done / total))
    assert calls[-3:] == [0, 0.5, 1]
