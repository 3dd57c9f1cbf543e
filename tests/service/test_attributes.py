"""Every way in carries attributes to segments and covariates, and a shipped segment gets its arm."""

import json
import urllib.error
import urllib.request

import numpy as np
import pytest
from kafka import KafkaConsumer, TopicPartition
from openfeature import api
from openfeature.contrib.provider.ofrep import OFREPProvider
from openfeature.evaluation_context import EvaluationContext

from stream_app import Experiment, Outcome
from stream_app.client import Client, http
from stream_app.client.kafka import EventProducer
from stream_app.engine.log.records import Exposures, read_shard_record
from stream_app.errors import UnavailableError
from stream_app.model.definitions import parse_definitions
from tests.service.conftest import ADMIN_TOKEN
from tools.support.workers import Worker, eventually, new_prefix

WAYS = ("client", "flags", "source", "topic")
DESIGN = """
[experiments.%s]
arms = ["a", "b"]
metrics = [{ name = "spend", kind = "sum", range = [0, 100] }]
window = "%s"
grace = "0s"
policy = "uniform"
segments = { tier = [1, "gold"] }
covariates = { spend = "before" }
"""
SOURCE = """
[[sources.web.exposures]]
unit = "user"
experiment_name = "source"
attributes = { tier = "context.tiers.0", before = "traits.spend.last" }
"""
CONFIG = "".join(DESIGN % (name, "1h") for name in (*WAYS, "shipped")) + SOURCE
# Two units of each segment in turn; and what their covariates stand for.
PLAIN = list(zip([1, 1.0, "Gold", " gold", None, "tin"], [1.5, 2, "3", True, None, "much"], strict=True))
COVARIATES = [1.5, 2, 3, 1]


class NotAvailable:
    """As pandas' NA."""

    def __str__(self):
        return "<NA>"


class Frame:
    """As pandas' DataFrame."""

    columns = "tier", "before"

    def __init__(self, rows):
        self.to_dict = {"records": [dict(zip(self.columns, row, strict=True)) for row in rows]}.get


TYPED = [
    (np.int8(1), np.float32(1.5)),
    (np.float64(1), np.uint64(2)),
    (np.str_("gold"), np.array(3)),
    (b"gold", np.True_),
    (np.nan, np.nan),
    (NotAvailable(), None),
]


def attributes(rows):
    return Frame(rows).to_dict("records")


@pytest.fixture(scope="module")
def site(kafka, tmp_path_factory):
    config, prefix = tmp_path_factory.mktemp("attributes") / "experiments.toml", new_prefix()
    config.write_text(CONFIG)
    target = "--broker", kafka.address, "--topic-prefix", prefix
    with Worker(*target, "--shards", 1, "--config", config, "--admin-token", ADMIN_TOKEN) as worker:
        worker.broker, worker.prefix = kafka.address, prefix
        yield worker


