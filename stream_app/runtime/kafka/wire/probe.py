"""Finds a broker that lets us in and can be believed, or says why there is none.

A broker that is cut from the controller goes on answering as the leader that it was, with logs that have
stopped. The controller takes it off the list that all the others give, as it does one that is silent.
"""

import asyncio
import errno
import os
import random
import socket
import ssl
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from aiokafka import AIOKafkaClient, errors
from aiokafka.conn import create_conn, get_ip_port_afi
from aiokafka.protocol.metadata import MetadataRequest

from stream_app.errors import UnavailableError
from stream_app.runtime.kafka.settings import KafkaSettings, Security
from stream_app.runtime.kafka.wire.login import NoTokenError, client_options

CONNECT_TIMEOUT_MS = 6_000
WITNESSES = 2
WITNESS_TIMEOUT_S = 2.0
# A socket of its own: a broker answers in order, and a write can wait long for a lost replica.
METADATA_SOCKET = "metadata"


class Answer(NamedTuple):
    sender: str
    brokers: list[str]


@dataclass
class Testimony:
    metadata: dict[int, Any] = field(default_factory=dict)  # by the broker that gave it

    def believed(self) -> Any | None:
        """The metadata of a broker that no other leaves out."""
        return next((each for broker, each in self.metadata.items() if all(self._votes(broker))), None)

    def vouches_for(self, broker: int) -> bool:
        votes = self._votes(broker)
        return bool(votes) and all(votes)

    def _votes(self, broker: int) -> list[bool]:
        return [
            any(number == broker for number, *_ in each.brokers)
            for witness, each in self.metadata.items()
            if witness != broker
        ]


async def ask_witnesses(client: AIOKafkaClient, topics: list[str] | None) -> Testimony:
    """One more than needed is asked, so that a silent one holds nothing up."""
    testimony, loop = Testimony(), asyncio.get_running_loop()
    request = MetadataRequest(topics, allow_auto_topic_creation=False)

    async def ask(broker: int) -> None:
        with suppress(errors.KafkaError):
            if (metadata := await client.send(broker, request, group=METADATA_SOCKET)).brokers:
                testimony.metadata[broker] = metadata

    known = [each.nodeId for each in client.cluster.brokers()]
    asking = [asyncio.create_task(ask(each)) for each in random.sample(known, min(len(known), WITNESSES + 1))]
    try:
        with suppress(TimeoutError):
            async with asyncio.timeout(None) as patience:
                for answered in asyncio.as_completed(asking):
                    await answered
                    if len(testimony.metadata) >= WITNESSES:
                        break
                    if testimony.metadata:
                        patience.reschedule(loop.time() + WITNESS_TIMEOUT_S)
    finally:
        for task in asking:
            task.cancel()
    return testimony


def address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


async def find_brokers(settings: KafkaSettings, known: Sequence[str] = ()) -> list[str]:
    """The cluster's brokers. The first has just answered, and the others still count it as one of them.

    The libraries' own bootstraps drop the reason for a refusal, and believe whoever answers.
    """
    given = ",".join(settings.brokers)
    try:
        answered, advertised = await _first_to_answer(settings, {*settings.brokers, *known})
    except UnavailableError as error:
        raise UnavailableError(f"cannot connect to Kafka at {given}: {error}") from None
    try:
        if advertised and answered not in advertised:
            answered, advertised = await _first_to_answer(settings, advertised)
    except UnavailableError as error:
        raise UnavailableError(
            f"Kafka at {given} sends clients on to {','.join(advertised)} (its advertised.listeners): {error}"
        ) from None
    answered, advertised = await _disowning(settings, answered, advertised) or (answered, advertised)
    return list(dict.fromkeys([answered, *advertised]))


async def _disowning(settings: KafkaSettings, broker: str, brokers: Sequence[str]) -> Answer | None:
    """The answer of another of `brokers`, if it leaves this one out."""
    others = [each for each in brokers if each != broker]
    asked = random.sample(others, min(len(others), WITNESSES))
    try:
        answer = await asyncio.wait_for(_first_to_answer(settings, asked), WITNESS_TIMEOUT_S)
    except (UnavailableError, TimeoutError):
        return None
    return answer if answer.brokers and broker not in answer.brokers else None


async def _first_to_answer(settings: KafkaSettings, brokers: Iterable[str]) -> Answer:
    causes = set()
    attempts = [asyncio.create_task(_ask_for_brokers(settings, broker)) for broker in brokers]
    try:
        for attempt in asyncio.as_completed(attempts):
            try:
                return await attempt
            except (OSError, errors.KafkaError) as error:
                causes.add(_cause(error, settings.security))
    finally:
        for task in attempts:
            task.cancel()
        await asyncio.gather(*attempts, return_exceptions=True)
    raise UnavailableError("; ".join(sorted(causes)))


async def _ask_for_brokers(settings: KafkaSettings, broker: str) -> Answer:
    host, port, _ = get_ip_port_afi(broker)
    async with asyncio.timeout(CONNECT_TIMEOUT_MS / 1000):
        connection = await create_conn(host, port, **client_options(settings))
        try:
            metadata = await connection.send(MetadataRequest([]))
        finally:
            connection.close()
    return Answer(broker, [address(host, port) for _, host, port, *_ in metadata.brokers])


def _cause(error: BaseException, security: Security) -> str:
    if isinstance(error, errors.KafkaConnectionError):
        error = error.__cause__ or error
    match error:
        case TimeoutError():
            return f"no answer in {CONNECT_TIMEOUT_MS // 1000} s"
        case ssl.SSLCertVerificationError() as refusal:
            return f"its certificate is not trusted ({refusal.verify_message.rstrip('.')}); see --tls-ca-file"
        case ssl.SSLError() as alert if "ALERT" in (alert.reason or ""):
            return f"it refused our side of TLS ({alert.reason}); see --tls-cert-file"
        case socket.gaierror() as lookup:
            return f"the host's name was not found ({lookup.strerror})"
        case OSError(errno=errno.ECONNREFUSED | errno.EHOSTUNREACH | errno.ENETUNREACH as number):
            return os.strerror(number).lower()
        case NoTokenError():
            return str(error.args[0])
        case errors.SaslAuthenticationFailed() if security.tokens:
            return "it refused the OAuth token; see --oauth-scope and --oauth-extensions"
        case errors.SaslAuthenticationFailed():
            return f"it refused the username or password ({security.sasl_mechanism})"
        case errors.UnsupportedSaslMechanismError():
            return f"it does not offer {security.sasl_mechanism}; see --sasl-mechanism"
        case errors.IllegalSaslStateError():
            return "it does not use SASL; see --security-protocol"
        case OSError() if str(error).startswith("Multiple exceptions"):  # one for each address of a name
            return "none of the host's addresses takes a connection"
    also = ", and does it trust the client's certificate (--tls-cert-file)" if security.uses_tls else ""
    return f"it closed the connection; is it a {security.protocol} listener (--security-protocol){also}?"
