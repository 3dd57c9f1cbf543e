"""Sums units into tallies, and tallies into records of bounded size."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from stream_app.engine.assign.attribution import Rewards
from stream_app.engine.assign.designs import spans_of
from stream_app.engine.assign.inverse_sums import InverseSums
from stream_app.engine.assign.state import ShardState
from stream_app.engine.log import cells
from stream_app.engine.log.records import NEVER_MS, Sightings, Tally
from stream_app.engine.texts import Integers
from stream_app.model.config import ExperimentConfig

MAX_RECORD_BYTES = 600_000  # by the estimate below, which replays of stored logs rest on
# A tally's outcomes are compared with predictions from earlier tallies. So an experiment's first units
# are split into pieces that double in size, and a backlog is not judged against an empty prediction.
FIRST_PIECE_UNITS = 32
# An epoch's closed units are cut by span, slot and piece, which are packed into one number in that order.
SPAN_BITS, SLOT_BITS, PIECE_BITS = 3, 20, 6
CUT_BITS = SPAN_BITS + SLOT_BITS + PIECE_BITS


@dataclass(slots=True)
class Draws:
    """Columns, by unit."""

    epoch_arm: Integers
    experiment: Integers
    arrival_ms: Integers


def pieces_of(series: Integers, closed_before: Integers) -> Integers:
    """The piece of each closing window: the number of bits in its rank within its experiment and span."""
    order = series.astype(np.min_scalar_type(len(closed_before))).argsort(kind="stable")
    counts = np.bincount(series, minlength=len(closed_before))
    rank = np.empty_like(series)
    rank[order] = np.arange(len(order)) + np.repeat(closed_before - (counts.cumsum() - counts), counts)
    return np.frexp(rank // FIRST_PIECE_UNITS)[1].astype(np.int64)


def tally_entered(state: ShardState, draws: Draws) -> list[Tally]:
    sheet = _Sheet(state, draws, _slot_ranks(state.header.configs, draws), cells.ENTERED)
    return sheet.tallies([list(range(len(config.metrics))) for config in sheet.owners])


def tally_closed(
    state: ShardState, draws: Draws, spans: Integers, pieces: Integers, rewards: Rewards
) -> list[Tally]:
    cuts = (spans << SLOT_BITS | _slot_ranks(state.header.configs, draws)) << PIECE_BITS | pieces
    sheet = _Sheet(state, draws, cuts, cells.CLOSED)
    steps = np.rint(rewards.parts / cells.PARTS_OF_A_STEP).astype(np.int64)
    remainders = rewards.parts - steps * cells.PARTS_OF_A_STEP
    rest = remainders / cells.PARTS_OF_A_STEP
    high, low = np.divmod(steps**2 + np.rint(rest * (2 * steps + rest)).astype(np.int64), 1 << cells.LOW_BITS)
    first_cell = sheet.row[rewards.unit] * sheet.table.shape[1] + cells.width(rewards.metric)
    for column, amounts in enumerate([steps, remainders, high, low, rewards.capped.astype(np.int64)]):
        np.add.at(sheet.table.reshape(-1), first_cell + column, amounts)
    if sheet.inverse:
        sheet.inverse.add(rewards)
    of_tally = zip(sheet.owners, (sheet.cuts >> (SLOT_BITS + PIECE_BITS)).tolist(), strict=True)
    return sheet.tallies([spans_of(config)[span][1] for config, span in of_tally])


def _slot_ranks(configs: Sequence[ExperimentConfig], draws: Draws) -> Integers | int:
    """Small numbers that tell each experiment's slots apart, in order of time."""
    slot_ms = np.zeros(len(configs), np.int64)
    present = np.bincount(draws.experiment).nonzero()[0]
    slot_ms[present] = [configs[each].slot_ms or NEVER_MS for each in present.tolist()]
    first, last = (ms // slot_ms[present] for ms in (draws.arrival_ms.min(), draws.arrival_ms.max()))
    if (first == last).all():
        return 0
    return _ranked(draws.arrival_ms // slot_ms[draws.experiment])[1]


def _ranked(keys: Integers) -> tuple[Integers, Integers]:
    """The distinct keys in order, and each key's place among them."""
    ordered = np.sort(keys)
    distinct = np.concatenate([ordered[:1], ordered[1:][ordered[1:] != ordered[:-1]]])
    return distinct, distinct.searchsorted(keys)


class _Sheet:
    """The cells of many tallies in one table, a tally for each epoch and cut, with units counted."""

    def __init__(self, state: ShardState, draws: Draws, cuts: Integers | int, count_column: int) -> None:
        self._epoch_arms = epoch_arms = state.epoch_arms.rows
        arm, original = epoch_arms["arm"][draws.epoch_arm], epoch_arms["original"][draws.epoch_arm]
        first = np.where(original, original.astype(np.int64) - 1, draws.epoch_arm) - arm
        distinct, tally = _ranked(first << CUT_BITS | cuts)
        self._firsts, self.cuts = np.divmod(distinct, 1 << CUT_BITS)
        slots = epoch_arms["experiment"][self._firsts]
        self.owners = [state.header.configs[slot] for slot in slots.tolist()]
        self._bounds = np.cumsum([0, *(len(config.arms) for config in self.owners)])
        self.row = self._bounds[tally] + arm
        widest = cells.width(max(len(config.metrics) for config in self.owners))
        self.table = np.zeros((self._bounds[-1], widest), "<i8")
        self.table[:, count_column] = np.bincount(self.row, minlength=len(self.table))
        self._drawn_ms = np.where(state.experiments.rows["sights"][slots], NEVER_MS, 0)
        # numba's int64 is not numpy's own, and without the view this takes a path thirty times slower.
        np.minimum.at(self._drawn_ms, tally, draws.arrival_ms.view(np.int64))
        self.inverse = None
        if any(config.is_external for config in self.owners):
            metrics = max(len(config.metrics) for config in self.owners) * (count_column == cells.CLOSED)
            tickets = epoch_arms["tickets"][draws.epoch_arm]
            self.inverse = InverseSums(self.row, tickets, len(self.table), metrics)

    def tallies(self, metrics: list[list[int]]) -> list[Tally]:
        """`metrics` has the ids that each one covers."""
        tickets, epochs = self._epoch_arms["tickets"], self._epoch_arms["epoch"][self._firsts].tolist()
        firsts, starts, drawn_ms = self._firsts.tolist(), self._bounds[:-1].tolist(), self._drawn_ms.tolist()
        return [
            Tally(
                config.name,
                epoch,
                list(range(len(config.arms))),
                ids,
                tickets[first : first + len(config.arms)].tolist(),
                self.table[start : start + len(config.arms), cells.columns_of(ids)].tobytes(),
                ms,
                self.inverse.packed(start, len(config.arms), ids)
                if self.inverse and config.is_external
                else b"",
            )
            for config, epoch, ids, first, start, ms in zip(
                self.owners, epochs, metrics, firsts, starts, drawn_ms, strict=True
            )
        ]


def in_parts(items: Sequence[Tally | Sightings]) -> list[tuple[list[Tally], list[Sightings]]]:
    """At least one part, each small enough for a Kafka record. No item is in a later part than the next."""
    parts: list[tuple[list[Tally], list[Sightings]]] = [([], [])]
    size = 0
    for item in items:
        item_bytes = _bytes_of(item)
        if size + item_bytes > MAX_RECORD_BYTES:
            parts.append(([], []))
            size = 0
        if isinstance(item, Tally):
            parts[-1][0].append(item)
        else:
            parts[-1][1].append(item)
        size += item_bytes
    return parts


def _bytes_of(item: Tally | Sightings) -> int:
    named = 4 * len(item.experiment) + 20
    if isinstance(item, Tally):
        return named + len(item.packed_cells) + len(item.packed_inverse) + 5 * len(item.tickets)
    names = sum(4 * len(name) + 12 for name in item.similar_names)
    return named + len(item.packed_rows) + 10 * len(item.unmatched) + names
