"""One experiment in learn: its row, the commands that change it, and when it starts an epoch."""

from copy import deepcopy

import msgspec
import numpy as np
from msgspec.structs import replace

from stream_app.engine.hashing import to_tickets
from stream_app.engine.learn.commands import (
    GUARDRAIL,
    SCHEDULE,
    as_it_would_be,
    change_refusal,
    config_refusal,
    superseding,
    switch_refusal,
)
from stream_app.engine.learn.counting import CurrentRules, FirstRules
from stream_app.engine.learn.history import extend_history
from stream_app.engine.learn.status import has_few_pairs, status_of
from stream_app.engine.learn.widening import widen
from stream_app.engine.log import cells
from stream_app.engine.log.codec import encode
from stream_app.engine.log.records import NEVER_MS, Change, Epoch, Sightings, Switch, Tally
from stream_app.engine.log.rows import (
    MAX_EARLIER_BYTES,
    Disabled,
    EarlierRun,
    ExperimentRow,
    pack_arrays,
    pack_row,
    tombstone_of,
)
from stream_app.errors import FormatError
from stream_app.model import wording
from stream_app.model.config import (
    FIRST_RULES,
    ExperimentConfig,
    succeeding,
    with_current_rules,
)
from stream_app.model.reasons import FINAL_STATES
from stream_app.model.segments import arms_by_segment
from stream_app.stats.calendar_learner import CalendarLearner
from stream_app.stats.learner import Allocation

# After a stall the log has no tick for all of its backlog, which is then counted this many records at a time.
MOST_UNCOUNTED = 1_024
# Within this, shards have reported the units that they drew just before a command.
LAST_REPORTS_MS = 60_000


