"""Every hash of the product. docs/formats.md specifies them to the byte: they can never change."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_digest, xxh3_64_intdigest, xxh3_128_digest

from stream_app.engine.log.records import ONLY_FOR
from stream_app.model.points import TICKETS as TICKETS


def name_hash(name: str) -> int:
    """An experiment's salt, or a metric's key."""
    return xxh3_64_intdigest(name.encode())


def metric_keys(metric: str, experiment: str) -> tuple[int, int]:
    """Of the outcomes that count for an experiment's metric: those for any, and those for it alone."""
    return name_hash(metric), name_hash(metric + ONLY_FOR + experiment)


def locate(units: Iterable[bytes], shards: int) -> tuple[NDArray[np.uint16], NDArray[np.uint64]]:
    """Each unit's shard, and its key within that shard."""
    halves = np.frombuffer(b"".join(map(xxh3_128_digest, units)), ">u8")
    return (halves[0::2] % np.uint64(shards)).astype(np.uint16), halves[1::2].astype(np.uint64)


def draw_tickets(units: Iterable[bytes], salts: Iterable[int]) -> NDArray[np.uint64]:
    hashes: NDArray[np.uint64] = np.frombuffer(b"".join(map(xxh3_64_digest, units, salts)), ">u8")
    return hashes % np.uint64(TICKETS)


def id_keys(ids: Sequence[bytes]) -> NDArray[np.uint64]:
    """Keys of outcome ids; 0 stands for no id."""
    hashes: NDArray[np.uint64] = np.frombuffer(b"".join(map(xxh3_64_digest, ids)), ">u8")
    return np.where(hashes == np.uint64(xxh3_64_intdigest(b"")), np.uint64(0), hashes | np.uint64(1))


def to_tickets(propensities: NDArray[np.float64], enabled: Sequence[bool] | bool = True) -> list[int]:
    """Whole tickets, at least one for each enabled arm, that add up to TICKETS."""
    tickets = np.maximum(np.rint(propensities * TICKETS), 1).astype(np.int64) * np.array(enabled)
    tickets[tickets.argmax()] += TICKETS - tickets.sum()
    return tickets.tolist()  # type: ignore[no-any-return]
