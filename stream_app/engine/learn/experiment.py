"""One experiment in learn: its row, the commands that change it, and when it starts an epoch."""

from copy import deepcopy

import numpy as np
from msgspec.structs import replace

from stream_app.engine.hashing import to_tickets
from stream_app.engine.learn.commands import GUARDRAIL, change_refusal, config_refusal, switch_refusal
from stream_app.engine.learn.counting import CurrentRules, FirstRules
from stream_app.engine.learn.history import extend_history
from stream_app.engine.log.records import Change, Epoch, Sightings, Switch, Tally
from stream_app.engine.log.rows import Disabled, ExperimentRow, pack_arrays, pack_row
from stream_app.errors import FormatError
from stream_app.model import wording
from stream_app.model.config import FIRST_RULES, ExperimentConfig, with_current_rules
from stream_app.model.reasons import FINAL_STATES
from stream_app.stats.calendar_learner import CalendarLearner
from stream_app.stats.learner import Allocation

# After a stall the log has no tick for all of its backlog, which is then counted this many records at a time.
MOST_UNCOUNTED = 1_024


class RunningExperiment:
    def __init__(self, row: ExperimentRow) -> None:
        """Changes a copy of the row. Arrays are only ever replaced, so the copy shares them."""
        self.row = deepcopy(replace(row, statistics={}, arrivals={}))
        self.row.statistics, self.row.arrivals = row.statistics, row.arrivals
        self._built: FirstRules | CurrentRules | None = None
        self._uncounted: list[tuple[list[Tally], list[Sightings]]] = []
        self._arms = list(range(len(row.config.arms)))
        self._shapes = [list(range(len(row.config.metrics))), *row.config.windows().values()]
        self._commanded = False

    @classmethod
    def create(cls, config: ExperimentConfig, at_ms: int) -> "RunningExperiment":
        experiment = cls(ExperimentRow.new(config, at_ms))
        experiment._commanded = True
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

    def reconfigure(self, config: ExperimentConfig, at_ms: int) -> bool:
        row = self.row
        if config.rules < row.config.rules:  # an older release's command line sent it
            config = with_current_rules(config)
        if config == row.config or row.state in FINAL_STATES or config_refusal(row, config):
            return False
        self._rules.settle(at_ms)
        self._rules.store()
        old, is_upgrade = row.config, config.rules > row.config.rules
        if is_upgrade:
            learner = CalendarLearner(config)
            learner.take_over(self._rules.learner, row.winner, np.array(row.units, float), row.epoch, at_ms)
            row.statistics = pack_arrays(learner.state())
        row.config, row.tripped = config, {}
        self._built, self._commanded = None, True
        if isinstance(self._rules, CurrentRules) and not is_upgrade:
            self._rules.learner.follow_change(old)
        return True

    def change(self, change: Change) -> bool:
        row = self.row
        if change.state == row.state or change_refusal(row, change):
            return False
        if isinstance(self._rules, CurrentRules) and change.state in ("paused", "running"):
            learner = self._rules.learner
            (learner.pause if change.state == "paused" else learner.resume)(change.at_ms)
        row.state, self._commanded = change.state, True
        row.shipped_arm = row.config.arms.index(change.arm) if change.state == "shipped" else 0
        return True

    def switch(self, switch: Switch) -> bool:
        row = self.row
        if switch_refusal(row, switch):
            return False
        arm = row.config.arms.index(switch.arm)
        if switch.disabled == (arm in row.disabled):
            return False
        self.reconfigure(with_current_rules(row.config), switch.at_ms)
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
        metric, harm = config.metrics[index], self._rules.learner.past_guardrails()[1][index, arm]
        seen = f"about {harm:,.0%}" if 0 < harm < 100 else "far"
        why = (
            f"{metric.name} is {seen} {'higher' if metric.better == 'lower' else 'lower'} than in "
            f"{config.arms[0]}, and proven to be past its guardrail of "
            f"{wording.setting_percent(metric.guardrail or 0)}"
        )
        return Switch(at_ms, config.name, config.arms[arm], disabled=True, why=why, by=GUARDRAIL)

    def count(self, tallies: list[Tally], sightings: list[Sightings]) -> None:
        for tally in tallies:
            if tally.arms != self._arms or tally.metrics not in self._shapes:
                raise FormatError(f"a tally of {tally.experiment!r} is of other arms or metrics than it has")
        self._uncounted.append((tallies, sightings))
        if len(self._uncounted) >= MOST_UNCOUNTED:
            rules = self._rules
            if isinstance(rules, CurrentRules):
                rules.settle(rules.learner.now_ms)

    def settle(self, position: int, at_ms: int) -> Epoch | None:
        """Bring the row up to this record of the tally log. Returns the epoch that then starts, if any."""
        row, rules, epoch = self.row, self._rules, None
        row.position = position
        if rules.settle(at_ms) or self._commanded:
            if self._allocate():
                row.epoch, row.epoch_ms = row.epoch + 1, at_ms
                config = row.config if self._commanded else None
                epoch = Epoch(row.config.name, row.epoch, row.state, row.tickets, row.shipped_arm, config)
                if isinstance(rules, CurrentRules):
                    rules.learner.start_epoch(row.epoch)
            if row.winner >= 0 and row.winner_epoch is None:
                row.winner_epoch = row.epoch
            rules.store()
            extend_history(row, rules.learner, at_ms)
        self._commanded = False
        return epoch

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
        enabled = [arm not in row.disabled for arm in self._arms]
        tickets, active = to_tickets(allocation.propensities, enabled), allocation.active.tolist()
        held = Allocation(np.array(row.tickets, float), np.array(row.active), row.winner, row.winner_beaten)
        new = Allocation(
            np.array(tickets, float), allocation.active, allocation.winner, allocation.winner_beaten
        )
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
            row.tickets = tickets
        return starts
