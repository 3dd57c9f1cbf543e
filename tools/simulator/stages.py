"""The production stages as generators, in shells that order their writes as the Kafka runtime does.

A generator pauses before every write, which is where the scheduler may kill or freeze it.
"""

import numpy as np

from stream_app.engine.assign.snapshots import DurableShard
from stream_app.engine.learn.learning import Learn, Learned
from stream_app.engine.log.framing import pack
from stream_app.engine.log.records import Tick, Watermark, read_tally_record
from stream_app.engine.log.rows import CHECKPOINT_KEY, PolicyTable
from stream_app.engine.route.blocks import Origins, route_exposures, route_outcomes
from stream_app.engine.route.decoding import decode_exposures, decode_outcomes
from stream_app.engine.route.progress import InputProgress
from tools.simulator.cluster import Request, compacted

IDLE = "idle"
FETCH_SIZES = (1, 3, 10, 1000)


def route(cluster, rng, worker, workers):
    while CHECKPOINT_KEY not in dict(cluster.policies):
        yield IDLE
    topics = list(cluster.inputs.values())
    sources = {
        (topic, number): InputProgress(cluster.committed.get((topic.id, number), 0))
        for index, topic in enumerate(topics)
        for number in range(len(topic.partitions))
        if (index + number) % workers == worker
    }
    last_watermark = pack(Watermark(cluster.now_ms, [topic.declaration() for topic in topics]))
    yield from cluster.write(rng, *((log, [last_watermark]) for log in cluster.shard_logs))
    while not any(topic.deleted for topic in topics):
        asked_at_ms = cluster.now_ms
        fetched = {
            (topic, number): topic.fetch(number, source.position, rng.choice(FETCH_SIZES), asked_at_ms)
            for (topic, number), source in sources.items()
            if cluster.healthy or rng.random() < 0.7
        }
        yield
        if any(topic.deleted for topic in topics):
            return
        described_at_ms, declared = cluster.now_ms, {topic: topic.declaration() for topic in topics}
        logged, refused = [[] for _ in cluster.shard_logs], []
        for topic in topics:
            parts = {n: entries for (of, n), (entries, _, _) in fetched.items() if of is topic and entries}
            if parts:
                _route_topic(cluster, topic, parts, sources, logged, refused)
        moved = any(sources[key].position != position for key, (_, position, _) in fetched.items())
        for key, (_, position, high_watermark) in fetched.items():
            sources[key].fetched(position, high_watermark, asked_at_ms)
        for (topic, number), source in sources.items():
            source.advance(source.position, len(topic.partitions[number]), described_at_ms)
            if source.mark_ms:
                declared[topic].marks_ms[number] = source.mark_ms
        watermark = pack(Watermark(described_at_ms, list(declared.values())))
        if watermark != last_watermark and (cluster.healthy or rng.random() < 0.6):
            last_watermark = watermark
            logged = [[*records, watermark] for records in logged]
        yield from cluster.write(rng, (cluster.dead_letters, refused))
        yield from cluster.write(rng, *zip(cluster.shard_logs, logged, strict=True))
        if rng.random() < 0.4:
            cluster.committed |= {(topic.id, n): source.position for (topic, n), source in sources.items()}
        if not moved:
            yield IDLE


def _route_topic(cluster, topic, parts, sources, logged, refused):
    places = [(number, offset) for number, entries in parts.items() for offset in entries]
    values = [parts[number][offset].value for number, offset in places]
    stamps = {n: np.array([entry.stamp_ms for entry in entries.values()]) for n, entries in parts.items()}
    origins = Origins(
        [(topic.id, number) for number in parts],
        np.arange(len(parts)).repeat([len(entries) for entries in parts.values()]),
        np.array([offset for _, offset in places]),
        np.concatenate(
            [sources[topic, n].arrivals(stamps[n], topic.stamped_by_broker, cluster.now_ms) for n in parts]
        ),
        np.concatenate(list(stamps.values())),
    )
    if topic.kind == "exposures":
        decoded = decode_exposures(values, dict(cluster.policies))
        blocks = route_exposures(decoded, origins, len(logged))
    else:
        decoded = decode_outcomes(values)
        blocks = route_outcomes(decoded, origins, len(logged))
    for routed in blocks:
        logged[routed.shard].append(pack(routed.block))
    refused += [(topic.id, *places[problem.index], values[problem.index]) for problem in decoded.problems]


def gateway(cluster, events, values):
    """One HTTP request. Its blocks are never sent twice, but may land late or not at all."""
    decoded = decode_exposures(values, dict(cluster.policies))
    origins = Origins.direct(len(values), cluster.now_ms)
    for routed in route_exposures(decoded, origins, len(cluster.shard_logs)):
        request = Request([events[place] for place in routed.picked], int(origins.arrival_ms[0]))
        routed.block.reply_to = b"%d" % len(cluster.requests)
        cluster.requests[routed.block.reply_to] = request
        yield
        cluster.shard_logs[routed.shard].append(pack(routed.block))
        request.landed_ms = cluster.now_ms


def assign(cluster, rng, number):
    published = cluster.committed.get(number, 0)
    yield
    durable, log = DurableShard(number, compacted(cluster.snapshots[number])), cluster.shard_logs[number]
    while True:
        while durable.position == len(log):
            yield IDLE
        decisions, tallies = [], []
        for position in range(durable.position, len(log))[: rng.choice(FETCH_SIZES)]:
            _, output = durable.apply(position, log[position], silent=position < published)
            if position >= published:
                tallies += map(pack, output.tallies)
                decisions += output.decisions.lines.tobytes().splitlines() if output.decisions else []
        yield from cluster.write(rng, (cluster.decisions, decisions), (cluster.tally_log, tallies))
        if rng.random() < 0.4:
            cluster.committed[number] = max(published, durable.position)
        if rng.random() < 0.2:
            snapshot = durable.snapshot()
            parts = [*snapshot.chunks.items(), snapshot.manifest, *((key, None) for key in snapshot.obsolete)]
            yield from cluster.write(rng, (cluster.snapshots[number], parts))
            durable.stored(snapshot)


def learn(cluster, rng):
    stored, followed = compacted(cluster.policies), len(cluster.policies)
    stage, catalog, overwritten = Learn(PolicyTable(stored)), PolicyTable(stored), set()
    while True:
        for key, data in cluster.policies[followed:]:
            (overwritten.discard if catalog.offer(key, data) else overwritten.add)(key)
        followed, learned = len(cluster.policies), Learned()
        positions = range(stage.position, len(cluster.tally_log))[: rng.choice(FETCH_SIZES)]
        if not (positions or overwritten or stage.needs_tick):
            yield IDLE
            continue
        for position in positions:
            learned.extend(stage.apply(position, read_tally_record(cluster.tally_log[position], position)))
        epochs = [pack(record) for record in learned.epochs]
        yield from cluster.write(rng, *((log, epochs) for log in cluster.shard_logs))
        rows = {key: catalog.packed_row(key) for key in sorted(overwritten)} | learned.rows
        overwritten.clear()
        yield from cluster.write(rng, (cluster.policies, list(rows.items())))
        if stage.needs_tick and rng.random() < 0.5:
            yield from cluster.write(rng, (cluster.tally_log, [pack(Tick(cluster.now_ms))]))
        yield
