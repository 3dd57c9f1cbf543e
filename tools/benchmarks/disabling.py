"""From a `disable` to the first answer from which on no new unit, or no returning one, gets that arm."""

import tempfile
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

from tools.benchmarks.figures import percentiles_ms, run_chosen
from tools.kafka.local import LocalKafka
from tools.support.workers import Worker, armstream, eventually

TRIALS, NEW_UNITS, RETURNING_UNITS = 20, 40, 40
PAUSE_S, WATCHED_AFTER_S = 0.01, 0.3
TOKEN = "benchmark"
DESIGN = {"arms": ["control", "green"], "metrics": [{"name": "purchase"}], "window": "1h"}


class Answer(NamedTuple):
    at_s: float
    has_green: dict[str, bool]  # by kind of unit


def admin(worker, tail, body, method="POST"):
    code, answer = worker.request(
        f"/v1/experiments/shop{tail}", body, {"Authorization": f"Bearer {TOKEN}"}, method
    )
    assert code == 200, answer


def given_green(worker, units):
    code, decisions = worker.request("/v1/assign", [{"experiment": "shop", "unit": unit} for unit in units])
    assert code == 200, decisions
    return [each["unit"] for each in decisions if each["arm"] == "green"]


def new_units(count):
    return [uuid.uuid4().hex for _ in range(count)]


def trial(worker, returning, disable):
    """Seconds, by kind of unit. One caller keeps asking for both kinds meanwhile."""
    answers, done_s = [], None
    with ThreadPoolExecutor(1) as pool:
        started_s, command = time.perf_counter(), pool.submit(disable)
        while done_s is None or time.perf_counter() < done_s + WATCHED_AFTER_S:
            new = new_units(NEW_UNITS)
            green = set(given_green(worker, new + returning))
            has_green = {"new": not green.isdisjoint(new), "returning": not green.isdisjoint(returning)}
            answers.append(Answer(time.perf_counter() - started_s, has_green))
            done_s = done_s or (time.perf_counter() if command.done() else None)
            time.sleep(PAUSE_S)
        command.result()

    def first_for_good(kind):
        last = max((n for n, each in enumerate(answers) if each.has_green[kind]), default=-1)
        return answers[last + 1].at_s

    return {kind: first_for_good(kind) for kind in ("new", "returning")}


def measure(target, worker_count):
    with ExitStack() as running:
        workers = [
            running.enter_context(Worker(*target, "--admin-token", TOKEN)) for _ in range(worker_count)
        ]
        eventually(lambda: all(each.is_ready() for each in workers))
        asked, commanded = workers[0], workers[-1]
        admin(commanded, "", DESIGN, "PUT")
        returning = given_green(asked, new_units(10 * RETURNING_UNITS))[:RETURNING_UNITS]
        ways = {
            "admin_api": partial(admin, commanded, "/disable", {"arm": "green"}),
            "command_line": partial(armstream, "experiment", "disable", "shop", "green", *target, check=True),
        }
        figures = {}
        for way, disable in ways.items():
            trials = []
            for _ in range(TRIALS):
                assert given_green(asked, returning) == returning
                trials.append(trial(asked, returning, disable))
                admin(commanded, "/enable", {"arm": "green"})
            figures[way] = {kind: percentiles_ms([each[kind] for each in trials]) for kind in trials[0]}
        return figures


def embedded():
    with tempfile.TemporaryDirectory() as folder:
        return measure(("--data-dir", folder), 1)


def kafka():
    with LocalKafka() as broker:
        return measure(("--broker", broker.address), 2)


if __name__ == "__main__":
    run_chosen("disabling.json", embedded, kafka)
