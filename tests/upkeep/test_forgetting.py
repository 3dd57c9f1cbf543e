"""`forget`, with real workers."""
# ruff: noqa: F811 - fixtures of other modules

import json
from contextlib import closing

from kafka import KafkaProducer

from stream_app.runtime import deployment
from tests.audit.archived import files_with, rows_of
from tests.upkeep.stored import places_of
from tests.upkeep.test_retention import purchases, start, visit  # noqa: F401
from tools.support.workers import eventually, new_prefix

ANN, ORDER = "ann@example.com", "order-of-hers"


def draw_of(run, unit, target):
    return json.loads(run("explain", "shop", unit, *target, "--json").out)["draw"]


def test_the_id_goes_from_exports_at_once_and_from_all_storage_within_the_retention(
    target, start, run, tmp_path
):
    with start(*target, "--retention", "1h") as worker:
        visit(worker, [ANN, "bob"])
        worker.request("/v1/outcomes", [{"unit": ANN, "metric": "purchase", "id": ORDER}])
        eventually(lambda: purchases(worker) == 1)
        assert draw_of(run, ANN, target)
        eventually(lambda: json.loads(run("forget", "nobody", *target, "--json").out)["gone_by_ms"])
        done = run("forget", ANN, *target)
        assert "of armstream's by 20" in done.out
        assert (draw_of(run, ANN, target), bool(draw_of(run, "bob", target))) == (None, True)
        assert run("export", *target, "--out", tmp_path / "out").code == 0
        assert run("replay", tmp_path / "out").code == 0
        assert files_with(ANN, tmp_path / "out") == files_with(ORDER, tmp_path / "out") == []
        assert places_of(ANN, target)
        assert ANN not in worker.log() + done.out + done.err
    with start(*target, "--retention", "6s") as worker:
        eventually(lambda: not places_of(ANN, target) and not places_of(ORDER, target))
        assert purchases(worker) == 1
        assert [each["reason"] for each in visit(worker, [ANN, "bob"])] == ["new", "sticky"]
        worker.wait_status("shop", units=3)
    assert run("replay", *target).code == 0


def test_with_no_worker_it_holds_at_once_for_dead_letters_too(kafka, start, run, tmp_path, monkeypatch):
    prefix = new_prefix()
    target = ["--broker", kafka.address, "--topic-prefix", prefix, "--outcomes-topic", f"{prefix}.ours"]
    refused = [b'{"unit":"%s"}', b'{"user":{"mail":"%s"}}', b"unit=%s&metric=x", b'{"unit":"%s",']
    with start(*target) as worker, closing(KafkaProducer(bootstrap_servers=kafka.address)) as producer:
        visit(worker, [ANN])
        for event in [*(each % ANN.encode() for each in refused), b'{"unit":"bob","value":7}']:
            producer.send(f"{prefix}.ours", event, partition=0).get(30)
        eventually(lambda: len(run("dead-letters", *target).out.splitlines()) == 5)
    monkeypatch.setattr(deployment, "COMMAND_TIMEOUT_S", 0)
    done = run("forget", ANN, 7, *target, "--json")
    assert json.loads(done.out) == {
        "units": 2,
        "gone_by_ms": None,
        "topics_outside": [f"{prefix}.ours"],
        "overridden_in": [],
    }
    assert "No worker has taken it up" in done.err
    assert draw_of(run, ANN, target) is None
    assert (run("export", *target, "--out", tmp_path / "out").code, files_with(ANN, tmp_path / "out")) == (
        0,
        [],
    )
    assert run("export", *target, "--out", tmp_path / "part", "--experiment", "shop").code == 0
    assert [row["unit"] for row in rows_of(tmp_path / "part", "units")] == [None]
    listed = run("dead-letters", *target)
    assert [json.loads(line)["event"]["unit"] for line in listed.out.splitlines()] == ["bob"]
    assert "Left out 4" in listed.err
