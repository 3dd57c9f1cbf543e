"""How an experiment's outcomes have come in, by metric and arm. The checks of the data read this."""

from collections import Counter

import numpy as np

from stream_app.engine.learn.silences import Silences
from stream_app.engine.log import cells
from stream_app.engine.log.records import Rows
from stream_app.stats.growth import widened
from stream_app.stats.memory import Remembered

COUNTERS = ("counted", "late", "early", "just_after")
MAX_SIMILAR_NAMES = 8


class Arrivals(Remembered):
    REMEMBERED = (*COUNTERS, "capped", "unmatched", "first_drawn_ms", "silences")

    def __init__(self, arms: int, metrics: int) -> None:
        self.counted, self.late, self.early, self.just_after = np.zeros((4, metrics, arms), np.int64)
        self.capped = np.zeros((metrics, arms), np.int64)
        self.unmatched = np.zeros(metrics, np.int64)
        self.first_drawn_ms = 0
        self.silences = Silences(arms, metrics)

    def grow_from(self, old: "Arrivals") -> None:
        had, has = old.counted.shape[1], self.counted.shape[1]
        state = widened(old.save(""), Arrivals(had, len(old.counted)).save(""), self.save(""))
        for name, array in state.items():
            if name.startswith(".silences.") and array.shape[-1] == has + 1:  # its last column is of all arms
                array[..., [had, has]] = array[..., [has, had]]
        self.load("", state)

    def enter(self, drawn_ms: int) -> None:
        self.first_drawn_ms = min(self.first_drawn_ms or drawn_ms, drawn_ms)

    def sight(self, rows: Rows) -> None:
        for name in COUNTERS:
            np.add.at(getattr(self, name), (rows["metric"], rows["arm"]), rows[name])

    def close(self, metrics: list[int], tallies: cells.Cells) -> None:
        """[tally, arm, column], oldest first."""
        self.capped[metrics] += tallies[..., cells.CAPPED].sum(axis=0).T
        self.silences.close(metrics, tallies)


def add_similar_names(held: dict[str, int], more: dict[str, int]) -> dict[str, int]:
    return dict((Counter(held) + Counter(more)).most_common(MAX_SIMILAR_NAMES))
