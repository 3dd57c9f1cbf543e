"""What is sent is what the recount expects, at the rates and in the shape that the figures claim."""

import json
import tomllib
from collections import Counter
from datetime import datetime

import numpy as np
import pytest
from aiokafka.record.memory_records import MemoryRecords

from tools.benchmarks import steady
from tools.benchmarks.backlog import PARTITIONS, Shape
from tools.benchmarks.production import ProductionTraffic
from tools.benchmarks.steady import STEP_MS, Phase, SteadyTraffic

PHASES = [Phase(3000, 5, 2), Phase(500, 5, 4)]
CALL_PHASES = [Phase(5000, 1, 3)]


def opened(batches):
    for _, partition, records in batches:
        for record in MemoryRecords(records).next_batch():
            yield partition, record.key, record.value


def test_each_phase_is_measured_at_its_rate():
    steps = SteadyTraffic(PHASES, Shape(), seed=1).schedule.steps

    def rate(start_s, stop_s):
        sent = steps[1000 * start_s // STEP_MS : 1000 * stop_s // STEP_MS]
        return sum(len(list(opened(step))) for step in sent) / (stop_s - start_s)

    assert (rate(5, 7), rate(12, 16)) == pytest.approx((3000, 500), rel=0.05)


def test_an_event_is_sent_when_its_delay_starts_and_with_the_rest_of_its_unit():
    traffic = SteadyTraffic(PHASES, Shape(), seed=1)
    sent = [(step, *each) for step, batches in enumerate(traffic.schedule.steps) for each in opened(batches)]
    steps, partitions, keys, values = zip(*sent, strict=True)
    events = [json.loads(value) for value in values]
    due_s = traffic.schedule.due_s(np.array([event["ts"] for event in events]))
    assert due_s.tolist() == [step * STEP_MS / 1000 for step in steps]
    assert [event["unit"].encode() for event in events] == list(keys)
    assert len(set(zip(keys, partitions, strict=True))) == len(traffic.units)
    assert len(sent) == len(traffic.exposures.unit) - PARTITIONS + len(traffic.outcomes.unit)


@pytest.mark.parametrize("is_live", [False, True])
def test_the_calls_that_match_the_source_are_the_events_of_the_recount(is_live):
    traffic = ProductionTraffic(1000, steady.spread(CALL_PHASES, steady.events_of(CALL_PHASES)), seed=1)
    steps = traffic.as_schedule(CALL_PHASES).steps if is_live else [traffic.as_backlog(traffic.calls())]
    values = [value for step in steps for _, _, value in opened(step)]
    calls = [json.loads(value) for value in values]
    source = tomllib.loads(traffic.shape.sources_toml("any"))["sources"]["segment"]

    def mapped(rules):
        return Counter(
            (
                call["anonymousId"].encode(),
                round(1000 * datetime.fromisoformat(call["timestamp"]).timestamp()),
            )
            for rule in rules
            for call in calls
            if rule["where"].items() <= call.items()
        )

    def expected(events):
        return Counter((traffic.units[unit], ts) for unit, ts in zip(events.unit, events.ts, strict=True))

    preloaded = Counter((key, json.loads(value)["ts"]) for _, key, value in opened(traffic.preload))
    assert preloaded + mapped(source["exposures"]) == expected(traffic.exposures)
    assert mapped(source["outcomes"]) == expected(traffic.outcomes)
    matching = mapped(source["exposures"]).total() + mapped(source["outcomes"][:1]).total()
    assert (len(calls), preloaded.total()) == (20_000, 1000)
    assert (matching / len(calls), np.mean([len(value) for value in values])) == pytest.approx(
        (0.05, 1000), rel=0.15
    )
