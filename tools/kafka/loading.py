"""Writes records straight into a deployment's topics."""

import asyncio
from itertools import islice

from stream_app.runtime.kafka.wire.batches import batches_of
from stream_app.runtime.kafka.wire.connection import connect

RECORDS_A_WRITE = 20_000


def append(deployment, role, values, partition=0, key=None):
    topic, values = getattr(deployment.settings.topics, role), iter(values)

    async def write():
        async with connect(deployment.settings, [topic]) as connection:
            while some := [(key, value, []) for value in islice(values, RECORDS_A_WRITE)]:
                await connection.write({(topic, partition): batches_of(some)})

    asyncio.run(write())


def load_logs(deployment, logs):
    """All but the decisions."""
    for shard in range(logs.extent.shards):
        append(deployment, "shards", (entry.data for entry in logs.read("shard", shard)), shard)
    append(deployment, "tallies", (entry.data for entry in logs.read("tally")))
    for entry in logs.read("policies"):
        append(deployment, "policies", [entry.data], key=entry.label.encode())
