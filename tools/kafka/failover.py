"""Takes nodes of a three-node cluster away from workers under load, then recounts everything.

python -m tools.kafka.failover [SCENARIO...]

Three brokers take too long to start for the test suite.
"""

import json
import logging
import re
import signal
import sys
import tempfile
import time
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from kafka import KafkaAdminClient, TopicPartition
from kafka.admin import ConfigResource

from stream_app.runtime.kafka.admin import Admin
from stream_app.runtime.kafka.settings import KafkaSettings, Topics
from stream_app.runtime.kafka.topics import create_missing_topics
from tools.kafka.local import LocalKafka
from tools.kafka.traffic import CAP_CENTS, CONFIG, EXPERIMENTS, GRACE_MS, WINDOW_MS, Traffic
from tools.kafka.verifier import Recount
from tools.support.workers import Worker, armstream, eventually, new_prefix

EVENTS_PER_S, SHARDS = 1_000, 3
PROBE = "a unit in no experiment"


class Deployment:
    """Two workers and their traffic."""

    def __init__(self, nodes, prefix, cleanup):
        self.nodes, self.prefix, self.recovery_s = nodes, prefix, {}
        self.brokers = [node.address for node in nodes]
        self.target = "--broker", ",".join(self.brokers), "--topic-prefix", prefix
        config = Path(cleanup.enter_context(tempfile.TemporaryDirectory()), "experiments.toml")
        config.write_text(CONFIG)
        self.workers = [Worker(*self.target, "--config", config, "--shards", SHARDS) for _ in range(2)]
        for worker in self.workers:
            cleanup.push(worker)
        for worker in self.workers:
            worker.wait_ready()
        self.traffic = Traffic(self.brokers, prefix, EVENTS_PER_S, seed=1)
        self.traffic.start()
        self.wait_for_progress()

    def wait_for_progress(self):
        """Until units that have yet to be sent are closed."""
        sent = self.traffic.units["steady"]

        def has_caught_up():
            assert not self.traffic.error, self.traffic.error
            if not all(worker.is_ready() for worker in self.workers):
                return False
            code, status = self.workers[0].request("/v1/experiments/steady")
            return code == 200 and status["closed"] > sent

        def counts():
            status = self.workers[0].status("steady")
            sent_now = self.traffic.units["steady"]
            return (
                f"unit {sent} to close: {sent_now} sent, {status['units']} drawn, {status['closed']} closed"
            )

        eventually(has_caught_up, 240, counts)

    @contextmanager
    def recovering_from(self, fault):
        """Until each worker takes outcomes for every partition again, and every shard's time moves."""
        print(fault, file=sys.stderr, flush=True)
        yield
        fault_s = time.time()

        def is_serving():
            outcome = {"unit": PROBE, "metric": "purchase", "value": 0, "ts": int(fault_s * 1000)}
            codes = (each.request("/v1/outcomes", outcome)[0] for each in self.workers for _ in range(SHARDS))
            if not all(code == 202 for code in codes):
                return False
            metrics = "".join(worker.request("/metrics")[1] for worker in self.workers)
            marks_s = re.findall(r"^armstream_watermark_timestamp_seconds\S* (\S+)", metrics, re.M)
            return len(marks_s) == SHARDS and min(map(float, marks_s)) > fault_s + 1

        eventually(is_serving, 400, "the workers to serve again")
        self.recovery_s[fault] = round(time.time() - fault_s)

    def verify(self):
        self.traffic.finish()
        statuses = [
            self.workers[0].wait_status(name, closed=self.traffic.units[name]) for name in EXPERIMENTS
        ]
        assert [worker.stop() for worker in self.workers] == [0, 0]
        recount = Recount(self.brokers, self.prefix)
        events = recount.events - len(recount.outcomes[PROBE])
        assert events == self.traffic.events, "the inputs must hold every acknowledged event"
        recount.check(statuses, WINDOW_MS, GRACE_MS, CAP_CENTS)
        replay = armstream("replay", *self.target)
        assert replay.returncode == 0, replay.stdout + replay.stderr
        return {"events": events, "seconds_to_recover": self.recovery_s}


