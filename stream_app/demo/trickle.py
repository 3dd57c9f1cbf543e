"""Gentle traffic for workers that are already running, such as those behind a dashboard."""

import math
import sys
import time
from contextlib import ExitStack
from typing import TYPE_CHECKING

from stream_app.client import ArmstreamError, Client, RefusedError, UnavailableError
from stream_app.demo.shop import EXPERIMENT, MEANS, PURCHASE_RATES, Shop
from stream_app.demo.traffic import Channel, KafkaChannel, over_http, rounds

if TYPE_CHECKING:
    from stream_app.runtime.kafka.settings import KafkaSettings

UNITS_PER_S = 50
DEFAULT_SECONDS = 30.0
REQUEST_TIMEOUT_S = 5.0
LINE_INTERVAL_S = 30
RETRY_PAUSE_S = 1


def run(
    url: str, token: str | None, kafka: "KafkaSettings | None", shop: Shop, seconds: float, cleanup: ExitStack
) -> None:
    """Outlasts workers that start late or restart. With a broker, every other round goes through Kafka."""
    client = cleanup.enter_context(Client(url, token=token, timeout=REQUEST_TIMEOUT_S))
    end_s, next_line_s = time.monotonic() + (seconds or math.inf), 0.0
    channels: list[Channel] = []
    while True:
        try:
            if not channels:
                _check_experiment(client)
                channels = [over_http(client), *([KafkaChannel(kafka, cleanup)] if kafka else [])]
            for _ in rounds(shop, channels, UNITS_PER_S):
                if time.monotonic() >= end_s:
                    return
                if time.monotonic() >= next_line_s:
                    next_line_s = time.monotonic() + LINE_INTERVAL_S
                    print(f"{shop.shown.total():,} shoppers so far", file=sys.stderr, flush=True)
        except UnavailableError as error:
            if time.monotonic() >= end_s:
                raise
            print(f"{error}; trying again", file=sys.stderr, flush=True)
            time.sleep(RETRY_PAUSE_S)


def _check_experiment(client: Client) -> None:
    """Made-up shoppers must not land in a real experiment that has the same name."""
    advice = "--url needs workers that run examples/experiments.toml"
    try:
        arms = client.status(EXPERIMENT)["arms"]
    except RefusedError as error:
        raise ArmstreamError(f"{error}; {'see --token' if error.status == 401 else advice}") from None
    if [arm["arm"] for arm in arms] != list(PURCHASE_RATES) or list(arms[0]["totals"]) != list(MEANS):
        raise ArmstreamError(f"experiment {EXPERIMENT!r} there has other arms or metrics; {advice}")
