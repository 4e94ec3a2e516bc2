"""Chooses which of a model's other files go into a release.

A model's folder can hold anything: training data, logs, credentials. So a file is copied only if
the model needs it, or the user includes it. All others are left out, each with a reason.
"""

import json
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase

from msgspec import Struct

from fp8conv.checkpoint.header import refuse_lfs_pointer
from fp8conv.errors import InputError, nearest
from fp8conv.storage.base import File, Listing, Store
from fp8conv.storage.local import BROKEN_LINK

MAX_SCANNED_BYTES = 1 << 20  # Larger text files are vocabularies, which name no other file.
MAX_LISTED_PER_FOLDER = 20
NOT_NEEDED = "not needed to load the model"
TRAINING = "left by training, and may hold secrets"
SOURCE_QUANTIZATION = "describes the source's quantization"
SENTENCE_MODULES = "modules.json"
CARD = "README.md"
MANIFEST = "fp8conv-manifest.json"

_DOCUMENTS = re.compile(
    r"(?i)(readme|model_?card|licen[sc](e|ing)|notice|copying|use_policy|citation)"
    r"([-_. ][\w.-]*)?(?<!\.bin)(?<!\.jsonl)"
    r"|[\w.-]*[-_]licen[sc]e(\.(md|txt|pdf))?|\.gitattributes"
)
_READ_BY_LOADERS = re.compile(
    r"""(?x)
    # Configs of the model, its processors and sentence-transformers.
    (generation_|(video_pre|pre|image_)?processor_|feature_extractor_)?config\.json
    | (audio_)?tokenizer_config\.json
    | config_sentence_transformers\.json | modules\.json | model_index\.json
    | (sentence_[\w-]+|router|cnn|lstm|wordembedding|whitespacetokenizer)_config\.json
    # Tokenizers and chat templates.
    | tokenizer(\.[\w.]+)?\.(json|model) | tokenizer\.model\.v\w+ | special_tokens_map\.json
    | (added_tokens|normalizer|byte_maps|emoji|alphabet|tekken|word_pronunciation|word_shape)\.json
    | ([\w]+_)?vocab(-src|-tgt)?\.(json|txt) | merges\.txt | dict\.txt | bpe\.codes
    | (spiece|spm|spm_char|sentencepiece(\.bpe)?|tiktoken)\.model
    | [\w.-]+\.(spm|tiktoken|tokenizer)
    | chat_template[\w.-]*\.(jinja|json)
    # The model's own code, under transformers' names for it.
    | (modeling|configuration|tokenization|(image_|video_)?processing|feature_extraction)_\w+\.py
    """
)
# Folders in which a processor keeps further templates, tokenizers or a language model.
_PROCESSOR_FOLDER = re.compile(r"additional_chat_templates|\w*(tokenizer|processor)\w*")
_NGRAM_MODEL = re.compile(r"language_model/(attrs\.json|unigrams\.txt|[^/]+\.(bin|arpa))")
_PART_WEIGHTS = re.compile(r"[^/]+\.safetensors(\.index\.json)?|pytorch_model\.bin")

# These are never copied unless the user includes them, even if a config names them.
_NEVER_NEEDED = {
    "hidden": re.compile(r"(.*/)?(\.(?!gitattributes$)|__pycache__/).*"),
    TRAINING: re.compile(
        r"""(?x)
        (checkpoint-\d+|global_step\d+|wandb|runs|logs|mlruns|lightning_logs)/.*
        | (.*/)?( training_args\.\w+ | trainer_state\.json | events\.out\.tfevents\..*
                | (optimizer|scheduler|scaler|rng_state)[^/]*\.(pt|pth|bin|safetensors)
                | (train|eval|test|valid|validation|all)(_results)?\.(jsonl?|csv|parquet)
                | [^/]*(credentials?|secrets?)[^/]*\.(json|ya?ml|txt|ini|toml) | [^/]*\.pem )
        """
    ),
    "an adapter, which loaders would apply": re.compile(r"adapter_(config\.json|model\.\w+)"),
    "the weights in another format": re.compile(
        r"(onnx|openvino|coreml|original|metal)/.*"
        r"|(consolidated[^/]*|model\.[^/]+|pytorch_model[^/]*)\.(safetensors|bin)(\.index.*)?"
        r"|model\.safetensors\.index\.\w+\.json|params\.json"
        r"|(consolidated[^/]*|model)\.pth?"
        r"|.*\.(gguf|ggml|onnx|onnx_data|h5|msgpack|ot|tflite|ckpt|nemo)(\.index\.json)?"
    ),
}
QUANTIZATION_FILES = frozenset({"hf_quant_config.json", "recipe.yaml", "quantize_config.json"})

