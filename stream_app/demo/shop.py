"""A shop whose true rates are known."""

import random
from collections import Counter
from collections.abc import Iterable
from itertools import combinations
from statistics import fmean

from stream_app.client import Decision, Outcome

EXPERIMENT = "checkout"
PURCHASE_RATES = {"control": 0.10, "green": 0.16, "blue": 0.12}
PRICES = (4.99, 19.99, 45.5)
REFUNDED_SHARE = 0.1
MEANS = {
    metric: {arm: rate * factor for arm, rate in PURCHASE_RATES.items()}
    for metric, factor in (("purchase", 1), ("revenue", fmean(PRICES)), ("refund", REFUNDED_SHARE))
}
# By metric, arm and versus.
TRUE_EFFECTS = {
    (metric, later, earlier): means[later] - means[earlier]
    for metric, means in MEANS.items()
    for earlier, later in combinations(means, 2)
}
CONFIG = f"""
[experiments.{EXPERIMENT}]
arms = {list(PURCHASE_RATES)}
metrics = [
  {{ name = "purchase" }},
  {{ name = "revenue", kind = "sum", range = [0, 50] }},
  {{ name = "refund", better = "lower" }},
]
window = "1s"
grace = "2s"
"""


class Shop:
    def __init__(self, seed: int | None) -> None:
        self._luck = random.Random(seed)
        self.shown: Counter[str] = Counter()
        self.purchases = 0

    @property
    def regret(self) -> float:
        """The purchases that showing the best arm to everyone would have added, in expectation."""
        best = max(PURCHASE_RATES.values())
        return sum(units * (best - PURCHASE_RATES[arm]) for arm, units in self.shown.items())

    def books(self) -> dict[str, int]:
        return {"units": self.shown.total(), "purchases": self.purchases}

    def visit(self, decisions: Iterable[Decision]) -> list[Outcome]:
        """What shoppers do on seeing these arms."""
        outcomes = []
        for decision in decisions:
            self.shown[decision.arm] += 1
            if self._luck.random() < PURCHASE_RATES[decision.arm]:
                self.purchases += 1
                values = {"purchase": 1, "revenue": self._luck.choice(PRICES)}
                if self._luck.random() < REFUNDED_SHARE:
                    values["refund"] = 1
                # They buy at once, so a slow machine cannot push a purchase out of its window.
                outcomes += [Outcome(decision.unit, *each, ts=decision.ts) for each in values.items()]
        return outcomes
