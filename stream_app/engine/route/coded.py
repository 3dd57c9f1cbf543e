"""A column with few distinct values. What Python does for each of those, it need not do for each row."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from stream_app.engine.compiled import compiled, compiled_unchecked
from stream_app.engine.instructions import xxh3_64
from stream_app.engine.route.spans import Spans
from stream_app.engine.texts import Integers

T = TypeVar("T")
U = TypeVar("U")

_SPREAD = np.uint64(0x9E3779B97F4A7C15)


@dataclass(slots=True)
class Coded(Generic[T]):
    values: list[T]  # each is some row's. One may come twice
    codes: Integers

    @staticmethod
    def of(spans: Spans) -> "Coded[bytes]":
        codes, firsts = np.empty(len(spans), np.int64), np.empty(len(spans), np.int64)
        count = _code_spans(spans.text, spans.bounds, codes, firsts)
        return Coded((spans if count == len(codes) else spans.take(firsts[:count])).split(), codes)

    @staticmethod
    def constant(value: U, count: int) -> "Coded[U]":
        return Coded([value] if count else [], np.zeros(count, np.int64))

    def __getitem__(self, row: int) -> T:
        return self.values[int(self.codes[row])]

    def tolist(self) -> list[T]:
        return list(map(self.values.__getitem__, self.codes.tolist()))

    def map(self, function: Callable[[T], U]) -> "Coded[U]":
        return Coded(list(map(function, self.values)), self.codes)

    def array(self, function: Callable[[T], Any], dtype: DTypeLike) -> NDArray[Any]:
        """By row."""
        return np.array(list(map(function, self.values)), dtype).take(self.codes)

    def rows_where(self, holds: Callable[[T], Any]) -> list[int]:
        return self.array(holds, bool).nonzero()[0].tolist() if any(map(holds, self.values)) else []

    def take(self, rows: Integers | list[int]) -> "Coded[T]":
        codes, used = _recoded(self.codes.take(rows))
        return Coded([self.values[code] for code in used], codes)

    def paired(self, other: "Coded[U]") -> "Coded[tuple[T, U]]":
        first, second, width = self.values, other.values, len(other.values)
        if width == 1:
            return Coded([(value, second[0]) for value in first], self.codes)
        if len(first) == 1:
            return Coded([(first[0], value) for value in second], other.codes)
        codes, used = _recoded(self.codes * width + other.codes)
        return Coded([(first[code // width], second[code % width]) for code in used], codes)


def _recoded(keys: Integers) -> tuple[Integers, list[int]]:
    codes, firsts = np.empty_like(keys), np.empty_like(keys)
    return codes, keys.take(firsts[: _code(keys, codes, firsts)]).tolist()


@compiled_unchecked
def _code_spans(buffer: bytes, bounds: Integers, codes: Integers, firsts: Integers) -> int:
    """Texts are told apart by 64 bits of their hashes, as units are."""
    text, keys = np.frombuffer(buffer, np.uint8), np.empty(len(bounds), np.int64)
    for row in range(len(bounds)):
        keys[row] = xxh3_64(text, bounds[row, 0], bounds[row, 1] - bounds[row, 0], 0)
    return _code(keys, codes, firsts)


@compiled
def _code(keys: Integers, codes: Integers, firsts: Integers) -> int:
    """Numbers the distinct keys as they come, with the first row of each. Returns how many there are."""
    bits = 1
    while 1 << bits < 2 * len(keys):
        bits += 1
    table, count = np.full(1 << bits, -1, np.int32), 0
    for row in range(len(keys)):
        slot = np.int64(np.uint64(keys[row]) * _SPREAD >> np.uint64(64 - bits))
        while table[slot] >= 0 and keys[firsts[table[slot]]] != keys[row]:
            slot = (slot + 1) & (len(table) - 1)
        if table[slot] < 0:
            table[slot], firsts[count], count = count, row, count + 1
        codes[row] = table[slot]
    return count
