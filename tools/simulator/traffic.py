"""What users do to a deployment: experiments, commands, and events both good and bad."""

import json
from contextlib import suppress
from datetime import UTC, datetime, timedelta

from msgspec.structs import replace

from stream_app.engine.learn import commands
from stream_app.engine.log.records import Apply, Change, Switch, TopicStart
from stream_app.engine.policy_table import PolicyTable
from stream_app.errors import ArmstreamError
from stream_app.model.config import RULES, ExperimentConfig, Metric, with_current_rules
from stream_app.model.definitions import parse_definitions
from stream_app.stats.policies import POLICIES
from tools.simulator.cluster import GRAIN_MS, Entry

METRICS = [
    Metric("click"),
    Metric("revenue", "sum", (0, 50)),
    Metric("margin", "sum", (-20, 30), "lower"),
]
VALUES = [0, 1, 0.01, 19.99, 30, 50, 75.5, -0.25, -20, -60]
INVALID = [b"", b"{", b"\xff\xfe", b"[]", b'{"unit":null}', b'{"experiment":"nobody","unit":1}']
ACTIONS = [
    *("paused", "running", "running", "stopped", "shipped"),
    *("create", "retune", "redesign", "disable", "disable", "enable"),
]
LONGEST_GRACE_MS = 1_000
LONGEST_SKEW_MS = 10_000
WINDOWS_MS = [GRAIN_MS, 500, 1_000, 3_000, 5_000]
DAY_MS = 86_400_000
SOURCE = """
[sources.web]
topic = "tracks"
start = "%s"
ts = "at"
id = "message"
exposures = [{ where = { event = ["seen", "both"] }, unit = "anon", experiment = "about.test" }]
outcomes = [
  { where = { event = ["order", "both"] }, unit = ["user", "anon"], metric = "click" },
  { where = { event = ["order", "both"] }, unit = ["user", "anon"], metric = "revenue", value = "about.sum" },
]
"""


