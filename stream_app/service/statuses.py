"""Statuses that are judged again only when their experiment's row has moved on."""

from collections.abc import Container, Iterable
from typing import NamedTuple

from stream_app.engine.learn.figures import standing_of
from stream_app.engine.learn.status import status_of, with_latest_figures
from stream_app.engine.log.rows import ExperimentRow
from stream_app.model.config import ExperimentConfig
from stream_app.model.status import Status

# With more arms, a brief status has only the pairs against the control, so that it grows linearly.
MAX_ARMS_FOR_ALL_PAIRS = 10
# Judging costs in proportion to metrics times arms squared. Up to this many, the fixed cost is the greater.
CHEAP_CELLS = 5_000
CELLS_A_SEGMENT = 1_000  # what its verdict costs
# What one overview may spend on dearer experiments that it has judged before: one of the largest.
CELLS_AN_OVERVIEW = 200_000


class _Judged(NamedTuple):
    position: int
    standing: tuple[object, ...]
    status: Status


class StatusCache:
    def __init__(self) -> None:
        self._briefs: dict[str, _Judged] = {}
        self._last_whole: dict[str, _Judged] = {}  # of one experiment, since it may take 40 MB

    def of(self, row: ExperimentRow) -> Status:
        """With every pair."""
        name = row.config.name
        if len(row.config.arms) <= MAX_ARMS_FOR_ALL_PAIRS:
            return self.brief(row)
        judged = self._last_whole.get(name)
        if judged is None or judged.position != row.position:
            self._last_whole = {}
            judged = _judge(row, all_pairs=True)
            self._last_whole = {name: judged}
        return with_latest_figures(judged.status, row)

    def brief(self, row: ExperimentRow) -> Status:
        judged = self._briefs.get(row.config.name)
        if judged is None or judged.position != row.position:
            all_pairs = len(row.config.arms) <= MAX_ARMS_FOR_ALL_PAIRS
            judged = self._briefs[row.config.name] = _judge(row, all_pairs)
        return with_latest_figures(judged.status, row)

    def keep_only(self, names: Container[str]) -> None:
        """So that deleted experiments take no memory."""
        for judged in (self._briefs, self._last_whole):
            for name in [name for name in judged.copy() if name not in names]:
                judged.pop(name, None)

    def overview(self, rows: Iterable[ExperimentRow]) -> dict[str, Status]:
        """Brief statuses. Large experiments whose standing has not changed take turns to be judged again."""
        found, budget = {}, CELLS_AN_OVERVIEW
        known = [(row, self._briefs.get(row.config.name)) for row in rows]
        for row, judged in sorted(known, key=lambda each: each[1].position if each[1] else -1):
            name, cells = row.config.name, _cells(row.config)
            if cells > CHEAP_CELLS and judged and judged.position != row.position:
                if budget <= 0 and judged.standing == standing_of(row):
                    found[name] = with_latest_figures(judged.status, row)
                    continue
                budget -= cells
            found[name] = self.brief(row)
        return found


def _cells(config: ExperimentConfig) -> int:
    own = len(config.reported) * len(config.arms) ** 2
    return own + config.segment_count * (own + CELLS_A_SEGMENT) if config.segments else own


def _judge(row: ExperimentRow, all_pairs: bool) -> _Judged:
    return _Judged(row.position, standing_of(row), status_of(row, all_pairs=all_pairs))
