"""One shard's units. Its output is a pure function of its log."""

from dataclasses import dataclass, field

import numpy as np

from stream_app.engine.assign import inputs, loops, tables, tallying
from stream_app.engine.assign.attribution import Attribution, Fate, Rewards, attribute, rewards_of
from stream_app.engine.assign.decisions import NEW, PAUSED, SHIPPED, STOPPED, Decisions, Labels, render
from stream_app.engine.hashing import TICKETS, name_hash
from stream_app.engine.log.records import (
    NEVER_MS,
    Epoch,
    Epochs,
    Exposures,
    Outcomes,
    Rows,
    ShardRecord,
    Tallies,
    Tally,
    Watermark,
)
from stream_app.engine.log.snapshots import ShardHeader
from stream_app.engine.texts import Integers
from stream_app.errors import FormatError
from stream_app.model.config import MAX_ARMS, ExperimentConfig, frozen_field_changed
from stream_app.model.reasons import FINAL_STATES

MAX_CLOSED_AT_ONCE = 131_072
MIN_SWEEP_ROWS = 4_096
UNCOUNTED = {"late": [Fate.LATE], "outside_window": [Fate.BEFORE_EXPOSURE, Fate.AFTER_WINDOW]}
REASON_OF_STATE = {"running": NEW, "paused": PAUSED, "stopped": STOPPED, "shipped": SHIPPED}


@dataclass(slots=True)
class Output:
    decisions: Decisions | None = None
    tallies: list[Tallies] = field(default_factory=list)


