"""A shard's state as immutable chunks and a manifest. A snapshot only shortens recovery.

Chunks are named by their contents, so a snapshot writes only those that the last one lacked.
"""

from collections.abc import Mapping

import numpy as np
from xxhash import xxh3_128_digest

from stream_app.engine.assign.shard import Output, Shard
from stream_app.engine.log.codec import decode, encode, pack, unpack
from stream_app.engine.log.records import Block, read_shard_record
from stream_app.engine.log.snapshots import Manifest, ShardHeader, StoredTable
from stream_app.engine.writes import Round, Writes
from stream_app.errors import FormatError

CHUNK_BYTES = 512 * 1024
CHUNK_PREFIX = b"chunk:"
MANIFEST_PREFIX = b"manifest:"
# Work is counted in rows. Replaying a record costs about as much as this many of them.
RECORD_WORK = 200
MIN_WORK_BETWEEN_SNAPSHOTS = 400_000


class DurableShard:
    """A shard that starts from its best stored snapshot, and says when another is worth writing."""

    def __init__(self, number: int, stored: Mapping[bytes, bytes]) -> None:
        self.number = number
        self.skipped: list[str] = []  # why newer snapshots could not be used
        self.shard = Shard(ShardHeader(number))
        self._stored_keys = set(stored)
        self._sound_keys: set[bytes] = set()
        self._work = 0
        for key in sorted((key for key in stored if key.startswith(MANIFEST_PREFIX)), reverse=True):
            try:
                self._restore(key, stored)
                break
            except FormatError as error:
                self.skipped.append(str(error))

    @property
    def position(self) -> int:
        return self.shard.header.position

    def apply(self, data: bytes, *, silent: bool = False) -> Output:
        position = self.position
        record = read_shard_record(data, self.number, position)
        self._work += RECORD_WORK + (
            len(record.packed_rows) // record.row_dtype.itemsize if isinstance(record, Block) else 0
        )
        return self.shard.apply(position, record, silent=silent)

    def snapshot_is_due(self) -> bool:
        # Waiting for as much work as there is state to rewrite keeps the cost per event constant.
        shard = self.shard
        rewritten = shard.windows.size + shard.outcomes.size + shard.totals.size + shard.units.size // 8
        return self._work >= max(MIN_WORK_BETWEEN_SNAPSHOTS, rewritten)

    def snapshot(self) -> Writes:
        """The new chunks, then the manifest, and only then the removal of what it replaces."""
        parts: dict[bytes, bytes | None] = {}
        manifest_key = MANIFEST_PREFIX + b"%020d" % self.position
        needed = {manifest_key}

        def chunked(data: memoryview) -> list[bytes]:
            chunks = [data[start : start + CHUNK_BYTES] for start in range(0, len(data), CHUNK_BYTES)]
            keys = [CHUNK_PREFIX + xxh3_128_digest(chunk) for chunk in chunks]
            parts.update(
                {k: bytes(c) for k, c in zip(keys, chunks, strict=True) if k not in self._sound_keys}
            )
            needed.update(keys)
            return keys

        def acknowledged() -> None:
            self._stored_keys, self._sound_keys = set(needed), set(needed)

        tables = {
            name: StoredTable(table.columns(), chunked(table.rows.view(np.uint8).data))
            for name, table in self.shard.tables().items()
        }
        header_chunks = chunked(memoryview(encode(self.shard.header)))
        parts[manifest_key] = pack(Manifest(ShardHeader.version, header_chunks, tables))
        parts |= dict.fromkeys(sorted(self._stored_keys - needed))
        self._stored_keys |= needed
        self._sound_keys &= needed
        self._work = 0
        # A round each, so that a large snapshot is framed a chunk at a time, between other work.
        rounds = [Round(snapshot_parts={self.number: [part]}) for part in parts.items()]
        return Writes(rounds, on_acknowledged=acknowledged)

    def _restore(self, manifest_key: bytes, stored: Mapping[bytes, bytes]) -> None:
        what = f"snapshot {manifest_key.decode(errors='replace')} of shard {self.number}"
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
        self.shard, self._sound_keys = Shard(header, tables), keys
