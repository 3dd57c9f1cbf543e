"""Fixtures for the whole suite."""

import os

import pytest

from tests.support.local_kafka import KafkaUnavailable, LocalKafka


@pytest.fixture(scope="session")
def kafka():
    """A real broker that the whole run shares, so each test names its own topics and groups."""
    try:
        broker = LocalKafka()
    except KafkaUnavailable as error:
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up(str(error))
    with broker:
        yield broker
