"""The workers of one deployment on a cluster, and how to tell that they work."""

import time
from contextlib import suppress
from functools import partial
from pathlib import Path

from kafka import TopicPartition
from kafka.admin import ConfigResource, OffsetSpec

from tools.kafka.operating import FIRST_DEFINITION
from tools.kafka.traffic import CONFIG, SOURCE
from tools.support.workers import Worker, eventually, new_prefix

SHARDS, SESSION_TIMEOUT_S = 4, 6
START_TIMEOUT_S = 300
STAMPED = {"message.timestamp.type": "LogAppendTime"}
PROBE = """
[experiments.probe]
arms = ["a", "b"]
metrics = [{ name = "ping" }]
window = "100ms"
grace = "100ms"
"""
PROBES_A_WORKER = 10 * SHARDS  # so that every shard gets some


class Fleet:
    """As a context manager it starts two workers on entry, and kills those that are left on exit."""

    def __init__(self, cluster, folder, retention):
        self.cluster, self.prefix, self.workers = cluster, new_prefix(), []
        self.target = "--broker", ",".join(cluster.brokers), "--topic-prefix", self.prefix
        config = Path(folder, "experiments.toml")
        config.write_text(CONFIG + FIRST_DEFINITION + PROBE + SOURCE % self.prefix)
        self._arguments = [*self.target, "--config", config, "--shards", SHARDS]
        self._arguments += ["--session-timeout", SESSION_TIMEOUT_S]
        self._arguments += ["--retention", retention] if retention else []
        self._started, self._probes = [], 0

    def __enter__(self):
        with self.cluster.admin() as admin:
            layout = {"num_partitions": 3, "replication_factor": 3, "configs": STAMPED}
            admin.create_topics({self.topic("tracks"): layout}, wait_for_metadata=True)
        for _ in range(2):
            self.start_worker()
        return self

    def __exit__(self, error_type, *_):
        for worker in self._started:
            worker.kill()
        if error_type:
            for worker in self._started[-4:]:
                print(f"The worker on port {worker.port}:\n{worker.log()[-6_000:]}")

    def topic(self, role):
        return f"{self.prefix}.{role}"

    def start_worker(self):
        self._started.append(Worker(*self._arguments))
        self.workers.append(self._started[-1])

    def configure(self, roles, settings):
        with self.cluster.admin() as admin:
            admin.alter_configs([ConfigResource("topic", self.topic(role), settings) for role in roles])

    def offsets(self, roles, which=OffsetSpec.LATEST):
        with self.cluster.admin() as admin:
            partitions = [
                TopicPartition(topic["name"], partition["partition_index"])
                for topic in admin.describe_topics([self.topic(role) for role in roles])
                for partition in topic["partitions"]
            ]
            found = admin.list_partition_offsets(dict.fromkeys(partitions, which))
        return {partition: each.offset for partition, each in found.items()}

    def wait_for_results(self, timeout_s):
        """Until every worker is ready, takes outcomes, decides new units, and shows them all as closed.

        That takes every input's mark, every shard, learn and each worker's table. Returns the seconds,
        from when every worker's port is open.
        """
        for worker in self.workers:
            eventually(partial(_is_listening, worker), START_TIMEOUT_S, "a worker to open its port")
        started_s = time.monotonic()

        def wait(what, worker, condition):
            def holds():
                with suppress(OSError):
                    return worker.is_ready() and condition(worker)

            left_s = started_s + timeout_s - time.monotonic()
            eventually(holds, left_s, f"the worker on port {worker.port} to {what}: a stall")

        for worker in self.workers:
            wait("take outcomes", worker, self._takes_outcomes)
            self._probes += PROBES_A_WORKER
            wait("decide", worker, self._decides)
        for worker in self.workers:
            wait("show results", worker, self._shows_results)
        return time.monotonic() - started_s

    def _takes_outcomes(self, worker):
        """A worker writes them to each partition in turn."""
        outcome = {"unit": "nobody", "metric": "ping", "value": 0}
        return all(worker.request("/v1/outcomes", outcome)[0] == 202 for _ in range(SHARDS))

    def _decides(self, worker):
        units = range(self._probes - PROBES_A_WORKER, self._probes)
        code, decisions = worker.request("/v1/assign", [{"experiment": "probe", "unit": n} for n in units])
        return code == 200 and all("arm" in decision for decision in decisions)

    def _shows_results(self, worker):
        code, status = worker.request("/v1/experiments/probe")
        return code == 200 and status["closed"] == self._probes


def _is_listening(worker):
    with suppress(OSError):
        return worker.is_ready() or worker.request("/healthz")[0] == 200
