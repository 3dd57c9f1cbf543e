"""Carries shoppers to the workers, at a steady rate."""

import itertools
import secrets
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Protocol

from stream_app.client import Client, Decision, Outcome, UnavailableError
from stream_app.demo.shop import EXPERIMENT, Shop

if TYPE_CHECKING:
    from stream_app.runtime.kafka.settings import KafkaSettings

ROUND_S = 0.2
DECISION_WAIT_S = 3.0
KAFKA_TIMEOUT_S = 5.0


class Channel(Protocol):
    def decide(self, count: int) -> list[Decision]:
        """Expose new units, and return the decisions that have come."""

    def report(self, outcomes: list[Outcome]) -> None: ...


class _Units:
    """Names that no other run has, so that a deployment never takes them for returning units."""

    def __init__(self) -> None:
        self.prefix, self._numbers = f"demo-{secrets.token_hex(4)}-", itertools.count()

    def take(self, count: int) -> list[str]:
        return [f"{self.prefix}{number}" for number in itertools.islice(self._numbers, count)]


class HttpChannel:
    def __init__(self, client: Client) -> None:
        self._client, self._units = client, _Units()

    def decide(self, count: int) -> list[Decision]:
        return self._client.assign_many(EXPERIMENT, self._units.take(count))

    def report(self, outcomes: list[Outcome]) -> None:
        self._client.track_many(outcomes)


class KafkaChannel:
    def __init__(self, settings: "KafkaSettings", cleanup: ExitStack) -> None:
        from stream_app.client.kafka import DecisionReader, EventProducer

        topics, connection = settings.topics, settings.connection()
        self._units, self._awaited = _Units(), 0
        self._reader = cleanup.enter_context(
            DecisionReader(decisions_topic=topics.decisions, auto_offset_reset="latest", **connection)
        )
        self._producer = EventProducer(
            exposures_topic=topics.exposures, outcomes_topic=topics.outcomes, **connection
        )
        cleanup.callback(self._close_producer)

    def decide(self, count: int) -> list[Decision]:
        for unit in self._units.take(count):
            self._producer.expose(EXPERIMENT, unit)
        self._awaited += count
        self._producer.flush(KAFKA_TIMEOUT_S)
        decisions: list[Decision] = []
        deadline_s = time.monotonic() + DECISION_WAIT_S
        while len(decisions) < self._awaited and time.monotonic() < deadline_s:
            decisions += [
                each for each in self._reader.poll(ROUND_S) if each.unit.startswith(self._units.prefix)
            ]
        self._awaited -= len(decisions)
        return decisions

    def report(self, outcomes: list[Outcome]) -> None:
        for each in outcomes:
            self._producer.track(each.unit, each.metric, each.value, id=each.id, ts=each.ts)
        self._producer.flush(KAFKA_TIMEOUT_S)

    def _close_producer(self) -> None:
        with suppress(UnavailableError):  # only an interrupted round has anything unsent
            self._producer.close(1)


def rounds(shop: Shop, channels: Sequence[Channel], units_per_s: int) -> Iterator[None]:
    """Yields after each round. A slow round is never made up for, so a busy machine just sees fewer units."""
    for channel in itertools.cycle(channels):
        started_s = time.monotonic()
        channel.report(shop.visit(channel.decide(round(units_per_s * ROUND_S))))
        yield
        time.sleep(max(0, started_s + ROUND_S - time.monotonic()))
