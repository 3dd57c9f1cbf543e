"""A steady, seeded load with every awkward kind of event, sent to any partition.

Each outcome's fate is the same however long its unit's decision was delayed, so that a recount can be exact.
"""

import json
import random
import threading
import time
from collections import defaultdict, deque

from kafka import KafkaProducer

from tools.kafka.follower import IMPATIENT
from tools.kafka.operating import NAME
from tools.kafka.verifier import ROUNDING_MS, SETTLING_MS

WINDOW_MS, GRACE_MS, CAP_CENTS = 4_000, 2_000, 10_000
EXPERIMENTS = {"steady": "exp3eg", "restless": "thompson"}  # Thompson's propensities never settle
CONFIG = "".join(
    f"""
[experiments.{name}]
arms = ["a", "b", "c"]
metrics = [{{ name = "purchase" }}, {{ name = "revenue", kind = "sum", range = [0, {CAP_CENTS // 100}] }}]
window = "{WINDOW_MS}ms"
grace = "{GRACE_MS}ms"
policy = "{policy}"
"""
    for name, policy in EXPERIMENTS.items()
)
SOURCE = """
[sources.web]
topic = "%s.tracks"
ts = "timestamp"
exposures = [{ where = { type = "exposures" }, unit = "user.id", experiment = "properties.experiment" }]
outcomes = [
  { where = { type = "order" }, unit = "user.id", metric = "purchase", value = "properties.value" },
  { where = { type = "order" }, unit = "user.id", metric = "revenue", value = "properties.value" },
]
"""
TOPICS = "exposures", "outcomes", "tracks"
SHOPPER, LATECOMER = "shopper-", "-0"  # how their ids start, and end
STEP_MS = 100
NEWCOMERS_A_STEP, REGULARS = 3, 20  # of the operator's experiment
# An event is given up, not sent late: one that a broker stamped at an unplanned time could go either way.
OVERDUE_MS, DELIVERY_MS = 500, 1_000
HASTY = IMPATIENT | {
    "enable_idempotence": False,
    "acks": 1,
    "retries": 0,
    "linger_ms": 5,
    "request_timeout_ms": DELIVERY_MS - 100,
    "delivery_timeout_ms": DELIVERY_MS,
}
SHOP_REACTION_MS = 700
NEVER_MS = 24 * 3_600_000


def now_ms():
    return int(time.time() * 1000)


