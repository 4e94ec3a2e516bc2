"""--card: the source's model card, with where the output came from and how it was made."""

import re
import statistics
from typing import Any

import msgspec
import yaml
from huggingface_hub import ModelCard

from fp8conv.checkpoint.header import byte_size
from fp8conv.checkpoint.side_files import CARD, read_publishable
from fp8conv.checkpoint.source import Checkpoint
from fp8conv.errors import InputError, counted, first_line, size_text
from fp8conv.manifest.version1 import Manifest, RecipeRecord
from fp8conv.recipes.scheme import Scheme
from fp8conv.storage.base import File
from fp8conv.storage.local import LocalStore
from fp8conv.storage.locate import MODEL_ID

_START, _END = "<!-- fp8conv: start -->", "<!-- fp8conv: end -->"
_EARLIER_SECTION = re.compile(f"{_START}.*{_END}", re.DOTALL)
_IN_HUB_CACHE = re.compile(r"/models--([^/]+?)--([^/]+)/snapshots/")
_ADAPTER_TAG = re.compile(r"peft|lora|base_model:adapter:.*")
NO_BASE_MODEL = "The card names no base_model, as the source is not known to be on the Hub."


class Card:
    """With an adapter, the text is that of the adapter's card, and the metadata that of both."""

    def __init__(self, source: Checkpoint, file: File | None, starts_afresh: bool) -> None:
        self._card = _read(file)
        if source.adapter and source.adapter.card and not starts_afresh:
            own = _read(source.adapter.card)
            self._card.text = own.text
            for key, value in _without_adapters_keys(own.data.to_dict()).items():
                self._card.data[key] = value
        self._set_lineage(source)
        self.notes = [] if self._card.data.get("base_model") else [NO_BASE_MODEL]

    def _set_lineage(self, source: Checkpoint) -> None:
        data, adapter = self._card.data, source.adapter
        base = _hub_id(source)
        if base is None and adapter and MODEL_ID.fullmatch(adapter.base_name):
            base = None if LocalStore(".").occupied(adapter.base_name) else adapter.base_name
        if base:
            data["base_model"] = base
            data["base_model_relation"] = "finetune" if adapter else "quantized"
        elif data.get("base_model") and (adapter or not data.get("base_model_relation")):
            # The source is itself made from that model, so the output is no mere quantization.
            is_merge = (
                not adapter and isinstance(data["base_model"], list) and data["base_model"][1:]
            )
            data["base_model_relation"] = "merge" if is_merge else "finetune"

    def draft(self) -> bytes:
        """It has all but the figures."""
        return self._with_section("")

    def finished(self, manifest: Manifest) -> bytes:
        return self._with_section(_section(manifest))

    def _with_section(self, section: str) -> bytes:
        section, text = f"{_START}\n{section}{_END}", self._card.text
        text, replaced = _EARLIER_SECTION.subn(lambda _: section, text)
        if not replaced:
            text = f"{text.rstrip()}\n\n{section}\n"
        return str(ModelCard(f"---\n{self._card.data.to_yaml()}\n---\n{text}")).encode()


def _read(file: File | None) -> ModelCard:
    try:
        text = read_publishable(file).decode("utf-8-sig") if file else ""
        has_metadata = text.lstrip().startswith("---")  # The library warns of a card without any.
        return ModelCard(text if has_metadata else f"---\n{{}}\n---\n{text}")
    except (ValueError, TypeError, yaml.YAMLError) as error:
        raise InputError(
            f"--card cannot read {file}, which must be UTF-8 with valid metadata "
            f"({first_line(error)}); correct it, or add --exclude {CARD} to start a new card"
        ) from None


def _without_adapters_keys(data: dict[str, Any]) -> dict[str, Any]:
    """The Hub would take the merged model for an adapter."""
    data = {key: value for key, value in data.items() if not key.startswith("base_model")}
    if data.get("library_name") == "peft":
        data["library_name"] = "transformers"
    if isinstance(tags := data.get("tags"), list):
        data["tags"] = [tag for tag in tags if not _ADAPTER_TAG.fullmatch(str(tag))]
    return data


def _hub_id(source: Checkpoint) -> str | None:
    store = source.store
    if store.revision:
        return "/".join(store.describe().split("/")[:2])
    cached = _IN_HUB_CACHE.search(store.root) if isinstance(store, LocalStore) else None
    return f"{cached[1]}/{cached[2]}" if cached else None


def _section(manifest: Manifest) -> str:
    source = manifest.source
    origin = _as_text(source.name) + (f" at commit {source.revision}" if source.revision else "")
    if source.adapter:
        origin += f", with the adapter {_as_text(source.adapter.name)} merged in"
    rows = "".join(f"| {name} | {value} |\n" for name, value in _figures(manifest).items())
    assert manifest.recipe
    recipe = _recipe_text(manifest.recipe)
    fence = "```" + max(re.findall("`*", recipe), key=len)
    return (
        f"## Quantization\n\n{manifest.tool} made these weights from {origin}.\n\n"
        f"| Figure | Value |\n|---|---|\n{rows}\nThe recipe:\n\n{fence}yaml\n{recipe}{fence}\n"
    )


def _figures(manifest: Manifest) -> dict[str, str]:
    entries = list(manifest.tensors.values())
    size = sum(byte_size(each.dtype, each.shape) for e in entries for each in e.stored.values())
    quantized = sum(entry.scheme is not None for entry in entries)
    figures = {
        "Size of the tensors": size_text(size),
        "Quantized": f"{counted(quantized, 'tensor')}, as {', '.join(manifest.schemes)}",
        "Kept unquantized": counted(len(entries) - quantized, "tensor"),
    }
    if sqnrs := [e.error.sqnr for e in entries if e.error and e.error.sqnr is not None]:
        middle = statistics.median(sqnrs)
        figures["SQNR of the weights"] = f"{middle:.1f} dB median, {min(sqnrs):.1f} dB worst"
    if (fit := manifest.fit) and fit.kl is not None:
        figures["KL divergence from the source"] = (
            f"{fit.kl} on {fit.held_out_tokens:,} held-out tokens; {fit.nearest_kl} without fitting"
        )
    return figures


def _recipe_text(recipe: RecipeRecord) -> str:
    """Without the keys that every scheme leaves at their defaults."""
    fields, defaults = msgspec.to_builtins(recipe), msgspec.to_builtins(Scheme())
    owners = [fields, *(rule for rule in fields["rules"] if "scheme" in rule)]
    changed = {
        k for owner in owners for k, value in owner["scheme"].items() if value != defaults[k]
    }
    for owner in owners:
        scheme = defaults | owner["scheme"]
        owner["scheme"] = {
            k: scheme[k] for k in scheme if k in {"dtype", "group", "scale", *changed}
        }
    plain = msgspec.json.decode(msgspec.json.encode(fields))  # YAML's safe form has no tuples.
    return yaml.safe_dump(plain, sort_keys=False, default_flow_style=None, allow_unicode=True)


def _as_text(name: str) -> str:
    """With whatever Markdown or HTML would interpret written as character references."""
    return re.sub(r"[^A-Za-z0-9./ -]", lambda match: f"&#{ord(match[0])};", name)
