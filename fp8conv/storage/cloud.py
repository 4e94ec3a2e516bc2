"""Object storage (S3, GCS, Azure) and plain URLs, through obstore."""

import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cache
from typing import Any

from fp8conv.errors import InputError, MachineError, importing_extra, redact
from fp8conv.storage.base import LOCK, WORK_SUFFIX, Bytes, File, Listing, Sink, WritableStore
from fp8conv.storage.cloud_errors import AccessDenied, explain
from fp8conv.storage.lease import Lease, SmallObject

with importing_extra("object storage", "cloud"):
    import obstore
    from obstore import exceptions
    from obstore.store import HTTPStore, from_url

PART_BYTES = 8 << 20
PARTS_IN_FLIGHT = 32  # Over all open files.
MAX_COPY_BYTES = 5 << 30  # What S3 copies in one request.
RETRIES = 10
_WRITER_TAG = "fp8convwriter"  # Azure allows no hyphen in it, and some proxies no underscore.


@cache
def _client(url: str, environment: tuple[tuple[str, str], ...]) -> Any:
    """Credentials and endpoints come from the environment, which is therefore part of the key."""
    endpoints = [url, *(value for key, value in environment if "ENDPOINT" in key)]
    options: dict[str, Any] = {
        "client_options": {
            "allow_http": any(endpoint.startswith("http://") for endpoint in endpoints),
            "timeout": timedelta(minutes=2),
        },
        "retry_config": {"max_retries": RETRIES, "retry_timeout": timedelta(minutes=5)},
    }
    if url.startswith("http"):
        return HTTPStore.from_url(url, **options)
    if url.startswith("s3"):
        options["disable_bulk_delete"] = True  # Some providers lack it, and we delete one by one.
    return from_url(url, **options)


