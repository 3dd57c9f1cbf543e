"""Turns a source's records into exposures and outcomes. These then pass the same decoder as any other."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import cache, lru_cache
from typing import Any, NamedTuple

import msgspec
import numpy as np
from msgspec import UNSET

from stream_app.engine.route.admission import Experiments
from stream_app.engine.route.coded import Coded
from stream_app.engine.route.decoded import DecodedExposures, DecodedOutcomes
from stream_app.engine.route.decoding import D, decode_exposures, decode_outcomes
from stream_app.engine.route.fields import why_unreadable
from stream_app.engine.route.forms import FormError, read_id, unwrapped
from stream_app.engine.route.json_values import Unreadable
from stream_app.engine.route.members import MemberFinder, Members
from stream_app.engine.route.paths import PathReader
from stream_app.engine.route.spans import Records, Spans
from stream_app.engine.route.times import NO_ZONE
from stream_app.engine.uuids import folded
from stream_app.model.events import UNIX_EPOCH, Problem
from stream_app.model.placeholders import is_placeholder
from stream_app.model.reasons import Fault
from stream_app.model.sources import ExposureRule, OutcomeRule, Scalar, Source, rule_name
from stream_app.model.zones import zone_named

Fields = dict[str | None, Any]  # one record's values, by path; UNSET where it has none


class Draft(NamedTuple):
    """An event that is not checked yet."""

    record: int
    rule: int  # an index into the source's rules
    unit_path: str
    event: dict[str, Any]


@dataclass(slots=True)
class Mapped:
    """A record with a problem gives no event at all, so that it can be corrected and sent again whole."""

    exposures: DecodedExposures
    outcomes: DecodedOutcomes
    drafts: list[Draft]  # of the same events
    problems: list[Problem]
    matched: int
    skipped: int

    def drafts_as_read(self) -> list[Draft]:
        """With each field as it was read, so that they mean the same without their source."""
        exposures, outcomes = _fields_read(self.exposures), _fields_read(self.outcomes)
        drafts = []
        for draft in self.drafts:
            read = next(outcomes if "metric" in draft.event else exposures)
            event = {name: read[name] for name in draft.event}
            # A number is the same id as its digits, and is shown as it was sent.
            event |= {name: read_id(draft.event[name]) for name in ("unit", "id") if event.get(name)}
            drafts.append(draft._replace(event=event))
        return drafts

    def counts(self, source: str) -> dict[tuple[str, ...], int]:
        by_fate = {"matched": self.matched, "skipped": self.skipped, "refused": len(self.problems)}
        return {("source_records", source, fate): count for fate, count in by_fate.items()}


class _LackingError(Exception):
    pass


class Mapper:
    def __init__(self, source: Source) -> None:
        self.source, self._rules = source, source.rules
        where = dict.fromkeys(path for rule in self._rules for path in rule.where)
        # Sets of rules, as bits. By path: those that ask nothing of it, and those that allow each value.
        self._indifferent = {
            path: sum(1 << n for n, rule in enumerate(self._rules) if path not in rule.where)
            for path in where
        }
        self._allowing: dict[str, dict[Scalar, int]] = {path: defaultdict(int) for path in where}
        for number, rule in enumerate(self._rules):
            for path, value in ((path, value) for path, values in rule.where.items() for value in values):
                self._allowing[path][value] |= 1 << number
        self._where, self._values = PathReader(where), PathReader(source.value_paths(), UNSET)
        self._finder = MemberFinder([*self._where.first_keys, *self._values.first_keys])
        self._paths = list(map(self._paths_of, self._rules))
        self._zone = zone_named(source.zone) if source.zone else None
        self._first_value = {rule.metric: rule.value for rule in reversed(source.outcomes)}

    def map(self, records: Records, experiments: Experiments | None) -> Mapped:
        """With `experiments` None, an exposure may be of any."""
        members, places, hits, problems = self._match(Spans.of(records))
        if not places:
            return Mapped(*_nothing(), [], problems, 0, len(records) - len(problems))
        columns = self._values.values(members.take(places))
        unreadable = _unreadable(columns, places)
        problems += unreadable.values()
        drafts: list[Draft] = []
        for place, rules, values in zip(places, hits, zip(*columns.values(), strict=True), strict=True):
            if place in unreadable:
                continue
            try:
                drafts += list(self._drafts(place, rules, dict(zip(columns, values, strict=True))))
            except _LackingError as lacking:
                rule, path = lacking.args
                problems.append(self._problem(place, "invalid", rule, path, "this field is missing"))
        exposures, outcomes, invalid = self._decode(drafts, experiments)
        if invalid:
            problems += invalid.values()
            drafts = [draft for draft in drafts if draft.record not in invalid]
            exposures, outcomes, _ = self._decode(drafts, experiments)
        matched = len({draft.record for draft in drafts})
        problems.sort(key=lambda problem: problem.index)
        return Mapped(exposures, outcomes, drafts, problems, matched, len(records) - matched - len(problems))

    def matching(self, records: Spans) -> list[int]:
        """The places of the records that match a rule. They need hold only the paths in `where`."""
        return self._match(records)[1]

    def values_asked_for(self, records: Records) -> dict[str, list[Any]]:
        """By each path in `where`, its distinct values."""
        coded = self._where.coded(self._finder.find(Spans.of(records)))
        return {path: column.values for path, column in coded.items()}

    def rule_name(self, rule: int) -> str:
        exposures = len(self.source.exposures)
        return (
            rule_name("exposures", rule + 1)
            if rule < exposures
            else rule_name("outcomes", rule - exposures + 1)
        )

    def _match(self, records: Spans) -> tuple[Members, list[int], list[int], list[Problem]]:
        """The places of the records that match, the set of rules that each does, and the unreadable ones."""
        members = self._finder.find(records)
        # A record without a value only marks a deletion in a compacted topic.
        problems = {
            each.index: each for each in self._finder.problems(records, members) if records[each.index]
        }
        hits = Coded.constant((1 << len(self._rules)) - 1, len(records))
        for path, column in self._where.coded(members).items():
            for place in column.rows_where(lambda value: type(value) is Unreadable):
                problems.setdefault(place, Problem(place, *why_unreadable(path, column[place])))
            allowing, indifferent = self._allowing[path], self._indifferent[path]
            sets = [indifferent | (allowing.get(v, 0) if isinstance(v, Scalar) else 0) for v in column.values]
            hits = hits.paired(Coded(sets, column.codes)).map(lambda both: both[0] & both[1])
        places = hits.rows_where(bool)
        if members.broken or problems:
            places = sorted(set(places).difference(members.broken, problems))
        rules = [hits.values[code] for code in hits.codes.take(places).tolist()] if places else []
        return members, places, rules, [problems[place] for place in sorted(problems)]

    def _drafts(self, record: int, hits: int, fields: Fields) -> Iterator[Draft]:
        seen = set()
        for number in _numbers_in(hits):
            rule = self._rules[number]
            if not (units := _units(rule.unit, fields)):
                raise _LackingError(number, " or ".join(rule.unit))
            event = {}
            for name, path in self._paths[number].items():
                value = event[name] = fields[path]
                # A null value is judged as any outcome's is. A missing one may be a misspelt path.
                if value is UNSET or (value is None and name != "value"):
                    raise _LackingError(number, path)
                if name in ("experiment", "arm") and unwrapped(value) == "":  # it would pass for not given
                    raise _LackingError(number, path)
            if rule.experiment_name is not None:
                event["experiment"] = rule.experiment_name
            identity: tuple[Any, ...] = (str(event.get("experiment")),)
            if isinstance(rule, ExposureRule):
                if rule.attributes:
                    event["attributes"] = {
                        name: unwrapped(fields[path])
                        for name, path in rule.attributes.items()
                        if fields[path] not in (None, UNSET)
                    }
            else:
                event["metric"], identity = rule.metric, (*identity, rule.metric, rule.value)
                if "id" in event and rule.value != self._first_value[rule.metric]:
                    event["id"] = _id_of_value(event["id"], rule.value)
            for unit, path in units.items():
                # Two spellings of one UUID are one unit. Most records give one event, and need no folding.
                is_alone = len(units) == 1 == hits.bit_count()
                if (key := (unit if is_alone else folded(unit.encode()), *identity)) not in seen:
                    seen.add(key)
                    yield Draft(record, number, path, {"unit": fields[path], **event})

    def _paths_of(self, rule: ExposureRule | OutcomeRule) -> dict[str, str]:
        """By the field of the event that each fills."""
        if isinstance(rule, ExposureRule):
            paths = {"arm": rule.arm, "propensity": rule.propensity}
        else:
            paths = {"value": rule.value, "id": self.source.id}
        paths |= {"experiment": rule.experiment, "ts": self.source.ts}
        return {name: path for name, path in paths.items() if path is not None}

    def _decode(
        self, drafts: list[Draft], experiments: Experiments | None
    ) -> tuple[DecodedExposures, DecodedOutcomes, dict[int, Problem]]:
        """The last is the first problem of each record that has any."""
        invalid: dict[int, Problem] = {}

        def decoded(some: list[Draft], decode: Callable[..., D]) -> D:
            events = decode(Spans.encoding([draft.event for draft in some]), experiments, self._zone)
            for problem in events.problems:
                record, rule, unit_path, _ = some[problem.index]
                path = {"unit": unit_path, **self._paths[rule]}.get(problem.field or "")
                invalid.setdefault(record, self._problem(record, problem.reason, rule, path, problem.cause))
            events.indices = np.array([draft.record for draft in some], np.intp)[events.indices]
            events.number_within_records()
            return events

        exposures = [draft for draft in drafts if "metric" not in draft.event]
        outcomes = [draft for draft in drafts if "metric" in draft.event]
        return (
            decoded(exposures, decode_exposures) if exposures else _nothing()[0],
            decoded(outcomes, decode_outcomes) if outcomes else _nothing()[1],
            invalid,
        )

    def _problem(self, record: int, reason: Fault, rule: int, path: str | None, cause: str) -> Problem:
        if NO_ZONE in cause:
            cause += ', or give the source the zone of its times, such as zone = "UTC"'
        return Problem(
            record, reason, path, f"{cause} ({self.rule_name(rule)} of source {self.source.name!r})"
        )


def _units(paths: tuple[str, ...], fields: Fields) -> dict[str, str]:
    """The path of each different id. A placeholder is kept only if there is no id, to be refused by name."""
    ids: dict[str, str] = {}
    for path in paths:
        value = fields[path]
        if type(value) is not str:
            if value is None or value is UNSET:
                continue
            with suppress(FormError):
                value = read_id(value)
        if value is not None and value != "":
            ids.setdefault(str(value), path)
    if len(ids) > 1:
        return {text: path for text, path in ids.items() if not is_placeholder(text)} or ids
    return ids


def _id_of_value(id_: Any, path: str | None) -> Any:
    """Without its path, a record's second value would pass for a repeat of its first."""
    with suppress(FormError):
        if not is_placeholder(text := str(read_id(id_))):
            return f"{text}#{path}"
    return id_


