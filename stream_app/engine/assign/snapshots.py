"""A shard's state as immutable chunks and a manifest. A snapshot only shortens recovery.

Chunks are named by their contents, so a snapshot writes only those that the last one lacked.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import msgspec
import numpy as np
from xxhash import xxh3_128_digest

from stream_app.engine.assign.shard import Output, Shard, ShardHeader
from stream_app.engine.log.framing import pack, unpack
from stream_app.engine.log.records import Block, ShardRecord, read_shard_record
from stream_app.errors import FormatError

CHUNK_BYTES = 512 * 1024
CHUNK_PREFIX = b"chunk:"
MANIFEST_PREFIX = b"manifest:"
# Work is counted in rows. Replaying a record costs about as much as this many of them.
RECORD_WORK = 200
MIN_WORK_BETWEEN_SNAPSHOTS = 400_000


class Manifest(msgspec.Struct):
    chunks: dict[str, list[bytes]]  # the keys of each table's chunks, and of the header's


@dataclass(slots=True)
class Snapshot:
    """Write `chunks`, then `manifest`, and only then remove `obsolete`."""

    chunks: dict[bytes, bytes]
    manifest: tuple[bytes, bytes]
    obsolete: list[bytes]
    keys: set[bytes]  # all that it consists of, old and new


_MANIFEST = msgspec.msgpack.Decoder(Manifest)
_HEADER = msgspec.msgpack.Decoder(ShardHeader)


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

    def apply(self, position: int, data: bytes, *, silent: bool = False) -> tuple[ShardRecord, Output]:
        record = read_shard_record(data, self.number, position)
        self._work += RECORD_WORK + (
            len(record.packed_rows) // record.row_dtype.itemsize if isinstance(record, Block) else 0
        )
        return record, self.shard.apply(position, record, silent=silent)

    def snapshot_is_due(self) -> bool:
        # Waiting for as much work as there is state to rewrite keeps the cost per event constant.
        shard = self.shard
        rewritten = shard.windows.size + shard.outcomes.size + shard.units.size // 8
        return self._work >= max(MIN_WORK_BETWEEN_SNAPSHOTS, rewritten)

    def snapshot(self) -> Snapshot:
        """Call only once all output so far is acknowledged."""
        contents = {name: table.rows.view(np.uint8).data for name, table in self.shard.tables().items()}
        contents["header"] = memoryview(msgspec.msgpack.encode(self.shard.header))
        manifest, chunks = Manifest({name: [] for name in contents}), {}
        for name, data in contents.items():
            for start in range(0, len(data), CHUNK_BYTES):
                chunk = data[start : start + CHUNK_BYTES]
                key = CHUNK_PREFIX + xxh3_128_digest(chunk)
                manifest.chunks[name].append(key)
                if key not in self._sound_keys:
                    chunks[key] = bytes(chunk)
        manifest_key = MANIFEST_PREFIX + b"%020d" % self.position
        needed = {key for keys in manifest.chunks.values() for key in keys} | {manifest_key}
        obsolete = sorted(self._stored_keys - needed)
        self._stored_keys |= needed
        self._sound_keys &= needed
        self._work = 0
        return Snapshot(chunks, (manifest_key, pack(manifest)), obsolete, needed)

    def stored(self, snapshot: Snapshot) -> None:
        """The snapshot is written in full, so the next one can refer to its chunks."""
        self._stored_keys, self._sound_keys = set(snapshot.keys), set(snapshot.keys)

    def _restore(self, manifest_key: bytes, stored: Mapping[bytes, bytes]) -> None:
        what = f"snapshot {manifest_key.decode(errors='replace')} of shard {self.number}"
        manifest = unpack(stored[manifest_key], _MANIFEST, what)
        keys = {key for keys in manifest.chunks.values() for key in keys}
        if any(CHUNK_PREFIX + xxh3_128_digest(stored.get(key, b"")) != key for key in keys):
            raise FormatError(f"{what} has a missing or damaged chunk")
        contents = {
            name: bytearray().join(stored[key] for key in keys) for name, keys in manifest.chunks.items()
        }
        self.shard = Shard(_HEADER.decode(contents["header"]), contents)
        self._sound_keys = keys
