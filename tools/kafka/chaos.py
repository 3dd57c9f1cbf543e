"""Abuses workers and their broker under load, then has the verifier recount everything.

python -m tools.kafka.chaos --faults 50 --events 5000000
"""

import argparse
import json
import random
import signal
import tempfile
import time
from collections import Counter
from pathlib import Path

from kafka import KafkaAdminClient, KafkaProducer, TopicPartition
from kafka.admin import ConfigResource, OffsetSpec

from tools.kafka.local import LocalKafka
from tools.kafka.traffic import CAP_CENTS, CONFIG, EXPERIMENTS, GRACE_MS, SOURCE, WINDOW_MS, Traffic
from tools.kafka.verifier import Recount, read_all
from tools.support.workers import Worker, armstream, eventually, new_prefix

SESSION_TIMEOUT_S = 6
MANY_WINDOWS_S = 3 * (WINDOW_MS + GRACE_MS) / 1000
BROKER_PROPERTIES = {"log.cleaner.backoff.ms": 500}


class Chaos:
    def __init__(self, kafka, folder, seed):
        self.kafka, self.prefix, self.rng = kafka, new_prefix(), random.Random(seed)
        config = Path(folder, "experiments.toml")
        config.write_text(CONFIG + SOURCE % self.prefix)
        with self.admin() as admin:
            layout = {"num_partitions": 3, "configs": {"message.timestamp.type": "LogAppendTime"}}
            admin.create_topics({f"{self.prefix}.tracks": layout}, wait_for_metadata=True)
        self.target = "--broker", kafka.address, "--topic-prefix", self.prefix
        self._arguments = (
            *self.target,
            "--config",
            config,
            "--shards",
            4,
            "--session-timeout",
            SESSION_TIMEOUT_S,
        )
        self.workers = []
        self.faults = [
            self.kill_a_worker,
            self.let_a_worker_join_and_one_leave,
            self.freeze_a_worker,
            self.restart_the_broker,
            self.add_partitions,
            self.restart_from_compacted_topics,
            self.hold_one_topic_back,
        ]

    def start_worker(self):
        self.workers.append(Worker(*self._arguments))

    def take_worker(self):
        return self.workers.pop(self.rng.randrange(len(self.workers)))

    def admin(self):
        return KafkaAdminClient(bootstrap_servers=self.kafka.address)

    def wait_for_progress(self):
        """Until every worker is ready, and windows close again."""
        for worker in self.workers:
            worker.wait_ready()
        before = self.workers[0].status("steady")["closed"]
        eventually(
            lambda: self.workers[0].status("steady")["closed"] > before,
            what=lambda: "progress:\n" + "\n".join(worker.log() for worker in self.workers),
        )

    def kill_a_worker(self):
        self.take_worker().kill()
        self.start_worker()

    def let_a_worker_join_and_one_leave(self):
        self.start_worker()
        self.wait_for_progress()
        leaving = self.take_worker()
        assert leaving.stop() == 0, leaving.log()

    def freeze_a_worker(self):
        frozen = self.take_worker()
        frozen.process.send_signal(signal.SIGSTOP)
        try:
            time.sleep(SESSION_TIMEOUT_S)
            self.wait_for_progress()
        finally:
            frozen.process.send_signal(signal.SIGCONT)
            self.workers.append(frozen)

    def restart_the_broker(self):
        self.rng.choice((self.kafka.stop, self.kafka.kill))()
        self.kafka.start()

    def add_partitions(self):
        topic = f"{self.prefix}.{self.rng.choice(('exposures', 'outcomes', 'tracks'))}"
        with self.admin() as admin:
            admin.create_partitions({topic: len(admin.describe_topics([topic])[0]["partitions"]) + 1})

    def restart_from_compacted_topics(self):
        topics = [f"{self.prefix}.policies", f"{self.prefix}.snapshots"]
        eager = {"segment.ms": "1000", "min.cleanable.dirty.ratio": "0.001", "delete.retention.ms": "100"}
        with self.admin() as admin:
            admin.alter_configs([ConfigResource("topic", topic, eager) for topic in topics])
            changelog = TopicPartition(topics[0], 0)
            written = admin.list_partition_offsets({changelog: OffsetSpec.LATEST})[changelog].offset

        def oldest_checkpoint():
            return next(r.offset for r in read_all(self.kafka.address, topics[0]) if r.key == b"/checkpoint")

        eventually(lambda: oldest_checkpoint() >= written, what="compaction")
        count = len(self.workers)
        while self.workers:
            self.take_worker().kill()
        for _ in range(count):
            self.start_worker()

    def hold_one_topic_back(self):
        """An open transaction hides all later records of a topic, while the other topic is read on."""
        topic = f"{self.prefix}.{self.rng.choice(('exposures', 'outcomes', 'tracks'))}"
        producer = KafkaProducer(bootstrap_servers=self.kafka.address, transactional_id=new_prefix())
        producer.init_transactions()
        producer.begin_transaction()
        for partition in producer.partitions_for(topic):
            producer.send(topic, b"not an event", partition=partition)
        producer.flush()
        time.sleep(MANY_WINDOWS_S)
        self.rng.choice((producer.commit_transaction, producer.abort_transaction))()
        producer.close()


def run(faults, events, events_per_s, seed):
    print(f"seed {seed}", flush=True)
    with LocalKafka(properties=BROKER_PROPERTIES) as kafka, tempfile.TemporaryDirectory() as folder:
        chaos, done, started = Chaos(kafka, folder, seed), Counter(), time.monotonic()
        traffic = Traffic(kafka.address, chaos.prefix, events_per_s, seed, with_source=True)
        try:
            for _ in range(2):
                chaos.start_worker()
            chaos.workers[0].wait_ready()
            traffic.start()
            chaos.wait_for_progress()
            upcoming = []
            while done.total() < faults or traffic.events < events:
                upcoming = upcoming or chaos.rng.sample(chaos.faults, len(chaos.faults))
                fault = upcoming.pop()
                print(
                    f"{time.monotonic() - started:5.0f} s {traffic.events:>10,} events  {fault.__name__}",
                    flush=True,
                )
                fault()
                done[fault.__name__] += 1
                chaos.wait_for_progress()
            traffic.finish()
            statuses = [
                chaos.workers[0].wait_status(name, closed=traffic.units[name]) for name in EXPERIMENTS
            ]
        finally:
            for worker in chaos.workers:
                worker.stop()
        recount = Recount(kafka.address, chaos.prefix, with_source=True)
        recount.check(statuses, WINDOW_MS, GRACE_MS, CAP_CENTS)
        replay = armstream("replay", *chaos.target, timeout=1200)
        assert replay.returncode == 0, replay.stdout + replay.stderr
    return {
        "faults": dict(done),
        "events": recount.events,
        "units": len(recount.first),
        "decisions": len(recount.lines),
        "repeated_decisions": recount.repeats,
        "dead_letters": len(recount.dead_letters),
        "epochs": sum(status["epoch"] for status in statuses),
        "seconds": round(time.monotonic() - started),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=50)
    parser.add_argument("--events", type=int, default=5_000_000)
    parser.add_argument("--events-per-s", type=int, default=12_000)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    print(json.dumps(run(**vars(parser.parse_args())), indent=1))
