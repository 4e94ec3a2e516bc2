"""Opens a checkpoint: a folder (sharded or not) or one file, from its headers alone."""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property, partial
from itertools import filterfalse
from typing import Any

from msgspec import Struct

from fp8conv.checkpoint import files as folder
from fp8conv.checkpoint import side_files
from fp8conv.checkpoint.files import CONFIG, MISTRAL_CONFIG, MISTRAL_STEM, manifest_name
from fp8conv.checkpoint.header import Header, Tensor, read_header
from fp8conv.checkpoint.side_files import NeededFiles, Patterns, SideFiles, never_needed
from fp8conv.errors import InputError, importing_extra, some
from fp8conv.storage.base import WORK_SUFFIX, File, Listing, Store
from fp8conv.storage.local import LocalStore
from fp8conv.storage.locate import SUFFIX, TORCH_SUFFIXES, Location, PathOrUrl, locate_source

MAX_TENSORS = 2_000_000


class Problem(Struct):
    """What is wrong with one tensor or file. A `fatal` one prevents reading the weights."""

    name: str
    text: str
    fatal: bool = True


class Pipeline(Struct):
    """The diffusers pipeline that a model belongs to, and the model's name in it."""

    store: Store
    part: str
    class_name: str


class MergedAdapter(Struct):
    """`fingerprint` covers all that it does to the weights, except the values of its tensors."""

    store: Store
    files: list[File]
    fingerprint: str
    base_name: str  # As its config gives it.
    card: File | None


