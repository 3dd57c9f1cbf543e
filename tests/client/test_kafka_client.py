import json
from contextlib import closing
from itertools import islice

import pytest
from kafka import KafkaAdminClient, KafkaConsumer, KafkaProducer

from stream_app.client import ArmstreamError, UnavailableError
from stream_app.client.kafka import DecisionReader, EventProducer
from stream_app.errors import FormatError
from tools.support.workers import eventually, new_prefix


@pytest.fixture
def prefix(kafka):
    prefix = new_prefix()
    layout = {"num_partitions": 2, "replication_factor": 1, "configs": {"max.message.bytes": "20000"}}
    topics = {f"{prefix}.{role}": layout for role in ("outcomes", "decisions")}
    with KafkaAdminClient(bootstrap_servers=kafka.address) as admin:
        admin.create_topics(topics)
        admin.wait_for_topics(list(topics))
    return prefix


@pytest.fixture
def publish(kafka, prefix):
    with closing(KafkaProducer(bootstrap_servers=kafka.address)) as producer:

        def publish(*ids, partition=0):
            for each in ids:
                decision = {"id": each, "experiment": "e", "unit": "u", "arm": "a", "reason": "new"}
                producer.send(f"{prefix}.decisions", json.dumps(decision).encode(), partition=partition)
            producer.flush()

        yield publish


def ids_until(reader, last):
    ids = []
    eventually(lambda: ids.extend(decision.id for decision in reader.poll(0.1)) or last in ids)
    return ids


def test_repeats_are_dropped_and_nothing_else_is(kafka, prefix, publish):
    publish(
        "0-9-0", "0-9-1", "2-0-0", "0-9-0", "0-9-1", "0-9-2", "0-9-10", "0-10-0", "0-9-10", "2-0-0", "2-1-0"
    )
    with DecisionReader(kafka.address, topic_prefix=prefix) as reader:
        assert ids_until(reader, "2-1-0") == ["0-9-0", "0-9-1", "2-0-0", "0-9-2", "0-9-10", "0-10-0", "2-1-0"]
        # After the topic grew, a shard's older decisions may be read later, from another partition.
        publish("0-3-0", partition=1)
        assert [decision.id for decision in islice(reader, 1)] == ["0-3-0"]


def test_a_group_resumes_after_its_commit_and_still_drops_repeats(kafka, prefix, publish):
    publish("0-1-0", "0-2-0")
    with DecisionReader(kafka.address, topic_prefix=prefix, group_id=prefix) as reader:
        assert ids_until(reader, "0-2-0") == ["0-1-0", "0-2-0"]
        reader.commit()
        publish("0-1-0", "0-2-0", "0-3-0")
        assert ids_until(reader, "0-3-0") == ["0-3-0"]
    publish("0-4-0")
    with DecisionReader(kafka.address, topic_prefix=prefix, group_id=prefix) as reader:
        assert ids_until(reader, "0-4-0") == ["0-3-0", "0-4-0"]


def test_leaving_the_loop_early_loses_nothing(kafka, prefix, publish):
    publish("0-1-0", "0-1-1", "0-1-2")
    with DecisionReader(kafka.address, topic_prefix=prefix, group_id=prefix) as reader:
        assert [next(iter(reader)).id for _ in range(2)] == ["0-1-0", "0-1-1"]
        reader.commit()
    with DecisionReader(kafka.address, topic_prefix=prefix, group_id=prefix) as reader:
        assert ids_until(reader, "0-1-2")[-1] == "0-1-2"


def test_latest_means_from_the_readers_creation(kafka, prefix, publish):
    publish("0-1-0")
    with DecisionReader(kafka.address, topic_prefix=prefix, auto_offset_reset="latest") as reader:
        publish("0-2-0")
        assert ids_until(reader, "0-2-0") == ["0-2-0"]


def test_a_foreign_record_is_an_error_that_skips_nothing(kafka, prefix, publish):
    publish("foreign", "0-2-0")
    with DecisionReader(kafka.address, topic_prefix=prefix) as reader:
        for _ in range(2):
            with pytest.raises(FormatError, match=r"offset 0 of .* is no decision"):
                ids_until(reader, "0-2-0")


def test_a_wrong_prefix_is_named(kafka):
    with pytest.raises(ArmstreamError, match=r"topic wrong\.decisions does not exist"):
        DecisionReader(kafka.address, topic_prefix="wrong")


def test_the_producer_gives_outcomes_ids_and_reports_what_was_lost(kafka, prefix):
    with EventProducer(kafka.address, topic_prefix=prefix) as producer:
        producer.track("u" * 30_000, "purchase")
        with pytest.raises(UnavailableError, match="did not acknowledge 1 of the events"):
            producer.flush()
        producer.track(0, "revenue", 2.5)
    consumer = KafkaConsumer(
        f"{prefix}.outcomes", bootstrap_servers=kafka.address, auto_offset_reset="earliest"
    )
    with closing(consumer):
        [[record]] = eventually(lambda: consumer.poll(100)).values()
    event = json.loads(record.value)
    assert event.pop("id")
    assert event == {"unit": 0, "metric": "revenue", "value": 2.5}
