"""Decisions as JSON lines. This is their only writer, so HTTP, Kafka and a replay get the same bytes."""

from dataclasses import dataclass
from typing import get_args

import msgspec
import numpy as np

from stream_app.engine.compiled import compiled_unchecked
from stream_app.engine.hashing import TICKETS
from stream_app.engine.log.records import EXPOSURE_ROW, Exposures, Rows
from stream_app.engine.log.snapshots import ShardHeader
from stream_app.engine.texts import Bytes, Integers, Texts, bounds_of, copy_bytes
from stream_app.model.config import ExperimentConfig
from stream_app.model.reasons import Reason

# Indices into the reasons of a decision. Only the first two have a propensity.
NEW, STICKY, PAUSED, STOPPED, SHIPPED, DISABLED, OVERRIDE, LEFT_OUT = range(8)
REPEAT = -1
# The fixed pieces of a line. The reasons come first, at their own indices.
_PIECES = [f',"reason":"{reason}","ts":'.encode() for reason in get_args(Reason)]
_PIECES += [b"null", b"1.0", b"0.", b',"epoch":', b"}\n", b"\\u00", b"0123456789abcdef"]
_NULL, _ONE, _ZERO_POINT, _EPOCH, _END, _ESCAPE, _HEX = range(8, 15)
# Its row, its propensity, its epoch and its time, and the pieces between them.
_LINE_BYTES_BESIDE_NAMES = 10 + 12 + 10 + 20 + max(map(len, _PIECES)) + len(_PIECES[_EPOCH] + _PIECES[_END])
_ESCAPE_BYTES = 6
_QUOTE, _BACKSLASH, _ZERO, _SPACE = b'"\\0 '
_REASONS = len(get_args(Reason))
_PROPENSITY_PLACES = len(str(TICKETS)) - 1
_REMEMBERED_DRAWS = 256
_WRITTEN = np.dtype([("draw", "<i8"), ("start", "<i8"), ("stop", "<i8")])
_POWERS_OF_TEN = 10 ** np.arange(20, dtype=np.uint64)
_PAIRS = np.array([list(b"%02d" % number) for number in range(100)], np.uint8)


@dataclass(slots=True)
class Decisions:
    """A block's decisions, by row. A row that was a repeat has an empty line."""

    position: int
    id_start: bytes  # a decision's id is this and its row
    block: Exposures
    lines: Bytes
    line_ends: Integers
    answers: Integers  # each row's epoch arm and reason

    @property
    def epoch_arms(self) -> Integers:
        return self.answers[:, 0]

    @property
    def reasons(self) -> Integers:
        """Indices into Reason, or REPEAT."""
        return self.answers[:, 1]


class Labels:
    """Pieces of JSON for the loop to copy: the fixed ones, then each experiment's name and arms."""

    def __init__(self) -> None:
        self._pieces = list(_PIECES)
        self._joined: tuple[Bytes, Integers] | None = None

    def add(self, config: ExperimentConfig) -> int:
        """Returns the index of the experiment's piece. Its arms' pieces follow."""
        first = len(self._pieces)
        self._pieces.append(b'","experiment":%s,"unit":"' % msgspec.json.encode(config.name))
        for arm in config.arms:
            payload = b',"payload":%s' % config.payloads[arm].encode() if arm in config.payloads else b""
            self._pieces.append(b'","arm":%s%s,"propensity":' % (msgspec.json.encode(arm), payload))
        self._joined = None
        return first

    def joined(self) -> tuple[Bytes, Integers]:
        """The text, and each piece's start."""
        if self._joined is None:
            pieces = Texts.of(self._pieces)
            self._joined = pieces.array, pieces.bounds()
        return self._joined


def render(
    header: ShardHeader,
    position: int,
    block: Exposures,
    answers: Integers,
    experiments: Rows,
    epoch_arms: Rows,
    labels: Labels,
) -> Decisions:
    units, id_start = block.spelt_units, b"%d-%d-" % (header.shard, position + header.id_offset)
    texts = b'{"id":"' + id_start, block.packed_rows, units.joined, units.packed_lengths
    lines, ends = _write_lines(*texts, answers, experiments, epoch_arms, *labels.joined())
    return Decisions(position, id_start, block, lines, ends, answers)


@compiled_unchecked
def _write_digits(out: Bytes, at: int, number: int, least: int) -> int:
    digits, rest = least, np.uint64(number)
    while digits < len(_POWERS_OF_TEN) and rest >= _POWERS_OF_TEN[digits]:
        digits += 1
    # Two at a time, since each division waits for the one before.
    for place in range(at + digits - 2, at - 1, -2):
        pair, rest = rest % np.uint64(100), rest // np.uint64(100)
        out[np.uint64(place)], out[np.uint64(place + 1)] = _PAIRS[pair, 0], _PAIRS[pair, 1]
    if digits % 2:
        out[at] = np.uint64(_ZERO) + rest
    return at + digits


