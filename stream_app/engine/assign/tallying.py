"""Sums units into tallies, and tallies into records of bounded size."""

from collections.abc import Sequence

import numpy as np

from stream_app.engine.assign.attribution import Rewards
from stream_app.engine.log import cells
from stream_app.engine.log.records import Rows, Tally
from stream_app.engine.texts import Integers
from stream_app.model.config import ExperimentConfig

MAX_RECORD_BYTES = 600_000  # by the estimate below, which replays of stored logs rest on
# A tally's outcomes are compared with predictions from earlier tallies. So an experiment's first units
# are split into pieces that double in size, and a backlog is not judged against an empty prediction.
FIRST_PIECE_UNITS = 32
PIECE_BITS = 6


def pieces_of(experiment: Integers, closed_before: Integers) -> Integers:
    """The piece of each closing unit: the number of bits in its rank within its experiment."""
    order = experiment.astype(np.uint16).argsort(kind="stable")
    counts = np.bincount(experiment, minlength=len(closed_before))
    rank = np.empty_like(experiment)
    rank[order] = np.arange(len(order)) + np.repeat(closed_before - (counts.cumsum() - counts), counts)
    return np.frexp(rank // FIRST_PIECE_UNITS)[1].astype(np.int64)


def tally_entered(configs: Sequence[ExperimentConfig], epoch_arms: Rows, entered: Integers) -> list[Tally]:
    """`entered` holds the epoch arm of each new unit."""
    return _Sheet(configs, epoch_arms, entered, 0, cells.ENTERED).tallies() if len(entered) else []


def tally_closed(
    configs: Sequence[ExperimentConfig],
    epoch_arms: Rows,
    closed: Integers,
    pieces: Integers,
    rewards: Rewards,
) -> list[Tally]:
    """`closed` holds the epoch arm of each closing unit."""
    sheet = _Sheet(configs, epoch_arms, closed, pieces, cells.CLOSED)
    steps = np.rint(rewards.parts / cells.PARTS_OF_A_STEP).astype(np.int64)
    remainders = rewards.parts - steps * cells.PARTS_OF_A_STEP
    rest = remainders / cells.PARTS_OF_A_STEP
    high, low = np.divmod(steps**2 + np.rint(rest * (2 * steps + rest)).astype(np.int64), 1 << cells.LOW_BITS)
    first_cell = sheet.row[rewards.unit] * sheet.table.shape[1] + cells.width(rewards.metric)
    for column, amounts in enumerate([steps, remainders, high, low, rewards.capped.astype(np.int64)]):
        np.add.at(sheet.table.reshape(-1), first_cell + column, amounts)
    return sheet.tallies()


class _Sheet:
    """The cells of many tallies in one table, a tally for each epoch and piece, with units counted."""

    def __init__(
        self,
        configs: Sequence[ExperimentConfig],
        epoch_arms: Rows,
        of_unit: Integers,
        pieces: Integers | int,
        count_column: int,
    ) -> None:
        arm = epoch_arms["arm"][of_unit]
        keys = (of_unit - arm) << PIECE_BITS | pieces
        ordered = np.sort(keys)
        distinct = ordered[np.diff(ordered, prepend=-1) != 0]
        self._epoch_arms, self._firsts = epoch_arms, distinct >> PIECE_BITS
        self._owners = [configs[slot] for slot in epoch_arms["experiment"][self._firsts].tolist()]
        self._bounds = np.cumsum([0, *(len(config.arms) for config in self._owners)])
        self.row = self._bounds[distinct.searchsorted(keys)] + arm
        widest = cells.width(max(len(config.metrics) for config in self._owners))
        self.table = np.zeros((self._bounds[-1], widest), "<i8")
        self.table[:, count_column] = np.bincount(self.row, minlength=len(self.table))

    def tallies(self) -> list[Tally]:
        tickets, epochs = self._epoch_arms["tickets"], self._epoch_arms["epoch"][self._firsts].tolist()
        return [
            Tally(
                config.name,
                epoch,
                list(range(len(config.arms))),
                list(range(len(config.metrics))),
                tickets[first : first + len(config.arms)].tolist(),
                self.table[start : start + len(config.arms), : cells.width(len(config.metrics))].tobytes(),
            )
            for config, epoch, first, start in zip(
                self._owners, epochs, self._firsts.tolist(), self._bounds[:-1].tolist(), strict=True
            )
        ]


def in_parts(tallies: list[Tally]) -> list[list[Tally]]:
    """At least one part, each small enough for a Kafka record."""
    parts: list[list[Tally]] = [[]]
    size = 0
    for item in tallies:
        item_bytes = len(item.packed_cells) + 5 * len(item.tickets) + 4 * len(item.experiment) + 20
        if size + item_bytes > MAX_RECORD_BYTES:
            parts.append([])
            size = 0
        parts[-1].append(item)
        size += item_bytes
    return parts
