"""The engine's own stages over logs in memory, with one shard that lags."""

from collections import deque

import msgspec
import numpy as np

from stream_app.engine.assign.stage import AssignStage
from stream_app.engine.learn.stage import LearnStage
from stream_app.engine.learn.status import status_of
from stream_app.engine.log.codec import pack
from stream_app.engine.log.records import Apply
from stream_app.engine.policy_table import PolicyTable
from stream_app.engine.route.columns import exposure_columns, outcome_columns
from stream_app.engine.route.decoding import decode_exposures, decode_outcomes
from stream_app.engine.route.direct import Request, clock_watermark
from stream_app.engine.route.origins import Origins

SHARDS = 8
_LAGGING = 3


class _Decision(msgspec.Struct):
    arm: str


_read_decisions = msgspec.json.Decoder(list[_Decision]).decode


class LaggingEngine:
    """One experiment, whose arms are named by their numbers.

    A shard is a pure function of its log. So to learn, a shard that reads its log late is the same as one
    whose output is held back, and only this way do its users get their arms in time to convert.
    """

    def __init__(self, config, now_ms, lag_ms):
        self._name, self._now_ms, self._lag_ms = config.name, now_ms, lag_ms
        self._table = PolicyTable({})
        self._learn, self._tally_log, self._held = LearnStage(SHARDS, self._table), deque(), deque()
        self._prompt, self._lagging = AssignStage(), AssignStage()
        for stage, shards in ((self._prompt, set(range(SHARDS)) - {_LAGGING}), (self._lagging, {_LAGGING})):
            for number in stage.resume(dict.fromkeys(shards, 0)):
                stage.load(number, {})
        self._tally_log.append(pack(Apply(now_ms, [config])))
        self.advance(now_ms)

    def assign(self, units):
        events = [b'{"experiment":"%s","unit":%d}' % (self._name.encode(), unit) for unit in units]
        decoded = decode_exposures(events, self._table.experiments)
        request = Request(exposure_columns(decoded, Origins.direct(len(events), self._now_ms), SHARDS))
        self._carry_out(request.writes, request)
        decisions = _read_decisions(b"[%s]" % b",".join(request.decisions))
        return np.array([int(decision.arm) for decision in decisions], dtype=int)

    def record(self, units, metric):
        events = [b'{"unit":%d,"metric":"%s"}' % (unit, metric.encode()) for unit in units]
        origins = Origins.direct(len(events), self._now_ms)
        self._carry_out(Request(outcome_columns(decode_outcomes(events, None), origins, SHARDS)).writes)

    def advance(self, now_ms):
        self._now_ms = now_ms
        self._carry_out(clock_watermark(SHARDS, now_ms))
        while self._held and self._held[0][0] <= now_ms:
            self._tally_log.append(self._held.popleft()[1])
        while self._tally_log:
            records, self._tally_log = list(enumerate(self._tally_log, self._learn.position)), deque()
            self._carry_out(self._learn.step(records, now_ms))

    def status(self):
        return status_of(self._table.experiments[self._name])

    def _carry_out(self, writes, request=None, *, lags=False):
        for round_ in writes.rounds:
            for shard, records in round_.shard_records.items():
                stage = self._lagging if shard == _LAGGING else self._prompt
                for data in records:
                    stage.offer(shard, stage.positions[shard], data)
            for blocks in round_.decisions.values():
                for decisions in blocks:
                    request.answer(decisions.block.reply_to, decisions.lines.tobytes())
            if lags:
                self._held += [(self._now_ms + self._lag_ms, data) for data in round_.tally_records]
            else:
                self._tally_log += round_.tally_records
            for key, data in round_.policy_rows:
                self._table.offer(key, data)
        writes.on_acknowledged()
        for stage in (self._prompt, self._lagging):
            if stage.has_work:
                self._carry_out(stage.step(), request, lags=stage is self._lagging)
