"""Sums units into tallies, and tallies into records of bounded size."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from stream_app.engine.assign.attribution import Rewards
from stream_app.engine.assign.designs import epoch_rows, spans_of
from stream_app.engine.assign.grid import Grid
from stream_app.engine.assign.moments import Moments, moments_of
from stream_app.engine.assign.state import ShardState
from stream_app.engine.log import cells
from stream_app.engine.log.codec import encode
from stream_app.engine.log.records import NEVER_MS, Detail, Rows, Sightings, Tally
from stream_app.engine.texts import Integers
from stream_app.model.config import ExperimentConfig
from stream_app.model.segments import MAX_SEGMENTS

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
    unit: Rows
    segment: Rows


def pieces_of(series: Integers, closed_before: Integers) -> Integers:
    """The piece of each closing window: the number of bits in its rank within its experiment and span."""
    order = series.astype(np.min_scalar_type(len(closed_before))).argsort(kind="stable")
    counts = np.bincount(series, minlength=len(closed_before))
    rank = np.empty_like(series)
    rank[order] = np.arange(len(order)) + np.repeat(closed_before - (counts.cumsum() - counts), counts)
    return np.frexp(rank // FIRST_PIECE_UNITS)[1].astype(np.int64)


def tally_entered(state: ShardState, draws: Draws) -> list[Tally]:
    sheet = _Sheet(state, draws, _slot_ranks(state.header.configs, draws), None)
    return sheet.tallies([list(range(len(config.metrics))) for config in sheet.owners])


def tally_closed(
    state: ShardState, draws: Draws, spans: Integers, pieces: Integers, rewards: Rewards
) -> list[Tally]:
    cuts = (spans << SLOT_BITS | _slot_ranks(state.header.configs, draws)) << PIECE_BITS | pieces
    sheet = _Sheet(state, draws, cuts, rewards)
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

    def __init__(
        self, state: ShardState, draws: Draws, cuts: Integers | int, rewards: Rewards | None
    ) -> None:
        self._epoch_arms = epoch_arms = state.epoch_arms.rows
        arm, original = epoch_arms["arm"][draws.epoch_arm], epoch_arms["original"][draws.epoch_arm]
        first = np.where(original, original.astype(np.int64) - 1, draws.epoch_arm) - arm
        if (strides := state.experiments.rows["segment_stride"]).any():
            first -= strides[draws.experiment] * draws.segment
        distinct, tally = _ranked(first << CUT_BITS | cuts)
        self._firsts, self.cuts = np.divmod(distinct, 1 << CUT_BITS)
        self._slots = slots = epoch_arms["experiment"][self._firsts]
        self.owners = owners = [state.header.configs[slot] for slot in slots.tolist()]
        self._drawn_ms = np.where(state.experiments.rows["sights"][slots], NEVER_MS, 0)
        # numba's int64 is not numpy's own, and without the view this takes a path thirty times slower.
        np.minimum.at(self._drawn_ms, tally, draws.arrival_ms.view(np.int64))
        tickets = epoch_arms["tickets"][draws.epoch_arm] if any(each.is_external for each in owners) else None
        metrics, arms = (
            max(len(each.metrics) for each in owners),
            np.array([len(each.arms) for each in owners]),
        )

        def grid_of(group: Integers, arms: Integers) -> tuple[Grid, list[int]]:
            ends = arms.cumsum()
            grid = Grid((ends - arms)[group] + arm, int(ends[-1]), metrics, tickets, rewards)
            return grid, [0, *ends.tolist()]

        # A part is the units of one segment in a tally. Without segments, the parts are the tallies.
        self._grid, self._starts = self._parts, self._part_starts = grid_of(tally, arms)
        self._segments, self._first_parts = bytes(len(owners)), list(range(len(owners) + 1))
        if any(each.segments for each in owners):
            keys = tally * MAX_SEGMENTS + draws.segment
            is_present = np.bincount(keys) > 0
            tally_of_part, segments = np.divmod(np.flatnonzero(is_present), MAX_SEGMENTS)
            self._parts, self._part_starts = grid_of((is_present.cumsum() - 1)[keys], arms[tally_of_part])
            self._segments = segments.astype(np.uint8).tobytes()
            self._first_parts = tally_of_part.searchsorted(self._first_parts).tolist()
        self._moments: dict[int, list[Moments]] = {}
        for slot, config in dict(zip(slots.tolist(), owners, strict=True)).items():
            if rewards and (config.covariates or config.ratios):
                own = np.flatnonzero(draws.experiment == slot)
                self._moments[slot] = list(
                    moments_of(state, slot, own, draws.unit, tickets, self._parts, rewards)
                )

    def tallies(self, metrics: list[list[int]]) -> list[Tally]:
        """`metrics` has the ids that each one covers."""
        grid, epochs, found = self._grid, self._epoch_arms["epoch"][self._firsts].tolist(), []
        all_tickets, firsts, drawn_ms = (
            self._epoch_arms["tickets"],
            self._firsts.tolist(),
            self._drawn_ms.tolist(),
        )
        for index, (config, ids) in enumerate(zip(self.owners, metrics, strict=True)):
            arms, start = len(config.arms), self._starts[index]
            tickets = all_tickets[firsts[index] :][: epoch_rows(config)].reshape(-1, arms)
            found.append(
                Tally(
                    config.name,
                    epochs[index],
                    list(range(arms)),
                    ids,
                    (tickets.min(axis=0) if config.personalise else tickets[0]).tolist(),
                    grid.table[start : start + arms, cells.columns_of(ids)].tobytes(),
                    drawn_ms[index],
                    grid.inverse.packed(start, arms, ids) if grid.inverse and config.is_external else b"",
                    self._detail(index, ids, tickets) if config.segments or self._moments else None,
                )
            )
        return found

    def _detail(self, index: int, ids: list[int], tickets: Rows) -> Detail | None:
        config, grid, parts = self.owners[index], self._parts, slice(*self._first_parts[index : index + 2])
        rows = slice(self._part_starts[parts.start], self._part_starts[parts.stop])
        moments = (each for each in self._moments.get(int(self._slots[index]), ()) if each.metric in ids)
        extras = {each.name: each.by_row[rows].astype("<f8").tobytes() for each in moments}
        detail = Detail(self._segments[parts], len(config.arms), ids, extras=extras)
        if not config.segments:
            return detail if extras else None
        detail.packed_cells = grid.table[rows, cells.columns_of(ids)].tobytes()
        if config.personalise:
            detail.packed_tickets = tickets[list(detail.segments)].tobytes()
        if grid.inverse and config.is_external:
            starts = self._part_starts[parts]
            detail.packed_inverse = b"".join(grid.inverse.packed(start, detail.arms, ids) for start in starts)
        return detail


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
        detail = len(encode(item.detail)) if item.detail else 0
        return named + len(item.packed_cells) + len(item.packed_inverse) + 5 * len(item.tickets) + detail
    names = sum(4 * len(name) + 12 for name in item.similar_names)
    return named + len(item.packed_rows) + 10 * len(item.unmatched) + names
