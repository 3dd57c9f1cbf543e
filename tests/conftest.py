"""Fixtures for the whole suite."""

import pytest

from tests.support.programs import give_up
from tools.kafka.local import KafkaUnavailable, LocalKafka


@pytest.fixture(scope="session")
def kafka():
    """A real broker that the whole run shares, so each test names its own topics and groups."""
    try:
        broker = LocalKafka()
    except KafkaUnavailable as error:
        give_up(str(error))
    with broker:
        yield broker
