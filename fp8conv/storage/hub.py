"""A model on the Hugging Face Hub, at one commit: from the local cache if there, else streamed."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import urlsplit

import huggingface_hub as hub
from huggingface_hub import errors
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff, logging

from fp8conv.errors import Fp8convError, InputError, MachineError, redact
from fp8conv.storage.base import File, Store
from fp8conv.storage.local import LocalStore

# Its warnings about retries quote signed URLs.
logging.get_logger(http_backoff.__module__).addFilter(
    lambda record: not record.__dict__.update(msg=redact(record.getMessage()), args=())
)


class HubStore(Store):
    remote = True

    def __init__(self, model: str, revision: str | None) -> None:
        self.model, self.revision = model, revision
        self._locations: dict[str, str] = {}
        self._cached: dict[str, File | None] = {}
        self._listing: dict[str, File] = {}
        with self._asking():
            if hub.constants.HF_HUB_OFFLINE:
                config = hub.try_to_load_from_cache(model, "config.json", revision=revision)
                if not isinstance(config, str):
                    raise InputError(f"{model} is no folder or cached model; unset HF_HUB_OFFLINE")
                folder = os.path.dirname(config)
                self.revision = os.path.basename(folder)
                sizes = {name: file.size for name, file in LocalStore(folder).files().items()}
            else:
                self.revision = hub.model_info(model, revision=revision).sha
                tree = hub.list_repo_tree(model, revision=self.revision, recursive=True)
                sizes = {entry.path: entry.size for entry in tree if hasattr(entry, "size")}
        self._listing = {name: File(self, name, sizes[name], "") for name in sorted(sizes)}

    def __getstate__(self) -> dict[str, object]:
        """Without signed URLs, or what is true of this machine alone."""
        return self.__dict__ | {"_locations": {}, "_cached": {}, "_listing": {}}

    def describe(self, name: str = "") -> str:
        return f"{self.model}/{name}" if name else self.model

    @contextmanager
    def _asking(self) -> Iterator[None]:
        model, login = self.model, "run `hf auth login` or set HF_TOKEN"
        try:
            yield
        except Fp8convError:
            raise
        except errors.GatedRepoError:
            raise InputError(
                f"{model} is gated: ask for access at https://huggingface.co/{model}, then {login}"
            ) from None
        except errors.RevisionNotFoundError:
            raise InputError(
                f"{model} has no revision '{self.revision}'; give a branch, tag or commit"
            ) from None
        except Exception as error:  # Which errors the network raises depends on the hub's version.
            status = getattr(getattr(error, "response", None), "status_code", None)
            if status in (401, 403, 404):
                raise InputError(
                    f"{model} is neither a folder here nor a model that you can see on the Hub "
                    f"({status}); check the name or, for a private model, {login}"
                ) from None
            raise MachineError(
                f"cannot read {model} from the Hub: {redact(str(error))}; check the network, or "
                "set HF_HUB_OFFLINE=1 to use a cached copy"
            ) from None

    def files(self) -> dict[str, File]:
        return self._listing

    def file(self, name: str) -> File | None:
        return self._listing.get(name)

    def download(self, names: list[str]) -> str:
        """The folder in the cache that holds these files."""
        with self._asking():
            return hub.snapshot_download(self.model, revision=self.revision, allow_patterns=names)

    def _in_cache(self, file: File) -> File | None:
        if file.name not in self._cached:
            path = hub.try_to_load_from_cache(self.model, file.name, revision=self.revision)
            local = None
            if isinstance(path, str):
                local = LocalStore(os.path.dirname(path)).file(os.path.basename(path))
            self._cached[file.name] = local if local and local.size == file.size else None
        return self._cached[file.name]

    def read_into(self, file: File, offset: int, into: memoryview) -> None:
        if local := self._in_cache(file):
            return local.store.read_into(local, offset, into)
        url = hub.hf_hub_url(self.model, file.name, revision=self.revision)
        wanted = {
            "Range": f"bytes={offset}-{offset + len(into) - 1}",
            "Accept-Encoding": "identity",
        }
        with self._asking():
            # Reusing the signed URL that the Hub redirects to spares its rate limit.
            for location in (self._locations.get(file.name, url), url):
                ours = urlsplit(location).netloc == urlsplit(url).netloc
                headers = wanted | (build_hf_headers() if ours else {})
                response = http_backoff("GET", location, headers=headers, timeout=60)
                if response.status_code < 400 or location == url:
                    break
            hf_raise_for_status(response)
            self._locations[file.name] = str(response.url)
            if len(response.content) != len(into):
                raise MachineError(f"the Hub sent the wrong part of {file}; download it instead")
            into[:] = response.content
