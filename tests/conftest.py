"""Fixtures for the whole suite."""

import pytest

from tests.support.local_kafka import KafkaUnavailable, LocalKafka
from tests.support.programs import give_up


@pytest.fixture(scope="session")
def kafka():
    """A real broker that the whole run shares, so each test names its own topics and groups."""
    try:
        broker = LocalKafka()
    except KafkaUnavailable as error:
        give_up(str(error))
    with broker:
        yield broker
