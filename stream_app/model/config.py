"""What an experiment is, and how a table of the experiments file becomes one."""

import difflib
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from decimal import Decimal
from itertools import compress
from math import inf
from typing import Annotated, Any, Literal, NamedTuple

import msgspec

from stream_app.errors import ArmstreamError
from stream_app.model import audience, segments
from stream_app.model.audience import Attribute, Layer, Text

MAX_ARMS = 100
MAX_METRICS = 20
MAX_RATIOS = 10
MAX_COVARIATES = 4
# Of segments x arms x (arms + 4) x (metrics + 8), which the size of an experiment's statistics goes by.
MAX_SEGMENTED_SIZE = 200_000
MAX_WINDOWS = 5  # distinct lengths in one experiment
MAX_EXPERIMENTS = 2_000  # that have not ended
MAX_RUNS = 20_000  # of all experiments together, deleted ones too
MAX_DESCRIPTION_CHARS = 2_000
MAX_DEFINITION_BYTES = 256 * 1024
MAX_NAME_CHARS = 200
MAX_GUARDRAIL = 1_000
MAX_VALUE = 1e15
MAX_RANGE = 2e9  # the widest in which a step of the tallies is no more than 1
UNIT_MS = {"ms": 1, "s": 1_000, "m": 60_000, "h": 3_600_000, "d": 86_400_000}
MAX_WINDOW_MS = 366 * UNIT_MS["d"]
MAX_GRACE_MS = 30 * UNIT_MS["d"]
MAX_SKEW_MS = UNIT_MS["h"]
MAX_EXTERNAL_WAIT_MS = 2 * UNIT_MS["h"]
MIN_CYCLE_MS = UNIT_MS["s"]
MAX_CYCLE_MS = 366 * UNIT_MS["d"]
DEFAULT_CYCLE = "7d"
SHORTEST_WINDOW_WITH_A_CYCLE_MS = 10 * UNIT_MS["m"]
DEFAULT_SKEW = "10s"
DEFAULT_TOLERANCE = 0.02
SLOTS_A_CYCLE = 168  # no tally of closed units spans two of them
# Under rules 1 only closed units are reported or steer, and a winner is for ever. Stored logs have them.
FIRST_RULES, RULES = 1, 2
DURATION_PART = r"(\d+(?:\.\d+)?)\s*(ms|s|m|h|d)\s*"
POLICY_NAMES = (
    "exp3eg",
    "exp3eg-paper",
    "exp3e-paper",
    "ucb-inf",
    "ucb",
    "epsilon-greedy",
    "thompson",
    "uniform",
    "external",
)
WEIGHTED_POLICIES = ("uniform", "external")
MIN_WEIGHT_SHARE = 1e-6


MetricKind = Literal["conversion", "sum", "ratio"]


class Metric(msgspec.Struct, frozen=True):
    name: str
    kind: MetricKind = "conversion"
    range: tuple[float, float] = (0.0, 1.0)
    better: Literal["higher", "lower"] = "higher"
    window_ms: int | None = None  # if it is not the experiment's
    guardrail: float | None = None  # the harm, as a share of the control's mean, that disables an arm

    @property
    def steps_per_unit(self) -> float:
        """The fixed-point scale of tallies: a power of ten, so that cents add up exactly."""
        if self.kind == "conversion":
            return 1.0
        largest = Decimal(max(-self.range[0], self.range[1]))
        return float(Decimal(10) ** (Decimal(2**31 - 1) / largest).adjusted())


class Ratio(Metric, frozen=True):
    """The mean of one metric over that of another. No outcome has its name, and it has no range."""

    of: int = 0  # a metric's id
    per: int = 0


class MetricGroup(NamedTuple):
    """Metrics that count the same units for the same time."""

    window_ms: int
    first_epoch: int
    ids: list[int]


