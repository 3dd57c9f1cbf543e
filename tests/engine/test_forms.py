"""What each form of a field means, in an event and in a source's record."""

import codecs
import json
from datetime import UTC, datetime, timedelta, timezone
from email.utils import format_datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from stream_app.engine.log.rows import ExperimentRow
from stream_app.engine.route.decoding import decode_exposures, decode_outcomes
from stream_app.engine.route.fields import PIECE_ROWS
from stream_app.engine.route.mapping import Mapper
from stream_app.engine.route.preview import preview
from stream_app.errors import ArmstreamError
from stream_app.model.definitions import parse_definitions
from stream_app.model.events import Exposure, Outcome
from tests.support.forms import AT_MS, CONFIG, IDS, MISNAMED, PLACEHOLDERS, REAL_IDS, TIMES, VALUES, WRONG
from tools.support.designs import experiments_named

SEEDED = settings(max_examples=150, deadline=None, derandomize=True, database=None)
DEFINED = parse_definitions(CONFIG)
EXPERIMENTS = {"checkout": ExperimentRow.new(DEFINED.experiments[0], 0), **experiments_named("banner")}
SEEN = {"experiment": "checkout", "unit": "u"}
PAID = {"unit": "u", "metric": "revenue"}
RECORD = {"event": "revenue", "user": "u", "total": 1, "message": "m", "at": AT_MS}
PATHS = {"unit": "user", "value": "total", "id": "message", "ts": "at"}


def encoded(event):
    return event if isinstance(event, bytes) else json.dumps(event).encode()


def lines_of(events):
    return list(map(encoded, events))


def read(event, decode=decode_outcomes, experiments=EXPERIMENTS):
    """The event with its time in milliseconds, or else its problem.

    It must be the same in a request and amid a fetch.
    """
    usual, at = PAID if decode is decode_outcomes else SEEN, PIECE_ROWS + 7
    amid = lines_of([usual] * at + [event] + [usual] * 9)
    results = []
    for values, place in [([encoded(event)], 0), (amid, at)]:
        decoded = decode(values, experiments)
        assert [each.index for each in decoded.problems] in ([], [place])
        if decoded.problems:
            results.append(replace(decoded.problems[0], index=0))
        else:
            results.append(decoded.events[place])
    assert results[0] == results[1]
    return results[0]


def mapped(record, source=DEFINED.sources[0]):
    return Mapper(source).map(lines_of([record]), EXPERIMENTS)


@pytest.mark.parametrize(("form", "unit"), [*IDS, *zip(REAL_IDS, REAL_IDS, strict=True)], ids=str)
def test_an_id_is_read_as_meant(form, unit):
    unit = str(unit)
    assert read(SEEN | {"unit": form}, decode_exposures) == Exposure("checkout", unit)
    assert read(PAID | {"unit": form, "id": form}) == Outcome(unit, "revenue", 1, unit)
    events = mapped(RECORD | {"user": form, "device": unit, "message": form}).outcomes.events
    assert events == [Outcome(unit, "revenue", 1, unit, AT_MS)]


@pytest.mark.parametrize(("form", "at_ms"), TIMES, ids=str)
def test_a_time_is_read_as_meant(form, at_ms):
    assert read(SEEN | {"ts": form}, decode_exposures).ts == read(PAID | {"ts": form}).ts == at_ms
    assert mapped(RECORD | {"at": form}).outcomes.ts_ms.tolist() == [at_ms]


@pytest.mark.parametrize(("form", "value"), VALUES, ids=str)
def test_a_value_is_read_as_meant(form, value):
    assert read(PAID | {"value": form}).value == value
    assert mapped(RECORD | {"total": form}).outcomes.events[0].value == value


@pytest.mark.parametrize(("field", "form", "words"), WRONG, ids=lambda value: str(value)[:30])
def test_what_could_mean_two_things_or_nothing_is_refused_with_its_cause(field, form, words):
    problem, [of_source] = read(PAID | {field: form}), mapped(RECORD | {PATHS[field]: form}).problems
    assert (problem.field, of_source.field) == (field, PATHS[field])
    assert words in problem.cause
    assert words in of_source.cause
    if field in ("unit", "ts"):
        assert read(SEEN | {field: form}, decode_exposures) == problem


