"""The envelope of everything stored. docs/formats.md has its bytes."""

import struct
from enum import IntEnum

import cramjam
from xxhash import xxh3_64_digest

from stream_app.errors import FormatError, NewerFormatError

MAGIC = b"AS"
ENVELOPE_VERSION = 2
_START = MAGIC + bytes([ENVELOPE_VERSION])
_CHECKSUM_BYTES = 8
_LABEL = struct.Struct(">BB?I")  # kind, the kind's version, compressed, the body's size
_LABEL_AT = len(_START) + _CHECKSUM_BYTES
_BODY_AT = _LABEL_AT + _LABEL.size


class Kind(IntEnum):
    """A number is never given to another type."""

    EXPOSURES = 1
    OUTCOMES = 2
    WATERMARK = 3
    EPOCHS = 4
    TALLIES = 5
    TICK = 6
    APPLY = 7
    CHANGE = 8
    REMOVE_SOURCE = 9
    EXPERIMENT_ROW = 10
    CHECKPOINT = 11
    SOURCES_ROW = 12
    MANIFEST = 13
    SHARD_HEADER = 14
    STORED_DECISIONS = 15
    SWITCH = 16
    UPGRADE = 17
    SAVE = 18
    BARRIER = 19
    FORGET = 20
    ERASURE = 21
    RETENTION_ROW = 22
    SAVEPOINT = 23
    DELAYED = 24
    OUTAGE = 25
    RESTART = 26
    DELETE = 27
    FRESH_ROW = 30


def seal(kind: Kind, version: int, body: bytes, compress: bool, tail: bytes = b"") -> bytes:
    if compress:
        body = bytes(cramjam.snappy.compress_raw(body))
    checked = _LABEL.pack(kind, version, compress, len(body)) + body
    return b"".join([_START, xxh3_64_digest(checked), checked, tail and xxh3_64_digest(tail), tail])


def unseal(data: bytes) -> tuple[int, int, memoryview, memoryview]:
    """The kind, its version, the body and the tail."""
    if (version := envelope_version(data)) > ENVELOPE_VERSION:
        raise NewerFormatError.of(version, ENVELOPE_VERSION)
    if version != ENVELOPE_VERSION or len(data) < _BODY_AT:
        raise FormatError("is damaged, or armstream did not write it")
    view = memoryview(data)
    kind, version, compressed, size = _LABEL.unpack_from(data, _LABEL_AT)
    end = _BODY_AT + size
    checked = verified(view[len(_START) : end])
    body = checked[_LABEL.size :]
    return kind, version, inflated(body) if compressed else body, view[end:] and verified(view[end:])


def envelope_version(data: bytes) -> int:
    """0 for bytes that armstream did not write."""
    return data[len(MAGIC)] if data.startswith(MAGIC) and len(data) > len(MAGIC) else 0


def kind_of(data: bytes) -> int:
    """Without a check of the record. 0 if the envelope does not say."""
    return data[_LABEL_AT] if data.startswith(_START) and len(data) >= _BODY_AT else 0


def without_tail(data: bytes) -> bytes:
    """The part of a record that a digest covers. The tail has users' ids, which they may have to erase."""
    if not data.startswith(_START) or len(data) < _BODY_AT:
        return data
    return data[: _BODY_AT + _LABEL.unpack_from(data, _LABEL_AT)[-1]]


def verified(checksummed: memoryview, seed: int = 0) -> memoryview:
    rest = checksummed[_CHECKSUM_BYTES:]
    if xxh3_64_digest(rest, seed) != checksummed[:_CHECKSUM_BYTES]:
        raise FormatError("is damaged: its checksum does not match")
    return rest


def inflated(body: memoryview) -> memoryview:
    return memoryview(cramjam.snappy.decompress_raw(body))
