"""Keeps the policy table's changelog within a budget of bytes, by holding experiments' rows back.

The checkpoint, receipts and live policies go at once, and so do a few fresh figures of each row that waits.
A learn that starts again remakes the waiting rows from the log.
"""

import zlib
from dataclasses import dataclass

from stream_app.engine.learn.figures import figures_of, standing_of
from stream_app.engine.learn.results.checks import warnings_of
from stream_app.engine.learn.results.facts import facts_of
from stream_app.engine.log.rows import (
    CHECKPOINT_KEY,
    FRESH_PREFIX,
    RESTART_KEY,
    Checkpoint,
    ExperimentRow,
    Figures,
    FreshRow,
    pack_row,
    read_row,
)
from stream_app.engine.policy_table import PolicyTable

# Fresh rows take turns at so many keys, so each need hold little but what has just changed.
FRESH_KEYS = 64
# What Kafka adds to a record, with a share of its batch's header.
FRAMING_BYTES = 20
BATCH_BYTES, COMPRESSED_FRAMING_BYTES = 100, 4
# Of the budget, for the rows that wait, however much the others have taken.
LEAST_SHARE = 0.12


@dataclass(frozen=True)
class Budget:
    bytes_a_second: float = 8_000
    burst_bytes: int = 32_000
    # When no row has changed for so long, the waiting ones may draw on a reserve.
    quiet_ms: int = 3_000
    reserve_bytes_a_second: float = 500
    reserve_bytes: int = 4_000_000
    # No row waits longer, whatever it costs. That bounds the work of a restart.
    longest_wait_ms: int = 1_800_000
    restart_point_every_ms: int = 30_000


@dataclass(slots=True)
class _Waiting:
    data: bytes
    figures: Figures
    since_ms: int
    is_urgent: bool = False
    fresh_key: int | None = None  # of the fresh row that has its figures
    is_said_to_be_silent: bool | None = None  # by its published row, once that has been asked


