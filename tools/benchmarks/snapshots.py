"""Bytes of snapshots for each event, and the restart that they leave, when windows last a week.

One of 8 shards takes its part of 64 events a second for 16 simulated days. Live, each event is a record of
its own. Here many share one, which counts towards the next snapshot as they all would.
"""

import argparse
import time
from unittest.mock import patch

import numpy as np

from stream_app.engine.assign import snapshots
from stream_app.engine.hashing import TICKETS, name_hash
from stream_app.engine.log.codec import pack
from stream_app.engine.log.records import (
    DIRECT_INPUT,
    EXPOSURE_ROW,
    NO_OFFSET,
    OUTCOME_ROW,
    Exposures,
    InputTopic,
    Outcomes,
    PackedTexts,
    Watermark,
)
from tools.support.lone_shard import LoneShard
from tools.support.rig import T0, design

DAY_MS = 86_400_000
EXPOSURES, OUTCOMES, STEP_MS = 360, 120, 60_000  # 8 events a second


def texts(count):
    return PackedTexts(b"", bytes(2 * count))


def rows_of(dtype, keys, at_ms, rng):
    rows = np.zeros(len(keys), dtype)
    rows["offset"], rows["key"] = NO_OFFSET, keys
    rows["arrival"] = at_ms + np.sort(rng.integers(0, STEP_MS, len(keys)))
    rows["ts"] = rows["arrival"] - rng.integers(0, 200, len(keys))
    return rows


def records(days, rng):
    """Outcomes come a day after their exposures on average, each with an id and a price."""
    steps = days * DAY_MS // STEP_MS
    keys = rng.integers(0, 2**64, steps * EXPOSURES, np.uint64)
    for step in range(steps):
        at_ms, seen = T0 + step * STEP_MS, (step + 1) * EXPOSURES
        exposures = rows_of(EXPOSURE_ROW, keys[seen - EXPOSURES : seen], at_ms, rng)
        exposures["salt"], exposures["ticket"] = name_hash("shop"), rng.integers(0, TICKETS, EXPOSURES)
        back = rng.exponential(EXPOSURES * DAY_MS / STEP_MS, OUTCOMES).astype(int) % seen
        outcomes = rows_of(OUTCOME_ROW, keys[seen - 1 - back], at_ms, rng)
        outcomes["metric"], outcomes["value"] = name_hash("revenue"), rng.integers(1, 20_000, OUTCOMES) / 100
        outcomes["id"] = rng.integers(1, 2**64, OUTCOMES, np.uint64)
        yield [
            Exposures([DIRECT_INPUT], exposures.tobytes(), [texts(EXPOSURES)]),
            Outcomes([DIRECT_INPUT], outcomes.tobytes(), [texts(OUTCOMES)] * 2, texts(OUTCOMES), True),
            Watermark(at_ms + STEP_MS, [InputTopic("clock", 1, {0: at_ms + STEP_MS})]),
        ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--days", type=int, default=16)
    days, durable = parser.parse_args().days, LoneShard(design(window="7d", grace="1m")).durable
    stored, written, gap, longest_gap = {}, np.zeros(days), 0, 0
    with patch.object(snapshots, "RECORD_WORK", snapshots.RECORD_WORK * (EXPOSURES + OUTCOMES) // 3):
        for step, some in enumerate(records(days, np.random.default_rng(0))):
            for record in some:
                durable.apply(pack(record), silent=True)
            gap += EXPOSURES + OUTCOMES
            if durable.snapshot_is_due():
                writes, longest_gap, gap = durable.snapshot(), max(gap, longest_gap), 0
                parts = dict(part for round_ in writes.rounds for part in round_.snapshot_parts[0])
                written[step * STEP_MS // DAY_MS] += sum(len(k) + len(v or b"") for k, v in parts.items())
                stored = {key: data for key, data in (stored | parts).items() if data}
                writes.on_acknowledged()
    started, by_day = time.process_time(), written / ((EXPOSURES + OUTCOMES) * DAY_MS / STEP_MS)
    restored = snapshots.DurableShard(0, stored).shard
    print(f"bytes an event: {by_day.mean():.0f}; by day: {' '.join(f'{each:.0f}' for each in by_day)}")
    print(f"last snapshot: {sum(map(len, stored.values())) / 1e6:.0f} MB for {restored.units.size:,} units")
    print(
        f"loading it: {time.process_time() - started:.1f} CPU s; then up to {longest_gap:,} events to replay"
    )


if __name__ == "__main__":
    main()
