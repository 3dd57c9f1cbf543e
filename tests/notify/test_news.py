"""What is announced, and when."""

import re

import pytest
from msgspec.structs import replace

from stream_app.engine.log.records import Delete, Restart, Switch
from stream_app.model.notification import FiredGuardrail, PreviousVerdict
from stream_app.runtime.notify import agenda, news
from stream_app.runtime.notify.chat import ZERO_WIDTH_SPACE, inert
from stream_app.runtime.notify.ledger import Entry, pack_entry, read_entry
from tools.support.rig import T0, WINDOW, Rig, design
from tools.support.segmented import STEP, opposed, play, played

GUARDED = [{"name": "purchase"}, {"name": "error", "better": "lower", "guardrail": 0.25}]


def row_of(rig):
    return rig.pipeline.table.experiments[rig.name]


def look(rig, entry):
    return news.take_news(entry, news.judge(row_of(rig)), T0).notifications


def green_scores(rig, metric, units=range(600), at=0):
    green = [each["unit"] for each in rig.expose_all(units, at) if each["arm"] == "green"]
    rig.record_all([{"unit": unit, "metric": metric} for unit in green], at)
    rig.advance(at + 2 * WINDOW)


def green_wins(rig, at=0):
    decisions = rig.expose_all(range(2_000), at)
    buyers = [d["unit"] for n, d in enumerate(decisions) if n % (2 if d["arm"] == "green" else 10) == 0]
    rig.record_all([{"unit": unit, "metric": "purchase"} for unit in buyers], at)
    return rig.advance(at + 2 * WINDOW)


@pytest.fixture
def rig():
    return Rig(design(metrics=[{"name": "purchase"}]))


def test_a_change_is_announced_once_in_the_words_of_the_status(rig):
    entry = Entry()
    assert look(rig, entry) == []
    stored, verdict = pack_entry(entry), green_wins(rig).verdict
    (told,) = look(rig, entry)
    assert (told.type, told.previous) == ("verdict_changed", PreviousVerdict("waiting", None, 1))
    assert (told.verdict.kind, told.verdict.arm, told.verdict.text) == ("ship", "green", verdict.text)
    assert told.text == f"shop: {verdict.text}"
    assert look(rig, read_entry("shop", pack_entry(entry))) == []
    assert look(rig, read_entry("shop", stored)) == [told], "another worker gives it the same id"


def test_a_first_look_announces_only_what_needs_someone(rig):
    rig.expose_all(range(10))
    assert rig.advance(2 * WINDOW).verdict.kind == "racing"
    assert look(rig, Entry()) == []
    green_wins(rig, 2 * WINDOW)
    (told,) = look(rig, Entry())
    assert (told.verdict.kind, told.previous) == ("ship", None)


def test_an_ended_experiment_is_followed_for_a_day_and_only_if_it_was_before(rig):
    assert news.is_followed(row_of(rig), None, T0 + 10**12)
    rig.change("stopped")
    assert not news.is_followed(row_of(rig), None, T0)
    assert news.is_followed(row_of(rig), Entry(), T0 + news.ENDED_LATELY_MS - 1)
    assert not news.is_followed(row_of(rig), Entry(), T0 + news.ENDED_LATELY_MS)


def test_a_restart_takes_the_verdict_back_and_a_deleted_name_starts_afresh(rig):
    entry = Entry()
    green_wins(rig)
    (first,) = look(rig, entry)
    rig.pipeline.execute(Restart(T0 + 2 * WINDOW, "shop"))
    (restarted,) = look(rig, entry)
    assert (restarted.run, restarted.verdict.kind) == (2, "waiting")
    assert restarted.previous == PreviousVerdict("ship", "green", 1)
    green_wins(rig, 3 * WINDOW)
    (second,) = look(rig, entry)
    assert (second.verdict.kind, second.id == first.id) == ("ship", False)
    rig.change("stopped", at=5 * WINDOW)
    rig.pipeline.execute(Delete(T0 + 5 * WINDOW, "shop"))
    rig.apply(design())
    assert look(rig, entry) == []


def test_a_flapping_verdict_is_held_back_and_the_one_that_stands_comes_last(rig):
    entry, judged, told = Entry(), news.judge(row_of(rig)), []

    def take(kind, at_ms):
        judgement = news.Judgement(judged.row, replace(judged.verdict, kind=kind), [])
        found = news.take_news(entry, judgement, T0 + at_ms)
        told.extend(found.notifications)
        return found.held_until_ms

    for second in range(600):
        take(("racing", "check_data")[second % 2], second * 1_000)
    assert len({each.id for each in told}) == len(told) == news.BURST
    held_until_ms = take("ship", 600_000)
    assert held_until_ms == T0 + 1_000 + news.INTERVAL_MS
    assert take("ship", held_until_ms - T0) is None
    assert [each.previous.kind for each in told[1:]] == [each.verdict.kind for each in told[:-1]]
    assert told[-1].verdict.kind == "ship"


def test_a_guardrail_is_announced_each_time_that_it_disables_an_arm_and_a_command_is_not():
    rig, entry = Rig(design(arms=["control", "green", "blue"], metrics=GUARDED)), Entry()

    def fired():
        return [each for each in look(rig, entry) if each.type == "guardrail_fired"]

    rig.switch("blue")
    green_scores(rig, "error")
    (first,) = fired()
    assert (first.guardrail.arm, first.guardrail.disabled) == ("green", True)
    assert first.text.startswith("shop: A guardrail has disabled green: error is ")
    assert fired() == []
    rig.pipeline.execute(Switch(T0 + 2 * WINDOW, "shop", "green", False))
    green_scores(rig, "error", range(600, 6_000), 3 * WINDOW)
    (second,) = fired()
    assert second.id != first.id


