"""The bytes that learn writes to the policy table's changelog, in Kafka's batches, on simulated time.

python -m tools.benchmarks.changelog [--experiments 50] [--rate 200] [--seconds 180] [--window-s 10]
"""
# mypy: allow-untyped-calls

import argparse
import json
from collections import Counter
from typing import Any

from stream_app.runtime.kafka.wire.batches import batches_of
from tools.support.live_learn import LiveLearn

KINDS = ("policy/", "command/", "/fresh/", "/checkpoint", "/restart")


def measure(experiments: int, ended: int, rate: int, seconds: int, window_s: int) -> list[dict[str, Any]]:
    """For each third of the run."""
    engine, thirds = LiveLearn(experiments, ended, window_s), []
    for _ in range(3):
        first, length_s = len(engine.batches), seconds // 3
        engine.run(length_s, rate)
        batches, by_kind = engine.batches[first:], Counter[str]()
        rows = [row for batch in batches for row in batch]
        for key, data in rows:
            by_kind[next((kind for kind in KINDS if key.startswith(kind)), "rows")] += len(key) + len(data)
        stored = [
            each
            for batch in batches
            for each in batches_of(((k.encode(), v, []) for k, v in batch), compress=True)
        ]
        whole_rows = sum(key in engine.table.experiments for key, _ in rows)
        thirds.append(
            {
                "gb_a_day": round(sum(map(len, stored)) / length_s * 86_400 / 1e9, 2),
                "bytes_a_second": {kind: size // length_s for kind, size in by_kind.most_common()},
                "bytes_a_row": by_kind["rows"] // max(whole_rows, 1),
                "seconds_between_rows": whole_rows and round(length_s * experiments / whole_rows, 1),
            }
        )
    return thirds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    defaults = {"experiments": 50, "ended": 0, "rate": 200, "seconds": 180, "window-s": 10}
    for option, default in defaults.items():
        parser.add_argument(f"--{option}", type=int, default=default)
    for third in measure(**vars(parser.parse_args())):
        print(json.dumps(third))
