"""How each contestant of the throughput benchmark is built, started and asked for its totals."""

import contextlib
import json
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from kafka import KafkaConsumer, TopicPartition

from tools.benchmarks import backlog, jvm, tunings
from tools.benchmarks.backlog import METRICS, PARTITIONS, Shape
from tools.benchmarks.launch import Program, Worker
from tools.benchmarks.peers.job import CELL
from tools.benchmarks.production import ProductionShape
from tools.benchmarks.recount import Totals
from tools.kafka.local import BUILD

PREFIX = "bench"
COMMIT_INTERVAL_S = 5


@dataclass(frozen=True)
class Arena:
    broker: str
    directory: Path
    shape: Shape
    tuning: dict[str, str]
    prefix: str = PREFIX  # of armstream's topics

    @property
    def counts_open_windows(self) -> bool:
        """Totals are of closed units, unless none will close."""
        return isinstance(self.shape, ProductionShape)


class Running(NamedTuple):
    program: Program
    totals: Callable[[], Totals]


@dataclass(frozen=True)
class Contestant:
    start: Callable[[Arena], contextlib.AbstractContextManager[Running]]
    tunings: dict[str, dict[str, str]]
    """For each part that it runs, the cheapest settings found; `--tune` tries others."""
    backlog_share: float = 1
    """Slow peers get this share of the events."""


@contextlib.contextmanager
def _armstream(arena: Arena) -> Iterator[Running]:
    options = ["--broker", arena.broker, "--topic-prefix", arena.prefix]
    options += [f"--{name}={value}" for name, value in arena.tuning.items()]
    with Worker(arena.directory, arena.shape, options, arena.shape.sources_toml(arena.prefix)) as worker:

        def totals() -> Totals:
            statuses = [worker.status(name) for name in arena.shape.experiment_names]
            return (
                _totals_of(statuses, "units", "so_far") if arena.counts_open_windows else _totals_of(statuses)
            )

        worker.wait_for("/readyz", worker.is_ready)
        yield Running(worker, totals)


def totals_by_segment(worker: Worker, shape: Shape) -> Totals:
    """Its rows are each experiment's segments in turn."""
    return _totals_of([each for name in shape.experiment_names for each in worker.status(name)["segments"]])


def _totals_of(statuses: list[Any], units: str = "closed", sums: str = "totals") -> Totals:
    rows = [[[arm[units], *map(arm[sums].get, METRICS)] for arm in each["arms"]] for each in statuses]
    return np.array(rows, np.float64)


def _kafka_streams(arena: Arena) -> contextlib.AbstractContextManager[Running]:
    return _peer(arena, jvm.build("kafka_streams", "StreamsPeer", arena.directory, arena.tuning["jvm"]))


def _flink(arena: Arena) -> contextlib.AbstractContextManager[Running]:
    return _peer(arena, jvm.build("flink", "FlinkPeer", arena.directory, arena.tuning["jvm"]))


def _quix(arena: Arena) -> contextlib.AbstractContextManager[Running]:
    python = BUILD / "quix-venv/bin/python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", python.parents[1]], check=True)
    install = [
        "install",
        "--quiet",
        "--disable-pip-version-check",
        "-r",
        str(jvm.PEERS / "quix-requirements.txt"),
    ]
    subprocess.run([python, "-m", "pip", *install], check=True)
    return _peer(arena, [str(python), "-m", "tools.benchmarks.peers.quix_app"])


@contextlib.contextmanager
def _peer(arena: Arena, command: list[str]) -> Iterator[Running]:
    """Run a peer. It takes its settings as one JSON argument, and publishes running totals to a topic."""
    segments = arena.shape.settings.get("segments", {})
    settings = {
        "broker": arena.broker,
        "prefix": PREFIX,
        "directory": str(arena.directory),
        "partitions": PARTITIONS,
        "experiments": arena.shape.experiment_names,
        "arms": arena.shape.arm_names,
        "inputs": [f"{PREFIX}.{stream}" for stream in arena.shape.inputs],
        "countries": segments.get("country", []),
        "platforms": segments.get("platform", []),
        "window_ms": arena.shape.window_ms,
        "grace_ms": arena.shape.grace_ms,
        "so_far": arena.counts_open_windows,
        "revenue_cap": backlog.REVENUE_CAP,
        "commit_interval_s": COMMIT_INTERVAL_S,
        "tuning": arena.tuning,
    }
    backlog.create_topics(arena.broker, PREFIX, ["totals"])
    latest = np.zeros((PARTITIONS, arena.shape.experiments, arena.shape.arms, 1 + len(METRICS)))
    with (
        contextlib.closing(KafkaConsumer(bootstrap_servers=arena.broker)) as consumer,
        Program([*command, json.dumps(settings)], arena.directory / "peer.log") as program,
    ):
        consumer.assign([TopicPartition(f"{PREFIX}.totals", partition) for partition in range(PARTITIONS)])
        consumer.seek_to_beginning()

        def totals() -> Totals:
            while fetched := consumer.poll(timeout_ms=20):
                for records in fetched.values():
                    for record in records:
                        report = json.loads(record.value)
                        cells = np.reshape(
                            report["totals"], (arena.shape.experiments, -1, arena.shape.arms, CELL)
                        )
                        latest[report["partition"]] = cells.sum(axis=1)[..., : 1 + len(METRICS)]
            return np.asarray(latest.sum(axis=0))

        yield Running(program, totals)


CONTESTANTS = {
    "armstream": Contestant(_armstream, tunings.ARMSTREAM),
    "kafka_streams": Contestant(_kafka_streams, tunings.KAFKA_STREAMS),
    "flink": Contestant(_flink, tunings.FLINK),
    "quix": Contestant(_quix, tunings.QUIX, backlog_share=1 / 10),
}
