import pytest
from msgspec.structs import replace

from stream_app.engine.learn.status import status_of
from stream_app.model.config import Metric
from stream_app.model.status import Effect, Lead
from stream_app.views.effects import effect_rows, effects_table
from stream_app.views.terminal import plain
from tests.support.statuses import verdict
from tools.support.past import Past

ROW = Past().add("e", "abc", [{"name": "first"}, {"name": "watched"}]).table.experiments["e"]
UNPROVEN = ["not proven"] * 3


def findings(kind, winner=None, limits=(-1, 1), disabled="", lead=None, active="abc"):
    """Of b over a, c over a and c over b, for each metric."""
    status = replace(status_of(ROW), verdict=replace(verdict(kind, "b"), lead=lead), winner=winner)
    for effect in status.effects:
        effect.estimate, effect.lower, effect.upper = sum(limits) / 2, *limits
    for arm in status.arms:
        arm.disabled, arm.active = arm.arm in disabled, arm.arm in active
    return [[row.finding for row in rows] for _, rows in effects_table(ROW.config, status)]


@pytest.mark.parametrize(("kind", "winner"), [("ship", "b"), ("ahead", None), ("trade_off", "b")])
def test_a_lead_that_the_verdict_has_proven_is_never_called_unproven(kind, winner):
    assert findings(kind, winner) == [["ahead", "not proven", "behind"], UNPROVEN]


@pytest.mark.parametrize("kind", ["racing", "good_enough", "changed", "check_data"])
def test_other_verdicts_leave_the_rows_to_their_intervals(kind):
    assert findings(kind) == [UNPROVEN, UNPROVEN]


@pytest.mark.parametrize(
    ("kind", "at_least", "active", "expected"),
    [
        ("good_enough", -0.1, "abc", UNPROVEN),
        ("good_enough", 0.1, "bc", ["ahead", "not proven", "not proven"]),
        ("trade_off", 0.1, "b", ["ahead", "not proven", "behind"]),
    ],
)
def test_an_arm_that_is_no_winner_is_ahead_of_those_that_it_has_beaten(kind, at_least, active, expected):
    assert findings(kind, lead=Lead("a", 0.5, None, at_least), active=active)[0] == expected


def test_a_withdrawn_winner_is_not_called_better_for_its_past():
    assert findings("changed", limits=(1, 2)) == [["was better", "better", "better"], ["better"] * 3]
    assert findings("changed", limits=(-2, -1))[0] == ["worse", "worse", "was worse"]


def test_a_new_winner_is_not_called_worse_for_its_past():
    assert findings("ship", "b", (1, 2)) == [["better", "better", "behind"], ["better"] * 3]


def test_a_winner_has_no_lead_over_an_arm_that_left_the_race_by_being_disabled():
    assert findings("ship", "b", disabled="c")[0] == ["ahead", "not proven", "disabled"]
    assert findings("ship", "b", (1, 2), disabled="c")[0] == ["better"] * 3


def test_an_estimate_whose_limits_were_withheld_keeps_its_own_precision():
    [row] = effect_rows(Metric("m", "sum"), [Effect("m", "b", "a", 0.12345, None, None, None, None, None)])
    assert plain(row.all_time.estimate, row.all_time.interval, row.lift) == ["+0.123", "no limits yet", "-"]