class Checkpoint:
    """Damage goes to `problems`, so that verify can list it all; `require_sound` raises it."""

    def __init__(self, source: PathOrUrl | Location, revision: str | None = None) -> None:
        self.location = source if isinstance(source, Location) else locate_source(source, revision)
        self.store, self.single_file = self.location  # Of the denoiser, if that is a pipeline.
        self.adapter: MergedAdapter | None = None
        self.problems: list[Problem] = []
        self.headers: list[Header] = []
        self.tensors: dict[str, Tensor] = {}
        self.index: File | None = None
        self.diffusers_class: str | None = None  # If a config says that it is a diffusers model.
        # Weights and configs beside the model's own: why each is left out, or None if it is copied.
        self._other_weights: dict[str, str | None] = {}
        listing = self._list_beside(self.single_file) if self.single_file else self._list()
        self.files, self._skipped = listing.files, listing.skipped
        self.config_name = CONFIG
        self.config = self._read_config()
        if self.config and "_class_name" in self.config:
            self.diffusers_class = str(self.config["_class_name"])
        if self.single_file:
            self._read_headers([self.single_file])
            self._adopt_config()
        else:
            self._read_folder()

    def __str__(self) -> str:
        return self.store.describe(self.single_file or "")

    @property
    def is_mistrals_own(self) -> bool:
        """Mistral's own format has other names, and another order of rows in wq and wk."""
        has_its_names = self.config is not None and "layers.0.attention.wq.weight" in self.tensors
        return self.config_name == MISTRAL_CONFIG or has_its_names

    @property
    def manifest_file(self) -> File | None:
        return self.files.get(manifest_name(self.single_file))

    @property
    def public_name(self) -> str:
        return public_name(self.store, self.single_file or "")

    @cached_property
    def pipeline(self) -> Pipeline | None:
        above = self.store.parent() if self.diffusers_class else None
        index = above.file(folder.PIPELINE_INDEX) if above else None
        if above is None or index is None:
            return None
        class_name = str(folder.read_json(index).get("_class_name", ""))
        return Pipeline(above, os.path.basename(self.public_name), class_name)

    @property
    def size(self) -> int:
        return sum(header.file.size for header in self.headers)

    @property
    def metadata(self) -> dict[str, str]:
        return {key: text for header in self.headers for key, text in header.metadata.items()}

    def require_sound(self) -> None:
        fatal = [problem for problem in self.problems if problem.fatal]
        if len(fatal) > 1:
            raise InputError(
                f"{fatal[0].text} ({len(fatal) - 1} more: `fp8conv verify` lists them)"
            )
        if fatal:
            raise InputError(fatal[0].text)

    @cached_property
    def needed_files(self) -> NeededFiles:
        return NeededFiles(self.store, Listing(self.files, self._skipped))

    def side_files(self, quantized: bool, patterns: Patterns) -> SideFiles:
        """The files to copy, and why each of the others is left out."""
        if CONFIG in self.needed_files.with_token:
            raise side_files.token_error(self.files[CONFIG])
        judged = dict(self._other_weights)
        if quantized:
            judged |= dict.fromkeys(side_files.QUANTIZATION_FILES, side_files.SOURCE_QUANTIZATION)
        taken = {file.name for file in self.own_files()}
        chosen = side_files.choose_side_files(self.needed_files, judged, taken, patterns)
        if self.single_file:  # The other files in its folder need not belong to it.
            chosen.left_out.clear()
        return chosen

    def own_files(self) -> list[File]:
        """The config, the index and the files that hold the model's tensors."""
        described = [file for file in (self.files.get(self.config_name), self.index) if file]
        merged = self.adapter.files if self.adapter else []
        return described + [header.file for header in self.headers] + merged

    def attempt[T](self, name: str, action: Callable[[], T]) -> T | None:
        """Call `action`. If it finds damage, that becomes a problem of the file `name`."""
        try:
            return action()
        except InputError as error:
            self.problems.append(Problem(name, str(error)))
            return None

    def _read_config(self) -> dict[str, Any] | None:
        files = self.files
        names = files.keys() & {self.single_file, MISTRAL_CONFIG} if self.single_file else files
        if folder.has_mistrals_config(names):
            self.config_name = MISTRAL_CONFIG
            self._other_weights[CONFIG] = "it describes the model in transformers' form"
            return self.attempt(MISTRAL_CONFIG, lambda: folder.read_mistrals_config(files))
        if CONFIG in files:
            return self.attempt(CONFIG, lambda: folder.read_json(files[CONFIG]))
        return None

    def _list(self) -> Listing:
        listing = self.store.list_files()
        if folder.PIPELINE_INDEX in listing.files:
            linked = [name + CONFIG for name in listing.skipped if name.endswith("/")]
            self.store = self.store.below(folder.denoiser_of(self.store, [*listing.files, *linked]))
            listing = self.store.list_files()
        names = [*listing.files, *listing.skipped]
        if not names:
            raise InputError(f"{self} is empty or does not exist; pass a checkpoint")
        has_config = CONFIG in names or MISTRAL_CONFIG in names
        if not has_config and any(name.startswith(WORK_SUFFIX) for name in names):
            raise InputError(f"{self} is an unfinished conversion; run its command again")
        for name, what in listing.skipped.items():
            if name == CONFIG or (name.endswith(folder.INDEX_SUFFIX) and "/" not in name):
                raise InputError(f"{self.store.describe(name)} is {what}; download it again")
        return listing

    def _list_beside(self, name: str) -> Listing:
        file = self.store.file(name)
        if file is None:
            remedy = "; check the address and the credential variables" if self.store.remote else ""
            raise InputError(f"{self} does not exist, or is no file that you may read{remedy}")
        if folder.is_one_of_several_shards(name):
            raise InputError(f"{self} is one shard of a model; pass its folder")
        names = [manifest_name(name)] if self.store.listable else []
        configs = [CONFIG, MISTRAL_CONFIG] if name.startswith(MISTRAL_STEM) else [CONFIG]
        if isinstance(self.store, LocalStore) and any(map(self.store.occupied, configs)):
            names += self.store.top_names()
        listing = Listing({name: file})
        for other in names:
            with suppress(InputError):  # Its neighbours may be other people's.
                if other != name and (found := self.store.file(other)):
                    listing.files[other] = found
        return listing

    def _adopt_config(self) -> None:
        """A config.json beside a single file is the file's only if it describes a model."""
        assert self.single_file
        own = {self.single_file, manifest_name(self.single_file)}
        if self.single_file.startswith("model-") and self.store.listable:
            index = self.store.file(f"model{folder.INDEX_SUFFIX}")
            if index and self.single_file in folder.read_index(index).values():
                raise InputError(f"{self} is one shard of a model; pass its folder")
        standalone = own <= set(self.files)
        if self.config_name == MISTRAL_CONFIG and not standalone:
            return
        self.config_name = CONFIG
        if standalone or (self.config is not None and "model_type" not in self.config):
            self.config = None
        if standalone or CONFIG not in self.files or (self.config is None and not self.problems):
            self.files = {name: file for name, file in self.files.items() if name in own}
            self.problems = [problem for problem in self.problems if problem.name != CONFIG]

    def _read_folder(self) -> None:
        self.index = folder.find_index(self.store, self.files)
        if self.index is None:
            find = partial(folder.unindexed_weights, self.store, self.files)
            self._read_headers(self.attempt(str(self), find) or [])
        else:
            index = self.index
            listed = self.attempt(index.name, lambda: folder.read_index(index))
            if listed is None:
                return
            self._read_headers(sorted(set(listed.values())))
            self._check_index(index, listed)
        if not self.problems:
            self._read_extras()

    def _check_index(self, index: File, listed: dict[str, str]) -> None:
        read, lone = {header.file.name for header in self.headers}, f"model{SUFFIX}"
        if lone in self.files and lone not in listed.values():
            text = f"{self} has both {lone} and an index of other files; remove the stale one"
            self.problems.append(Problem(lone, text))
        for name, file in listed.items():
            tensor = self.tensors.get(name)
            if file in read and (tensor is None or tensor.file.name != file):
                text = f"{index} puts {name} in {file}, which lacks it; correct the index"
                self.problems.append(Problem(name, text))
        for name in sorted(filterfalse(listed.__contains__, self.tensors)):
            self.problems.append(Problem(name, f"{name} is missing from {index}", fatal=False))

    def _read_extras(self) -> None:
        """Files beside the model's own: prediction layers join it, and stale copies stay behind."""
        read = {header.file.name for header in self.headers}
        live_sets = {folder.shard_set(name) for name in read}
        for name, file in self.files.items():
            if name in read or "/" in name or not name.endswith(SUFFIX) or never_needed(name):
                continue
            predicts = "mtp" in name.lower()
            if not predicts and folder.shard_set(name) not in {None, *live_sets}:
                self._other_weights[name] = "a leftover shard of another set"
                continue
            header = self.attempt(name, partial(read_header, file))
            if header is None:
                continue
            if any(tensor.name in self.tensors for tensor in header.tensors):
                self._other_weights[name] = "another copy of the model's tensors"
            elif predicts or name.startswith(("model-", "fp8conv")):
                self._add(header)
            else:
                self._other_weights[name] = None

    def look_up(self, names: Iterable[str]) -> None:
        """Add to `files` those that lie in folders which are not listed: hidden or linked ones."""
        for name in names:
            if "/" in name and name not in self.files and (file := self.store.file(name)):
                self.files[name] = file

    def _read_headers(self, names: list[str]) -> None:
        self.look_up(names)
        if missing := [name for name in names if name not in self.files]:
            text = f"{self} lacks {some(missing)}; finish the download"
            self.problems += [Problem(name, text) for name in missing]

        def read(name: str) -> Header | None:
            return self.attempt(name, lambda: read_any_header(self.files[name]))

        present = [name for name in names if name in self.files]
        for header in in_parallel(read, present, self.store):
            if header:
                self._add(header)

    def _add(self, header: Header) -> None:
        self.headers.append(header)
        tensors = self.tensors
        if len(tensors) + len(header.tensors) > MAX_TENSORS:
            raise InputError(f"{self} has more than the limit of {MAX_TENSORS:,} tensors")
        for tensor in header.tensors:
            if (first := tensors.setdefault(tensor.name, tensor)) is not tensor:
                text = f"{tensor.name} is in both {first.file} and {header.file}; remove one"
                self.problems.append(Problem(tensor.name, text))


def read_any_header(file: File) -> Header:
    if not file.name.endswith(TORCH_SUFFIXES):
        return read_header(file)
    with importing_extra(f"reading {file}", "torch"):
        from fp8conv.checkpoint.torch_file import read_torch_header

    return read_torch_header(file)


def public_name(store: Store, name: str = "") -> str:
    """A local path is given without the folders above it, which may be private."""
    place = store.describe(name)
    return place if store.remote else os.path.basename(os.path.abspath(place))


def in_parallel[T](function: Callable[[Any], T], items: list[Any], store: Store) -> Iterable[T]:
    """`map`, on threads where each call waits for a round trip."""
    if not store.remote:
        return map(function, items)
    from concurrent.futures import ThreadPoolExecutor  # Slow to import.

    with ThreadPoolExecutor(16) as pool:
        return list(pool.map(function, items))