class Traffic:
    def __init__(self, cluster, rng):
        self.cluster, self.rng = cluster, rng
        self.configs, self._table, self._has_source = {}, PolicyTable(), False
        self._units, self._outcomes = [0], []
        # Outcomes wait for the longest grace or skew among live experiments with their metric. This one keeps
        # those constant.
        first = self._design("steady")
        others = [metric for metric in METRICS if metric.name not in {own.name for own in first.metrics}]
        first = replace(first, metrics=(*first.metrics, *others))
        first = replace(first, grace_ms=LONGEST_GRACE_MS, skew_ms=LONGEST_SKEW_MS, rules=RULES)
        self._apply(first, *(self._design(name) for name in ['é"\\', "third"][: rng.randint(0, 2)]))
        self._first_names = list(self.configs)
        if rng.random() < 0.5:
            self._add_source()

    def command(self):
        rng, name = self.rng, self.rng.choice(list(self.configs))
        config = self.configs[name]
        action = rng.choice(ACTIONS)
        if not self._has_source:
            self._add_source()
        elif action == "redesign":
            self._submit(
                Apply(self.cluster.now_ms, [self._design("never"), replace(config, window_ms=DAY_MS)])
            )
        elif action == "create":
            self._apply(self._design(f"later-{len(self.configs)}"))
        elif action == "retune":
            config = replace(with_current_rules(config), policy=self._policy(len(config.arms)))
            self._apply(config if name == "steady" else self._retimed(config))
        elif action in ("disable", "enable"):
            self._submit(Switch(self.cluster.now_ms, name, rng.choice(config.arms[1:]), action == "disable"))
        elif name != "steady" or action in ("paused", "running"):
            arm = rng.choice(config.arms) if action == "shipped" else None
            self._submit(Change(self.cluster.now_ms, name, action, arm))

    def exposure(self):
        rng = self.rng
        if rng.random() < 0.5:
            number = len(self._units)
            self._units.append(rng.choice([number, f"u{number}", f'"\n\\☃{number}']))
        # Users send to a new experiment once its command has returned.
        names = sorted({*self._first_names, *(self.configs.keys() & dict(self.cluster.policies))})
        return self._timed({"experiment": rng.choice(names), "unit": self._unit()})

    def outcome(self):
        rng = self.rng
        if self._outcomes and rng.random() < 0.25:  # a retry, or another outcome of the same kind
            return rng.choice(self._outcomes[-3:]) | rng.choice([{}, {"value": rng.choice(VALUES)}])
        unit = self._unit() if rng.random() < 0.9 else len(self._units) + rng.randint(0, 2)
        event = {"unit": unit, "metric": rng.choice([*[metric.name for metric in METRICS] * 3, "other"])}
        if rng.random() < 0.8:
            event["value"] = rng.choice(VALUES)
        if rng.random() < 0.5:
            event["id"] = rng.choice([0, "0", "order"])
        self._outcomes.append(self._timed(event))
        return self._outcomes[-1]

    def track(self):
        """A record of the source's topic, and the events that it has to give."""
        rng, seen = self.rng, self.exposure()
        kind, total = rng.choice(["page", "page", "seen", "order", "order", "both"]), rng.choice(VALUES)
        user, visitor = rng.choice([None, self._unit()]), seen["unit"]
        common = {
            "ts": seen.get("ts", self.cluster.now_ms),
            "id": rng.choice([0, "order", rng.randrange(1_000)]),
        }
        record = {
            "event": kind,
            "at": common["ts"],
            "message": common["id"],
            "user": user,
            "anon": visitor,
        }
        record["about"] = "anything" if kind == "page" else {"test": seen["experiment"], "sum": total}
        events = {"exposures": [seen | {"ts": common["ts"]}] * (kind in ("seen", "both")), "outcomes": []}
        if kind in ("order", "both"):
            units = dict.fromkeys(str(unit) for unit in (user, visitor) if unit is not None)
            events["outcomes"] += [{"unit": unit, "metric": "click", **common} for unit in units]
            events["outcomes"] += [
                {"unit": unit, "metric": "revenue", "value": total, **common} for unit in units
            ]
            if rng.random() < 0.05:
                del record["about"]["sum"]
                return record, None
        return record, events

    def produce(self, name):
        rng, now_ms, topic = self.rng, self.cluster.now_ms, self.cluster.inputs[name]
        if name == "tracks":
            record, events = self.track()
        else:
            record = self.exposure() if name == "exposures" else self.outcome()
            events = {name: [record]}
        entry = Entry(encode(record, rng), events, now_ms, now_ms)
        # The last of three or more partitions stays silent.
        entries = rng.choice(topic.partitions[: max(2, len(topic.partitions) - 1)])
        # Now and then a slow replica hides a record, and those behind it, for longer than any grace.
        hidden_ms = 2 * LONGEST_GRACE_MS if rng.random() < 0.01 else rng.randint(0, 200)
        entry.visible_ms = max(now_ms + hidden_ms, entries[-1].visible_ms if entries else 0)
        if rng.random() < 0.04:
            entry.value, entry.events = rng.choice(INVALID[1:4] if name == "tracks" else INVALID), None
        if rng.random() < 0.02:
            entry.state = "open"
        if not topic.stamped_by_broker and rng.random() < 0.15:
            entry.stamp_ms += rng.choice([-DAY_MS, -500, 500, DAY_MS])
        elif name == "outcomes":
            entry.by_http = rng.random() < 0.4
        entries.append(entry)
        return entry

    def retry(self, outcome):
        """Over HTTP."""
        now_ms, entries = self.cluster.now_ms, self.cluster.inputs["outcomes"].partitions[0]
        visible_ms = max(now_ms, entries[-1].visible_ms if entries else 0)
        value, events = encode(outcome, self.rng), {"outcomes": [outcome]}
        entries.append(Entry(value, events, now_ms, now_ms, visible_ms, by_http=True))

    def _unit(self):
        unit = self.rng.choice(self._units[-self.rng.choice([1, 4, 4, 12, 1000]) :])
        return str(unit) if self.rng.random() < 0.3 else unit

    def _timed(self, event):
        if self.rng.random() < 0.5:
            skew_ms = self.rng.choice([*range(-250, 300, GRAIN_MS), -DAY_MS, DAY_MS])
            event["ts"] = self.cluster.now_ms + skew_ms
        return event

    def _design(self, name):
        rng, arms = self.rng, ("control", "grün", 'b"', "d")[: self.rng.randint(2, 4)]
        metrics = tuple(rng.sample(METRICS, rng.choice([1, 2, 3, 3])))
        window_ms = rng.choice(WINDOWS_MS)
        config = ExperimentConfig(name, arms, metrics, window_ms, self._grace_ms(), self._policy(len(arms)))
        if rng.random() < 0.3:  # as an earlier release logged it
            return config
        others = [None] * 6 + [ms for ms in WINDOWS_MS if ms != window_ms]
        metrics = tuple(replace(metric, window_ms=rng.choice(others)) for metric in metrics)
        return self._retimed(replace(config, metrics=metrics, rules=RULES))

    def _retimed(self, config):
        skew_ms, cycle_ms = self.rng.choice([0, 200, 2_000]), self.rng.choice([0, 2_000, 84_000])
        return replace(config, grace_ms=self._grace_ms(), skew_ms=skew_ms, cycle_ms=cycle_ms)

    def _grace_ms(self):
        return self.rng.choice([0, 200, LONGEST_GRACE_MS])

    def _policy(self, arms):
        return self.rng.choice([name for name in POLICIES if name != "exp3e-paper" or arms == 2])

    def _apply(self, *configs):
        self.configs |= {config.name: config for config in configs}
        self._submit(Apply(self.cluster.now_ms, list(configs)))

    def _add_source(self):
        self._has_source, topic = True, self.cluster.inputs["tracks"]
        (source,) = parse_definitions(SOURCE % self.rng.choice(["earliest", "latest"])).sources
        offsets = [len(entries) * (source.start == "latest") for entries in topic.partitions]
        # A sender is told the high watermark.
        offsets = [
            min(offset, topic.fetch(n, 0, 0, self.cluster.now_ms)[2]) for n, offset in enumerate(offsets)
        ]
        self._submit(Apply(self.cluster.now_ms, [], [source], {"tracks": TopicStart(topic.id, offsets)}))

    def _submit(self, command):
        """The sender's table is often behind, which leaves learn to refuse."""
        log = self.cluster.tally_log
        table = self.cluster.follow(self._table) if self.rng.random() < 0.7 else self._table
        with suppress(ArmstreamError):
            commands.submit(
                command,
                PolicyTable() if isinstance(command, Apply) and self.rng.random() < 0.3 else table,
                log.append,
            )


def encode(event, rng):
    if "ts" in event and rng.random() < 0.2:
        moment = datetime(1970, 1, 1, tzinfo=UTC) + timedelta(milliseconds=event["ts"])
        event = event | {"ts": moment.isoformat()}
    return json.dumps(event, ensure_ascii=rng.random() < 0.5).encode()
