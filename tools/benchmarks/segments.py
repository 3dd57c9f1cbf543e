"""What segments and a covariate cost, beside the same traffic without them.

On Kafka each design has its own worker, and they take turns, so that the machine's changes of pace meet all.
"""

import contextlib
import time
from statistics import median

import uvloop

from stream_app.engine.log.rows import pack_row
from tools.benchmarks import draining, in_process, latency, recount
from tools.benchmarks.backlog import ATTRIBUTE_SHAPES, Backlog, Shape, create_topics
from tools.benchmarks.contestants import CONTESTANTS, Arena, totals_by_segment
from tools.benchmarks.figures import run_chosen, with_shares
from tools.benchmarks.steady import Phase
from tools.kafka.local import LocalKafka
from tools.support.live_learn import LiveLearn

WARM_UP_EVENTS, EVENTS, TURNS = 200_000, 2_000_000, 2
LIVE_EVENTS_PER_S, LIVE_WARM_UP_S, LIVE_MEASURED_S = 2_000, 10, 15
UNITS_A_REQUEST = 30
LIVE_SHAPES = {
    "plain": Shape(),
    "32 segments": Shape(segments=32),
    "32 personalised": Shape(segments=32, personalise=True),
    "256 segments": Shape(segments=256),
    "256 personalised": Shape(segments=256, personalise=True),
}


def backlog():
    """The job of `throughput`, in events a CPU-second, with its recount and one by segment."""
    contestant, workers = CONTESTANTS["armstream"], {}
    drained, rates = ({name: [] for name in ATTRIBUTE_SHAPES} for _ in range(2))
    with LocalKafka() as kafka, contextlib.ExitStack() as stack:
        for name, shape in ATTRIBUTE_SHAPES.items():
            create_topics(kafka.address, name, ["exposures", "outcomes", "decisions"])
            arena = Arena(
                kafka.address, kafka.directory / name, shape, contestant.tunings["backlog"], prefix=name
            )
            arena.directory.mkdir()
            workers[name] = stack.enter_context(contestant.start(arena))
        for seed, events in enumerate([WARM_UP_EVENTS, *[EVENTS] * TURNS]):
            # What is sent depends only on the number of segments.
            sent = {
                n: Backlog(events, Shape(segments=n), seed)
                for n in {x.segments for x in ATTRIBUTE_SHAPES.values()}
            }
            for name, shape in ATTRIBUTE_SHAPES.items():
                waiting = sent[shape.segments]
                figures = draining.drain(workers[name], kafka.address, waiting, drained[name], name)
                drained[name].append(waiting)
                rates[name].append(figures["events_per_cpu_second"])
                print(name, figures, flush=True)
        for name, shape in ATTRIBUTE_SHAPES.items():
            by_segment = totals_by_segment(workers[name].program, shape) if shape.has_segments else None
            decisions = recount.read_decisions(kafka.address, f"{name}.decisions")
            recount.check(drained[name], decisions, workers[name].totals(), by_segment)
    return with_shares({name: median(own[1:]) for name, own in rates.items()})


def live_kafka():
    """A worker on Kafka under steady traffic: its share of a core, and its decisions' latency."""
    figures = {}
    for name, shape in LIVE_SHAPES.items():
        figures[name] = latency.time_decisions(
            shape, Phase(LIVE_EVENTS_PER_S, LIVE_WARM_UP_S, LIVE_MEASURED_S)
        )
    return figures


async def _serve_live(worker, shape):
    interval_s, meter, before = 1.3 * UNITS_A_REQUEST / LIVE_EVENTS_PER_S, worker.meter, None
    units = (LIVE_WARM_UP_S + LIVE_MEASURED_S) * LIVE_EVENTS_PER_S
    requests = iter(in_process.requests_of(units, shape, UNITS_A_REQUEST))
    async for _, is_measured in latency.on_schedule(interval_s, LIVE_WARM_UP_S, LIVE_MEASURED_S):
        if is_measured and not before:
            before = meter.cpu_seconds(), meter.written_bytes()
        in_process.post(worker, [next(requests), next(requests)])
    return {
        "share_of_a_core": round((meter.cpu_seconds() - before[0]) / LIVE_MEASURED_S, 2),
        "written_mb_a_second": round((meter.written_bytes() - before[1]) / LIVE_MEASURED_S / 1e6, 1),
    }


def live_embedded():
    """The same over HTTP, with what the worker writes."""
    figures = {}
    for name, shape in LIVE_SHAPES.items():
        with latency.running(on_kafka=False, shape=shape) as (worker, _, _):
            figures[name] = uvloop.run(_serve_live(worker, shape))
    return figures


def learn():
    """In memory and on simulated time: learn's CPU in the second of two minutes, and its row by then."""
    figures = {}
    for window_s in (10, 3_600):
        for name, shape in LIVE_SHAPES.items():
            engine = LiveLearn(1, window_s=window_s, settings=shape.settings, attributes=shape.attributes)
            engine.run(60, LIVE_EVENTS_PER_S)
            ticks, learn_s, started_s = engine.ticks, engine.learn_cpu_s, time.process_time()
            engine.run(60, LIVE_EVENTS_PER_S)
            engine.carry_out(engine.learn.flush())
            figures[f"{name}, {window_s} s"] = {
                "ms_a_tick": round(1000 * (engine.learn_cpu_s - learn_s) / (engine.ticks - ticks), 1),
                "ticks_a_second": round((engine.ticks - ticks) / 60, 1),
                "all_ms_a_second": round(1000 * (time.process_time() - started_s) / 60, 1),
                "row_kb": round(len(pack_row(engine.table.experiments[engine.names[0]])) / 1000),
            }
    return figures


if __name__ == "__main__":
    run_chosen("segments.json", backlog, live_kafka, live_embedded, learn)
