"""The client's last answers, for when no worker answers."""

import threading
import time
from collections import OrderedDict
from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

import msgspec

from stream_app.client.events import Decision
from stream_app.errors import ArmstreamError
from stream_app.model.audience import Attribute, attribute_text
from stream_app.model.reasons import FINAL_STATES

# What Python's objects take beside an entry's text.
ENTRY_BYTES = 400
EVERYONE = None
# Those of a unit that keeps its open window while its experiment is being shipped.
RETURNING = ("sticky", "disabled")

Values = tuple[str, ...]  # of the attributes that make an experiment's segments
Key = tuple[str, str | Values | None]  # an experiment; and a unit, some values or EVERYONE


class _Sent(msgspec.Struct):
    attributes: dict[str, Any] = {}


class _Answer(NamedTuple):
    arm: str
    payload: bytes  # as JSON, so that a caller who changes its own copy changes no other
    epoch: int
    expires_s: float
    size: int
    segmented_by: tuple[str, ...]  # an end with any serves nobody itself: each segment has its own answer


class AnswerCache:
    """Threads may share one. When it is full, the unit whose answer is oldest makes room."""

    def __init__(self, max_entries: int, max_bytes: int, max_age_s: float) -> None:
        limits = {"cache_entries": max_entries, "cache_bytes": max_bytes, "cache_max_age": max_age_s}
        for name, limit in limits.items():
            if not limit >= 0:
                raise ArmstreamError(f"{name} is {limit}; it must be 0 or more")
        self._max_entries, self._max_bytes, self._max_age_s = max_entries, max_bytes, max_age_s
        self._units: OrderedDict[Key, _Answer] = OrderedDict()
        # Apart, so that a busy experiment's units cannot push out a shipped feature.
        self._ends: OrderedDict[Key, _Answer] = OrderedDict()
        self._segments: OrderedDict[Key, _Answer] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()

    def keep(
        self,
        experiment: str,
        units: Sequence[str],
        decisions: Sequence[Decision],
        exposures: Sequence[bytes] = (),
        segmented_by: tuple[str, ...] = (),
    ) -> None:
        if not self._max_entries:
            return
        with self._lock:
            for place, (unit, decision) in enumerate(zip(units, decisions, strict=False)):
                if decision.reason == "shipped" and segmented_by:
                    self._keep_end(experiment, decision, segmented_by)
                    self._put((experiment, _values(exposures[place], segmented_by)), decision)
                elif decision.reason in FINAL_STATES:
                    self._keep_end(experiment, decision)
                else:
                    self._keep_unit(experiment, unit, decision)

    def recall(
        self, experiment: str, units: Sequence[str], exposures: Sequence[bytes] = ()
    ) -> list[Decision | None]:
        now_s = time.monotonic()
        with self._lock:
            end = self._ends.get((experiment, EVERYONE))
            own = [self._units.get((experiment, unit)) for unit in units]
            ends = [end] * len(units)
            if end and (names := end.segmented_by):
                ends = [self._segments.get((experiment, _values(each, names))) for each in exposures]
        answers = (
            answer if answer and now_s < answer.expires_s else shared
            for answer, shared in zip(own, ends, strict=True)
        )
        return [
            Decision(experiment, unit, answer.arm, msgspec.json.decode(answer.payload), reason="cached")
            if answer
            else None
            for unit, answer in zip(units, answers, strict=True)
        ]

    def forget(self, experiment: str) -> None:
        with self._lock:
            self._drop((experiment, EVERYONE))
            self._drop_units(experiment)

    def _keep_end(self, experiment: str, decision: Decision, segmented_by: tuple[str, ...] = ()) -> None:
        known = self._ends.get((experiment, EVERYONE))
        if (
            known is None
            or (known.epoch, known.segmented_by) != (decision.epoch, segmented_by)
            or (known.arm != decision.arm and not segmented_by)
        ):
            self._drop_units(experiment)
        self._put((experiment, EVERYONE), decision, segmented_by)

    def _keep_unit(self, experiment: str, unit: str, decision: Decision) -> None:
        end, earlier = self._ends.get((experiment, EVERYONE)), self._units.get((experiment, unit))
        if end and (decision.reason not in RETURNING or (decision.epoch or 0) > end.epoch):
            self._drop((experiment, EVERYONE))  # it was restarted
        if decision.reason == "disabled" and earlier and earlier.arm != decision.arm:
            self._drop_units(experiment, earlier.arm)
        self._put((experiment, unit), decision)

    def _put(self, key: Key, decision: Decision, segmented_by: tuple[str, ...] = ()) -> None:
        payload = msgspec.json.encode(decision.payload)
        size = ENTRY_BYTES + len(payload) + len(f"{key[0]}{key[1]}{decision.arm}".encode())
        expires_s = time.monotonic() + self._max_age_s
        self._drop(key)
        self._shelf(key)[key] = _Answer(
            decision.arm, payload, decision.epoch or 0, expires_s, size, segmented_by
        )
        self._bytes += size
        shelves = self._units, self._segments, self._ends
        while sum(map(len, shelves)) > self._max_entries or self._bytes > self._max_bytes:
            # An attribute may have endless values, so neither they nor units can push out all of the other.
            fullest = self._units if len(self._units) >= len(self._segments) else self._segments
            self._drop(next(iter(fullest or self._ends)))

    def _drop_units(self, experiment: str, arm: str | None = None) -> None:
        units = chain(self._units.items(), self._segments.items())
        for key in [key for key, answer in units if key[0] == experiment and arm in (None, answer.arm)]:
            self._drop(key)

    def _drop(self, key: Key) -> None:
        if answer := self._shelf(key).pop(key, None):
            self._bytes -= answer.size

    def _shelf(self, key: Key) -> OrderedDict[Key, _Answer]:
        if isinstance(key[1], tuple):
            return self._segments
        return self._ends if key[1] is EVERYONE else self._units


def _values(exposure: bytes, names: tuple[str, ...]) -> Values:
    """As a worker compares them. No declared value is empty."""
    given = map(msgspec.json.decode(exposure, type=_Sent).attributes.get, names)
    return tuple(attribute_text(value) if isinstance(value, Attribute) else "" for value in given)
