"""A real worker's downtime, and producers' wrong clocks, cost no conversion."""

import signal
import time

import pytest

from stream_app.runtime.clock import wall_ms
from tests.kafka.test_worker import Cluster, exposure
from tools.kafka.local import LocalKafka
from tools.support.workers import Worker, armstream, eventually

WINDOW_S, DOWN_S = 8, 12
CONFIG = f"""
[experiments.shop]
arms = ["a", "b"]
metrics = [{{ name = "purchase" }}]
window = "{WINDOW_S}s"
grace = "1s"
"""


@pytest.fixture
def cluster(kafka, tmp_path):
    cluster = Cluster(kafka, tmp_path)
    cluster.config.write_text(CONFIG)
    yield cluster
    cluster.admin.close()


def purchases(units, **more):
    return [{"unit": unit, "metric": "purchase", **more} for unit in units]


def conversions(worker, units):
    return sum(arm["totals"]["purchase"] for arm in worker.wait_status("shop", closed=units)["arms"])


def test_exposures_that_queue_while_the_worker_is_down_get_their_whole_window(cluster):
    def buy_after_the_decision(units):
        eventually(lambda: {decision["unit"] for decision in cluster.decisions()} >= set(map(str, units)))
        cluster.send("outcomes", purchases(units))

    with cluster.worker() as worker:
        cluster.send("exposures", map(exposure, range(1_010)))
        buy_after_the_decision(range(1_000))
    cluster.send("exposures", map(exposure, range(2_000, 3_010)))
    time.sleep(DOWN_S)
    cluster.send("outcomes", purchases([*range(1_000, 1_010), *range(3_000, 3_010)]))  # these are truly late
    with cluster.worker() as worker:
        buy_after_the_decision(range(2_000, 3_000))
        assert conversions(worker, 2_020) == 2_000
    replay = armstream("replay", *cluster.target)
    assert replay.returncode == 0, replay.stdout + replay.stderr


@pytest.mark.parametrize("fault", ["down", "frozen"])
@pytest.mark.parametrize("runtime", ["kafka", "embedded"])
def test_outcomes_that_are_retried_after_an_outage_count(request, tmp_path, runtime, fault):
    if runtime == "kafka":
        target = request.getfixturevalue("cluster").target
        more = "--session-timeout", 30
    else:
        target, more = ("--data-dir", tmp_path / "data"), ()
    (tmp_path / "shop.toml").write_text(CONFIG)
    arguments = *target, *more, "--config", tmp_path / "shop.toml", "--shards", 2

    def retry(worker):
        happened, too_late = ({"ts": exposed_ms + ms} for ms in (1_000, DOWN_S * 1_000))
        events = purchases(range(100)) + purchases(range(100, 200), **happened)
        events += purchases(range(200, 300), **too_late)
        eventually(lambda: worker.request("/v1/outcomes", events)[0] == 202)
        assert conversions(worker, 300) == 200

    with Worker(*arguments) as worker:
        exposed_ms = wall_ms()
        assert worker.request("/v1/assign", [exposure(unit, ts=exposed_ms) for unit in range(300)])[0] == 200
        # On Kafka, decisions that were not yet confirmed would count as late, and so would excuse more.
        worker.wait_status("shop", units=300)
        ending = signal.SIGTERM if runtime == "kafka" else signal.SIGKILL
        worker.process.send_signal(ending if fault == "down" else signal.SIGSTOP)
        time.sleep(DOWN_S)
        if fault == "frozen":
            worker.process.send_signal(signal.SIGCONT)
            retry(worker)
    if fault == "down":
        with Worker(*arguments) as worker:
            retry(worker)
    replay = armstream("replay", *target)
    assert replay.returncode == 0, replay.stdout + replay.stderr


def test_outcomes_that_a_quiet_worker_refused_while_kafka_was_down_count(tmp_path):
    (tmp_path / "shop.toml").write_text(CONFIG)
    with (
        LocalKafka() as own,
        Worker("--broker", own.address, "--config", tmp_path / "shop.toml", "--shards", 2) as worker,
    ):
        assert worker.request("/v1/assign", list(map(exposure, range(100))))[0] == 200
        worker.wait_status("shop", units=100)
        time.sleep(1.5)  # until its decisions are confirmed
        own.kill()
        time.sleep(DOWN_S)
        own.start()
        eventually(lambda: worker.request("/v1/outcomes", purchases(range(100), id=1))[0] == 202)
        assert conversions(worker, 100) == 100


def test_an_outcome_with_no_ts_gets_its_arrival_whatever_its_producers_clock_says(cluster):
    errors_ms = -600_000, -3_000, 3_000, 600_000

    def expose(first):
        units = range(first, first + len(errors_ms))
        assert worker.request("/v1/assign", list(map(exposure, units)))[0] == 200
        return units

    def buy(units):
        stamps = [{"timestamp_ms": wall_ms() + error_ms} for error_ms in errors_ms]
        cluster.send("outcomes", zip(purchases(units), stamps, strict=True))

    cluster.create("outcomes", 1, **{"message.timestamp.after.max.ms": 3_600_000})
    with cluster.worker() as worker:
        buy(expose(0))
        assert conversions(worker, 4) == 4
        units = expose(10)
    buy(units)
    time.sleep(DOWN_S)
    with cluster.worker() as worker:
        assert conversions(worker, 8) == 8
