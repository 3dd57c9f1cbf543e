"""The job in Quix Streams: one stateful step over both topics, with a changelog and at-least-once commits."""

import gc
import json
import sys
from typing import Any

import orjson
from quixstreams import Application, message_context
from quixstreams.state.memory import MemoryStore
from quixstreams.state.rocksdb import RocksDBStore

from tools.benchmarks.peers.job import Job

STORES = {"memory": MemoryStore, "rocksdb": RocksDBStore}


class PartitionStore:
    """A partition's transaction. The usual State is scoped to one key, so it cannot hold shared totals."""

    transaction: Any

    def get(self, key: str) -> Any:
        return self.transaction.get(key.encode(), b"")

    def set(self, key: str, value: Any) -> None:
        self.transaction.set(key.encode(), value, b"")


def main(settings: dict[str, Any]) -> None:
    prefix, tuning = settings["prefix"], settings["tuning"]
    app = Application(
        broker_address=settings["broker"],
        consumer_group=prefix,
        auto_offset_reset="earliest",
        commit_interval=settings["commit_interval_s"],
        state_dir=settings["directory"],
        loglevel="WARNING",
        consumer_extra_config={"fetch.queue.backoff.ms": 10},
        producer_extra_config={
            "acks": "all",
            "linger.ms": 100,
            "queue.buffering.max.messages": 1_000_000,
            "compression.type": tuning["compression.type"],
        },
    )
    exposures, outcomes, decisions, totals = (
        app.topic(f"{prefix}.{stream}") for stream in ("exposures", "outcomes", "decisions", "totals")
    )
    events = app.dataframe(exposures).concat(app.dataframe(outcomes))
    events.register_store(STORES[tuning["store"]])
    processing, stream_id = events.processing_context, events.stream_id
    # Publishing here spares each record the filter and to_topic steps. Checkpoints flush this producer.
    produce = events._producer.produce
    jobs = [Job(settings, partition) for partition in range(settings["partitions"])]
    store = PartitionStore()

    def process(event: dict[str, Any], key: bytes, arrival: int, _headers: object) -> None:
        context = message_context()
        job = jobs[context.partition]
        store.transaction = processing.checkpoint.get_store_transaction(stream_id, context.partition)
        unit, ts = event["unit"], event["ts"]
        if context.topic == exposures.name:
            decision = job.expose(store, event["experiment"], unit, ts, context.offset, arrival)
            produce(decisions.name, orjson.dumps(decision), key)
        else:
            job.observe(store, unit, event["metric"], event["value"], event["id"], ts, arrival)
        if report := job.close(store):
            produce(totals.name, orjson.dumps(report), partition=context.partition)

    events.update(process, metadata=True)
    gc.freeze()
    gc.set_threshold(100_000, 50, 100)
    app.run()


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
