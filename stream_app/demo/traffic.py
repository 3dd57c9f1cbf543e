"""Carries shoppers to the workers, at a steady rate."""

import itertools
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING

from stream_app.client import Client, UnavailableError
from stream_app.demo.shop import EXPERIMENT, Shop

if TYPE_CHECKING:
    from stream_app.runtime.kafka.settings import KafkaSettings

ROUND_S = 0.2
DECISION_WAIT_S = 3.0
KAFKA_TIMEOUT_S = 5.0

# Exposes new units, and reports what the shop's shoppers do on seeing their arms.
Channel = Callable[[Shop, list[str]], None]


def over_http(client: Client) -> Channel:
    return lambda shop, units: client.track_many(shop.visit(client.assign_many(EXPERIMENT, units)))


class KafkaChannel:
    def __init__(self, settings: "KafkaSettings", cleanup: ExitStack) -> None:
        from stream_app.client.kafka import DecisionReader, EventProducer

        topics, connection = settings.topics, settings.connection()
        self._awaited: set[str] = set()
        self._reader = cleanup.enter_context(
            DecisionReader(decisions_topic=topics.decisions, auto_offset_reset="latest", **connection)
        )
        self._producer = EventProducer(
            exposures_topic=topics.exposures, outcomes_topic=topics.outcomes, **connection
        )
        cleanup.callback(self._close_producer)

    def __call__(self, shop: Shop, units: list[str]) -> None:
        for unit in units:
            self._producer.expose(EXPERIMENT, unit)
        self._awaited.update(units)
        self._producer.flush(KAFKA_TIMEOUT_S)
        deadline_s = time.monotonic() + DECISION_WAIT_S
        while self._awaited and time.monotonic() < deadline_s:
            decisions = [each for each in self._reader.poll(ROUND_S) if each.unit in self._awaited]
            self._awaited -= {each.unit for each in decisions}
            self._producer.track_many(shop.visit(decisions))
        self._producer.flush(KAFKA_TIMEOUT_S)

    def _close_producer(self) -> None:
        with suppress(UnavailableError):  # only an interrupted round has anything unsent
            self._producer.close(1)


def rounds(shop: Shop, channels: Sequence[Channel], units_per_s: int) -> Iterator[None]:
    """Yields after each round. A slow round is never made up for, so a busy machine just sees fewer units."""
    # Names that no other run has, so that a deployment never takes them for returning units.
    run = secrets.token_hex(4)
    units = (f"demo-{run}-{number}" for number in itertools.count())
    for channel in itertools.cycle(channels):
        started_s = time.monotonic()
        channel(shop, list(itertools.islice(units, round(units_per_s * ROUND_S))))
        yield
        time.sleep(max(0, started_s + ROUND_S - time.monotonic()))
