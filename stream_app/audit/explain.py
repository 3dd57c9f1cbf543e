"""Replays the shard of one unit, and watches what the production code does with it."""

from itertools import accumulate

import msgspec
import numpy as np

from stream_app.audit.blocks import check_block, record_of
from stream_app.audit.checked_shard import CheckedShard
from stream_app.audit.findings import unbroken
from stream_app.audit.logs import Logs, Meter, Progress, no_progress
from stream_app.audit.story import Draw, OutcomeFate, Reward, Share, Story, ToldOutcome, Window
from stream_app.engine import hashing
from stream_app.engine.assign import loops, tables
from stream_app.engine.assign.attribution import Attribution, Fate, rewards_of
from stream_app.engine.assign.decisions import Decisions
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

_FATES: dict[int, OutcomeFate] = {
    Fate.COUNTED: "counted",
    Fate.LATE: "late",
    Fate.REPEATED_ID: "repeated_id",
    Fate.BEFORE_EXPOSURE: "before_exposure",
    Fate.AFTER_WINDOW: "after_window",
}
_END_OF_TIME = Watermark(NEVER_MS - 1, [InputTopic("end of time", 1, {0: NEVER_MS - 1})])


def explain(logs: Logs, experiment: str, unit: str, progress: Progress = no_progress) -> Story:
    try:
        watch = _Watch(experiment, unit, logs.cut.shards)
    except UnicodeEncodeError as error:
        raise ArmstreamError(f"{error.object!r} is not UTF-8 text") from None
    number = watch.story.shard
    end = logs.cut.shard_ends[number]
    for entry in Meter(progress, end).counting(unbroken(logs.read("shard", number), end, f"shard {number}")):
        watch.apply(entry.position, record_of(entry, number))
    return watch.finish()