class RunningExperiment:
    def __init__(self, row: ExperimentRow) -> None:
        """Changes a copy of the row. Arrays are only ever replaced, so the copy shares them."""
        self.row = deepcopy(replace(row, statistics={}, arrivals={}))
        self.row.statistics, self.row.arrivals = row.statistics, row.arrivals
        self._built: FirstRules | CurrentRules | None = None
        self._uncounted: list[tuple[list[Tally], list[Sightings]]] = []
        self._commanded = self._has_new_state = False

    @classmethod
    def create(cls, config: ExperimentConfig, at_ms: int) -> "RunningExperiment":
        experiment = cls(ExperimentRow.new(config, at_ms))
        experiment._commanded = experiment._has_new_state = True
        return experiment

    @property
    def _rules(self) -> FirstRules | CurrentRules:
        """Built when it is needed, so that a tick holds one large learner at a time."""
        row = self.row
        if self._built is None:
            row.statistics, row.packed = row.all_statistics(), b""
            self._built = FirstRules(row) if row.config.rules == FIRST_RULES else CurrentRules(row)
        uncounted, self._uncounted = self._uncounted, []
        for each in uncounted:
            self._built.count(*each)
        return self._built

    def put_away(self) -> bytes:
        """Returns the row that was just settled, packed."""
        packed = pack_row(self.row)
        self.row.put_away(packed)
        if self.row.packed:
            self._built = None
        return packed

    def next_run(self, config: ExperimentConfig, at_ms: int) -> "RunningExperiment":
        """Of the same name. Its epochs are numbered on from this one's."""
        old = self.row
        self._rules.settle(at_ms)
        self._rules.store()
        if isinstance(learner := self._rules.learner, CalendarLearner) and learner.race.winner != old.winner:
            old.winner = int(learner.race.winner)  # by tallies that no tick had folded
            old.winner_epoch, old.winner_beaten = old.epoch, bool(learner.race.withdrawn >= 0)
        fresh = self.create(replace(with_current_rules(config).as_written(), run=old.config.run + 1), at_ms)
        row = fresh.row
        row.epoch, row.counted_through, row.superseded = old.epoch, old.counted_through, old.superseded
        if not old.is_deleted:
            status = msgspec.json.encode(status_of(old, all_pairs=has_few_pairs(old.config)))
            row.earlier_runs = [*old.earlier_runs, EarlierRun(old.config, old.created_ms, at_ms, status)]
        while sum(len(encode(each)) for each in row.earlier_runs[:-1]) > MAX_EARLIER_BYTES:
            del row.earlier_runs[0]
        return fresh

    def deleted(self, at_ms: int) -> "RunningExperiment":
        old = self.row.config
        gone = self.next_run(tombstone_of(old), at_ms)
        gone.row.state, gone.row.is_deleted, gone.row.earlier_runs = "stopped", True, []
        gone.row.superseded = superseding(self.row.superseded, with_current_rules(old))
        return gone

    def reconfigure(self, written: ExperimentConfig, at_ms: int) -> bool:
        row = self.row
        if written.rules < row.config.rules:  # an older release's command line sent it
            written = with_current_rules(written)
        written = as_it_would_be(row, written)
        if written == row.config.as_written() or config_refusal(row, written):
            return False
        if written.rules > row.config.rules:
            self._upgrade(at_ms)
            if written == row.config:
                return True
        self._rules.settle(at_ms)
        self._rules.store()
        old, had = row.config, self._rules
        row.config, row.tripped = succeeding(old, written, row.epoch + 1), {}
        self._built, self._commanded = None, True
        if isinstance(had, CurrentRules):
            row.superseded = superseding(row.superseded, old)
            widen(row, old, had, at_ms)
        return True

    def change(self, change: Change) -> bool:
        row = self.row
        arm = row.config.arms.index(change.arm) if change.arm in row.config.arms else 0
        is_so = (change.state, arm, change.segments) == (row.state, row.shipped_arm, row.shipped_segments)
        if is_so or change_refusal(row, change):
            return False
        if isinstance(self._rules, CurrentRules) and change.state in ("paused", "running"):
            learner = self._rules.learner
            (learner.pause if change.state == "paused" else learner.resume)(change.at_ms)
        if change.state == "shipping":
            self.reconfigure(with_current_rules(row.config).as_written(), change.at_ms)
            row.shipping_ms = change.at_ms
        row.state, row.shipped_arm, row.due = change.state, arm, None
        named = (
            arms_by_segment(row.config.segments, change.arm or "", change.segments) if change.segments else []
        )
        row.shipped_segments, row.segment_arms = change.segments, list(map(row.config.arms.index, named))
        self._commanded = self._has_new_state = True
        return True

    def switch(self, switch: Switch) -> bool:
        row = self.row
        if switch_refusal(row, switch):
            return False
        arm = row.config.arms.index(switch.arm)
        if switch.disabled == (arm in row.disabled):
            return False
        self.reconfigure(with_current_rules(row.config).as_written(), switch.at_ms)
        assert isinstance(self._rules, CurrentRules)
        self._rules.settle(switch.at_ms)
        self._rules.learner.switch(arm, enabled=not switch.disabled)
        row.tripped.pop(arm, None)
        if switch.disabled:
            row.disabled[arm] = Disabled(switch.at_ms, switch.by == GUARDRAIL, switch.why)
        else:
            del row.disabled[arm]
        self._commanded = True
        return True

    def guardrail_command(self, arm: int, at_ms: int) -> Switch:
        assert isinstance(self._rules, CurrentRules)
        config, index = self.row.config, self.row.tripped[arm]
        metric, harm = config.reported[index], self._rules.learner.past_guardrails()[1][index, arm]
        seen = f"about {harm:,.0%}" if 0 < harm < 100 else "far"
        why = (
            f"{metric.name} is {seen} {'higher' if metric.better == 'lower' else 'lower'} than in "
            f"{config.arms[0]}, and proven to be past its guardrail of "
            f"{wording.setting_percent(metric.guardrail or 0)}"
        )
        return Switch(at_ms, config.name, config.arms[arm], disabled=True, why=why, by=GUARDRAIL)

    def count(self, tallies: list[Tally], sightings: list[Sightings]) -> None:
        config = self.row.config
        for tally in tallies:
            if not _fits(tally, config):
                raise FormatError(f"a tally of {tally.experiment!r} is of other arms or metrics than it has")
        self._uncounted.append(([cells.with_arms(tally, len(config.arms)) for tally in tallies], sightings))
        if len(self._uncounted) >= MOST_UNCOUNTED:
            rules = self._rules
            if isinstance(rules, CurrentRules):
                rules.settle(rules.learner.now_ms)

    def settle(self, position: int, at_ms: int) -> Epoch | None:
        """Bring the row up to this record of the tally log. Returns the epoch that then starts, if any."""
        row, rules, epoch = self.row, self._rules, None
        row.position = position
        if rules.settle(at_ms) or self._commanded:
            if row.state == "shipping":  # that arm cannot be disabled, so learn would ask for ever
                row.tripped = {a: m for a, m in row.tripped.items() if a not in row.arms_in_use()}
            if self._allocate():
                row.epoch += 1
                if row.state not in FINAL_STATES or self._has_new_state:  # it dates the end
                    row.epoch_ms = at_ms
                config = row.config if self._commanded else None
                epoch = row.current_epoch(config)
                if isinstance(rules, CurrentRules):
                    rules.learner.start_epoch(row.epoch)
            if row.winner >= 0 and row.winner_epoch is None:
                row.winner_epoch = row.epoch
            if isinstance(rules, CurrentRules):
                self._note_what_is_due(rules.learner, at_ms)
            rules.store()
            extend_history(row, rules.learner, at_ms)
        self._commanded = self._has_new_state = False
        return epoch

    def due_command(self, at_ms: int) -> Change:
        row = self.row
        assert row.due
        arm = row.config.arms[row.shipped_arm] if row.due == "shipped" else None
        return Change(at_ms, row.config.name, row.due, arm, row.shipped_segments, by=SCHEDULE)

    def _note_what_is_due(self, learner: CalendarLearner, at_ms: int) -> None:
        row, config, due_ms = self.row, self.row.config, NEVER_MS
        if row.state == "running" and config.ends_ms:
            due_ms = config.ends_ms
        elif row.state == "shipping" and not any(len(window.cohorts) for window in learner.windows):
            due_ms = row.shipping_ms + min(LAST_REPORTS_MS, max(config.windows()) + config.grace_ms)
        row.due = None if at_ms < due_ms else "paused" if row.state == "running" else "shipped"
        row.wake_ms = row.wake_ms if row.due else min(row.wake_ms, due_ms)

    def _upgrade(self, at_ms: int) -> None:
        row, config = self.row, with_current_rules(self.row.config)
        self._rules.settle(at_ms)
        self._rules.store()
        learner = CalendarLearner(config)
        learner.take_over(self._rules.learner, row.winner, np.array(row.units, float), row.epoch, at_ms)
        row.statistics, row.config, row.tripped = pack_arrays(learner.state()), config, {}
        self._built, self._commanded = None, True

    def _allocate(self) -> bool:
        """Whether there is reason for a new epoch."""
        row, learner = self.row, self._rules.learner
        is_due, may_move = False, True
        if isinstance(learner, CalendarLearner):
            is_due, may_move = learner.needs_epoch, learner.pace.may_move(learner.now_ms)
            if not may_move and learner.now_ms < learner.pace.next_move_ms and row.state not in FINAL_STATES:
                row.wake_ms = min(row.wake_ms, learner.pace.next_move_ms)
            claims = int(learner.race.winner), bool(learner.race.withdrawn >= 0)
            if not (is_due or may_move or self._commanded) and claims == (row.winner, row.winner_beaten):
                return False
        allocation = learner.allocate()
        enabled = [arm not in row.disabled for arm in range(len(row.config.arms))]
        tickets, active = to_tickets(allocation.propensities, enabled), allocation.active.tolist()
        by_segment = (
            [] if allocation.by_segment is None else [to_tickets(x, enabled) for x in allocation.by_segment]
        )
        held = _in_tickets(row.tickets, row.segment_tickets, row.active, row.winner)
        new = _in_tickets(tickets, by_segment, active, allocation.winner)
        starts = self._commanded or (
            row.state not in FINAL_STATES
            and bool(new.calls_for_an_epoch(held, is_due=is_due, may_move=may_move))
        )
        if allocation.winner != row.winner:
            row.winner_epoch = None
        row.winner, row.winner_beaten = allocation.winner, allocation.winner_beaten
        if starts or row.state in FINAL_STATES:
            row.active = active
        if starts:
            row.tickets, row.segment_tickets = tickets, by_segment
        return starts


def _in_tickets(
    tickets: list[int], by_segment: list[list[int]], active: list[bool], winner: int
) -> Allocation:
    own = np.array(by_segment, float) if by_segment else None
    return Allocation(np.array(tickets, float), np.array(active), winner, False, own)


def _fits(tally: Tally, config: ExperimentConfig) -> bool:
    """Its shard may not yet know of the last arms and metrics."""
    arms, shapes = len(tally.arms), [list(range(len(config.metrics))), *config.windows().values()]
    is_whole = tally.metrics in shapes or (
        bool(tally.metrics and config.first_epochs)
        and any(tally.metrics == ids[: len(tally.metrics)] for ids in shapes)
    )
    return (
        is_whole
        and (max(tally.detail.segments) < config.segment_count if tally.detail else not config.segments)
        and tally.arms == list(range(arms))
        and (config.first_arms or len(config.arms)) <= arms <= len(config.arms)
    )
