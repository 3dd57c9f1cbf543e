"""What route writes, and in what order, for the fetches that it is given."""

import numpy as np
import pytest

from stream_app.engine.assign.decisions import REPEAT
from stream_app.engine.assign.inputs import admit
from stream_app.engine.learn.learning import Learn
from stream_app.engine.log.records import (
    TIMED_BY_WORKER,
    UNDATED,
    Apply,
    Block,
    Outage,
    TopicStart,
    read_shard_record,
)
from stream_app.engine.log.snapshots import ShardHeader
from stream_app.engine.pacing import Pacer
from stream_app.engine.policy_table import PolicyTable
from stream_app.engine.route.progress import REPLICATION_MARGIN_MS
from stream_app.engine.route.reading import Chunk, Fetch, Read, Share, Survey, TopicFacts
from stream_app.engine.route.spans import Spans
from stream_app.engine.route.stage import RouteStage
from stream_app.errors import UnavailableError
from stream_app.model.definitions import parse_definitions
from tools.support.rig import T0, design

TOPICS = {name: TopicFacts(f"id of {name}", 1) for name in ("exposures", "outcomes", "web")}
RULE = '[[sources.web.outcomes]]\nwhere = { event = "paid" }\nunit = "user"\nmetric = "%s"\n'


class Routing:
    def __init__(self, *metrics):
        self.table, self._learn = PolicyTable(), Learn(PolicyTable())
        self.pacer, self.published = Pacer(1), {0: 0}
        self.command([design()], metrics)
        self.start()

    def start(self):
        share = Share([("exposures", 0), ("outcomes", 0)], [0])
        self.stage = RouteStage(self.pacer, ("exposures", "outcomes"), self.table, share, self.published.get)
        self._topics = {name: TOPICS[name] for name in self.stage.topics}
        retained = dict.fromkeys(self.stage.owned(self._topics), range(0))
        self.opening = carried_out(self.stage.start(self._topics, retained, {}))

    def idle(self, at_ms):
        return carried_out(self.stage.step([], self.survey(at_ms), at_ms))

    def command(self, experiments, metrics=()):
        sources = (
            parse_definitions('[sources.web]\ntopic = "web"\n' + "".join(RULE % m for m in metrics)).sources
            if metrics
            else []
        )
        command = Apply(T0, experiments, sources, {"web": TopicStart("id of web", [0])})
        for row in self._learn.apply(self._learn.position, command).rows.items():
            self.table.follow(self.table.next_offset, *row)

    def survey(self, at_ms, rows_behind=0, **changed):
        return Survey(
            at_ms, self._topics | changed, self.stage.positions(), self.table.next_offset + rows_behind
        )


def fetch(topic, records, stamps_ms=T0, by_broker=0, by_http=0):
    count = len(records)
    zeros = np.zeros(count, np.int64)
    chunk = Chunk(
        Spans.encoding(records),
        zeros,
        np.arange(count),
        zeros + stamps_ms,
        zeros + by_broker,
        zeros + by_http,
    )
    return [Fetch(topic, [Read(0, count, count, T0, 0)], lambda: [chunk], [])]


def logged(writes):
    return [read_shard_record(data, 0, 0) for data in writes.rounds[-1].shard_records[0]]


def carried_out(writes):
    records = [data for each in writes.in_order(lambda: T0) for data in each.shard_records.get(0, [])]
    writes.on_acknowledged()
    return [read_shard_record(data, 0, 0) for data in records]


def test_dead_letters_come_before_blocks_and_a_watermark_after_them():
    routing = Routing()
    writes = routing.stage.step(
        fetch("outcomes", [{"unit": 1}, {"unit": 1, "metric": "m"}]), routing.survey(T0), T0
    )
    letters, blocks = writes.rounds
    assert ([each.offset for each in letters.dead_letters], letters.shard_records, blocks.dead_letters) == (
        [0],
        {},
        [],
    )
    assert [type(record).__name__ for record in logged(writes)] == ["Outcomes", "Watermark"]
    assert writes.input_commits == {("outcomes", 0): (2, "id of outcomes")}