@pytest.fixture
def flags(site, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    api.set_provider_and_wait(OFREPProvider(site.url, timeout=60))
    yield api.get_client()
    api.clear_providers()


def logged_covariates(site):
    consumer = KafkaConsumer(bootstrap_servers=site.broker)
    shard = TopicPartition(f"{site.prefix}.shards", 0)
    consumer.assign([shard])
    consumer.seek_to_beginning()
    end, records = consumer.end_offsets([shard])[shard], []
    while consumer.position(shard) < end:
        records += consumer.poll(100).get(shard, [])
    consumer.close()
    blocks = (read_shard_record(each.value, 0, each.offset) for each in records)
    return [
        x for each in blocks if isinstance(each, Exposures) for x in each.covariates.flat if np.isfinite(x)
    ]


def test_every_way_in_carries_attributes(site, flags):
    with Client(site.url, timeout=60) as client:
        client.assign_many("client", range(6), attributes=Frame(TYPED))
    for unit, own in enumerate(attributes(PLAIN)):
        flags.get_string_value("flags", "", EvaluationContext(str(unit), own))
    records = [
        {"user": unit, "context": {"tiers": [tier]}, "traits": {"spend": {"last": before}}}
        for unit, (tier, before) in enumerate(PLAIN)
    ]
    records[2] |= {"context": {"tiers": [{"string": "gold"}]}, "traits": {"spend": {"last": {"long": 3}}}}
    assert site.request("/v1/sources/web", records)[0] == 202
    with EventProducer(site.broker, topic_prefix=site.prefix) as events:
        for unit, own in enumerate(attributes(TYPED)):
            events.expose("topic", unit, attributes=own)

    def counts():
        segments = (site.status(way)["segments"] for way in WAYS)
        return [[sum(arm["units"] for arm in each["arms"]) for each in own] for own in segments]

    eventually(lambda: counts() == [[2, 2, 2]] * len(WAYS), what=counts)
    assert sorted(logged_covariates(site)) == sorted(COVARIATES * len(WAYS))


def test_a_notebooks_covariate_narrows_the_interval_whatever_its_type():
    rng, widths = np.random.default_rng(1), []
    spends = rng.uniform(10, 90, 2_000)
    design = "e", ["a", "b"], [{"name": "spend", "kind": "sum", "range": [0, 100]}], "1h"
    for before in ([None] * len(spends), spends.astype(np.float32)):
        keys = {"segments": {"tier": [1, "gold"]}, "covariates": {"spend": "before"}, "policy": "uniform"}
        with Experiment(*design, **keys) as experiment:
            for units in np.arange(len(spends)).reshape(4, -1):
                experiment.assign_many(units, attributes=Frame((TYPED[n % 6][0], before[n]) for n in units))
                experiment.track_many(Outcome(n, "spend", spends[n]) for n in units)
                experiment.skip()
            status = experiment.status()
        assert [sum(arm.units for arm in each.arms) for each in status.segments] == [668, 666, 666]
        widths.append(status.effects[0].upper - status.effects[0].lower)
    assert widths[1] < 0.7 * widths[0]


def test_a_source_that_leaves_out_a_declared_attribute_is_cautioned():
    assert list(parse_definitions(CONFIG).cautions()) == []
    assert list(parse_definitions(CONFIG.replace('{ tier = "context', '{ teir = "context')).cautions()) == [
        "source 'web': a rule lacks the attribute 'tier', which 'source' reads"
    ]


def ship(site, **body):
    headers = {"Authorization": f"Bearer {ADMIN_TOKEN}"}
    assert site.request("/v1/experiments/shipped/ship", body, headers)[0] == 200


def prefetched(site, context, tag=""):
    """The status, the ETag, and the shipped flag's value and reason."""
    body = b'{"context": %s}' % context
    request = urllib.request.Request(f"{site.url}/ofrep/v1/evaluate/flags", body, {"If-None-Match": tag})
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as answer:
            (flag,) = (each for each in json.load(answer)["flags"] if each["key"] == "shipped")
            return answer.status, answer.headers["ETag"], flag["value"], flag["reason"]
    except urllib.error.HTTPError as error:
        return error.code, error.headers["ETag"]


def test_a_flag_is_its_segments_arm_alone_and_in_bulk(site, flags):
    ship(site, arm="a", segments={"tier=1": "b"})
    for own, arm in zip(attributes(PLAIN), "bbaaaa", strict=True):
        details = flags.get_string_details("shipped", "", EvaluationContext("u", own))
        assert (details.value, details.reason) == (arm, "TARGETING_MATCH")
        assert prefetched(site, json.dumps(own).encode())[2:] == (arm, "TARGETING_MATCH")
    tag = prefetched(site, b'{"tier": 1}')[1]
    assert prefetched(site, b'{"tier": "1", "more": 2}', tag) == (304, tag)
    assert prefetched(site, b'{"tier": 1e999}', tag)[::2] == (200, "a")
    ship(site, arm="a")
    assert prefetched(site, b'{"tier": 1}', tag)[2:] == ("a", "STATIC")


def test_the_client_never_gives_one_segment_the_cached_arm_of_another(site, monkeypatch):
    def away(*_):
        raise UnavailableError("no worker answers")

    ship(site, arm="a", segments={"tier=1": "b"})
    with Client(site.url, timeout=60) as client:
        client.assign_many("shipped", [1, 2], attributes=[{"tier": "gold"}, {"tier": 1, "email": "x"}])
        monkeypatch.setattr(http, "FIRST_PAUSE_S", 1_000)
        monkeypatch.setattr(client, "_attempt", away)
        tiers = [{"tier": each} for each in (np.int64(1), "GOLD", "tin")]
        decisions = client.assign_many("shipped", [1, 2, 3], attributes=tiers, fallback="own")
    assert [(x.arm, x.reason) for x in decisions] == [("b", "cached"), ("a", "cached"), ("own", "fallback")]
