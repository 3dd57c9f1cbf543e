"""The demo proper: send shoppers to its own worker, and watch what that learns."""

import time
from collections.abc import Iterator
from contextlib import ExitStack

import msgspec

from stream_app.cli.demo_worker import OwnWorker
from stream_app.client import Client, UnavailableError
from stream_app.demo.shop import EXPERIMENT, Shop
from stream_app.demo.traffic import ROUND_S, KafkaChannel, over_http, rounds
from stream_app.model.status import Status

UNITS_PER_S = 3_000
TRAFFIC_S = 15.0
# After a slow start the traffic is cut short, so that it ends by this time if it can.
TRAFFIC_ENDS_BY_S = 35.0
MIN_TRAFFIC_S = 6.0
CLOSING_TIMEOUT_S = 12.0
REQUEST_TIMEOUT_S = 10.0


def watch(
    worker: OwnWorker, shop: Shop, seconds: float | None, cleanup: ExitStack
) -> Iterator[tuple[Status, str]]:
    """Statuses, each with what is going on, until every window has closed."""
    client = cleanup.enter_context(Client(worker.url, timeout=REQUEST_TIMEOUT_S))
    target = worker.target
    channel = KafkaChannel(target.kafka(), cleanup) if target.broker else over_http(client)
    if seconds is None:
        seconds = min(TRAFFIC_S, max(MIN_TRAFFIC_S, worker.started_s + TRAFFIC_ENDS_BY_S - time.monotonic()))

    def read_status() -> Status:
        return msgspec.convert(client.status(EXPERIMENT), Status)

    try:
        end_s = time.monotonic() + seconds
        for _ in rounds(shop, [channel], UNITS_PER_S):
            if (left_s := end_s - time.monotonic()) <= 0:
                break
            yield read_status(), f"{left_s:.0f} s of shoppers to come; the report page is at {worker.url}/"
        end_s = time.monotonic() + CLOSING_TIMEOUT_S
        while True:
            status = read_status()
            yield status, "Waiting for the last windows to close"
            if status.closed >= shop.shown.total() or time.monotonic() >= end_s:
                return
            time.sleep(ROUND_S)
    except UnavailableError:
        worker.check_alive()
        raise
