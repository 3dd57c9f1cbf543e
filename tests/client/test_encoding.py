"""Python's values, as the clients and the notebook send them."""

import json
from datetime import UTC, date, datetime
from decimal import Decimal
from enum import IntEnum
from uuid import UUID

import numpy as np
import pytest

from stream_app import ArmstreamError, Experiment, Outcome
from stream_app.engine.route.decoding import decode_outcomes
from stream_app.model.encoding import encode_exposures, encode_outcome
from tests.support.forms import AT_MS, IDS, PLACEHOLDERS, VALUES


class Stamp(datetime):
    """A subclass, as pandas' Timestamp is."""


def decoded(**fields):
    return decode_outcomes([encode_outcome(Outcome(**{"unit": 1, "metric": "m"} | fields))], None)


@pytest.mark.parametrize(
    ("unit", "text"),
    [
        *((each, "42") for each in (42.0, np.float32(42), np.uint8(42), np.array(42), np.str_("42"), b"42")),
        *((each, "42") for each in (Decimal("4.20E1"), np.bytes_(b"42"), IntEnum("Id", {"A": 42}).A)),
        (Decimal(2**70), str(2**70)),
        (np.uint64(2**64 - 1), str(2**64 - 1)),
        (UUID(int=1), "00000000-0000-0000-0000-000000000001"),
    ],
)
def test_an_id_of_any_type_is_the_text_that_it_stands_for(unit, text):
    [event] = decoded(unit=unit, id=unit).events
    assert str(event.unit) == str(event.id) == text


@pytest.mark.parametrize(
    "ts",
    [
        Stamp(2027, 1, 2, 10, 53, tzinfo=UTC),
        np.datetime64("2027-01-02T10:53"),
        np.datetime64(AT_MS * 10**6, "ns"),
        np.int64(AT_MS),
        AT_MS / 1000,
    ],
)
def test_a_time_of_any_type_is_its_moment(ts):
    assert decoded(ts=ts).ts_ms.tolist() == [AT_MS]


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *(("unit", each) for each in (np.nan, Decimal("NaN"), np.True_, 1.5, UUID(int=0), None)),
        *(("value", each) for each in (np.nan, np.float32("inf"), Decimal("NaN"))),
        *(("ts", each) for each in (np.datetime64("NaT", "s"), np.datetime64("2027-01-02"), np.nan)),
        *(("ts", each) for each in (date(2027, 1, 2), datetime(2027, 1, 2, 10))),
    ],
)
def test_a_gap_in_the_data_is_refused_and_not_taken_for_a_default(field, value):
    assert [each.field for each in decoded(**{field: value}).problems] == [field]


@pytest.mark.parametrize(
    ("unit", "words"), [(np.float32(2**24), "lost digits"), (2.0**60, "lost digits"), (b"\xff", "not UTF-8")]
)
def test_an_id_that_json_would_change_is_refused(unit, words):
    with pytest.raises(ArmstreamError, match=words):
        encode_exposures("e", [unit])


def test_arms_and_propensities_are_one_value_or_one_for_each_unit():
    def sent(**keys):
        events = map(json.loads, encode_exposures("e", range(2), **keys))
        return [(each["arm"], each["propensity"]) for each in events]

    assert sent(arms="on", propensities=np.array([0.25, 0.5])) == [("on", 0.25), ("on", 0.5)]
    assert sent(arms=np.array([True, False]), propensities=np.float64(0.5)) == [(True, 0.5), (False, 0.5)]
    with pytest.raises(ArmstreamError, match="2 units and 1 arms"):
        sent(arms=["on"])


def test_the_notebook_reads_and_refuses_as_a_worker_does():
    metrics = ["purchase", {"name": "revenue", "kind": "sum", "range": [0, 5000]}]
    with Experiment("page", ["a", "b"], metrics, "1h") as experiment:
        assert [each.unit for each in experiment.assign_many(form for form, _ in IDS)] == [
            str(unit) for _, unit in IDS
        ]
        experiment.track(42, "purchase", None)
        experiment.track("u1", "purchase", False)
        for form, _ in VALUES:
            experiment.track(np.float64(42), "revenue", form, id=np.nan)
        with pytest.raises(ArmstreamError, match="'revenue' is a sum"):
            experiment.track(42, "revenue", None)
        with pytest.raises(ArmstreamError, match="cannot bring its own"):
            experiment.assign(1, arm="a")
        for placeholder in PLACEHOLDERS:
            with pytest.raises(ArmstreamError, match="stands for a missing id"):
                experiment.assign(placeholder)
        experiment.skip()
        arms = experiment.status().arms
    totals = [sum(arm.totals[metric] for arm in arms) for metric in ("purchase", "revenue")]
    assert totals == pytest.approx([1, sum(value for _, value in VALUES)])


def test_the_notebook_takes_the_arms_that_another_system_chose():
    with Experiment("flag", ["false", "true"], ["click"], "1h", policy="external") as experiment:
        many = experiment.assign_many(range(2), arms=np.array([True, False]), propensities=[0.25, 0.75])
        decisions = [*many, experiment.assign(2, arm="true", propensity="0.5")]
    assert [(each.arm, each.propensity) for each in decisions] == [
        ("true", 0.25),
        ("false", 0.75),
        ("true", 0.5),
    ]
