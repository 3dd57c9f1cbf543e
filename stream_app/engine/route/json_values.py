"""Reads a column of JSON values: plain ids and decimals where they lie, and anything else with msgspec."""

from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from stream_app.engine.compiled import compiled_unchecked
from stream_app.engine.instructions import pointer_to
from stream_app.engine.log.records import PackedTexts
from stream_app.engine.route.spans import Spans
from stream_app.engine.texts import Bytes, Integers, copy_bytes
from stream_app.model.events import MAX_ID_CHARS

DECODE_ERRORS = (msgspec.DecodeError, UnicodeError, RecursionError)
# So many digits and any such power of ten are exact as floats, so their quotient is correctly rounded.
_EXACT_DIGITS = 15
_POWERS_OF_TEN = 10.0 ** np.arange(_EXACT_DIGITS + 1)
_QUOTE, _BACKSLASH, _MINUS, _POINT, _ZERO, _NINE, _NULL_START, _DELETE = b'"\\-.09n\x7f'
_ARRAY, _COMMA, _ARRAY_END = b"[,]"
_decode = msgspec.json.Decoder().decode

Floats = NDArray[np.float64]


@dataclass(frozen=True, slots=True)
class Unreadable:
    """Sound in its syntax, but with bytes that are not UTF-8, half a surrogate pair or too large a number."""

    text: bytes
    error: Exception


def value_of(text: bytes, absent: object = None) -> Any:
    try:
        return _decode(text) if text else absent
    except DECODE_ERRORS as error:
        return Unreadable(text, error)


def values_of(column: Spans, absent: object = None) -> list[Any]:
    array, absent_rows = _as_array(column.text, column.bounds)
    try:
        values: list[Any] = _decode(array.data)
    except DECODE_ERRORS:
        return [value_of(text, absent) for text in column.split()]
    for row in absent_rows.tolist():
        values[row] = absent
    return values


def first_bytes(column: Spans) -> Bytes:
    """They tell each value's type. An absent one has 0."""
    starts, stops = column.bounds.T
    return np.frombuffer(column.text or b"\0", np.uint8)[starts] * (starts < stops)  # type: ignore[no-any-return]


def are_null(column: Spans) -> NDArray[np.bool_]:
    return np.equal(first_bytes(column), _NULL_START)


def plain_ids(column: Spans, *, required: bool) -> PackedTexts | None:
    """None unless each is short ASCII text with no escape or is only digits. A null is as empty."""
    packed, count = _plain_ids(column.text, column.bounds, required).tobytes(), len(column)
    return PackedTexts(packed[2 * count :], packed[: 2 * count]) if packed else None


def decimals(column: Spans, low: float, high: float) -> tuple[Floats, list[int]]:
    """NaN for a null. And the rows left to read: all but short decimals from `low` to below `high`."""
    numbers = np.empty(len(column))
    any_is_left = _decimals(column.text, column.bounds, float(low), float(high), numbers)
    return numbers, np.isinf(numbers).nonzero()[0].tolist() if any_is_left else []


@compiled_unchecked
def _as_array(buffer: bytes, bounds: Integers) -> tuple[Bytes, Integers]:
    """The values as one JSON array; and the rows that have none, for each of which it has a zero."""
    text, room = np.frombuffer(buffer, np.uint8), 2
    for row in range(len(bounds)):
        room += bounds[row, 1] - bounds[row, 0] + 2
    out, absent, at, count = np.empty(room, np.uint8), np.empty(len(bounds), np.int64), 1, 0
    for row in range(len(bounds)):
        if bounds[row, 0] == bounds[row, 1]:
            out[at], absent[count], at, count = _ZERO, row, at + 1, count + 1
        at = copy_bytes(out, at, text, bounds[row, 0], bounds[row, 1])
        out[at], at = _COMMA, at + 1
    end = max(at - 1, 1)
    out[0], out[end] = _ARRAY, _ARRAY_END
    return out[: end + 1], absent[:count]


@compiled_unchecked
def _plain_ids(buffer: bytes, bounds: Integers, required: bool) -> Bytes:
    """The lengths and then the texts; or nothing."""
    text, first, room = np.frombuffer(buffer, np.uint8), 2 * len(bounds), 0
    for row in range(len(bounds)):
        room += min(bounds[row, 1] - bounds[row, 0], MAX_ID_CHARS)
    out, at = np.empty(first + room, np.uint8), first
    lengths = out[:first].view(np.uint16)
    for row in range(len(bounds)):
        start, stop = bounds[row, 0], bounds[row, 1]
        if start == stop or text[start] == _NULL_START:
            stop = start
        elif text[start] == _QUOTE:
            start, stop = start + 1, stop - 1
        else:
            for place in range(start, stop):
                if not _ZERO <= text[place] <= _NINE:
                    return out[:0]
        if not required <= stop - start <= MAX_ID_CHARS:
            return out[:0]
        at, lengths[row] = copy_bytes(out, at, text, start, stop), stop - start
    copied, is_odd = pointer_to(out), False
    for place in range(first, at):
        is_odd |= (copied[place] == _BACKSLASH) | (copied[place] > _DELETE)
    return out[: 0 if is_odd else at]


@compiled_unchecked
def _decimals(buffer: bytes, bounds: Integers, low: float, high: float, numbers: Floats) -> bool:
    """A row that is left to read gets infinity."""
    text, any_is_left = pointer_to(buffer), False
    for row in range(len(bounds)):
        start, stop = bounds[row, 0], bounds[row, 1]
        if start == stop or text[start] == _NULL_START:
            numbers[row] = np.nan
            continue
        is_negative, whole, digits, places = text[start] == _MINUS, 0, 0, 0
        for at in range(start + is_negative, stop):
            if _ZERO <= text[at] <= _NINE and digits < _EXACT_DIGITS:
                whole, digits = 10 * whole + text[at] - _ZERO, digits + 1
            elif text[at] == _POINT:
                places = stop - at - 1
            else:
                digits = 0
                break
        number = (-whole if is_negative else whole) / _POWERS_OF_TEN[places] if digits else np.inf
        numbers[row] = number if low <= number < high else np.inf
        any_is_left |= numbers[row] == np.inf
    return any_is_left
