"""What operators do to a deployment: experiments, a source, and commands both fit and unfit."""

import json
from contextlib import suppress
from itertools import permutations

from msgspec.structs import replace

from stream_app.engine.learn import commands
from stream_app.engine.log.records import Apply, Change, Delete, Restart, Switch, TopicStart
from stream_app.engine.policy_table import PolicyTable
from stream_app.errors import ArmstreamError
from stream_app.model.audience import Layer
from stream_app.model.config import POLICY_NAMES, RULES, ExperimentConfig, Metric, Ratio, with_current_rules
from stream_app.model.definitions import parse_definitions
from stream_app.stats.policies import POLICIES
from tools.simulator.cluster import DAY_MS, GRAIN_MS
from tools.simulator.spellings import folded

ARMS = ("control", "grün", 'b"', "d", "e")
METRICS = [
    Metric("click"),
    Metric("revenue", "sum", (0, 50)),
    Metric("margin", "sum", (-20, 30), "lower"),
]
PAYLOADS = ["é\n", 0, False, {"sizes": [1, 2.5]}, "x" * 300]
EXCLUSIONS = [{}, {"bot": ("true",)}, {"bot": ("true",), "roles": ("staff",)}]
SEGMENTS = [{"platform": ("ios", "android")}, {"platform": ("ios",), "tier": ("1",)}]
LABELS = [
    "platform=ios",
    "platform=ios",
    "platform=other",
    "platform=android",
    "platform=other,tier=1",
    "tier=1",
]
LONGEST_GRACE_MS = 1_000
LONGEST_SKEW_MS = 10_000
WINDOWS_MS = [GRAIN_MS, 500, 1_000, 3_000, 5_000]
SOURCE = """
[sources.web]
topic = "tracks"
start = "%s"
ts = "at"
id = "message"
outcomes = [
  { where = { event = ["order", "both"] }, unit = ["user", "anon"], metric = "click" },
  { where = { event = ["order", "both"] }, unit = ["user", "anon"], metric = "revenue", value = "about.sum" },
]

[[sources.web.exposures]]
where = { event = ["seen", "both"] }
unit = "anon"
experiment = "about.test"
attributes = { platform = "context.platform", spend = "context.spend", email = "context.email" }

[[sources.web.exposures]]
where = { event = "shown" }
unit = "anon"
experiment = "about.test"
arm = "arm"
propensity = "p"
attributes = { platform = "context.platform", spend = "context.spend", email = "context.email" }
"""