class Publisher:
    def __init__(self, table: PolicyTable, budget: Budget) -> None:
        self._table, self._budget = table, budget
        self._waiting: dict[str, _Waiting] = {}
        self._standings: dict[str, tuple[object, ...]] = {}
        self._prompt: dict[str, bytes] = {}
        self._allowance, self._reserve = float(budget.burst_bytes), float(budget.reserve_bytes)
        self._debt = 0.0  # for what could not wait
        # Its own clock only goes forward, whatever the caller's does.
        self._clock_ms = self._changed_ms = self._restart_point_ms = 0
        self._told_ms: int | None = None
        self._fresh_key = 0
        self._checkpoint: bytes | None = None  # the latest, unless it is a restart point already
        self._restart_point: bytes | None = None
        self._awaited: set[str] = set()  # the waiting rows that the restart point lists
        # Repeated restarts must not put rows off for ever.
        self._flushes_at_checkpoint = True
        self.prompt_bytes = 0  # of what could not wait, at the last release

    @property
    def is_holding_rows(self) -> bool:
        return bool(self._waiting)

    def take(self, rows: dict[str, bytes]) -> None:
        """All that learn has changed, as of one record."""
        for key, data in rows.items():
            row = read_row(key, data)
            if row.position < self._table.position_of(key):  # learn is remaking what it had published
                continue
            if isinstance(row, ExperimentRow):
                self._hold(key, row, data)
            elif isinstance(row, Checkpoint):
                self._checkpoint, self._prompt[key] = data, pack_row(row.ahead_of_rows())
            else:
                self._prompt[key] = data

    def release(self, now_ms: int | None, *, everything: bool = False) -> dict[str, bytes]:
        """What to write now."""
        self._pass_time(now_ms)
        rows, self._prompt = self._prompt, {}
        if CHECKPOINT_KEY in rows and self._flushes_at_checkpoint:
            everything, self._flushes_at_checkpoint = True, False
        if everything:
            self._restart_point = self._checkpoint or self._restart_point
            self._checkpoint = None
        elif (
            not self._restart_point
            and self._clock_ms - self._restart_point_ms >= self._budget.restart_point_every_ms
        ):
            self._restart_point, self._checkpoint, self._awaited = self._checkpoint, None, set(self._waiting)
        chosen = {name: self._waiting.pop(name).data for name in self._choose(everything)}
        if CHECKPOINT_KEY in rows:
            rows |= self._fresh_row(read_row(CHECKPOINT_KEY, rows[CHECKPOINT_KEY]).position)
        self.prompt_bytes = _cost_together(rows)
        self._awaited -= chosen.keys()
        if self._restart_point and not self._awaited:
            rows[RESTART_KEY], self._restart_point = self._restart_point, None
            self._restart_point_ms = self._clock_ms
            self._owe(len(rows[RESTART_KEY]))
        self._owe(self.prompt_bytes)
        return chosen | rows

    def _hold(self, name: str, row: ExperimentRow, data: bytes) -> None:
        figures, standing = figures_of(row), standing_of(row)
        published = self._table.experiments.get(name)
        waiting = self._waiting.setdefault(name, _Waiting(data, figures_of(published or row), self._clock_ms))
        if published is None or standing != (self._standings.get(name) or standing_of(published)):
            waiting.is_urgent = True
        elif _scores_first(waiting.figures, figures):
            # A warning that an arm has no outcomes must not stand beside its outcomes.
            if waiting.is_said_to_be_silent is None:
                warnings = warnings_of(facts_of(published))
                waiting.is_said_to_be_silent = any(each.code == "no_outcomes" for each in warnings)
            waiting.is_urgent |= waiting.is_said_to_be_silent
        if figures != waiting.figures:
            waiting.fresh_key = None
        waiting.data, waiting.figures = data, figures
        self._standings[name], self._changed_ms = standing, self._clock_ms

    def _owe(self, cost: int) -> None:
        # A command for a thousand experiments must not slow all other rows for long.
        self._debt = min(self._debt + cost, self._budget.burst_bytes)

    def _pass_time(self, now_ms: int | None) -> None:
        if now_ms is None:
            return
        budget, passed_ms = self._budget, 0 if self._told_ms is None else max(now_ms - self._told_ms, 0)
        self._told_ms, self._clock_ms = now_ms, self._clock_ms + passed_ms
        most = max([budget.burst_bytes, *(_cost(name, each.data) for name, each in self._waiting.items())])
        earned = budget.bytes_a_second * passed_ms / 1000
        repaid = min(self._debt, earned * (1 - LEAST_SHARE))
        self._debt, self._allowance = self._debt - repaid, min(self._allowance + earned - repaid, most)
        self._reserve = min(
            self._reserve + budget.reserve_bytes_a_second * passed_ms / 1000, budget.reserve_bytes
        )

    def _choose(self, everything: bool) -> list[str]:
        """Those that cannot wait, and then those that have waited longest for their size."""
        budget, chosen, others = self._budget, [], []
        for name, each in self._waiting.items():
            waited_ms, cost = self._clock_ms - each.since_ms, _cost(name, each.data)
            if everything or each.is_urgent or waited_ms >= budget.longest_wait_ms:
                chosen.append(name)
                self._owe(cost)
            else:
                others.append((cost / (waited_ms + 1), cost, name))
        is_quiet = self._clock_ms - self._changed_ms >= budget.quiet_ms
        for _, cost, name in sorted(others):
            if cost <= self._allowance:
                self._allowance -= cost
            elif is_quiet and self._reserve > 0:
                self._reserve -= cost
            else:
                break
            chosen.append(name)
        return chosen

    def _fresh_row(self, position: int) -> dict[str, bytes]:
        """It has the figures that have changed, and those that it takes the place of."""
        if all(each.fresh_key is not None for each in self._waiting.values()):
            return {}
        key = self._fresh_key = (self._fresh_key + 1) % FRESH_KEYS
        figures = {}
        for name, each in sorted(self._waiting.items()):
            if each.fresh_key in (None, key):
                each.fresh_key, figures[name] = key, each.figures
        return {f"{FRESH_PREFIX}{key}": pack_row(FreshRow(position, figures))}


def _cost(key: str, data: bytes) -> int:
    return len(key) + len(data) + FRAMING_BYTES


def _cost_together(rows: dict[str, bytes]) -> int:
    """Kafka's batches of them are compressed, and live policies are much alike."""
    joined = b"".join(key.encode() + data for key, data in rows.items())
    return len(zlib.compress(joined)) + BATCH_BYTES + COMPRESSED_FRAMING_BYTES * len(rows) if rows else 0


def _scores_first(before: Figures, now: Figures) -> bool:
    """Whether some arm has its first outcome of some metric. `before` may lack those appended since."""
    return any(
        new and not old
        for by_arm in zip(before.so_far, now.so_far, strict=False)
        for old, new in zip(*by_arm, strict=False)
    )
