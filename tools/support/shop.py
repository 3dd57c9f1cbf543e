"""A small past for a data folder, with its own books to check an audit against."""

import json
import random
from collections import Counter
from contextlib import closing, contextmanager

from stream_app.audit.folder import FolderLogs
from stream_app.engine.log.records import Apply, Change
from stream_app.model.definitions import parse_definitions
from stream_app.runtime.embedded.pipeline import Pipeline
from stream_app.runtime.embedded.store import Store

START_MS = 1_767_225_600_000
ROUND_MS = 4_000
CONFIG = """
[experiments.checkout]
arms = ["control", "green", "blue"]
metrics = [{ name = "purchase" }, { name = "revenue", kind = "sum", range = [-10, 50] }]
window = "5s"
grace = "1s"

[experiments."bannière [b]"]
arms = ["old", 'the "new" one']
metrics = [{ name = "click" }, { name = "purchase" }]
window = "9s"
grace = "1s"
policy = "thompson"
"""
BANNER = "bannière [b]"
RATES = {"control": 0.2, "green": 0.6, "blue": 0.3}
PRICES_CENTS = (499, 1999, 7550, -300)


def events(*dicts):
    return [json.dumps(each).encode() for each in dicts]


def run_shop(folder, shards=2, rounds=8, units=40):
    """Returns {(unit, metric): value} for `checkout`. The banner is paused, resumed and then shipped."""
    rng, books = random.Random(3), Counter()
    changes = {2: ("paused", None), 3: ("running", None), rounds - 2: ("shipped", "old")}
    with closing(Store(folder, create=True, shards=shards)) as store:
        pipeline = Pipeline(store)
        pipeline.execute(Apply(START_MS, parse_definitions(CONFIG).experiments))
        for round_ in range(rounds):
            now_ms = START_MS + round_ * ROUND_MS
            if round_ in changes:
                pipeline.execute(Change(now_ms, BANNER, *changes[round_]))
            fresh = [f"u{round_ * units + number}" for number in range(units)]
            visitors = [*fresh, 'ü"\n', "u0"]
            exposures = [
                {"experiment": name, "unit": unit} for unit in visitors for name in ("checkout", BANNER)
            ]
            outcomes = [{"unit": "nobody", "metric": "purchase"}]
            for decision in map(json.loads, pipeline.assign(events(*exposures), now_ms)):
                unit = decision["unit"]
                if decision["experiment"] == BANNER:
                    outcomes += [{"unit": unit, "metric": "click"}] * (rng.random() < 0.3)
                elif decision["reason"] == "new" and rng.random() < RATES[decision["arm"]]:
                    cents = rng.choice(PRICES_CENTS)
                    books[unit, "purchase"], books[unit, "revenue"] = 1, min(cents, 5_000) / 100
                    order = {"unit": unit, "metric": "revenue", "value": cents / 100, "id": f"order-{unit}"}
                    outcomes += [order, order, {"unit": unit, "metric": "purchase"}]
            pipeline.record(events(*outcomes), now_ms + 500)
            pipeline.advance(now_ms + ROUND_MS - 1)
    return books


@contextmanager
def folder_logs(folder):
    with closing(Store(folder)) as store:
        yield FolderLogs(store)
