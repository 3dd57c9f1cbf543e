"""A savepoint is the whole state at one `Save`. It stands in for the logs up to there, which can then go.

Its parts are stored with the snapshots: each shard's own, and with the first shard's the policy rows.
"""

from collections.abc import Mapping

from stream_app.engine.log.codec import Record
from stream_app.engine.log.framing import Kind

PART_PREFIX = b"savepoint/"
_ROW_PREFIX = b"row:"


class Savepoint(Record, array_like=False):
    """A row of the policy table, written after all the parts."""

    kind = Kind.SAVEPOINT
    position: int  # of its `Save`
    at_ms: int
    barriers: list[int]  # by shard: the position of its `Barrier`
    hashes: list[bytes]  # of the tally log and of each shard's, up to there, as a digest takes them
    id_offset: int = 0  # as in the shards' headers
    inherited: list[str] = []  # experiments that an older algorithm has run
    ends: dict[str, list[int]] = {}  # its `Save`'s


def prefix_of(position: int) -> bytes:
    """Of the keys of a savepoint's parts. Older ones sort first."""
    return b"%s%020d/" % (PART_PREFIX, position)


def parts_of_rows(rows: Mapping[str, bytes]) -> dict[bytes, bytes]:
    return {_ROW_PREFIX + key.encode(): data for key, data in rows.items()}


def rows_of_parts(parts: Mapping[bytes, bytes]) -> dict[str, bytes]:
    return {
        key.removeprefix(_ROW_PREFIX).decode(errors="replace"): data
        for key, data in parts.items()
        if key.startswith(_ROW_PREFIX)
    }