def test_a_producers_stamp_is_held_between_the_mark_and_now_and_moves_nothing():
    routing = Routing()
    routing.stage.step([], routing.survey(T0), T0)
    records, mark_ms = [{"unit": 1, "metric": "m"}] * 3, T0 - REPLICATION_MARGIN_MS
    (block,) = logged(
        routing.stage.step(fetch("outcomes", records, [T0 - 9_000, T0 + 50, T0 + 9_000]), None, T0 + 100)
    )
    assert block.rows["arrival"].tolist() == [mark_ms, T0 + 50, T0 + 100]
    assert block.rows["ts"].tolist() == block.rows["arrival"].tolist()
    assert block.flags.tolist() == [UNDATED, UNDATED, UNDATED | TIMED_BY_WORKER]


@pytest.mark.parametrize(("by_http", "flags"), [([0, 0], []), ([0, 1], [UNDATED, UNDATED | TIMED_BY_WORKER])])
def test_a_block_that_the_broker_stamped_has_flags_only_if_a_row_came_by_http(by_http, flags):
    fetches = fetch("outcomes", [{"unit": 1, "metric": "m"}] * 2, by_broker=1, by_http=by_http)
    (block,) = logged(Routing().stage.step(fetches, None, T0))
    assert block.flags.tolist() == flags


def test_a_start_and_a_stall_are_logged_before_any_watermark_that_moves_time():
    routing = Routing()
    assert [routing.opening[0].at_ms, routing.opening[1:]] == [0, [Outage(0, T0)]]
    assert [type(record).__name__ for record in routing.idle(T0 + 2_000)] == ["Watermark"]
    outage, watermark = routing.idle(T0 + 60_000)
    assert (outage, watermark.at_ms) == (Outage(T0 + 2_000, T0 + 60_000), T0 + 60_000 - REPLICATION_MARGIN_MS)


def test_time_waits_while_the_workers_shards_load_and_that_is_an_outage():
    routing = Routing()
    routing.published.clear()
    assert [routing.idle(T0 + ms) for ms in range(0, 9_000, 1_000)] == [[]] * 9
    routing.published[0] = 17
    outage, watermark = routing.idle(T0 + 9_000)
    assert (outage, watermark.published) == (Outage(T0, T0 + 9_000), 17)


def test_a_worker_that_is_not_serving_gives_no_sign_of_life_and_then_logs_an_outage():
    routing = Routing()
    routing.idle(T0)
    for ms in range(1_000, 9_000, 1_000):
        fetches = fetch("outcomes", [{"unit": 1, "metric": "m"}])
        (block,) = carried_out(routing.stage.step(fetches, routing.survey(T0 + ms), T0 + ms, serving=False))
        assert not block.reports
    assert routing.idle(T0 + 9_000)[0] == Outage(T0, T0 + 9_000)


@pytest.mark.parametrize(("slow_ms", "watermarks"), [(3_000, 0), (600_000, 4)])
def test_marks_are_kept_fresh_once_a_producers_clock_is_seen_to_be_very_slow(slow_ms, watermarks):
    routing = Routing()
    routing.idle(T0)
    routing.stage.step(fetch("outcomes", [{"unit": 1, "metric": "m"}], T0 - slow_ms), None, T0)
    assert sum(len(routing.idle(T0 + ms)) for ms in range(1_000, 21_000, 1_000)) == watermarks


@pytest.mark.parametrize(("by_broker", "exact"), [([1, 1], True), ([1, 0], False), ([0, 0], False)])
def test_a_blocks_arrivals_are_exact_only_if_the_broker_stamped_them_all(by_broker, exact):
    fetches = fetch("outcomes", [{"unit": 1, "metric": "m"}] * 2, by_broker=by_broker)
    (block,) = logged(Routing().stage.step(fetches, None, T0))
    assert block.exact_arrivals is exact


