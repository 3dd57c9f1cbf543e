"""Many short byte strings in one buffer, so that they move between stages without an object for each."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from stream_app.engine.compiled import compiled, compiled_unchecked
from stream_app.engine.instructions import copy_memory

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
    def concatenate(cls, parts: Sequence["Texts"]) -> "Texts":
        return cls(b"".join(part.joined for part in parts), np.concatenate([part.lengths for part in parts]))

    @property
    def array(self) -> Bytes:
        return np.frombuffer(self.joined, np.uint8)

    def bounds(self) -> Integers:
        """Text `n` runs from `bounds[n]` to `bounds[n + 1]`."""
        bounds = np.zeros(len(self.lengths) + 1, np.int64)
        self.lengths.cumsum(out=bounds[1:])
        if bounds[-1] != len(self.joined):
            raise ValueError("the texts' lengths do not add up")
        return bounds

    def reordered(self, order: NDArray[np.intp]) -> "Texts":
        return Texts(gather(self.array, self.bounds(), order)[1].tobytes(), self.lengths[order])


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
