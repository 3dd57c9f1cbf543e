"""Runs the production stages on the cluster in memory. Like the Kafka runtime, it only reads for them and
carries their writes out.

Each is a generator that pauses before every write, which is where the scheduler may kill or freeze it.
"""

from functools import partial

import numpy as np

from stream_app.engine.learn.publishing import Budget
from stream_app.engine.learn.stage import LearnStage
from stream_app.engine.pacing import Pacer
from stream_app.engine.policy_table import PolicyTable
from stream_app.engine.route.columns import exposure_columns
from stream_app.engine.route.decoding import decode_exposures
from stream_app.engine.route.direct import Request
from stream_app.engine.route.origins import Origins
from stream_app.engine.route.reading import Chunk, Fetch, Read, Share, Survey, TopicFacts
from stream_app.engine.route.spans import Spans
from stream_app.engine.route.stage import RouteStage
from stream_app.errors import UnavailableError
from tools.simulator.cluster import Asked, compacted

IDLE = "idle"
FETCH_SIZES = (1, 3, 10, 1000)


def carry_out(cluster, rng, writes):
    for round_ in writes.in_order(lambda: cluster.now_ms):
        blocks = [each for blocks in round_.decisions.values() for each in blocks]
        yield from cluster.write(
            rng,
            (cluster.dead_letters, [_letter(cluster, writes, each) for each in round_.dead_letters]),
            (cluster.decisions, [line for each in blocks for line in each.lines.tobytes().splitlines()]),
            (cluster.tally_log, round_.tally_records),
            (cluster.policies, round_.policy_rows),
            *((cluster.shard_logs[shard], records) for shard, records in round_.shard_records.items()),
            *((cluster.snapshots[shard], parts) for shard, parts in round_.snapshot_parts.items()),
        )
    writes.on_acknowledged()
    if rng.random() < 0.4:
        cluster.committed |= writes.input_commits | writes.shard_commits


def _letter(cluster, writes, letter):
    topic, number = cluster.topics[writes.input_commits[letter.partition][1]], letter.partition[1]
    return topic.id, number, letter.offset, topic.partitions[number][letter.offset].value


def route(cluster, rng, worker, workers, published):
    pacer = cluster.pacers.setdefault(worker, Pacer(len(cluster.shard_logs)))
    table = cluster.follow(PolicyTable())
    outdated = cluster.zombies_rows(table)
    while cluster.follow(table).checkpoint.position < 0:
        yield IDLE
    shards, topics = len(cluster.shard_logs), dict(cluster.inputs)
    places = [(name, n) for name, topic in topics.items() for n in range(len(topic.partitions))]
    stage = RouteStage(
        pacer,
        ("exposures", "outcomes"),
        table,
        Share(places[worker::workers], range(shards)[worker::workers]),
        published,
    )
    facts = _describe(cluster, stage)
    retained = {(name, n): range(len(topics[name].partitions[n])) for name, n in stage.owned(facts)}
    try:
        yield from carry_out(cluster, rng, stage.start(facts, retained, cluster.committed))
        while True:
            yield from _route_step(cluster, rng, stage, table, topics, outdated)
    except UnavailableError:
        return


def _route_step(cluster, rng, stage, table, topics, outdated):
    if cluster.healthy or rng.random() < 0.3:
        cluster.follow(table)
    positions = stage.positions()
    asked = {place: at for place, at in positions.items() if cluster.healthy or rng.random() < 0.7}
    fetches = [_fetch(cluster, rng, topics[name], asked) for name in dict.fromkeys(name for name, _ in asked)]
    yield
    # A fetch of a deleted topic fails.
    failed, survey = any(topics[name].deleted for name, _ in positions), None
    if failed or stage.needs_survey(fetches, cluster.now_ms):
        survey = yield from _survey(cluster, rng, stage)
    while (writes := stage.step(fetches, survey, cluster.now_ms)) is None:
        survey = yield from _survey(cluster, rng, stage)
        cluster.follow(table)
        cluster.cases["route waited for the table"] += 1
    if any(table.rows[name] is row for name, row in outdated.items()):
        cluster.misled_letters |= {_letter(cluster, writes, each) for each in writes.rounds[0].dead_letters}
    yield from carry_out(cluster, rng, writes)
    if stage.positions() == positions:
        yield IDLE


def _fetch(cluster, rng, topic, positions):
    reads, empty_reads, rows = [], [], []
    for number, position in ((n, at) for (name, n), at in positions.items() if name == topic.name):
        entries, next_offset, high_watermark = topic.fetch(
            number, position, rng.choice(FETCH_SIZES), cluster.now_ms
        )
        rows += [(len(reads), offset, entry) for offset, entry in entries.items()]
        stamp_ms = rows[-1][2].stamp_ms if entries and topic.stamped_by_broker else 0
        (reads if entries else empty_reads).append(
            Read(number, next_offset, high_watermark, cluster.now_ms, stamp_ms)
        )
    return Fetch(topic.name, reads, partial(_chunks, rows, rng.choice(FETCH_SIZES), topic), empty_reads)


