"""Replays the shard of one unit, and watches what the production code does with it."""

from itertools import accumulate

import msgspec
import numpy as np

from stream_app.audit.blocks import check_block, record_of, taking
from stream_app.audit.findings import unbroken
from stream_app.audit.logs import Logs, Meter, Progress, no_progress
from stream_app.audit.starting import first_state
from stream_app.audit.story import Draw, OutcomeFate, Reward, Share, Story, ToldOutcome, Window
from stream_app.engine import hashing
from stream_app.engine.assign.decisions import REPEAT, Decisions
from stream_app.engine.assign.trace import FATES, Closed, Trace, TracedShard
from stream_app.engine.log.records import (
    NEVER_MS,
    Block,
    Exposures,
    InputTopic,
    Outcomes,
    Rows,
    ShardRecord,
    Watermark,
)
from stream_app.errors import ArmstreamError
from stream_app.model.config import ExperimentConfig, suggestion
from stream_app.model.events import Decision

_END_OF_TIME = Watermark(NEVER_MS - 1, [InputTopic("end of time", 1, {0: NEVER_MS - 1})])


def explain(logs: Logs, experiment: str, unit: str, progress: Progress = no_progress) -> Story:
    try:
        watch = _Watch(experiment, unit, logs)
    except UnicodeEncodeError as error:
        raise ArmstreamError(f"{error.object!r} is not UTF-8 text") from None
    number = watch.story.shard
    positions = logs.extent.shard_positions(number)
    entries = unbroken(logs.read("shard", number), positions, f"shard {number}")
    for entry in Meter(progress, len(positions)).counting(entries):
        watch.apply(entry.position, record_of(entry, number))
    return watch.finish(positions.stop)


