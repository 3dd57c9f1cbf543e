"""Unusual forms through real workers: by HTTP, OpenFeature, topics, sources and both clients."""

import codecs
import json
from contextlib import closing
from datetime import UTC, datetime
from decimal import Decimal

import numpy as np
import pytest
from kafka import KafkaAdminClient, KafkaProducer

from stream_app.client import Client, RefusedError
from stream_app.client.kafka import EventProducer
from tests.support.forms import AT_MS, CONFIG, IDS, MISNAMED, TIMES, VALUES, WRONG
from tools.support.workers import Worker, armstream, eventually, new_prefix

FLAGS = "/ofrep/v1/evaluate/flags"
EXTERNAL = """
[experiments.banner]
arms = ["off", "on"]
metrics = [{ name = "click" }]
window = "1h"
policy = "external"
"""
UNITS = [unit for _, unit in IDS]
PAID = {"unit": 42, "metric": "revenue", "value": 1, "ts": AT_MS}
SOUND = [
    *(PAID | {"unit": form} for form, _ in IDS),
    *(PAID | {"ts": form} for form, _ in TIMES),
    *(PAID | {"value": form} for form, _ in VALUES),
    *(2 * [PAID | {"id": "undefined"}]),
    *(
        PAID | {"unit": unit, "metric": "purchase", "value": value}
        for unit, value in zip(UNITS, (None, True, False), strict=False)
    ),
]
REVENUE = len(IDS) + len(TIMES) + sum(value for _, value in VALUES) + 2
REFUSED = [
    *((PAID | {field: form}, field, words) for field, form, words in WRONG),
    *(({"unit": 42} | keys, field, repr(key)) for keys, field, key in MISNAMED),
]


def as_record(event):
    fields = {"event": event["metric"], "user": event["unit"], "total": event["value"]}
    return fields | {"at": event["ts"], "message": event.get("id", "")}


def marked(body):
    return codecs.BOM_UTF8 + json.dumps(body).encode()


def enrol(worker):
    exposures = [{"experiment": "checkout", "unit": unit, "ts": AT_MS} for unit in UNITS]
    assert worker.request("/v1/assign", marked(exposures))[0] == 200


def wait_for_totals(worker, **totals):
    def so_far():
        arms = worker.status("checkout")["arms"]
        return {metric: sum(arm["so_far"][metric] for arm in arms) for metric in totals}

    eventually(lambda: so_far() == pytest.approx(totals), what=lambda: f"{totals}, not {so_far()}")


@pytest.fixture
def alone(tmp_path):
    (tmp_path / "experiments.toml").write_text(CONFIG)
    with Worker("--data-dir", tmp_path / "data", "--config", tmp_path / "experiments.toml") as worker:
        yield worker


def test_over_http_each_is_read_as_meant_or_refused_with_its_cause(alone):
    enrol(alone)
    for event, field, words in REFUSED:
        code, refusal = alone.request("/v1/outcomes", event)
        assert (code, refusal["field"], words in refusal["cause"]) == (400, field, True)
    assert alone.request("/v1/outcomes", marked(SOUND))[0] == 202
    zoneless = as_record(PAID | {"ts": "2027-01-02 11:53:00"})
    assert alone.request("/v1/sources/web", marked([*map(as_record, SOUND), zoneless]))[0] == 202
    wait_for_totals(alone, purchase=2, revenue=2 * REVENUE + 1)

    exposures = [{"experiment": "checkout", "unit": 42.0, "ts": form} for form, _ in TIMES]
    decisions = alone.request("/v1/assign", exposures)[1]
    assert [(each["reason"], each["ts"]) for each in decisions] == [("sticky", at_ms) for _, at_ms in TIMES]
    flag = alone.request(f"{FLAGS}/checkout", marked({"context": {"targetingKey": 42.0}}))[1]
    assert flag["metadata"]["reason"] == "sticky"
    code, failure = alone.request(f"{FLAGS}/checkout", {"context": {"targetingKey": "undefined"}})
    assert (code, failure["errorCode"]) == (400, "INVALID_CONTEXT")
    assert failure["errorDetails"].startswith("targetingKey: 'undefined' stands for a missing id")


