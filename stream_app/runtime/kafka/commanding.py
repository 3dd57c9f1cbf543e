"""Sends a command from inside a worker, and waits until it has taken effect."""

import asyncio

from stream_app.engine.learn import commands
from stream_app.engine.log.codec import pack
from stream_app.engine.log.records import Command
from stream_app.errors import ArmstreamError, UnavailableError
from stream_app.runtime.kafka.policies import Policies
from stream_app.runtime.kafka.settings import KafkaSettings
from stream_app.runtime.kafka.wire.batches import batches_of_values
from stream_app.runtime.kafka.wire.connection import connect
from stream_app.service.backend import UnconfirmedError

WRITE_TIMEOUT_S = 5.0
LEARN_TIMEOUT_S = 10.0


async def execute(command: Command, settings: KafkaSettings, policies: Policies) -> None:
    command.refusal = commands.refusal(command, policies.table)
    try:
        position = await _append(pack(command), settings)
        await _await_learn(position, policies)
    except UnavailableError:
        if command.refusal:  # which learn upholds, so there is no doubt of what becomes of it
            raise ArmstreamError(command.refusal) from None
        raise
    commands.has_taken_effect(position, policies.table)


async def _append(record: bytes, settings: KafkaSettings) -> int:
    """Never retried, since a repeat would be a second command."""
    partition, is_sent = (settings.topics.tallies, 0), False
    try:
        async with asyncio.timeout(WRITE_TIMEOUT_S), connect(settings, [partition[0]]) as connection:
            is_sent = True
            acknowledged = await connection.write({partition: batches_of_values([record])}, retry=False)
    except (ArmstreamError, TimeoutError) as error:
        cause = str(error) or "no answer"
        if is_sent:
            raise UnconfirmedError(f"Kafka did not acknowledge it ({cause})") from None
        raise UnavailableError(f"cannot reach Kafka ({cause})") from None
    return acknowledged[partition][0].offset


async def _await_learn(position: int, policies: Policies) -> None:
    try:
        await asyncio.wait_for(policies.reach_command(position), LEARN_TIMEOUT_S)
    except TimeoutError:
        raise UnconfirmedError(
            f"it is logged, but learn has not taken it up in {LEARN_TIMEOUT_S:g} s"
        ) from None
