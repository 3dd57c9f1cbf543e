"""A shard's state as immutable chunks and a manifest. A snapshot only shortens recovery.

Chunks are named by their contents, so a snapshot writes only those that the last one lacked.
"""

from collections.abc import Container, Mapping

import numpy as np
from xxhash import xxh3_128_digest

from stream_app.engine.assign.shard import Output, Shard
from stream_app.engine.assign.state import ShardState
from stream_app.engine.log.codec import decode, encode, pack, unpack
from stream_app.engine.log.records import Barrier, Block, Rows, read_shard_record
from stream_app.engine.log.snapshots import Manifest, ShardHeader, StoredTable
from stream_app.engine.writes import Round, Writes
from stream_app.errors import FormatError

CHUNK_BYTES = 512 * 1024
CHUNK_PREFIX = b"chunk:"
MANIFEST_PREFIX = b"manifest:"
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
        self._work, self._has_passed_barrier = 0, False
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
        # Waiting for as much work as there is state to rewrite keeps the cost per event constant.
        shard = self.shard
        rewritten = shard.windows.size + shard.outcomes.size + shard.totals.size + shard.units.size // 8
        return self._has_passed_barrier or self._work >= max(MIN_WORK_BETWEEN_SNAPSHOTS, rewritten)

    def snapshot(self) -> Writes:
        """The new chunks, then the manifest, and only then the removal of what it replaces."""
        new, needed = _split(self.shard, self._sound_keys)

        def acknowledged() -> None:
            self._stored_keys, self._sound_keys = set(needed), set(needed)

        parts = new | dict.fromkeys(sorted(self._stored_keys - needed))
        self._stored_keys |= needed
        self._sound_keys &= needed
        self._work, self._has_passed_barrier = 0, False
        # A round each, so that a large snapshot is framed a chunk at a time, between other work.
        rounds = [Round(snapshot_parts={self.number: [part]}) for part in parts.items()]
        return Writes(rounds, on_acknowledged=acknowledged)


def parts_of(state: ShardState) -> dict[bytes, bytes]:
    """A whole snapshot, with the manifest last."""
    return _split(state, ())[0]


def state_of(number: int, parts: Mapping[bytes, bytes]) -> Stored:
    """From the parts of one snapshot."""
    for _, key in _manifests(parts):
        return _restore(number, key, parts)[0]
    raise FormatError(f"the saved state of shard {number} is missing")


def _manifests(stored: Mapping[bytes, bytes]) -> list[tuple[bytes, bytes]]:
    """Each one's prefix and the rest of its key, the newest first."""
    split = (key.partition(MANIFEST_PREFIX) for key in stored if CHUNK_PREFIX not in key)
    found = [(prefix, name + position) for prefix, name, position in split if position.isdigit()]
    return sorted(found, key=lambda each: (each[1], not each[0]), reverse=True)


def _under(prefix: bytes, stored: Mapping[bytes, bytes]) -> dict[bytes, bytes]:
    return {key.removeprefix(prefix): data for key, data in stored.items() if key.startswith(prefix)}


def _split(state: ShardState, known: Container[bytes]) -> tuple[dict[bytes, bytes], set[bytes]]:
    """The parts that are not known, and the keys of all."""
    parts, manifest_key = {}, MANIFEST_PREFIX + b"%020d" % state.header.position
    needed = {manifest_key}

    def chunked(data: memoryview) -> list[bytes]:
        chunks = [data[start : start + CHUNK_BYTES] for start in range(0, len(data), CHUNK_BYTES)]
        keys = [CHUNK_PREFIX + xxh3_128_digest(chunk) for chunk in chunks]
        parts.update({key: bytes(chunk) for key, chunk in zip(keys, chunks, strict=True) if key not in known})
        needed.update(keys)
        return keys

    tables = {
        name: StoredTable(table.columns(), chunked(table.rows.view(np.uint8).data))
        for name, table in state.tables().items()
    }
    header_chunks = chunked(memoryview(encode(state.header)))
    parts[manifest_key] = pack(Manifest(ShardHeader.version, header_chunks, tables))
    return parts, needed


def _restore(number: int, manifest_key: bytes, stored: Mapping[bytes, bytes]) -> tuple[Stored, set[bytes]]:
    what = f"snapshot {manifest_key.decode(errors='replace')} of shard {number}"
    manifest = unpack(stored[manifest_key], (Manifest,), what)
    keys = {*manifest.header_chunks, *(key for table in manifest.tables.values() for key in table.chunks)}
    if any(CHUNK_PREFIX + xxh3_128_digest(stored.get(key, b"")) != key for key in keys):
        raise FormatError(f"{what} has a missing or damaged chunk")
    header = decode(
        ShardHeader, manifest.header_version, b"".join(map(stored.__getitem__, manifest.header_chunks))
    )
    tables = {
        name: np.frombuffer(
            b"".join(map(stored.__getitem__, table.chunks)), np.dtype(table.columns).newbyteorder("<")
        )
        for name, table in manifest.tables.items()
    }
    return (header, tables), keys
