"""The topics that a deployment creates, and those that it finds."""

import socket
from contextlib import closing

import pytest
from kafka import KafkaAdminClient

from stream_app.errors import ArmstreamError
from stream_app.runtime.kafka.admin import Admin
from stream_app.runtime.kafka.settings import KafkaSettings, Topics
from stream_app.runtime.kafka.topics import create_missing_topics
from stream_app.runtime.kafka.wire import probe
from tools.support.workers import new_prefix


@pytest.fixture
def admin(kafka):
    with closing(Admin(KafkaSettings((kafka.address,), Topics.named(new_prefix())))) as opened:
        yield opened


def make_by_hand(kafka, topic, configs):
    layout = {"num_partitions": 1, "replication_factor": 1, "configs": configs}
    with KafkaAdminClient(bootstrap_servers=kafka.address) as client:
        client.create_topics({topic: layout}, wait_for_metadata=True)


@pytest.mark.parametrize(
    ("role", "complaint"),
    [
        ("policies", "cleanup.policy=delete and must have compact"),
        ("shards", "message.timestamp.type=CreateTime and must have LogAppendTime"),
        ("tallies", r"max.message.bytes=\d+ and must have at least 8388608"),
    ],
)
def test_an_own_topic_with_the_brokers_defaults_is_refused(kafka, admin, role, complaint):
    make_by_hand(kafka, getattr(admin.settings.topics, role), {})
    with pytest.raises(ArmstreamError, match=f"{role} has {complaint}"):
        create_missing_topics(admin, shards=1)


@pytest.mark.parametrize(
    ("role", "policy"), [("exposures", "compact"), ("outcomes", "compact,delete"), ("decisions", "compact")]
)
def test_a_compacted_topic_of_events_is_refused_before_anything_is_made(kafka, admin, role, policy):
    make_by_hand(kafka, getattr(admin.settings.topics, role), {"cleanup.policy": policy})
    with pytest.raises(ArmstreamError, match=f"{role} is compacted, so it would"):
        create_missing_topics(admin, shards=1)
    assert admin.describe([admin.settings.topics.shards]) == {}


def test_a_log_that_expires_is_warned_of(kafka, admin, caplog):
    tallies = admin.settings.topics.tallies
    make_by_hand(kafka, tallies, {"max.message.bytes": "8388608", "retention.ms": "86400000"})
    create_missing_topics(admin, shards=1)
    (warning,) = [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]
    assert warning.startswith(f"topic {tallies} has retention.ms=86400000")


@pytest.mark.parametrize(
    ("outcomes", "days"), [({}, 7), ({"retention.ms": "-1"}, 7), ({"retention.ms": "86400000"}, 1)]
)
def test_dead_letters_expire_with_the_inputs(kafka, admin, outcomes, days):
    topics = admin.settings.topics
    make_by_hand(kafka, topics.outcomes, outcomes)
    create_missing_topics(admin, shards=1)
    (found,) = admin.configs([topics.dead_letters]).values()
    assert (found["cleanup.policy"], int(found["retention.ms"])) == ("delete", days * 86_400_000)


def test_dead_letters_that_outlast_the_inputs_are_warned_of(kafka, admin, caplog):
    letters = admin.settings.topics.dead_letters
    make_by_hand(kafka, letters, {"retention.ms": "-1"})
    create_missing_topics(admin, shards=1)
    (warning,) = [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]
    assert warning.startswith(f"topic {letters} has retention.ms=-1")
    assert warning.endswith("set its retention.ms to 604800000")


def test_more_replicas_than_brokers_are_refused_when_asked_for(admin):
    with pytest.raises(ArmstreamError, match="only 1 broker"):
        create_missing_topics(admin, replicas=3)
    assert admin.describe([admin.settings.topics.shards]) == {}


def test_a_silent_broker_is_given_up_on_or_passed_over(kafka, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        with closing(Admin(KafkaSettings((address, kafka.address)))) as connected:
            assert connected.describe([new_prefix()]) == {}
        monkeypatch.setattr(probe, "CONNECT_TIMEOUT_MS", 100)
        with pytest.raises(ArmstreamError, match=f"at {address}: no answer in"):
            Admin(KafkaSettings((address,)))
