"""A model on the Hugging Face Hub, at one commit: from the local cache if there, else streamed."""

import copy
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from logging import LogRecord
from urllib.parse import urljoin, urlsplit

import huggingface_hub as hub
from huggingface_hub import errors
from huggingface_hub.utils import (
    build_hf_headers,
    hf_raise_for_status,
    http_backoff,
    http_stream_backoff,
    logging,
)

from fp8conv.errors import Fp8convError, InputError, MachineError, redact
from fp8conv.storage.base import File, Listing, Store
from fp8conv.storage.local import LocalStore


def _without_signatures(record: LogRecord) -> bool:
    record.msg, record.args = redact(record.getMessage()), ()
    return True


# The library's warnings about retries quote signed URLs.
logging.get_logger(http_backoff.__module__).addFilter(_without_signatures)


MAX_REDIRECTS = 5
MAX_RESOLVES = 3  # For one read, as signed URLs expire.
_resolving = threading.Lock()


class HubStore(Store):
    remote = True

    def __init__(self, model: str, revision: str | None) -> None:
        self.model, self.revision = model, revision
        self._prefix = ""  # The folder within the repository, with its final slash.
        self._locations: dict[str, str] = {}
        self._cached: dict[str, File | None] = {}
        with self._asking():
            if hub.constants.HF_HUB_OFFLINE:
                folder = _cached_folder(model, revision)
                self.revision = os.path.basename(folder)
                cached = LocalStore(folder).list_files().files
                sizes = {name: file.size for name, file in cached.items()}
            else:
                self.revision = hub.model_info(model, revision=revision).sha
                tree = hub.list_repo_tree(model, revision=self.revision, recursive=True)
                sizes = {entry.path: entry.size for entry in tree if hasattr(entry, "size")}
        self._sizes = dict(sorted(sizes.items()))
        self._listing = self._list()

    def __getstate__(self) -> dict[str, object]:
        """Without signed URLs, or what is true of this machine alone."""
        return self.__dict__ | {"_locations": {}, "_cached": {}, "_listing": {}, "_sizes": {}}

    def describe(self, name: str = "") -> str:
        return f"{self.model}/{self._prefix}{name}".rstrip("/")

    def below(self, folder: str) -> "HubStore":
        return self._at(f"{self._prefix}{folder}/")

    def parent(self) -> "HubStore | None":
        return self._at("") if self._prefix.count("/") == 1 else None

    def _at(self, prefix: str) -> "HubStore":
        store = copy.copy(self)
        store._prefix, store._sizes = prefix, self._sizes
        store._listing = store._list()
        return store

    def _list(self) -> dict[str, File]:
        paths = (path for path in self._sizes if path.startswith(self._prefix))
        names = {path.removeprefix(self._prefix): self._sizes[path] for path in paths}
        return {name: File(self, name, size, "", immutable=True) for name, size in names.items()}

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

    def list_files(self, folder: str = "") -> Listing:
        prefix = f"{folder}/" if folder else ""
        return Listing({name: f for name, f in self._listing.items() if name.startswith(prefix)})

    def file(self, name: str) -> File | None:
        return self._listing.get(name)

    def _in_cache(self, file: File) -> File | None:
        if file.name not in self._cached:
            name = self._prefix + file.name
            path = hub.try_to_load_from_cache(self.model, name, revision=self.revision)
            local = None
            if isinstance(path, str):
                local = LocalStore(os.path.dirname(path)).file(os.path.basename(path))
            self._cached[file.name] = local if local and local.size == file.size else None
        return self._cached[file.name]

    def read_into(self, file: File, offset: int, into: memoryview) -> None:
        if local := self._in_cache(file):
            return local.store.read_into(local, offset, into)
        wanted = {
            "Range": f"bytes={offset}-{offset + len(into) - 1}",
            "Accept-Encoding": "identity",
        }
        with self._asking():
            expired = None
            for _ in range(MAX_RESOLVES):
                location = self._location(file, expired)
                headers = wanted | (build_hf_headers() if _is_hub(location) else {})
                response = http_backoff("GET", location, headers=headers, timeout=60)
                if response.status_code < 400:
                    break
                expired = location
            hf_raise_for_status(response)
            if len(response.content) != len(into):
                raise MachineError(f"the Hub sent the wrong part of {file}; download it instead")
            into[:] = response.content

    def _location(self, file: File, expired: str | None) -> str:
        """Where the file's bytes are. The Hub limits how often it may be asked, so ask once."""
        with _resolving:
            if self._locations.get(file.name, expired) == expired:
                url = hub.hf_hub_url(self.model, self._prefix + file.name, revision=self.revision)
                self._locations[file.name] = _follow_to_cdn(url)
            return self._locations[file.name]


def _cached_folder(model: str, revision: str | None) -> str:
    for name in ("config.json", "model_index.json", "adapter_config.json"):
        if isinstance(path := hub.try_to_load_from_cache(model, name, revision=revision), str):
            return os.path.dirname(path)
    raise InputError(f"{model} is no folder or cached model; unset HF_HUB_OFFLINE")


def _is_hub(url: str) -> bool:
    return urlsplit(url).netloc == urlsplit(hub.constants.ENDPOINT).netloc


def _follow_to_cdn(url: str) -> str:
    """The signed URL that the Hub redirects to, or the Hub's own if it serves the file itself.

    The request has no range, because the CDN would bind the signature to that range.
    """
    for _ in range(MAX_REDIRECTS):
        with http_stream_backoff(
            "GET", url, headers=build_hf_headers(), follow_redirects=False, timeout=60
        ) as response:
            if not response.has_redirect_location:
                hf_raise_for_status(response)
                break
            url = urljoin(url, response.headers["Location"])
        if not _is_hub(url):
            break
    return url
