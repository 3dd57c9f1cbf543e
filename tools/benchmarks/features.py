"""What each kind of design costs through each interface, at one size and at ten times it."""

import contextlib
import json
import random
import tempfile
import time
import tomllib
import uuid
from pathlib import Path

from stream_app import Experiment
from tools.benchmarks import draining, in_process
from tools.benchmarks.backlog import PARTITIONS, Shape, create_topics, load, pack_batch
from tools.benchmarks.contestants import PREFIX
from tools.benchmarks.figures import run_chosen
from tools.benchmarks.launch import Worker
from tools.kafka.local import LocalKafka
from tools.support.workers import armstream

BATCH = 1_000
ARMS = ["control", "green", "blue"]
PLATFORMS = [f"platform-{number}" for number in range(31)]
COMMON = f"""arms = {ARMS}
metrics = [{{ name = "purchase" }}, {{ name = "revenue", kind = "sum", range = [0, 500] }}]
window = "7d"
"""
DESIGNS = {
    "plain": "",
    "external": 'policy = "external"\nweights = [60, 30, 10]',
    "targeted": """traffic = 0.9
layer = { name = "page", range = [0, 0.9] }
exclude = { platform = ["platform-0"] }
overrides = { qa = "green" }""",
    "payloads": f'payloads = {{ green = "{"g" * 500}", blue = "{"b" * 500}" }}',
    "personalised": f"""segments = {{ platform = {PLATFORMS} }}
personalise = true
covariates = {{ revenue = "spent" }}""",
}


def exposures(design, count):
    """Every design is sent the same attributes, whether it reads them or not."""
    rng = random.Random(count)
    return [
        {
            "experiment": design,
            "unit": str(uuid.UUID(int=rng.getrandbits(128))),
            "attributes": {"platform": rng.choice(PLATFORMS), "spent": round(rng.expovariate(0.02), 2)},
            "arm": rng.choices(ARMS, [6, 3, 1])[0] if design == "external" else None,
        }
        for _ in range(count)
    ]


def in_batches(events):
    return [events[start : start + BATCH] for start in range(0, len(events), BATCH)]


def rates(time_one, size):
    """Exposures a CPU-second. `time_one` takes them, and returns its CPU time. A first batch warms up."""
    figures = {}
    for design in DESIGNS:
        time_one(exposures(design, BATCH))
        figures[design] = {n: round(n / time_one(exposures(design, n))) for n in (size, 10 * size)}
    return figures


@contextlib.contextmanager
def serving(on_kafka):
    """A worker with every design, its broker, and the options that lead a command to it."""
    designs = "".join(f"\n[experiments.{name}]\n{COMMON}{keys}\n" for name, keys in DESIGNS.items())
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        broker, options = "", ["--data-dir", str(folder / "data")]
        if on_kafka:
            broker = stack.enter_context(LocalKafka()).address
            create_topics(broker, PREFIX, ["exposures", "outcomes", "decisions"])
            options = ["--broker", broker, "--topic-prefix", PREFIX]
        worker = stack.enter_context(Worker(folder, Shape(), options, designs))
        worker.wait_for("/readyz", worker.is_ready)
        yield worker, broker, options


def kafka_backlog():
    sent = 0

    def drain(events):
        nonlocal sent
        records = in_batches([(None, json.dumps(event).encode()) for event in events])
        batches = [pack_batch("exposures", n % PARTITIONS, some) for n, some in enumerate(records)]
        with worker.meter.frozen():
            load(broker, PREFIX, batches)
            before_s, sent = worker.meter.cpu_seconds(), sent + len(events)
        draining.wait_for_decisions(worker, broker, sent)
        return worker.meter.cpu_seconds() - before_s

    with serving(on_kafka=True) as (worker, broker, _):
        return rates(drain, 40_000)


def embedded_http():
    def post(events):
        requests = [("/v1/assign", json.dumps(some).encode()) for some in in_batches(events)]
        before_s = worker.meter.cpu_seconds()
        in_process.post(worker, requests)
        return worker.meter.cpu_seconds() - before_s

    with serving(on_kafka=False) as (worker, _, _):
        return rates(post, 20_000)


def _python(assign, size):
    def time_one(events):
        design = events[0]["experiment"]
        with Experiment(design, **tomllib.loads(COMMON + DESIGNS[design])) as experiment:
            before_s = time.process_time()
            assign(experiment, events)
            experiment.status()
            return time.process_time() - before_s

    return rates(time_one, size)


def python_batches():
    def assign(experiment, events):
        for some in in_batches(events):
            units, attributes, arms = ([each[key] for each in some] for key in ("unit", "attributes", "arm"))
            experiment.assign_many(units, attributes=attributes, arms=arms)

    return _python(assign, 20_000)


def python_one_by_one():
    def assign(experiment, events):
        for each in events:
            experiment.assign(each["unit"], attributes=each["attributes"], arm=each["arm"])

    return _python(assign, 2_000)


def commands():
    """Seconds by the clock, with the start of the program, beside so many experiments."""

    def seconds(*arguments):
        started_s = time.monotonic()
        armstream(*arguments, *options).check_returncode()
        return round(time.monotonic() - started_s, 2)

    figures = {}
    for runtime in ("embedded", "kafka"):
        with (
            serving(runtime == "kafka") as (_, _, options),
            tempfile.NamedTemporaryFile(suffix=".toml") as file,
        ):
            for count in (50, 500):
                Path(file.name).write_text("".join(f"[experiments.e{n}]\n{COMMON}" for n in range(count)))
                figures[f"{runtime} {count}"] = {
                    "apply --dry-run": seconds("experiment", "apply", file.name, "--dry-run"),
                    "apply": seconds("experiment", "apply", file.name),
                    "restart": seconds("experiment", "restart", "e0"),
                    "history": seconds("experiment", "history", "e0"),
                }
    return figures


if __name__ == "__main__":
    run_chosen("features.json", kafka_backlog, embedded_http, python_batches, python_one_by_one, commands)
