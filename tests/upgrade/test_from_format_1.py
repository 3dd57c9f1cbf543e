"""The release that wrote format 1 is installed from git, run, killed, and followed by this code."""

import json
from collections import Counter

import pytest
from kafka import KafkaProducer

from tools.kafka.verifier import read_all
from tools.support.workers import Worker, armstream, eventually, new_prefix

CONFIG = """
[experiments.quick]
arms = ["a", "b"]
metrics = [{ name = "spend", kind = "sum", range = [0, 100] }]
window = "3s"
grace = "1s"

[experiments.slow]
arms = ["a", "b", "c"]
metrics = [{ name = "spend", kind = "sum", range = [0, 100] }]
window = "%ds"
grace = "1s"

[experiments.ended]
arms = ["a", "b"]
metrics = [{ name = "click" }]
window = "1h"
"""
SOURCE = '[[sources.web.outcomes]]\nunit = "user"\nmetric = "spend"\nvalue = "total"\n'
UNITS = range(600)
# Enough work for the old release to write a snapshot of its one shard.
FILLER = [[{"experiment": "ended", "unit": f"{batch}-{n}"} for n in range(10_000)] for batch in range(42)]


def succeeds(*words, **options):
    result = armstream(*words, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def arms_of(worker, experiment, reason):
    code, decisions = worker.request(
        "/v1/assign", [{"experiment": experiment, "unit": unit} for unit in UNITS]
    )
    assert (code, {each["reason"] for each in decisions}) == (200, {reason})
    return [each["arm"] for each in decisions]


def spend(units, value):
    return [{"unit": unit, "metric": "spend", "value": value, "id": f"order of {value}"} for unit in units]


def assert_counts(status, arms, cents_of):
    cents = Counter()
    for unit, arm in zip(UNITS, arms, strict=True):
        cents[arm] += cents_of(unit)
    found = {arm["arm"]: (arm["closed"], arm["totals"]["spend"]) for arm in status["arms"]}
    assert found == {arm: (arms.count(arm), cents[arm] / 100) for arm in cents}


@pytest.mark.parametrize("runtime", ["embedded", "kafka"])
def test_a_deployment_that_was_killed_with_windows_open_carries_on(runtime, old, tmp_path, request):
    config, archive, prefix = tmp_path / "experiments.toml", tmp_path / "archive", new_prefix()
    broker = request.getfixturevalue("kafka").address if runtime == "kafka" else None
    target = ("--broker", broker, "--topic-prefix", prefix) if broker else ("--data-dir", tmp_path / "data")
    config.write_text(CONFIG % (75 if broker else 45))
    arguments = *target, "--config", config, "--shards", 1, "--session-timeout", 6
    with Worker(*arguments, **old) as worker:
        for batch in FILLER[:-4]:
            assert worker.request("/v1/assign", batch)[0] == 200
        arms = {name: arms_of(worker, name, "new") for name in ("slow", "quick")}
        worker.request("/v1/outcomes", spend(UNITS[::2], 1.01))
        for batch in FILLER[-4:]:
            assert worker.request("/v1/assign", batch)[0] == 200
        worker.wait_status("quick", closed=len(UNITS))
        succeeds("experiment", "ship", "ended", "b", *target, **old)
        digest = json.loads(succeeds("export", "--out", archive, "--json", *target, **old))["digest"]
        refused = armstream("experiment", "pause", "slow", *target)
        assert (refused.returncode, "older release" in refused.stderr) == (2, True), refused.stderr
        assert worker.request("/v1/outcomes", spend(UNITS[::3], 2.02))[0] == 202
        assert worker.status("slow")["closed"] == 0
        worker.kill()
    if not broker:  # a broker takes a while to miss the worker
        assert armstream("experiment", "pause", "typo", *target).returncode == 2
        succeeds("status", *target, **old)

    config.write_text(config.read_text() + SOURCE)
    with Worker(*arguments) as worker:
        assert {name: arms_of(worker, name, "sticky") for name in arms} == arms
        assert set(arms_of(worker, "ended", "shipped")) == {"b"}
        eventually(lambda: sum(arm["so_far"]["spend"] for arm in worker.status("slow")["arms"]) > 706.9)
        worker.request("/v1/outcomes", spend(UNITS[::2], 1.01))  # repeats, by their ids
        assert (
            worker.request("/v1/sources/web", [{"user": unit, "total": 4.04} for unit in UNITS[::5]])[0]
            == 202
        )
        slow = worker.wait_status("slow", closed=len(UNITS))
        assert_counts(
            slow, arms["slow"], lambda n: 101 * (n % 2 == 0) + 202 * (n % 3 == 0) + 404 * (n % 5 == 0)
        )
        assert_counts(worker.status("quick"), arms["quick"], lambda n: 101 * (n % 2 == 0))
        assert "replaying the log instead" not in worker.log()
        if broker:
            assert "shard 0 starts at record 0" not in worker.log()
            assert b"policy/ended" in {record.key for record in read_all(broker, f"{prefix}.policies")}
    succeeds("replay", *target, "--expect", digest)
    succeeds("replay", archive, "--expect", digest)
    succeeds("export", "--out", tmp_path / "both", *target)
    succeeds("replay", tmp_path / "both", "--expect", digest)
    assert armstream("status", *target, **old).returncode == 2, "the old release refuses what it cannot read"


def test_a_new_worker_writes_nothing_while_an_old_one_runs(old, kafka, tmp_path):
    config, prefix = tmp_path / "experiments.toml", new_prefix()
    config.write_text(CONFIG % 1)
    target = "--broker", kafka.address, "--topic-prefix", prefix
    with Worker(*target, "--config", config, "--shards", 2, **old) as first:
        second = Worker(*target, "--config", config)
        try:
            eventually(lambda: "workers of an older release are running" in second.log(), what=second.log)
            arms = arms_of(first, "quick", "new")
            with KafkaProducer(bootstrap_servers=kafka.address) as producer:
                producer.send(f"{prefix}.outcomes", b'{"unit": 1}').get(60)
            first.wait_status("quick", closed=len(UNITS))
            assert not second.is_ready()
            assert second.request("/v1/assign", {"experiment": "quick", "unit": 1})[0] == 503
            for log in ("shards", "tallies", "policies"):
                assert {record.value[:3] for record in read_all(kafka.address, f"{prefix}.{log}")} == {
                    b"AS\1"
                }
            assert first.stop() == 0
            assert arms_of(second.wait_ready(), "quick", "sticky") == arms
        finally:
            second.stop()
    assert json.loads(succeeds("dead-letters", *target))["event"] == {"unit": 1}
    succeeds("replay", *target)
