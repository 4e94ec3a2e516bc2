"""Finds the tensors in a file that `torch.save` wrote.

torch's weights-only loading reads the file's pickle, so no code in it ever runs. Loading to the
meta device reads no values, and tells where each storage lies. They are then read like any others.
"""

import io
import re
import warnings
import zipfile
from bisect import bisect_right
from pickle import UnpicklingError
from typing import Any

import torch
from safetensors.torch import _TYPES

from fp8conv.checkpoint.header import Header, Tensor, refuse_lfs_pointer
from fp8conv.checkpoint.strided import Spill, Strided
from fp8conv.errors import Fp8convError, InputError, first_line, some
from fp8conv.storage.base import File

MAX_PICKLE_BYTES = 100_000_000
_DTYPES = {dtype: name for name, dtype in _TYPES.items() if name != "F4"}
_WRAPPERS = ("state_dict", "model", "module", "model_state_dict")  # As training loops save them.
_SAVE_AGAIN = "load it in torch, and save its state dict with safetensors"
_BUFFER_BYTES = 8192  # It is filled for each small record, so a larger one would fetch weights.
_DESCRIPTOR_SIZES = (16, 24)  # Of the record that may follow an entry of a zip file.


class _Reader(io.RawIOBase):
    """A file of any store, as the file object that torch and zipfile want."""

    def __init__(self, file: File) -> None:
        self._file, self._position = file, 0
        self.failure: Fp8convError | None = None  # torch would hide it behind an error of its own.

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, (0, self._position, self._file.size)[whence] + offset)
        return self._position

    def readinto(self, buffer: Any) -> int:
        into = memoryview(buffer).cast("B")[: max(0, self._file.size - self._position)]
        try:
            if into:
                self._file.store.read_into(self._file, self._position, into)
        except Fp8convError as error:
            self.failure = error
            raise
        self._position += len(into)
        return len(into)


def read_torch_header(file: File) -> Header:
    _require_zip(file)
    reader = _Reader(file)
    try:
        stream = io.BufferedReader(reader, _BUFFER_BYTES)
        archive = _Archive(file, zipfile.ZipFile(stream))
        stream.seek(0)
        with warnings.catch_warnings(action="ignore"):
            loaded = torch.load(stream, map_location="meta", weights_only=True)
    except Fp8convError:
        raise
    except Exception as error:  # A damaged pickle can raise anything.
        raise reader.failure or _load_error(file, error) from None

    header, spill = Header(file, size=0, metadata={}, tensors=[]), Spill()
    first_names: dict[Strided, str] = {}
    for name, value in _state_dict(file, loaded).items():
        values = archive.locate(name, value)
        if values.span and first_names.setdefault(values, name) != name:
            header.aliases.append(name)
        header.tensors.append(_as_tensor(name, values, spill))
    return header


def _as_tensor(name: str, values: Strided, spill: Spill) -> Tensor:
    """A view may repeat values, but a small file must not stand for an endless tensor."""
    tensor = values.tensor(name, spill)
    if tensor.size > max(values.file.size, 1 << 26):
        raise InputError(f"{name} is far larger than {values.file}, which holds it; {_SAVE_AGAIN}")
    return tensor


def _require_zip(file: File) -> None:
    start = file.read(0, min(file.size, 64))
    refuse_lfs_pointer(file, start)
    if start.startswith(b"\x80"):
        raise InputError(
            f"{file} is a bare pickle, or in the format of torch before 1.6, and neither can be "
            f"streamed; {_SAVE_AGAIN}"
        )
    if not start.startswith(b"PK"):
        raise InputError(f"{file} is not a file that torch saved; download or export it again")


def _load_error(file: File, error: Exception) -> InputError:
    if isinstance(error, UnpicklingError) and (found := re.search(r"GLOBAL (\S+)", str(error))):
        return InputError(
            f"{file} holds more than tensors: loading it would call {found[1][:100]}, and fp8conv "
            f"runs no code from a checkpoint. Only if you trust the file, {_SAVE_AGAIN}"
        )
    if "TorchScript" in str(error):
        return InputError(f"{file} is a TorchScript program, not a state dict; {_SAVE_AGAIN}")
    cause = "its pickle is not of plain tensors" if isinstance(error, UnpicklingError) else None
    return InputError(
        f"{file} is damaged or truncated ({cause or first_line(error)}); download it again"
    )


def _state_dict(file: File, loaded: object) -> dict[str, torch.Tensor]:
    if isinstance(loaded, dict) and not any(map(torch.is_tensor, loaded.values())):
        inner = [loaded[key] for key in _WRAPPERS if isinstance(loaded.get(key), dict)]
        loaded = inner[0] if len(inner) == 1 else loaded
    if not isinstance(loaded, dict) or not loaded:
        raise InputError(f"{file} holds no state dict; save the model's state_dict() instead")
    others = [str(k) for k, v in loaded.items() if not (isinstance(k, str) and torch.is_tensor(v))]
    if others:
        raise InputError(
            f"{file} is not a state dict, as it has entries that are no tensors ({some(others)}); "
            "save the model's state_dict() alone"
        )
    return loaded


class _Archive:
    """torch works out offsets as if nobody had repacked the file. This checks them."""

    def __init__(self, file: File, archive: zipfile.ZipFile) -> None:
        self._file = file
        self._entries = sorted(archive.infolist(), key=lambda entry: entry.header_offset)
        self._starts = [entry.header_offset for entry in self._entries] + [archive.start_dir]
        for entry in self._entries:
            leaf = entry.filename.partition("/")[2]
            if not leaf.startswith("data/") and entry.file_size > MAX_PICKLE_BYTES:
                raise InputError(
                    f"{file} has a pickle over the limit of {MAX_PICKLE_BYTES:,} bytes"
                )
            if leaf == "byteorder" and archive.read(entry) != b"little":
                raise InputError(f"{file} is big-endian; {_SAVE_AGAIN}")

    def locate(self, name: str, tensor: torch.Tensor) -> Strided:
        file = self._file
        is_plain = tensor.layout == torch.strided and not (tensor.is_neg() or tensor.is_conj())
        storage = tensor.untyped_storage() if is_plain else None
        start = getattr(storage, "_checkpoint_offset", None)
        if start is None or tensor.dtype not in _DTYPES:
            raise InputError(
                f"{name} in {file} is not a plain tensor with values, of a type that safetensors "
                f"has; {_SAVE_AGAIN}"
            )
        skipped = int(tensor.storage_offset()) * tensor.element_size()
        shape = tuple(tensor.shape)
        values = Strided(file, _DTYPES[tensor.dtype], start + skipped, shape, tensor.stride())
        if values.span and not self._holds(start, skipped + values.span):
            raise InputError(
                f"{file} is compressed, repacked or damaged, so {name} is not where torch put it; "
                f"{_SAVE_AGAIN}"
            )
        return values

    def _holds(self, start: int, size: int) -> bool:
        """Whether the bytes of an entry begin at `start`, and are at least so many."""
        number = bisect_right(self._starts, start) - 1
        if not 0 <= number < len(self._entries):
            return False
        entry = self._entries[number]
        gap = self._starts[number + 1] - start - entry.file_size
        gaps = _DESCRIPTOR_SIZES if entry.flag_bits & 8 else (0,)
        return entry.compress_type == zipfile.ZIP_STORED and size <= entry.file_size and gap in gaps
