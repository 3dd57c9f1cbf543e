"""Who takes part in an experiment, and what they are given."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from stream_app.errors import ArmstreamError

MAX_OVERRIDES = 1_000
MAX_EXCLUDED_VALUES = 1_000
MAX_PAYLOAD_BYTES = 8 * 1024
MAX_PAYLOAD_DEPTH = 32

Share = Annotated[float, Meta(ge=0, le=1)]
Text = Annotated[str, Meta(min_length=1, max_length=512)]
Attribute = str | bool | int | float


class Layer(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Each unit has a point in a layer, from 0 to 1. An experiment takes those in its range."""

    name: Text
    range: tuple[Share, Share]

    def holds(self, other: "Layer") -> bool:
        return self.name == other.name and self.range[0] <= other.range[0] and other.range[1] <= self.range[1]

    def overlaps(self, other: "Layer") -> bool:
        return self.name == other.name and self.range[0] < other.range[1] and other.range[0] < self.range[1]

    def __str__(self) -> str:
        return f"[{self.range[0]:g}, {self.range[1]:g}] of layer {self.name!r}"


def attribute_text(value: Attribute) -> str:
    """What is compared: `true`, "True" and "true" are one value, and so are 1, 1.0 and "1"."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip().casefold()


def is_excluded(attributes: Mapping[str, Any], exclude: Mapping[str, Sequence[str]]) -> bool:
    """An attribute that is a list, such as a user's roles, matches by any of its items."""
    return any(
        attribute_text(value) in values
        for name, values in exclude.items()
        if (given := attributes.get(name)) is not None
        for value in (given if isinstance(given, list) else [given])
    )


def excluded_values(table: Mapping[str, Attribute | list[Attribute]]) -> dict[str, tuple[str, ...]]:
    lists = {name: given if isinstance(given, list) else [given] for name, given in sorted(table.items())}
    if (count := sum(map(len, lists.values()))) > MAX_EXCLUDED_VALUES:
        raise ArmstreamError(f"exclude has {count:,} values; the limit is {MAX_EXCLUDED_VALUES:,}")
    return {name: tuple(map(attribute_text, values)) for name, values in lists.items()}


def payload_json(arm: str, payload: Any) -> str:
    if _depth(payload, MAX_PAYLOAD_DEPTH + 1) > MAX_PAYLOAD_DEPTH:
        raise ArmstreamError(f"the payload of {arm!r} is nested over {MAX_PAYLOAD_DEPTH} levels deep")
    try:
        text = msgspec.json.encode(payload)
        json.dumps(msgspec.to_builtins(payload), allow_nan=False)  # msgspec writes null for nan and inf
    except (TypeError, ValueError) as error:
        raise ArmstreamError(f"the payload of {arm!r} is not JSON: {error}") from None
    if len(text) > MAX_PAYLOAD_BYTES:
        raise ArmstreamError(
            f"the payload of {arm!r} has {len(text):,} bytes as JSON; the limit is {MAX_PAYLOAD_BYTES:,}"
        )
    return text.decode()


def end_ms(given: Any) -> int:
    try:
        moment = given if isinstance(given, datetime) else datetime.fromisoformat(str(given).strip())
    except ValueError:
        moment = None
    if moment is None or moment.utcoffset() is None or not 1971 <= moment.year <= 9000:
        raise ArmstreamError(
            f'ends is {str(given)!r}; give a time with its zone, such as "2027-03-01T00:00:00Z"'
        )
    return (moment - datetime.fromisoformat("1970-01-01T00:00Z")) // timedelta(milliseconds=1)


def _depth(value: Any, most: int) -> int:
    if not isinstance(value, dict | list | tuple) or not most:
        return 0
    items = value.values() if isinstance(value, dict) else value
    return 1 + max((_depth(item, most - 1) for item in items), default=0)
