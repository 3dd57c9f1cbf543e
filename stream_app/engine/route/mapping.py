"""Turns a source's records into exposures and outcomes. These then pass the same decoder as any other."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from itertools import compress, repeat
from typing import Any, NamedTuple

import msgspec
import numpy as np
from msgspec import UNSET
from numpy.typing import NDArray

from stream_app.engine.route.admission import Experiments
from stream_app.engine.route.decoding import Decoded, Lines, Values, decode_exposures, decode_outcomes
from stream_app.engine.route.forms import FormError, read_id, unwrapped
from stream_app.engine.route.paths import PathReader
from stream_app.engine.route.times import NO_ZONE
from stream_app.engine.uuids import folded
from stream_app.model.events import UNIX_EPOCH, Exposure, Outcome, Problem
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

    exposures: Decoded[Exposure]
    outcomes: Decoded[Outcome]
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
            drafts.append(
                draft._replace(event={name: read.get(name, sent) for name, sent in draft.event.items()})
            )
        return drafts

    def counts(self, source: str) -> dict[tuple[str, ...], int]:
        by_fate = {"matched": self.matched, "skipped": self.skipped, "refused": len(self.problems)}
        return {("source_records", source, fate): count for fate, count in by_fate.items()}


class _LackingError(Exception):
    pass


class Mapper:
    def __init__(self, source: Source) -> None:
        self.source, self._rules = source, source.rules
        # Each value that a rule asks for has a code from 1. A column is coded once for all rules.
        self._codes: dict[str, dict[Scalar, int]] = {}
        for path, wanted in (condition for rule in self._rules for condition in rule.where.items()):
            codes = self._codes.setdefault(path, {})
            for value in wanted:
                codes.setdefault(value, len(codes) + 1)
        self._conditions = [
            [
                (path, np.array([False, *(value in wanted for value in self._codes[path])]))
                for path, wanted in rule.where.items()
            ]
            for rule in self._rules
        ]
        self._where, self._values = PathReader(self._codes), PathReader(source.value_paths(), UNSET)
        self._paths = list(map(self._paths_of, self._rules))
        self._zone = zone_named(source.zone) if source.zone else None
        self._first_value = {rule.metric: rule.value for rule in reversed(source.outcomes)}

    def map(self, records: Values, experiments: Experiments | None) -> Mapped:
        """With `experiments` None, an exposure may be of any."""
        places, hits, problems = self._match(records)
        texts = records.take(places) if isinstance(records, Lines) else [records[place] for place in places]
        columns, unreadable = self._values.read(texts)
        for problem in reversed(unreadable):
            problems.append(msgspec.structs.replace(problem, index=places.pop(problem.index)))
            del hits[problem.index]
        drafts: list[Draft] = []
        for place, rules, values in zip(places, hits, zip(*columns.values(), strict=True), strict=True):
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

    def matching(self, records: Values) -> list[int]:
        """The places of the records that match a rule. They need hold only the paths in `where`."""
        return self._match(records)[0]

    def rule_name(self, rule: int) -> str:
        exposures = len(self.source.exposures)
        return (
            rule_name("exposures", rule + 1)
            if rule < exposures
            else rule_name("outcomes", rule - exposures + 1)
        )

    def _match(self, records: Values) -> tuple[list[int], list[list[bool]], list[Problem]]:
        """The places of the records that match, whether each matches each rule, and the unreadable ones."""
        columns, problems = self._where.read(records)
        places = np.delete(np.arange(len(records)), [problem.index for problem in problems])
        coded = {path: _coded(column, self._codes[path]) for path, column in columns.items()}
        hits = np.ones((len(self._rules), len(places)), bool)
        for hit, conditions in zip(hits, self._conditions, strict=True):
            for path, is_wanted in conditions:
                hit &= is_wanted[coded[path]]
        matching = hits.any(axis=0)
        if problems:  # a record without a value only marks a deletion in a compacted topic
            sizes = records.sizes() if isinstance(records, Lines) else list(map(len, records))
            problems = [problem for problem in problems if sizes[problem.index]]
        return places[matching].tolist(), hits.T[matching].tolist(), problems

    def _drafts(self, record: int, hits: list[bool], fields: Fields) -> Iterator[Draft]:
        seen = set()
        for number, rule in compress(enumerate(self._rules), hits):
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
                is_alone = len(units) == 1 == hits.count(True)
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
    ) -> tuple[Decoded[Exposure], Decoded[Outcome], dict[int, Problem]]:
        """The last is the first problem of each record that has any."""
        invalid: dict[int, Problem] = {}

        def decoded(some: list[Draft], decode: Callable[..., Decoded[Any]]) -> Decoded[Any]:
            events = decode(Lines.of([draft.event for draft in some]), experiments, self._zone)
            for problem in events.problems:
                record, rule, unit_path, _ = some[problem.index]
                path = {"unit": unit_path, **self._paths[rule]}.get(problem.field or "")
                invalid.setdefault(record, self._problem(record, problem.reason, rule, path, problem.cause))
            places = events.indices = np.array([draft.record for draft in some], np.intp)[events.indices]
            events.index_in_record = np.arange(len(places)) - places.searchsorted(places)
            return events

        return (
            decoded([draft for draft in drafts if "metric" not in draft.event], decode_exposures),
            decoded([draft for draft in drafts if "metric" in draft.event], decode_outcomes),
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


def _fields_read(decoded: Decoded[Any]) -> Iterator[dict[str, Any]]:
    for event, ts_ms in zip(decoded.events, decoded.ts_ms.tolist(), strict=True):
        fields = msgspec.structs.asdict(event)
        if event.ts is not None:
            moment = UNIX_EPOCH + timedelta(milliseconds=int(ts_ms))
            fields["ts"] = moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")
        yield fields


def _coded(column: list[Any], codes: dict[Scalar, int]) -> NDArray[np.intp]:
    try:
        return np.fromiter(map(codes.get, column, repeat(0)), np.intp, len(column))
    except TypeError:  # an object or an array, which no rule asks for
        return _coded([value if isinstance(value, Scalar) else None for value in column], codes)


class Mappers:
    """Building a mapper takes longer than mapping a request, so each is kept until its source changes."""

    def __init__(self) -> None:
        self._by_name: dict[str, Mapper] = {}

    def of(self, source: Source) -> Mapper:
        mapper = self._by_name.get(source.name)
        if mapper is None or mapper.source is not source:
            mapper = self._by_name[source.name] = Mapper(source)
        return mapper
