"""Reads topics from their first record while they are written, since retention will cut them."""

import threading

from kafka import KafkaConsumer, TopicPartition

from tools.support.workers import eventually

# Short, so that a silent broker is left as soon as it has been replaced.
IMPATIENT = {
    "request_timeout_ms": 2_000,
    "metadata_max_age_ms": 1_000,
    "reconnect_backoff_max_ms": 500,
}


class Follower(threading.Thread):
    """Calls `visit` on every committed record. One that is cut before it is read is an error."""

    def __init__(self, brokers, topics, visit):
        super().__init__(daemon=True)
        self.error = None
        self._brokers, self._topics, self._visit = brokers, topics, visit
        self._positions, self._closing = {}, threading.Event()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self._closing.set()
        self.join()

    def reach(self, ends):
        def has_reached():
            if self.error:
                raise self.error
            return all(self._positions.get(partition, 0) >= end for partition, end in ends.items())

        eventually(has_reached, what=lambda: f"the follower to get from {self._positions} to {ends}")

    def run(self):
        try:
            with KafkaConsumer(
                bootstrap_servers=self._brokers,
                isolation_level="read_committed",
                auto_offset_reset="none",
                fetch_max_wait_ms=100,
                max_poll_records=5_000,
                **IMPATIENT,
            ) as consumer:
                while not self._closing.is_set():
                    self._step(consumer)
        except Exception as error:
            self.error = error

    def _step(self, consumer):
        known = [
            TopicPartition(topic, number)
            for topic in self._topics
            for number in consumer.partitions_for_topic(topic) or ()
        ]
        if new := [partition for partition in known if partition not in self._positions]:
            self._positions |= dict.fromkeys(new, 0)
            consumer.assign(list(self._positions))
            for partition, position in self._positions.items():
                consumer.seek(partition, position)
        for records in consumer.poll(timeout_ms=100).values():
            for record in records:
                self._visit(record)
        for partition, position in self._positions.items():
            self._positions[partition] = consumer.position(partition, timeout_ms=0) or position
