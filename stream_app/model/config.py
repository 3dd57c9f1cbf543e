"""What an experiment is, and how a table of the experiments file becomes one."""

import difflib
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from decimal import Decimal
from typing import Any, Literal

import msgspec

from stream_app.errors import ArmstreamError

MAX_ARMS = 100
MAX_METRICS = 20
MAX_EXPERIMENTS = 2_000
MAX_NAME_CHARS = 200
MAX_VALUE = 1e15
MAX_RANGE = 2e9  # the widest in which a step of the tallies is no more than 1
UNIT_MS = {"ms": 1, "s": 1_000, "m": 60_000, "h": 3_600_000, "d": 86_400_000}
MAX_WINDOW_MS = 366 * UNIT_MS["d"]
MAX_GRACE_MS = 30 * UNIT_MS["d"]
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
)


class Metric(msgspec.Struct, frozen=True):
    name: str
    kind: Literal["conversion", "sum"] = "conversion"
    range: tuple[float, float] = (0.0, 1.0)
    better: Literal["higher", "lower"] = "higher"

    @property
    def steps_per_unit(self) -> float:
        """The fixed-point scale of tallies: a power of ten, so that cents add up exactly."""
        if self.kind == "conversion":
            return 1.0
        largest = Decimal(max(-self.range[0], self.range[1]))
        return float(Decimal(10) ** (Decimal(2**31 - 1) / largest).adjusted())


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
    skew_ms: int = 0  # how far before its exposure's `ts` an outcome's may be


def frozen_field_changed(old: ExperimentConfig, new: ExperimentConfig) -> str | None:
    """Name the first change that would make the data so far mean something else."""
    fields = ("arms", "metrics", "window_ms", "confidence")
    return next((f.removesuffix("_ms") for f in fields if getattr(old, f) != getattr(new, f)), None)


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


class _ExperimentTable(msgspec.Struct):
    arms: tuple[str, ...]
    metrics: list[dict[str, Any]]
    window: Any
    grace: Any = "1m"
    policy: str = "exp3eg"
    exploration_decay: float = 0.25
    confidence: float = 0.95
    planned_units: int | None = None


def _build_experiment(name: str, table: Any) -> ExperimentConfig:
    check_table("experiments", name, table, _ExperimentTable.__struct_fields__)
    given = msgspec.convert(table, _ExperimentTable)
    config = ExperimentConfig(
        name=name,
        arms=given.arms,
        metrics=tuple(map(_build_metric, given.metrics)),
        window_ms=parse_duration_ms("window", given.window),
        grace_ms=parse_duration_ms("grace", given.grace),
        policy=given.policy.lower(),
        exploration_decay=given.exploration_decay,
        confidence=given.confidence,
        planned_units=given.planned_units,
    )
    check_range("the number of arms", len(config.arms), 2, MAX_ARMS)
    check_range("the number of metrics", len(config.metrics), 1, MAX_METRICS)
    check_names("an arm", config.arms)
    check_names("a metric", [metric.name for metric in config.metrics])
    check_range("window, in ms,", config.window_ms, 1, MAX_WINDOW_MS)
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
    return config


def _build_metric(table: dict[str, Any]) -> Metric:
    refuse_unknown_keys(table, Metric.__struct_fields__)
    words = {key: str(table[key]).lower() for key in ("kind", "better") if key in table}
    metric = msgspec.convert(table | words, Metric)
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
