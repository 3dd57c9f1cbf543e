"""The whole engine in memory, on a clock that the test sets."""

import json

from stream_app.engine.learn.status import status_of
from stream_app.engine.log.records import Apply, Change, Switch
from stream_app.model.config import build_experiment
from stream_app.runtime.embedded.pipeline import Pipeline
from stream_app.runtime.embedded.store import Store

T0 = 1_767_225_600_000
WINDOW = 10_000
GRACE = 1_000
REVENUE = {"name": "revenue", "kind": "sum", "range": [-50, 500]}


def design(name="shop", **settings):
    table = {"arms": ["control", "green"], "metrics": [{"name": "purchase"}, REVENUE]}
    return build_experiment(name, table | {"window": f"{WINDOW}ms", "grace": f"{GRACE}ms"} | settings)


class Rig:
    """`at` is an arrival time, in ms after T0. With no configs it runs one experiment, "shop"."""

    def __init__(self, *configs, shards=2):
        configs = configs or [design()]
        self.name = configs[0].name
        self.store = Store(None, create=True, shards=shards)
        self.pipeline = Pipeline(self.store)
        self.apply(*configs)

    def apply(self, *configs):
        self.pipeline.execute(Apply(T0, list(configs)))

    def change(self, state, arm=None, at=0):
        self.pipeline.execute(Change(T0 + at, self.name, state, arm))

    def switch(self, arm, disabled=True, why=""):
        self.pipeline.execute(Switch(T0, self.name, arm, disabled, why))

    def expose(self, unit, at=0, **fields):
        return self.expose_all([unit], at, **fields)[0]

    def expose_all(self, units, at=0, **fields):
        events = [json.dumps({"experiment": self.name, "unit": unit} | fields).encode() for unit in units]
        return json.loads(b"[%s]" % b",".join(self.pipeline.assign(events, T0 + at)))

    def record(self, unit, metric, at=0, **fields):
        self.record_all([{"unit": unit, "metric": metric} | fields], at)

    def record_all(self, events, at=0):
        self.pipeline.record([json.dumps(event).encode() for event in events], T0 + at)

    def advance(self, at=1_000 * WINDOW):
        self.pipeline.advance(T0 + at)
        return self.status()

    def status(self, name=None):
        return status_of(self.pipeline.table.experiments[name or self.name])

    @property
    def unmatched(self):
        return self.pipeline.table.checkpoint.unmatched


def total(status, metric):
    return sum(arm.totals[metric] for arm in status.arms)
