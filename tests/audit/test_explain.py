from contextlib import closing
from typing import get_args

import pytest
from msgspec.structs import replace
from xxhash import xxh3_64_intdigest

from stream_app.audit.explain import explain
from stream_app.audit.export import export
from stream_app.audit.folder import FolderLogs
from stream_app.audit.logs import Entry
from stream_app.audit.prose import story_lines
from stream_app.audit.story import Lengthening, OutcomeFate, Reward, Window
from stream_app.engine.log.codec import pack
from stream_app.engine.log.records import Apply, Change, Delayed, Exposures, Forget, Outage, Outcomes, Save
from stream_app.errors import ArmstreamError
from stream_app.model.definitions import parse_definitions
from stream_app.runtime.embedded.pipeline import Pipeline
from stream_app.runtime.embedded.store import Store
from tests.audit.archived import rows_of
from tests.audit.forgery import Copy, adding
from tests.audit.test_erasing import key_of
from tools.support.lone_shard import LoneShard
from tools.support.rig import T0
from tools.support.shop import BANNER, CONFIG, START_MS, events


class Visitor:
    """The unit `ann`, in a checkout whose window is 5 s and whose grace is 1 s. Times are from the start."""

    def __init__(self, store):
        self.store, self.pipeline = store, Pipeline(store)
        self.pipeline.execute(Apply(START_MS, parse_definitions(CONFIG).experiments))

    def see(self, at_ms):
        others = [{"experiment": "checkout", "unit": "bob"}, {"experiment": BANNER, "unit": "ann"}]
        self.pipeline.assign(events(*others, {"experiment": "checkout", "unit": "ann"}), START_MS + at_ms)

    def do(self, at_ms, metric="revenue", ts_ms=None, **fields):
        outcome = {"metric": metric, "ts": START_MS + (at_ms if ts_ms is None else ts_ms), **fields}
        self.pipeline.record(events(outcome | {"unit": "bob"}, outcome | {"unit": "ann"}), START_MS + at_ms)

    def wait(self, until_ms):
        self.pipeline.advance(START_MS + until_ms)

    def change(self, *state):
        self.pipeline.execute(Change(START_MS, "checkout", *state))

    def story(self):
        return explain(FolderLogs(self.store), "checkout", "ann")


@pytest.fixture
def ann():
    with closing(Store(None, create=True, shards=1)) as store:
        yield Visitor(store)


def fates(story):
    return [outcome.fate for outcome in story.outcomes]


def test_the_draw_can_be_checked_by_hand(ann):
    ann.see(0)
    ann.see(10)
    story = ann.story()
    ticket = xxh3_64_intdigest(b"ann", xxh3_64_intdigest(b"checkout")) % 10**9
    (share,) = (each for each in story.draw.shares if each.first_ticket <= ticket <= each.last_ticket)
    assert (story.draw.ticket, story.draw.arm, story.draw.epoch) == (ticket, share.arm, 0)
    assert [(d.reason, d.arm, d.propensity) for d in story.decisions] == [
        (reason, share.arm, share.propensity) for reason in ("new", "sticky")
    ]


def test_every_outcome_of_a_window_has_its_fate_before_and_after_the_close(ann):
    ann.do(999, ts_ms=2_500)
    ann.do(1_000, ts_ms=2_000, value=30)
    ann.see(2_000)
    ann.do(2_100, ts_ms=-8_000)
    ann.do(3_000, value=25, id="order")
    ann.do(3_000, value=25, id="order")
    ann.do(3_002, "click")
    ann.do(7_000)
    ann.wait(7_999)
    within = [
        "too_early",
        "counted",
        "before_exposure",
        "counted",
        "repeated_id",
        "other_metric",
        "after_window",
    ]
    rewards = [Reward("purchase", 0, False), Reward("revenue", 50, True)]
    story = ann.story()
    times = START_MS + 2_000, START_MS + 7_000, START_MS + 8_000
    assert story.windows == [Window("open", *times, 10_000, ["purchase", "revenue"])]
    assert (fates(story), story.rewards) == (within, rewards)
    assert "Result so far:" in "".join(story_lines(story))

    ann.do(8_000, "purchase", ts_ms=4_000)
    ann.wait(8_000)
    ann.do(9_000, "purchase", ts_ms=4_000)
    ann.change("stopped")
    story = ann.story()
    assert (story.window.state, fates(story), story.rewards) == ("closed", [*within, "late", "late"], rewards)


def test_an_outcome_waits_for_its_exposure_and_is_then_unmatched(ann):
    ann.do(0)
    ann.wait(1_000)
    assert fates(ann.story()) == ["waiting"]
    ann.wait(1_001)
    story = ann.story()
    assert (fates(story), story.decisions, story.draw, story.window) == (["unmatched"], [], None, None)


@pytest.mark.parametrize(("final", "arm"), [(("stopped",), "control"), (("shipped", "blue"), "blue")])
def test_a_pause_draws_nothing_and_an_end_drops_the_window(ann, final, arm):
    ann.change("paused")
    ann.see(0)
    assert ann.story().draw is None
    ann.change("running")
    ann.see(10)
    ann.do(20)
    ann.change(*final)
    ann.see(30)
    ann.wait(60_000)
    story = ann.story()
    assert [(d.reason, d.arm) for d in story.decisions] == [
        ("paused", "control"),
        ("new", story.draw.arm),
        (final[0], arm),
    ]
    assert (story.draw.epoch, story.window.state, fates(story), story.rewards) == (
        2,
        "dropped",
        ["dropped"],
        [],
    )


