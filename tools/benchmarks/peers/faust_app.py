"""The job in Faust as its tutorial has it: Records, an agent for each topic, and a table write per event."""

import json
import sys
from typing import Any

import faust

from tools.benchmarks.peers.job import Job

settings = json.loads(sys.argv[1])
prefix = settings["prefix"]


class Exposure(faust.Record):
    experiment: str
    unit: str
    ts: int


class Outcome(faust.Record):
    unit: str
    metric: str
    value: float
    id: str
    ts: int


app = faust.App(
    prefix,
    broker=f"kafka://{settings['broker']}",
    store="memory://",
    datadir=settings["directory"],
    topic_partitions=settings["partitions"],
    broker_commit_interval=settings["commit_interval_s"],
    web_enabled=False,
)
exposures = app.topic(f"{prefix}.exposures", key_type=bytes, value_type=Exposure)
outcomes = app.topic(f"{prefix}.outcomes", key_type=bytes, value_type=Outcome)
decisions = app.topic(f"{prefix}.decisions")
totals = app.topic(f"{prefix}.totals")
state = app.Table("state")


class PartitionStore:
    """One partition's rows of the table."""

    def __init__(self, partition: int) -> None:
        self._prefix = f"{partition}/"

    def get(self, key: str) -> Any:
        return state.get(self._prefix + key)

    def set(self, key: str, value: Any) -> None:
        state[self._prefix + key] = value


shards = [
    (Job(settings, partition), PartitionStore(partition)) for partition in range(settings["partitions"])
]


async def close_windows(partition: int) -> None:
    job, store = shards[partition]
    if report := job.close(store):
        await totals.send(value=report, partition=partition)


@app.agent(exposures)
async def assign(stream: Any) -> None:
    async for event in stream.events():
        exposure, message = event.value, event.message
        job, store = shards[message.partition]
        arrival = round(message.timestamp * 1000)
        decision = job.expose(store, exposure.experiment, exposure.unit, exposure.ts, message.offset, arrival)
        await decisions.send(key=event.key, value=decision)
        await close_windows(message.partition)


@app.agent(outcomes)
async def attribute(stream: Any) -> None:
    async for event in stream.events():
        outcome, message = event.value, event.message
        job, store = shards[message.partition]
        arrival = round(message.timestamp * 1000)
        job.observe(store, outcome.unit, outcome.metric, outcome.value, outcome.id, outcome.ts, arrival)
        await close_windows(message.partition)


if __name__ == "__main__":
    sys.argv[1:] = ["worker"]
    app.main()