def test_an_external_arm_past_a_guardrail_is_announced_again_only_after_it_was_clear_for_long():
    rig, entry = Rig(design(metrics=GUARDED, policy="external", weights=[0.5, 0.5])), Entry()
    for unit in range(300):
        rig.expose(f"c{unit}", arm="control")
        rig.expose(f"g{unit}", arm="green")
    rig.record_all([{"unit": f"g{unit}", "metric": "error"} for unit in range(300)])
    assert "past_guardrail" in [each.code for each in rig.advance(2 * WINDOW).warnings]
    past = news.judge(row_of(rig))
    clear = news.Judgement(past.row, past.verdict, [])
    times = [(past, 0), (clear, 1), (past, 2), (clear, 3), (past, 3 + news.CLEAR_FOR_MS)]
    told = [news.take_news(entry, judgement, T0 + at).notifications for judgement, at in times]
    fired = [[each for each in some if each.guardrail] for some in told]
    assert list(map(len, fired)) == [1, 0, 0, 0, 1]
    reason = "it is proven to harm error past its guardrail"
    assert fired[0][0].guardrail == FiredGuardrail("green", False, reason)
    assert fired[0][0].id != fired[-1][0].id


def test_an_external_arm_past_a_ratios_guardrail_is_announced():
    ratio = {"name": "a sale", "kind": "ratio", "of": "error", "per": "purchase", "better": "lower"}
    metrics = [{"name": "purchase"}, {"name": "error"}, ratio | {"guardrail": 0.25}]
    rig = Rig(design(metrics=metrics, policy="external", weights=[0.5, 0.5]))
    for unit in range(1_000):
        rig.expose(unit, arm=("control", "green")[unit % 2])
    errors = [{"unit": unit, "metric": "error"} for unit in range(1_000) if unit % 2 or unit % 10 == 0]
    rig.record_all([*errors, *({"unit": unit, "metric": "purchase"} for unit in range(1_000))])
    rig.advance(2 * WINDOW)
    reason = "it is proven to harm a sale past its guardrail"
    assert news.judge(row_of(rig)).guardrails == [FiredGuardrail("green", False, reason)]


def test_each_segment_that_comes_to_disagree_is_announced_once_a_run():
    def dissent():
        return [each for each in look(rig, entry) if each.type == "segment_disagrees"]

    rates = {"ios": [0.1, 0.7], "android": [0.7, 0.2], "other": [0.7, 0.2]}
    rig, entry = played(rates, 2_000, 1, [1, 0, 0], policy="uniform"), Entry()
    assert dissent() == []
    for step, platform in enumerate(("android", "other"), 1):
        play(rig, {"ios": rates["ios"], platform: rates[platform]}, 3_000, step, [0.7, 0.3])
        stored = pack_entry(entry)
        (told,) = dissent()
        assert [(each.segment, each.arm) for each in told.dissent] == [({"platform": platform}, "control")]
        assert told.text.startswith(
            f"shop: For platform={platform}, control is proven to be better than green."
        )
        assert look(rig, read_entry("shop", pack_entry(entry))) == []
        assert told in look(rig, read_entry("shop", stored)), "another worker gives it the same id"
    rig.pipeline.execute(Restart(T0 + 3 * STEP, "shop"))
    play(rig, rates, 5_000, 3, [0.7, 0.15, 0.15])
    (told,) = dissent()
    assert (told.run, len(told.dissent)) == (2, 2)


def test_dissent_past_its_burst_waits_and_holds_no_verdict_back():
    judgement = news.judge(row_of(opposed()))
    entry = Entry(dissent_rested_ms=T0 + news.BURST * news.INTERVAL_MS)
    held = news.take_news(entry, judgement, T0)
    assert [each.type for each in held.notifications] == ["verdict_changed"]
    assert held.held_until_ms == T0 + news.INTERVAL_MS
    later = news.take_news(entry, judgement, held.held_until_ms)
    assert [each.type for each in later.notifications] == ["segment_disagrees"]


@pytest.mark.parametrize(
    "name",
    ["<!channel>", "<@U1> &amp;", "@here", "#all", "<https://a.example|b>", "www.a.example", "mailto:a"],
)
def test_a_name_makes_no_mention_and_no_link_in_a_chat(name):
    shown = inert(name)
    assert not re.search(r"[<>]|[@#]\w|:[/a-z]|\w\.[a-z]", shown)
    unescaped = shown.replace("&lt;", "<").replace("&gt;", ">").replace("&amp;", "&")
    assert unescaped.replace(ZERO_WIDTH_SPACE, "") == name


def test_a_change_of_standing_is_judged_first_and_each_kind_within_its_share():
    rig = Rig(design("a"), design("b"), design("c"))
    rows, plan = list(rig.pipeline.table.experiments.values()), agenda.Agenda()

    def turns(cost_s):
        names = []
        while turn := plan.next_turn():
            turn.charge(cost_s)
            names.append(turn.name)
        return names

    plan.note(rows)
    assert turns(0) == ["a", "b", "c"]
    plan.note(rows)
    assert turns(0) == []
    a, b, c = (replace(row, position=row.position + 1) for row in rows)
    plan.note([a, b, replace(c, winner=1)])
    assert turns(1) == ["c", "a"]
    plan.remind("c", T0 + 1)
    plan.pass_time(1 / agenda.URGENT_SHARE, T0)
    assert turns(1) == []
    plan.pass_time(0, T0 + 1)
    assert turns(1) == ["c"]
    plan.pass_time(1 / agenda.ROUTINE_SHARE, T0 + 1)
    assert turns(1) == ["b"]
