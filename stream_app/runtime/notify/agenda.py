"""Which experiments to judge next, within a share of the processor."""

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from stream_app.engine.learn.figures import standing_of
from stream_app.engine.log.rows import ExperimentRow

# Shares of a core. A winner, a guardrail or a command shows in a row's standing, and is urgent.
URGENT_SHARE, ROUTINE_SHARE = 0.1, 0.01
MOST_SAVED_S = 0.05


class _Seen(NamedTuple):
    position: int
    standing: tuple[object, ...]


@dataclass
class _Allowance:
    share: float
    left_s: float = MOST_SAVED_S


@dataclass
class _Queue:
    allowance: _Allowance
    names: OrderedDict[str, None] = field(default_factory=OrderedDict)  # the longest waiting first


class Turn(NamedTuple):
    name: str
    allowance: _Allowance

    def charge(self, cost_s: float) -> None:
        self.allowance.left_s -= cost_s


class Agenda:
    def __init__(self) -> None:
        self._allowances = urgent, routine = _Allowance(URGENT_SHARE), _Allowance(ROUTINE_SHARE)
        self._queues = self._urgent, self._unjudged, self._routine = (
            _Queue(urgent),
            _Queue(urgent),
            _Queue(routine),
        )
        self._seen: dict[str, _Seen] = {}
        self._reminders_ms: dict[str, int] = {}

    def note(self, rows: Iterable[ExperimentRow]) -> None:
        for row in rows:
            name, seen = row.config.name, self._seen.get(row.config.name)
            if seen is None or seen.position != row.position:
                standing = standing_of(row)
                self._seen[name] = _Seen(row.position, standing)
                if seen is None:
                    self._unjudged.names[name] = None
                else:
                    (self._routine if standing == seen.standing else self._urgent).names[name] = None

    def remind(self, name: str, at_ms: int) -> None:
        """Even if its row stands still."""
        self._reminders_ms[name] = at_ms

    def pass_time(self, passed_s: float, now_ms: int) -> None:
        for each in self._allowances:
            each.left_s = min(each.left_s + passed_s * each.share, MOST_SAVED_S)
        for name in [name for name, at_ms in self._reminders_ms.items() if at_ms <= now_ms]:
            del self._reminders_ms[name]
            self._urgent.names[name] = None

    def next_turn(self) -> Turn | None:
        for queue in self._queues:
            if queue.names and queue.allowance.left_s > 0:
                name = next(iter(queue.names))
                for each in self._queues:
                    each.names.pop(name, None)
                return Turn(name, queue.allowance)
        return None
