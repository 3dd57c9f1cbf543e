"""Dates and times as people type them. A spelling that could mean two things is refused."""

import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from itertools import product

from stream_app.errors import ArmstreamError
from stream_app.model.events import MAX_TS_MS, MIN_TS_MS, UNIX_EPOCH

_DATES = ["%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%d-%b-%Y"]
_TIMES = ["", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M%p", " %I:%M:%S%p", " %I%p"]
_ZONES = ["", "%z", " %z"]
# Into the spellings above.
_REWRITES = [
    (r"^(\d{4})(\d\d)(\d\d)\b", r"\1-\2-\3"),
    (r"(?<=\d)T(?=\d)|[,\s]+", " "),
    (r" (?=[AP]M\b)", ""),
    (r"(UTC|GMT)$", "Z"),
    (r"(UTC|GMT)(?=[+-])", ""),
    (r"(:\d\d(?:\.\d+)? ?[+-]\d\d)$", r"\1:00"),
]
_EPOCH_MS_DIGITS = 13


def time_ms(flag: str, text: str, *, through_the_day: bool = False) -> int:
    """UTC, unless it names an offset. A date with no time is its start, or else `through_the_day` its end."""
    plain = text.strip().upper()
    if plain.isdecimal() and len(plain) == _EPOCH_MS_DIGITS:  # as the tables have it
        return int(plain)
    for pattern, replacement in _REWRITES:
        plain = re.sub(pattern, replacement, plain)
    for date, time, zone in product(_DATES, _TIMES, _ZONES):
        with suppress(ValueError, OverflowError):
            moment = datetime.strptime(plain, date + time + zone)
            moment = moment.replace(tzinfo=moment.tzinfo or UTC) + timedelta(
                days=through_the_day and not time
            )
            if MIN_TS_MS <= (at_ms := (moment - UNIX_EPOCH) // timedelta(milliseconds=1)) < MAX_TS_MS:
                return at_ms
    raise ArmstreamError(
        f"{flag} is {text!r}, which is no date or could mean two; give the year first and any zone as an "
        "offset, as in 2026-03-01, '2026-03-01 14:30' or 2026-03-01T14:30+01:00"
    )
