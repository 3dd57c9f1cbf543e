"""Reads ids, names and numbers in every form that can mean only one thing."""

import re
from typing import Any

import msgspec

from stream_app.model.config import MAX_NAME_CHARS, MAX_VALUE
from stream_app.model.events import MAX_ID_CHARS, MIN_PROPENSITY

REQUIRED = "this field is required"
MAX_SHOWN_CHARS = 80
MAX_EXACT_FLOAT = 2**53 - 1

_TRUTHS = {"true": 1.0, "t": 1.0, "yes": 1.0, "false": 0.0, "f": 0.0, "no": 0.0}
# With a point after them, commas can only part thousands.
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}(,\d{3})+\.\d+")
# The one key of an object that only names its value's type: in MongoDB's JSON, and in Avro's.
_TYPE_NAMES = frozenset(
    {"$oid", "$uuid", "$date", "$numberInt", "$numberLong", "$numberDouble", "$numberDecimal"}
    | {"string", "int", "long", "float", "double", "boolean"}
)


class FormError(Exception):
    """A field's value cannot be read. The message gives the cause."""


def shown(value: Any) -> str:
    text = repr(value) if isinstance(value, str) else msgspec.json.encode(value).decode()
    return text if len(text) <= MAX_SHOWN_CHARS else f"{text[:MAX_SHOWN_CHARS]}..."


def unwrapped(value: Any) -> Any:
    while type(value) is dict and len(value) == 1 and _TYPE_NAMES.issuperset(value):
        [value] = value.values()
    return value


def read_unit(value: Any) -> str | int:
    if type(value) is str and 0 < len(value) <= MAX_ID_CHARS:
        return value
    unit = read_id(value)
    if unit is None:
        raise FormError(REQUIRED)
    if unit == "":
        raise FormError('it is empty; send an id, such as "u42" or 42')
    return unit


def read_id(value: Any) -> str | int | None:
    """Text is never changed: "42.0" and "042" may be units that already have their arms."""
    value = unwrapped(value)
    if type(value) is str:
        return _within(value, MAX_ID_CHARS)
    if value is None or type(value) is int:
        return value
    if type(value) is not float:
        raise FormError(f'{shown(value)} is not an id; send text or a whole number, such as "u42" or 42')
    if not value.is_integer() or abs(value) > MAX_EXACT_FLOAT:
        raise FormError(f'{shown(value)} is a float, which may have lost digits; send text, such as "42"')
    return int(value)


def read_name(value: Any) -> str:
    if type(value) is str and 0 < len(value) <= MAX_NAME_CHARS:
        return value
    value = unwrapped(value)
    if value is None:
        raise FormError(REQUIRED)
    if type(value) not in (str, int) or value == "":
        raise FormError(f'{shown(value)} is not a name; send text, such as "checkout"')
    return _within(str(value), MAX_NAME_CHARS)


def read_optional_name(value: Any) -> str | None:
    """Go and Protobuf write "" for text that was not set."""
    return None if value in (None, "") else read_name(value)


def read_arm(value: Any) -> str | int | None:
    value = unwrapped(value)
    if value in (None, "") or type(value) is int:
        return None if value == "" else value
    if type(value) is float:
        return str(value).removesuffix(".0")
    return str(value).lower() if type(value) is bool else read_name(value)


def read_value(value: Any) -> float | None:
    number = value if type(value) is float else _number(value, "19.99")
    if number is not None and not -MAX_VALUE <= number <= MAX_VALUE:
        raise FormError(f"{shown(value)} is not a number within ±{MAX_VALUE:g}, such as 19.99")
    return None if number is None else float(number)


def read_attributes(value: Any) -> dict[str, Any] | None:
    if value is None or value == [] or isinstance(value, dict):  # PHP writes an empty object as an array
        return value or None
    raise FormError(f'{shown(value)} is not an object; send one such as {{"plan": "pro"}}')


def read_propensity(value: Any) -> float | None:
    number = _number(value, "0.5")
    if number is not None and not MIN_PROPENSITY <= number <= 1 - MIN_PROPENSITY:
        bounds = f"from {MIN_PROPENSITY:f} to {1 - MIN_PROPENSITY:f}"
        raise FormError(f"{shown(value)} is not a chance {bounds}, such as 0.5")
    return number


def _number(value: Any, example: str) -> float | None:
    value = unwrapped(value)
    if value is None or isinstance(value, int | float):
        return value
    if type(value) is str and "_" not in value:  # which float() would pass over
        try:
            return float(value)
        except ValueError:
            text = value.strip().lower()
        if text in _TRUTHS:
            return _TRUTHS[text]
        if _GROUPED.fullmatch(text):
            return float(text.replace(",", ""))
        if "," in text:
            raise FormError(f"the comma in {shown(value)} could part decimals or thousands; write {example}")
    raise FormError(f"{shown(value)} is not a number; send the number alone, such as {example}")


def _within(text: str, max_chars: int) -> str:
    if len(text) > max_chars:
        raise FormError(f"it has {len(text):,} characters; the limit is {max_chars}")
    return text
