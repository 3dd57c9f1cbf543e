"""Visitors who act on the arms that the whole engine gives them."""

from itertools import count

import numpy as np

from tools.support.rig import T0, Rig, design

MINUTE, HOUR, DAY = 60_000, 3_600_000, 86_400_000


class Shop(Rig):
    """`now` is in ms after T0."""

    def __init__(self, seed=0, shards=2, **settings):
        super().__init__(design(**{"metrics": [{"name": "purchase"}]} | settings), shards=shards)
        self.rng, self.now, self._numbers = np.random.default_rng(seed), 0, count()

    def visit(self, units, *, value=1, after=100, clock=0, **rates):
        """New units come. Each keyword is a metric, with the arms' chances of an outcome `after` so many ms.

        `after`, and `clock` by which the outcomes' `ts` is off, may be by arm. `value` may be a function.
        """
        decisions = self.expose_all([f"u{next(self._numbers)}" for _ in range(units)], self.now)
        names = self.pipeline.table.experiments[self.name].config.arms
        arms = np.array([names.index(decision["arm"]) for decision in decisions])
        delays, offsets = np.broadcast_to(after, len(names)), np.broadcast_to(clock, len(names))
        for arm in np.argsort(delays):
            at = self.now + int(delays[arm])
            events = [
                {
                    "unit": decisions[index]["unit"],
                    "metric": metric,
                    "value": value(arm) if callable(value) else value,
                    "ts": T0 + at + int(offsets[arm]),
                }
                for metric, chances in rates.items()
                for index in np.flatnonzero((arms == arm) & (self.rng.random(units) < chances[arm]))
            ]
            if events:
                self.record_all(events, at)
        self.now += int(delays.max())
        return decisions

    def change(self, state, arm=None):
        super().change(state, arm, self.now)

    def wait(self, ms):
        self.now += ms
        return self.advance(self.now)

    def run(self, rounds, units, every=MINUTE, **visit):
        """Returns the status after each round."""
        statuses = []
        for _ in range(rounds):
            end = self.now + every
            self.visit(units, **visit)
            statuses.append(self.wait(end - self.now))
        return statuses
