"""A real embedded worker keeps all that it acknowledged."""

import http.client
import itertools
import json
import random
import resource
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from stream_app.engine.learn.status import status_of
from stream_app.runtime.clock import wall_ms
from stream_app.runtime.embedded.pipeline import Pipeline
from stream_app.runtime.embedded.store import Store
from tools.support.rig import total
from tools.support.workers import Worker, armstream, eventually

CONFIG = """
[experiments.shop]
arms = ["control", "green"]
metrics = [{ name = "revenue", kind = "sum", range = [0, 10] }]
window = "1h"
"""
BATCH = 50


@pytest.fixture
def config(tmp_path):
    (tmp_path / "shop.toml").write_text(CONFIG)
    return tmp_path / "shop.toml"


class Shoppers:
    """Sends batches of new units, each of which spends 1, and remembers what was acknowledged."""

    def __init__(self):
        self.arms, self.paid, self.unanswered = {}, [], []
        self._firsts = itertools.count(0, BATCH)

    def visit(self, worker):
        """The status of the first request that failed, or None."""
        first = next(self._firsts)
        units = range(first, first + BATCH)
        code, decisions = worker.request(
            "/v1/assign", [{"experiment": "shop", "unit": unit} for unit in units]
        )
        if code != 200:
            return code
        self.arms |= {decision["unit"]: decision["arm"] for decision in decisions}
        self.unanswered.append(units)
        code, _ = worker.request("/v1/outcomes", [{"unit": unit, "metric": "revenue"} for unit in units])
        self.unanswered.remove(units)
        if code != 202:
            return code
        self.paid += units
        return None

    def visit_until_cut_off(self, worker):
        try:
            while True:
                assert self.visit(worker) is None
        except (OSError, http.client.HTTPException):
            return

    def check(self, folder):
        with closing(Store(folder)) as store:
            pipeline = Pipeline(store)
            exposures = [json.dumps({"experiment": "shop", "unit": unit}).encode() for unit in self.arms]
            again = map(json.loads, pipeline.assign(exposures, wall_ms()))
            assert {d["unit"]: d["arm"] for d in again if d["reason"] == "sticky"} == self.arms
            pipeline.advance(wall_ms() + 86_400_000)
            status = status_of(pipeline.table.experiments["shop"])
        # A request that was cut off is there whole, or not at all.
        possible = [len(self.paid) + BATCH * count for count in range(len(self.unanswered) + 1)]
        assert total(status, "revenue") in possible
        assert status.closed == status.units >= len(self.arms)
        return status


def test_kill_9_under_load(config, tmp_path):
    shoppers, rng, folder = Shoppers(), random.Random(0), tmp_path / "data"
    for goal in (3_000, 6_000, 9_000):
        with (
            ThreadPoolExecutor() as pool,
            Worker("--config", config, "--data-dir", folder, "--shards", 3) as worker,
        ):
            clients = [pool.submit(shoppers.visit_until_cut_off, worker) for _ in range(4)]
            eventually(lambda goal=goal: len(shoppers.paid) >= goal)
            time.sleep(rng.random() / 4)
            worker.kill()
        for client in clients:
            client.result()
    shoppers.check(folder)


class SmallDisk:
    """A real filesystem where one may be mounted, and otherwise a limit on the worker's file size."""

    def __init__(self, folder):
        self.folder = folder
        folder.mkdir()
        self.is_mounted = self._mount("size=64m")

    def limit(self, worker, size):
        if self.is_mounted:
            assert self._mount(f"remount,size={size}")
        else:
            resource.prlimit(worker.process.pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    def close(self):
        if self.is_mounted:
            subprocess.run(["umount", self.folder], check=True)

    def _mount(self, options):
        command = ["mount", "-t", "tmpfs", "-o", options, "tmpfs", self.folder]
        return subprocess.run(command, capture_output=True).returncode == 0


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="filling a disk needs Linux")
def test_a_full_disk(config, tmp_path):
    config.write_text(CONFIG + CONFIG.replace("shop", "old"))
    shoppers = Shoppers()
    with closing(SmallDisk(tmp_path / "disk")) as disk:
        with Worker("--config", config, "--data-dir", disk.folder) as worker:
            assert armstream("experiment", "ship", "old", "green", "--data-dir", disk.folder).returncode == 0
            worker.wait_status("old", state="shipped")
            disk.limit(worker, 2**20)
            codes = [shoppers.visit(worker) for _ in range(100)]
            assert set(codes) == {None, 503}
            eventually(lambda: shoppers.visit(worker) and not worker.is_ready())
            assert worker.status("shop")["state"] == "running"
            assert "refusing events" in worker.log()
            assert worker.request("/v1/assign", {"experiment": "old", "unit": 1})[1]["arm"] == "green"
            disk.limit(worker, 2**26)
            worker.wait_ready()
            assert [shoppers.visit(worker) for _ in range(5)] == [None] * 5
            worker.kill()
        assert shoppers.check(disk.folder).units == len(shoppers.arms)


def test_commands_from_another_process(config, tmp_path):
    target = "--data-dir", tmp_path / "data"

    def command(*words):
        result = armstream("experiment", *words, *target, "--json")
        assert (result.returncode, result.stderr) == (0, "")
        return json.loads(result.stdout)[0]["state"]

    def told(worker):
        decision = worker.request("/v1/assign", {"experiment": "shop", "unit": 1})[1]
        return decision["arm"], decision["reason"]

    assert command("apply", config) == "running"
    with Worker(*target) as worker:
        assert command("pause", "shop") == "paused"
        assert told(worker) == ("control", "paused")
        second = armstream("worker", *target, "--port", worker.port)
        assert (second.returncode, "is in use by another process" in second.stderr) == (2, True)
        assert worker.stop() == 0
    assert command("ship", "shop", "green") == "shipped"
    with Worker("--config", config, *target) as worker:
        assert told(worker) == ("green", "shipped")
