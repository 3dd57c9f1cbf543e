"""Shares a shard's units among more shards. Only the raw ids in its log say which goes where."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from stream_app.audit.findings import unbroken
from stream_app.audit.logs import Logs
from stream_app.engine.assign.rebasing import Mask, part_of
from stream_app.engine.assign.state import ShardState
from stream_app.engine.keys import locate
from stream_app.engine.log.records import Block, Rows, read_shard_record
from stream_app.errors import ArmstreamError

MIN_KEYS_BETWEEN_SORTS = 1_000_000


def check_split(logs: Logs, shards: int) -> None:
    old = logs.extent.shards
    if shards % old:
        raise ArmstreamError(f"--shards is {shards}; it must be a multiple of this deployment's {old}")
    if shards != old and logs.extent.savepoint:
        raise ArmstreamError(
            f"--shards is {shards}, and this deployment must keep its {old}: a unit's shard follows from "
            "its id, and a --retention or a restore has left the logs without the earlier ids"
        )


def split(state: ShardState, logs: Logs, shards: int) -> Iterator[ShardState]:
    old, number = logs.extent.shards, state.header.shard
    if shards == old:
        yield state
        return
    leaving = _Leaving(logs, number, shards)
    for new in range(number, shards, old):
        yield part_of(state, new, shards // old, partial(leaving.belong_to, new))


class _Leaving:
    """The keys that go to another shard, in order. A forgotten unit's stand-in is in no log, and stays."""

    def __init__(self, logs: Logs, number: int, shards: int) -> None:
        self._number, positions = number, logs.extent.shard_positions(number)
        self._keys, self._shards = np.zeros(0, np.uint64), np.zeros(0, np.uint16)
        found: list[tuple[Rows, Rows]] = []
        count = 0
        for entry in unbroken(logs.read("shard", number), positions, f"shard {number}"):
            if isinstance(record := read_shard_record(entry.data, number, entry.position), Block):
                new, keys = locate(record.units, shards)
                found.append((keys[new != number], new[new != number]))
                count += len(keys)
            # So that memory follows the units, however often they return.
            if count > max(len(self._keys), MIN_KEYS_BETWEEN_SORTS):
                self._add(found)
                found, count = [], 0
        self._add(found)

    def belong_to(self, shard: int, keys: Rows) -> Mask:
        if shard == self._number:
            return ~_are_among(keys, self._keys)
        return _are_among(keys, self._keys[self._shards == shard])

    def _add(self, found: list[tuple[Rows, Rows]]) -> None:
        keys, shards = map(np.concatenate, zip((self._keys, self._shards), *found, strict=True))
        self._keys, firsts = np.unique(keys, return_index=True)
        self._shards = shards[firsts]


def _are_among(keys: Rows, ordered: Rows) -> Mask:
    if not len(ordered):
        return np.zeros(len(keys), np.bool_)
    found: Mask = ordered.take(ordered.searchsorted(keys), mode="clip") == keys
    return found
