"""Checked events, in columns."""

from dataclasses import dataclass, field, fields, replace
from math import isnan
from typing import Any, Self

import numpy as np

from stream_app.engine.log.records import PackedTexts
from stream_app.engine.route.admission import Experiments
from stream_app.engine.route.coded import Coded
from stream_app.engine.route.json_values import Floats, Unreadable, values_of
from stream_app.engine.route.members import MemberFinder
from stream_app.engine.route.spans import Spans
from stream_app.engine.texts import Integers, taken
from stream_app.model.events import Exposure, Outcome, Problem

_ONE_A_RECORD = np.zeros(0, np.int64)
_EVERY_MEMBER = MemberFinder([], lists_others=True)


@dataclass(slots=True, kw_only=True)
class Decoded:
    indices: Integers  # the place of each event's record in the input
    units: PackedTexts
    ts_ms: Floats  # NaN where the event has none
    problems: list[Problem] = field(default_factory=list)
    experiments: Experiments = field(default_factory=dict)  # those that they were checked against
    index_in_record: Integers = field(default_factory=lambda: _ONE_A_RECORD)

    def __len__(self) -> int:
        return len(self.indices)

    def take(self, rows: Integers) -> Self:
        """Each row as the only event of its record."""
        whole = replace(self, index_in_record=_ONE_A_RECORD)
        for name in (each.name for each in fields(self) if each.name != "index_in_record"):
            column = getattr(self, name)
            if isinstance(column, PackedTexts):
                setattr(whole, name, taken(column, rows))
            elif isinstance(column, np.ndarray | Coded | Spans):
                setattr(whole, name, column.take(rows))
        return whole

    def number_within_records(self) -> None:
        self.index_in_record = np.arange(len(self)) - self.indices.searchsorted(self.indices)


@dataclass(slots=True, kw_only=True)
class DecodedExposures(Decoded):
    experiment: Coded[str]
    arms: Coded[str | int | None]
    propensities: Floats | None  # NaN where the event has none
    attributes: Spans | None

    @property
    def events(self) -> list[Exposure]:
        """For the few callers that want objects."""
        nothing = [None] * len(self)
        given = nothing if self.attributes is None else values_of(self.attributes)
        columns = (
            self.experiment.tolist(),
            _texts(self.units),
            _numbers(self.ts_ms),
            self.arms.tolist(),
            nothing if self.propensities is None else _numbers(self.propensities),
            list(map(_attributes, given)),
        )
        return list(map(Exposure, *columns))


@dataclass(slots=True, kw_only=True)
class DecodedOutcomes(Decoded):
    metrics: Coded[str]
    experiment: Coded[str | None]
    values: Floats
    ids: PackedTexts  # empty where the event has none

    @property
    def events(self) -> list[Outcome]:
        """For the few callers that want objects."""
        columns = (
            _texts(self.units),
            self.metrics.tolist(),
            self.values.tolist(),
            [each or None for each in _texts(self.ids)],
            _numbers(self.ts_ms),
            self.experiment.tolist(),
        )
        return list(map(Outcome, *columns))


def _attributes(given: object) -> dict[Any, Any] | None:
    """One that is unreadable spoils no other, as in a block."""
    if isinstance(given, Unreadable) and (members := _EVERY_MEMBER.find(Spans.of([given.text])).others):
        sent = dict(zip(members.keys.tolist(), values_of(members.values), strict=True))
        return {key: value for key, value in sent.items() if Unreadable not in (type(key), type(value))}
    return given if isinstance(given, dict) else None


def _texts(column: PackedTexts) -> list[str]:
    return list(map(bytes.decode, column.split()))


def _numbers(column: Floats) -> list[float | None]:
    return [None if isnan(number) else number for number in column.tolist()]
