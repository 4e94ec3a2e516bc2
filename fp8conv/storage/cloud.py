"""Object storage (S3, GCS, Azure) and plain URLs, through obstore."""

import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar
from urllib.parse import unquote, urlsplit

from fp8conv.errors import InputError, MachineError, missing_extra, redact
from fp8conv.storage.base import Bytes, File, Sink, WritableStore

try:
    import obstore
    from obstore import exceptions
    from obstore.store import HTTPStore, from_url
except ImportError:
    raise missing_extra("object storage", "cloud") from None

PART_BYTES = 8 << 20
PARTS_IN_FLIGHT = 32  # Over all open files.
LARGEST_COPY = 5 << 30  # What S3 copies in one request.
RETRIES = 10
T = TypeVar("T")


@cache
def _client(url: str, environment: tuple[tuple[str, str], ...]) -> Any:
    """Credentials and endpoints come from the environment, which is therefore part of the key."""
    endpoints = [url, *(value for key, value in environment if "ENDPOINT" in key)]
    options: Any = {
        "allow_http": any(endpoint.startswith("http://") for endpoint in endpoints),
        "timeout": timedelta(minutes=2),
    }
    retry: Any = {"max_retries": RETRIES, "retry_timeout": timedelta(minutes=5)}
    open_store: Any = HTTPStore.from_url if url.startswith("http") else from_url
    return open_store(url, client_options=options, retry_config=retry)


class CloudStore(WritableStore):
    """A prefix in a bucket or, for http(s), a folder whose files cannot be listed."""

    remote = True

    def __init__(self, url: str) -> None:
        self.url, self.listable = url, not url.startswith("http")
        self._connection: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return CloudStore, (self.url,)

    def describe(self, name: str = "") -> str:
        return redact(self.url).rstrip("/") + (f"/{name}" if name else "")

    @contextmanager
    def _using(self, action: str, name: str) -> Iterator[Any]:
        try:
            if self._connection is None:
                cloud = ("AWS_", "GOOGLE_", "AZURE_")
                settings = tuple(item for item in os.environ.items() if item[0].startswith(cloud))
                self._connection = _client(self.url, settings)
            yield self._connection
        except (exceptions.BaseError, OSError, ValueError) as error:
            # The rest of obstore's text is a debug dump, and a response body can quote credentials.
            text = str(error).split("\n\nDebug source")[0]
            code = re.search(r"<Code>(\w+)</Code>", text)
            cause = redact(text.split("<?xml")[0].split("<Error")[0]).strip(": \n")
            what = f"cannot {action} {self.describe(name)}: {code[1] if code else cause}"
            if re.search(r"\b40[0134] [A-Z]", text) or isinstance(error, ValueError):
                remedy = "check the address, and the credential, region and endpoint variables"
                raise InputError(f"{what}; {remedy}") from None
            raise MachineError(f"{what}; check the network and run the command again") from None

    def _listed(self, name: str, meta: Any) -> File:
        return File(self, name, meta["size"], meta["e_tag"] or "")

    def _persist(self, action: str, name: str, call: Callable[[Any], T], tried: int = 0) -> T:
        """For calls that are safe to repeat. obstore retries all but an answer that breaks off."""
        try:
            with self._using(action, name) as client:
                return call(client)
        except MachineError as error:
            if tried >= RETRIES or "body error" not in str(error):
                raise
        time.sleep(0.1 * 1.5**tried)
        return self._persist(action, name, call, tried + 1)

    def _list(self, folder: str) -> list[File]:
        listed = self._persist("list", folder, lambda c: obstore.list(c, folder or None).collect())
        return [self._listed(meta["path"], meta) for meta in listed]

    def files(self) -> dict[str, File]:
        found = {file.name: file for file in self._list("")}
        folders = {name[: slash.start()] for name in found for slash in re.finditer("/", name)}
        # Consoles mark folders with empty objects.
        return {name: file for name, file in found.items() if name and name not in folders}

    def contents(self, folder: str = "") -> set[str]:
        return (
            {file.name for file in self._list(folder)} - {folder} if folder else set(self.files())
        )

    def file(self, name: str) -> File | None:
        with self._using("read", name) as client, suppress(FileNotFoundError):
            if not self.listable:  # A signed URL allows GET alone.
                return self._listed(name, obstore.get(client, name, options={"range": (0, 1)}).meta)
            return self._listed(name, obstore.head(client, name))
        return None

    def read_into(self, file: File, offset: int, into: memoryview) -> None:
        options: Any = {"range": (offset, offset + len(into))}
        if file.version and not file.version.startswith("W/"):
            options["if_match"] = file.version
        with self._using("read", file.name) as client:
            try:
                into[:] = memoryview(obstore.get(client, file.name, options=options).buffer())
            except (exceptions.PreconditionError, FileNotFoundError):
                raise file.changed() from None

    def create(self, name: str, size: int, streams: int = 1) -> Sink:
        with self._using("write", name) as client:
            writer = obstore.open_writer(
                client,
                name,
                buffer_size=max(PART_BYTES, size // 9000),  # An upload has at most 10,000 parts.
                max_concurrency=min(12, max(2, PARTS_IN_FLIGHT // streams)),
            )
        return _Upload(self, name, writer)

    def rename(self, old: str, new: str) -> None:
        file = self.file(old)
        if file and file.size > LARGEST_COPY:
            self.copy_from(file, new)
        else:
            self._persist("write", new, lambda client: obstore.copy(client, old, new))
        self.delete(old)

    def delete(self, name: str) -> None:
        def delete(client: Any) -> None:
            with suppress(FileNotFoundError):
                obstore.delete(client, name)

        self._persist("remove", name, delete)


def split_url(url: str) -> tuple[str, str]:
    """The URL of a file's folder, with any query kept, and the file's name."""
    parts = urlsplit(url)
    folder, _, name = parts.path.rpartition("/")
    return parts._replace(path=folder).geturl(), unquote(name) if url.startswith("http") else name


class _Upload(Sink):
    """An upload takes its bytes in order, so parts that come early wait in memory."""

    def __init__(self, store: CloudStore, name: str, writer: Any) -> None:
        self._store, self._name, self._writer = store, name, writer
        self._position = 0
        self._early: dict[int, bytes] = {}
        self._lock = threading.Lock()

    def write(self, offset: int, parts: list[Bytes]) -> None:
        part: bytes | None = b"".join(parts)  # A copy: obstore keeps what it is given.
        if not part:
            return
        with self._lock, self._store._using("write", self._name):
            self._early[offset] = part
            self.backlog += len(part)
            while part := self._early.pop(self._position, None):
                self._writer.write(part)
                self._position += len(part)
                self.backlog -= len(part)

    def finish(self) -> None:
        assert not self._early
        with self._store._using("write", self._name):
            self._writer.close()

    def abandon(self) -> None:
        self._writer = None  # Closing it would publish the object.
