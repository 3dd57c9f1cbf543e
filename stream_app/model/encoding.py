"""Python's values as the JSON of events. What they mean is left to the decoder, as for any sender."""

import math
from collections.abc import Callable, Iterable, Mapping
from datetime import date, datetime
from decimal import Decimal
from enum import Enum
from typing import Any
from uuid import UUID

from stream_app.errors import ArmstreamError
from stream_app.model.events import Exposure, Outcome, encode
from stream_app.model.placeholders import is_placeholder

# numpy's and pandas' scalars go wherever Python's own do.
Unit = str | int | float | UUID | Decimal | bytes
Number = float | Decimal | str | None
Time = float | datetime | str | None
Arm = str | float | None
Attributes = Mapping[str, Any] | None

_AS_THEY_ARE = frozenset({str, int, bool, type(None), dict, list})


def encode_exposures(
    experiment: str,
    units: Iterable[Unit],
    ts: Time = None,
    arms: Arm | Iterable[Arm] = None,
    propensities: Number | Iterable[Number] = None,
    attributes: Attributes | Iterable[Attributes] = None,
) -> list[bytes]:
    """`arms`, `propensities` and `attributes` are each one value, or one for each unit."""
    ids, time = list(map(plain_id, listed(units))), _plain(ts)
    if hasattr(attributes, "columns") and hasattr(attributes, "to_dict"):  # pandas' DataFrame
        attributes = attributes.to_dict("records")  # type: ignore[union-attr]
    given = zip(
        ids,
        _each("arms", arms, len(ids)),
        _each("propensities", propensities, len(ids)),
        _each("attributes", attributes, len(ids), plain_attributes),
        strict=True,
    )
    return [_encoded(Exposure(experiment, unit, time, *rest)) for unit, *rest in given]


def encode_outcome(outcome: Outcome) -> bytes:
    unit, id_, value, ts = plain_id(outcome.unit), plain_id(outcome.id), outcome.value, outcome.ts
    value = float(value) if type(value) is bool else value  # the form that is quickest to read
    return _encoded(Outcome(unit, outcome.metric, _plain(value), id_, _plain(ts), outcome.experiment))


def listed(units: Iterable[Unit]) -> list[Unit]:
    if isinstance(units, str | bytes):  # each character would be enrolled as a unit
        raise ArmstreamError(f"units is the string {units!r}; give a list, or call assign")
    return list(units)


def plain_id(value: Any) -> Any:
    if type(value) in _AS_THEY_ARE:
        return value
    if isinstance(value, Decimal):
        return int(value) if value.is_finite() and value == int(value) else _plain(float(value))
    plain = _plain(value)
    if type(plain) is float and plain.is_integer():
        if abs(value) + 1 == abs(value):  # in its own precision, which may be numpy's float32
            raise ArmstreamError(f"the id {value!r} is a float that has lost digits; read ids as text")
        return int(plain)
    return plain


def _encoded(event: Exposure | Outcome) -> bytes:
    try:
        return encode(event)
    except UnicodeEncodeError as error:  # web frameworks pass a header's bad bytes on as surrogates
        raise ArmstreamError(f"{error.object!r} is not valid Unicode; give the text as it was sent") from None


def plain_attributes(given: Any) -> dict[str, Any] | None:
    if given is None:
        return None
    if not hasattr(given, "items"):  # a row of pandas is no Mapping
        raise ArmstreamError(
            f'attributes is a {type(given).__name__}; give a dict, such as {{"plan": "pro"}}'
        )
    return {
        str(name): list(map(_plain, value))
        if isinstance(value, list | tuple | set | frozenset)
        else _plain(value)
        for name, value in given.items()
    }


def _each(name: str, given: Any, count: int, convert: Callable[[Any], Any] | None = None) -> list[Any]:
    plain = convert or _plain
    if isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable):
        return [plain(given)] * count
    values = list(map(plain, given))
    if len(values) != count:
        raise ArmstreamError(
            f"there are {count:,} units and {len(values):,} {name}; give one, or one for each"
        )
    return values


def _plain(value: Any) -> Any:
    if type(value) in _AS_THEY_ARE:
        return value
    if isinstance(value, Enum):
        return _plain(value.value)
    if isinstance(value, float):  # JSON would have null for NaN, and null means that nothing was given
        return float(value) if math.isfinite(value) else "NaN"
    if isinstance(value, date):
        return value.isoformat()
    if isinstance(value, bytes | bytearray | memoryview):
        try:
            return str(value, "utf-8")
        except UnicodeDecodeError:
            raise ArmstreamError(f"{bytes(value)!r} is not UTF-8; give text, such as its .hex()") from None
    if getattr(getattr(value, "dtype", None), "kind", None) == "M":
        return f"{value}Z" if ":" in str(value) else str(value)  # numpy's times are in UTC
    if isinstance(value, str | UUID):
        return str(value)
    if getattr(value, "shape", None) == () and type(item := value.item()) is not type(value):
        return _plain(item)
    if hasattr(value, "__float__") and not hasattr(value, "__len__"):
        return int(value) if isinstance(value, int) else _plain(float(value))
    if is_placeholder(str(value)):  # pandas' NA
        return str(value)
    raise ArmstreamError(f"an event holds strings, numbers and times, not a {type(value).__name__}")