@pytest.mark.parametrize(("keys", "field", "key"), MISNAMED, ids=str)
def test_a_field_under_another_name_is_refused_by_that_name(keys, field, key):
    problem = read({"unit": "u"} | keys)
    assert problem.field == field
    assert f'{key!r} is not read; name it "{field}"' in problem.cause


@pytest.mark.parametrize(
    ("keys", "field"),
    [
        *(({key: "green"}, "arm") for key in ("variant", "variation_name", "treatment", "Arm", "variantId")),
        ({"arm": "green", "probability": 0.5}, "propensity"),
        ({"timestamp": AT_MS}, "ts"),
        ({"experiment": None, "experiment_name": "checkout"}, "experiment"),
    ],
)
def test_an_exposures_field_under_another_name_is_refused_too(keys, field):
    problem = read(SEEN | keys, decode_exposures)
    assert (problem.field, repr(list(keys)[-1]) in problem.cause) == (field, True)


@pytest.mark.parametrize(
    ("keys", "outcome"),
    [
        ({"value": 1, "revenue": 45.6, "ts": AT_MS, "timestamp": "?"}, Outcome("u", "revenue", ts=AT_MS)),
        ({"experiment": "banner", "experiment_id": 7}, Outcome("u", "revenue", experiment="banner")),
        ({"metric": "purchase", "revenue": 45.6, "purchase": 3}, Outcome("u", "purchase")),
        ({"amount": None, "timestamp": "", "time": 230, "experiment_id": None}, Outcome("u", "revenue")),
        ({"user_id": 7, "variant": "on", "price_id": "p1", 'a "key"': {"ts": 1}}, Outcome("u", "revenue")),
        ({f"key{number}": number for number in range(100)}, Outcome("u", "revenue")),
    ],
)
def test_other_keys_are_ignored_where_that_changes_no_result(keys, outcome):
    assert read(PAID | keys) == outcome


def test_an_arm_and_an_unknown_experiment_are_refused():
    assert "cannot bring its own" in read(SEEN | {"arm": "green"}, decode_exposures).cause
    assert read(SEEN | {"experiment": "absent"}, decode_exposures).reason == "unknown_experiment"


def test_a_null_value_counts_one_unless_a_running_experiment_would_add_it_up():
    null = PAID | {"value": None}
    assert read(null | {"metric": "purchase"}).value == read(null | {"experiment": "banner"}).value == 1
    assert read(null | {"experiment": "checkout"}).field == "value"
    for state, kind in [("paused", "Problem"), ("stopped", "Outcome")]:
        experiments = {"checkout": replace(EXPERIMENTS["checkout"], state=state)}
        assert type(read(null, experiments=experiments)).__name__ == kind
    assert mapped(RECORD | {"event": "purchase", "total": None}).outcomes.events[0].value == 1


@pytest.mark.parametrize("placeholder", PLACEHOLDERS)
def test_a_placeholder_is_no_id_where_an_outcome_can_do_without(placeholder):
    assert read(PAID | {"id": placeholder}).id is None
    assert repr(placeholder) in read(PAID | {"experiment": placeholder}).cause
    events = mapped(RECORD | {"user": placeholder, "device": "d", "message": placeholder}).outcomes.events
    assert events == [Outcome("d", "revenue", ts=AT_MS)]


def test_a_placeholder_id_is_none_for_each_value_of_a_record():
    [source] = DEFINED.sources
    both = replace(source, outcomes=(source.outcomes[1], replace(source.outcomes[1], value="shipping")))
    events = mapped(RECORD | {"message": "undefined", "shipping": 2}, both).outcomes.events
    assert [(each.value, each.id) for each in events] == [(1, None), (2, None)]


def test_one_uuid_in_two_letter_cases_gives_one_outcome():
    unit = "7D1E9B3C-2F4A-4B8D-A5C6-E7F8A9B0C1D2"
    events = mapped(RECORD | {"user": unit, "device": unit.lower()}).outcomes.events
    assert [each.unit for each in events] == [unit]


@pytest.mark.parametrize(("form", "arm"), [(True, "true"), (False, "false"), (1.0, "1"), (0.5, "0.5")])
def test_an_arm_may_be_a_boolean_or_a_number_and_its_propensity_text(form, arm):
    external = experiments_named("flag", arms=["true", "false", "1", "0.5"], policy="external")
    event = {"experiment": "flag", "unit": "u", "arm": form, "propensity": "0.25"}
    assert read(event, decode_exposures, EXPERIMENTS | external) == Exposure("flag", "u", None, arm, 0.25)
    for wrong in ("25%", "25", True):
        assert "such as 0.5" in read(event | {"propensity": wrong}, decode_exposures, None).cause


