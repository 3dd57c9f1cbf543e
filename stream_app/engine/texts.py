"""Many short byte strings in one buffer, so that they move between stages without an object for each."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from stream_app.engine.compiled import compiled_unchecked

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
        """`order` is a permutation."""
        return Texts(_gather(self.array, self.bounds(), order).tobytes(), self.lengths[order])


@compiled_unchecked
def copy_bytes(out: Bytes, at: int, text: Bytes, start: int, stop: int) -> int:
    # Unsigned indices spare numba a test for negative ones, which would stop it from vectorising.
    for step in range(stop - start):
        out[np.uint64(at + step)] = text[np.uint64(start + step)]
    return at + stop - start


@compiled_unchecked
def _gather(text: Bytes, bounds: Integers, order: NDArray[np.intp]) -> Bytes:
    out, at = np.empty(len(text), np.uint8), 0
    for number in order:
        at = copy_bytes(out, at, text, bounds[number], bounds[number + 1])
    return out
