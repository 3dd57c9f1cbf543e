"""The hashes of ids. docs/formats.md specifies them to the byte: they can never change."""

from collections.abc import Collection
from itertools import accumulate

import numpy as np
from numpy.typing import ArrayLike, NDArray

from stream_app.engine.compiled import compiled, inlined
from stream_app.engine.hashing import TICKETS
from stream_app.engine.instructions import xxh3_64, xxh3_128
from stream_app.engine.texts import Bytes, Integers

Keys = NDArray[np.uint64]


@inlined
def shard_and_key(text: Bytes, start: int, stop: int, shards: int) -> tuple[np.uint64, np.uint64]:
    key, high_half = xxh3_128(text, start, stop - start)
    return high_half % np.uint64(shards), key


@inlined
def ticket(text: Bytes, start: int, stop: int, salt: np.uint64) -> np.uint64:
    return np.uint64(xxh3_64(text, start, stop - start, salt) % np.uint64(TICKETS))


@inlined
def id_key(text: Bytes, start: int, stop: int) -> np.uint64:
    """Of an outcome's id; 0 stands for no id."""
    if stop == start:
        return np.uint64(0)  # beside a plain 0, numba would make both a float
    return np.uint64(xxh3_64(text, start, stop - start, np.uint64(0)) | np.uint64(1))


def locate(units: Collection[bytes], shards: int) -> tuple[NDArray[np.uint16], Keys]:
    """Each unit's shard, and its key within that shard."""
    return _locate(*_joined(units), shards)


def draw_tickets(units: Collection[bytes], salts: ArrayLike) -> Keys:
    return _draw_tickets(*_joined(units), np.array(salts, np.uint64))


def id_keys(ids: Collection[bytes]) -> Keys:
    return _id_keys(*_joined(ids))


def _joined(texts: Collection[bytes]) -> tuple[Bytes, Integers]:
    bounds = np.fromiter(accumulate(map(len, texts), initial=0), np.int64, len(texts) + 1)
    return np.frombuffer(b"".join(texts), np.uint8), bounds


@compiled
def _locate(text: Bytes, bounds: Integers, shards: int) -> tuple[NDArray[np.uint16], Keys]:
    shard_of, keys = np.empty(len(bounds) - 1, np.uint16), np.empty(len(bounds) - 1, np.uint64)
    for row in range(len(keys)):
        shard_of[row], keys[row] = shard_and_key(text, bounds[row], bounds[row + 1], shards)
    return shard_of, keys


@compiled
def _draw_tickets(text: Bytes, bounds: Integers, salts: Keys) -> Keys:
    return np.array([ticket(text, bounds[row], bounds[row + 1], salts[row]) for row in range(len(salts))])


@compiled
def _id_keys(text: Bytes, bounds: Integers) -> Keys:
    return np.array([id_key(text, bounds[row], bounds[row + 1]) for row in range(len(bounds) - 1)])
