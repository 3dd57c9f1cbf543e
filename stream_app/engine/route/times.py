"""Reads a time as databases and SDKs write it. Only its zone is split off here; libraries parse the rest."""

import math
import re
from datetime import UTC, datetime, timedelta, tzinfo
from email.utils import parsedate_to_datetime
from functools import lru_cache
from typing import Annotated, Any
from zoneinfo import ZoneInfo

import msgspec

from stream_app.engine.route.forms import FormError, shown, unwrapped
from stream_app.model.events import MAX_TS_MS, MIN_TS_MS, UNIX_EPOCH
from stream_app.model.zones import zone_named

NO_ZONE = "has no zone"
EXAMPLE = 'such as "2027-01-02T10:53:00Z" or 1798887180000'
# From 2001 to 2100. A number's size tells its unit only this near to today: .NET's ticks, Apple's seconds
# since 2001 and 20270102105300 all fall outside.
PLAUSIBLE_S = 10**9, 4_102_444_800
STEPS_A_SECOND = 1, 10**3, 10**6, 10**9
MAX_TIME_CHARS = 120

# The keys of Protobuf's Timestamp and of Firestore's.
_SECONDS_AND_NANOS = (
    ["seconds"],
    ["nanos", "seconds"],
    ["nanoseconds", "seconds"],
    ["_nanoseconds", "_seconds"],
)
_EPOCH, _MILLISECOND = datetime(1970, 1, 1), timedelta(milliseconds=1)
_RFC_3339 = list[Annotated[datetime, msgspec.Meta(tz=True)]]
_MICROSECOND_CHARS = len("2027-01-02T10:53:00.123456")
_ISO = re.compile(
    r"([\d/-]{8,10}[Tt ]\d\d:?\d\d(?::?\d\d(?:[.,]\d+)?)?) ?(.*?)"
    r"(?: m=[+-][\d.]+)?"  # Go adds its monotonic clock
)
_WORDED = re.compile(r"([A-Za-z\d, -]+ \d\d?:\d\d(?::\d\d)?)(?: (\D.*?))?( \d{4})?")
# A name after an offset only repeats it.
_OFFSET = re.compile(
    r"(?:Z|UTC?|GMT|(?:UTC|GMT)? ?([+-]\d\d(?::?\d\d)?)(?: [A-Z]+| [+-]\d+)?)(?: ?\[.+\]| \(.+\))?"
)


def read_time(value: Any, zone: tzinfo | None = None) -> float | None:
    """In epoch milliseconds. `zone` is that of a time that names none."""
    if value is None:
        return None
    if type(value) in (int, float) and MIN_TS_MS <= value < MAX_TS_MS:
        return float(value)
    plain = unwrapped(value)
    try:
        if type(plain) is str and len(plain) <= MAX_TIME_CHARS:
            if ":" in plain or "T" in plain:
                return _of_text(plain.strip(), zone)
            if math.isfinite(number := int(plain) if plain.isdecimal() else float(plain)):
                return _of_number(number)
        if type(plain) in (int, float):
            return _of_number(plain)
        if type(plain) is dict and (keys := sorted(plain)) in _SECONDS_AND_NANOS:
            seconds, nanos = int(plain[keys[-1]]), int(plain[keys[0]]) if keys[1:] else 0
            if seconds >= PLAUSIBLE_S[0] and 0 <= nanos < 10**9:  # a Duration has the same keys
                return _of_number(seconds * 10**9 + nanos)
    except (ValueError, TypeError, OverflowError):
        pass
    raise FormError(f"{shown(value)} is not a date with a time of day and a zone, {EXAMPLE}")


def read_rfc_3339(values: list[Any]) -> list[int] | None:
    """What `read_time` would give, sooner. None unless all are such times."""
    try:
        times_ms = [(moment - UNIX_EPOCH) // _MILLISECOND for moment in msgspec.convert(values, _RFC_3339)]
    except msgspec.ValidationError:
        return None
    return times_ms if min(times_ms) >= MIN_TS_MS and max(times_ms) < MAX_TS_MS else None


def _of_number(number: float) -> float:
    earliest_s, latest_s = PLAUSIBLE_S
    for steps in STEPS_A_SECOND:
        if earliest_s * steps <= number < latest_s * steps:
            # A float's last bits are noise, so it is rounded to a microsecond before it is cut.
            return round(number * 10**6) // 1000 if steps == 1 else number // (steps // 1000)
    raise FormError(
        f"{number} is no time from 2001 to 2100 in epoch seconds, milliseconds, microseconds or "
        f"nanoseconds; send one {EXAMPLE}"
    )


def _of_text(text: str, default_zone: tzinfo | None) -> float:
    if parts := _ISO.fullmatch(text):
        local, zone_text = parts.groups()
        if len(local) > _MICROSECOND_CHARS and "," not in local:  # it rounds, as `read_rfc_3339` does
            moment = msgspec.convert(local, datetime)
        else:
            moment = datetime.fromisoformat(local.replace("/", "-"))
    elif parts := _WORDED.fullmatch(text):
        moment, zone_text = _of_words(parts[1] + (parts[3] or "")), parts[2]
    else:
        raise ValueError
    zone = _zone_of(zone_text) if zone_text else default_zone
    if zone is None and zone_text:
        raise FormError(f"{shown(zone_text)} in {shown(text)} names no one zone; give an offset, {EXAMPLE}")
    if zone is None:
        raise FormError(f"{shown(text)} {NO_ZONE}; send a time with one, {EXAMPLE}")
    offset = zone.utcoffset(moment) or timedelta()
    if type(zone) is ZoneInfo and offset != zone.utcoffset(moment.replace(fold=1)):
        raise FormError(f"the clocks of {zone} change at {shown(text)}; give an offset, {EXAMPLE}")
    if not MIN_TS_MS <= (at_ms := (moment - _EPOCH - offset) // _MILLISECOND) < MAX_TS_MS:
        raise FormError(f"{text} is not from 1973 to 5138; send a time {EXAMPLE}")
    return at_ms


@lru_cache(maxsize=4096)
def _of_words(local: str) -> datetime:
    """The parser is slow, and a busy topic has each second many times."""
    moment = parsedate_to_datetime(local)
    if str(moment.year) not in local:  # "02 Jan 27" could have the year at either end
        raise ValueError
    return moment.replace(tzinfo=None)


@lru_cache(maxsize=1024)
def _zone_of(text: str) -> tzinfo | None:
    if offset := _OFFSET.fullmatch(text.upper()):
        return datetime.fromisoformat(f"1970-01-01T00:00{offset[1]}").tzinfo if offset[1] else UTC
    # An abbreviation will not do: CST is in China, in Cuba and in Chicago.
    return zone_named(text.strip("[]")) if "/" in text else None
