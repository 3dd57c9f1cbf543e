"""Every command gets a receipt, and one that is refused changes nothing."""

import json

import pytest

from stream_app.engine.learn import commands
from stream_app.engine.learn.stage import LearnStage
from stream_app.engine.log.codec import pack
from stream_app.engine.log.records import Apply, Change, RemoveSource, TopicStart
from stream_app.engine.policy_table import PolicyTable
from stream_app.errors import ArmstreamError
from stream_app.model.config import POLICY_NAMES
from stream_app.model.sources import build_source
from stream_app.stats.policies import POLICIES
from tools.support.rig import T0, Rig, design


def source(name="web", topic="tracks", metric="purchase", **settings):
    return build_source(name, {"topic": topic, "outcomes": [{"unit": "user", "metric": metric}], **settings})


def adding(*sources, offset=0):
    return Apply(T0, [], list(sources), {each.topic: TopicStart("id", [offset]) for each in sources})


def learned(*log, stored=()):
    """The changelog, as learn writes it for commands that no sender checked."""
    stage = LearnStage(1, PolicyTable(dict(stored)))
    return stage.step(list(enumerate(map(pack, log)))[stage.position :]).rounds[-1].policy_rows


@pytest.mark.parametrize(
    ("command", "refusal"),
    [
        (
            Apply(T0, [design("new"), design(window="1s")], [source("other", "elsewhere")]),
            "its window cannot change",
        ),
        (Change(T0, "shoe", "paused"), "there is no experiment 'shoe'; did you mean 'shop'?"),
        (Change(T0, "shop", "shipped", "red"), "has no arm 'red'"),
        (adding(source("other")), "topic tracks would have 2 sources"),
        (adding(source(start="earliest")), "cannot go back to the earliest"),
        (adding(*(source(f"s{n}", f"t{n}") for n in range(100))), "at most 100 sources"),
        (RemoveSource(T0, "wbe"), "there is no source 'wbe'; did you mean 'web'?"),
        (Change(T0, "shop", "paused", refusal="its sender said no"), "its sender said no"),
    ],
)
def test_learn_refuses_the_whole_of_a_command_and_says_why(command, refusal):
    before = Apply(T0, [design()]), adding(source(), offset=5)
    rows, earlier = dict(learned(*before, command)), dict(learned(*before))
    with pytest.raises(ArmstreamError) as refused:
        commands.has_taken_effect(2, PolicyTable(rows))
    assert refusal in str(refused.value)
    assert {key for key in rows if rows[key] != earlier.get(key)} == {"command/2", "/checkpoint"}


def test_a_command_that_its_sender_refuses_is_logged_too():
    rig = Rig()
    with pytest.raises(ArmstreamError, match="has no arm"):
        rig.change("shipped", "red")
    assert [(each.command, each.accepted) for each in rig.pipeline.table.receipts()] == [
        ("apply shop", True),
        ("ship shop red", False),
    ]


def test_learn_comes_to_the_same_rows_after_a_crash_at_any_row():
    log = Apply(T0, [design()]), Change(T0, "shop", "paused"), adding(source()), Change(T0, "shop", "stopped")
    changelog = learned(*log)
    for count in range(len(changelog)):
        assert dict(changelog[:count] + learned(*log, stored=changelog[:count])) == dict(changelog), count


def test_a_source_keeps_its_start_while_it_keeps_its_topic():
    log = [adding(source(), offset=5), adding(source(metric="revenue"), offset=9)]
    assert PolicyTable(dict(learned(*log))).sources.starts["tracks"].offsets == [5]
    log += [RemoveSource(T0, "web"), adding(source(), offset=12)]
    assert PolicyTable(dict(learned(*log))).sources.starts["tracks"].offsets == [12]


def test_a_topic_that_was_begun_late_cannot_be_read_from_its_start_even_by_a_new_source():
    log = adding(source(), offset=5), RemoveSource(T0, "web"), adding(source("again", start="earliest"))
    assert "cannot go back" in PolicyTable(dict(learned(*log))).receipt(2).refusal


def test_a_name_that_is_no_text_is_refused_like_any_other():
    with pytest.raises(ArmstreamError, match="there is no experiment"):
        Rig().pipeline.execute(Change(T0, "\udcff", "paused"))


def test_a_live_policy_is_plain_json_and_is_written_for_a_table_that_lacks_it():
    log = Apply(T0, [design()]), Change(T0, "shop", "shipped", "green")
    rows = dict(learned(*log))
    live = rows.pop("policy/shop")
    assert json.loads(live) == {
        "position": 1,
        "experiment": "shop",
        "state": "shipped",
        "epoch": 1,
        "propensities": {"control": 0, "green": 1},
        "active": ["control", "green"],
        "version": 1,
    }
    assert learned(*log, stored=rows.items()) == [("policy/shop", live)]


def test_the_file_may_name_exactly_the_policies_that_there_are():
    assert (*POLICIES, "external") == POLICY_NAMES
