"""The embedded runtime in batches over HTTP, and the Python API beside River and MABWiser.

The peers choose an arm and learn from its reward. They keep no unit, window, log or interval.
"""

import contextlib
import json
import random
import subprocess
import sys
import time
import urllib.request
import uuid

from stream_app import Experiment, Outcome
from tools.benchmarks.backlog import ATTRIBUTE_SHAPES, GRACE_MS, WINDOW_MS
from tools.benchmarks.figures import run_chosen, with_shares
from tools.benchmarks.latency import running
from tools.benchmarks.peers.bandit_libraries import BATCH_UNITS, RATES
from tools.kafka.local import BUILD, REPO

PEER_VERSIONS = ("mabwiser==2.7.4", "river==0.28.0")
SIZES = {"one_by_one": (5_000, 50_000), "batches": (100_000, 1_000_000)}
TURNS, UNITS_A_TURN = 5, 100_000


def requests_of(units, shape, batch_units=BATCH_UNITS):
    bodies = []
    for first in range(0, units, batch_units):
        ids = [str(uuid.uuid4()) for _ in range(batch_units)]
        exposures = [
            {"experiment": "checkout-0", "unit": unit}
            | ({"attributes": shape.attributes(number)} if shape.segments else {})
            for number, unit in enumerate(ids, first)
        ]
        outcomes = [{"unit": unit, "metric": "purchase", "id": unit} for unit in ids[: batch_units * 3 // 10]]
        bodies += [
            ("/v1/assign", json.dumps(exposures).encode()),
            ("/v1/outcomes", json.dumps(outcomes).encode()),
        ]
    return bodies


def post(worker, requests):
    for path, events in requests:
        urllib.request.urlopen(worker.url + path, events, timeout=60).close()


def embedded_batches():
    figures = {}
    for units in SIZES["batches"]:
        requests = requests_of(units, ATTRIBUTE_SHAPES["plain"])
        with running(on_kafka=False) as (worker, _, stored):
            started = time.perf_counter()
            post(worker, requests)
            rate = 1.3 * units / (time.perf_counter() - started)
            size = sum(file.stat().st_size for file in stored.iterdir()) / (1.3 * units)
        figures[units] = {"events_per_second": round(rate), "bytes_per_event": round(size)}
    return figures


def embedded_segments():
    """Events a CPU-second. Each design has its own worker, and they take turns."""
    with contextlib.ExitStack() as stack:
        workers = {
            name: stack.enter_context(running(False, shape))[0] for name, shape in ATTRIBUTE_SHAPES.items()
        }
        before = {name: worker.meter.cpu_seconds() for name, worker in workers.items()}
        for _ in range(TURNS):
            for name, worker in workers.items():
                post(worker, requests_of(UNITS_A_TURN, ATTRIBUTE_SHAPES[name]))
        units, rates = TURNS * UNITS_A_TURN, {}
        time.sleep((WINDOW_MS + GRACE_MS) / 1000 + 2)
        for name, worker in workers.items():
            rates[name] = 1.3 * units / (worker.meter.cpu_seconds() - before[name])
            assert worker.status("checkout-0")["closed"] == units
    return with_shares(rates)


def _armstream(style: str, units: int) -> int:
    rng, started = random.Random(1), time.perf_counter()
    with Experiment("page", list(RATES), ["click"], "1m") as experiment:
        for first in range(0, units, BATCH_UNITS):
            batch = range(first, first + BATCH_UNITS)
            if style == "batches":
                decisions = experiment.assign_many(batch)
                experiment.track_many(
                    Outcome(d.unit, "click") for d in decisions if rng.random() < RATES[d.arm]
                )
            else:
                for unit in batch:
                    if rng.random() < RATES[experiment.assign(unit).arm]:
                        experiment.track(unit, "click")
            experiment.skip()
        assert experiment.status().closed == units
    return round(units / (time.perf_counter() - started))


def python_api():
    """Units a second."""
    python = BUILD / "bandits-venv/bin/python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", python.parents[1]], check=True)
    subprocess.run([python, "-m", "pip", "install", "--quiet", *PEER_VERSIONS], check=True)
    figures = {}
    for style, sizes in SIZES.items():
        _armstream(style, 5 * BATCH_UNITS)  # loads the compiled loops
        for units in sizes:
            command = [python, "-m", "tools.benchmarks.peers.bandit_libraries", style, str(units)]
            peers = json.loads(subprocess.run(command, cwd=REPO, check=True, capture_output=True).stdout)
            figures[f"{style} {units}"] = {"armstream": _armstream(style, units), **peers}
    return figures


if __name__ == "__main__":
    run_chosen("in_process.json", embedded_batches, embedded_segments, python_api)
