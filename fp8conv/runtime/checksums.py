"""CRC-32s of tensors whose bytes arrive in pieces, in any order."""

import ctypes

from zlib_ng import zlib_ng
from zlib_ng.zlib_ng import crc32_combine

# The address of zlib-ng's C function, which a lane's queue calls without taking Python's lock.
CRC32_FUNCTION = ctypes.cast(ctypes.CDLL(zlib_ng.__file__).zng_crc32_z, ctypes.c_void_p).value or 0


def shifted(crc: int, bytes_after: int) -> int:
    """What a piece adds, by XOR, to the CRC of a string in which so many bytes follow it."""
    return crc32_combine(crc, 0, bytes_after) if bytes_after else crc


class Checksums:
    """A tensor may be read more than once, and cut differently each time. Its bytes count once."""

    __slots__ = ("_pieces",)

    def __init__(self) -> None:
        # A place in a tensor is given as the number of bytes from there to its end. For each
        # tensor and each place where a piece starts, this has the piece's end and its CRC.
        self._pieces: dict[tuple[str, int], tuple[int, int]] = {}

    def add(self, name: str, size: int, bytes_after: int, crc: int) -> None:
        self._pieces[name, bytes_after + size] = bytes_after, crc

    def totals(self) -> dict[str, int]:
        totals: dict[str, int] = {}
        if not self._pieces:
            return totals
        reached: dict[str, int] = {}
        for (name, start), (end, crc) in sorted(self._pieces.items(), reverse=True):
            if reached.get(name, start) == start:
                totals[name], reached[name] = totals.get(name, 0) ^ shifted(crc, end), end
        return totals
