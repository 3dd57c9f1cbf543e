"""The slow path: events in any form that can mean only one thing, and a cause for each of the others."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import tzinfo
from functools import partial
from itertools import compress
from operator import attrgetter
from typing import Any, NamedTuple

import msgspec

from stream_app.engine.route import forms
from stream_app.engine.route.admission import Experiments, is_summed
from stream_app.engine.route.hints import field_meant_by, folded_key
from stream_app.engine.route.lines import Lines, Values, decode_each
from stream_app.engine.route.times import read_time
from stream_app.model.events import MAX_EVENT_BYTES, Exposure, Outcome, Problem

# A smaller number under a key such as "time" is a duration.
MIN_HINTED_TIME = 10**8

Columns = dict[str, list[Any]]
Keys = dict[str, msgspec.Raw]
Readers = dict[str, Callable[[Any], Any]]

_READERS: dict[type, Readers] = {
    Exposure: {
        "experiment": forms.read_name,
        "unit": forms.read_unit,
        "arm": forms.read_arm,
        "propensity": forms.read_propensity,
        "attributes": forms.read_attributes,
    },
    Outcome: {
        "unit": forms.read_unit,
        "metric": forms.read_name,
        "value": forms.read_value,
        "id": forms.read_id,
        "experiment": forms.read_optional_name,
    },
}
_AS_SENT = {
    kind: msgspec.json.Decoder(
        msgspec.defstruct("AsSent", [(name, Any, None) for name in kind.__struct_fields__], gc=False)
    )
    for kind in (Exposure, Outcome)
}
_KEYS = msgspec.json.Decoder(Keys)


class Piece(NamedTuple):
    events: list[Any]
    problems: list[Problem]
    keys: set[str]  # all that its records have


@dataclass(slots=True)
class LenientReader:
    kind: type[Exposure] | type[Outcome]
    experiments: Experiments
    zone: tzinfo | None
    _summed: dict[tuple[str, str | None], bool] = field(default_factory=dict)

    def read(self, values: Values) -> Piece:
        records, problems = decode_each(_AS_SENT[self.kind], values, MAX_EVENT_BYTES)
        places = sorted(set(range(len(values))) - {problem.index for problem in problems})
        if problems:
            values = values.take(places) if isinstance(values, Lines) else [values[at] for at in places]
        keys, unlisted = decode_each(_KEYS, values, None)
        for problem in unlisted:  # a key that is not UTF-8 was meant as no field
            keys.insert(problem.index, {})
        all_keys: set[str] = set().union(*keys)
        sent = {name: list(map(attrgetter(name), records)) for name in self.kind.__struct_fields__}
        refused: dict[int, tuple[str, str]] = {}
        readers: Readers = {**_READERS[self.kind], "ts": partial(read_time, zone=self.zone)}
        columns = {name: _read_column(name, readers[name], sent[name], refused) for name in sent}
        for row, name, key in self._misnamed(sent, columns, keys, all_keys):
            if row not in refused or refused[row] == (name, forms.REQUIRED):
                lack = forms.REQUIRED if row in refused else "this field is missing"
                refused[row] = name, f'{lack}, and {forms.shown(key)} is not read; name it "{name}"'
        if self.kind is Outcome:
            self._fill_values(columns, keys, refused)
        events = list(map(self.kind, *columns.values()))
        if refused:
            events = list(compress(events, (row not in refused for row in range(len(events)))))
            problems += [Problem(places[row], "invalid", *why) for row, why in refused.items()]
        return Piece(events, problems, all_keys)

    def _misnamed(
        self, sent: Columns, columns: Columns, keys: list[Keys], all_keys: set[str]
    ) -> Iterator[tuple[int, str, str]]:
        """Each row that lacks a field, with the field and the key that stands in its place."""
        metrics = {folded_key(metric) for metric in set(columns.get("metric", ())) if metric}
        for key in sorted(all_keys - sent.keys()):
            meant, word = field_meant_by(key), folded_key(key)
            if word in metrics:
                for row in _rows_lacking("value", sent, keys, key):
                    if folded_key(columns["metric"][row] or "") == word and self._is_summed(columns, row):
                        yield row, "value", key
            if meant in sent:
                for row in _rows_lacking(meant, sent, keys, key):
                    if self._matters(meant, columns, row, bytes(keys[row][key])):
                        yield row, meant, key

    def _matters(self, name: str, columns: Columns, row: int, hinted: bytes) -> bool:
        match name:
            case "value":
                return self._is_summed(columns, row)
            case "propensity":
                return columns["arm"][row] is not None
            case "ts":
                return float(hinted) >= MIN_HINTED_TIME if hinted[:1].isdigit() else hinted[:1] in b'"{['
        return True

    def _fill_values(self, columns: Columns, keys: list[Keys], refused: dict[int, tuple[str, str]]) -> None:
        """No value counts one. But a null is an amount that its sender did not have."""
        values = columns["value"]
        for row in [row for row, value in enumerate(values) if value is None and row not in refused]:
            values[row] = 1.0
            if "value" in keys[row] and self._is_summed(columns, row):
                metric = columns["metric"][row]
                refused[row] = "value", f"it is null, and {metric!r} is a sum; send the amount, such as 19.99"

    def _is_summed(self, columns: Columns, row: int) -> bool:
        outcome = columns["metric"][row], columns["experiment"][row]
        if outcome not in self._summed:
            self._summed[outcome] = is_summed(self.experiments, *outcome)
        return self._summed[outcome]


def _rows_lacking(name: str, sent: Columns, keys: list[Keys], key: str) -> list[int]:
    """Those that have something under `key` instead."""
    rows = [row for row, value in enumerate(sent[name]) if value is None and key in keys[row]]
    return [row for row in rows if bytes(keys[row][key]) not in (b"null", b'""')]


def _read_column(
    name: str, read: Callable[[Any], Any], column: list[Any], refused: dict[int, tuple[str, str]]
) -> list[Any]:
    """None stands where a value cannot be read, and the cause goes into `refused`."""
    values: list[Any] = []
    readings = map(read, column)
    while True:
        try:
            for value in readings:
                values.append(value)
            return values
        except forms.FormError as error:
            refused.setdefault(len(values), (name, str(error)))
            values.append(None)
