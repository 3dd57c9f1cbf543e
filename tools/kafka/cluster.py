"""Three real Kafka nodes on loopback. Each is a broker and a controller."""

import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

from kafka import KafkaAdminClient
from kafka.errors import KafkaError

from tools.kafka.controller_proxy import ControllerProxy
from tools.kafka.local import LocalKafka
from tools.support.workers import eventually

NODE_IDS = 1, 2, 3
REPLICATED = {
    "offsets.topic.replication.factor": 3,
    "transaction.state.log.replication.factor": 3,
    "transaction.state.log.min.isr": 2,
}


class Cluster:
    """As a context manager it starts on entry and stops on exit. `properties` override the settings."""

    def __init__(self, properties):
        self.nodes, self._properties = {}, REPLICATED | properties

    def __enter__(self):
        with ExitStack() as running:
            with ExitStack() as held:  # so that no port is chosen twice
                for id_ in NODE_IDS:
                    self.nodes[id_] = node = running.push(LocalKafka(properties=self._properties))
                    running.callback(node.kill)  # the last ones would wait for a quorum to let them go
                    for address in node.addresses.values():
                        held.enter_context(socket.create_server(("127.0.0.1", int(address.split(":")[1]))))
                controllers = {id_: node.addresses["CONTROLLER"] for id_, node in self.nodes.items()}
                self._proxy = running.enter_context(ControllerProxy(controllers))
            proxied = self._proxy.addresses
            for id_, node in self.nodes.items():
                place = {
                    "node.id": id_,
                    "controller.quorum.voters": ",".join(f"{each}@{at}" for each, at in proxied.items()),
                    "advertised.listeners": f"PLAINTEXT://{node.address},CONTROLLER://{proxied[id_]}",
                }
                node.join(self.nodes[1], place)
            self.start()
            self._running = running.pop_all()
        return self

    def __exit__(self, *_):
        self._running.close()

    @property
    def brokers(self):
        return [node.address for node in self.nodes.values()]

    def start(self):
        """All nodes together, since none is ready until most are up."""
        with ThreadPoolExecutor(len(self.nodes)) as threads:
            list(threads.map(LocalKafka.start, self.nodes.values()))

    def admin(self):
        return KafkaAdminClient(bootstrap_servers=self.brokers)

    @contextmanager
    def cutting_off(self, id_):
        """From the other controllers. Clients and the other brokers still reach it."""
        self._proxy.cut_off = id_
        try:
            yield
        finally:
            self._proxy.cut_off = None

    def wait_until_whole(self):
        """Until every replica has caught up, and every node leads its share again."""

        def is_whole():
            time.sleep(0.25)  # a new client for each look, since one broker's view may be stale
            with suppress(KafkaError), self.admin() as admin:
                return all(
                    len(partition["isr_nodes"]) == len(partition["replica_nodes"])
                    and partition["leader_id"] == partition["replica_nodes"][0]
                    for topic in admin.describe_topics()
                    for partition in topic["partitions"]
                )

        eventually(is_whole, 180, "replicas to catch up")
