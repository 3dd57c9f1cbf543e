"""Frames decisions as Kafka records, keyed by unit, without making a Python object for each."""

import numpy as np

from stream_app.engine.assign.decisions import Decisions
from stream_app.engine.compiled import compiled_unchecked
from stream_app.engine.texts import Bytes, Integers, copy_bytes
from stream_app.runtime.kafka.wire.batches import HEADER, MAX_BATCH_BYTES, seal

_MAX_FRAMING_BYTES = 32


class DecisionBatches:
    def __init__(self) -> None:
        self._buffer = np.empty(MAX_BATCH_BYTES, np.uint8)
        self._used, self._count = HEADER.size, 0
        self._sealed: list[bytes] = []

    def add(self, decisions: Decisions) -> None:
        row = 0
        while True:
            row, self._used, self._count = _frame(
                self._buffer,
                self._used,
                self._count,
                row,
                decisions.lines,
                decisions.line_ends,
                decisions.units,
                decisions.unit_ends,
            )
            if row == len(decisions.line_ends):
                return
            self._seal()

    def take(self) -> list[bytes]:
        self._seal()
        batches, self._sealed = self._sealed, []
        return batches

    def _seal(self) -> None:
        if self._count:
            self._sealed.append(seal(self._buffer[: self._used].data, self._count))
        self._used, self._count = HEADER.size, 0


@compiled_unchecked
def _varint_bytes(number: int) -> int:
    size = 1
    while (number << 1) >> (7 * size):
        size += 1
    return size


@compiled_unchecked
def _write_varint(out: Bytes, at: int, number: int) -> int:
    zigzag = number << 1
    while zigzag >= 0x80:
        out[at] = zigzag & 0x7F | 0x80
        at, zigzag = at + 1, zigzag >> 7
    out[at] = zigzag
    return at + 1


@compiled_unchecked
def _frame(
    out: Bytes,
    at: int,
    count: int,
    first: int,
    lines: Bytes,
    line_ends: Integers,
    keys: Bytes,
    key_ends: Integers,
) -> tuple[int, int, int]:
    """Add rows from `first` until `out` is full. Returns the next row, the bytes used and the records."""
    for row in range(first, len(line_ends)):
        line_start, key_start = (line_ends[row - 1], key_ends[row - 1]) if row else (0, 0)
        value_size, key_size = line_ends[row] - line_start - 1, key_ends[row] - key_start
        if value_size < 0:
            continue
        if at + key_size + value_size + _MAX_FRAMING_BYTES > len(out):
            return row, at, count
        sizes = _varint_bytes(count) + _varint_bytes(key_size) + _varint_bytes(value_size)
        # Three zero bytes: no attributes, no timestamp delta and, at the end, no headers.
        at = _write_varint(out, at, 3 + sizes + key_size + value_size)
        out[at], out[at + 1] = 0, 0
        at = _write_varint(out, _write_varint(out, at + 2, count), key_size)
        at = copy_bytes(out, at, keys, key_start, key_start + key_size)
        at = _write_varint(out, at, value_size)
        at = copy_bytes(out, at, lines, line_start, line_start + value_size)
        out[at] = 0
        at, count = at + 1, count + 1
    return len(line_ends), at, count