class Traffic(threading.Thread):
    """Sends from entry as a context manager until `finish`, and keeps the shop open until exit."""

    def __init__(self, brokers, prefix, events_per_s, seed):
        super().__init__(daemon=True)
        self.error, self.is_paused = None, False
        self._prefix, self._units_a_step = prefix, max(1, events_per_s * STEP_MS // 2_000)
        self._rng, self._finishing = random.Random(seed), threading.Event()
        self._producer = KafkaProducer(bootstrap_servers=brokers, **HASTY)
        self._planned = defaultdict(list)  # by step
        self._decided, self._late = deque(), deque()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self._finishing.set()
        self.join()
        self._producer.close(timeout=5)

    def finish(self):
        self._finishing.set()
        self.join()
        self._producer.flush()
        if self.error:
            raise self.error

    def on_first_decision(self, decision, published_ms):
        """The shop shows the arm, and only then has an outcome, which it sends with no time."""
        unit = decision["unit"]
        if not unit.startswith(SHOPPER):
            if unit.endswith(LATECOMER):
                self._decided.append((now_ms(), unit, decision["ts"]))
        elif now_ms() - published_ms < SHOP_REACTION_MS:
            self._send("outcomes", json.dumps({"unit": unit, "metric": "purchase", "value": 1}))

    def plan_late_outcomes(self, calm_ms):
        """For units whose windows cannot be put off past this time, once those have surely closed."""
        while self._decided and self._decided[0][0] < calm_ms - SETTLING_MS:
            _, unit, ts = self._decided.popleft()
            outcome = {"unit": unit, "metric": "revenue", "value": 5, "ts": ts + WINDOW_MS // 2}
            self._late.append((calm_ms + ROUNDING_MS + WINDOW_MS + GRACE_MS, json.dumps(outcome)))

    def run(self):
        try:
            self._send_steps()
        except Exception as error:
            self.error = error

    def _send_steps(self):
        started_ms, step = now_ms(), 0
        while not self._finishing.is_set() or self._planned:
            due_ms = started_ms + step * STEP_MS
            time.sleep(max(0, due_ms - now_ms()) / 1000)
            if not self._finishing.is_set() and now_ms() < due_ms + OVERDUE_MS:
                self._plan(step, due_ms)
            for topic, value in self._planned.pop(step, []):
                if now_ms() < due_ms + OVERDUE_MS:
                    self._send(topic, value)
            while self._late and self._late[0][0] < now_ms():
                self._send("outcomes", self._late.popleft()[1])
            step += 1

    def _send(self, topic, value):
        if not self.is_paused:
            name = f"{self._prefix}.{topic}"
            partition = random.randrange(len(self._producer.partitions_for(name)))
            self._producer.send(name, value.encode(), partition=partition)

    def _plan(self, step, ts):
        rng = self._rng
        for number in range(self._units_a_step):
            if number % 10 == 1:
                exposure = {"experiment": rng.choice(list(EXPERIMENTS)), "unit": f"{SHOPPER}{step}-{number}"}
                self._planned[step].append(("exposures", json.dumps(exposure)))
            else:
                self._plan_unit(step, f"{step}-{number}", ts)
        self._planned[step].append((rng.choice(TOPICS), f'{{"broken": {step}'))
        self._plan_operated(step, ts)

    def _plan_operated(self, step, ts):
        newcomers = [f"newcomer-{step}-{number}" for number in range(NEWCOMERS_A_STEP)]
        for unit in [*newcomers, f"regular-{step % REGULARS}"]:
            bot = {"attributes": {"bot": True}} if self._rng.random() < 0.1 else {}
            exposure = {"experiment": NAME, "unit": unit, "ts": ts} | bot
            self._planned[step].append(("exposures", json.dumps(exposure)))
        for unit in newcomers:
            outcome = {"unit": unit, "metric": self._rng.choice(("signup", "upgrade")), "ts": ts}
            self._planned[step].append(("outcomes", json.dumps(outcome)))

    def _plan_unit(self, step, unit, ts):
        rng = self._rng
        # So that some outcomes come first, a few by too much.
        exposed = step + rng.choice((0, 0, 0, 0, 19, 30))
        # An outcome that is late in one experiment might not be in the other.
        is_in_both = rng.random() < 0.2 and not unit.endswith(LATECOMER)
        for experiment in rng.sample(list(EXPERIMENTS), 1 + is_in_both):
            self._plan_event(exposed, "exposures", experiment=experiment, unit=unit, ts=ts)
            if rng.random() < 0.15:
                again = exposed + rng.choice((0, 3, 70))
                self._plan_event(again, "exposures", experiment=experiment, unit=unit, ts=ts + 1)
        while rng.random() < 0.35:
            sent = step + rng.randrange(30)
            # A late decision stretches the window, but not for an outcome that came before its exposure.
            comes_first = (exposed - sent) * STEP_MS > OVERDUE_MS + DELIVERY_MS
            after_ms = rng.randrange(-100, WINDOW_MS + 500 * comes_first)
            self._plan_event(
                sent,
                "outcomes",
                unit=unit,
                metric=rng.choice(("purchase", "revenue")),
                value=rng.randrange(-2_000, 9_000) / 100,
                ts=ts + (after_ms if rng.random() < 0.9 else rng.choice((-NEVER_MS, NEVER_MS))),
                id=rng.choice((None, "x", "y")),
            )

    def _plan_event(self, step, topic, **event):
        if self._rng.random() < 0.2:
            kind = topic if topic == "exposures" else self._rng.choice(("order", "order", "page"))
            event = {
                "type": kind,
                "user": {"id": event["unit"]},
                "timestamp": event["ts"],
                "properties": event,
            }
            topic = "tracks"
        self._planned[step].append((topic, json.dumps(event)))
