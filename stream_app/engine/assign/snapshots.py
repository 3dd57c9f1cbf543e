"""A shard's state as immutable chunks and a manifest. A snapshot only shortens recovery."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from stream_app.engine.assign.chunks import CHUNK_PREFIX, Chunks, Pool, read_rows
from stream_app.engine.assign.shard import Output, Shard
from stream_app.engine.assign.state import ShardState
from stream_app.engine.log.codec import decode, encode, pack, unpack
from stream_app.engine.log.records import Barrier, Block, Rows, read_shard_record
from stream_app.engine.log.savepoints import PART_PREFIX
from stream_app.engine.log.snapshots import Manifest, ShardHeader, StoredTable
from stream_app.engine.writes import Round, Writes
from stream_app.errors import FormatError

MANIFEST_PREFIX = b"manifest:"
_MANIFEST_KEY = re.compile(rb"(|%s\d+/)(%s\d+)" % (PART_PREFIX, MANIFEST_PREFIX))
PARTS_IN_A_ROUND = 16
# Work is counted in rows. Replaying a record costs about as much as this many of them.
RECORD_WORK = 200
MIN_WORK_BETWEEN_SNAPSHOTS = 400_000

Stored = tuple[ShardHeader, dict[str, Rows]]  # what a `Shard` is made from


class DurableShard:
    """A shard that starts from its best stored snapshot, and says when another is worth writing."""

    def __init__(self, number: int, stored: Mapping[bytes, bytes]) -> None:
        """`stored` may have savepoints' parts too, which it reads and never removes."""
        self.number = number
        self.skipped: list[str] = []  # why newer snapshots could not be used
        self.shard = Shard(ShardHeader(number))
        self._stored_keys = {key for key in stored if key.startswith((CHUNK_PREFIX, MANIFEST_PREFIX))}
        self._sound_keys: set[bytes] = set()
        self._work, self._has_passed_barrier, self._pools = 0, False, _new_pools()
        for prefix, key in _manifests(stored):
            parts = _under(prefix, stored)
            try:
                state, keys = _restore(number, key, parts)
            except FormatError as error:
                self.skipped.append(str(error))
            else:
                self.shard, self._sound_keys = Shard(*state), set() if prefix else keys
                break

    @property
    def position(self) -> int:
        return self.shard.header.position

    def apply(self, data: bytes, *, silent: bool = False) -> Output:
        position = self.position
        record = read_shard_record(data, self.number, position)
        self._work += RECORD_WORK + (
            len(record.packed_rows) // record.row_dtype.itemsize if isinstance(record, Block) else 0
        )
        # So no snapshot is older than the logs, or keeps a forgotten unit's hash past the retention.
        self._has_passed_barrier |= isinstance(record, Barrier)
        return self.shard.apply(position, record, silent=silent)

    def snapshot_is_due(self) -> bool:
        # Waiting for as much work as there is state to look through keeps the cost per event constant.
        shard = self.shard
        rewritten = shard.windows.size + shard.outcomes.size + shard.totals.size + shard.units.size // 8
        return self._has_passed_barrier or self._work >= max(MIN_WORK_BETWEEN_SNAPSHOTS, rewritten)

    def snapshot(self) -> Writes:
        """The new chunks, then the manifest, and only then the removal of what it replaces."""
        if self._has_passed_barrier:
            self._pools = _new_pools()
        chunks, key = Chunks(self._sound_keys), _key_of(self.shard)
        manifest = _manifest(self.shard, chunks, self._pools)
        needed = {key, *_chunks_of(manifest)}

        def acknowledged() -> None:
            self._stored_keys, self._sound_keys = set(needed), set(needed)

        parts = [
            *chunks.new.items(),
            (key, pack(manifest)),
            *dict.fromkeys(sorted(self._stored_keys - needed)).items(),
        ]
        self._stored_keys |= needed
        self._sound_keys &= needed
        self._work, self._has_passed_barrier = 0, False
        # So that a large snapshot is framed a little at a time, between other work.
        starts = range(0, len(parts), PARTS_IN_A_ROUND)
        rounds = [Round(snapshot_parts={self.number: parts[at : at + PARTS_IN_A_ROUND]}) for at in starts]
        return Writes(rounds, on_acknowledged=acknowledged)


def parts_of(state: ShardState) -> dict[bytes, bytes]:
    """A whole snapshot, with the manifest last."""
    chunks = Chunks(())
    manifest = _manifest(state, chunks, {})
    return chunks.new | {_key_of(state): pack(manifest)}


def state_of(number: int, parts: Mapping[bytes, bytes]) -> Stored:
    """From the parts of one snapshot."""
    for _, key in _manifests(parts):
        return _restore(number, key, parts)[0]
    raise FormatError(f"the saved state of shard {number} is missing")


def _new_pools() -> dict[str, Pool]:
    return {"outcomes": Pool(), "totals": Pool()}


def _manifests(stored: Mapping[bytes, bytes]) -> list[tuple[bytes, bytes]]:
    """Each one's prefix and the rest of its key, the newest first."""
    found = [(match[1], match[2]) for match in map(_MANIFEST_KEY.fullmatch, stored) if match]
    return sorted(found, key=lambda each: (each[1], not each[0]), reverse=True)


def _under(prefix: bytes, stored: Mapping[bytes, bytes]) -> dict[bytes, bytes]:
    return {key.removeprefix(prefix): data for key, data in stored.items() if key.startswith(prefix)}


def _manifest(state: ShardState, chunks: Chunks, pools: Mapping[str, Pool]) -> Manifest:
    tables = {}
    for name, table in state.tables().items():
        keys, steps = pools[name].add(table.rows, chunks) if name in pools else (chunks.add(table.rows), None)
        tables[name] = StoredTable(table.columns(), keys, steps)
    header_chunks = chunks.add(np.frombuffer(encode(state.header), np.uint8))
    return Manifest(ShardHeader.version, header_chunks, tables, packed=True)


def _key_of(state: ShardState) -> bytes:
    return MANIFEST_PREFIX + b"%020d" % state.header.position


def _chunks_of(manifest: Manifest) -> set[bytes]:
    of_tables = (key for table in manifest.tables.values() for key in (*table.chunks, *(table.steps or ())))
    return {*manifest.header_chunks, *of_tables}


def _restore(number: int, manifest_key: bytes, stored: Mapping[bytes, bytes]) -> tuple[Stored, set[bytes]]:
    """And the chunks that a later snapshot may share."""
    what = f"snapshot {manifest_key.decode(errors='replace')} of shard {number}"
    manifest = unpack(stored[manifest_key], (Manifest,), what)

    def read(keys: list[bytes], columns: Any) -> Rows:
        try:
            return read_rows(keys, np.dtype(columns).newbyteorder("<"), stored, manifest.packed)
        except FormatError as error:
            raise FormatError(f"{what} {error}") from None

    header = decode(ShardHeader, manifest.header_version, read(manifest.header_chunks, "u1").data)
    tables = {name: read(table.chunks, table.columns) for name, table in manifest.tables.items()}
    for name, table in manifest.tables.items():
        if table.steps is not None:
            tables[name] = tables[name].take(read(table.steps, "i4").cumsum())
    return (header, tables), _chunks_of(manifest) if manifest.packed else set()