_QUOTED = re.compile(r"""["']([\w./-]{1,200})["']""")
_RELATIVE_IMPORT = re.compile(r"(?m)^\s*from\s+\.([\w.]*)\s+import\s+(\([^)]*|.*)")
# A real token has letters of both cases, which tells it from placeholders such as hf_xxx.
_HUB_TOKEN = re.compile(r"\bhf_(?=\w*[a-z])(?=\w*[A-Z])[A-Za-z0-9]{34,}\b")


class Patterns(Struct, frozen=True):
    """--include and --exclude. A pattern that matches a folder covers all that is in it."""

    include: Sequence[str] = ()
    exclude: Sequence[str] = ()

    def excludes(self, name: str) -> bool:
        return any(_matches(pattern, name) for pattern in self.exclude)


class SideFiles(Struct):
    copied: list[File]
    left_out: dict[str, str]


def never_needed(name: str) -> str | None:
    """Why no model needs a file, if that is clear from its name."""
    if name.endswith(MANIFEST):
        return SOURCE_QUANTIZATION
    return next((why for why, pattern in _NEVER_NEEDED.items() if pattern.fullmatch(name)), None)


def is_document(name: str) -> bool:
    """Whether a file is the model's card or licence, which people read and loaders do not."""
    return bool(_DOCUMENTS.fullmatch(name)) and not name.endswith((".py", ".safetensors"))


def is_read_by_loaders(name: str) -> bool:
    """Whether loaders look for a file of this name, in the model's folder or in a part's."""
    leaf = posixpath.basename(name)
    return bool(_READ_BY_LOADERS.fullmatch(leaf) or _PART_WEIGHTS.fullmatch(leaf))


