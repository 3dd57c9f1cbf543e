"""The rule that says whether an outcome counts for a window. Closing and sightings both go by it."""

from enum import IntEnum

import numpy as np

from stream_app.engine.compiled import compiled
from stream_app.engine.log.records import TIMED_BY_WORKER, UNDATED, Rows

# A slow producer's arrival is put at the time when its input was last found empty, up to two fetches early.
# In a backlog its stamp is believed, which is as skewed as its clock.
ESTIMATE_SLACK_MS = 2_000


class Fate(IntEnum):
    COUNTED = 0
    LATE = 1
    REPEATED_ID = 2
    BEFORE_EXPOSURE = 3
    AFTER_WINDOW = 4


@compiled
def added_s(window: Rows) -> int:
    """How far its close has been put off."""
    return int(np.int64(max(window["delay_s"], window["retried_s"])))


@compiled
def arrival_of(window: Rows, window_ms: int) -> int:
    """Of its exposure."""
    return int(window["close_at"] - added_s(window) * 1_000 - window_ms - np.int64(window["grace"]))


@compiled
def decided_from(window: Rows, window_ms: int) -> int:
    """The earliest time at which its decision can have been out."""
    latest_ms = arrival_of(window, window_ms) + np.int64(window["delay_s"]) * 1_000
    return int(latest_ms - np.int64(window["doubt_ms"]))


@compiled
def delay_for(outcome: Rows, window: Rows, window_ms: int) -> int:
    """In seconds. A late decision is no excuse for an outcome that was here before it."""
    slack_ms = 0 if outcome["exact_arrival"] else max(ESTIMATE_SLACK_MS, np.int64(window["skew"]))
    follows = outcome["arrival"] + slack_ms >= decided_from(window, window_ms)
    return int(np.int64(window["delay_s"])) if follows else 0


@compiled
def allowances(outcome: Rows, window: Rows, window_ms: int) -> tuple[int, int]:
    """By how many ms this outcome's `ts` may be past the window, and its arrival past the grace."""
    ts_s = arrival_s = delay_for(outcome, window, window_ms)
    if outcome["flags"] & TIMED_BY_WORKER:
        arrival_s = max(arrival_s, int(np.int64(window["retried_s"])))
        if outcome["flags"] & UNDATED:
            ts_s = max(ts_s, int(np.int64(window["undated_s"])))
    return ts_s * 1_000, arrival_s * 1_000


@compiled
def patience_ms(grace_ms: int, skew_ms: int, least_ms: int, exact_arrival: bool) -> int:
    """How long an outcome waits for its exposure. An arrival that is a producer's stamp is as skewed as its
    clock."""
    return max(grace_ms, least_ms, 0 if exact_arrival else skew_ms)


@compiled
def waits_for(outcome: Rows, window: Rows, experiment: Rows) -> bool:
    """Whether the two meet at all."""
    grace_ms, skew_ms = int(np.int64(window["grace"])), int(np.int64(window["skew"]))
    waited_ms = arrival_of(window, experiment["window"][window["span"]]) - outcome["arrival"]
    return bool(
        waited_ms
        <= patience_ms(grace_ms, skew_ms, int(experiment["least_wait"]), outcome["exact_arrival"] != 0)
    )


@compiled
def fate_of(outcome: Rows, window: Rows, window_ms: int, repeated: bool) -> Fate:
    elapsed_ms = outcome["ts"] - window["ts"]
    longer_ms, later_ms = allowances(outcome, window, window_ms)
    if outcome["arrival"] >= window["close_at"] - added_s(window) * 1_000 + later_ms:
        return Fate.LATE
    if repeated:
        return Fate.REPEATED_ID
    if elapsed_ms < 0:
        # Skew is no excuse for what was here before the arm was drawn.
        came_first = outcome["exact_arrival"] != 0 and outcome["arrival"] < arrival_of(window, window_ms)
        if came_first or -elapsed_ms >= np.int64(window["skew"]):
            return Fate.BEFORE_EXPOSURE
    return Fate.AFTER_WINDOW if elapsed_ms >= window_ms + longer_ms else Fate.COUNTED