@pytest.mark.parametrize("before", [codecs.BOM_UTF8, b"\0\0\0\0\7" + codecs.BOM_UTF8, b" \n"])
def test_a_byte_order_mark_and_space_around_a_record_are_skipped(before):
    assert read(before + encoded(PAID) + b"\r\n") == Outcome("u", "revenue")
    assert mapped(before + encoded(RECORD) + b"\r\n").matched == 1


def test_what_only_looks_like_json_is_named():
    assert "JSON has no NaN" in read(PAID | {"value": float("nan")}).cause
    assert "UTF-16" in read(json.dumps(PAID).encode("utf-16")).cause


@pytest.mark.parametrize("local", ["2027-01-02 11:53:00.000", "2027-01-02T11:53", "Sat Jan  2 11:53:00 2027"])
def test_a_time_with_no_zone_needs_its_sources(local):
    [source], record = DEFINED.sources, RECORD | {"at": local}
    assert "has no zone" in read(PAID | {"ts": local}).cause
    assert 'zone = "UTC"' in mapped(record, replace(source, zone=None)).problems[0].cause
    assert mapped(record).outcomes.ts_ms.tolist() == [AT_MS]
    assert mapped(record, replace(source, zone="utc")).outcomes.ts_ms.tolist() == [AT_MS + 3_600_000]


@pytest.mark.parametrize("local", ["2026-10-25 02:30:00", "2026-03-29 02:30:00"])
def test_a_local_time_that_came_twice_or_never_is_refused(local):
    assert "the clocks of Europe/Paris change" in mapped(RECORD | {"at": local}).problems[0].cause


@pytest.mark.parametrize("zone", ["Paris", "", "Europe", "../UTC"])
def test_a_zone_that_does_not_exist_is_refused(zone):
    with pytest.raises(ArmstreamError, match='a name such as "Europe/Paris"'):
        parse_definitions(CONFIG.replace("Europe/Paris", zone))


def test_a_preview_shows_each_field_as_it_was_read():
    record = RECORD | {"user": 42.0, "total": "19.99", "at": "2027-01-02 11:53:00"}
    [shown] = preview(DEFINED.sources[0], DEFINED.experiments, encoded(record)).records
    assert shown.outcomes == [
        {"unit": 42, "metric": "revenue", "value": 19.99, "id": "m", "ts": "2027-01-02T10:53:00.000Z"}
    ]


@SEEDED
@given(st.integers(10**15, 4 * 10**15), st.integers(-14 * 4, 14 * 4), st.integers(0, 999))
def test_every_spelling_of_a_moment_is_the_same_millisecond(microseconds, quarter_hours, nanoseconds):
    zone = timezone(timedelta(minutes=15 * quarter_hours))
    moment = (datetime(1970, 1, 1, tzinfo=UTC) + timedelta(microseconds=microseconds)).astimezone(zone)
    exact = [moment.timestamp(), microseconds, str(microseconds * 1000), f"{moment:%F %T.%f %z}"]
    whole = [format_datetime(moment), f"{moment:%a %b %d %Y %T GMT%z}", microseconds // 10**6]
    decoded = decode_outcomes(lines_of([PAID | {"ts": each} for each in exact + whole]), None)
    assert decoded.ts_ms.tolist() == 4 * [microseconds // 1000] + 3 * [microseconds // 10**6 * 1000]
    finest = PAID | {"ts": f"{moment:%FT%T.%f}"[:-3] + f"999{nanoseconds:03}Z"}
    alone, amid = (decode_outcomes(lines_of([finest, *rest]), None) for rest in ([], [PAID | {"unit": 1.0}]))
    assert alone.ts_ms[0] == amid.ts_ms[0]


@SEEDED
@given(st.text("0123456789-:+/.,TZ []()UCGMJan", max_size=12), st.sampled_from(TIMES), st.integers(0, 40))
def test_a_damaged_time_is_read_or_refused_and_never_raises(inserted, time, at):
    text = str(time[0])
    decoded = decode_outcomes([encoded(PAID | {"ts": text[:at] + inserted + text[at + 1 :]})], None)
    assert len(decoded.events) + len(decoded.problems) == 1
