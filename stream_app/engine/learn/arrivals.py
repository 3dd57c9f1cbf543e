"""How an experiment's outcomes have come in, by metric and arm. The checks of the data read this."""

from collections import Counter

import numpy as np

from stream_app.engine.log import cells
from stream_app.engine.log.records import Rows
from stream_app.stats.arrays import Floats
from stream_app.stats.memory import Remembered

COUNTERS = ("counted", "late", "early", "just_after")
MAX_SIMILAR_NAMES = 8


class Arrivals(Remembered):
    REMEMBERED = (
        *COUNTERS,
        *(
            "squares",
            "unmatched",
            "closed",
            "quiet_closed",
            "entered_by_last",
            "last_ms",
            "longest_silence_ms",
        ),
        "first_drawn_ms",
    )

    def __init__(self, arms: int, metrics: int) -> None:
        self.counted, self.late, self.early, self.just_after = np.zeros((4, metrics, arms), np.int64)
        self.squares = np.zeros((metrics, arms))  # of rewards so far
        self.unmatched = np.zeros(metrics, np.int64)
        # Closed units: all of them, and those since the last one that scored.
        self.closed, self.quiet_closed = np.zeros((2, metrics, arms), np.int64)
        # As of the last outcome that counted.
        self.entered_by_last, self.last_ms, self.longest_silence_ms = np.zeros((3, metrics, arms), np.int64)
        self.first_drawn_ms = 0

    def enter(self, drawn_ms: int) -> None:
        self.first_drawn_ms = min(self.first_drawn_ms or drawn_ms, drawn_ms)

    def sight(self, rows: Rows, squares: Floats, entered: list[int], at_ms: int) -> None:
        where = rows["metric"], rows["arm"]
        before = self.counted.copy()
        for name in COUNTERS:
            np.add.at(getattr(self, name), where, rows[name])
        np.add.at(self.squares, where, squares)
        heard = self.counted > before
        silence_ms = at_ms - np.maximum(self.last_ms, self.first_drawn_ms)
        np.maximum(self.longest_silence_ms, silence_ms, out=self.longest_silence_ms, where=heard)
        np.copyto(self.last_ms, at_ms, where=heard)
        np.copyto(self.entered_by_last, entered, where=heard)

    def close(self, metrics: list[int], tallies: cells.Cells) -> None:
        """[tally, arm, column], oldest first."""
        closed = tallies[..., cells.CLOSED, None]
        scored = (tallies[..., cells.SQUARES_HIGH] | tallies[..., cells.SQUARES_LOW]) > 0
        is_quiet = ~np.logical_or.accumulate(scored[::-1])[::-1]
        self.closed[metrics] += closed.sum(axis=0).T
        self.quiet_closed[metrics] = (
            self.quiet_closed[metrics] * is_quiet[0].T + (closed * is_quiet).sum(axis=0).T
        )


def add_similar_names(held: dict[str, int], more: dict[str, int]) -> dict[str, int]:
    return dict((Counter(held) + Counter(more)).most_common(MAX_SIMILAR_NAMES))
