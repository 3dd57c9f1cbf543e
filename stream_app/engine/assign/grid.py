"""Units' counts and rewards in one table of cells: a row for each arm of each group of units."""

import numpy as np

from stream_app.engine.assign.attribution import Rewards
from stream_app.engine.assign.inverse_sums import InverseSums
from stream_app.engine.log import cells
from stream_app.engine.log.records import Rows
from stream_app.engine.texts import Integers


class Grid:
    def __init__(
        self, row: Integers, rows: int, metrics: int, tickets: Rows | None, rewards: Rewards | None
    ) -> None:
        """`row` is by unit, as are `tickets` if any is external. Units that enter have no `rewards`."""
        self.row, self.table = row, np.zeros((rows, cells.width(metrics)), "<i8")
        self.table[:, cells.CLOSED if rewards else cells.ENTERED] = np.bincount(row, minlength=rows)
        self.inverse = None if tickets is None else InverseSums(row, tickets, rows, metrics * bool(rewards))
        if rewards:
            self._add(rewards)

    def _add(self, rewards: Rewards) -> None:
        steps = np.rint(rewards.parts / cells.PARTS_OF_A_STEP).astype(np.int64)
        remainders = rewards.parts - steps * cells.PARTS_OF_A_STEP
        rest = remainders / cells.PARTS_OF_A_STEP
        squares = steps**2 + np.rint(rest * (2 * steps + rest)).astype(np.int64)
        high, low = np.divmod(squares, 1 << cells.LOW_BITS)
        first_cell = self.row[rewards.unit] * self.table.shape[1] + cells.width(rewards.metric)
        for column, amounts in enumerate([steps, remainders, high, low, rewards.capped.astype(np.int64)]):
            np.add.at(self.table.reshape(-1), first_cell + column, amounts)
        if self.inverse:
            self.inverse.add(rewards)
