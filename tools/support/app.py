"""A small past with segments, covariates and a ratio, and its own books."""

import json
import random
from collections import Counter
from dataclasses import dataclass

from stream_app.engine.log.records import Apply
from stream_app.model.definitions import parse_definitions
from tools.support.shop import events

ROUND_MS = 250
UNDECLARED = {"email": "ann@example.com", "plan": "platinum", "balance": 123456.5}
DESIGN = """
arms = ["control", "green"]
metrics = [
  { name = "order" },
  { name = "spend", kind = "sum", range = [0, 100] },
  { name = "basket", kind = "ratio", of = "spend", per = "order" },
  { name = "refund", window = "1h" },
]
window = "100ms"
grace = "100ms"
segments = { platform = ["ios", "android"] }
covariates = { order = "visits", spend = "spent" }
"""
NAMES = PERSONAL, EXTERNAL = "app", "mailing"
CONFIG = f"""
[experiments.{PERSONAL}]{DESIGN}personalise = true

[experiments.{EXTERNAL}]{DESIGN}policy = "external"
"""
LIKED = {"ios": "green", "android": "control", "blackberry": None}


@dataclass
class Visit:
    experiment: str
    unit: str
    platform: str
    covariates: dict  # by metric
    luck: float
    decision: dict | None = None

    @property
    def segment(self):
        return f"platform={self.platform if LIKED[self.platform] else 'other'}"

    @property
    def spend(self):
        orders = self.luck < (0.8 if LIKED[self.platform] == self.decision["arm"] else 0.2)
        return (5 + self.covariates.get("spend", 0)) * orders

    def exposure(self):
        names = {"order": "visits", "spend": "spent"}
        attributes = {names[metric]: value for metric, value in self.covariates.items()}
        event = {"experiment": self.experiment, "unit": self.unit}
        if self.experiment == EXTERNAL:
            is_green = self.unit.endswith(tuple("012"))
            event |= {"arm": "green" if is_green else "control", "propensity": 0.3 if is_green else 0.7}
        return event | {"attributes": attributes | {"platform": self.platform} | UNDECLARED}

    def outcomes(self):
        amounts = {"order": 1, "spend": self.spend} if self.spend else {}
        return [{"unit": self.unit, "metric": metric, "value": value} for metric, value in amounts.items()]


def visitors(round_, count):
    """So many of each experiment, without their decisions."""
    rng, found = random.Random(round_), []
    for name, number in ((name, number) for number in range(count) for name in NAMES):
        numbers = {"order": rng.randint(1, 9), "spend": rng.randint(4, 200) / 4}
        known = {metric: value for metric, value in numbers.items() if rng.random() < 0.7}
        found.append(Visit(name, f"{name}-{round_}-{number}", rng.choice(list(LIKED)), known, rng.random()))
    return found


def run_app(pipeline, start_ms, rounds=6, count=60):
    """Returns the visits. The last round's windows are all open, and so is everyone's for a refund."""
    pipeline.execute(Apply(start_ms, parse_definitions(CONFIG).experiments))
    visits = []
    for round_ in range(rounds):
        now_ms, own = start_ms + round_ * ROUND_MS, visitors(round_, count)
        pipeline.advance(now_ms)
        for visit, line in zip(own, pipeline.assign(events(*map(Visit.exposure, own)), now_ms), strict=True):
            visit.decision = json.loads(line)
        pipeline.record(events(*(each for visit in own for each in visit.outcomes())), now_ms + 1)
        visits += own
    pipeline.advance(now_ms + 2)
    return visits


def recount(visits):
    """As `segment_totals` has it once all have closed."""
    units, orders, spend = Counter(), Counter(), Counter()
    for visit in visits:
        cell = visit.experiment, visit.segment, visit.decision["arm"]
        units[cell] += 1
        orders[cell] += bool(visit.spend)
        spend[cell] += visit.spend
    return {
        (*cell, metric): (count, count, totals[cell])
        for cell, count in units.items()
        for metric, totals in {"order": orders, "spend": spend, "refund": Counter()}.items()
    }