class ExperimentConfig(msgspec.Struct, frozen=True):
    name: str
    arms: tuple[str, ...]
    metrics: tuple[Metric, ...]
    window_ms: int
    grace_ms: int = 60_000
    policy: str = "exp3eg"
    exploration_decay: float = 0.25
    confidence: float = 0.95
    planned_units: int | None = None
    skew_ms: int = 0  # an outcome's `ts` may be less than this before its exposure's
    cycle_ms: int = 0  # 0 is none
    tolerance: float = 0.0
    rules: int = FIRST_RULES
    weights: tuple[float, ...] = ()  # by arm, adding up to 1
    traffic: float = 1.0
    layer: Layer | None = None
    overrides: dict[str, str] = {}  # by unit
    exclude: dict[str, tuple[str, ...]] = {}  # by attribute
    payloads: dict[str, str] = {}  # by arm, as JSON
    description: str = ""
    ends_ms: int = 0  # 0 is never
    segments: dict[str, tuple[str, ...]] = {}  # by attribute
    personalise: bool = False
    ratios: tuple[Ratio, ...] = ()
    covariates: dict[str, str] = {}  # by metric, in the metrics' order: an attribute
    # learn stamps these, and no file has them.
    run: int = 0  # how often its name has begun afresh
    first_arms: int = 0  # how many the run began with, if it now has more
    first_epochs: tuple[int, ...] = ()  # by metric, if any was appended: the first whose units it counts

    def as_written(self) -> "ExperimentConfig":
        return msgspec.structs.replace(self, run=0, first_arms=0, first_epochs=())

    def first_epoch_of(self, metric: int) -> int:
        return self.first_epochs[metric] if self.first_epochs else 0

    def metric_groups(self) -> list[MetricGroup]:
        """The first metric's comes first, and an appended metric joins no earlier one."""
        ids: dict[tuple[int, int], list[int]] = {}
        for index, metric in enumerate(self.metrics):
            ids.setdefault((self.window_of(metric), self.first_epoch_of(index)), []).append(index)
        return [MetricGroup(*key, own) for key, own in ids.items()]

    @property
    def reported(self) -> tuple[Metric, ...]:
        """All that has effects."""
        return *self.metrics, *self.ratios

    @property
    def segment_count(self) -> int:
        """1 without segments."""
        return segments.count_of(self.segments)

    @property
    def covariate_ids(self) -> list[int]:
        """Those of the metrics that have one."""
        return [index for index, metric in enumerate(self.metrics) if metric.name in self.covariates]

    @property
    def is_external(self) -> bool:
        """Whether another system chooses the arms."""
        return self.policy == "external"

    @property
    def allocation(self) -> str:
        """The policy of its epochs. If it is external, they serve exposures with no propensity."""
        return "uniform" if self.is_external else self.policy

    @property
    def least_wait_ms(self) -> int:
        """How long an outcome waits for its exposure at any grace. Another system's may be batched."""
        return min(max(self.windows()), MAX_EXTERNAL_WAIT_MS) if self.is_external else 0

    @property
    def slot_ms(self) -> int:
        """Slots are counted from 1970. 0 without a cycle."""
        return slot_ms_of(self.cycle_ms)

    def window_of(self, metric: Metric) -> int:
        return metric.window_ms or self.window_ms

    def is_watched_harm(self, metric: int) -> bool:
        """Such as errors, of which it is no surprise to have none."""
        return metric > 0 and self.metrics[metric].better == "lower"

    def windows(self) -> dict[int, list[int]]:
        """The ids of the metrics that share each length of window. The first metric's comes first."""
        ids: dict[int, list[int]] = {}
        for index, metric in enumerate(self.metrics):
            ids.setdefault(self.window_of(metric), []).append(index)
        return ids