@compiled_unchecked
def _needs_escape(byte: int) -> bool:
    return (byte < _SPACE) | (byte == _QUOTE) | (byte == _BACKSLASH)


@compiled_unchecked
def _write_escaped(
    out: Bytes, at: int, units: Bytes, start: int, stop: int, text: Bytes, starts: Integers
) -> int:
    for place in range(start, stop):
        byte = units[place]
        if _needs_escape(byte):
            at = copy_bytes(out, at, text, starts[_ESCAPE], starts[_ESCAPE + 1])
            out[at], out[at + 1] = text[starts[_HEX] + (byte >> 4)], text[starts[_HEX] + (byte & 15)]
            at += 2
        else:
            out[at] = byte
            at += 1
    return at


@compiled_unchecked
def _write_draw(
    out: Bytes, at: int, epoch_arm: Rows, reason: int, first_label: int, text: Bytes, starts: Integers
) -> int:
    """The part of a line between its unit and its time."""
    label = first_label + 1 + epoch_arm["arm"]
    at = copy_bytes(out, at, text, starts[label], starts[label + 1])
    if reason > STICKY:
        at = copy_bytes(out, at, text, starts[_NULL], starts[_NULL + 1])
    elif epoch_arm["tickets"] == TICKETS:
        at = copy_bytes(out, at, text, starts[_ONE], starts[_ONE + 1])
    else:
        at = copy_bytes(out, at, text, starts[_ZERO_POINT], starts[_ZERO_POINT + 1])
        at = _write_digits(out, at, int(epoch_arm["tickets"]), _PROPENSITY_PLACES)
        while out[at - 1] == _ZERO:
            at -= 1
    at = copy_bytes(out, at, text, starts[_EPOCH], starts[_EPOCH + 1])
    at = _write_digits(out, at, int(epoch_arm["epoch"]), 1)
    return copy_bytes(out, at, text, starts[reason], starts[reason + 1])


@compiled_unchecked
def _write_lines(
    packed_opening: bytes,
    packed_rows: bytes,
    joined_units: bytes,
    packed_lengths: bytes,
    answers: Integers,
    experiments: Rows,
    epoch_arms: Rows,
    text: Bytes,
    starts: Integers,
) -> tuple[Bytes, Integers]:
    opening, rows = np.frombuffer(packed_opening, np.uint8), np.frombuffer(packed_rows, EXPOSURE_ROW)
    units, bounds = np.frombuffer(joined_units, np.uint8), bounds_of(joined_units, packed_lengths)
    ends = np.empty(len(rows), np.int64)
    written = np.zeros(min(len(rows), _REMEMBERED_DRAWS), _WRITTEN)
    at, any_escape = 0, False
    for place in range(len(units)):
        any_escape |= _needs_escape(units[place])
    room = len(rows) * (len(opening) + _LINE_BYTES_BESIDE_NAMES) + len(units) * (
        _ESCAPE_BYTES if any_escape else 1
    )
    for number in range(len(rows)):
        if answers[number, 1] != REPEAT:
            epoch_arm = epoch_arms[answers[number, 0]]
            label = experiments[epoch_arm["experiment"]]["first_label"]
            arm_label = label + 1 + epoch_arm["arm"]
            room += starts[label + 1] - starts[label] + starts[arm_label + 1] - starts[arm_label]
    out = np.empty(room, np.uint8)
    for number in range(len(rows)):
        reason = answers[number, 1]
        if reason != REPEAT:
            epoch_arm = epoch_arms[answers[number, 0]]
            label = experiments[epoch_arm["experiment"]]["first_label"]
            at = copy_bytes(out, at, opening, 0, len(opening))
            at = _write_digits(out, at, number, 1)
            at = copy_bytes(out, at, text, starts[label], starts[label + 1])
            if any_escape:
                at = _write_escaped(out, at, units, bounds[number], bounds[number + 1], text, starts)
            else:
                at = copy_bytes(out, at, units, bounds[number], bounds[number + 1])
            # Few draws are in use at a time, so most lines can copy theirs from an earlier one.
            draw = answers[number, 0] * _REASONS + reason
            earlier = written[draw & (len(written) - 1)]
            if earlier["stop"] and earlier["draw"] == draw:
                at = copy_bytes(out, at, out, earlier["start"], earlier["stop"])
            else:
                earlier["draw"], earlier["start"] = draw, at
                at = earlier["stop"] = _write_draw(out, at, epoch_arm, reason, label, text, starts)
            at = _write_digits(out, at, rows[number]["ts"], 1)
            at = copy_bytes(out, at, text, starts[_END], starts[_END + 1])
        ends[number] = at
    return out[:at], ends
