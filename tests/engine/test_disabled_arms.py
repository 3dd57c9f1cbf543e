"""An arm with no tickets."""

import pytest

from stream_app.engine.hashing import TICKETS
from stream_app.engine.log.cells import CLOSED, cells_of
from stream_app.errors import FormatError
from tools.support.lone_shard import LoneShard
from tools.support.rig import design

ARMS = ["control", "green", "blue"]
WITHOUT_GREEN = [TICKETS // 2, 0, TICKETS // 2]


def told(decision):
    return decision["arm"], decision["reason"], decision["propensity"], decision["epoch"]


@pytest.mark.parametrize("state", ["running", "paused"])
def test_its_units_get_the_control_until_it_is_back_and_close_as_its_own(state):
    shard = LoneShard(design(arms=ARMS))
    drawn = shard.expose(range(60))
    sticky = [(each["arm"], "sticky", each["propensity"], 0) for each in drawn]
    shard.start_epoch(tickets=WITHOUT_GREEN, state=state)
    assert list(map(told, shard.expose(range(60)))) == [
        ("control", "disabled", None, 1) if each[0] == "green" else each for each in sticky
    ]
    shard.advance()
    shard.start_epoch(state=state)
    assert list(map(told, shard.expose(range(60)))) == sticky
    closed = sum(cells_of(tally)[:, CLOSED] for tally in shard.tallies(CLOSED))
    assert closed.tolist() == [sum(each["arm"] == arm for each in drawn) for arm in ARMS]


def test_no_new_unit_gets_it():
    shard = LoneShard(design(arms=ARMS))
    shard.start_epoch(tickets=WITHOUT_GREEN)
    assert {each["arm"] for each in shard.expose(range(500))} == {"control", "blue"}


def test_the_only_arm_left_has_a_propensity_of_one():
    shard = LoneShard()
    shard.start_epoch(tickets=[TICKETS, 0])
    shard.expose(["u", "u"])
    assert shard.lines.count(b'"arm":"control","propensity":1.0,') == 2


@pytest.mark.parametrize("tickets", [[0, TICKETS], [TICKETS + 1, -1]])
def test_the_control_must_have_tickets_and_no_arm_fewer_than_none(tickets):
    with pytest.raises(FormatError, match="not a draw"):
        LoneShard().start_epoch(tickets=tickets)