def test_an_experiment_is_unknown_only_to_a_table_that_is_complete():
    routing, fetches = Routing(), fetch("exposures", [{"experiment": "new", "unit": 1}])
    assert routing.stage.step(fetches, None, T0) is None
    assert routing.stage.step(fetches, routing.survey(T0, rows_behind=1), T0) is None
    routing.command([design("new")])
    assert not routing.stage.step(fetches, routing.survey(T0), T0).rounds[0].dead_letters


def test_an_external_arm_is_unknown_only_to_a_table_that_is_complete():
    routing = Routing()
    routing.command([design("theirs", policy="external")])
    fetches = fetch("exposures", [{"experiment": "theirs", "unit": 1, "arm": "blue", "propensity": 0.2}])
    assert routing.stage.step(fetches, routing.survey(T0, rows_behind=1), T0) is None
    assert routing.stage.step(fetches, routing.survey(T0), T0).rounds[0].dead_letters
    routing.command([design("theirs", policy="external", arms=["control", "green", "blue"])])
    assert not routing.stage.step(fetches, None, T0).rounds[0].dead_letters


def test_time_does_not_pass_a_row_of_the_table_that_may_add_a_source():
    routing = Routing()
    routing.stage.step([], routing.survey(T0), T0)
    routing.pacer.note_unreported([0])
    (watermark,) = logged(routing.stage.step([], routing.survey(T0 + 500, rows_behind=1), T0 + 500))
    assert {watermark.at_ms, *(topic.all_marks_ms(watermark.at_ms)[0] for topic in watermark.topics)} == {
        T0 - REPLICATION_MARGIN_MS
    }
    routing.command([], ["purchase"])
    with pytest.raises(UnavailableError, match="a source was added"):
        routing.stage.step([], routing.survey(T0 + 900), T0 + 900)
    routing.start()
    (watermark,) = logged(routing.stage.step([], routing.survey(T0 + 900), T0 + 900))
    assert "id of web" in [topic.id for topic in watermark.topics]


def test_records_that_match_nothing_write_nothing_and_are_committed():
    routing = Routing("purchase")
    routing.stage.step([], routing.survey(T0), T0)
    writes = routing.stage.step(
        fetch("web", [{"event": "scrolled"}] * 5), routing.survey(T0 + 2_500), T0 + 2_500
    )
    assert not any(each.shard_records or each.dead_letters for each in writes.rounds)
    assert (writes.input_commits["web", 0][0], routing.stage.counts["source_records", "web", "skipped"]) == (
        5,
        5,
    )


def test_a_record_that_is_read_again_under_other_rules_does_not_count_twice():
    header, fetches, admitted = ShardHeader(0), fetch("web", [{"event": "paid", "user": "u"}]), []
    for metrics in (["purchase", "revenue"], ["tip", "revenue", "purchase"]):
        routing = Routing(*metrics)
        for block in (
            each
            for each in logged(routing.stage.step(fetches, routing.survey(T0), T0))
            if isinstance(each, Block)
        ):
            admitted += np.array(block.metrics.split())[admit(header, block) != REPEAT].tolist()
    assert admitted == [b"purchase", b"revenue"]


def test_records_of_a_topic_that_was_replaced_are_not_logged_under_the_old_id():
    routing = Routing()
    replaced = routing.survey(T0, outcomes=TopicFacts("another", 1))
    with pytest.raises(UnavailableError, match="topic outcomes was deleted"):
        routing.stage.step(fetch("outcomes", [{"unit": 1, "metric": "m"}]), replaced, T0)


@pytest.mark.parametrize("partitions", [2, 4, 6, 24])
@pytest.mark.parametrize("split", [(range(4), range(4, 8)), (range(0, 8, 2), range(1, 8, 2))])
def test_two_workers_each_read_half_of_a_sources_partitions(partitions, split):
    topics, table = {"web": TopicFacts("id", partitions)}, PolicyTable()
    first, second = (
        RouteStage(Pacer(8), ("e", "o"), table, Share([], shards), {}.get).owned(topics) for shards in split
    )
    assert (len(first), sorted(first + second)) == (len(second), [("web", n) for n in range(partitions)])
