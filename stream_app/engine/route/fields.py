"""Reads the fields of many events, a column at a time, and keeps each event's first fault.

`forms` and `times` say what a value means. The plainest forms mean themselves, and never reach Python.
"""

from collections.abc import Callable
from datetime import tzinfo
from functools import partial
from typing import Any, TypeVar

import msgspec

from stream_app.engine.log.records import PackedTexts
from stream_app.engine.route import forms
from stream_app.engine.route.admission import Refusal
from stream_app.engine.route.coded import Coded
from stream_app.engine.route.json_values import Floats, Unreadable, decimals, plain_ids, value_of, values_of
from stream_app.engine.route.members import Members, why_not_json
from stream_app.engine.route.times import read_rfc_3339, read_time
from stream_app.engine.texts import packed_ids
from stream_app.model.events import MAX_TS_MS, MIN_TS_MS

# A time in an unusual form takes only this many of its neighbours to the slow path.
PIECE_ROWS = 200

T = TypeVar("T")


class _Refused(tuple[Any, ...]):
    """A refusal, in the place of a value."""

    __slots__ = ()


class Fields:
    def __init__(self, sent: Members) -> None:
        self.sent = sent
        self.refused: dict[int, Refusal] = {}  # by row

    def names(self, name: str, read: Callable[[Any], T]) -> Coded[T]:
        """None stands for what is refused."""
        column = self.sent.columns.get(name)
        texts = Coded.constant(b"", self.sent.count) if column is None else Coded.of(column)
        names = Coded([_reading(name, read, value_of(text)) for text in texts.values], texts.codes)
        if _Refused not in map(type, names.values):
            return names
        for row in names.rows_where(lambda value: type(value) is _Refused):
            self.refused.setdefault(row, names[row])
        return Coded[Any]([None if type(value) is _Refused else value for value in names.values], names.codes)

    def ids(self, name: str, *, required: bool) -> PackedTexts:
        column, read = self.sent[name], forms.read_unit if required else forms.read_id
        return plain_ids(column, required=required) or packed_ids(
            self.each(name, read, range(len(column)), values_of(column))
        )

    def numbers(self, name: str, read: Callable[[Any], float | None], low: float, high: float) -> Floats:
        """NaN where there is none. A number from `low` to below `high` needs no reading."""
        numbers, rows = decimals(self.sent[name], low, high)
        if rows:
            numbers[rows] = self.each(name, read, rows, values_of(self.sent[name].take(rows)))
        return numbers

    def times(self, zone: tzinfo | None) -> Floats:
        column = self.sent["ts"]
        times_ms, rows = decimals(column, MIN_TS_MS, MAX_TS_MS)
        for start in range(0, len(rows), PIECE_ROWS):
            some = rows[start : start + PIECE_ROWS]
            values = values_of(column.take(some))
            times_ms[some] = read_rfc_3339(values) or self.each(
                "ts", partial(read_time, zone=zone), some, values
            )
        return times_ms

    def each(self, name: str, read: Callable[[Any], Any], rows: range | list[int], values: list[Any]) -> Any:
        readings = [_reading(name, read, value) for value in values]
        if _Refused in map(type, readings):
            for place, reading in enumerate(readings):
                if type(reading) is _Refused:
                    self.refused.setdefault(rows[place], reading)
                    readings[place] = None
        return readings


def why_unreadable(name: str, value: Unreadable) -> Refusal:
    if isinstance(value.error, msgspec.ValidationError):
        return "invalid", name, str(value.error)
    return "malformed", name, why_not_json(value.text, value.error)


def _reading(name: str, read: Callable[[Any], Any], value: Any) -> Any:
    if type(value) is Unreadable:
        return _Refused(why_unreadable(name, value))
    try:
        return read(value)
    except forms.FormError as error:
        return _Refused(("invalid", name, str(error)))
