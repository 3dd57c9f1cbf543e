"""Many records, or one value of each, where they lie in one buffer."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

_encode = msgspec.json.Encoder().encode


@dataclass(slots=True)
class Spans:
    text: bytes
    bounds: NDArray[np.int64]  # by row, a start and a stop. A value that is absent is empty

    @classmethod
    def of(cls, records: "Records") -> "Spans":
        if isinstance(records, Spans):
            return records
        if len(records) == 1:  # as most requests are
            return cls(bytes(records[0]), np.array([(0, len(records[0]))]))
        edges = np.fromiter(accumulate(map(len, records), initial=0), np.int64, len(records) + 1)
        return cls(b"".join(records), edges.repeat(2)[1:-1].reshape(-1, 2))

    @classmethod
    def encoding(cls, objects: Sequence[Any]) -> "Spans":
        return cls.of(list(map(_encode, objects)))

    @classmethod
    def absent(cls, count: int) -> "Spans":
        return cls(b"", np.zeros((count, 2), np.int64))

    def __len__(self) -> int:
        return len(self.bounds)

    def __getitem__(self, row: int) -> bytes:
        start, stop = self.bounds[row].tolist()
        return self.text[start:stop]

    def take(self, rows: NDArray[np.int64] | list[int]) -> "Spans":
        return Spans(self.text, self.bounds.take(rows, axis=0))

    def split(self) -> list[bytes]:
        text, bounds = self.text, iter(self.bounds.ravel().tolist())
        return [text[start:stop] for start, stop in zip(bounds, bounds, strict=True)]


Records = Sequence[bytes] | Spans
