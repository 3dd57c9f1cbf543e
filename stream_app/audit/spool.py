"""Sorting on disk, so that a repeat meets its original however far apart they were published."""

import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

import cramjam
import msgspec

from stream_app.errors import UnavailableError

T = TypeVar("T")


class Spool(Generic[T]):
    """Items come back by shard and position, and within a position in the order that they were added."""

    def __init__(self, kind: type[T]) -> None:
        self._decoder = msgspec.msgpack.Decoder(kind)
        with _translating():
            # An empty name gives a private file, which goes when the process does.
            self._db = sqlite3.connect("")
            self._db.execute("PRAGMA page_size = 16384")  # fewer calls to the kernel
            self._db.execute("PRAGMA journal_mode = OFF")
            self._db.execute("CREATE TABLE items (shard INTEGER, position INTEGER, item BLOB)")
            self._db.execute("CREATE INDEX sorted ON items (shard, position)")

    def close(self) -> None:
        self._db.close()

    def add(self, position: int, item: T, shard: int = 0) -> None:
        packed = bytes(cramjam.snappy.compress_raw(msgspec.msgpack.encode(item)))
        with _translating():
            self._db.execute("INSERT INTO items VALUES (?, ?, ?)", (shard, position, packed))

    def read(self, shard: int = 0) -> Iterator[tuple[int, T]]:
        query = "SELECT position, item FROM items WHERE shard = ? ORDER BY position, rowid"
        with _translating():
            for position, packed in self._db.execute(query, (shard,)):
                yield position, self._decoder.decode(memoryview(cramjam.snappy.decompress_raw(packed)))


class Queue(Generic[T]):
    """Takes items, sorted by position, in step with a log."""

    def __init__(self, items: Iterable[tuple[int, T]]) -> None:
        self._items = iter(items)
        self.head = next(self._items, None)

    def take_through(self, position: int) -> list[T]:
        taken = []
        while self.head is not None and self.head[0] <= position:
            taken.append(self.head[1])
            self.head = next(self._items, None)
        return taken


@contextmanager
def _translating() -> Iterator[None]:
    try:
        yield
    except sqlite3.OperationalError as error:
        raise UnavailableError(f"cannot use a temporary file: {error}; TMPDIR chooses its folder") from None
