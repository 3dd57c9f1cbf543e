"""One record of a Kafka batch: the only parser and the only encoder.

They are plain Python over any buffer. bulk.py compiles the same functions for events and decisions.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

NULL = -1
MAX_FRAMING_BYTES = 32

Headers = Sequence[tuple[str, bytes | None]]
Message = tuple[bytes | None, bytes | None, Headers]  # key, value, headers


class KafkaRecord(NamedTuple):
    offset: int
    timestamp_ms: int
    key: bytes | None
    value: bytes | None
    packed_headers: bytes

    @property
    def headers(self) -> Headers:
        data, headers = self.packed_headers, []
        count, at = read_varint(data, 0)
        for _ in range(count):
            name_size, name_at = read_varint(data, at)
            size, at = read_varint(data, name_at + name_size)
            headers.append(
                (data[name_at:][:name_size].decode(errors="backslashreplace"), part(data, at, size))
            )
            at += max(size, 0)
        return headers


def pack_headers(headers: Headers) -> bytes:
    pieces: list[bytes | bytearray] = [_varint(len(headers))]
    for data in (each for name, value in headers for each in (name.encode(), value)):
        pieces += _varint(size_of(data)), data or b""
    return b"".join(pieces)


def part(data: Any, at: int, size: int) -> bytes | None:
    return None if size == NULL else bytes(data[at : at + size])


def size_of(data: bytes | None) -> int:
    return NULL if data is None else len(data)


def read_record(data: Any, at: int) -> tuple[int, int, int, int, int, int, int]:
    """Its end, its time and offset within the batch, and the start and size of its key and of its value."""
    size, at = read_varint(data, at)
    end = at + size
    delay_ms, at = read_varint(data, at + 1)
    step, at = read_varint(data, at)
    key_size, key_at = read_varint(data, at)
    value_size, value_at = read_varint(data, key_at + max(key_size, 0))
    if not value_at + max(value_size, 0) < end <= len(data):
        raise ValueError("a record runs past its batch")
    return end, delay_ms, step, key_at, key_size, value_at, value_size


def frame_record(
    out: Any, at: int, step: int, key_size: int, value_size: int, headers_size: int
) -> tuple[int, int, int]:
    """Write all of a record but its key, value and packed headers, and return where those three go."""
    sizes = varint_bytes(step) + varint_bytes(key_size) + varint_bytes(value_size)
    at = write_varint(out, at, 2 + sizes + max(key_size, 0) + max(value_size, 0) + headers_size)
    out[at], out[at + 1] = 0, 0  # no attributes, and the batch's own timestamp
    key_at = write_varint(out, write_varint(out, at + 2, step), key_size)
    value_at = write_varint(out, key_at + max(key_size, 0), value_size)
    return key_at, value_at, value_at + max(value_size, 0)


@lru_cache(maxsize=4_096)
def framing_of(step: int, key_size: int, value_size: int, headers_size: int) -> tuple[bytes, bytes]:
    """What goes before a record's key, and what goes before its value."""
    out = bytearray(MAX_FRAMING_BYTES + max(key_size, 0))
    key_at, value_at, _ = frame_record(out, 0, step, key_size, value_size, headers_size)
    return bytes(out[:key_at]), bytes(out[key_at + max(key_size, 0) : value_at])


def read_varint(data: Any, at: int) -> tuple[int, int]:
    zigzag, shift = 0, 0
    while data[at] >= 0x80:
        zigzag |= (data[at] & 0x7F) << shift
        at, shift = at + 1, shift + 7
    zigzag |= data[at] << shift
    return (zigzag >> 1) ^ -(zigzag & 1), at + 1


def write_varint(out: Any, at: int, number: int) -> int:
    zigzag = (number << 1) ^ (number >> 63)
    while zigzag >= 0x80:
        out[at] = zigzag & 0x7F | 0x80
        at, zigzag = at + 1, zigzag >> 7
    out[at] = zigzag
    return at + 1


def varint_bytes(number: int) -> int:
    size = 1
    while (abs(number) << 1) >> (7 * size):
        size += 1
    return size


def _varint(number: int) -> bytearray:
    out = bytearray(varint_bytes(number))
    write_varint(out, 0, number)
    return out