def _fields_read(decoded: DecodedExposures | DecodedOutcomes) -> Iterator[dict[str, Any]]:
    for event, ts_ms in zip(decoded.events, decoded.ts_ms.tolist(), strict=True):
        fields = msgspec.structs.asdict(event)
        if fields["ts"] is not None:
            moment = UNIX_EPOCH + timedelta(milliseconds=int(ts_ms))
            fields["ts"] = moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")
        yield fields


@cache
def _nothing() -> tuple[DecodedExposures, DecodedOutcomes]:
    return decode_exposures([], None), decode_outcomes([], None)


@lru_cache(maxsize=1024)
def _numbers_in(rules: int) -> list[int]:
    return [number for number in range(rules.bit_length()) if rules >> number & 1]


def _unreadable(columns: dict[str, list[Any]], places: list[int]) -> dict[int, Problem]:
    return {
        place: Problem(place, *why_unreadable(path, value))
        for path, column in columns.items()
        if Unreadable in map(type, column)
        for place, value in zip(places, column, strict=True)
        if type(value) is Unreadable
    }


class Mappers:
    """Building a mapper takes longer than mapping a request, so each is kept until its source changes."""

    def __init__(self) -> None:
        self._by_name: dict[str, Mapper] = {}

    def of(self, source: Source) -> Mapper:
        mapper = self._by_name.get(source.name)
        if mapper is None or mapper.source is not source:
            mapper = self._by_name[source.name] = Mapper(source)
        return mapper
