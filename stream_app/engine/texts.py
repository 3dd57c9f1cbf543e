"""Many short byte strings in one buffer, so that they move between stages without an object for each."""

import struct
from collections.abc import Sequence, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stream_app.engine.compiled import compiled, compiled_unchecked
from stream_app.engine.instructions import copy_memory
from stream_app.engine.log.records import PackedTexts

Bytes = NDArray[np.uint8]
Integers = NDArray[np.int64]


@dataclass(slots=True)
class Texts:
    joined: bytes
    lengths: NDArray[np.uint16]

    @classmethod
    def of(cls, texts: Sequence[bytes]) -> "Texts":
        return cls(b"".join(texts), np.fromiter(map(len, texts), "<u2", len(texts)))

    @classmethod
    def concatenate(cls, parts: Sequence[PackedTexts]) -> "Texts":
        return cls(b"".join(part.joined for part in parts), np.concatenate([part.lengths for part in parts]))

    @property
    def array(self) -> Bytes:
        return np.frombuffer(self.joined, np.uint8)

    def bounds(self) -> Integers:
        return bounds_of(self.joined, self.lengths.tobytes())


def packed(texts: Sequence[bytes]) -> PackedTexts:
    return PackedTexts(b"".join(texts), _packed_lengths(texts))


def packed_ids(ids: Sequence[Any]) -> PackedTexts:
    """Of texts and numbers. None is as empty."""
    try:
        joined = "".join(ids)
    except TypeError:
        return packed_ids(["" if each is None else str(each) for each in ids])
    if joined.isascii():
        return PackedTexts(joined.encode(), _packed_lengths(ids))
    return packed(list(map(str.encode, ids)))


def taken(texts: PackedTexts, rows: Integers) -> PackedTexts:
    bounds = bounds_of(texts.joined, texts.packed_lengths)
    joined = gather(np.frombuffer(texts.joined, np.uint8), bounds, rows)[1]
    return PackedTexts(joined.tobytes(), texts.lengths.take(rows).tobytes())


def _packed_lengths(texts: Sequence[Sized]) -> bytes:
    return struct.pack(f"<{len(texts)}H", *map(len, texts))


@compiled
def bounds_of(joined: bytes, packed_lengths: bytes) -> Integers:
    """Text `n` runs from `bounds[n]` to `bounds[n + 1]`."""
    lengths = np.frombuffer(packed_lengths, np.uint16)
    bounds, end = np.empty(len(lengths) + 1, np.int64), 0
    for number in range(len(lengths)):
        bounds[number], end = end, end + lengths[number]
    bounds[-1] = end
    if end != len(joined):
        raise ValueError("the texts' lengths do not add up")
    return bounds


@compiled_unchecked
def copy_bytes(out: Bytes, at: int, text: Bytes, start: int, stop: int) -> int:
    # A loop would take most of a short text a byte at a time.
    copy_memory(out, at, text, start, max(stop - start, 0))
    return at + stop - start


@compiled
def gather(text: Bytes, bounds: Integers, indices: Integers) -> tuple[Integers, Bytes]:
    """The bounds and the bytes of the chosen texts."""
    ends = np.zeros(len(indices) + 1, np.int64)
    for row, index in enumerate(indices):
        ends[row + 1] = ends[row] + bounds[index + 1] - bounds[index]
    out = np.empty(ends[-1], np.uint8)
    for row, index in enumerate(indices):
        copy_bytes(out, ends[row], text, bounds[index], bounds[index + 1])
    return ends, out