class Shard:
    def __init__(self, header: ShardHeader, stored: dict[str, Rows] | None = None) -> None:
        """Takes the `stored` tables out of their dict, so that each is freed once it is copied."""
        self.header = header
        self.experiments = tables.Table(tables.EXPERIMENT)
        self.epoch_arms = tables.Table(tables.EPOCH_ARM)
        self.units = tables.KeyedTable(tables.UNIT)
        self.windows = tables.WindowTable(tables.WINDOW)
        self.outcomes = tables.KeyedTable(tables.OUTCOME)
        for name, table in self.tables().items():
            if stored is not None:
                table.load(stored.pop(name))
        self._labels = Labels()
        for config in header.configs:
            self._labels.add(config)
        self._slots = {config.name: slot for slot, config in enumerate(header.configs)}
        self._index_salts()

    def tables(self) -> dict[str, tables.Table]:
        return {
            name: getattr(self, name)
            for name in ("experiments", "epoch_arms", "units", "windows", "outcomes")
        }

    @property
    def next_close_ms(self) -> int:
        return int(self.windows.earliest.min())

    def apply(self, position: int, record: ShardRecord, *, silent: bool = False) -> Output:
        """Take the next record. `silent` spares writing out decisions that are already published."""
        if position != self.header.position:
            raise FormatError(
                f"the log of shard {self.header.shard} has record {position} where record "
                f"{self.header.position} should be; records were removed"
            )
        self.header.position += 1
        match record:
            case Exposures():
                return Output(self._enrol(position, record, silent))
            case Outcomes():
                self._hold(position, record)
                return Output()
            case Watermark():
                inputs.advance(self.header, record)
                return Output(tallies=self._report(position, self._close_due(), self._sweep()))
            case Epochs():
                return Output(tallies=self._report(position, self._adopt_all(record), 0))

    def _enrol(self, position: int, block: Exposures, silent: bool) -> Decisions | None:
        rows, units, windows = block.rows, self.units, self.windows
        units.reserve(len(rows))
        windows.reserve(len(rows))
        experiments, epoch_arms = self.experiments.store, self.epoch_arms.store
        try:
            answers, added = loops.enrol(
                rows,
                inputs.admit(self.header, block),
                self._salts,
                self._by_salt,
                experiments,
                epoch_arms,
                units.store,
                units.heads,
                units.size,
                windows.store,
                windows.earliest,
                windows.size,
            )
        except KeyError:
            raise FormatError(
                f"record {position} of shard {self.header.shard} names an experiment with no epoch before it"
            ) from None
        units.size += added
        windows.size += added
        if silent:
            return None
        return render(self.header.shard, position, block, answers, experiments, epoch_arms, self._labels)

    def _hold(self, position: int, block: Outcomes) -> None:
        self.outcomes.reserve(len(block.rows))
        self.outcomes.size = loops.hold_outcomes(
            block.rows,
            inputs.admit(self.header, block),
            position << tables.PLACE_BITS,
            self.experiments.store,
            self.epoch_arms.store,
            self.units.store,
            self.units.heads,
            self.outcomes.store,
            self.outcomes.heads,
            self.outcomes.size,
        )

    def _close_due(self) -> list[Tally]:
        header, windows = self.header, self.windows
        tallies = self._report_entered()
        while self.next_close_ms <= header.watermark_ms:
            due = np.empty(MAX_CLOSED_AT_ONCE, tables.WINDOW)
            count = loops.take_due(windows.rows, windows.earliest, header.watermark_ms, due)
            header.closed_windows += count
            tallies += self._close(due[:count])
        if header.closed_windows * 2 > windows.size:
            self._keep_windows(windows.rows["close_at"] != NEVER_MS)
        return tallies

    def _close(self, due: Rows) -> list[Tally]:
        experiments, epoch_arms = self.experiments.rows, self.epoch_arms.rows
        closed, attribution, rewards = self._attribute(due)
        slots = epoch_arms["experiment"][closed].astype(np.int64)
        pieces = tallying.pieces_of(slots, experiments["closed"])
        for counter, fates in UNCOUNTED.items():
            owners = slots[attribution.unit[np.isin(attribution.fate, fates)]]
            experiments[counter] += np.bincount(owners, minlength=len(experiments))
        experiments["closed"] += np.bincount(slots, minlength=len(experiments))
        return tallying.tally_closed(self.header.configs, epoch_arms, closed, pieces, rewards)

    def _attribute(self, due: Rows) -> tuple[Integers, Attribution, Rewards]:
        """Each closing unit's epoch arm, what became of its outcomes, and what it earned."""
        experiments, epoch_arms, outcomes = self.experiments.rows, self.epoch_arms.rows, self.outcomes
        room, count = -1, len(due)
        while count > room:
            room = count
            pairs = np.empty((room, 3), np.int64)
            closed, count = loops.close_and_join(
                due, experiments, epoch_arms, self.units.store, outcomes.store, outcomes.heads, pairs
            )
        slots = epoch_arms["experiment"][closed].astype(np.int64)
        window_ms, skew_ms = experiments["window"][slots], experiments["skew"][slots]
        attribution = attribute(pairs[:count], outcomes.store, due, window_ms, skew_ms)
        return closed, attribution, rewards_of(attribution, experiments, slots)

    def _report_entered(self) -> list[Tally]:
        entered = self.units.rows["epoch_arm"][self.header.reported_units :].astype(np.int64)
        self.header.reported_units = self.units.size
        return tallying.tally_entered(self.header.configs, self.epoch_arms.rows, entered)

    def _keep_windows(self, keep: Rows) -> None:
        self.windows.replace(self.windows.rows.compress(keep))
        self.header.closed_windows = 0

    def _sweep(self) -> int:
        """Free outcomes that nothing can count any more, and return how many never found a unit."""
        header, outcomes, experiments = self.header, self.outcomes, self.experiments.rows
        now_ms = header.watermark_ms
        # A sweep visits every row, so it waits for twice the rows, or for a millisecond a row.
        grown = outcomes.size >= max(2 * header.swept_rows, MIN_SWEEP_ROWS)
        if not outcomes.size or not (grown or now_ms - header.swept_at_ms >= outcomes.size):
            return 0
        grace_ms = int(experiments["grace"][experiments["reason"] < STOPPED].max(initial=0))
        needed = loops.still_needed(
            outcomes.rows,
            now_ms - grace_ms,
            experiments,
            self.epoch_arms.store,
            self.units.store,
            self.units.heads,
        )
        unmatched = np.count_nonzero(~needed & (outcomes.rows["matched"] == 0))
        if not needed.all():
            outcomes.replace(outcomes.rows.compress(needed))
        header.swept_at_ms, header.swept_rows = now_ms, outcomes.size
        return int(unmatched)

    def _report(self, position: int, tallies: list[Tally], unmatched: int) -> list[Tallies]:
        late, outside_window = map(self._take_counts, UNCOUNTED)
        next_close_ms = self.next_close_ms
        if not (tallies or late or unmatched) and next_close_ms == self.header.reported_close_ms:
            return []
        self.header.reported_close_ms = next_close_ms
        records = [
            Tallies(self.header.shard, position, part, next_close_ms, 0, {}, some)
            for part, some in enumerate(tallying.in_parts(tallies))
        ]
        records[0].unmatched, records[0].late, records[0].outside_window = unmatched, late, outside_window
        return records

    def _take_counts(self, counter: str) -> dict[str, int]:
        counts = self.experiments.rows[counter]
        taken = {self.header.configs[slot].name: int(counts[slot]) for slot in counts.nonzero()[0]}
        counts[:] = 0
        return taken

    def _adopt_all(self, record: Epochs) -> list[Tally]:
        known = len(self._slots)
        tallies = []
        for epoch in record.epochs:
            slot = self._slots.get(epoch.experiment)
            if slot is None:
                slot = self._add_experiment(epoch)
            # By position, not by number: on another processor a zombie may have made one epoch more.
            elif record.position <= self.header.epoch_positions[slot]:
                continue
            self.header.epoch_positions[slot] = record.position
            self._adopt(slot, epoch)
            if epoch.state in FINAL_STATES:
                tallies += self._report_entered()
                self._keep_units(self._experiment_of_units() != slot)
        if len(self._slots) > known:
            self._index_salts()
        return tallies

    def _add_experiment(self, epoch: Epoch) -> int:
        config = epoch.config
        if config is None:
            raise FormatError(f"shard {self.header.shard} lacks the first epoch of {epoch.experiment!r}")
        slot = self._slots[config.name] = self.experiments.size
        self.header.configs.append(config)
        self.header.epoch_positions.append(0)
        self.experiments.append(np.zeros(1, tables.EXPERIMENT))
        row = self.experiments.store[slot]
        row["salt"], row["first_label"] = name_hash(config.name), self._labels.add(config)
        row["window"], row["metrics"], row["drawn"] = config.window_ms, len(config.metrics), 1
        for index, metric in enumerate(config.metrics):
            row["metric"][index], row["is_sum"][index] = name_hash(metric.name), metric.kind == "sum"
            row["low"][index], row["high"][index] = metric.range
            row["steps"][index] = metric.steps_per_unit
        return slot

    def _adopt(self, slot: int, epoch: Epoch) -> None:
        row, arms = self.experiments.store[slot], len(epoch.tickets)
        _check_fit(epoch, self.header.configs[slot])
        if epoch.config:
            self.header.configs[slot] = epoch.config
            row["grace"], row["skew"] = epoch.config.grace_ms, epoch.config.skew_ms
        row["reason"], row["fixed_arm"] = REASON_OF_STATE[epoch.state], epoch.shipped_arm
        # An epoch that drew nobody here is overwritten, so epochs alone do not grow the state.
        if row["drawn"]:
            row["first_arm"], row["drawn"] = self.epoch_arms.size, 0
            self.epoch_arms.append(np.zeros(arms, tables.EPOCH_ARM))
        epoch_arms = self.epoch_arms.store[row["first_arm"] :][:arms]
        epoch_arms[:] = [(epoch.number, tickets, slot, arm) for arm, tickets in enumerate(epoch.tickets)]

    def _experiment_of_units(self) -> Rows:
        slots: Rows = self.epoch_arms.rows["experiment"][self.units.rows["epoch_arm"] & tables.EPOCH_ARM_BITS]
        return slots

    def _keep_units(self, keep: Rows) -> None:
        units, windows = self.units.rows, self.windows.rows
        open_windows = (windows["close_at"] != NEVER_MS) & keep[windows["unit"]]
        windows["unit"] = np.where(open_windows, (keep.cumsum(dtype=np.uint32) - 1)[windows["unit"]], 0)
        self._keep_windows(open_windows)
        self.units.replace(units.compress(keep))
        self.header.reported_units = self.units.size

    def _index_salts(self) -> None:
        salts = self.experiments.rows["salt"]
        self._by_salt = salts.argsort()
        self._salts = salts[self._by_salt]


def _check_fit(epoch: Epoch, design: ExperimentConfig) -> None:
    """The loop that writes decisions trusts an epoch to fit its experiment."""
    config, tickets, arms = epoch.config or design, epoch.tickets, len(design.arms)
    if config.name != epoch.experiment or frozen_field_changed(design, config):
        raise FormatError(f"epoch {epoch.number} is of no earlier design of {design.name!r}")
    if len(tickets) != arms or sum(tickets) != TICKETS or min(tickets) < 1:
        raise FormatError(f"tickets {tickets[:MAX_ARMS]} are not a draw among {arms} arms")
    if not 0 <= epoch.shipped_arm < arms:
        raise FormatError(f"{design.name!r} has no arm {epoch.shipped_arm}")