class CloudStore(WritableStore):
    """The objects under `prefix` in the bucket at `url` or, for http(s), the files under `url`.

    The prefix is not part of the URL, so that a key may hold any character.
    """

    remote = True

    def __init__(self, url: str, prefix: str = "") -> None:
        self.url, self.listable = url, not url.startswith("http")
        self._prefix = f"{prefix}/" if prefix else ""
        self._connection: Any = None
        self._lease: Lease | None = None
        self._may_list: bool | None = None

    def __getstate__(self) -> dict[str, object]:
        return self.__dict__ | {"_connection": None}

    def describe(self, name: str = "") -> str:
        return f"{redact(self.url).rstrip('/')}/{self._prefix}{name}".rstrip("/")

    def below(self, folder: str) -> "CloudStore":
        return CloudStore(self.url, self._key(folder))

    def _key(self, name: str) -> str:
        return self._prefix + name

    @contextmanager
    def _using(self, action: str, name: str) -> Iterator[Any]:
        try:
            if self._connection is None:
                cloud = ("AWS_", "GOOGLE_", "AZURE_")
                settings = tuple(item for item in os.environ.items() if item[0].startswith(cloud))
                self._connection = _client(self.url, settings)
            yield self._connection
        except (exceptions.BaseError, OSError, ValueError) as error:
            raise explain(error, action, self.describe(name), self.url) from None

    def _with_retries[T](
        self, action: str, name: str, call: Callable[[Any], T], tried: int = 0
    ) -> T:
        """For calls that are safe to repeat. obstore retries all but an answer that breaks off."""
        try:
            with self._using(action, name) as client:
                return call(client)
        except MachineError as error:
            if tried >= RETRIES or "body error" not in str(error):
                raise
        time.sleep(0.1 * 1.5**tried)
        return self._with_retries(action, name, call, tried + 1)

    def _listed(self, name: str, meta: Any) -> File:
        etag = meta["e_tag"]
        if etag and not etag.startswith("W/"):
            return File(self, name, meta["size"], etag, immutable=True)
        return File(self, name, meta["size"], f"{etag} {meta['size']} {meta['last_modified']}")

    def list_files(self, folder: str = "") -> Listing:
        def list_all(client: Any) -> list[Any]:
            return list(obstore.list(client, self._key(folder).rstrip("/") or None).collect())

        listed = self._with_retries("list", folder, list_all)
        metas = {meta["path"][len(self._prefix) :]: meta for meta in listed}
        # Consoles mark folders with empty objects.
        folders = {name[: slash.start()] for name in metas for slash in re.finditer("/", name)}
        names = metas.keys() - folders - {"", folder}
        return Listing({name: self._listed(name, metas[name]) for name in sorted(names)})

    def contents(self, folder: str = "") -> set[str]:
        return set(self.list_files(folder).files)

    def _look_up[T](self, name: str, call: Callable[[Any], T]) -> T | None:
        """What `call` says of an object, or None if there is no such object."""

        def attempt(client: Any) -> T | None:
            with suppress(FileNotFoundError):
                return call(client)
            return None

        try:
            return self._with_retries("read", name, attempt)
        except AccessDenied:
            # To those who may not list a bucket, S3 denies access to what is not there.
            if self.listable and not self._is_listing_allowed(name):
                return None
            raise

    def _is_listing_allowed(self, name: str) -> bool:
        if self._may_list is None:
            try:
                self.list_files(name)
                self._may_list = True
            except AccessDenied:
                self._may_list = False
        return self._may_list

    def file(self, name: str) -> File | None:
        def describe(client: Any) -> File:
            if self.listable:
                return self._listed(name, obstore.head(client, self._key(name)))
            # A signed URL allows GET alone.
            return self._listed(name, obstore.get(client, name, options={"range": (0, 1)}).meta)

        return self._look_up(name, describe)

    def writer_of(self, name: str) -> str | None:
        def tag(client: Any) -> str:
            found = obstore.get(client, self._key(name), options={"head": True})
            return found.attributes.get(_WRITER_TAG, "")

        return self._look_up(name, tag)

    def read_into(self, file: File, offset: int, into: memoryview) -> None:
        options: Any = {"range": (offset, offset + len(into))}
        if file.immutable:
            options["if_match"] = file.version
        with self._using("read", file.name) as client:
            try:
                answer = obstore.get(client, self._key(file.name), options=options)
                into[:] = memoryview(answer.buffer())
            except (exceptions.PreconditionError, FileNotFoundError):
                raise file.changed() from None

    def get(self, name: str) -> SmallObject | None:
        def fetch(client: Any) -> SmallObject:
            answer = obstore.get(client, self._key(name))
            version = answer.meta["e_tag"] or "", answer.meta["version"] or ""
            return SmallObject(bytes(answer.buffer()), "\n".join(version))

        return self._look_up(name, fetch)

    def put_if(self, name: str, data: bytes, version: str | None) -> None:
        mode: Any = "create"
        if version is not None:  # S3 and Azure compare the ETag, and GCS the generation.
            etag, generation = version.split("\n")
            mode = {"e_tag": etag} | ({"version": generation} if generation else {})
        lost = exceptions.AlreadyExistsError, exceptions.PreconditionError, FileNotFoundError
        try:
            with self._using("write", name) as client, suppress(*lost):
                obstore.put(client, self._key(name), data, mode=mode)
        except MachineError as error:
            if "NotImplemented" not in str(error):
                raise
            # Some providers have no conditional put. Two runs must then start within one round
            # trip of each other for both to get the lease, and one of them soon loses it.
            found = self.get(name)
            if (found and found.version) == version:
                with self._using("write", name) as client:
                    obstore.put(client, self._key(name), data)

    @contextmanager
    def claim(self, folder: str) -> Iterator[None]:
        self._lease = Lease(f"{folder}/{LOCK}")
        try:
            with self._lease.held(self):
                yield
        finally:
            self._lease = None

    def _require_lease(self) -> None:
        if self._lease:
            self._lease.require_held(self)

    def _require_ours_to_replace(self, name: str) -> None:
        """An upload replaces whatever has its name, which someone may have put there meanwhile."""
        if WORK_SUFFIX not in name and self.writer_of(name) not in (None, self.writer):
            raise InputError(
                f"{self.describe(name)} appeared during the run, and fp8conv did not write it; "
                "move it away, then run the command again"
            )
        self._require_lease()

    def create(self, name: str, size: int, streams: int = 1) -> Sink:
        with self._using("write", name) as client:
            writer = obstore.open_writer(
                client,
                self._key(name),
                attributes={_WRITER_TAG: self.writer} if self.writer else None,
                buffer_size=max(PART_BYTES, size // 9000),  # An upload has at most 10,000 parts.
                max_concurrency=min(12, max(2, PARTS_IN_FLIGHT // streams)),
            )
        return _Upload(self, name, writer)

    def rename(self, old: str, new: str) -> None:
        file = self.file(old)
        if file and file.size > MAX_COPY_BYTES:
            self.copy_from(file, new)
        else:
            self._require_lease()
            keys = self._key(old), self._key(new)
            self._with_retries("write", new, lambda client: obstore.copy(client, *keys))
        self.delete(old)

    def delete(self, name: str) -> None:
        def delete(client: Any) -> None:
            with suppress(FileNotFoundError):
                obstore.delete(client, self._key(name))

        self._require_lease()
        self._with_retries("remove", name, delete)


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
        self._store._require_ours_to_replace(self._name)
        with self._store._using("write", self._name):
            self._writer.close()

    def abandon(self) -> None:
        self._writer = None  # Closing it would publish the object.
