"""One shard's units. Its output is a pure function of its log."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from stream_app.engine.assign import (
    covariates,
    designs,
    erasing,
    external,
    growing,
    inputs,
    joins,
    lengthening,
    loops,
    overdue_units,
    sightings,
    similar_names,
    sweeping,
    tables,
    tallying,
    targeting,
)
from stream_app.engine.assign.attribution import Attribution, Rewards, attribute, rewards_of
from stream_app.engine.assign.decisions import NEW, PAUSED, SHIPPED, STOPPED, Decisions, Labels, render
from stream_app.engine.assign.fates import Fate
from stream_app.engine.assign.state import ShardState
from stream_app.engine.assign.tallying import Draws
from stream_app.engine.log.records import (
    NEVER_MS,
    Barrier,
    Delayed,
    Epoch,
    Epochs,
    Erasure,
    Exposures,
    Outage,
    Outcomes,
    Rows,
    ShardRecord,
    Sightings,
    Tallies,
    Tally,
    Watermark,
)
from stream_app.engine.log.snapshots import ShardHeader
from stream_app.engine.texts import Integers
from stream_app.errors import FormatError
from stream_app.model.config import FIRST_RULES, MAX_WINDOWS
from stream_app.model.reasons import FINAL_STATES

MAX_CLOSED_AT_ONCE = 131_072
UNCOUNTED = {"late": [Fate.LATE], "outside_window": [Fate.BEFORE_EXPOSURE, Fate.AFTER_WINDOW]}
REASON_OF_STATE = {
    "running": NEW,
    "paused": PAUSED,
    "stopped": STOPPED,
    "shipped": SHIPPED,
    "shipping": SHIPPED,
}


@dataclass(slots=True)
class Output:
    decisions: Decisions | None = None
    tallies: list[Tallies] = field(default_factory=list)


class Shard(ShardState):
    def __init__(self, header: ShardHeader, stored: dict[str, Rows] | None = None) -> None:
        super().__init__(header, stored)
        self._similar_names: similar_names.SimilarNames | None = None
        self._slots = {config.name: slot for slot, config in enumerate(header.configs)}
        self._index_experiments()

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
        if isinstance(record, (Exposures, Outcomes)):
            block = erasing.with_stand_ins(self.header, record) if self.header.erasing else record
            return self._take_block(position, block, silent)
        match record:
            case Watermark():
                lengthening.confirm(self, record.published)
                inputs.advance(self.header, record, lengthening.earliest_unconfirmed_ms(self))
                lengthening.pass_outages(self)
                erasing.finish_erasures(self)
                return Output(tallies=self._settle(position, record.sweeps_by_metric))
            case Epochs():
                return Output(tallies=self._report(position, self._adopt_all(record), 0))
            case Erasure():
                erasing.erase(self, record)
            case Delayed():
                lengthening.delay(self, record)
            case Outage():
                lengthening.excuse(self, record)
            case Barrier():
                pass
        return Output()

    def foresee(
        self, experiment: str, unit: bytes, arm: int | None, segment: int, is_excluded: bool
    ) -> tuple[int, int]:
        """The epoch arm and the reason that an exposure with no propensity would get now. Nothing changes."""
        stores = self.experiments.store, self.epoch_arms.store, self.units.store, self.units.heads
        exposure = unit, 0 if arm is None else arm + 1, segment, is_excluded
        return loops.foresee(*exposure, self._slots[experiment], self._overrides, *stores)

    def _take_block(self, position: int, block: Exposures | Outcomes, silent: bool) -> Output:
        output, arrivals = Output(), inputs.admit(self.header, block)
        items: list[Tally | Sightings] = []
        if isinstance(block, Exposures):
            block = inputs.dated(self.header, block)
            answers = self._enrol(position, block, arrivals)
            if block.packed_arms:
                overdue_units.count(self, block, arrivals, answers)
                items += sightings.packed(self, external.note_returns(self, block, arrivals, answers), {}, {})
            if not silent:
                stores = self.experiments.store, self.epoch_arms.store
                output.decisions = render(self.header, position, block, answers, *stores, self._labels)
        else:
            self._hold(position, inputs.dated(self.header, block), arrivals)
        if block.reports:
            self.header.heard_ms = int(arrivals.max(initial=self.header.heard_ms))
            entered, sighted = self._report_entered(), sightings.sight(self)
            items += [*entered, *sightings.packed(self, sighted, {}, similar_names.take_counts(self))]
        if items or block.reports:
            output.tallies = self._report(position, items, 0)
        return output

    def _enrol(self, position: int, block: Exposures, arrivals: Integers) -> Integers:
        units, windows, epoch_arms, first_unit = self.units, self.windows, self.epoch_arms, self.units.size
        units.reserve(len(arrivals))
        windows.reserve(len(arrivals) * self._most_spans)
        epoch_arms.reserve(len(block.packed_arms))
        if epoch_arms.size + 2 * len(block.packed_arms) > tables.EPOCH_ARM_BITS:
            raise FormatError(f"shard {self.header.shard} is full; restore a backup into more shards")
        try:
            answers, drawn_ms, epoch_arms.size, units.size, windows.size = loops.enrol(
                block.packed_rows,
                block.packed_arms,
                block.packed_flags,
                block.packed_segments,
                self._overrides,
                arrivals,
                self._salts,
                self._by_salt,
                self.experiments.store,
                epoch_arms.store,
                epoch_arms.size,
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
        if block.packed_covariates:
            covariates.keep(self, block.covariates, answers, first_unit)
        if block.may_lag and drawn_ms != NEVER_MS:
            lengthening.await_confirmation(self, position, first_unit, drawn_ms)
        return answers

    def _hold(self, position: int, block: Outcomes, arrivals: Integers) -> None:
        outcomes, first = self.outcomes, self.outcomes.size
        outcomes.reserve(len(arrivals))
        outcomes.size = loops.hold_outcomes(
            block.packed_rows,
            arrivals,
            block.packed_flags,
            position << tables.PLACE_BITS,
            block.exact_arrivals,
            self.experiments.store,
            self.epoch_arms.store,
            self.units.store,
            self.units.heads,
            outcomes.store,
            outcomes.heads,
            first,
        )
        self._similar_names = self._similar_names or similar_names.SimilarNames(self)
        self._similar_names.notice(outcomes.store[first : outcomes.size], block.metrics)

    def _settle(self, position: int, sweeps_by_metric: bool) -> list[Tallies]:
        """In the order that learn needs: a unit enters, is sighted, and closes."""
        entered, sighted, closed = self._report_entered(), sightings.sight(self), self._close_due()
        unmatched = sweeping.sweep(self, sweeps_by_metric)
        by_metric = sightings.unmatched_by_metric(self.experiments.rows, unmatched)
        seen = sightings.packed(self, sighted, by_metric, similar_names.take_counts(self))
        return self._report(position, [*entered, *seen, *closed], len(unmatched))

    def _close_due(self) -> list[Tally]:
        header, windows = self.header, self.windows
        tallies = []
        while self.next_close_ms <= header.watermark_ms:
            due = np.empty(MAX_CLOSED_AT_ONCE, tables.WINDOW)
            count = loops.take_due(windows.rows, windows.earliest, header.watermark_ms, due)
            header.closed_windows += count
            tallies += self._close(due[:count])
        if header.closed_windows * 2 > windows.size:
            self._keep_windows(windows.rows["close_at"] != NEVER_MS)
        return tallies

    def _close(self, due: Rows) -> list[Tally]:
        experiments, spans = self.experiments.rows, due["span"].astype(np.int64)
        draws = self._draws_of(due, closing=True)
        earned = [
            self._attribute(due[some], draws.experiment[some], pairs)[1].moved_by(some.start)
            for some, pairs in joins.runs_of_windows(self, due)
        ]
        series, closed = draws.experiment * MAX_WINDOWS + spans, experiments["closed"]
        pieces = tallying.pieces_of(series, closed.ravel())
        closed += np.bincount(series, minlength=closed.size).reshape(closed.shape)
        return tallying.tally_closed(self, draws, spans, pieces, Rewards.joined(earned))

    def _attribute(self, due: Rows, slots: Integers, pairs: Integers) -> tuple[Attribution, Rewards]:
        """What became of each closing window's outcomes, and what it earned."""
        experiments, outcomes, windows = self.experiments.rows, self.outcomes.store, pairs[:, joins.WINDOW]
        outcomes["matched"][pairs[:, joins.OUTCOME]] = 1
        attribution = attribute(
            pairs, outcomes, due, experiments["window"][slots[windows], due["span"][windows]]
        )
        for counter, fates in UNCOUNTED.items():
            owners = slots[attribution.unit[np.isin(attribution.fate, fates)]]
            experiments[counter] += np.bincount(owners, minlength=len(experiments))
        return attribution, rewards_of(attribution, experiments, slots)

    def _report_entered(self) -> list[Tally]:
        first, self.header.reported_units = self.header.reported_units, self.units.size
        if first == self.units.size:
            return []
        opened = self.windows.rows[joins.find_window(self.windows.rows, first, 0) :]
        if len(opened) > self.units.size - first:
            opened = opened.compress(opened["span"] == 0)
        return tallying.tally_entered(self, self._draws_of(opened, closing=False))

    def _draws_of(self, windows: Rows, *, closing: bool) -> Draws:
        stores = self.experiments.store, self.epoch_arms.store, self.units.store
        epoch_arm, experiment, arrival_ms = loops.draws_of(windows, closing, *stores)
        return Draws(epoch_arm, experiment, arrival_ms, windows["unit"], windows["segment"])

    def _keep_windows(self, keep: Rows) -> None:
        self.windows.keep(keep)
        self.header.closed_windows = 0
        covariates.drop_closed(self)

    def _report(self, position: int, items: Sequence[Tally | Sightings], unmatched: int) -> list[Tallies]:
        late, outside_window, crossed, overdue = map(self._take_counts, tables.UNREPORTED)
        next_close_ms = self.next_close_ms
        has_news = items or late or crossed or overdue or unmatched
        if not has_news and next_close_ms == self.header.reported_close_ms:
            return []
        self.header.reported_close_ms = next_close_ms
        records = [
            Tallies(self.header.shard, position, part, next_close_ms, 0, {}, tallies, sightings=seen)
            for part, (tallies, seen) in enumerate(tallying.in_parts(items))
        ]
        records[0].unmatched, records[0].late, records[0].outside_window = unmatched, late, outside_window
        records[0].crossed, records[0].overdue = crossed, overdue
        for record in records if self._runs else ():
            named = (
                [each.experiment for each in record.tallies]
                + [each.experiment for each in record.sightings]
                + [
                    *late,
                    *outside_window,
                    *crossed,
                    *overdue,
                ]
            )
            record.runs = {name: self._runs[name] for name in named if name in self._runs}
        return records

    def _take_counts(self, counter: str) -> dict[str, int]:
        counts = self.experiments.rows[counter]
        taken = {self.header.configs[slot].name: int(counts[slot]) for slot in counts.nonzero()[0]}
        counts[:] = 0
        return taken

    def _adopt_all(self, record: Epochs) -> list[Tally]:
        tallies: list[Tally] = []
        has_new_design = False
        for epoch in record.epochs:
            slot = self._slots.get(epoch.experiment)
            if slot is None:
                slot = self._add_experiment(epoch)
            # By position, not by number: on another processor a zombie may have made one epoch more.
            elif record.position <= self.header.epoch_positions[slot]:
                continue
            elif epoch.config and epoch.config.run > self.header.configs[slot].run:
                tallies = [
                    tally for tally in tallies + self._end(slot) if tally.experiment != epoch.experiment
                ]
                self._retire(slot)
                slot = self._add_experiment(epoch)
            self.header.epoch_positions[slot] = record.position
            self._adopt(slot, epoch)
            has_new_design |= epoch.config is not None
            if epoch.state in FINAL_STATES:
                tallies += self._end(slot)
        if has_new_design:
            self._index_experiments()
        return tallies

    def _end(self, slot: int) -> list[Tally]:
        tallies = self._report_entered()
        self._keep_units(self._experiment_of_units() != slot)
        self._drop_past_epochs(slot)
        self.experiments.rows["ended"][slot] = 1
        return tallies

    def _retire(self, slot: int) -> None:
        """What it has not yet reported would pass for the next run's."""
        row = self.experiments.store[slot]
        row["retired"], row["reason"] = 1, STOPPED
        row["late"] = row["outside_window"] = row["crossed"] = row["overdue"] = 0
        self.header.similar_names.pop(slot, None)

    def _add_experiment(self, epoch: Epoch) -> int:
        config = epoch.config
        if config is None:
            raise FormatError(f"shard {self.header.shard} lacks the first epoch of {epoch.experiment!r}")
        slot = self._slots[config.name] = self.experiments.size
        self.header.configs.append(config)
        self.header.epoch_positions.append(0)
        self.experiments.append(np.zeros(1, tables.EXPERIMENT))
        row = self.experiments.store[slot]
        designs.describe(row, config)
        row["drawn"], row["sights"] = 1, config.rules > FIRST_RULES
        return slot

    def _adopt(self, slot: int, epoch: Epoch) -> None:
        row, arms = self.experiments.store[slot], len(epoch.tickets)
        designs.check_fit(epoch, self.header.configs[slot])
        if epoch.config:
            growing.grow(self, slot, self.header.configs[slot], epoch.config)
            designs.describe(row, epoch.config)
            self.header.configs[slot] = epoch.config
            row["grace"], row["skew"] = epoch.config.grace_ms, epoch.config.skew_ms
            if epoch.config.rules > FIRST_RULES and not row["sights"]:
                row["sights"] = row["just_upgraded"] = 1
        if epoch.config or epoch.state in FINAL_STATES:
            self._similar_names = None
        row["reason"], rows = REASON_OF_STATE[epoch.state], designs.epoch_rows(self.header.configs[slot])
        row["fixed_arm"][: row["segments"]] = epoch.segment_arms or epoch.shipped_arm
        # An epoch that drew nobody here is overwritten, so epochs alone do not grow the state.
        if row["drawn"]:
            row["first_arm"], row["drawn"] = self.epoch_arms.size, 0
            self.epoch_arms.append(np.zeros(rows, tables.EPOCH_ARM))
        epoch_arms = self.epoch_arms.store[row["first_arm"] :][:rows].reshape(-1, arms)
        epoch_arms["epoch"], epoch_arms["tickets"] = epoch.number, epoch.segment_tickets or epoch.tickets
        epoch_arms["experiment"], epoch_arms["arm"] = slot, range(arms)

    def _experiment_of_units(self) -> Rows:
        slots: Rows = self.epoch_arms.rows["experiment"][self.units.rows["epoch_arm"] & tables.EPOCH_ARM_BITS]
        return slots

    def _keep_units(self, keep: Rows) -> None:
        windows = self.windows.rows
        open_windows = (windows["close_at"] != NEVER_MS) & keep[windows["unit"]]
        windows["unit"] = np.where(open_windows, (keep.cumsum(dtype=np.uint32) - 1)[windows["unit"]], 0)
        self._keep_windows(open_windows)
        self.units.keep(keep)
        self.covariates.replace(covariates.of_kept_units(self.covariates.rows, keep))
        lengthening.renumber(self, keep)
        self.header.reported_units = self.units.size
        self.header.sighted_units = int(keep[: self.header.sighted_units].sum())

    def _drop_past_epochs(self, slot: int) -> None:
        """Of an experiment that has no units left."""
        experiments, epoch_arms, units = self.experiments.rows, self.epoch_arms.rows, self.units.rows
        keep = epoch_arms["experiment"] != slot
        keep[experiments["first_arm"][slot] :][: designs.epoch_rows(self.header.configs[slot])] = True
        dropped_before = (~keep).cumsum(dtype=np.uint32)
        units["epoch_arm"] -= dropped_before[units["epoch_arm"] & tables.EPOCH_ARM_BITS]
        experiments["first_arm"] -= dropped_before[experiments["first_arm"]]
        originals = epoch_arms["original"]
        originals[originals > 0] -= dropped_before[originals[originals > 0] - 1]
        self.epoch_arms.keep(keep)

    def _index_experiments(self) -> None:
        experiments, configs = self.experiments.rows, self.header.configs
        self._labels, self._overrides = Labels(), targeting.overrides_of(self)
        experiments["first_label"] = [self._labels.add(config) for config in configs]
        self._runs = {config.name: config.run for config in configs if config.run}
        salts, current = experiments["salt"], np.flatnonzero(experiments["retired"] == 0)
        self._by_salt = current[salts[current].argsort()]
        self._salts = salts[self._by_salt]
        self._most_spans = int(self.experiments.rows["spans"].max(initial=1))
