"""Experiments with a past, made by running learn on drawn tallies."""

import time
from types import SimpleNamespace

import numpy as np

from stream_app.engine.hashing import TICKETS
from stream_app.engine.learn.learning import Learn
from stream_app.engine.log import cells
from stream_app.engine.log.records import (
    NEVER_MS,
    SIGHTING_ROW,
    Apply,
    Change,
    Sightings,
    Switch,
    Tallies,
    Tally,
    Tick,
)
from stream_app.engine.policy_table import PolicyTable
from stream_app.model.config import build_experiment
from stream_app.service.health import Health


class Past:
    """A policy table, and the tally log's records that lead to it."""

    def __init__(self, start_ms=None, seed=1):
        self.table, self.records = PolicyTable(), []
        self._learn = Learn(PolicyTable())
        self._rng = np.random.default_rng(seed)
        self._now_ms = int(time.time() * 1000) - 60_000 if start_ms is None else start_ms

    def add(self, name, arms, metrics=({"name": "purchase"},), **settings):
        table = {"arms": list(arms), "metrics": list(metrics), "window": "1h", "cycle": "none", **settings}
        self._log(Apply(self._now_ms, [build_experiment(name, table)]))
        return self

    def change(self, name, state, arm=None):
        self._log(Change(self._now_ms, name, state, arm))
        return self

    def switch(self, name, arm, disabled=True, why=""):
        self._log(Switch(self._now_ms, name, arm, disabled, why))
        return self

    def command(self, kind, *arguments, **sender):
        self._log(kind(self._now_ms, *arguments, **sender))
        return self

    def run(self, name, rates, units, rounds=40, *, shares=None, closing=True, late=0, unmatched=0):
        """`rates` is each metric's chance by arm; a sum's unit scores 20. `shares` overrides the draw."""
        for size in np.diff(np.round(np.linspace(0, 1, rounds + 1) ** 2 * units)).astype(int):
            row = self.table.experiments[name]
            table = np.zeros((len(row.tickets), cells.width(len(rates))), "<i8")
            table[:, cells.ENTERED] = self._rng.multinomial(size, shares or np.divide(row.tickets, TICKETS))
            scoring = self._rng.binomial(table[:, cells.ENTERED], rates).T
            steps = np.array([m.steps_per_unit * (20 if m.kind == "sum" else 1) for m in row.config.metrics])
            tallies = [self._tally(row, range(len(rates)), table)]
            high, low = np.divmod(steps.astype(np.int64) ** 2, 1 << cells.LOW_BITS)
            table[:, cells.CLOSED], table[:, cells.ENTERED] = table[:, cells.ENTERED], 0
            table[:, cells.SUMS] = scoring * steps
            table[:, cells.SQUARES_HIGH], table[:, cells.SQUARES_LOW] = scoring * high, scoring * low
            if closing and size:
                tallies += [self._tally(row, metrics, table) for metrics in row.config.windows().values()]
            parts = steps * cells.PARTS_OF_A_STEP
            seen = [
                (row.epoch, a, 0, m, n * parts[m], n * parts[m] ** 2, n, 0, 0, 0)
                for (a, m), n in np.ndenumerate(scoring)
            ]
            record = Tallies(0, len(self.records), 0, NEVER_MS, unmatched, {name: late}, tallies)
            record.sightings = [Sightings(name, np.array(seen, SIGHTING_ROW).tobytes())]
            self._log(record)
            self._now_ms += 1
            self._log(Tick(self._now_ms))
            for command in self._learn.own_commands(self._now_ms):
                self._log(command)
        return self

    def backend(self, learns=True):
        """As much of a worker as the metrics and the report read."""

        async def refresh():
            pass

        return SimpleNamespace(
            table=self.table, learns=learns, ready=True, health=Health(), refresh=refresh, call_spacing_s=0
        )

    def _tally(self, row, metrics, table):
        columns = [
            cells.ENTERED,
            cells.CLOSED,
            *(c for m in metrics for c in range(cells.width(m), cells.width(m + 1))),
        ]
        arms = [*range(len(table))]
        return Tally(
            row.config.name,
            row.epoch,
            arms,
            [*metrics],
            row.tickets,
            table[:, columns].tobytes(),
            self._now_ms,
        )

    def _log(self, record):
        for key, data in self._learn.apply(len(self.records), record).rows.items():
            self.table.offer(key, data)
        self.records.append(record)
