"""What a source is, and how a table of the experiments file becomes one."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any, Literal, TypeVar, get_args

import msgspec

from stream_app.errors import ArmstreamError
from stream_app.model.config import check_names, check_range, check_table, naming, refuse_unknown_keys
from stream_app.model.zones import zone_named

MAX_SOURCES = 100
MAX_SOURCE_BYTES = 64 * 1024
MAX_RULES = 200
MAX_UNIT_PATHS = 4
MAX_PATH_KEYS = 16
TOPIC_NAME = r"[A-Za-z0-9_.-]{1,249}"
SCHEMA_ID = r"0|[1-9][0-9]{0,9}|[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"

Scalar = str | bool | int | float
Format = Literal["json", "avro", "protobuf"]


class Rule(msgspec.Struct, frozen=True, kw_only=True):
    """Every string but a name is a path."""

    where: dict[str, tuple[Scalar, ...]] = {}
    unit: tuple[str, ...]
    experiment: str | None = None
    experiment_name: str | None = None


class OutcomeRule(Rule, frozen=True, kw_only=True):
    metric: str  # a name
    value: str | None = None

    def paths(self) -> list[str | None]:
        return [*self.unit, self.experiment, self.value]


class ExposureRule(Rule, frozen=True, kw_only=True):
    arm: str | None = None
    propensity: str | None = None
    attributes: dict[str, str] = {}

    def paths(self) -> list[str | None]:
        return [*self.unit, self.experiment, self.arm, self.propensity, *self.attributes.values()]


class Source(msgspec.Struct, frozen=True):
    name: str
    topic: str = ""
    format: Format = "json"
    start: Literal["latest", "earliest"] = "latest"
    ts: str | None = None
    id: str | None = None
    exposures: tuple[ExposureRule, ...] = ()
    outcomes: tuple[OutcomeRule, ...] = ()
    zone: str | None = None  # of times that name none
    lost_schemas: tuple[int | str, ...] = ()  # ids and GUIDs whose records are dead letters, and hold nothing

    @property
    def needs_registry(self) -> bool:
        """Over HTTP a record is JSON, whatever the format."""
        return bool(self.topic) and self.format != "json"

    @property
    def rules(self) -> list[ExposureRule | OutcomeRule]:
        return [*self.exposures, *self.outcomes]

    def value_paths(self) -> list[str]:
        """Those that are read only from records that match."""
        paths = [self.ts, self.id, *(path for rule in self.rules for path in rule.paths())]
        return [path for path in dict.fromkeys(paths) if path is not None]


R = TypeVar("R", ExposureRule, OutcomeRule)


def keys_of(path: str) -> list[str]:
    """A dot parts two keys, unless a backslash stands before it."""
    keys = [key.replace("\\.", ".") for key in re.split(r"(?<!\\)\.", path)]
    if len(keys) > MAX_PATH_KEYS or not all(
        re.fullmatch(r'[^\s"\\[\]\0-\x1f]([^"\\\0-\x1f]*[^\s"\\\]\0-\x1f])?', key) for key in keys
    ):
        raise ArmstreamError(
            f"{path!r} is not a path; write up to {MAX_PATH_KEYS} keys joined by dots, "
            'such as "properties.total" or "items.0.price"'
        )
    return keys


def build_source(name: str, table: Any) -> Source:
    """Check one [sources.NAME] table."""
    with naming(f"source {name!r}"):
        check_table("sources", name, table, Source.__struct_fields__[1:])
        words = {key: str(table[key]).lower() for key in ("format", "start") if key in table}
        if words.get("format", "json") not in get_args(Format):
            raise ArmstreamError(f'format is {table["format"]!r}; write "json", "avro" or "protobuf"')
        rules = {
            "exposures": _rules(name, "exposures", table, ExposureRule),
            "outcomes": _rules(name, "outcomes", table, OutcomeRule),
        }
        source = msgspec.convert({**table, **words, **rules, "name": name}, Source)
        if "topic" in table and not re.fullmatch(TOPIC_NAME, source.topic):
            raise ArmstreamError(
                f"topic is {source.topic!r}; it may hold only letters, digits, '.', '_' and '-'"
            )
        for path in filter(lambda path: path is not None, (source.ts, source.id)):
            keys_of(str(path))
        if source.zone is not None and zone_named(source.zone) is None:
            raise ArmstreamError(f'zone is {source.zone!r}; write "UTC", or a name such as "Europe/Paris"')
        for id_ in source.lost_schemas:
            if not re.fullmatch(SCHEMA_ID, str(id_)):
                raise ArmstreamError(
                    f"lost_schemas has {id_!r}; write ids as the log gives them, such as [17]"
                )
        check_range("the number of rules", len(source.rules), 1, MAX_RULES)
        check_range(
            "the size of its definition, in bytes,", len(msgspec.json.encode(source)), 0, MAX_SOURCE_BYTES
        )
        return source


def _rules(name: str, section: str, table: Mapping[str, Any], kind: type[R]) -> tuple[R, ...]:
    tables = table.get(section, [])
    if not (isinstance(tables, list) and all(isinstance(each, dict) for each in tables)):
        raise ArmstreamError(f"write each rule under [[sources.{name}.{section}]], in double brackets")
    rules = []
    for number, each in enumerate(tables, 1):
        with naming(rule_name(section, number)):
            rules.append(_rule(each, kind))
    return tuple(rules)


def rule_name(section: str, number: int) -> str:
    return f"{section} rule {number}"


def _rule(table: dict[str, Any], kind: type[R]) -> R:
    refuse_unknown_keys(table, kind.__struct_fields__)
    given = dict(table)
    if isinstance(table.get("unit"), str):
        given["unit"] = [table["unit"]]
    if isinstance(table.get("where"), dict):
        given["where"] = dict(_conditions(table["where"], ""))
    rule: R = msgspec.convert(given, kind)
    check_range("the number of paths in unit", len(rule.unit), 1, MAX_UNIT_PATHS)
    for path in [*rule.where, *rule.paths()]:
        if path is not None:
            keys_of(path)
    if isinstance(rule, OutcomeRule):
        check_names("metric", [rule.metric])
    elif len(rule.unit) > 1:
        raise ArmstreamError("unit is a list; give one path, or a person with two ids could be drawn twice")
    if (rule.experiment is None) == (rule.experiment_name is None) and (
        isinstance(rule, ExposureRule) or rule.experiment
    ):
        raise ArmstreamError("give either experiment, which is a path, or experiment_name")
    if rule.experiment_name is not None:
        check_names("experiment_name", [rule.experiment_name])
    return rule


def _conditions(table: dict[str, Any], prefix: str) -> Iterator[tuple[str, list[Any]]]:
    """TOML reads `properties.plan = "pro"`, without quotes around the path, as a table in a table."""
    for key, value in table.items():
        if isinstance(value, dict) and value and prefix.count(".") < MAX_PATH_KEYS:
            yield from _conditions(value, f"{prefix}{key}.")
            continue
        values = value if isinstance(value, list) else [value]
        is_usable = [
            isinstance(each, Scalar)
            and (isinstance(each, str) or (math.isfinite(each) and abs(each) < 2**63))
            for each in values
        ]
        if not (values and all(is_usable)):
            raise ArmstreamError(
                f"where: {prefix}{key} needs a string, a number or a boolean, or a list of them"
            )
        yield prefix + key, values