def _chunks(rows, size, topic):
    for start in range(0, len(rows), size):
        some = rows[start : start + size]
        lines = Spans.of([entry.value for _, _, entry in some])
        columns = [
            (read, offset, entry.stamp_ms, topic.stamped_by_broker, entry.by_http)
            for read, offset, entry in some
        ]
        yield Chunk(lines, *np.array(columns, np.int64).T)


def _survey(cluster, rng, stage):
    def answers():
        return cluster.healthy or rng.random() < 0.9

    partitions = {name: topic.partitions for name, topic in cluster.inputs.items()}
    ends = {
        (name, n): len(partitions[name][n])
        for name, n in stage.positions()
        if n < len(partitions[name]) and answers()
    }
    survey = Survey(
        cluster.now_ms, _describe(cluster, stage), ends, len(cluster.policies) if answers() else None
    )
    yield
    return survey


def _describe(cluster, stage):
    return {
        name: TopicFacts(cluster.inputs[name].id, len(cluster.inputs[name].partitions))
        for name in stage.topics
    }


def gateway(cluster, table, events, values):
    """One HTTP request. Its blocks are never sent twice, but may land late or not at all."""
    origins, shards = Origins.direct(len(values), cluster.now_ms), len(cluster.shard_logs)
    decoded = decode_exposures(values, cluster.follow(table).experiments)
    cluster.refused_requests += [events[problem.index] for problem in decoded.problems]
    if decoded.problems:
        return
    columns = exposure_columns(decoded, origins, shards)
    request = Request(columns, b"%d" % len(cluster.requests), cluster.pacers.get(0), may_lag=True)
    asked = {
        key: Asked([events[place] for place in places], cluster.now_ms)
        for key, places in request.unanswered.items()
    }
    cluster.requests |= asked
    (round_,) = request.writes.rounds
    for each, (shard, (block,)) in zip(asked.values(), round_.shard_records.items(), strict=True):
        yield
        cluster.shard_logs[shard].append(block)
        each.landed_ms = cluster.now_ms
    request.writes.on_acknowledged()


def assign(cluster, rng, stage, numbers):
    """`stage` may be one that an earlier run left, at any point."""
    published = {number: cluster.committed.get(number, 0) for number in numbers}
    yield
    for number in stage.resume(published):
        stage.load(number, compacted(cluster.snapshots[number]))
    snapshotting = None
    while True:
        for number in numbers:
            log = cluster.shard_logs[number]
            # A fetch may bring again what was handed over while it was under way.
            first = max(0, stage.positions[number] - rng.choice([0, 0, 2]))
            for position in range(first, len(log))[: 2 + rng.choice(FETCH_SIZES)]:
                stage.offer(number, position, log[position])
        if stage.has_work:
            for _ in carry_out(cluster, rng, stage.step(cluster.now_ms)):
                yield
                snapshotting = _advanced(snapshotting)
            if snapshotting is None and (snapshot := stage.snapshot()):
                snapshotting = carry_out(cluster, rng, snapshot)
                cluster.cases["snapshot"] += 1
            yield
        else:
            snapshotting = _advanced(snapshotting)
            yield None if snapshotting else IDLE


def _advanced(task):
    return task if task and next(task, "ended") != "ended" else None


def learn(cluster, rng):
    table = cluster.follow(PolicyTable())
    # The run takes about a minute, so a budget must be far smaller than a real one to hold rows back.
    budget = Budget(
        rng.choice([0, 2_000, 20_000]),
        3_000,
        reserve_bytes=0,
        longest_wait_ms=4_000,
        restart_point_every_ms=500,
    )
    stage = LearnStage(len(cluster.shard_logs), table, budget=budget)
    while True:
        if cluster.healthy or rng.random() < 0.5:
            cluster.follow(table)
        records = list(
            enumerate(cluster.tally_log[stage.position :][: rng.choice(FETCH_SIZES)], stage.position)
        )
        may_tick = stage.position + len(records) == len(cluster.tally_log) or not cluster.healthy
        ticks = may_tick and (cluster.healthy or rng.random() < 0.5)
        writes = stage.step(records, cluster.now_ms if ticks else None)
        wrote = cluster.writes
        yield from carry_out(cluster, rng, writes)
        if cluster.healthy and not (records or stage.needs_tick):
            yield from carry_out(cluster, rng, stage.flush())
        cluster.cases["rows held back"] += stage.is_holding_rows
        yield None if records or stage.needs_tick or cluster.writes != wrote else IDLE
