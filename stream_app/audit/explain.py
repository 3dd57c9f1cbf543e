"""Replays the shard of one unit, and watches what the production code does with it."""

from itertools import accumulate
from typing import Literal

import msgspec
import numpy as np

from stream_app.audit.blocks import check_block, record_of, taking
from stream_app.audit.causes import cause_of, segment_cause_of
from stream_app.audit.findings import unbroken
from stream_app.audit.forgotten import Forgotten
from stream_app.audit.logs import Logs, Meter, Progress, no_progress
from stream_app.audit.runs import run_of
from stream_app.audit.starting import first_state
from stream_app.audit.story import Draw, Lengthening, OutcomeFate, Reward, Share, Story, ToldOutcome, Window
from stream_app.engine import hashing, uuids
from stream_app.engine.assign.decisions import REPEAT, Decisions
from stream_app.engine.assign.inspection import InspectedShard
from stream_app.engine.assign.trace import FATES, Closed
from stream_app.engine.keys import draw_tickets, locate
from stream_app.engine.log.records import ONLY_FOR, Block, Erasure, Exposures, Outcomes, Rows, ShardRecord
from stream_app.errors import ArmstreamError
from stream_app.model.config import ExperimentConfig, suggestion
from stream_app.model.events import Decision
from stream_app.model.segments import each_of


def explain(
    logs: Logs, experiment: str, unit: str, progress: Progress = no_progress, run: int | None = None
) -> Story:
    """With no `run`, of the latest."""
    try:
        spellings, _ = [each.decode() for each in uuids.spellings(unit.encode())], experiment.encode()
    except UnicodeEncodeError as error:
        raise ArmstreamError(f"{error.object!r} is not UTF-8 text") from None
    # Only an experiment that does not fold UUIDs can have met one in another spelling.
    stories = {}
    for spelt in dict.fromkeys([unit, *spellings]):
        stories[spelt] = story = _follow(_Watch(experiment, spelt, logs, run), logs, progress)
        if story.draw or story.decisions:
            return story
    return stories[spellings[0]]


def _follow(watch: "_Watch", logs: Logs, progress: Progress) -> Story:
    number = watch.story.shard
    positions = logs.extent.shard_positions(number)
    entries = unbroken(logs.read("shard", number), positions, f"shard {number}")
    for entry in Meter(progress, len(positions)).counting(entries):
        watch.apply(entry.position, record_of(entry, number))
    return watch.finish()