def _matches(pattern: str, name: str) -> bool:
    pattern = pattern.strip().removeprefix("./").rstrip("/")
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}/*")


class NeededFiles:
    """Finds what a model needs, by following its configs and code to the files that they name."""

    def __init__(self, store: Store, listing: Listing) -> None:
        self._store = store
        self.files, self.skipped = dict(listing.files), dict(listing.skipped)
        self.names: set[str] = set()
        self.named: set[str] = set()  # All that its configs and code might mean, there or not.
        self.with_token: set[str] = set()
        for name in [*self.files, *self.skipped]:
            folder, _, rest = name.partition("/")
            if name.endswith("/") or rest:
                if _PROCESSOR_FOLDER.fullmatch(folder):
                    self._add_part(folder)
                elif _NGRAM_MODEL.fullmatch(name):
                    self._add(name)
            elif _READ_BY_LOADERS.fullmatch(name) or is_document(name):
                self._add(name)

    def open_folder(self, folder: str) -> None:
        """List a folder that the store skipped, such as one behind a link."""
        if self.skipped.pop(f"{folder}/", None):
            below = self._store.list_files(folder)
            self.files |= below.files
            self.skipped |= below.skipped

    def _add_part(self, folder: str) -> None:
        """Add a folder that holds a part of the model, with that part's own weights."""
        self.open_folder(folder)
        names = [name for name in (*self.files, *self.skipped) if name.startswith(f"{folder}/")]
        for name in names:
            leaf = posixpath.basename(name)
            is_twin = leaf.endswith(".bin") and name.replace(leaf, "model.safetensors") in names
            if (is_read_by_loaders(name) and not is_twin) or leaf.endswith(".jinja"):
                self._add(name)

    def _add(self, name: str) -> None:
        self.named.add(name)
        exists = name in self.files or name in self.skipped
        if not exists or name in self.names or never_needed(name):
            return
        self.names.add(name)
        file = self.files.get(name)
        is_text = name.endswith((".json", ".py", ".jinja")) or is_document(name)
        if file is None or not is_text or file.size > MAX_SCANNED_BYTES:
            return
        if "vocab" in name or name.endswith(("tokenizer.json", ".index.json")):
            return  # A vocabulary holds every short word, so it would seem to name any file.
        text = file.read().decode("utf-8-sig", "replace")
        if _HUB_TOKEN.search(text):
            self.with_token.add(name)
        if name == SENTENCE_MODULES:
            for folder in _module_folders(text):
                self._add_part(folder)
        if not is_document(name):
            for named in _named_files(name, text):
                self._add(posixpath.normpath(posixpath.join(posixpath.dirname(name), named)))


def _module_folders(text: str) -> list[str]:
    """The folders that sentence-transformers' modules.json lists."""
    with suppress(ValueError, TypeError, KeyError, RecursionError):
        return [module["path"].rstrip("/") for module in json.loads(text) if module["path"]]
    return []


def _named_files(name: str, text: str) -> Iterator[str]:
    """Every path that a config or a source file might mean, relative to its own folder."""
    # transformers writes a class as module.Class, after `owner/repo--` if it came from there.
    for quoted in set(_QUOTED.findall(text)):
        if "." in quoted:
            yield quoted
            yield quoted.rpartition("--")[2].rpartition(".")[0].replace(".", "/") + ".py"
    if name.endswith(".py"):
        yield "__init__.py"
        for module, members in _RELATIVE_IMPORT.findall(text):
            up = "../" * (len(module) - len(module.lstrip(".")))
            path = up + module.lstrip(".").replace(".", "/")
            yield from (f"{path}.py", posixpath.join(path, "__init__.py"))
            yield from (posixpath.join(path, f"{each}.py") for each in re.findall(r"\w+", members))


def choose_side_files(
    needed: NeededFiles, judged: dict[str, str | None], taken: set[str], patterns: Patterns
) -> SideFiles:
    """Sort the files that are not `taken` as the model's own tensors, index and config.

    `judged` has the caller's verdict on some: a reason to leave one out, or None to copy it.
    """
    for pattern in patterns.include:
        for folder in [name[:-1] for name in needed.skipped if name.endswith("/")]:
            if f"{pattern.removeprefix('./')}/".startswith(f"{folder}/"):
                needed.open_folder(folder)
        if not any(_matches(pattern, name) for name in needed.files):
            raise InputError(
                f"--include {pattern} matches no file of the source (nearest: "
                f"{nearest(pattern, list(needed.files)[:2000])}); correct the pattern"
            )

    copied, left_out = [], {}
    for name in sorted({*needed.files, *needed.skipped} - taken):
        included = any(_matches(pattern, name) for pattern in patterns.include)
        if patterns.excludes(name):
            left_out[name] = "--exclude"
        elif included and name in needed.files:
            copied.append(needed.files[name])
        elif judged.get(name):
            left_out[name] = judged[name] or ""
        elif name in needed.names or name in judged:
            copied.append(_safe_to_copy(needed, name))
        else:
            left_out[name] = never_needed(name) or needed.skipped.get(name) or NOT_NEEDED
    for file in copied:
        if not file.name.isprintable():
            raise InputError(f"{file} has a name that is not plain UTF-8 text; rename it")
        if file.size < 200 and not file.store.remote:
            refuse_lfs_pointer(file, file.read())
    return SideFiles(copied, _with_full_folders_folded(left_out))


def _safe_to_copy(needed: NeededFiles, name: str) -> File:
    if name not in needed.files:
        what = needed.skipped[name]
        remedy = "download it again" if what == BROKEN_LINK else "repair it, or --exclude it"
        raise InputError(f"the model's {name} is {what}; {remedy}")
    if name in needed.with_token:
        raise token_error(needed.files[name])
    return needed.files[name]


def read_publishable(file: File) -> bytearray:
    """The bytes of a text file that will be published in some form."""
    if file.size > MAX_SCANNED_BYTES:
        raise InputError(f"{file} is over the limit of {MAX_SCANNED_BYTES >> 20} MiB; shorten it")
    data = file.read()
    if _HUB_TOKEN.search(data.decode(errors="replace")):
        raise token_error(file)
    return data


def token_error(file: File) -> InputError:
    return InputError(
        f"{file} holds a Hugging Face token, which would be published with the model; remove the "
        "token from the file"
    )


def _with_full_folders_folded(left_out: dict[str, str]) -> dict[str, str]:
    """A folder of many files gets one entry, so that a data set does not fill the manifest."""
    by_folder = defaultdict(list)
    for name in left_out:
        by_folder[name.partition("/")[0]].append(name)
    folded = {}
    for folder, names in by_folder.items():
        if len(names) > MAX_LISTED_PER_FOLDER:
            folded[f"{folder}/"] = f"{len(names):,} files: {left_out[names[0]]}"
        else:
            folded |= {name.encode(errors="replace").decode(): left_out[name] for name in names}
    return folded