class _Watch:
    def __init__(self, experiment: str, unit: str, logs: Logs) -> None:
        shards = logs.extent.shards
        shard_of, keys = hashing.locate([unit.encode()], shards)
        self._shards, self._key, self._salt = shards, keys[0], np.uint64(hashing.name_hash(experiment))
        self.story = Story(experiment, unit, int(shard_of[0]))
        self._shard = TracedShard(*first_state(logs, self.story.shard))
        self._experiment = self._serial = -1
        self._held: dict[tuple[int, int], ToldOutcome] = {}  # by position and row
        self._exact_blocks: set[int] = set()  # the positions of those with exact arrivals
        self._rewards: dict[int, Reward] = {}  # by metric id

    @property
    def _config(self) -> ExperimentConfig:
        return self._shard.configs[self._experiment]

    def apply(self, position: int, record: ShardRecord) -> None:
        rows = self._own_rows(record) if isinstance(record, Block) else []
        if rows and isinstance(record, Block):
            check_block(position, record, self.story.shard, self._shards)
        with taking(position, self.story.shard):
            output, trace = self._shard.trace(position, record, silent=not rows)
        for closed in trace.closed:
            self._note_close(closed)
        if rows and isinstance(record, Outcomes):
            self._note_outcomes(position, record, rows, trace.held)
        elif output.decisions:
            self._note_decisions(rows, output.decisions, trace)

    def finish(self, end: int) -> Story:
        shard, story = self._shard, self.story
        names = [config.name for config in shard.configs]
        if story.experiment not in names:
            raise ArmstreamError(
                f"there is no experiment {story.experiment!r}{suggestion(story.experiment, names)}"
            )
        self._experiment, story.watermark = names.index(story.experiment), shard.watermark_ms
        ended = shard.has_ended(self._experiment)
        still_open = [window for window in story.windows if window.state == "open"]
        if still_open and not ended:
            # Only the production code knows what would count, so let it close the windows.
            self.apply(end, _END_OF_TIME)
        for window in still_open:
            window.state = "dropped" if ended else "open"
        config, metrics = self._config, {metric.name for metric in self._config.metrics}
        for place, outcome in self._held.items():
            own = story.window_of(outcome.metric)
            if outcome.metric not in metrics:
                outcome.fate = "other_metric"
            elif own is None:
                patience_ms = max(config.grace_ms, 0 if place[0] in self._exact_blocks else config.skew_ms)
                expired = ended or outcome.arrival < story.watermark - patience_ms
                outcome.fate = "unmatched" if expired else "waiting"
            elif own.state == "dropped":
                outcome.fate = "dropped"
        story.rewards = [reward for _, reward in sorted(self._rewards.items())]
        return story

    def _own_rows(self, block: Exposures | Outcomes) -> list[int]:
        own = block.rows["key"] == self._key
        if isinstance(block, Exposures):
            own &= block.rows["salt"] == self._salt
        return list(map(int, np.flatnonzero(own)))

    def _note_decisions(self, rows: list[int], decisions: Decisions, trace: Trace) -> None:
        story, starts = self.story, np.append(0, decisions.line_ends)
        for row in rows:
            if decisions.reasons[row] == REPEAT:
                story.redelivered_exposures += 1
                continue
            decision = msgspec.json.decode(
                decisions.lines[starts[row] : starts[row + 1]].tobytes(), type=Decision
            )
            story.decisions.append(decision)
            if decision.reason == "new":
                self._experiment, enrolled = int(trace.draws["experiment"][row]), trace.enrolled
                self._note_windows(
                    enrolled[(enrolled["key"] == self._key) & (enrolled["experiment"] == self._experiment)]
                )
                self._note_draw(decision, int(decisions.block.rows["ticket"][row]))

    def _note_windows(self, opened: Rows) -> None:
        config, windows = self._config, []
        for window_ms, ids in config.windows().items():
            (own,) = opened[opened["window_ms"] == window_ms][
                ["serial", "ts", "close_at", "skew_ms"]
            ].tolist()
            self._serial, ts, closes_at, skew_ms = own
            names = [config.metrics[id_].name for id_ in ids]
            windows.append(Window("open", ts, ts + window_ms, closes_at, skew_ms, names))
        self.story.window, *self.story.other_windows = windows

    def _note_draw(self, decision: Decision, ticket: int) -> None:
        tickets = self._shard.tickets(self._experiment)
        shares = [
            Share(arm, count / hashing.TICKETS, end - count, end - 1)
            for arm, count, end in zip(self._config.arms, tickets, accumulate(tickets), strict=True)
        ]
        self.story.draw = Draw(decision.id, decision.epoch, ticket, decision.arm, shares)

    def _note_outcomes(self, position: int, block: Outcomes, rows: list[int], held: Rows) -> None:
        arrivals = dict(held[["row", "arrival"]].tolist())
        _, ids, metrics = (column.split() for column in block.texts)
        if block.exact_arrivals:
            self._exact_blocks.add(position)
        for row in rows:
            logged, window = block.rows[row], self.story.window_of(metrics[row].decode())
            # Until the window's close says otherwise: what it does not meet had stopped waiting for it.
            fate: OutcomeFate = "late" if window and window.state == "closed" else "too_early"
            outcome = ToldOutcome(
                f"{self.story.shard}-{position}-{row}",
                metrics[row].decode(),
                float(logged["value"]),
                ids[row].decode() or None,
                int(logged["ts"]),
                arrivals.get(row, int(logged["arrival"])),
                fate if row in arrivals else "redelivered",
            )
            self.story.outcomes.append(outcome)
            if row in arrivals:
                self._held[position, row] = outcome

    def _note_close(self, closed: Closed) -> None:
        for found in np.flatnonzero(closed.units["serial"] == self._serial):
            metrics, window_ms = self._config.metrics, int(closed.units["window_ms"][found])
            (window,) = (each for each in self.story.windows if each.end_ts - each.start_ts == window_ms)
            window.state = "closed"
            for position, row, _, fate, _ in closed.outcomes[closed.outcomes["unit"] == found].tolist():
                self._held[position, row].fate = FATES[fate]
            for id_ in self._config.windows()[window_ms]:
                self._rewards[id_] = Reward(metrics[id_].name, 0.0, False)
            for _, id_, value, capped in closed.rewards[closed.rewards["unit"] == found].tolist():
                self._rewards[id_] = Reward(metrics[id_].name, value, capped)