class _Watch:
    """It passes over the rows that a `Forget` covers, so a forgotten unit's story is that of a stranger."""

    def __init__(self, experiment: str, unit: str, logs: Logs, run: int | None) -> None:
        shards, savepoint = logs.extent.shards, logs.extent.savepoint
        shard_of, keys = locate([unit.encode()], shards)
        self._shards, self._key, self._salt = shards, keys[0], np.uint64(hashing.name_hash(experiment))
        self.story = Story(
            experiment, unit, int(shard_of[0]), logs_start=savepoint.at_ms if savepoint else None
        )
        self._forgotten = Forgotten.read(logs.extent.savepoint, logs.read("tally"))
        self._coverage = self._forgotten.in_shard(self.story.shard)
        self._shard = InspectedShard(*first_state(logs, self.story.shard))
        self._wanted_run, self._known_slots = run, 0
        # The slots of the run that is told, and of the one that answers exposures now.
        self._experiment = self._answering = self._serial = -1
        self._held: dict[tuple[int, int], ToldOutcome] = {}  # by position and row
        self._exact: set[tuple[int, int]] = set()  # those with exact arrivals
        self._rewards: dict[int, Reward] = {}  # by metric id
        self._passed_over_exposure = False
        self._note_runs()
        if not self._coverage.awaits_erasure(int(self._key)):
            self._recall_unit()
            self._recall_outcomes()

    @property
    def _config(self) -> ExperimentConfig:
        return self._shard.configs[self._experiment]

    @property
    def _is_in_its_run(self) -> bool:
        return self._experiment >= 0 and run_of(self._shard.configs[self._answering]) == self.story.run

    def apply(self, position: int, record: ShardRecord) -> None:
        if isinstance(record, Erasure):
            self._coverage.pass_(record)
        rows = self._own_rows(record) if isinstance(record, Block) else []
        if rows and isinstance(record, Block):
            check_block(position, record, self.story.shard, self._shards, self._forgotten)
        with taking(position, self.story.shard):
            output, trace = self._shard.trace(position, record, silent=not rows)
        for closed in trace.closed:
            self._note_close(closed)
        for windows in trace.dropped:
            self._note_limits(windows)
        self._note_runs()
        if rows and output.decisions and self._is_in_its_run:
            self._note_decisions(rows, output.decisions, trace.enrolled)
        if rows and self._passed_over_exposure and not self.story.draw:
            # That one was still on its way at the erasure, and drew the unit that has now come back.
            self._passed_over_exposure = False
            self._recall_unit()
        if rows and isinstance(record, Outcomes):
            self._note_outcomes(position, record, rows, trace.held)

    def finish(self) -> Story:
        shard, story = self._shard, self.story
        names = [config.name for config in shard.configs]
        if not story.runs:
            raise ArmstreamError(
                f"there is no experiment {story.experiment!r}{suggestion(story.experiment, names)}"
            )
        if self._experiment < 0:
            runs = ", ".join(map(str, story.runs))
            raise ArmstreamError(f"{story.experiment!r} has no run {self._wanted_run}; it has {runs}")
        story.watermark, story.is_set_aside = shard.watermark_ms, self._experiment != self._answering
        story.is_external = self._config.is_external
        ended = shard.has_ended(self._experiment)
        waits_from_ms = {exact: shard.waits_from_ms(self._experiment, exact) for exact in (False, True)}
        still_open = [window for window in story.windows if window.state == "open"]
        # Only the production code knows what would count, so let it close the windows.
        for closed in shard.close_everything() if still_open and not ended else ():
            self._note_close(closed)
        for window in still_open:
            window.state = "dropped" if ended else "open"
        metrics = {metric.name for metric in self._config.metrics}
        if story.draw:
            story.later_metrics = [
                m.name for id_, m in enumerate(self._config.metrics) if not self._counts(id_)
            ]
        for place, outcome in self._held.items():
            own = story.window_of(outcome.metric)
            if outcome.metric not in metrics:
                outcome.fate = "other_metric"
            elif outcome.metric in story.later_metrics:
                outcome.fate = "metric_added_later"
            elif own is None:
                expired = outcome.arrival < waits_from_ms[place in self._exact]
                outcome.fate = "unmatched" if expired else "waiting"
            elif own.state == "dropped":
                outcome.fate = "dropped"
        story.outcomes = [each for each in story.outcomes if each.place or each.fate != "other_metric"]
        story.rewards = [reward for _, reward in sorted(self._rewards.items())]
        return story

    def _note_runs(self) -> None:
        configs, story = self._shard.configs, self.story
        for slot in range(self._known_slots, len(configs)):
            if configs[slot].name != story.experiment:
                continue
            self._answering, run = slot, run_of(configs[slot])
            if run not in story.runs:
                story.runs.append(run)
                if self._wanted_run in (None, run):
                    self._begin_run(slot, run)
        self._known_slots = len(configs)

    def _begin_run(self, slot: int, run: int) -> None:
        """Outcomes stay, since one that came just before a restart may count after it."""
        old, self._experiment, self._serial, self._rewards = self.story, slot, -1, {}
        self.story = Story(
            old.experiment,
            old.unit,
            old.shard,
            run,
            old.runs,
            logs_start=old.logs_start,
            outcomes=old.outcomes,
        )
        for outcome in self._held.values():
            outcome.fate = "too_early"

    def _counts(self, metric: int) -> bool:
        """Whether the metric was there when the unit was drawn."""
        assert self.story.draw
        return self._config.first_epoch_of(metric) <= self.story.draw.epoch

    def _own_rows(self, block: Exposures | Outcomes) -> list[int]:
        own = block.rows["key"] == self._key
        if isinstance(block, Exposures):
            own &= block.rows["salt"] == self._salt
        if not len(rows := np.flatnonzero(own)):
            return []
        covered = self._coverage.covers(block.rows[rows])
        self._passed_over_exposure |= isinstance(block, Exposures) and bool(covered.any())
        return list(map(int, rows[~covered]))

    def _recall_unit(self, decision: str | None = None, windows: Rows | None = None) -> None:
        """From the shard's state, which is all that is left of a draw before a savepoint."""
        shard = self._shard
        for unit in shard.kept_units(int(self._key)):
            if unit["experiment"] == self._experiment:
                self._serial = int(unit["serial"])
                self._note_draw(decision, unit)
                windows = shard.open_units() if windows is None else windows
                still_open = windows[windows["serial"] == self._serial]
                self._note_attributes(unit, still_open)
                self._note_windows(still_open, int(unit["ts"]))

    def _recall_outcomes(self) -> None:
        """What a window that had closed made of them is gone with it."""
        names = self._shard.metric_names()
        for kept in self._shard.kept_outcomes(int(self._key)):
            metric, only_for = names.get(int(kept["metric"]), ("", None))
            place, window = (int(kept["position"]), int(kept["row"])), self.story.window_of(metric)
            if only_for not in ("", self.story.experiment) or (window and window.state == "closed"):
                continue
            value, ts, arrival = kept[["value", "ts", "arrival"]].tolist()
            self._held[place] = ToldOutcome(None, metric, value, None, ts, arrival, "too_early")
            self.story.outcomes.append(self._held[place])
            if kept["exact_arrival"]:
                self._exact.add(place)

    def _note_decisions(self, rows: list[int], decisions: Decisions, enrolled: Rows) -> None:
        story, starts = self.story, np.append(0, decisions.line_ends)
        for row in rows:
            if decisions.reasons[row] == REPEAT:
                story.redelivered_exposures += 1
                continue
            decision = msgspec.json.decode(
                decisions.lines[starts[row] : starts[row + 1]].tobytes(), type=Decision
            )
            story.decisions.append(decision)
            self._note_causes(decision, decisions.block, row)
            if decision.reason == "new":
                self._recall_unit(decision.id, enrolled)
            elif story.draw and self._config.is_external and self._answering == self._experiment:
                shown = (
                    self._config.arms[decisions.block.arms[row] - 1]
                    if decision.reason == "sticky"
                    else decision.arm
                )
                if shown not in (story.draw.arm, *story.draw.other_arms):
                    story.draw.other_arms.append(shown)

    def _note_causes(self, decision: Decision, block: Exposures, row: int) -> None:
        shard, slot, draw = self._shard, self._answering, self.story.draw
        flags = int(block.flags[row]) if block.packed_flags else 0
        segment = each_of(shard.configs[slot].segments)[shard.segment_of_row(slot, block, row)]
        causes = (
            cause_of(decision, shard, slot, int(self._key), flags),
            segment_cause_of(decision, shard, slot, segment, draw.segment if draw else None),
        )
        self.story.causes += filter(None, causes)

    def _note_attributes(self, unit: Rows, still_open: Rows) -> None:
        """A closed unit keeps none, but its tickets may tell its segment."""
        config, draw = self._config, self.story.draw
        assert draw
        segments, draw.is_personalised = each_of(config.segments), config.personalise
        if config.personalise:
            draw.segment = segments[self._shard.personal_segment(unit)]
        elif config.segments:
            draw.segment = segments[still_open["segment"][0]] if len(still_open) else {}
        for own in still_open[:1]:
            kept = zip(own["covariate_of"][: own["covariate_count"]], own["covariates"], strict=False)
            # By way of text, so that 19.99 in single precision is told as 19.99.
            draw.covariates = {config.metrics[id_].name: float(str(value)) for id_, value in kept}

    def _note_windows(self, still_open: Rows, rough_ts: int) -> None:
        config, windows = self._config, []
        start_ts = int(still_open["ts"][0]) if len(still_open) else rough_ts or None
        for window_ms, ids in config.windows().items():
            if not (names := [config.metrics[id_].name for id_ in ids if self._counts(id_)]):
                continue
            state: Literal["open", "closed"] = "open" if window_ms in still_open["window_ms"] else "closed"
            windows.append(Window(state, start_ts, start_ts and start_ts + window_ms, None, 0, names))
        self.story.window, *self.story.other_windows = windows
        self._note_limits(still_open)

    def _note_limits(self, windows: Rows) -> None:
        """They may be put off until a window closes."""
        for own in windows[(windows["serial"] == self._serial) & ~windows["is_empty"]]:
            window = self._window_of_length(int(own["window_ms"]))
            window.start_ts, window.end_ts = int(own["ts"]), int(own["ts"] + own["window_ms"])
            window.closes_at, window.skew_ms = int(own["on_time_until"]), int(own["skew_ms"])
            if own["close_at"] > own["on_time_until"]:
                decided_from, *rest = own[
                    ["decided_from", "delay_ms", "retried_ms", "undated_ms", "close_at"]
                ].tolist()
                window.lengthened = Lengthening(decided_from if own["delay_ms"] else None, *rest)

    def _window_of_length(self, window_ms: int) -> Window:
        name = self._config.metrics[self._config.windows()[window_ms][0]].name
        return next(window for window in self.story.windows if name in window.metrics)

    def _note_draw(self, decision: str | None, unit: Rows) -> None:
        if self._config.is_external:
            arm, propensity = self._config.arms[unit["arm"]], int(unit["tickets"]) / hashing.TICKETS
            self.story.draw = Draw(decision, int(unit["epoch"]), None, arm, propensity, [])
            return
        tickets = self._shard.tickets_beside(unit)
        shares = [
            Share(arm, count / hashing.TICKETS, end - count, end - 1)
            for arm, count, end in zip(self._config.arms, tickets, accumulate(tickets), strict=True)
        ]
        (ticket,), own = (
            draw_tickets([self.story.unit.encode()], [int(self._salt)]),
            shares[unit["arm"]],
        )
        if self._config.run:
            ticket = self._shard.ticket_in_later_run(self._experiment, int(self._key))
        self.story.draw = Draw(decision, int(unit["epoch"]), int(ticket), own.arm, own.propensity, shares)

    def _note_outcomes(self, position: int, block: Outcomes, rows: list[int], held: Rows) -> None:
        arrivals = dict(held[["row", "arrival"]].tolist())
        times = dict(zip(arrivals, self._shard.times_of_held(len(held)).tolist(), strict=True))
        _, ids, metrics = (column.split() for column in block.texts)
        if block.exact_arrivals:
            self._exact.update((position, row) for row in rows)
        for row in rows:
            metric, _, only_for = metrics[row].decode().partition(ONLY_FOR)
            logged, window = block.rows[row], self.story.window_of(metric)
            # Until the window's close says otherwise: what it does not meet had stopped waiting for it.
            fate: OutcomeFate = "late" if window and window.state == "closed" else "too_early"
            outcome = ToldOutcome(
                f"{self.story.shard}-{position}-{row}",
                metric,
                float(logged["value"]),
                ids[row].decode() or None,
                times.get(row, int(logged["ts"])),
                arrivals.get(row, int(logged["arrival"])),
                fate if row in arrivals else "redelivered",
            )
            self.story.outcomes.append(outcome)
            if only_for not in ("", self.story.experiment):
                outcome.fate = "other_experiment"
            elif row in arrivals:
                self._held[position, row] = outcome

    def _note_close(self, closed: Closed) -> None:
        for found in np.flatnonzero((closed.units["serial"] == self._serial) & ~closed.units["is_empty"]):
            metrics, window_ms = self._config.metrics, int(closed.units["window_ms"][found])
            self._window_of_length(window_ms).state = "closed"
            self._note_limits(closed.units[found : found + 1])
            met = closed.outcomes[closed.outcomes["unit"] == found]
            for position, row, fate in met[["position", "row", "fate"]].tolist():
                if outcome := self._held.get((position, row)):
                    outcome.fate = FATES[fate]
            for id_ in filter(self._counts, self._config.windows()[window_ms]):
                self._rewards[id_] = Reward(metrics[id_].name, 0.0, False)
            for _, id_, value, capped in closed.rewards[closed.rewards["unit"] == found].tolist():
                self._rewards[id_] = Reward(metrics[id_].name, value, capped)
