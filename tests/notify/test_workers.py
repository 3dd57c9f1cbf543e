"""Notifications from real workers, through a crash, a restart and a handover."""

import json
from contextlib import ExitStack

import pytest
from jsonschema import validate
from standardwebhooks import Webhook as Oracle

from stream_app.cli.options import Target
from stream_app.engine.log.records import Restart
from stream_app.runtime.clock import wall_ms
from tools.kafka.local import REPO
from tools.support.receiver import PATH, SECRET, Receiver
from tools.support.workers import Worker, eventually, new_prefix

CONFIG = """
[experiments.shop]
arms = ["control", "green"]
metrics = [{ name = "purchase" }, { name = "error", better = "lower", window = "1s", guardrail = 0.25 }]
window = "7d"
grace = "1s"
"""
SCHEMA = json.loads((REPO / "schemas/notification.schema.json").read_text())


def break_green(worker):
    decisions = worker.request("/v1/assign", [{"experiment": "shop", "unit": n} for n in range(600)])[1]
    outcomes = [{"unit": each["unit"], "metric": "error"} for each in decisions if each["arm"] == "green"]
    worker.request("/v1/outcomes", outcomes)


def delivered(worker, sink, count):
    series = f'armstream_notifications_total{{fate="delivered",sink="{sink}"}} {count}.0'
    return series in worker.request("/metrics")[1]


def in_topic(where):
    with where.open() as deployment:
        partition = f"{where.topic_prefix}.notifications", 0
        return list(deployment.read(partition, deployment.admin.offset_ranges([partition])[partition]))


@pytest.mark.parametrize("runtime", ["embedded", "kafka"])
def test_news_outlasts_a_crash_and_is_not_repeated_by_a_restart(runtime, tmp_path, request):
    config, prefix = tmp_path / "experiments.toml", new_prefix()
    config.write_text(CONFIG)
    target = "--data-dir", tmp_path / "data"
    where = Target(data_dir=target[1])
    if runtime == "kafka":
        target = "--broker", request.getfixturevalue("kafka").address, "--topic-prefix", prefix
        where = Target(target[1], topic_prefix=prefix)
    options = *target, "--config", config, "--shards", 1, "--session-timeout", 6, "--log-level", "debug"

    with Receiver("hang") as receiver, ExitStack() as running:
        with Worker(*options, env=receiver.env) as crashed:
            break_green(crashed)
            eventually(lambda: receiver.posts)
            assert crashed.request("/v1/assign", {"experiment": "shop", "unit": "late"})[0] == 200
            crashed.kill()
        receiver.answer = 204
        stopped = running.enter_context(Worker(*options, env=receiver.env))
        eventually(lambda: delivered(stopped, "webhook", 2))
        if runtime == "embedded":  # on Kafka it hands over
            stopped.stop()
        last = running.enter_context(Worker(*options, env=receiver.env))
        stopped.stop()
        with where.open() as deployment:
            deployment.execute(Restart(wall_ms(), "shop"))
        eventually(lambda: delivered(last, "webhook", 1))
        if runtime == "kafka":
            eventually(lambda: delivered(last, "topic", 1))
        seen = crashed.log() + stopped.log() + last.log() + last.request("/metrics")[1]

    guardrail, verdict, restart = told = receiver.accepted()
    assert receiver.posts[0].record == guardrail
    assert (guardrail["type"], guardrail["guardrail"]["arm"]) == ("guardrail_fired", "green")
    assert (verdict["verdict"]["kind"], verdict["verdict"]["arm"]) == ("trade_off", "green")
    assert (restart["run"], restart["previous"]) == (2, {"kind": "trade_off", "arm": "green", "run": 1})
    for post in receiver.posts:
        validate(Oracle(SECRET).verify(post.body, post.headers), SCHEMA)
    assert not any(hidden in seen for hidden in (PATH, SECRET.removeprefix("whsec_"), "Traceback"))
    if runtime == "kafka":
        records = in_topic(where)
        assert {record.key for record in records} == {b"shop"}
        assert list(map(json.loads, dict.fromkeys(record.value for record in records))) == told
