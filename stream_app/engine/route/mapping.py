"""Turns a source's records into exposures and outcomes. These then pass the same decoder as any other."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from functools import cache, lru_cache, reduce
from itertools import chain
from operator import attrgetter, or_
from typing import Any

import numpy as np
from msgspec import UNSET
from msgspec.structs import asdict, astuple

from stream_app.engine.route.admission import Experiments
from stream_app.engine.route.coded import Coded
from stream_app.engine.route.decoded import DecodedExposures, DecodedOutcomes
from stream_app.engine.route.decoding import D, decode_exposures, decode_outcomes
from stream_app.engine.route.drafting import Columns, Draft, Drafter, without_repeats
from stream_app.engine.route.fields import why_unreadable
from stream_app.engine.route.forms import read_id
from stream_app.engine.route.json_values import Unreadable
from stream_app.engine.route.members import MemberFinder, Members
from stream_app.engine.route.paths import PathReader
from stream_app.engine.route.spans import Records, Spans
from stream_app.engine.route.times import NO_ZONE
from stream_app.model.events import UNIX_EPOCH, Problem
from stream_app.model.reasons import Fault
from stream_app.model.sources import Scalar, Source, rule_name
from stream_app.model.zones import zone_named

_record_of = attrgetter("record")


@dataclass(slots=True)
class Mapped:
    """A record with a problem gives no event at all, so that it can be corrected and sent again whole."""

    exposures: DecodedExposures
    outcomes: DecodedOutcomes
    drafts: list[Draft]  # of the same events, the exposures first
    problems: list[Problem]
    matched: int
    skipped: int

    def events_as_read(self) -> Iterator[tuple[int, dict[str, Any]]]:
        """Each with its record, and its fields as they were read, which mean the same without the source."""
        readings = chain(_fields_read(self.exposures), _fields_read(self.outcomes))
        for draft, read in zip(self.drafts, readings, strict=True):
            sent = {name: value for name, value in asdict(draft.event).items() if value is not UNSET}
            event = {name: read[name] for name in sent}
            # A number is the same id as its digits, and is shown as it was sent.
            event |= {name: read_id(sent[name]) for name in ("unit", "id") if event.get(name)}
            yield draft.record, event

    def counts(self, source: str) -> dict[tuple[str, ...], int]:
        by_fate = {"matched": self.matched, "skipped": self.skipped, "refused": len(self.problems)}
        return {("source_records", source, fate): count for fate, count in by_fate.items()}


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
        self._drafters = [Drafter(source, number) for number in range(len(self._rules))]
        self._zone = zone_named(source.zone) if source.zone else None

    def map(self, records: Records, experiments: Experiments | None) -> Mapped:
        """With `experiments` None, an exposure may be of any."""
        members, places, hits, problems = self._match(Spans.of(records))
        if not places:
            return Mapped(*_nothing(), [], problems, 0, len(records) - len(problems))
        columns = self._values.values(members.take(places))
        refused = _unreadable(columns, places)
        if refused:
            hits = [0 if place in refused else rules for place, rules in zip(places, hits, strict=True)]
        drafts = self._draft(places, hits, columns, refused)
        exposures, outcomes, invalid = self._decode(drafts, experiments)
        if invalid:
            drafts = [_of_others(some, invalid) for some in drafts]
            exposures, outcomes, _ = self._decode(drafts, experiments)
        problems += [*refused.values(), *invalid.values()]
        problems.sort(key=lambda problem: problem.index)
        matched = len(places) - len(refused) - len(invalid)
        skipped = len(records) - matched - len(problems)
        return Mapped(exposures, outcomes, [*chain(*drafts)], problems, matched, skipped)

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

    def _draft(
        self, places: list[int], hits: list[int], columns: Columns, refused: dict[int, Problem]
    ) -> list[list[Draft]]:
        """The exposures and the outcomes, by record. A record that lacks a field is added to `refused`."""

        def lacking(record: int, rule: int, path: str) -> None:
            refused.setdefault(record, self._problem(record, "invalid", rule, path, "this field is missing"))

        kinds: list[list[Draft]] = [[], []]
        numbers = _numbers_in(reduce(or_, set(hits)))
        for number in numbers:
            drafter, matches = self._drafters[number], list(map((1 << number).__and__, hits))
            kinds[drafter.measure is not None] += drafter.drafts(places, columns, matches, lacking)
        kinds = [sorted(_of_others(drafts, refused), key=_record_of) for drafts in kinds]
        measures = [self._drafters[number].measure for number in numbers for _ in self._rules[number].unit]
        if len(set(measures)) == len(measures):
            return kinds
        return [without_repeats(drafts, self._drafters) for drafts in kinds]

    def _decode(
        self, drafts: list[list[Draft]], experiments: Experiments | None
    ) -> tuple[DecodedExposures, DecodedOutcomes, dict[int, Problem]]:
        """The last is the first problem of each record that has any."""
        invalid: dict[int, Problem] = {}

        def decoded(some: list[Draft], decode: Callable[..., D]) -> D:
            events = decode(Spans.encoding([draft.event for draft in some]), experiments, self._zone)
            for problem in events.problems:
                record, rule, unit_path, _ = astuple(some[problem.index])
                path = {"unit": unit_path, **self._drafters[rule].paths}.get(problem.field or "")
                invalid.setdefault(record, self._problem(record, problem.reason, rule, path, problem.cause))
            events.indices = np.array([draft.record for draft in some], np.intp)[events.indices]
            events.number_within_records()
            return events

        exposures, outcomes = drafts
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


def _of_others(drafts: list[Draft], refused: dict[int, Problem]) -> list[Draft]:
    return [draft for draft in drafts if draft.record not in refused] if refused else drafts


def _fields_read(decoded: DecodedExposures | DecodedOutcomes) -> Iterator[dict[str, Any]]:
    for event, ts_ms in zip(decoded.events, decoded.ts_ms.tolist(), strict=True):
        fields = asdict(event)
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
