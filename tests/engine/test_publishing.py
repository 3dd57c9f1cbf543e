"""learn holds rows back under a budget, and nobody who reads the table or starts from it is misled."""

import pytest
from msgspec.structs import replace

from stream_app.engine.learn import experiment
from stream_app.engine.learn.learning import Learn
from stream_app.engine.learn.publishing import FRESH_KEYS, Budget
from stream_app.engine.learn.stage import LearnStage
from stream_app.engine.learn.status import status_of
from stream_app.engine.log import codec
from stream_app.engine.log.records import Apply, Change, Save, Switch, Tick, read_tally_record
from stream_app.engine.log.rows import CHECKPOINT_KEY, FreshRow, pack_row, read_row
from stream_app.engine.policy_table import PolicyTable
from stream_app.engine.route.direct import clock_watermark
from stream_app.errors import FormatError
from stream_app.runtime.kafka.wire.batches import batches_of
from stream_app.service.statuses import StatusCache
from tools.support.live_learn import SHARDS, LiveLearn
from tools.support.past import Past

NOTHING = Budget(bytes_a_second=0, burst_bytes=0, reserve_bytes=0, restart_point_every_ms=2_000)
NAME = "checkout-0"


def compacted(engine):
    return {key: data for batch in engine.batches for key, data in batch}


def from_the_log(engine):
    learn, rows = Learn(PolicyTable()), {}
    for position, data in enumerate(engine.tally_log):
        rows |= learn.apply(position, read_tally_record(data, position)).rows
    return PolicyTable(rows)


def at_once(status):
    return status.epoch, status.units, [(arm.units, arm.so_far, arm.propensity) for arm in status.arms]


def restarted(engine, rows):
    """How many records it reads again, and the table once it has published all."""
    table = PolicyTable(rows)
    stage = LearnStage(SHARDS, table, budget=NOTHING)
    start = stage.position
    for writes in (stage.step(enumerate(engine.tally_log[start:], start)), stage.flush()):
        for round_ in writes.rounds:
            assert not round_.shard_records
            for key, data in round_.policy_rows:
                table.offer(key, data)
    return len(engine.tally_log) - start, table


@pytest.fixture
def starved():
    engine = LiveLearn(2, window_s=1, budget=NOTHING)
    engine.run(6, 40)
    engine.tick()
    return engine


def test_fifty_busy_experiments_write_under_a_gigabyte_a_day():
    engine, seconds = LiveLearn(50, window_s=2), 12
    engine.run(8, 200)
    engine.batches.clear()
    engine.run(seconds, 200)
    stored = [
        each
        for rows in engine.batches
        for each in batches_of(((k.encode(), v, []) for k, v in rows), compress=True)
    ]
    assert sum(map(len, stored)) / seconds * 86_400 < 10**9
    assert any(key in engine.names for rows in engine.batches for key, _ in rows)


def test_units_outcomes_and_the_epoch_show_while_the_row_waits(starved):
    cache = StatusCache()
    for _ in range(2):
        starved.run(1, 40)
        starved.tick()
        row, wanted = PolicyTable(compacted(starved)).find(NAME), status_of(from_the_log(starved).find(NAME))
        status = cache.of(row)
        assert status == status_of(row)
        assert at_once(status) == at_once(wanted)
        assert (status.closed, wanted.closed > 0) == (0, True)
        assert f"{status.units} units entered." in status.verdict.text


def test_figures_outlast_their_key_when_only_other_experiments_move():
    engine = LiveLearn(2, window_s=3_600, budget=NOTHING)
    engine.run(2, 40)
    engine.names.remove(NAME)
    for _ in range(FRESH_KEYS + 2):
        engine.expose([(engine.names[0], f"at-{engine.now_ms}")])
        engine.run(1, 0)
    row = PolicyTable(compacted(engine)).find(NAME)
    assert sum(row.units) < status_of(row).units == sum(from_the_log(engine).find(NAME).units)


@pytest.mark.parametrize(
    "command",
    [
        Change(0, NAME, "paused"),
        Change(0, NAME, "shipped", "green"),
        Switch(0, NAME, "blue", True),
        Save(0, 0),
    ],
)
def test_a_command_or_a_save_publishes_the_row_at_once(starved, command):
    command.at_ms, position = starved.now_ms, len(starved.tally_log)
    starved.command(command)
    assert starved.table.checkpoint.position == position
    assert status_of(starved.table.find(NAME)) == status_of(from_the_log(starved).find(NAME))


def test_a_winner_is_published_at_once():
    past = Past().add("e", "ab").run("e", [[0.1, 0.3]], 3_000)
    table, learn = PolicyTable(), Learn(PolicyTable())
    stage, truth, held = LearnStage(1, table, budget=NOTHING), PolicyTable(), 0
    for position, record in enumerate(past.records):
        for key, data in stage.step([(position, codec.pack(record))]).rounds[1].policy_rows:
            table.offer(key, data)
        for key, data in learn.apply(position, record).rows.items():
            truth.offer(key, data)
        assert table.find("e").winner == truth.find("e").winner
        held += table.find("e").position < truth.find("e").position
    assert (table.find("e").winner, held > len(past.records) / 2) == (1, True)


