"""A worker's peak memory, in MB, on input that is skewed or old; and the bytes that a unit takes."""

import json
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from kafka import KafkaAdminClient

from stream_app.runtime.kafka.wire.batches import batches_of_values
from tools.benchmarks.backlog import ATTRIBUTE_SHAPES, Batch, load
from tools.benchmarks.figures import peak_mb, run_chosen
from tools.kafka.local import LocalKafka
from tools.support.live_learn import LiveLearn
from tools.support.workers import Worker, armstream, eventually

PREFIX = "armstream"
AT_ONCE = 10_000
YEAR_MS = 365 * 86_400_000


def experiment(name, metric="purchase", window="1h", grace="1m"):
    design = f'arms = ["a", "b"]\nmetrics = [{{ name = "{metric}" }}]\nwindow = "{window}"\ngrace = "{grace}"'
    return f"[experiments.{name}]\n{design}\n"


@contextmanager
def configured(*experiments):
    with tempfile.TemporaryDirectory() as name:
        (config := Path(name, "experiments.toml")).write_text("".join(experiments))
        yield ["--config", config], ["--data-dir", Path(name, "data")]


def post(worker, path, events):
    events = list(events)
    for start in range(0, len(events), AT_ONCE):
        code, answer = worker.request(path, events[start : start + AT_ONCE])
        assert code < 300, answer


def _closing(units, outcomes_each, window_s):
    """They are in 10 experiments. The worker is killed while all are open, and another closes them."""
    names = [f"e{number}" for number in range(10)]
    with configured(*(experiment(name, window=f"{window_s}s", grace="0s") for name in names)) as (
        config,
        folder,
    ):
        with Worker(*config, *folder) as first:
            post(first, "/v1/assign", ({"experiment": e, "unit": u} for e in names for u in range(units)))
            orders = range(units * outcomes_each)
            post(first, "/v1/outcomes", ({"unit": n % units, "metric": "purchase", "id": n} for n in orders))
            assert not first.status(names[0])["closed"], "the window is too short for this machine"
            peak = peak_mb(first.process.pid)
            first.kill()
        with Worker(*config, *folder) as second:
            status = second.wait_status(names[-1], 600, closed=units)
            assert sum(arm["totals"]["purchase"] for arm in status["arms"]) == units
            return {"taking": peak, "closing": peak_mb(second.process.pid)}


def one_unit_with_a_million_outcomes():
    return _closing(1, 1_000_000, 90)


def many_units_with_a_hundred_each():
    return _closing(13_000, 100, 60)


def _send_outcomes(kafka, metric, count, stamp_ms=None):
    values = [json.dumps({"unit": f"u{n}", "metric": metric}).encode() for n in range(100_000)]
    batches = batches_of_values(values, stamp_ms)
    turns = range(count // len(values))
    load(kafka.address, PREFIX, [Batch("outcomes", turn % 8, each) for turn in turns for each in batches])


def _peak_after(worker, count):
    def has_all():
        lines = worker.request("/metrics")[1].splitlines()
        return any(
            'events_total{kind="outcome"}' in each and float(each.split()[1]) >= count for each in lines
        )

    eventually(lambda: time.sleep(1) or has_all(), 900)
    time.sleep(3)
    return peak_mb(worker.process.pid)


def _old_outcomes(metric):
    """A first start, on a topic with producers' stamps and 40 million outcomes."""
    with LocalKafka() as kafka, configured(experiment("shop")) as (config, _):
        with KafkaAdminClient(bootstrap_servers=kafka.address) as admin:
            settings = {"num_partitions": 8, "configs": {"retention.ms": "-1"}}
            admin.create_topics({f"{PREFIX}.outcomes": settings}, wait_for_metadata=True)
        _send_outcomes(kafka, metric, 40_000_000, int(time.time() * 1_000) - YEAR_MS)
        with Worker("--broker", kafka.address, *config) as worker:
            return _peak_after(worker, 40_000_000)


def old_outcomes_of_no_experiment():
    return _old_outcomes("click")


def old_outcomes_of_a_running_one():
    return _old_outcomes("purchase")


def beside_a_paused_experiment_with_a_days_grace():
    designs = experiment("slow", "refund", grace="1d"), experiment("shop", grace="1s")
    with (
        LocalKafka() as kafka,
        configured(*designs) as (config, _),
        Worker("--broker", kafka.address, *config) as worker,
    ):
        assert not armstream("experiment", "pause", "slow", "--broker", kafka.address).returncode
        _send_outcomes(kafka, "purchase", 7_200_000)
        return _peak_after(worker, 7_200_000)


def _table_bytes(engine):
    """The rows in use of all shards' tables, with the index of their units."""
    tables = [table for shard in engine.shards for table in shard.tables().values()]
    return sum(table.rows.nbytes for table in tables) + sum(
        shard.units.heads.nbytes for shard in engine.shards
    )


def bytes_a_unit():
    """After 100 simulated seconds at 2,000 events a second: with all windows open, and with all closed.

    The first leaves out the outcomes that wait. Both have the epochs that the units were drawn in.
    """
    figures = {}
    for name, shape in ATTRIBUTE_SHAPES.items():
        engine = LiveLearn(1, window_s=101, settings=shape.settings, attributes=shape.attributes)
        empty = _table_bytes(engine)
        engine.run(100, 2_000)
        waiting = sum(shard.outcomes.rows.nbytes + shard.totals.rows.nbytes for shard in engine.shards)
        opened = _table_bytes(engine) - waiting - empty
        engine.run(110, 0)
        row = engine.table.experiments[engine.names[0]]
        assert row.closed == row.units
        figures[name] = {
            "open": round(opened / sum(row.units), 2),
            "closed": round((_table_bytes(engine) - empty) / sum(row.units), 2),
        }
    return figures


if __name__ == "__main__":
    run_chosen(
        "memory.json",
        one_unit_with_a_million_outcomes,
        many_units_with_a_hundred_each,
        old_outcomes_of_no_experiment,
        old_outcomes_of_a_running_one,
        beside_a_paused_experiment_with_a_days_grace,
        bytes_a_unit,
    )
