"""Time a contestant on a backlog. It is frozen while that is loaded, so that it finds all of it waiting."""

import contextlib
import threading
import time
from collections.abc import Callable, Sequence

from kafka import KafkaConsumer, TopicPartition

from tools.benchmarks.backlog import GRACE_MS, PARTITIONS, WINDOW_MS, Backlog, Batch, load
from tools.benchmarks.contestants import COMMIT_INTERVAL_S, PREFIX, Running
from tools.benchmarks.launch import Program
from tools.benchmarks.production import Calls

TICK_DELAY_S = (WINDOW_MS + GRACE_MS) / 1000 + 0.6


def wait_for_decisions(program: Program, broker: str, count: int, prefix: str = PREFIX) -> None:
    partitions = [TopicPartition(f"{prefix}.decisions", partition) for partition in range(PARTITIONS)]
    with contextlib.closing(KafkaConsumer(bootstrap_servers=broker)) as consumer:
        program.wait_for("decisions", lambda: sum(consumer.end_offsets(partitions).values()) >= count)


def close_windows(running: Running, broker: str, sent: Sequence[Backlog], prefix: str = PREFIX) -> float:
    """From when the last event was sent, until the totals hold every unit.

    Returns when the last decision was out, but for those of the ticks.
    """
    units = sum(len(each.units) for each in sent)
    decisions = sum(len(each.exposures.unit) for each in sent)
    of_ticks = sum(tick.stream == "exposures" for tick in sent[-1].ticks)
    ticks = threading.Timer(TICK_DELAY_S, load, (broker, prefix, sent[-1].ticks))
    ticks.start()
    try:
        wait_for_decisions(running.program, broker, decisions - of_ticks, prefix)
        decided_at_s = time.monotonic()
        wait_for_decisions(running.program, broker, decisions, prefix)
        running.program.wait_for("windows to close", lambda: bool(running.totals()[..., 0].sum() >= units))
    finally:
        ticks.cancel()
    return decided_at_s


def drain(
    running: Running, broker: str, backlog: Backlog, earlier: list[Backlog], prefix: str = PREFIX
) -> dict[str, float]:
    """For a contestant that has finished the `earlier` ones. The CPU counts until the last window closes."""
    return _time(
        running.program,
        backlog.events,
        lambda: load(broker, prefix, backlog.batches),
        lambda: close_windows(running, broker, [*earlier, backlog], prefix),
        counts_trailing=False,
    )


def drain_calls(running: Running, broker: str, calls: Calls, batches: list[Batch]) -> dict[str, float]:
    """No window closes, so the clock stops at the last decision. The CPU counts until all is quiet."""
    return _time(
        running.program,
        len(calls.ts),
        lambda: load(broker, PREFIX, batches),
        lambda: wait_for_decisions(running.program, broker, calls.decisions_by_end),
        counts_trailing=True,
    )


def _time(
    program: Program,
    events: int,
    fill: Callable[[], None],
    finish: Callable[[], float | None],
    counts_trailing: bool,
) -> dict[str, float]:
    meter, load_start = program.meter, time.monotonic()
    with meter.frozen():
        fill()
        cpu_start, compiler_start, wall_start = (
            meter.cpu_seconds(),
            meter.compiler_seconds(),
            time.monotonic(),
        )
    decided_at_s = finish()
    cpu_end, compiler_end, wall_end = meter.cpu_seconds(), meter.compiler_seconds(), time.monotonic()
    meter.wait_until_quiet(at_least_s=COMMIT_INTERVAL_S)
    trailing_s = meter.cpu_seconds() - cpu_end
    if counts_trailing:
        cpu_end, compiler_end = cpu_end + trailing_s, meter.compiler_seconds()
    return {
        "events_per_cpu_second": round(events / (cpu_end - cpu_start)),
        "events_per_wall_second": round(events / (wall_end - wall_start)),
        "events_per_second_until_decided": round(events / ((decided_at_s or wall_end) - wall_start)),
        "peak_memory_mb": round(meter.peak_memory_bytes / 1e6),
        "events": events,
        "cpu_seconds": round(cpu_end - cpu_start, 2),
        "jit_share": round((compiler_end - compiler_start) / (cpu_end - cpu_start), 3),
        "trailing_cpu_seconds": round(trailing_s, 2),
        "frozen_seconds": round(wall_start - load_start, 2),
    }
