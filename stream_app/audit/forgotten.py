"""Which units the logs say are forgotten, and which of their rows that covers."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial

import msgspec
import numpy as np
from numpy.typing import NDArray

from stream_app.audit.findings import Difference, decoded
from stream_app.audit.logs import Entry
from stream_app.engine import uuids
from stream_app.engine.keys import locate
from stream_app.engine.log.framing import Kind, kind_of
from stream_app.engine.log.records import NEVER_MS, Erasure, Forget, Rows, read_tally_record
from stream_app.engine.log.savepoints import Savepoint
from stream_app.model.events import Decision

_UNIT_FIELD = re.compile(rb'"unit":"(?:[^"\\]|\\.)*"')
_decode_decision = msgspec.json.Decoder(Decision).decode


class Forgotten:
    def __init__(self, savepoint: Savepoint | None = None) -> None:
        self._commands: dict[int, Forget] = {}  # by position in the tally log; a savepoint's are negative
        self._at_ms: dict[int, int] = {}  # by key, of any shard: when it was last forgotten
        for number, command in enumerate(savepoint.forgetting if savepoint else ()):
            self.add(-1 - number, command)

    @classmethod
    def read(cls, savepoint: Savepoint | None, tally_log: Iterable[Entry]) -> "Forgotten":
        forgotten = cls(savepoint)
        for entry in tally_log:
            if kind_of(entry.data) == Kind.FORGET:
                with suppress(Difference):  # a replay reports it
                    record = decoded(entry.data, partial(read_tally_record, position=entry.position))
                    assert isinstance(record, Forget)
                    forgotten.add(entry.position, record)
        return forgotten

    def __bool__(self) -> bool:
        return bool(self._at_ms)

    def add(self, position: int, command: Forget) -> None:
        if not command.refusal:
            self._commands[position] = command
            for keys in command.keys.values():
                self._at_ms |= {key: max(command.at_ms, self._at_ms.get(key, 0)) for key in keys}

    def in_shard(self, shard: int) -> "Coverage":
        own = ((position, each) for position, each in self._commands.items() if shard in each.keys)
        return Coverage([Erasure(position, each.at_ms, each.keys[shard]) for position, each in own])

    def has_key(self, key: int) -> bool:
        return key in self._at_ms

    def has_id(self, unit: bytes, since_ms: int = 0) -> bool:
        keys = locate({unit, uuids.folded(unit)}, 1)[1].tolist()
        return any(self._at_ms.get(key, -1) >= since_ms for key in keys)

    def left_out_of(self, line: bytes) -> bytes:
        """A published decision, with a blank unit if that was ever forgotten.

        Once any is, a line that cannot be read may hold its id, and becomes an empty one.
        """
        try:
            if not self or not self.has_id(_decode_decision(line).unit.encode()):
                return line
            blanked = without_unit(line)
            return b"\n" if _decode_decision(blanked).unit else blanked
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            return b"\n"


class Coverage:
    """Follows one shard's log. A command covers a unit's rows before its erasure, and later ones that had
    arrived when it was given. What comes after both is another unit's."""

    def __init__(self, erasures: Sequence[Erasure]) -> None:
        self._ahead = {erasure.position: erasure for erasure in erasures if erasure.position >= 0}
        times_ms, counts = defaultdict[int, int](int), defaultdict[int, int](int)
        for erasure in erasures:
            for key in set(erasure.keys):
                times_ms[key], counts[key] = (
                    max(times_ms[key], erasure.at_ms),
                    counts[key] + (erasure.position >= 0),
                )
        keys = sorted(key for key in counts if 0 <= key < 2**64)
        self._keys = np.array(keys, np.uint64)
        self._at_ms = np.array([min(times_ms[key], NEVER_MS) for key in keys], np.int64)
        self._erasures_ahead = np.array([counts[key] for key in keys], np.int64)

    def __bool__(self) -> bool:
        return bool(len(self._keys))

    def pass_(self, erasure: Erasure) -> None:
        if asked := self._ahead.pop(erasure.position, None):
            keys = np.array([key for key in asked.keys if 0 <= key < 2**64], np.uint64)
            self._erasures_ahead[self._keys.searchsorted(keys)] -= 1

    def awaits_erasure(self, key: int) -> bool:
        return bool(self._erasures_ahead[self._keys == np.uint64(key)].any())

    def covers(self, rows: Rows) -> NDArray[np.bool_]:
        if not self:
            return np.zeros(len(rows), bool)
        at = self._keys.searchsorted(rows["key"]).clip(max=len(self._keys) - 1)
        in_time = (self._erasures_ahead[at] > 0) | (rows["arrival"] <= self._at_ms[at])
        covered: NDArray[np.bool_] = (self._keys[at] == rows["key"]) & in_time
        return covered


def without_unit(line: bytes) -> bytes:
    """No unit's id is empty, so a blank is no one's."""
    return _UNIT_FIELD.sub(b'"unit":""', line)
