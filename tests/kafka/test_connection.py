import uvloop
from kafka import KafkaAdminClient

from stream_app.runtime.kafka.settings import KafkaSettings
from stream_app.runtime.kafka.wire.batches import batches_of_values
from stream_app.runtime.kafka.wire.connection import connect
from tools.support.workers import new_prefix


def test_a_write_just_after_a_reset_is_retried(kafka):
    topic = new_prefix()
    with KafkaAdminClient(bootstrap_servers=kafka.address) as admin:
        admin.create_topics({topic: {"num_partitions": 1}}, wait_for_metadata=True)

    async def write_twice():
        batches = {(topic, 0): batches_of_values([b"x"])}
        async with connect(KafkaSettings((kafka.address,)), [topic]) as connection:
            await connection.write(batches)
            # As a reset leaves it, until aiokafka's reader has had its turn.
            for each in connection._client._conns.values():
                each._writer.transport.abort()
                each.connected = lambda each=each: each._writer is not None
                each._read_task.remove_done_callback(each._on_read_task_error)
            return await connection.write(batches), connection.failures

    acknowledged, failures = uvloop.run(write_twice())
    assert (acknowledged[topic, 0][0].offset, failures > 0) == (1, True)
