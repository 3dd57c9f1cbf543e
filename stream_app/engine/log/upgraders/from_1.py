"""Version 1 to version 2."""

from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np

from stream_app.engine.log.framing import Kind, inflated, verified

_RENAMED = {"Standing": "EXPERIMENT_ROW"}
_UNTAGGED = (Kind.MANIFEST, Kind.STORED_DECISIONS)
_COLUMNS = {
    "experiments": "salt:u8 window:i8 grace:i8 closed:i8 late:i8 outside_window:i8 first_arm:i8 "
    "first_label:i8 metrics:i8 reason:i4 fixed_arm:i4 drawn:i8 "
    "metric:20u8 is_sum:20i8 low:20f8 high:20f8 steps:20f8",
    "epoch_arms": "epoch:u4 tickets:u4 experiment:u2 arm:u2",
    "units": "key:u8 epoch_arm:u4 next:u4",
    "windows": "close_at:i8 ts:i8 unit:u4 grace:u4",
    "outcomes": "key:u8 metric:u8 id:u8 value:f8 ts:i8 arrival:i8 place:i8 next:u4 matched:u4",
}


def unseal(data: bytes, expected: Kind) -> tuple[int, int, memoryview, bytes]:
    """The envelope was the magic, 1, a flag for compression and a checksum. The body named the kind."""
    compressed = data[3]
    body = verified(memoryview(data)[4:], compressed)
    body = inflated(body) if compressed else body
    if expected in _UNTAGGED:
        return expected, 1, body, b""
    plain = msgspec.msgpack.decode(body)
    tag = str(plain["type"] if isinstance(plain, dict) else plain[0])
    kind = Kind[_RENAMED.get(tag, tag.upper())]
    ids = plain[3][::2] if kind in (Kind.EXPOSURES, Kind.OUTCOMES) else None
    return kind, 1, body, msgspec.msgpack.encode(ids) if ids else b""


def _tallies(old: Any) -> Any:
    _, shard, position, part, next_close_ms, unmatched, late, tallies, *outside_window = old
    named = []
    for experiment, epoch, tickets, cells in tallies:
        metrics = (len(cells) // (8 * len(tickets)) - 2) // 5
        named.append([experiment, epoch, list(range(len(tickets))), list(range(metrics)), tickets, cells])
    return [shard, position, part, next_close_ms, unmatched, late, named, *outside_window]


def _command(*fields: str) -> Callable[[Any], Any]:
    return lambda old: dict(zip(fields, old[1:], strict=True), has_receipt=False)


def _row(old: Any) -> Any:
    return old | {"counted_through": old["marks"]}


def _manifest(old: Any) -> Any:
    chunks = old["chunks"] | {"epoch_arms": old["chunks"]["variants"]}
    tables = {
        name: [[column.split(":") for column in columns.split()], chunks[name]]
        for name, columns in _COLUMNS.items()
    }
    return [1, chunks["header"], tables]


def _shard_header(old: Any) -> Any:
    inputs = old["sources"]
    # An input had one kind of event, and so one next offset.
    progress = np.frombuffer(inputs["packed_progress"], "<i8").reshape(-1, 2)[:, [0, 0, 1]]
    return {**old, **inputs, "input_slots": inputs["slots"], "packed_progress": progress.tobytes()}


UPGRADERS: dict[Kind, Callable[[Any], Any]] = {
    # A row's four bytes of input read as today's two of input and two of index, which is 0.
    Kind.EXPOSURES: lambda old: [old[1], old[2], [], old[4]],
    Kind.OUTCOMES: lambda old: [old[1], old[2], [], old[3][1]],
    Kind.WATERMARK: lambda old: [*old[1:], 2**62, False],
    **dict.fromkeys([Kind.EPOCHS, Kind.TICK], lambda old: old[1:]),
    Kind.TALLIES: _tallies,
    Kind.APPLY: _command("at_ms", "experiments"),
    Kind.CHANGE: _command("at_ms", "experiment", "state", "arm"),
    Kind.EXPERIMENT_ROW: _row,
    Kind.CHECKPOINT: _row,
    Kind.MANIFEST: _manifest,
    Kind.SHARD_HEADER: _shard_header,
    Kind.STORED_DECISIONS: lambda old: old,
}
