"""The peers' job for one partition, over any key-value store. jvm/Job.java does the same.

A unit's result is added to a bucket of units that share a deadline, so closing windows is folding a few
buckets into the totals, with no second look at each unit.
"""

from typing import Any, Protocol

from xxhash import xxh3_64_intdigest

BUCKET_MS = 500
# A cell of the totals: closed units, purchases, revenue and revenue squared.
CELL = 4


class Store(Protocol):
    def get(self, key: str, /) -> Any: ...

    def set(self, key: str, value: Any, /) -> None: ...


class Job:
    def __init__(self, settings: dict[str, Any], partition: int) -> None:
        self._partition = partition
        self._experiments = {name: index for index, name in enumerate(settings["experiments"])}
        self._arms = settings["arms"]
        self._cells = len(self._experiments) * len(self._arms)
        self._window_ms = settings["window_ms"]
        self._grace_ms = settings["grace_ms"]
        self._revenue_cap = settings["revenue_cap"]
        self._exposures_read_to = self._outcomes_read_to = self._next_close = 0

    def expose(self, store: Store, experiment: str, unit: str, ts: int, offset: int, arrival: int) -> Any:
        """Return the decision."""
        if not self._exposures_read_to and store.get("closed") is None:
            store.set("closed", (arrival // BUCKET_MS, [0] * (CELL * self._cells)))
        self._exposures_read_to = arrival
        entry, outcomes = store.get(unit) or (None, [])
        reason = "sticky"
        if entry is None:
            reason = "new"
            arm = xxh3_64_intdigest(f"{experiment}:{unit}".encode()) * len(self._arms) >> 64
            entry = (self._experiments[experiment] * len(self._arms) + arm, ts, arrival)
            store.set(unit, (entry, outcomes))
            self._add(store, entry, (1, *self._score(entry, outcomes)))
        return {
            "id": f"{self._partition}-{offset}",
            "experiment": experiment,
            "unit": unit,
            "arm": self._arms[entry[0] % len(self._arms)],
            "propensity": 1 / len(self._arms),
            "epoch": 0,
            "reason": reason,
            "ts": ts,
        }

    def observe(
        self, store: Store, unit: str, metric: str, value: float, outcome_id: str, ts: int, arrival: int
    ) -> None:
        self._outcomes_read_to = arrival
        entry, before = store.get(unit) or (None, [])
        if any(seen[0] == outcome_id and seen[1] == metric for seen in before):
            return
        after = [*before, (outcome_id, metric, value, ts, arrival)]
        store.set(unit, (entry, after))
        if entry is not None:
            scores = zip(self._score(entry, after), self._score(entry, before), strict=True)
            self._add(store, entry, (0, *(new - old for new, old in scores)))

    def close(self, store: Store) -> Any:
        """Fold the buckets that both topics have been read past. Return the totals if that was any."""
        watermark = min(self._exposures_read_to, self._outcomes_read_to) // BUCKET_MS
        if watermark <= self._next_close:
            return None
        self._next_close = watermark
        first, totals = store.get("closed")
        for bucket in range(first, watermark):
            for cell in range(self._cells):
                for column, value in enumerate(store.get(f"{bucket}/{cell}") or ()):
                    totals[CELL * cell + column] += value
        store.set("closed", (max(first, watermark), totals))
        return {"partition": self._partition, "totals": totals}

    def _score(self, entry: Any, outcomes: list[Any]) -> tuple[float, float, float]:
        if not outcomes:
            return 0, 0, 0
        _, exposed, arrived = entry
        purchased, revenue = 0, 0.0
        for _, metric, value, ts, arrival in outcomes:
            on_time = -self._grace_ms <= arrival - arrived < self._window_ms + self._grace_ms
            if on_time and exposed <= ts < exposed + self._window_ms:
                if metric == "revenue":
                    revenue += value
                elif metric == "purchase" and value > 0:
                    purchased = 1
        revenue = min(max(revenue, 0), self._revenue_cap)
        return purchased, revenue, revenue * revenue

    def _add(self, store: Store, entry: Any, change: tuple[float, ...]) -> None:
        cell, _, arrived = entry
        key = f"{(arrived + self._window_ms + self._grace_ms) // BUCKET_MS}/{cell}"
        units, purchases, revenue, squared = store.get(key) or (0, 0, 0, 0)
        store.set(key, (units + change[0], purchases + change[1], revenue + change[2], squared + change[3]))
