"""The decoder, against the standard library's reading of the same bytes."""

import json
import math
from datetime import UTC, datetime, timedelta, timezone

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stream_app.engine.route.decoding import decode_exposures, decode_outcomes
from stream_app.model.events import MAX_EVENT_BYTES
from stream_app.model.placeholders import is_placeholder
from tools.support.designs import experiments_named
from tools.support.rig import T0

SEEDED = settings(max_examples=150, deadline=None, derandomize=True, database=None)
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)

texts = st.text(min_size=1, max_size=20)
anything = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(texts, inner, max_size=2),
    max_leaves=3,
)
fields = st.sampled_from(["unit", "metric", "value", "id", "ts", "extra"])
outcomes = st.builds(
    lambda sound, changes: sound | changes,
    st.fixed_dictionaries(
        {"unit": texts | st.integers(), "metric": texts},
        optional={"value": st.floats(-1e15, 1e15), "id": texts, "ts": st.integers(10**11, 10**14 - 1)},
    ),
    st.dictionaries(fields, anything, max_size=1),
)


def is_usual(event):
    try:
        json.dumps(event, allow_nan=False)
    except ValueError:
        return False
    value, ts = event.get("value", 1), event.get("ts")
    return (
        type(event["unit"]) in (str, int)
        and type(event["metric"]) is str
        and event["metric"] != ""
        and type(event.get("id")) in (str, int, type(None))
        and not any(is_placeholder(str(each)) for each in (event["unit"], event.get("id") or 0))
        and (type(value) in (int, float) and abs(value) <= 1e15)
        and (ts is None or (type(ts) in (int, float) and 10**11 <= ts < 10**14))
    )


@SEEDED
@given(st.lists(outcomes, max_size=6))
def test_a_usual_event_is_kept_as_sent_and_no_event_depends_on_its_neighbours(sent):
    values = [json.dumps(event).encode() for event in sent]
    decoded, alone = decode_outcomes(values, None), [decode_outcomes([value], None) for value in values]
    assert decoded.events == [event for each in alone for event in each.events]
    assert decoded.indices.tolist() == [index for index, each in enumerate(alone) if each.events]
    assert [p.index for p in decoded.problems] == [index for index, each in enumerate(alone) if each.problems]
    for event, each in zip(sent, alone, strict=True):
        if is_usual(event):
            [got], [ts], event = (
                each.events,
                each.ts_ms.tolist(),
                {"value": 1, "id": None, "ts": None} | event,
            )
            assert [got.unit, got.metric, got.value] == [str(event["unit"]), event["metric"], event["value"]]
            assert got.id == (None if event["id"] in (None, "") else str(event["id"]))
            assert math.isnan(ts) if event["ts"] is None else ts == event["ts"]


@SEEDED
@given(st.integers(0, 70), st.integers(0, 5), st.binary(max_size=5))
def test_damaged_bytes_never_raise_or_spoil_a_neighbour(at, removed, inserted):
    sound = b'{"experiment":"shop","unit":"u\\u00e9","ts":"2026-01-01T00:00:00Z"}'
    decoded = decode_exposures(
        [sound, sound[:at] + inserted + sound[at + removed :], sound], experiments_named("shop")
    )
    assert sorted([*decoded.indices, *(problem.index for problem in decoded.problems)]) == [0, 1, 2]
    assert [(decoded.events[i].unit, decoded.ts_ms[i]) for i in (0, -1)] == [("ué", T0)] * 2


@SEEDED
@given(st.integers(10**14, 10**17 - 1), st.integers(-14 * 60, 14 * 60))
def test_rfc_3339_in_any_zone_is_the_millisecond_that_it_falls_in(microseconds, zone_minutes):
    moment = (EPOCH + timedelta(microseconds=microseconds)).astimezone(
        timezone(timedelta(minutes=zone_minutes))
    )
    decoded = decode_outcomes(
        [json.dumps({"unit": 1, "metric": "m", "ts": moment.isoformat()}).encode()], None
    )
    assert decoded.ts_ms.tolist() == [microseconds // 1000]


@pytest.mark.parametrize(
    ("rest", "field", "cause"),
    [
        ('"ts":"2026-01-01T00:00:00"', "ts", "has no zone"),
        ('"ts":"0001-01-01T00:00:00Z"', "ts", "not from 1973"),
        ('"ts":"9999-12-31T23:59:59-14:00"', "ts", "not from 1973"),
        ('"value":1e999', "value", "out of range"),
        ('"value":NaN', None, "not valid JSON"),
        ('"unit":""', "unit", "it is empty"),
        (f'"unit":"{"u" * 513}"', "unit", "the limit is 512"),
        ('"unit":"\\ud800"', "unit", "not valid JSON"),
        (f'"pad":"{"x" * MAX_EVENT_BYTES}"', None, "the limit is 262,144"),
        (f'"deep":{"[" * 100_000}', None, "not valid JSON"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_refusal_names_the_field_and_the_cause(rest, field, cause):
    [problem] = decode_outcomes([f'{{"unit":1,"metric":"m",{rest}}}'.encode()], None).problems
    assert problem.field == field
    assert cause in problem.cause


def test_a_schema_registrys_framing_is_skipped():
    assert decode_outcomes([b'\0\0\0\0\x07{"unit":1,"metric":"m"}'], None).events[0].unit == "1"
