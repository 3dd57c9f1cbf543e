"""What can go wrong with workers and brokers. Each fault yields when the workers must be able to recover,
and then mends what is still broken."""

import itertools
import signal
import time

from kafka import KafkaProducer, TopicPartition

from tools.kafka.cluster import NODE_IDS
from tools.kafka.traffic import TOPICS, WINDOW_MS
from tools.kafka.verifier import read_all
from tools.support.workers import armstream, eventually, new_prefix

WINDOW_S = WINDOW_MS / 1000


class Faults:
    def __init__(self, fleet, traffic, rng):
        self._fleet, self._cluster, self._traffic, self._rng = fleet, fleet.cluster, traffic, rng
        # In turn, so that every leader, the group's coordinator and the active controller are lost.
        self._victims = itertools.cycle(rng.sample(NODE_IDS, len(NODE_IDS)))

    def kill_a_worker(self):
        self._take_worker().kill()
        self._fleet.start_worker()
        yield

    def let_a_worker_join_and_one_leave(self):
        self._fleet.start_worker()
        yield
        self._stop_a_worker()

    def freeze_a_worker(self):
        frozen = self._take_worker()
        frozen.process.send_signal(signal.SIGSTOP)
        yield
        frozen.process.send_signal(signal.SIGCONT)
        self._fleet.workers.append(frozen)

    def kill_all_workers_for_two_windows(self):
        self._restart_all_workers(after_s=2 * WINDOW_S)
        yield

    def restart_from_compacted_topics(self):
        fleet = self._fleet
        eager = {"segment.ms": "1000", "min.cleanable.dirty.ratio": "0.001", "delete.retention.ms": "100"}
        fleet.configure(["policies", "snapshots"], eager)
        (written,) = fleet.offsets(["policies"]).values()

        def oldest_checkpoint():
            rows = read_all(self._cluster.brokers, fleet.topic("policies"))
            return next(row.offset for row in rows if row.key == b"/checkpoint")

        eventually(lambda: oldest_checkpoint() >= written, what="compaction")
        self._restart_all_workers(after_s=0)
        yield

    def add_a_partition(self):
        topic = self._fleet.topic(self._rng.choice(TOPICS))
        with self._cluster.admin() as admin:
            admin.create_partitions({topic: len(admin.describe_topics([topic])[0]["partitions"]) + 1})
        yield

    def hold_one_topic_back(self):
        """An open transaction hides all later records of a topic, while the others are read on."""
        topic = self._fleet.topic(self._rng.choice(TOPICS))
        producer = KafkaProducer(bootstrap_servers=self._cluster.brokers, transactional_id=new_prefix())
        producer.init_transactions()
        producer.begin_transaction()
        for partition in producer.partitions_for(topic):
            producer.send(topic, b"not an event", partition=partition)
        producer.flush()
        time.sleep(3 * WINDOW_S)
        self._rng.choice((producer.commit_transaction, producer.abort_transaction))()
        producer.close()
        yield

    def restart_a_broker(self):
        node = self._cluster.nodes[next(self._victims)]
        self._rng.choice((node.stop, node.kill, node.kill))()
        yield
        listed = armstream("experiment", "list", *self._fleet.target)
        assert (listed.returncode, listed.stderr) == (0, ""), listed.stderr
        node.start()

    def freeze_a_broker(self):
        """As behind a cut cable. It comes back still believing that it leads."""
        node = self._cluster.nodes[next(self._victims)]
        node.send_signal(signal.SIGSTOP)
        yield
        node.send_signal(signal.SIGCONT)

    def cut_a_broker_from_the_controller(self):
        """It goes on answering as a leader after it is replaced, and a worker starts meanwhile."""
        victim = next(self._victims)
        with self._cluster.cutting_off(victim):
            eventually(lambda: self._has_dropped(victim), what="the cluster to drop the broker")
            yield
            self._stop_a_worker()
            self._fleet.start_worker()
            yield

    def kill_a_follower_of_the_outcomes(self):
        """Only the outcomes wait for the lost node, as on a cluster with more nodes than replicas."""
        victim = next(self._victims)
        with self._cluster.admin() as admin:
            before = {
                TopicPartition(topic["name"], partition["partition_index"]): partition["replica_nodes"]
                for topic in admin.describe_topics()
                if topic["name"].startswith(self._fleet.prefix)
                for partition in topic["partitions"]
            }
        outcomes, others = self._fleet.topic("outcomes"), [each for each in NODE_IDS if each != victim]
        self._move_replicas({each: others + [victim] * (each.topic == outcomes) for each in before})
        self._cluster.nodes[victim].kill()
        yield
        self._cluster.nodes[victim].start()
        self._move_replicas(before)

    def freeze_all_brokers_and_stop_a_worker(self):
        self._traffic.is_paused = True  # what waited in a socket would be stamped at the thaw
        time.sleep(1)
        for node in self._cluster.nodes.values():
            node.send_signal(signal.SIGSTOP)
        self._stop_a_worker()
        for node in self._cluster.nodes.values():
            node.send_signal(signal.SIGCONT)
        self._fleet.start_worker()
        yield
        self._traffic.is_paused = False

    def kill_all_brokers_and_stop_a_worker(self):
        for node in self._cluster.nodes.values():
            node.kill()
        self._stop_a_worker()
        self._cluster.start()
        self._fleet.start_worker()
        yield

    def _take_worker(self):
        return self._fleet.workers.pop(self._rng.randrange(len(self._fleet.workers)))

    def _stop_a_worker(self):
        leaving = self._take_worker()
        assert leaving.stop() == 0, leaving.log()
        assert "Traceback" not in leaving.log(), leaving.log()

    def _restart_all_workers(self, after_s):
        count = len(self._fleet.workers)
        for _ in range(count):
            self._take_worker().kill()
        time.sleep(after_s)
        for _ in range(count):
            self._fleet.start_worker()

    def _has_dropped(self, victim):
        with self._cluster.admin() as admin:
            topics = admin.describe_topics([self._fleet.topic("shards")])
        return all(victim not in each["isr_nodes"] for each in topics[0]["partitions"])

    def _move_replicas(self, replicas):
        with self._cluster.admin() as admin:
            admin.alter_partition_reassignments(replicas)
            eventually(lambda: not admin.list_partition_reassignments(), what="replicas to move")
        self._cluster.wait_until_whole()


NAMES = [name for name in vars(Faults) if not name.startswith("_")]
