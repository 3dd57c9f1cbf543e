import sqlite3
from contextlib import closing

from tools.kafka.local import REPO
from tools.support.workers import Worker

EXPOSURES = [{"experiment": "checkout", "unit": unit} for unit in range(200)]


def test_a_copy_taken_under_a_running_worker_keeps_every_unit_in_its_arm(tmp_path):
    live, restored = tmp_path / "live", tmp_path / "restored"
    restored.mkdir()
    with Worker("--data-dir", live, "--config", REPO / "examples/experiments.toml") as worker:
        _, first = worker.request("/v1/assign", EXPOSURES)
        with (
            closing(sqlite3.connect(live / "armstream.sqlite")) as source,
            closing(sqlite3.connect(restored / "armstream.sqlite")) as copy,
        ):
            source.backup(copy)
    with Worker("--data-dir", restored) as worker:
        _, again = worker.request("/v1/assign", EXPOSURES)
    assert [(each["arm"], each["reason"]) for each in again] == [(each["arm"], "sticky") for each in first]
