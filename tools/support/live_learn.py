"""assign and learn over logs in memory, with learn paced and budgeted as it is on Kafka."""

import json
import time

import numpy as np

from stream_app.engine.assign.stage import AssignStage
from stream_app.engine.learn.publishing import Budget
from stream_app.engine.learn.stage import LearnStage
from stream_app.engine.log.codec import pack
from stream_app.engine.log.records import Apply, Change
from stream_app.engine.pacing import BUSY_WATERMARK_MS
from stream_app.engine.policy_table import PolicyTable
from stream_app.engine.route.columns import exposure_columns, outcome_columns
from stream_app.engine.route.decoding import decode_exposures, decode_outcomes
from stream_app.engine.route.direct import Request, clock_watermark
from stream_app.engine.route.origins import Origins
from stream_app.model.config import build_experiment
from stream_app.model.events import Exposure, encode
from stream_app.runtime.kafka.learn_loop import tick_interval_s

SHARDS = 8
METRICS = [{"name": "purchase"}, {"name": "revenue", "kind": "sum", "range": [0, 500]}]
BUYING_SHARE = 0.15


class LiveLearn:
    def __init__(self, experiments, ended=0, window_s=10, budget=None, settings=None, attributes=None):
        """`settings` add to the design, and `attributes` gives those of a unit's number."""
        self.ticks, self.learn_cpu_s, self._attributes = 0, 0.0, attributes or (lambda unit: None)
        self.now_ms = self._next_tick_ms = 1_767_225_600_000
        self.table, self.tally_log, self.batches = PolicyTable(), [], []
        self.learn, self._assign = LearnStage(SHARDS, self.table, budget=budget or Budget()), AssignStage()
        for number in self._assign.resume(dict.fromkeys(range(SHARDS), 0)):
            self._assign.load(number, {})
        self._rng, self._units = np.random.default_rng(1), 0
        names = [f"checkout-{number}" for number in range(experiments + ended)]
        design = {
            "arms": ["control", "green", "blue"],
            "metrics": METRICS,
            "window": f"{window_s}s",
            "grace": "1s",
        } | (settings or {})
        self.names = names[:experiments]
        self.command(
            Apply(self.now_ms, [build_experiment(name, design) for name in names]),
            *(Change(self.now_ms, name, "stopped") for name in names[experiments:]),
        )

    @property
    def shards(self):
        return [each.shard for each in self._assign._shards.values()]

    def command(self, *commands):
        self.tally_log += map(pack, commands)
        self._step_learn(None)

    def tick(self):
        self._step_learn(self.now_ms)

    def run(self, seconds, rate):
        """`rate` is in events a second. A buyer sends one outcome of each metric."""
        for _ in range(seconds * 1000 // BUSY_WATERMARK_MS):
            count = self._rng.poisson(rate * BUSY_WATERMARK_MS / 1000 / (1 + 2 * BUYING_SHARE))
            units = range(self._units, self._units + count)
            self._units += count
            self.expose([(str(self._rng.choice(self.names)), unit) for unit in units])
            buyers = [unit for unit in units if self._rng.random() < BUYING_SHARE]
            self.record([(unit, "purchase", 1) for unit in buyers])
            self.record([(unit, "revenue", round(self._rng.lognormal(3.5, 0.7), 2)) for unit in buyers])
            self.now_ms += BUSY_WATERMARK_MS
            self.carry_out(clock_watermark(SHARDS, self.now_ms))
            self._step_learn(self.now_ms if self.now_ms >= self._next_tick_ms else None)

    def expose(self, exposures):
        if events := [
            encode(Exposure(name, unit, attributes=self._attributes(unit))) for name, unit in exposures
        ]:
            decoded, origins = (
                decode_exposures(events, self.table.experiments),
                Origins.direct(len(events), self.now_ms),
            )
            self.carry_out(Request(exposure_columns(decoded, origins, SHARDS)).writes)

    def record(self, outcomes):
        if events := [json.dumps({"unit": u, "metric": m, "value": v}).encode() for u, m, v in outcomes]:
            origins = Origins.direct(len(events), self.now_ms)
            self.carry_out(Request(outcome_columns(decode_outcomes(events, None), origins, SHARDS)).writes)

    def carry_out(self, writes):
        for round_ in writes.rounds:
            for shard, records in round_.shard_records.items():
                for position, data in enumerate(records, self._assign.positions[shard]):
                    self._assign.offer(shard, position, data)
            self.tally_log += round_.tally_records
            if round_.policy_rows:
                self.batches.append(round_.policy_rows)
            for key, data in round_.policy_rows:
                self.table.offer(key, data)
        writes.on_acknowledged()
        if self._assign.has_work:
            self.carry_out(self._assign.step())

    def _step_learn(self, tick_at_ms):
        while True:
            start, started_s = self.learn.position, time.process_time()
            self.carry_out(self.learn.step(enumerate(self.tally_log[start:], start), tick_at_ms))
            self.learn_cpu_s += time.process_time() - started_s
            if self.learn.prompt_bytes:
                self.ticks += 1
                self._next_tick_ms = self.now_ms + 1000 * tick_interval_s(0, self.learn.prompt_bytes)
            if self.learn.position == len(self.tally_log):
                return
            tick_at_ms = None
