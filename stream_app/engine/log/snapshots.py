"""The stored parts of a snapshot, other than the bytes of its tables."""

import msgspec

from stream_app.engine.log.codec import Record
from stream_app.engine.log.framing import Kind
from stream_app.engine.log.records import NEVER_MS, InputId
from stream_app.model.config import ExperimentConfig


class ShardHeader(Record, array_like=False):
    """The part of a shard's state that is not in its tables."""

    kind = Kind.SHARD_HEADER
    shard: int
    position: int = 0  # of the next record
    watermark_ms: int = 0
    exposed_ms: int = 0  # no later exposure arrives before this, even if outcomes hold the watermark back
    declared_at_ms: int = 0
    heard_ms: int = 0  # the latest arrival in a block that asked for a report, as those of thin traffic do
    excused_until_ms: int = 0  # the end of the last outage
    partitions: dict[str, int] = {}  # by topic id: the inputs that hold the watermark
    only_outcomes: list[str] = []  # those of them that have no exposures
    input_slots: dict[InputId, int] = {}
    packed_progress: bytearray = msgspec.field(default_factory=bytearray)  # by slot
    configs: list[ExperimentConfig] = []
    epoch_positions: list[int] = []
    reported_units: int = 0
    sighted_units: int = 0  # the rows that the last sightings covered
    sighted_outcomes: int = 0
    similar_names: dict[int, dict[str, int]] = {}  # by experiment: outcomes since the last report
    reported_close_ms: int = NEVER_MS
    closed_windows: int = 0
    swept_at_ms: int = 0
    swept_rows: int = 0
    erased_through: int = -1  # a position of the tally log
    erasing: list[tuple[int, dict[int, int]]] = []  # until the watermark passes each time: keys' stand-ins
    id_offset: int = 0  # added to positions in decisions' ids, so that a restored deployment repeats none


class StoredTable(msgspec.Struct, array_like=True):
    columns: list[tuple[str, str]]  # each one's name and numpy type, little-endian
    chunks: list[bytes]  # their keys
    steps: list[bytes] | None = None  # if `chunks` are a pool: the chunks that pick the rows from it


class Manifest(Record):
    kind = Kind.MANIFEST
    header_version: int
    header_chunks: list[bytes]
    tables: dict[str, StoredTable]
    packed: bool = False  # whether its chunks are turned and compressed
