"""What users do to a deployment: experiments, commands, and events both good and bad."""

import json
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from uuid import UUID

from msgspec.structs import replace

from stream_app.engine.learn import commands
from stream_app.engine.log.records import Apply, Change, Switch, TopicStart
from stream_app.engine.policy_table import PolicyTable
from stream_app.errors import ArmstreamError
from stream_app.model.config import RULES, ExperimentConfig, Metric, with_current_rules
from stream_app.model.definitions import parse_definitions
from stream_app.stats.policies import POLICIES
from tools.simulator.cluster import GRAIN_MS, Entry
from tools.simulator.spellings import folded, uuid_in

METRICS = [
    Metric("click"),
    Metric("revenue", "sum", (0, 50)),
    Metric("margin", "sum", (-20, 30), "lower"),
]
VALUES = [0, 1, 0.01, 19.99, 30, 50, 75.5, -0.25, -20, -60]
INVALID = [b"", b"{", b"\xff\xfe", b"[]", b'{"unit":null}', b'{"experiment":"nobody","unit":1}']
INVALID += [
    b'{"experiment":"nobody","unit":1,"metric":"click"}',
    b'{"experiment":"steady","unit":1,"arm":"control"}',
    b'{"experiment":"shadow","unit":1,"propensity":0.5}',
    b'{"experiment":"shadow","unit":1,"propensity":0.5,"arm":"none"}',
]
SPELLINGS = [str.lower, str.lower, str.upper, str.upper, str.title]
WRAPPINGS = ["%s"] * 6 + ["{%s}", "urn:uuid:%s"]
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
exposures = [
  { where = { event = ["seen", "both"] }, unit = "anon", experiment = "about.test" },
  { where = { event = "shown" }, unit = "anon", experiment = "about.test", arm = "arm", propensity = "p" },
]
outcomes = [
  { where = { event = ["order", "both"] }, unit = ["user", "anon"], metric = "click" },
  { where = { event = ["order", "both"] }, unit = ["user", "anon"], metric = "revenue", value = "about.sum" },
]
"""


class Traffic:
    def __init__(self, cluster, rng):
        self.cluster, self.rng = cluster, rng
        self.configs, self._table, self._has_source = {}, PolicyTable(), False
        self._units, self._outcomes, self._shown = [0], [], {}
        self._return_rate = rng.choice([0, 0.2, 0.5])  # of external units, so that their exposures cross
        # Those that outcomes name. Their grace and skew never rise, which an outcome may not have waited for.
        self._nameable = {"steady"}
        # Outcomes wait for the longest grace or skew among live experiments with their metric. This one keeps
        # those constant.
        first = self._design("steady")
        others = [metric for metric in METRICS if metric.name not in {own.name for own in first.metrics}]
        first = replace(first, metrics=(*first.metrics, *others))
        first = replace(first, grace_ms=LONGEST_GRACE_MS, skew_ms=LONGEST_SKEW_MS, rules=RULES)
        others = [self._design(name) for name in ['é"\\', "third"][: rng.randint(0, 2)]]
        self._apply(first, *others, *([self._external("shadow")] if rng.random() < 0.8 else []))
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
            self._apply(
                rng.choice([self._design, self._design, self._external])(f"later-{len(self.configs)}")
            )
        elif action == "retune":
            config = self._with_new_policy(with_current_rules(config))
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
            uuid = UUID(int=rng.getrandbits(128))
            forms = [number, f"u{number}", f'"\n\\☃{number}', str(uuid), rng.choice([str(uuid), uuid.hex])]
            self._units.append(rng.choice(forms))
        event = {"experiment": rng.choice(self._names()), "unit": self._unit()}
        if self._shown and rng.random() < self._return_rate:
            event["experiment"], event["unit"] = self._lately_shown()
        return self._timed(self._with_its_arm(event))

    def outcome(self):
        rng = self.rng
        if self._outcomes and rng.random() < 0.25:  # a retry, or another outcome of the same kind
            event = rng.choice(self._outcomes[-3:])
            changes = [{}, {"value": rng.choice(VALUES)}, self._scope(), {"unit": self._spelt(event["unit"])}]
            return event | rng.choice(changes)
        unit = self._unit() if rng.random() < 0.9 else len(self._units) + rng.randint(0, 2)
        if self._shown and rng.random() < self._return_rate:
            _, unit = self._lately_shown()
        event = {"unit": unit, "metric": rng.choice([*[metric.name for metric in METRICS] * 3, "other"])}
        if rng.random() < 0.8:
            event["value"] = rng.choice(VALUES)
        if rng.random() < 0.5:
            event["id"] = rng.choice([0, "0", "order"])
        self._outcomes.append(self._timed(event | (self._scope() if rng.random() < 0.25 else {})))
        return self._outcomes[-1]

    def track(self):
        """A record of the source's topic, and the events that it has to give."""
        rng, seen = self.rng, self.exposure()
        kind, total = rng.choice(["page", "page", "seen", "order", "order", "both"]), rng.choice(VALUES)
        user, visitor = rng.choice([None, self._unit()]), seen["unit"]
        if "arm" in seen and kind in ("seen", "both"):
            kind, seen = "shown", {"propensity": self._propensity()} | seen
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
        record |= {"arm": seen["arm"], "p": seen["propensity"]} if kind == "shown" else {}
        is_exposure = kind in ("seen", "both", "shown")
        events = {"exposures": [seen | {"ts": common["ts"]}] * is_exposure, "outcomes": []}
        if kind in ("order", "both"):
            units = [str(unit) for unit in (user, visitor) if unit is not None]
            units = units[: len(set(map(folded, units)))]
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
        return self._spelt(unit)

    def _spelt(self, unit):
        rng = self.rng
        if uuid := uuid_in(str(unit)):
            return rng.choice(WRAPPINGS if "-" in uuid else ["%s"]) % rng.choice(SPELLINGS)(uuid)
        return str(unit) if rng.random() < 0.3 else unit

    def _lately_shown(self):
        name, unit = self.rng.choice(list(self._shown)[-2:])
        return name, self._spelt(unit)

    def _names(self):
        """Users send to a new experiment once its command has returned."""
        return sorted({*self._first_names, *(self.configs.keys() & dict(self.cluster.policies))})

    def _scope(self):
        return {"experiment": self.rng.choice([name for name in self._names() if name in self._nameable])}

    def _with_its_arm(self, exposure):
        """The other system mostly repeats itself."""
        rng, config = self.rng, self.configs[exposure["experiment"]]
        if not config.is_external:
            return exposure
        arm = self._shown.setdefault((config.name, folded(str(exposure["unit"]))), rng.choice(config.arms))
        exposure["arm"] = rng.choice(config.arms) if rng.random() < 0.2 else arm
        if not config.weights or rng.random() < 0.5:
            exposure["propensity"] = self._propensity()
        return exposure

    def _propensity(self):
        return self.rng.choice([0.5, 0.25, 0.8, self.rng.randint(1_000, 999_000) / 1e6])

    def _timed(self, event):
        if self.rng.random() < 0.5:
            skew_ms = self.rng.choice([*range(-250, 300, GRAIN_MS), -DAY_MS, DAY_MS])
            event["ts"] = self.cluster.now_ms + skew_ms
        return event

    def _design(self, name, may_be_old=True):
        rng, arms = self.rng, ("control", "grün", 'b"', "d")[: self.rng.randint(2, 4)]
        metrics = tuple(rng.sample(METRICS, rng.choice([1, 2, 3, 3])))
        window_ms = rng.choice(WINDOWS_MS)
        config = ExperimentConfig(name, arms, metrics, window_ms, self._grace_ms(), self._policy(len(arms)))
        if may_be_old and rng.random() < 0.3:  # as an earlier release logged it
            return config
        others = [None] * 6 + [ms for ms in WINDOWS_MS if ms != window_ms]
        metrics = tuple(replace(metric, window_ms=rng.choice(others)) for metric in metrics)
        return self._retimed(self._with_new_policy(replace(config, metrics=metrics, rules=RULES)))

    def _external(self, name):
        config = self._design(name, may_be_old=False)
        self._nameable.add(name)
        return replace(config, policy="external", weights=self.rng.choice([(), self._weights(config)]))

    def _with_new_policy(self, config):
        if config.is_external:  # whether an exposure needs a propensity must not depend on when it is read
            return replace(config, weights=config.weights and self._weights(config))
        if self.rng.random() < 0.2:
            return replace(config, policy="uniform", weights=self._weights(config))
        return replace(config, policy=self._policy(len(config.arms)), weights=())

    def _weights(self, config):
        parts = [self.rng.choice([1, 1, 2, 8, 50]) for _ in config.arms]
        return tuple(part / sum(parts) for part in parts)

    def _retimed(self, config):
        skew_ms, cycle_ms = self.rng.choice([0, 200, 2_000]), self.rng.choice([0, 2_000, 84_000])
        grace_ms = self._grace_ms()
        if config.name in self._nameable & self.configs.keys():
            grace_ms, skew_ms = min(grace_ms, config.grace_ms), min(skew_ms, config.skew_ms)
        return replace(config, grace_ms=grace_ms, skew_ms=skew_ms, cycle_ms=cycle_ms)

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
