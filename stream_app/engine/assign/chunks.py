"""Tables as chunks that are named by their contents, so that what has not changed is not written again."""

from collections.abc import Container, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import cramjam
import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128_digest

from stream_app.engine.assign.tables import Heads, KeyedTable, find_or_add, mixed
from stream_app.engine.compiled import compiled, compiled_unchecked
from stream_app.engine.log.framing import inflated
from stream_app.engine.log.records import Rows
from stream_app.engine.texts import Bytes
from stream_app.errors import FormatError

CHUNK_BYTES = 64 * 1024
CHUNK_PREFIX = b"chunk:"
# A pool begins again when it is this many times its table, in rows or in chunks.
MAX_POOL_GROWTH = 2
SPARE_POOL_CHUNKS = 256
_PRINT = np.dtype([("key", "<u8"), ("next", "<u4")])


@dataclass
class Chunks:
    """Those of one snapshot."""

    known: Container[bytes]  # the keys of those that are stored
    new: dict[bytes, bytes] = field(default_factory=dict)

    def add(self, rows: Rows) -> list[bytes]:
        keys, step = [], max(CHUNK_BYTES // rows.itemsize, 1)
        for start in range(0, len(rows), step):
            plain = rows[start : start + step].view(np.uint8)
            keys.append(key := CHUNK_PREFIX + xxh3_128_digest(plain.data, rows.itemsize))
            if key not in self.known:
                # The same byte of every row stands together, since most of those hardly differ.
                self.new[key] = bytes(cramjam.snappy.compress_raw(_turned(plain, rows.itemsize).data))
        return keys


class Pool:
    """For a table whose rows change and go all over it, which would leave no chunk as it was.

    Each distinct row is stored once, and a snapshot only says which of them it has.
    """

    def __init__(self) -> None:
        self._prints, self._keys = KeyedTable(_PRINT), list[bytes]()

    def add(self, table: Rows, chunks: Chunks) -> tuple[list[bytes], list[bytes]]:
        """The chunks of the pool, and those of the steps from each row's place in it to the next one's."""
        if (
            self._prints.size > MAX_POOL_GROWTH * len(table)
            or len(self._keys) > MAX_POOL_GROWTH * table.nbytes // CHUNK_BYTES + SPARE_POOL_CHUNKS
            or not all(key in chunks.known for key in self._keys)
        ):
            self._prints, self._keys = KeyedTable(_PRINT), []
        prints, before, places = self._prints, self._prints.size, np.empty(len(table), "<i4")
        fields: Any = table.dtype.fields
        words, link = table.view(np.uint32).reshape(-1, table.itemsize // 4), fields["next"][1] // 4
        for start in range(0, len(table), CHUNK_BYTES):  # so that only what is new takes room
            some = slice(start, start + CHUNK_BYTES)
            prints.reserve(len(places[some]))
            prints.size = _place(words[some], link, prints.store, prints.heads, prints.size, places[some])
        is_new = places > np.maximum.accumulate(np.append(np.int32(before - 1), places))[:-1]
        for start in range(0, len(table), CHUNK_BYTES):
            added = table[start : start + CHUNK_BYTES].compress(is_new[start : start + CHUNK_BYTES])
            added["next"] = 0
            self._keys = [*self._keys, *chunks.add(added)]
        return self._keys, chunks.add(np.diff(places, prepend=np.int32(0)))


def read_rows(keys: list[bytes], dtype: np.dtype[Any], stored: Mapping[bytes, bytes], packed: bool) -> Rows:
    """The first format's chunks are not `packed`."""
    joined = bytearray()
    for key in keys:
        plain = memoryview(stored.get(key, b""))
        if packed:
            with suppress(cramjam.DecompressionError):
                plain = inflated(plain)
            plain = _turned(np.frombuffer(plain, np.uint8), max(len(plain) // dtype.itemsize, 1)).data
        if CHUNK_PREFIX + xxh3_128_digest(plain, dtype.itemsize if packed else 0) != key:
            raise FormatError("has a missing or damaged chunk")
        joined += plain
    return np.frombuffer(joined, dtype)


@compiled_unchecked
def _turned(data: Bytes, width: int) -> Bytes:
    """Rows of this width, as columns."""
    height = len(data) // width
    turned = np.empty(height * width, np.uint8)
    for column in range(width):
        for row in range(height):
            turned[np.uint64(column * height + row)] = data[np.uint64(row * width + column)]
    return turned


@compiled
def _place(
    words: NDArray[np.uint32], link: int, prints: Rows, heads: Heads, size: int, places: NDArray[np.int32]
) -> int:
    """Rows are told apart by a 64-bit hash of all but their links. Returns the new size of the pool."""
    for number in range(len(words)):
        print_ = np.uint64(0)
        for word in range(words.shape[1]):
            if word != link:
                print_ = mixed(int(np.int64(print_ + np.uint64(words[number, word]) + np.uint64(1))))
        places[number], size = find_or_add(prints, heads, size, print_)
    return size