def test_the_http_client_takes_pythons_forms(alone):
    at = datetime.fromtimestamp(AT_MS / 1000, UTC)
    with Client(alone.url, timeout=60) as client:
        decisions = client.assign_many("checkout", [42, 42.0, b"42", Decimal("42.0")], ts=at)
        assert [each.reason for each in decisions] == ["new", "sticky", "sticky", "sticky"]
        client.track(np.float64(42), "purchase", None, ts=np.datetime64(AT_MS, "ms"))
        for id_ in (float("nan"), "undefined", "undefined"):
            client.track(42, "revenue", "19.99", id=id_, ts=at, experiment="checkout")
        for mistake, words in [
            (lambda: client.track(42, "revenue", None), "is a sum"),
            (lambda: client.track(42, "revenue", "19,99"), "comma"),
            (lambda: client.track(42, "revenue", ts=at.replace(tzinfo=None)), "has no zone"),
            (lambda: client.track(42, "revenue", ts=float("nan")), "ts: 'NaN'"),
            (lambda: client.track(42, "revenue", experiment="absent"), "no experiment 'absent'"),
            (lambda: client.assign("checkout", str(None)), "'None' stands for a missing id"),
            (lambda: client.assign("checkout", 7, arm="green"), "cannot bring its own"),
        ]:
            with pytest.raises(RefusedError, match=words):
                mistake()
    wait_for_totals(alone, purchase=1, revenue=3 * 19.99)


def test_the_client_brings_an_external_experiments_arm_and_openfeature_says_that_it_cannot(tmp_path):
    (tmp_path / "experiments.toml").write_text(EXTERNAL)
    context = {"context": {"targetingKey": "u"}}
    with Worker("--data-dir", tmp_path / "data", "--config", tmp_path / "experiments.toml") as worker:
        code, failure = worker.request(f"{FLAGS}/banner", context)
        assert worker.request(FLAGS, context)[1] == {"flags": [failure]}
        with Client(worker.url, timeout=60) as client:
            one = client.assign("banner", 0, arm="on", propensity=0.2)
            many = client.assign_many("banner", [1, 2], arms=["off", "on"], propensities=0.5)
    assert [(each.arm, each.propensity) for each in [one, *many]] == [("on", 0.2), ("off", 0.5), ("on", 0.5)]
    assert (code, failure["errorCode"]) == (400, "GENERAL")
    assert "another system chooses its arms" in failure["errorDetails"]


def test_on_kafka_each_is_read_as_meant_or_is_a_dead_letter_with_its_cause(kafka, tmp_path):
    prefix = new_prefix()
    target, topic = ("--broker", kafka.address, "--topic-prefix", prefix), f"web-{prefix}"
    with KafkaAdminClient(bootstrap_servers=kafka.address) as admin:
        admin.create_topics({topic: {"num_partitions": 1}}, wait_for_metadata=True)
    config = tmp_path / "experiments.toml"
    config.write_text(CONFIG.replace("[sources.web]", f'[sources.web]\ntopic = "{topic}"') + EXTERNAL)

    def all_letters():
        letters = json.loads(armstream("dead-letters", *target, "--json").stdout)
        return len(letters) == len(REFUSED) + 1 and sorted(letters, key=lambda each: each["source"]["topic"])

    with (
        Worker(*target, "--shards", 1, "--config", config) as worker,
        closing(KafkaProducer(bootstrap_servers=kafka.address)) as producer,
        EventProducer(kafka.address, topic_prefix=prefix) as events,
    ):
        enrol(worker)
        for event in [*SOUND, *(event for event, _, _ in REFUSED)]:
            producer.send(f"{prefix}.outcomes", marked(event), partition=0)
        for event in [*SOUND, PAID | {"value": "2,50", "ts": "2027-01-02 11:53:00"}]:
            producer.send(topic, marked(as_record(event)))
        assert worker.request("/v1/outcomes", marked(SOUND))[0] == 202
        events.track(np.float32(UNITS[0]), "revenue", Decimal("0.25"), ts=np.datetime64(AT_MS, "ms"))
        events.track(UNITS[3].encode(), "purchase", None, ts=AT_MS, experiment="checkout")
        events.expose("checkout", 7.0)
        events.expose("banner", 7, arm="on", propensity=0.2)
        wait_for_totals(worker, purchase=3, revenue=3 * REVENUE + 0.25)
        worker.wait_status("checkout", units=len(UNITS) + 1)
        assert [arm["units"] for arm in worker.wait_status("banner", units=1)["arms"]] == [0, 1]

        *letters, of_source = eventually(all_letters)
        for letter, (event, field, words) in zip(letters, REFUSED, strict=True):
            assert letter["event"] == event
            assert (letter["error"].split(":")[0], words in letter["error"]) == (field, True)
        corrected = json.dumps(of_source).replace('"2,50"', '"2.50"')
        assert armstream("dead-letters", *target, "--resend", "-", input=corrected).returncode == 0
        wait_for_totals(worker, revenue=3 * REVENUE + 2.75)