class _Watch:
    def __init__(self, experiment: str, unit: str, shards: int) -> None:
        shard_of, keys = hashing.locate([unit.encode()], shards)
        self._shards, self._key, self._salt = shards, keys[0], np.uint64(hashing.name_hash(experiment))
        self.story = Story(experiment, unit, int(shard_of[0]))
        self._shard = CheckedShard(self.story.shard)
        self._slot = -1
        self._held: dict[int, ToldOutcome] = {}  # by place

    @property
    def _config(self) -> ExperimentConfig:
        return self._shard.header.configs[self._slot]

    def apply(self, position: int, record: ShardRecord) -> None:
        shard = self._shard
        if not isinstance(record, Block) or not len(rows := self._own_rows(record)):
            shard.apply(position, record, silent=True)
            return
        check_block(position, record, self.story.shard, self._shards)
        windows_before, outcomes_before = shard.windows.size, shard.outcomes.size
        decisions = shard.apply(position, record).decisions
        if isinstance(record, Outcomes):
            self._note_outcomes(position, record, rows, shard.outcomes.rows[outcomes_before:])
        elif decisions:
            self._note_decisions(record, rows, decisions, shard.windows.rows[windows_before:])

    def finish(self) -> Story:
        shard, story = self._shard, self.story
        names = [config.name for config in shard.header.configs]
        if story.experiment not in names:
            raise ArmstreamError(
                f"there is no experiment {story.experiment!r}{suggestion(story.experiment, names)}"
            )
        self._slot, story.watermark = names.index(story.experiment), shard.header.sources.watermark_ms
        ended = shard.experiments.rows["reason"][self._slot] >= loops.STOPPED
        if story.window and story.window.state == "open":
            if not ended:
                # Only the production code knows what would count, so let it close the window.
                shard.apply(shard.header.position, _END_OF_TIME)
            story.window.state = "dropped" if ended else "open"
        metrics = {metric.name for metric in self._config.metrics}
        for outcome in self._held.values():
            if outcome.metric not in metrics:
                outcome.fate = "other_metric"
            elif story.window and story.window.state == "dropped":
                outcome.fate = "dropped"
            elif not story.window:
                expired = ended or outcome.arrival < story.watermark - self._config.grace_ms
                outcome.fate = "unmatched" if expired else "waiting"
        return story

    def _own_rows(self, block: Exposures | Outcomes) -> Rows:
        own = block.rows["key"] == self._key
        if isinstance(block, Exposures):
            own &= block.rows["salt"] == self._salt
        return np.flatnonzero(own)

    def _note_decisions(self, block: Exposures, rows: Rows, decisions: Decisions, opened: Rows) -> None:
        story, starts = self.story, np.append(0, decisions.line_ends)
        for row in rows.tolist():
            if decisions.reasons[row] == loops.REPEAT:
                story.redelivered_exposures += 1
                continue
            line = decisions.lines[starts[row] : starts[row + 1]].tobytes()
            decision = msgspec.json.decode(line, type=Decision)
            story.decisions.append(decision)
            if decision.reason == "new":
                self._note_draw(decision, int(block.rows["ticket"][row]), int(decisions.variants[row]))
                closes_at = int(opened["close_at"][self._is_own(opened)][0])
                story.window = Window("open", decision.ts, decision.ts + self._config.window_ms, closes_at)
                self._shard.on_close = self._note_close

    def _note_draw(self, decision: Decision, ticket: int, variant: int) -> None:
        variants = self._shard.variants.rows
        self._slot = int(variants["experiment"][variant])
        first, arms = variant - int(variants["arm"][variant]), self._config.arms
        tickets = variants["tickets"][first : first + len(arms)].tolist()
        shares = [
            Share(arm, count / hashing.TICKETS, end - count, end - 1)
            for arm, count, end in zip(arms, tickets, accumulate(tickets), strict=True)
        ]
        self.story.draw = Draw(decision.id, decision.epoch, ticket, decision.arm, shares)

    def _note_outcomes(self, position: int, block: Outcomes, rows: Rows, held: Rows) -> None:
        arrivals = dict(held[["place", "arrival"]][held["key"] == self._key].tolist())
        metrics, ids, window = block.metrics, block.ids, self.story.window
        for row in rows.tolist():
            place, logged = (position << tables.PLACE_BITS) + row, block.rows[row]
            # Until the window's close says otherwise: what it does not meet had stopped waiting for it.
            fate: OutcomeFate = "late" if window and window.state == "closed" else "too_early"
            outcome = ToldOutcome(
                f"{self.story.shard}-{position}-{row}",
                metrics[row],
                float(logged["value"]),
                ids[row].decode() or None,
                int(logged["ts"]),
                arrivals.get(place, int(logged["arrival"])),
                fate if place in arrivals else "redelivered",
            )
            self.story.outcomes.append(outcome)
            if place in arrivals:
                self._held[place] = outcome

    def _is_own(self, windows: Rows) -> Rows:
        units = self._shard.units.rows.take(windows["unit"])
        slots = self._shard.variants.rows["experiment"][units["variant"] & tables.VARIANT_BITS]
        return (units["key"] == self._key) & (slots == self._slot)  # type: ignore[no-any-return]

    def _note_close(self, due: Rows, variants: Rows, attribution: Attribution) -> None:
        found, shard, story = np.flatnonzero(self._is_own(due)), self._shard, self.story
        if not len(found) or story.window is None:
            return
        story.window.state, shard.on_close = "closed", None
        own = attribution.unit == found[0]
        held = attribution.outcomes[own]
        # Attribution takes exact copies in any order. A reader expects the later one to be the repeat.
        copies = held[["metric", "id", "arrival", "ts", "value"]].tolist()
        by_place = sorted(zip(copies, held["place"].tolist(), strict=True))
        by_turn = sorted(zip(copies, range(len(held)), attribution.fate[own].tolist(), strict=True))
        for (_, place), (_, _, fate) in zip(by_place, by_turn, strict=True):
            self._held[place].fate = _FATES[fate]
        slots = shard.variants.rows["experiment"][variants].astype(np.int64)
        earned, metrics = rewards_of(attribution, shard.experiments.rows, slots), self._config.metrics
        story.rewards = [Reward(metric.name, 0.0, False) for metric in metrics]
        for index in np.flatnonzero(earned.unit == found[0]):
            metric = int(earned.metric[index])
            value = float(earned.values[index])
            story.rewards[metric] = Reward(metrics[metric].name, value, bool(earned.capped[index]))