def test_no_warning_of_no_outcomes_stands_beside_outcomes():
    engine = LiveLearn(1, window_s=3_600, budget=NOTHING)
    engine.expose([(NAME, unit) for unit in range(30)])
    engine.record([(unit, "Purchase", 1) for unit in range(30)])
    engine.run(2, 0)
    assert [each.code for each in status_of(engine.table.find(NAME)).warnings] == ["no_outcomes"]
    engine.record([(0, "purchase", 1)])
    engine.run(2, 0)
    assert "no_outcomes" not in [each.code for each in status_of(engine.table.find(NAME)).warnings]


def test_an_arm_is_appended_while_learns_own_table_is_behind():
    engine = LiveLearn(1)
    engine.run(1, 400)
    engine.carry_out(engine.learn.flush())
    stage = LearnStage(SHARDS, PolicyTable(compacted(engine)), budget=NOTHING)
    config = engine.table.find(NAME).config
    engine.command(Apply(engine.now_ms, [replace(config, arms=(*config.arms, "red"))]))
    engine.run(3, 400)
    for record in list(enumerate(engine.tally_log))[stage.position :]:
        stage.step([record])
    (round_,) = stage.flush().rounds
    assert read_row(NAME, dict(round_.policy_rows)[NAME]).units == from_the_log(engine).find(NAME).units


def test_a_small_deployment_is_at_most_a_few_seconds_behind():
    engine, closed = LiveLearn(3, window_s=1), []
    for _ in range(25):
        engine.run(1, 200)
        closed.append(sum(engine.table.find(NAME).closed))
    assert all(earlier < later for earlier, later in zip(closed[4:], closed[10:], strict=False))


@pytest.mark.parametrize("budget", [Budget(0, 0), Budget(0, 0, reserve_bytes=0, longest_wait_ms=5_000)])
def test_rows_catch_up_once_traffic_stops_or_they_have_waited_too_long(budget):
    engine = LiveLearn(2, window_s=1, budget=budget)
    engine.run(3, 40)
    engine.run(9, 0)
    assert engine.table.stored_experiments() == from_the_log(engine).experiments


def test_a_restart_remakes_waiting_rows_and_repeats_no_epoch(starved):
    _, table = restarted(starved, compacted(starved))
    assert table.stored_experiments() == from_the_log(starved).experiments


def test_a_restart_does_not_go_back_to_the_row_of_an_experiment_that_slept():
    engine = LiveLearn(2, window_s=1, budget=Budget(0, 0, restart_point_every_ms=1_000))
    engine.run(1, 40)
    engine.run(30, 0)
    slept_until = len(engine.tally_log)
    engine.run(2, 40)
    engine.tick()
    count, table = restarted(engine, compacted(engine))
    assert 0 < count <= len(engine.tally_log) - slept_until
    assert table.stored_experiments() == from_the_log(engine).experiments


def test_a_restart_mends_a_zombies_row_that_compaction_has_left(starved):
    zombies = compacted(starved)[NAME]
    starved.run(1, 40)
    starved.tick()
    starved.carry_out(starved.learn.flush())
    assert restarted(starved, compacted(starved))[0] == 0
    _, table = restarted(starved, compacted(starved) | {NAME: zombies})
    assert table.stored_experiments() == from_the_log(starved).experiments


def test_the_checkpoint_does_not_grow_with_the_experiments():
    assert len(compacted(LiveLearn(1, ended=100))[CHECKPOINT_KEY]) < 150


def test_no_learner_is_built_for_an_experiment_until_a_record_changes_it(monkeypatch):
    past = Past().add("ended", "ab").change("ended", "stopped").add("idle", "ab")
    monkeypatch.setattr(experiment, "CurrentRules", None)
    learn, configs = Learn(past.table), [row.config for row in past.table.experiments.values()]
    assert learn.apply(learn.position, Tick(0)).rows.keys() == {CHECKPOINT_KEY}
    assert not learn.apply(learn.position, Apply(0, configs)).rows.keys() & {"ended", "idle"}


def test_a_wide_row_stays_packed_in_the_table():
    row = Past().add("e", map(str, range(100))).table.find("e")
    assert sum(len(each.data) for each in row.statistics.values()) + len(row.packed) < 20_000
    assert row.learner().evidence.pair_total.shape == (1, 100, 100)


def test_a_row_that_inflates_without_bound_is_refused():
    data = pack_row(FreshRow(0, {"x" * codec.MAX_DENSE_BYTES: None}))
    with pytest.raises(FormatError, match="is damaged"):
        read_row("/fresh/0", data)


@pytest.mark.parametrize(("record", "pauses"), [(Tick(0), 2), (Switch(0, NAME, "green", True), 0)])
def test_a_tick_lets_other_work_in_between_experiments_and_a_command_does_not(record, pauses):
    engine = LiveLearn(3)
    engine.expose([(name, unit) for name in engine.names for unit in range(5)])
    engine.carry_out(clock_watermark(SHARDS, engine.now_ms))
    start = engine.learn.position
    records = [*engine.tally_log[start:], codec.pack(replace(record, at_ms=engine.now_ms))]
    assert len(list(engine.learn.stepping(enumerate(records, start), None))) == pauses
