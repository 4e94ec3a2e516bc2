"""A lock for object storage: an object that its holder renews, and that others may take once the
renewals stop."""

import hashlib
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Protocol

import msgspec
from msgspec import Struct

from fp8conv.errors import Fp8convError, InputError, MachineError

RENEW_EVERY = 3.0  # Seconds.
EXPIRES_AFTER = 30.0


class SmallObject(Struct):
    data: bytes
    version: str


class ConditionalStore(Protocol):
    """What a lease needs of its store."""

    def get(self, name: str) -> SmallObject | None: ...
    def put_if(self, name: str, data: bytes, version: str | None) -> None:
        """Write, unless the object's version is another. None means that there is no object."""

    def delete(self, name: str) -> None: ...
    def busy(self) -> InputError: ...
    def taken_over(self) -> MachineError: ...


class _Holder(Struct):
    run: str
    machine: str
    process: int
    renewed: float  # Gives each renewal other bytes, and so another ETag.


def _machine() -> str:
    """Equal for processes that see each other's numbers. A digest, as others may read it."""
    place = socket.gethostname()
    with suppress(OSError):
        place += os.readlink("/proc/self/ns/pid")
    return hashlib.sha256(place.encode()).hexdigest()[:16]


def _holder(found: SmallObject | None) -> _Holder | None:
    with suppress(ValueError):
        return msgspec.json.decode(found.data, type=_Holder) if found else None
    return None


def _has_ended(holder: _Holder) -> bool:
    """Whether the holder ran on this machine and is gone, which spares waiting for its lease."""
    if holder.machine != _machine():
        return False
    try:
        os.kill(holder.process, 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False


class Lease:
    """One run's claim. A copy of it travels to Ray's workers, which check it before they write."""

    def __init__(self, name: str) -> None:
        self._name, self._run = name, uuid.uuid4().hex
        self._trusted_until = 0.0

    def __getstate__(self) -> dict[str, object]:
        return self.__dict__ | {"_trusted_until": 0.0}  # Another machine has another clock.

    @contextmanager
    def held(self, store: ConditionalStore) -> Iterator[None]:
        """Take the lease, and renew it in the background. Raises if a live run has it."""
        if not self._write(store, None) and not self._write(store, self._await_expiry(store)):
            raise store.busy()
        done = threading.Event()
        renewing = threading.Thread(target=self._renew, args=(store, done), daemon=True)
        renewing.start()
        try:
            yield
        finally:
            done.set()
            renewing.join()
            with suppress(Fp8convError):  # If it stays, it expires.
                store.delete(self._name)

    def require_held(self, store: ConditionalStore) -> None:
        """Call this before each change, so that a run that was given up for dead makes none."""
        if time.time() > self._trusted_until and not self._is_ours(store.get(self._name)):
            raise store.taken_over()

    def _is_ours(self, found: SmallObject | None) -> bool:
        holder = _holder(found)
        return holder is not None and holder.run == self._run

    def _write(self, store: ConditionalStore, version: str | None) -> bool:
        """Reading back decides, because a request that succeeded may fail when it is retried."""
        now = time.time()
        holder = _Holder(self._run, _machine(), os.getpid(), now)
        store.put_if(self._name, msgspec.json.encode(holder), version)
        if not self._is_ours(store.get(self._name)):
            return False
        self._trusted_until = now + EXPIRES_AFTER / 5
        return True

    def _await_expiry(self, store: ConditionalStore) -> str | None:
        """The version of another run's lease, once that run is known to be dead."""
        first, deadline = store.get(self._name), time.monotonic() + EXPIRES_AFTER
        holder = _holder(first)
        while holder and not _has_ended(holder) and time.monotonic() < deadline:
            time.sleep(RENEW_EVERY / 6)
            if store.get(self._name) != first:
                raise store.busy()
        return first.version if first else None

    def _renew(self, store: ConditionalStore, done: threading.Event) -> None:
        while not done.wait(RENEW_EVERY):
            with suppress(Fp8convError):  # The run's own requests report a failing network.
                found = store.get(self._name)
                if found is None or not self._is_ours(found):
                    self._trusted_until = 0.0
                    return
                self._write(store, found.version)
