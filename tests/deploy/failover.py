"""Takes nodes of a three-node cluster away from workers under load, then recounts everything.

python -m tests.deploy.failover [SCENARIO...]

Three brokers take too long to start for the test suite.
"""

import json
import logging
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
from tests.kafka.traffic import CAP_CENTS, CONFIG, EXPERIMENTS, GRACE_MS, WINDOW_MS, Traffic
from tests.kafka.verifier import Recount
from tests.support.local_kafka import LocalKafka
from tests.support.workers import Worker, armstream, eventually, new_prefix

EVENTS_PER_S, SHARDS = 1_000, 3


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

        eventually(has_caught_up, 240, "progress")

    @contextmanager
    def recovering_from(self, fault):
        print(fault, file=sys.stderr, flush=True)
        started_s = time.monotonic()
        yield
        self.wait_for_progress()
        self.recovery_s[fault] = round(time.monotonic() - started_s)

    def verify(self):
        self.traffic.finish()
        statuses = [
            self.workers[0].wait_status(name, closed=self.traffic.units[name]) for name in EXPERIMENTS
        ]
        assert [worker.stop() for worker in self.workers] == [0, 0]
        recount = Recount(self.brokers, self.prefix)
        assert recount.events == self.traffic.events, "the inputs must hold every acknowledged event"
        recount.check(statuses, WINDOW_MS, GRACE_MS, CAP_CENTS)
        replay = armstream("replay", *self.target)
        assert replay.returncode == 0, replay.stdout + replay.stderr
        return {"events": recount.events, "seconds_until_new_units_close": self.recovery_s}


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
        listed = armstream("experiment", "list", *deployment.target)
        assert (listed.returncode, listed.stderr) == (0, ""), listed.stderr
        node.start()
        wait_until_in_sync(node)
    return deployment.verify()


def freeze(nodes, cleanup):
    """A node that goes silent, as behind a cut cable, and later comes back."""
    deployment = Deployment(nodes, new_prefix(), cleanup)
    with deployment.recovering_from("node 1 frozen"):
        nodes[0].send_signal(signal.SIGSTOP)
    nodes[0].send_signal(signal.SIGCONT)
    wait_until_in_sync(nodes[0])
    return deployment.verify()


def lose_a_follower(nodes, cleanup):
    """Only the outcomes wait for the lost node, as on a cluster with more nodes than replicas."""
    prefix = new_prefix()
    with closing(Admin(KafkaSettings((nodes[0].address,), Topics.named(prefix)))) as own:
        own.create_missing_topics(SHARDS, replicas=2)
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
    nodes[2].start()
    return deployment.verify()


SCENARIOS = {scenario.__name__: scenario for scenario in (crash, freeze, lose_a_follower)}


def main(names):
    logging.disable()  # this program's own clients report every lost connection
    with LocalKafka.cluster(3) as nodes:
        for name in names or SCENARIOS:
            with ExitStack() as cleanup:
                print(json.dumps({name: SCENARIOS[name](nodes, cleanup)}), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
