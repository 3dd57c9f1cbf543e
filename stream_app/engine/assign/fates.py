"""The rule that says whether an outcome counts for a window. Closing and sightings both go by it."""

from enum import IntEnum

import numpy as np

from stream_app.engine.compiled import compiled
from stream_app.engine.log.records import Rows


class Fate(IntEnum):
    COUNTED = 0
    LATE = 1
    REPEATED_ID = 2
    BEFORE_EXPOSURE = 3
    AFTER_WINDOW = 4


@compiled
def arrival_of(window: Rows, window_ms: int) -> int:
    """Of its exposure."""
    return int(window["close_at"] - window_ms - np.int64(window["grace"]))


@compiled
def waits_for(outcome: Rows, window: Rows, window_ms: int) -> bool:
    """Whether the two meet at all. An arrival that is a producer's stamp is as skewed as its clock."""
    patience_ms = window["grace"] if outcome["exact_arrival"] else max(window["grace"], window["skew"])
    return bool(outcome["arrival"] >= arrival_of(window, window_ms) - np.int64(patience_ms))


@compiled
def fate_of(outcome: Rows, window: Rows, window_ms: int, repeated: bool) -> Fate:
    delay_ms = outcome["ts"] - window["ts"]
    if outcome["arrival"] >= window["close_at"]:
        return Fate.LATE
    if repeated:
        return Fate.REPEATED_ID
    if delay_ms < 0:
        # Skew is no excuse for what was here before the arm was drawn.
        came_first = outcome["exact_arrival"] != 0 and outcome["arrival"] < arrival_of(window, window_ms)
        if came_first or -delay_ms >= np.int64(window["skew"]):
            return Fate.BEFORE_EXPOSURE
    return Fate.AFTER_WINDOW if delay_ms >= window_ms else Fate.COUNTED
