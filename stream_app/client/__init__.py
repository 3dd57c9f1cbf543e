"""Clients for applications. The Kafka ones are in `stream_app.client.kafka`, so HTTP needs no Kafka."""

from stream_app.client.events import Decision, Outcome
from stream_app.client.http import Client, RefusedError
from stream_app.client.layers import layer_point
from stream_app.errors import ArmstreamError, UnavailableError

__all__ = [
    "ArmstreamError",
    "Client",
    "Decision",
    "Outcome",
    "RefusedError",
    "UnavailableError",
    "layer_point",
]
