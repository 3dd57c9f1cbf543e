"""`worker --retention`, with real workers."""

import itertools
import json

import pytest
from kafka import KafkaProducer

from tests.upkeep.stored import places_of
from tools.support.workers import Worker, armstream, eventually, new_prefix

CONFIG = """
[experiments.shop]
arms = ["control", "green"]
metrics = [{ name = "purchase" }]
window = "1h"
"""


@pytest.fixture
def start(tmp_path):
    (tmp_path / "experiments.toml").write_text(CONFIG)
    return lambda *flags: Worker(*flags, "--shards", 2, "--config", tmp_path / "experiments.toml")


def visit(worker, units):
    code, decisions = worker.request("/v1/assign", [{"experiment": "shop", "unit": unit} for unit in units])
    assert code == 200, decisions
    return decisions


def buy(worker, units):
    assert worker.request("/v1/outcomes", [{"unit": unit, "metric": "purchase"} for unit in units])[0] == 202


def purchases(worker):
    return sum(arm["so_far"]["purchase"] for arm in worker.status("shop")["arms"])


def replayed(target, *more):
    done = armstream("replay", *target, "--json", *more)
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout)


def test_ids_go_while_arms_windows_and_the_audit_stay(target, start):
    early, numbers = [f"early-{n}" for n in range(200)], itertools.count()
    with start(*target, "--retention", "6s") as worker:
        arms = [decision["arm"] for decision in visit(worker, early)]
        buy(worker, early[:50])
        assert places_of("early-7", target)
        eventually(lambda: visit(worker, [f"later-{next(numbers)}"]) and not places_of("early-", target))
        assert replayed(target)["savepoint"]
        worker.kill()
    with start(*target) as worker:
        again = visit(worker, early)
        assert [(each["arm"], each["reason"]) for each in again] == [(arm, "sticky") for arm in arms]
        buy(worker, early[40:70])
        eventually(lambda: purchases(worker) == 70)
        status = worker.wait_status("shop", units=200 + next(numbers))
    assert replayed(target)["experiments"][0]["units"] == status["units"]


def test_a_worker_without_the_flag_deletes_nothing_that_an_earlier_one_had_marked(target, start):
    with start(*target, "--retention", "1h") as worker:
        visit(worker, ["kept"])
        digest = replayed(target)["digest"]
    with start(*target) as worker:
        visit(worker, ["also"])
    assert replayed(target, "--expect", digest)["savepoint"] is None
    assert places_of("kept", target)


def test_dead_letters_follow_it_and_an_input_of_your_own_does_not(kafka, start):
    prefix = new_prefix()
    target = ["--broker", kafka.address, "--topic-prefix", prefix, "--outcomes-topic", f"{prefix}.ours"]
    with start(*target, "--retention", "8s"):
        producer = KafkaProducer(bootstrap_servers=kafka.address)
        producer.send(f"{prefix}.ours", b'{"email":"ann@example.com"}').get(30)
        producer.close()
        eventually(lambda: f"{prefix}.dead-letters" in places_of("ann@", target))
        eventually(lambda: places_of("ann@", target) == [f"{prefix}.ours"])


@pytest.mark.parametrize("typed", ["30", "0s", "a month", ""])
def test_a_retention_that_is_no_duration_is_refused(typed, tmp_path):
    done = armstream("worker", "--data-dir", tmp_path / "data", "--retention", typed)
    assert (done.returncode, f"--retention is {typed!r}" in done.stderr) == (2, True)
    assert not (tmp_path / "data").exists()
