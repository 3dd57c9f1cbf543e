"""Fills in a rule's events for all the records that match it, a column at a time."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import compress, repeat
from operator import attrgetter
from typing import Any

import msgspec
from msgspec import UNSET

from stream_app.engine.route.forms import FormError, read_id, unwrapped
from stream_app.engine.uuids import folded
from stream_app.model.placeholders import is_placeholder
from stream_app.model.sources import ExposureRule, Source

Columns = dict[str, list[Any]]  # by path: a value for each record, and UNSET where it has none
Lacking = Callable[[int, int, str], None]  # told a record, a rule and a path


class Event(msgspec.Struct, gc=False):
    """A field that is UNSET is left out of its JSON."""

    unit: Any
    arm: Any
    propensity: Any
    value: Any
    id: Any
    experiment: Any
    ts: Any
    metric: Any
    attributes: Any


class Draft(msgspec.Struct, gc=False):
    """An event that is not checked yet."""

    record: int
    rule: int  # an index into the source's rules
    unit_path: str
    event: Event


_UNSET_FIELDS: dict[str, Iterable[Any]] = dict.fromkeys(Event.__struct_fields__, repeat(UNSET))


class Drafter:
    """Of one rule."""

    def __init__(self, source: Source, number: int) -> None:
        self._number, self._rule = number, source.rules[number]
        rule, self._id_suffix = self._rule, ""
        self._constants: dict[str, Iterable[Any]] = dict(_UNSET_FIELDS)
        if isinstance(rule, ExposureRule):
            paths = {"arm": rule.arm, "propensity": rule.propensity}
        else:
            paths, self._constants["metric"] = {"value": rule.value, "id": source.id}, repeat(rule.metric)
            # Without its path, a record's second value would pass for a repeat of its first.
            if rule.value != next(each.value for each in source.outcomes if each.metric == rule.metric):
                self._id_suffix = f"#{rule.value}"
        paths |= {"experiment": rule.experiment, "ts": source.ts}
        self.paths = {name: path for name, path in paths.items() if path is not None}  # by the event's field
        self.measure = None if isinstance(rule, ExposureRule) else (rule.metric, rule.value)
        if rule.experiment_name is not None:
            self._constants["experiment"] = repeat(rule.experiment_name)

    def drafts(
        self, records: list[int], columns: Columns, matches: list[int], lacking: Lacking
    ) -> Iterator[Draft]:
        """For the rows whose `matches` is true. A record that lacks a field may still get a draft."""
        rule = self._rule

        def column(path: str) -> list[Any]:
            return list(compress(columns[path], matches))

        records, units = list(compress(records, matches)), list(map(column, rule.unit))
        rows, unit_paths, unit_values = _units(rule.unit, units)
        for row in sorted(set(range(len(records))).difference(rows)) if rows is not None else ():
            lacking(records[row], self._number, " or ".join(rule.unit))
        fields = {name: column(path) for name, path in self.paths.items()}
        for name, values in fields.items():
            for row in _rows_without(name, values):
                lacking(records[row], self._number, self.paths[name])
        if self._id_suffix and "id" in fields:
            fields["id"] = [_suffixed(id_, self._id_suffix) for id_ in fields["id"]]
        if isinstance(rule, ExposureRule) and rule.attributes:
            fields["attributes"] = _attributes({name: column(path) for name, path in rule.attributes.items()})
        if rows is not None:
            records = [records[row] for row in rows]
            fields = {name: [values[row] for row in rows] for name, values in fields.items()}
        events = map(Event, *(self._constants | fields | {"unit": unit_values}).values())
        return map(Draft, records, repeat(self._number), unit_paths, events)


def without_repeats(drafts: list[Draft], drafters: list[Drafter]) -> list[Draft]:
    """A record gives a unit one exposure to an experiment, and one outcome for each metric and value."""
    counts, seen, kept = Counter(map(attrgetter("record"), drafts)), set(), []
    for draft in drafts:
        if counts[draft.record] > 1:
            # Two spellings of one UUID are one unit.
            unit, experiment = folded(_text_of(draft.event.unit).encode()), str(draft.event.experiment)
            if (key := (draft.record, unit, experiment, drafters[draft.rule].measure)) in seen:
                continue
            seen.add(key)
        kept.append(draft)
    return kept


def _units(
    paths: tuple[str, ...], columns: list[list[Any]]
) -> tuple[list[int] | None, Iterable[str], list[Any]]:
    """The row, the path and the value of each different id. No rows, if each has just the one."""
    if len(paths) == 1 and all(columns[0]) and set(map(type, columns[0])) <= {str, int}:
        return None, repeat(paths[0]), columns[0]
    found = [(row, at) for row, values in enumerate(zip(*columns, strict=True)) for at in _ids_among(values)]
    return [row for row, _ in found], [paths[at] for _, at in found], [columns[at][row] for row, at in found]


def _ids_among(values: tuple[Any, ...]) -> Iterable[int]:
    """A placeholder is kept only if there is no id, to be refused by name."""
    ids: dict[str, int] = {}
    for at, value in enumerate(values):
        if text := _text_of(value):
            ids.setdefault(text, at)
    if len(ids) > 1:
        return [at for text, at in ids.items() if not is_placeholder(text)] or ids.values()
    return ids.values()


def _text_of(id_: Any) -> str:
    """Empty for none."""
    if type(id_) is str:
        return id_
    with suppress(FormError):
        id_ = None if id_ is UNSET else read_id(id_)
    return "" if id_ is None else str(id_)


def _rows_without(name: str, values: list[Any]) -> list[int]:
    """A null value is judged as any outcome's is, while a missing one may be a misspelt path.

    An empty name would pass for one that was not given.
    """
    is_name = name in ("experiment", "arm")
    if all(values) and not (is_name and dict in map(type, values)):
        return []
    return [
        row
        for row, value in enumerate(values)
        if value is UNSET or (value is None and name != "value") or (is_name and unwrapped(value) == "")
    ]


def _attributes(columns: Columns) -> list[dict[str, Any]]:
    attributes: list[dict[str, Any]] = []
    for name, values in columns.items():
        attributes = attributes or [{} for _ in values]
        for own, value in zip(attributes, values, strict=True):
            if value is not None and value is not UNSET:
                own[name] = unwrapped(value) if type(value) is dict else value
    return attributes


def _suffixed(id_: Any, suffix: str) -> Any:
    with suppress(FormError):
        if id_ is not UNSET and not is_placeholder(text := str(read_id(id_))):
            return text + suffix
    return id_