def test_input_that_was_logged_twice_is_told_apart(ann):
    ann.see(0)
    ann.do(10, value=2)
    logs = Copy.of(FolderLogs(ann.store))
    for kind, offsets in [(Exposures, [1, 2, 3]), (Outcomes, [4, 5])]:
        index = logs.alter("shard", kind, 0, adding("offset", offsets, row=slice(None)))
        logs.entries["shard", 0].append(Entry(0, pack(logs.record("shard", index))))
    story = explain(logs, "checkout", "ann")
    assert (len(story.decisions), story.redelivered_exposures) == (1, 1)
    assert (fates(story), story.rewards[1].value) == (["counted", "redelivered"], 2)


def test_each_fate_has_its_own_words_and_users_text_is_escaped(ann):
    ann.do(0, "\x1b[31m", id="\x1b[2J")
    story, texts = ann.story(), set()
    for fate in get_args(OutcomeFate):
        story.outcomes[0].fate = fate
        texts.add("\n".join(story_lines(story)))
    assert len(texts) == len(get_args(OutcomeFate))
    assert not any("\x1b" in text for text in texts)


def test_an_unknown_experiment_is_refused_with_a_suggestion(ann):
    with pytest.raises(ArmstreamError, match="no experiment 'chekout'; did you mean 'checkout'"):
        explain(FolderLogs(ann.store), "chekout", "ann")


def cut_here(ann, at_ms):
    """Returns what gives the logs from a savepoint at this moment."""
    position = ann.store.append_to_tally_log(pack(Save(START_MS + at_ms, 1)))
    ann.pipeline.catch_up()
    return lambda: Copy.of(FolderLogs(ann.store)).cut(position)


def test_a_unit_from_before_a_savepoint_keeps_its_draw_window_and_result(ann, tmp_path):
    ann.see(0)
    ann.do(100, value=20, id="order")
    ann.do(100, "click")
    cut = cut_here(ann, 200)
    ann.do(300, value=20, id="order")
    ann.do(400, value=5)
    for until_ms, state in [(500, "open"), (60_000, "closed")]:
        ann.wait(until_ms)
        whole, story = ann.story(), explain(cut(), "checkout", "ann")
        assert (story.draw, story.window.state) == (replace(whole.draw, decision=None), state)
        assert (story.windows, story.rewards) == (whole.windows, whole.rewards)
        assert [(each.id, each.fate) for each in story.outcomes] == [
            (None, "counted"),
            ("order", "repeated_id"),
            (None, "counted"),
        ]
    text = "\n".join(story_lines(story))
    assert "Events before 2026-01-01T00:00:00.200Z are gone" in text
    assert "no exposure" not in text
    assert export(cut(), tmp_path).ok
    assert {row["unit"] for table in ("units", "rewards") for row in rows_of(tmp_path, table)} == {None}
    counted = [r["value"] for r in rows_of(tmp_path, "outcomes") if r["fate"] == "counted"]
    assert sum(counted) == sum(row["value"] for row in rows_of(tmp_path, "rewards")) == 25 + 25 + 1


def test_a_unit_that_closed_before_a_savepoint_keeps_its_draw(ann):
    ann.see(1_500)
    ann.do(2_000, value=20)
    ann.wait(8_000)
    cut = cut_here(ann, 8_000)
    ann.do(9_000)
    story = explain(cut(), "checkout", "ann")
    assert (story.draw, fates(story), story.rewards) == (
        replace(ann.story().draw, decision=None),
        ["late"],
        [],
    )
    assert (story.window.state, story.window.start_ts, story.window.closes_at) == (
        "closed",
        START_MS + 1_000,
        None,
    )
    assert "Its result is gone" in "".join(story_lines(story))


def test_a_unit_from_before_a_savepoint_is_forgotten_at_once(ann):
    ann.see(0)
    ann.do(100)
    cut = cut_here(ann, 200)
    ann.store.append_to_tally_log(pack(Forget(START_MS + 300, {0: [key_of("ann")]})))
    story = explain(cut(), "checkout", "ann")
    assert (story.draw, story.outcomes) == (None, [])
    assert explain(cut(), "checkout", "bob").draw


def test_a_lengthened_window_shows_its_limits_even_while_its_decision_is_unconfirmed():
    shard = LoneShard()
    shard.expose(["ann"], may_lag=True)
    shard.take(Delayed(1, 2, T0 + 4_000, T0 + 5_000))
    shard.take(Outage(T0 + 6_000, T0 + 9_000))
    shard.record_all([{"unit": "ann", "metric": "revenue", "value": 1}], 14_000, by_http=False)
    shard.record_all([{"unit": "ann", "metric": "revenue", "value": 2}], 17_000, by_http=False)
    shard.record("ann", "revenue", 17_000, value=4)
    for published, state in [(0, "open"), (2, "closed")]:
        shard.advance(60_000, published)
        logs = Copy({("tally", 0): [], ("shard", 0): [Entry(0, data) for data in shard.log]}, [0], False)
        story = explain(logs, "shop", "ann")
        assert (story.window.state, story.window.closes_at) == (state, T0 + 11_000)
        assert story.window.lengthened == Lengthening(T0 + 4_000, 5_000, 8_000, 8_000, T0 + 19_000)
        assert (fates(story), story.rewards[1].value) == (["counted", "late", "counted"], 5)
    text = "\n".join(story_lines(story))
    assert all(words in text for words in ("was 5s late", "8s later in all", "8s longer in all"))
