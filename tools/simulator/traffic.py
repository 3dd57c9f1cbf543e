"""What users send to a deployment: events both good and bad."""

import json
from datetime import UTC, datetime, timedelta
from uuid import UUID

from tools.simulator.attributes import WILD
from tools.simulator.cluster import DAY_MS, GRAIN_MS, Entry
from tools.simulator.operating import LONGEST_GRACE_MS, METRICS, Operator
from tools.simulator.spellings import folded, uuid_in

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
ATTRIBUTES = [
    {"bot": True},
    {"bot": "True"},
    {"bot": False},
    {"roles": ["buyer", "Staff"]},
    {"plan": "staff"},
]
TRAITS = {
    "platform": ["ios", "ios", " IOS", "android", "android", "web"],
    "tier": [1, 1.0, "1", True, 2, "gold", [1], None],
    "spend": [0, 1, 2.5, -3, 40, "7", "n/a", 1e300, WILD],
    "email": ["ann@example.com"],  # which no experiment declares
}


class Traffic:
    def __init__(self, cluster, rng):
        self.cluster, self.rng = cluster, rng
        self._units, self._outcomes, self._shown, self._exposed = [0], [], {}, []
        self._return_rate = rng.choice([0, 0.2, 0.5])  # of external units, so that their exposures cross
        self.operator = Operator(cluster, rng, self._unit)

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
        elif self._exposed and rng.random() < 0.15:  # it meets whatever has been done to its experiment since
            event["experiment"], event["unit"] = rng.choice(self._exposed[-150:])
        self._exposed.append((event["experiment"], event["unit"]))
        if rng.random() < 0.9:
            traits = {name: rng.choice(values) for name, values in TRAITS.items() if rng.random() < 0.8}
            event["attributes"] = traits | (rng.choice(ATTRIBUTES) if rng.random() < 0.2 else {})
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
        context = seen.get("attributes", {})
        seen["attributes"] = {name: context[name] for name in ("platform", "spend") if name in context}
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
            "context": context,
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
        named = {event["experiment"] for event in (events or {}).get("exposures", ())}
        entry.runs = {each: row.config.run if (row := self.operator.row_of(each)) else 0 for each in named}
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
        operator = self.operator
        return [name for name in operator.written if name in operator.first or operator.row_of(name)]

    def _scope(self):
        return {
            "experiment": self.rng.choice([name for name in self._names() if name in self.operator.nameable])
        }

    def _with_its_arm(self, exposure):
        """The other system mostly repeats itself."""
        rng, config = self.rng, self.operator.design_of(exposure["experiment"])
        if not config.is_external:
            return exposure
        arm = self._shown.setdefault((config.name, folded(str(exposure["unit"]))), rng.choice(config.arms))
        exposure["arm"] = rng.choice(config.arms) if rng.random() < 0.2 or arm not in config.arms else arm
        if config.first_arms and rng.random() < 0.5:  # as soon as it is there
            exposure["arm"] = config.arms[-1]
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


def encode(event, rng):
    if "ts" in event and rng.random() < 0.2:
        moment = datetime(1970, 1, 1, tzinfo=UTC) + timedelta(milliseconds=event["ts"])
        event = event | {"ts": moment.isoformat()}
    return json.dumps(event, ensure_ascii=rng.random() < 0.5).encode()
