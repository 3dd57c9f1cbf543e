"""Decisions as JSON lines. This is their only writer, so HTTP, Kafka and a replay get the same bytes."""

from dataclasses import dataclass
from typing import get_args

import msgspec
import numpy as np

from stream_app.engine.compiled import compiled_unchecked
from stream_app.engine.hashing import TICKETS
from stream_app.engine.log.records import Exposures, Rows
from stream_app.engine.texts import Bytes, Integers, Texts, copy_bytes
from stream_app.model.config import ExperimentConfig
from stream_app.model.reasons import Reason

# Indices into the reasons of a decision. Only the first two have a propensity.
NEW, STICKY, PAUSED, STOPPED, SHIPPED, DISABLED = range(6)
REPEAT = -1
# The fixed pieces of a line. The reasons come first, at their own indices.
_PIECES = [f',"reason":"{reason}","ts":'.encode() for reason in get_args(Reason)]
_PIECES += [b"null", b"1.0", b"0.", b',"epoch":', b"}\n", b"\\u00", b"0123456789abcdef"]
_NULL, _ONE, _ZERO_POINT, _EPOCH, _END, _ESCAPE, _HEX = range(6, 13)
_LINE_BYTES_BESIDE_NAMES = 160
_ESCAPE_BYTES = 6
_QUOTE, _BACKSLASH, _ZERO, _SPACE = b'"\\0 '


@dataclass(slots=True)
class Decisions:
    """A block's decisions, by row. A row that was a repeat has an empty line."""

    position: int
    block: Exposures
    lines: Bytes
    line_ends: Integers
    units: Bytes
    unit_ends: Integers
    epoch_arms: Integers
    reasons: Integers  # an index into Reason, or REPEAT


class Labels:
    """Pieces of JSON for the loop to copy: the fixed ones, then each experiment's name and arms."""

    def __init__(self) -> None:
        self._pieces = list(_PIECES)
        self._joined: tuple[Bytes, Integers, int] | None = None

    def add(self, config: ExperimentConfig) -> int:
        """Returns the index of the experiment's piece. Its arms' pieces follow."""
        first = len(self._pieces)
        self._pieces.append(b'","experiment":%s,"unit":"' % msgspec.json.encode(config.name))
        self._pieces += [b'","arm":%s,"propensity":' % msgspec.json.encode(arm) for arm in config.arms]
        self._joined = None
        return first

    def joined(self) -> tuple[Bytes, Integers, int]:
        """The text, each piece's start and the longest piece."""
        if self._joined is None:
            pieces = Texts.of(self._pieces)
            self._joined = pieces.array, pieces.bounds(), int(pieces.lengths.max())
        return self._joined


def render(
    shard: int,
    position: int,
    block: Exposures,
    answers: Integers,
    experiments: Rows,
    epoch_arms: Rows,
    labels: Labels,
) -> Decisions:
    rows, units = block.rows, block.raw_ids[0]
    names = Texts(units.joined, units.lengths)
    unit_text, unit_ends = names.array, names.bounds()[1:]
    text, starts, longest = labels.joined()
    opening = np.frombuffer(b'{"id":"%d-%d-' % (shard, position), np.uint8)
    line_bytes = len(opening) + 2 * longest + _LINE_BYTES_BESIDE_NAMES
    lines = np.empty(len(rows) * line_bytes + len(unit_text) * _ESCAPE_BYTES, np.uint8)
    ends = _write_lines(
        lines, opening, rows, unit_text, unit_ends, answers, experiments, epoch_arms, text, starts
    )
    lines.resize(ends[-1] if len(ends) else 0, refcheck=False)
    return Decisions(position, block, lines, ends, unit_text, unit_ends, answers[:, 0], answers[:, 1])


@compiled_unchecked
def _write_digits(out: Bytes, at: int, number: int, least: int) -> int:
    digits, rest = 1, np.uint64(number)
    while rest >= np.uint64(10):
        digits, rest = digits + 1, rest // np.uint64(10)
    digits, rest = max(digits, least), np.uint64(number)
    for step in range(digits):
        out[np.uint64(at + digits - 1 - step)] = np.uint64(_ZERO) + rest % np.uint64(10)
        rest //= np.uint64(10)
    return at + digits


@compiled_unchecked
def _write_lines(
    out: Bytes,
    opening: Bytes,
    rows: Rows,
    units: Bytes,
    unit_ends: Integers,
    answers: Integers,
    experiments: Rows,
    epoch_arms: Rows,
    text: Bytes,
    starts: Integers,
) -> Integers:
    ends = np.empty(len(rows), np.int64)
    places = int(np.rint(np.log10(TICKETS)))
    at = 0
    for number in range(len(rows)):
        reason = answers[number, 1]
        if reason != REPEAT:
            epoch_arm = epoch_arms[answers[number, 0]]
            label = experiments[epoch_arm["experiment"]]["first_label"]
            at = copy_bytes(out, at, opening, 0, len(opening))
            at = _write_digits(out, at, number, 1)
            at = copy_bytes(out, at, text, starts[label], starts[label + 1])
            for place in range(unit_ends[number - 1] if number else 0, unit_ends[number]):
                byte = units[np.uint64(place)]
                if byte < _SPACE or byte == _QUOTE or byte == _BACKSLASH:  # noqa: SIM109
                    at = copy_bytes(out, at, text, starts[_ESCAPE], starts[_ESCAPE + 1])
                    out[at], out[at + 1] = text[starts[_HEX] + (byte >> 4)], text[starts[_HEX] + (byte & 15)]
                    at += 2
                else:
                    out[np.uint64(at)] = byte
                    at += 1
            label += 1 + epoch_arm["arm"]
            at = copy_bytes(out, at, text, starts[label], starts[label + 1])
            if reason > STICKY:
                at = copy_bytes(out, at, text, starts[_NULL], starts[_NULL + 1])
            elif epoch_arm["tickets"] == TICKETS:
                at = copy_bytes(out, at, text, starts[_ONE], starts[_ONE + 1])
            else:
                at = copy_bytes(out, at, text, starts[_ZERO_POINT], starts[_ZERO_POINT + 1])
                at = _write_digits(out, at, epoch_arm["tickets"], places)
                while out[at - 1] == _ZERO:
                    at -= 1
            at = copy_bytes(out, at, text, starts[_EPOCH], starts[_EPOCH + 1])
            at = _write_digits(out, at, epoch_arm["epoch"], 1)
            at = copy_bytes(out, at, text, starts[reason], starts[reason + 1])
            at = _write_digits(out, at, rows[number]["ts"], 1)
            at = copy_bytes(out, at, text, starts[_END], starts[_END + 1])
        ends[number] = at
    return ends