def check_replication(broker, prefix):
    with KafkaAdminClient(bootstrap_servers=broker) as admin:
        names = [name for name in admin.list_topics() if name.startswith(prefix)]
        partitions = [each for topic in admin.describe_topics(names) for each in topic["partitions"]]
        configs = admin.describe_configs([ConfigResource("topic", name) for name in names])["topic"].values()
    assert len(names) == 9
    assert {len(partition["replica_nodes"]) for partition in partitions} == {3}
    assert {config["min.insync.replicas"]["value"] for config in configs} == {"2"}


def wait_until_in_sync(node):
    with KafkaAdminClient(bootstrap_servers=node.address) as admin:
        eventually(
            lambda: all(
                len(partition["isr_nodes"]) == len(partition["replica_nodes"])
                for topic in admin.describe_topics()
                for partition in topic["partitions"]
            ),
            what="replicas to catch up",
        )


def crash(nodes, cleanup):
    """Each node in turn, so that every leader, the group's coordinator and the controller are lost."""
    deployment = Deployment(nodes, new_prefix(), cleanup)
    check_replication(nodes[0].address, deployment.prefix)
    for id_, node in enumerate(nodes, 1):
        with deployment.recovering_from(f"node {id_} killed"):
            node.kill()
        deployment.wait_for_progress()
        listed = armstream("experiment", "list", *deployment.target)
        assert (listed.returncode, listed.stderr) == (0, ""), listed.stderr
        node.start()
        wait_until_in_sync(node)
    return deployment.verify()


def freeze(nodes, cleanup):
    """Each node in turn goes silent, as behind a cut cable, and comes back still believing that it leads."""
    deployment = Deployment(nodes, new_prefix(), cleanup)
    for id_, node in enumerate(nodes, 1):
        with deployment.recovering_from(f"node {id_} frozen"):
            node.send_signal(signal.SIGSTOP)
        node.send_signal(signal.SIGCONT)
        wait_until_in_sync(node)
        deployment.wait_for_progress()
    return deployment.verify()


def lose_a_follower(nodes, cleanup):
    """Only the outcomes wait for the lost node, as on a cluster with more nodes than replicas."""
    prefix = new_prefix()
    with closing(Admin(KafkaSettings((nodes[0].address,), Topics.named(prefix)))) as own:
        create_missing_topics(own, SHARDS, replicas=2)
    with KafkaAdminClient(bootstrap_servers=nodes[0].address) as admin:
        moves = {
            TopicPartition(topic["name"], partition["partition_index"]): (
                [1, 3] if topic["name"] == f"{prefix}.outcomes" else [1, 2]
            )
            for topic in admin.describe_topics()
            if topic["name"].startswith(prefix)
            for partition in topic["partitions"]
        }
        admin.alter_partition_reassignments(moves)
        eventually(lambda: not admin.list_partition_reassignments())
    deployment = Deployment(nodes, prefix, cleanup)
    with deployment.recovering_from("a follower of the outcomes killed"):
        nodes[2].kill()
    deployment.wait_for_progress()
    nodes[2].start()
    wait_until_in_sync(nodes[2])
    return deployment.verify()


def stop_without_kafka(nodes, cleanup):
    """SIGTERM when no broker answers, first by silence and then by refusal. This ends the cluster."""
    brokers = ",".join(node.address for node in nodes)
    workers = [
        Worker("--broker", brokers, "--topic-prefix", new_prefix(), "--log-format", "json") for _ in "ab"
    ]
    for worker in workers:
        cleanup.enter_context(worker)
    seconds = {}
    for worker, number in zip(workers, (signal.SIGSTOP, signal.SIGKILL), strict=True):
        for node in nodes:
            node.send_signal(number)
        assert worker.request("/v1/outcomes", {"unit": PROBE, "metric": "purchase"})[0] == 503
        started_s = time.monotonic()
        assert worker.stop() == 0
        seconds[number.name] = round(time.monotonic() - started_s)
        assert all("exception" not in json.loads(line) for line in worker.log().splitlines())
    return {"seconds_to_exit": seconds}


SCENARIOS = {scenario.__name__: scenario for scenario in (crash, lose_a_follower, freeze, stop_without_kafka)}


def main(names):
    logging.disable()  # this program's own clients report every lost connection
    with LocalKafka.cluster(3) as nodes:
        for name in names or SCENARIOS:
            with ExitStack() as cleanup:
                print(json.dumps({name: SCENARIOS[name](nodes, cleanup)}), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