class Operator:
    """An outcome may stop waiting for an experiment that comes later, or whose patience grows. So that none
    does, "steady" has every metric with the longest grace and skew, and never ends.
    """

    def __init__(self, cluster, rng, lately_seen):
        """`lately_seen` gives a unit."""
        self.cluster, self.rng, self._lately_seen = cluster, rng, lately_seen
        self.written = {}  # the last definition of each name
        # Those that outcomes name. "steady" does not hold those outcomes, so their own patience never grows.
        self.nameable = {"steady", "shadow"}
        self._table, self._senders_table, self._has_source = PolicyTable(), PolicyTable(), False
        self._ended = set()  # or asked to
        first = self._design("steady", may_be_old=False)
        others = [metric for metric in METRICS if metric.name not in {own.name for own in first.metrics}]
        first = replace(first, metrics=(*first.metrics, *others))
        first = replace(first, grace_ms=LONGEST_GRACE_MS, skew_ms=LONGEST_SKEW_MS)
        others = [self._design(name) for name in ['é"\\', "third"][: rng.randint(0, 2)]]
        self._apply(first, *others, *([self._external("shadow")] if rng.random() < 0.8 else []))
        self.first = set(self.written)
        if rng.random() < 0.5:
            self._add_source()

    def row_of(self, name):
        """As it is published, even if it is deleted."""
        return self.cluster.follow(self._table).rows.get(name)

    def design_of(self, name):
        row = self.row_of(name)
        return row.config if row and not row.is_deleted else self.written[name]

    def command(self):
        rng, name = self.rng, self.rng.choice(list(self.written))
        if not (row := self.row_of(name)):  # its first command has not returned, or was refused
            return
        state = "deleted" if row.is_deleted else row.state
        edits = [self._retune, self._append_arm, self._append_metric, self._ramp, self._override]
        edits += [self._exclude, self._give_payloads, self._schedule, self._widen_layer]
        edits += [self._choose_covariates, self._append_ratio]
        any_time = [self._create, self._create, self._redesign, self._pause, self._resume, self._resume]
        any_time += [self._disable, self._disable, self._enable, self._restart, self._delete]
        fitting = {
            "running": [],
            "paused": [self._resume],
            "shipping": [self._end],
            "deleted": [self._create_again],
        }.get(state, [self._end, self._restart, self._delete, self._delete])
        if not self._has_source:
            self._add_source()
        elif fitting and rng.random() < 0.7:
            rng.choice(fitting)(name)
        elif (action := rng.choice([*edits, *any_time, *[self._end] * 4])) in edits:
            self._apply(action(with_current_rules(self.design_of(name)).as_written()))
        else:
            action(name)

    def _create(self, _):
        name = f"later-{len(self.written)}"
        self.nameable |= {name} if self.rng.random() < 0.3 else set()
        self._apply(self._any_design(name, may_be_old=name not in self.nameable))

    def _create_again(self, name):
        self._apply(self._any_design(name, may_be_old=False))

    def _redesign(self, name):
        """The first is refused for the second's sake, or if its range of the layer is taken."""
        never = replace(self._design("never", may_be_old=False), layer=Layer("page", (0.2, 0.6)))
        others = [replace(self.design_of(name).as_written(), window_ms=DAY_MS)]
        self._submit(Apply(self.cluster.now_ms, [never, *others * self._lasts(name)]))

    def _pause(self, name):
        self._submit(Change(self.cluster.now_ms, name, "paused"))

    def _resume(self, name):
        self._submit(Change(self.cluster.now_ms, name, "running"))

    def _end(self, name):
        if name != "steady":
            state = self.rng.choice(["stopped", "shipped", "shipping", "shipping"])
            config = self.design_of(name)
            arm = None if state == "stopped" else self.rng.choice(config.arms)
            count = self.rng.choice([0, 1, 1, 2] if config.segments else [0] * 19 + [1]) if arm else 0
            choices = {label: self.rng.choice(config.arms) for label in self.rng.sample(LABELS, count)}
            self._ended.add(name)
            self._submit(Change(self.cluster.now_ms, name, state, arm, choices))

    def _disable(self, name):
        self._submit(Switch(self.cluster.now_ms, name, self.rng.choice(self.design_of(name).arms), True))

    def _enable(self, name):
        arm = self.rng.choice([*self.row_of(name).disabled] or [1])
        self._submit(Switch(self.cluster.now_ms, name, ARMS[arm], False))

    def _restart(self, name):
        if self._folds_uuids(name) and name not in self.nameable & self._ended:
            self._submit(Restart(self.cluster.now_ms, name))

    def _delete(self, name):
        if not self._lasts(name):
            self._submit(Delete(self.cluster.now_ms, name))

    def _lasts(self, name):
        return name in self.nameable or not self._folds_uuids(name)

    def _folds_uuids(self, name):
        """If not, its next run would, and which spelling an exposure got would go by route's lag."""
        return self.row_of(name).folds_uuids

    def _retune(self, config):
        config = self._with_new_policy(config)
        return config if config.name == "steady" else self._retimed(config)

    def _append_arm(self, config):
        config = replace(config, arms=ARMS[: len(config.arms) + self.rng.randint(1, 2)])
        return self._with_new_policy(config)

    def _append_metric(self, config):
        names = {metric.name for metric in config.metrics}
        others = [metric for metric in METRICS if metric.name not in names]
        if config.name in self.nameable or not others:
            return config
        lengths = [ms for ms in WINDOWS_MS if not config.is_external or ms <= max(config.windows())]
        window_ms = self.rng.choice(lengths)
        added = replace(
            self.rng.choice(others), window_ms=None if window_ms == config.window_ms else window_ms
        )
        return replace(config, metrics=(*config.metrics, added))

    def _choose_covariates(self, config):
        names = (metric.name for metric in config.metrics if self.rng.random() < 0.6)
        return replace(config, covariates={name: self.rng.choice(["spend", "tier"]) for name in names})

    def _append_ratio(self, config):
        metrics = config.metrics
        fitting = [
            Ratio(f"ratio {len(config.ratios)}", "ratio", (0, 0), window_ms=one.window_ms, of=of, per=per)
            for (of, one), (per, other) in permutations(enumerate(metrics), 2)
            if one.window_ms == other.window_ms and other.range[0] == 0
        ]
        return replace(config, ratios=(*config.ratios, self.rng.choice(fitting))) if fitting else config

    def _ramp(self, config):
        return replace(config, traffic=self.rng.choice([0, 0.3, 0.6, 0.9, 1]))

    def _override(self, config):
        units = {folded(unit): unit for unit in (str(self._lately_seen()) for _ in range(3))}
        overrides = {unit: self.rng.choice(config.arms) for unit in units.values()}
        return config if config.is_external else replace(config, overrides=overrides)

    def _exclude(self, config):
        return replace(config, exclude=self.rng.choice(EXCLUSIONS))

    def _give_payloads(self, config):
        arms = self.rng.sample(config.arms, 2)
        return replace(config, payloads={arm: json.dumps(self.rng.choice(PAYLOADS)) for arm in arms})

    def _schedule(self, config):
        return replace(
            config, ends_ms=0 if config.ends_ms else self.cluster.now_ms + self.rng.choice([0, 2_000])
        )

    def _widen_layer(self, config):
        if not config.layer:
            return replace(config, layer=Layer("other", (0, 1)))  # which is refused
        low, high = config.layer.range
        return replace(config, layer=Layer(config.layer.name, (max(low - 0.1, 0), min(high + 0.1, 1))))

    def _any_design(self, name, may_be_old):
        return self._external(name) if self.rng.random() < 0.4 else self._design(name, may_be_old)

    def _design(self, name, may_be_old=True, windows_ms=WINDOWS_MS):
        rng, arms = self.rng, ARMS[: self.rng.randint(2, 4)]
        metrics = tuple(rng.sample(METRICS, rng.choice([1, 2, 2, 3])))
        window_ms = rng.choice(windows_ms)
        config = ExperimentConfig(name, arms, metrics, window_ms, self._grace_ms(), self._policy(len(arms)))
        if may_be_old and rng.random() < 0.3:  # as an earlier release logged it
            return config
        others = [None] * 6 + [ms for ms in windows_ms if ms != window_ms]
        metrics = tuple(replace(metric, window_ms=rng.choice(others)) for metric in metrics)
        config = replace(config, metrics=metrics, rules=RULES)
        if rng.random() < 0.25:
            layer = "page" if name.startswith(("third", "later")) else name
            config = replace(config, layer=Layer(layer, rng.choice([(0, 0.5), (0.5, 1)])))
        if rng.random() < 0.4:
            config = replace(config, segments=rng.choice(SEGMENTS), personalise=rng.random() < 0.6)
        for edit in (
            self._override,
            self._exclude,
            self._give_payloads,
            self._choose_covariates,
            self._append_ratio,
        ):
            config = edit(config) if rng.random() < 0.25 else config
        return self._retimed(self._with_new_policy(config))

    def _external(self, name):
        """Its outcomes wait for as long as its window."""
        windows_ms = [ms for ms in WINDOWS_MS if name == "shadow" or ms <= LONGEST_GRACE_MS]
        config = replace(self._design(name, False, windows_ms), overrides={}, personalise=False)
        return replace(config, policy="external", weights=self.rng.choice([(), self._weights(config)]))

    def _with_new_policy(self, config):
        if config.is_external:  # whether an exposure needs a propensity must not depend on when it is read
            return replace(config, weights=config.weights and self._weights(config))
        if config.personalise:
            return replace(config, policy=POLICY_NAMES[0])
        if self.rng.random() < 0.2:
            return replace(config, policy="uniform", weights=self._weights(config))
        return replace(config, policy=self._policy(len(config.arms)), weights=())

    def _weights(self, config):
        parts = [self.rng.choice([1, 1, 2, 8, 50]) for _ in config.arms]
        return tuple(part / sum(parts) for part in parts)

    def _retimed(self, config):
        skew_ms, cycle_ms = self.rng.choice([0, 200, 2_000]), self.rng.choice([0, 2_000, 84_000])
        return replace(config, grace_ms=self._grace_ms(), skew_ms=skew_ms, cycle_ms=cycle_ms)

    def _grace_ms(self):
        return self.rng.choice([0, 200, LONGEST_GRACE_MS])

    def _policy(self, arms):
        return self.rng.choice([name for name in POLICIES if name != "exp3e-paper" or arms == 2])

    def _apply(self, *configs):
        configs = [self._no_more_patient(config) for config in configs]
        self.written |= {config.name: config for config in configs}
        self._submit(Apply(self.cluster.now_ms, configs))

    def _no_more_patient(self, config):
        if config.name not in self.nameable & self.written.keys():
            return config
        last = self.written[config.name]
        return replace(
            config, grace_ms=min(config.grace_ms, last.grace_ms), skew_ms=min(config.skew_ms, last.skew_ms)
        )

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
        table = self.cluster.follow(self._senders_table) if self.rng.random() < 0.7 else self._senders_table
        with suppress(ArmstreamError):
            commands.submit(
                command,
                PolicyTable() if isinstance(command, Apply) and self.rng.random() < 0.3 else table,
                self.cluster.tally_log.append,
            )
