"""One shard with no learn behind it: a test writes its epochs, and reads its tallies."""

import json
from collections import Counter

from msgspec.structs import replace

from stream_app.engine.assign.snapshots import DurableShard
from stream_app.engine.hashing import TICKETS
from stream_app.engine.log import cells
from stream_app.engine.log.codec import pack
from stream_app.engine.log.records import DIRECT_INPUT, NEVER_MS, Epoch, Epochs, InputTopic, Watermark
from stream_app.engine.route.blocks import split_into_blocks
from stream_app.engine.route.columns import exposure_columns, outcome_columns
from stream_app.engine.route.decoding import decode_exposures, decode_outcomes
from stream_app.engine.route.origins import Origins
from stream_app.engine.route.spans import Spans
from stream_app.model.config import FIRST_RULES
from tools.support.rig import T0, design

COUNTERS = ("counted", "late", "early", "just_after")


def under_first_rules(config):
    return replace(config, rules=FIRST_RULES, skew_ms=0, cycle_ms=0, tolerance=0.0)


class LoneShard:
    """`at` is an arrival time, in ms after T0. With no configs it runs one experiment, "shop"."""

    def __init__(self, *configs):
        self.durable, self.configs, self.records, self.log = DurableShard(0, {}), {}, [], []
        self._epochs, self._stored = Counter(), {}
        for config in configs or [design()]:
            self.start_epoch(config)
        self.name = next(iter(self.configs))

    def start_epoch(self, config=None, tickets=None, state="running"):
        design = self.configs[config.name if config else self.name] = config or self.configs[self.name]
        share = TICKETS // len(design.arms)
        tickets = tickets or [TICKETS - share * (len(design.arms) - 1)] + [share] * (len(design.arms) - 1)
        epoch = Epoch(design.name, self._epochs[design.name], state, tickets, 0, config)
        self._epochs[design.name] += 1
        self.take(Epochs(len(self.log), 1, [epoch]))

    def take(self, record):
        self.log.append(pack(record))
        output = self.durable.apply(self.log[-1])
        self.records += output.tallies
        return output

    def expose(self, units, at=0, *, may_lag=False, **fields):
        events = [{"experiment": self.name, "unit": unit} | fields for unit in units]
        columns = exposure_columns(
            decode_exposures(Spans.encoding(events), None), Origins.direct(len(events), T0 + at), 1
        )
        blocks = split_into_blocks([columns], [DIRECT_INPUT], may_lag=may_lag)
        outputs = [self.take(each.block) for each in blocks]
        self.lines = b"".join(output.decisions.lines.tobytes() for output in outputs)
        return list(map(json.loads, self.lines.splitlines()))

    def record(self, unit, metric, at=0, **fields):
        self.record_all([{"unit": unit, "metric": metric} | fields], at)

    def record_all(self, events, at=0, exact=True, by_http=True):
        origins = Origins.direct(len(events), T0 + at)
        origins.exact, origins.rows["timed_by_worker"] = exact, by_http
        columns = outcome_columns(decode_outcomes(Spans.encoding(events), None), origins, 1)
        for each in split_into_blocks([columns], [DIRECT_INPUT]):
            self.take(each.block)

    def advance(self, at=10**9, published=NEVER_MS):
        return self.take(Watermark(T0 + at, [InputTopic("clock", 1, {0: T0 + at})], published)).tallies

    def restart(self):
        """From a snapshot."""
        for round_ in self.durable.snapshot().rounds:
            self._stored.update(round_.snapshot_parts[0])
        self.durable = DurableShard(0, {key: data for key, data in self._stored.items() if data is not None})
        assert self.durable.position == len(self.log)

    def sightings(self, name=None):
        return [s for record in self.records for s in record.sightings if s.experiment == (name or self.name)]

    def tallies(self, column):
        """Those that count in this column."""
        every = (tally for record in self.records for tally in record.tallies)
        return [tally for tally in every if cells.cells_of(tally)[:, column].any()]

    def so_far(self, metric, column="sum", name=None):
        """Over all arms, in the metric's own units."""
        scale = self.configs[name or self.name].metrics[metric].steps_per_unit * cells.PARTS_OF_A_STEP
        total = sum(s.rows[column][s.rows["metric"] == metric].sum() for s in self.sightings(name))
        return total / scale ** (2 if column == "squares" else 1)

    def closed_total(self, metric):
        closed = (t for t in self.tallies(cells.CLOSED) if t.experiment == self.name and metric in t.metrics)
        steps = sum(cells.sums_of(cells.cells_of(t))[:, t.metrics.index(metric)].sum() for t in closed)
        return steps / self.configs[self.name].metrics[metric].steps_per_unit

    def counters(self):
        return +Counter({name: sum(int(s.rows[name].sum()) for s in self.sightings()) for name in COUNTERS})