def slot_ms_of(cycle_ms: int) -> int:
    return -(-cycle_ms // SLOTS_A_CYCLE)


def with_current_rules(config: ExperimentConfig) -> ExperimentConfig:
    """What the file that gave this design means today."""
    if config.rules >= RULES:
        return config
    return msgspec.structs.replace(
        config,
        skew_ms=parse_duration_ms("skew", DEFAULT_SKEW),
        cycle_ms=parse_cycle_ms(None, config.window_ms),
        tolerance=DEFAULT_TOLERANCE,
        rules=RULES,
    )


def frozen_field_changed(old: ExperimentConfig, new: ExperimentConfig) -> str | None:
    """Name the first change that would make the data so far mean something else."""
    before, after = _frozen_fields(old), _frozen_fields(new)
    if new.rules > FIRST_RULES:
        after |= {"arms": new.arms[: len(old.arms)], "metrics": _unguarded(new.metrics[: len(old.metrics)])}
        after["ratio metrics"] = _unguarded(new.ratios[: len(old.ratios)])
        if old.layer and new.layer and new.layer.holds(old.layer):
            after["layer"] = old.layer
    return next((name for name in before if before[name] != after[name]), None)


def _frozen_fields(config: ExperimentConfig) -> dict[str, object]:
    return {
        "arms": config.arms,
        "metrics": _unguarded(config.metrics),
        "window": config.window_ms,
        "confidence": config.confidence,
        "policy": config.is_external,
        "layer": config.layer,
        "ratio metrics": _unguarded(config.ratios),
        "segments": config.segments,
        "personalise": config.personalise,
    }


def _unguarded(metrics: Iterable[Metric]) -> list[Metric]:
    return [msgspec.structs.replace(metric, guardrail=None) for metric in metrics]


def succeeding(old: ExperimentConfig, written: ExperimentConfig, epoch: int) -> ExperimentConfig:
    """`written`, stamped as the design that follows `old` from this epoch on."""
    more = len(written.metrics) - len(old.metrics)
    return msgspec.structs.replace(
        written,
        run=old.run,
        first_arms=old.first_arms or len(old.arms) * (len(written.arms) > len(old.arms)),
        first_epochs=(*map(old.first_epoch_of, range(len(old.metrics))), *[epoch] * more)
        if more
        else old.first_epochs,
    )


def suggestion(word: str, choices: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(word.lower()[:MAX_NAME_CHARS], list(choices), n=1)
    return f"; did you mean {nearest[0]!r}?" if nearest else ""


def build_experiment(name: str, table: Any) -> ExperimentConfig:
    """Check one [experiments.NAME] table."""
    with naming(f"experiment {name!r}"):
        return _build_experiment(name, table)


@contextmanager
def naming(what: str) -> Iterator[None]:
    """Says where in the file a mistake is."""
    try:
        yield
    except (ArmstreamError, msgspec.ValidationError) as error:
        raise ArmstreamError(f"{what}: {str(error).replace('`$.', '`')}") from None


def check_table(section: str, name: str, table: Any, keys: Iterable[str]) -> None:
    check_names("the name", [name])
    if "/" in name or name in (".", ".."):
        raise ArmstreamError("the name is part of a URL, so it cannot hold '/' or be only dots")
    if not isinstance(table, Mapping):
        raise ArmstreamError(f"expected a table of settings under [{section}.NAME]")
    refuse_unknown_keys(table, keys)


def parse_duration_ms(field: str, text: object) -> int:
    # "1M" could be a month, so that one letter keeps its case.
    spelled = re.sub("MS|[SHD]", lambda unit: unit[0].lower(), str(text).strip())
    if not re.fullmatch(f"(?:{DURATION_PART})+", spelled):
        raise ArmstreamError(
            f'{field} is {text!r}; write a number and one of ms, s, m, h or d, such as "90s" or "1h30m"'
        )
    return round(sum(Decimal(count) * UNIT_MS[unit] for count, unit in re.findall(DURATION_PART, spelled)))


def parse_cycle_ms(text: object, window_ms: int) -> int:
    """None is the default for a first metric with this window."""
    if text is None:
        text = DEFAULT_CYCLE if window_ms >= SHORTEST_WINDOW_WITH_A_CYCLE_MS else "none"
    if str(text).strip().lower() == "none":
        return 0
    try:
        cycle_ms = parse_duration_ms("cycle", text)
    except ArmstreamError as error:
        raise ArmstreamError(f'{error}, or "none"') from None
    check_range("cycle, in ms,", cycle_ms, MIN_CYCLE_MS, MAX_CYCLE_MS)
    return cycle_ms


class MetricTable(msgspec.Struct):
    name: str
    kind: MetricKind = "conversion"
    range: tuple[float, float] = (0.0, 1.0)
    better: Literal["higher", "lower"] = "higher"
    window: Any = None
    guardrail: float | None = None
    of: str | None = None
    per: str | None = None


class ExperimentTable(msgspec.Struct):
    arms: tuple[str, ...]
    metrics: list[dict[str, Any]]
    window: Any
    grace: Any = "1m"
    skew: Any = DEFAULT_SKEW
    cycle: Any = None
    tolerance: float = DEFAULT_TOLERANCE
    policy: str = "exp3eg"
    exploration_decay: float = 0.25
    confidence: float = 0.95
    planned_units: int | None = None
    weights: Any = None
    traffic: float = 1.0
    layer: Layer | None = None
    overrides: dict[Text, str] = {}
    exclude: dict[Text, Attribute | list[Attribute]] = {}
    payloads: dict[str, Any] = {}
    description: Annotated[str, msgspec.Meta(max_length=MAX_DESCRIPTION_CHARS)] = ""
    ends: Any = None
    segments: dict[Text, list[Attribute]] = {}
    personalise: bool = False
    covariates: dict[str, Text] = {}


def _build_experiment(name: str, table: Any) -> ExperimentConfig:
    check_table("experiments", name, table, ExperimentTable.__struct_fields__)
    given = msgspec.convert(table, ExperimentTable)
    window_ms = parse_duration_ms("window", given.window)
    check_range("window, in ms,", window_ms, 1, MAX_WINDOW_MS)
    metrics, ratios = _build_metrics(given.metrics, window_ms)
    config = ExperimentConfig(
        name=name,
        arms=given.arms,
        metrics=metrics,
        window_ms=window_ms,
        grace_ms=parse_duration_ms("grace", given.grace),
        policy=given.policy.lower(),
        exploration_decay=given.exploration_decay,
        confidence=given.confidence,
        planned_units=given.planned_units,
        skew_ms=parse_duration_ms("skew", given.skew),
        cycle_ms=parse_cycle_ms(given.cycle, metrics[0].window_ms or window_ms),
        tolerance=given.tolerance,
        rules=RULES,
        ratios=ratios,
    )
    check_range("the number of arms", len(config.arms), 2, MAX_ARMS)
    check_range("the number of different windows", len(config.windows()), 1, MAX_WINDOWS)
    check_names("an arm", config.arms)
    check_names("a metric", [metric.name for metric in config.reported])
    check_range("skew, in ms,", config.skew_ms, 0, MAX_SKEW_MS)
    check_range("tolerance, a share of the control's mean,", config.tolerance, 0, 1)
    check_range("grace, in ms,", config.grace_ms, 0, MAX_GRACE_MS)
    check_range("exploration_decay", config.exploration_decay, 0, 1)
    check_range("confidence", config.confidence, 0.5, 0.999999)
    if config.planned_units is not None:
        check_range("planned_units", config.planned_units, 1, 10**12)
    if config.policy not in POLICY_NAMES:
        hint = suggestion(given.policy, POLICY_NAMES)
        raise ArmstreamError(f"policy {given.policy!r} is not one of {', '.join(POLICY_NAMES)}{hint}")
    if config.policy == "exp3e-paper" and len(config.arms) != 2:
        raise ArmstreamError(f"policy 'exp3e-paper' needs 2 arms, not {len(config.arms)}; use 'exp3eg-paper'")
    if given.weights is not None:
        config = msgspec.structs.replace(config, weights=_shares_of(given.weights, config))
    config = _with_covariates(_with_segments(_with_audience(config, given), given), given)
    check_range(
        "the size of its definition, in bytes,", len(msgspec.json.encode(config)), 0, MAX_DEFINITION_BYTES
    )
    return config


def _with_audience(config: ExperimentConfig, given: ExperimentTable) -> ExperimentConfig:
    check_range("traffic, the share of units that take part,", given.traffic, 0, 1)
    check_range("the number of overrides", len(given.overrides), 0, audience.MAX_OVERRIDES)
    if given.layer and given.layer.range[0] >= given.layer.range[1]:
        raise ArmstreamError(
            f"the layer's range is {list(given.layer.range)}; it must run upwards, as [0, 0.5] does"
        )
    if given.overrides and config.is_external:
        raise ArmstreamError("another system chooses the arms, so set overrides there")
    for key, arms in (("overrides", given.overrides.values()), ("payloads", given.payloads)):
        for arm in arms:
            if arm not in config.arms:
                raise ArmstreamError(
                    f"{key} names {arm[:MAX_NAME_CHARS]!r}, which is no arm{suggestion(arm, config.arms)}"
                )
    payloads = ((arm, given.payloads.get(arm)) for arm in config.arms)
    return msgspec.structs.replace(
        config,
        traffic=given.traffic,
        layer=given.layer,
        overrides=dict(sorted(given.overrides.items())),
        exclude=audience.excluded_values(given.exclude),
        payloads={
            arm: audience.payload_json(arm, payload) for arm, payload in payloads if payload is not None
        },
        description=given.description,
        ends_ms=0 if given.ends is None else audience.end_ms(given.ends),
    )


def _with_segments(config: ExperimentConfig, given: ExperimentTable) -> ExperimentConfig:
    config = msgspec.structs.replace(
        config, segments=segments.declared(given.segments), personalise=given.personalise
    )
    if config.personalise and not config.segments:
        raise ArmstreamError('personalise needs segments, such as segments = { platform = ["ios", "web"] }')
    check_segments(config)
    return config


def check_segments(config: ExperimentConfig) -> None:
    """Against the rest of the design."""
    if config.personalise and config.policy != POLICY_NAMES[0]:
        raise ArmstreamError(f"personalise needs the default policy, not {config.policy!r}")
    arms, metrics = len(config.arms), len(config.reported)
    most = MAX_SEGMENTED_SIZE // (arms * (arms + 4) * (metrics + 8))
    if config.segments and config.segment_count > most:
        raise ArmstreamError(
            f"segments makes {config.segment_count} segments; with {arms} arms and {metrics} "
            f"metric{'s' * (metrics > 1)} the limit is {most}"
        )


def _with_covariates(config: ExperimentConfig, given: ExperimentTable) -> ExperimentConfig:
    check_range("the number of covariates", len(given.covariates), 0, MAX_COVARIATES)
    names = [metric.name for metric in config.metrics]
    for name in (name for name in given.covariates if name not in names):
        is_ratio = any(name == ratio.name for ratio in config.ratios)
        why = "is a ratio, and so has no prediction" if is_ratio else f"is no metric{suggestion(name, names)}"
        raise ArmstreamError(f"covariates names {name[:MAX_NAME_CHARS]!r}, which {why}")
    covariates = {name: given.covariates[name] for name in names if name in given.covariates}
    return msgspec.structs.replace(config, covariates=covariates)


def _shares_of(weights: Any, config: ExperimentConfig) -> tuple[float, ...]:
    if config.policy not in WEIGHTED_POLICIES:
        raise ArmstreamError(
            f'policy {config.policy!r} sets the split itself; weights go with "uniform" or "external"'
        )
    listed = weights
    if isinstance(weights, Mapping) and set(weights) == set(config.arms):
        listed = [weights[arm] for arm in config.arms]
    try:
        numbers = msgspec.convert(listed, list[float], strict=False)
    except msgspec.ValidationError:
        numbers = []
    total = sum(numbers)
    if len(numbers) != len(config.arms) or not all(0 < total * MIN_WEIGHT_SHARE <= x < inf for x in numbers):
        raise ArmstreamError(
            f"weights is {weights!r}; give a number above 0 for each of the {len(config.arms)} arms, in "
            "their order, such as [0.8, 0.2] or [80, 20] for two"
        )
    return tuple(number / total for number in numbers)


def _build_metrics(
    tables: list[dict[str, Any]], usual_window_ms: int
) -> tuple[tuple[Metric, ...], tuple[Ratio, ...]]:
    is_ratio = [str(table.get("kind")).lower() == "ratio" for table in tables]
    if any(is_ratio[:1]):
        raise ArmstreamError(
            "the first metric steers traffic, so it cannot be a ratio, which an arm can raise by losing what "
            "it divides by; list one of its parts first"
        )
    check_range("the number of metrics", len(tables) - sum(is_ratio), 1, MAX_METRICS)
    check_range("the number of ratio metrics", sum(is_ratio), 0, MAX_RATIOS)
    plain = (table for table, skipped in zip(tables, is_ratio, strict=True) if not skipped)
    metrics = tuple(_build_metric(table, usual_window_ms) for table in plain)
    return metrics, tuple(_build_ratio(table, metrics) for table in compress(tables, is_ratio))


def _read_metric(table: dict[str, Any]) -> MetricTable:
    refuse_unknown_keys(table, MetricTable.__struct_fields__)
    words = {key: str(table[key]).lower() for key in ("kind", "better") if key in table}
    given = msgspec.convert(table | words, MetricTable)
    with naming(f"metric {given.name!r}"):
        if given.guardrail is not None:
            check_range("guardrail, a share of the control's mean,", given.guardrail, 0, MAX_GUARDRAIL)
        if {given.kind == "ratio", given.of is not None, given.per is not None} == {True, False}:
            raise ArmstreamError('kind = "ratio", of = "METRIC" and per = "METRIC" go together')
    return given


def _build_ratio(table: dict[str, Any], metrics: tuple[Metric, ...]) -> Ratio:
    given, names = _read_metric(table), [metric.name for metric in metrics]
    with naming(f"metric {given.name!r}"):
        for key in table.keys() & {"range", "window"}:
            raise ArmstreamError(f"a ratio has no {key} of its own; set it on its parts")
        for part in (str(part) for part in (given.of, given.per) if part not in names):
            hint = suggestion(part, names)
            raise ArmstreamError(f"{part[:MAX_NAME_CHARS]!r} is none of the conversions and sums{hint}")
        of, per = names.index(str(given.of)), names.index(str(given.per))
        if of == per:
            raise ArmstreamError("of and per name the same metric")
        if metrics[of].window_ms != metrics[per].window_ms:
            raise ArmstreamError(f"{given.of!r} and {given.per!r} must have the same window")
        if metrics[per].range[0] < 0:
            raise ArmstreamError(f"it divides by {given.per!r}, whose range must then start at 0")
    window_ms = metrics[of].window_ms
    return Ratio(given.name, "ratio", (0.0, 0.0), given.better, window_ms, given.guardrail, of, per)


def _build_metric(table: dict[str, Any], usual_window_ms: int) -> Metric:
    given = _read_metric(table)
    with naming(f"metric {given.name!r}"):
        window_ms = usual_window_ms if given.window is None else parse_duration_ms("window", given.window)
        check_range("window, in ms,", window_ms, 1, MAX_WINDOW_MS)
    own_window_ms = None if window_ms == usual_window_ms else window_ms
    metric = Metric(given.name, given.kind, given.range, given.better, own_window_ms, given.guardrail)
    if (metric.kind == "sum") != ("range" in table):
        raise ArmstreamError(f'metric {metric.name!r}: kind = "sum" and range = [low, high] go together')
    low, high = metric.range
    if not (-MAX_RANGE <= low <= 0 <= high <= MAX_RANGE and high - low >= 1e-15):
        raise ArmstreamError(
            f"metric {metric.name!r}: range is [{low:g}, {high:g}]; it must run upwards, hold 0 "
            f"(a unit with no outcome scores 0) and stay within {MAX_RANGE:g}"
        )
    return metric


def refuse_unknown_keys(table: Mapping[str, Any], keys: Iterable[str]) -> None:
    for key in table:
        if key not in keys:
            raise ArmstreamError(f"unknown key {key!r}{suggestion(key, keys)}")


def check_range(what: str, value: float, low: float, high: float) -> None:
    if not low <= value <= high:
        raise ArmstreamError(f"{what} is {value}; it must be from {low:,} to {high:,}")


def check_names(what: str, names: Iterable[str]) -> None:
    seen = set()
    for name in names:
        if (
            not 0 < len(name) <= MAX_NAME_CHARS
            or name != name.strip()
            or re.search("[\0-\x1f\x7f-\x9f]", name)
        ):
            raise ArmstreamError(
                f"{what} is {name[:MAX_NAME_CHARS]!r}; a name has 1 to {MAX_NAME_CHARS} characters, "
                "no control character and no space at either end"
            )
        if name in seen:
            raise ArmstreamError(f"{what} is named twice: {name!r}")
        seen.add(name)
