"""How each contestant of the throughput benchmark is built, started and asked for its totals."""

import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from kafka import KafkaConsumer, TopicPartition

from tools.benchmarks import backlog
from tools.benchmarks.backlog import METRICS, PARTITIONS, Shape
from tools.benchmarks.launch import Program, Worker
from tools.benchmarks.recount import Totals
from tools.kafka.local import BUILD, classpath

PREFIX = "bench"
COMMIT_INTERVAL_S = 5
PEERS = Path(__file__).parent / "peers"


@dataclass(frozen=True)
class Arena:
    broker: str
    directory: Path
    shape: Shape
    tuning: dict[str, str]
    prefix: str = PREFIX  # of armstream's topics


class Running(NamedTuple):
    program: Program
    totals: Callable[[], Totals]


@dataclass(frozen=True)
class Contestant:
    start: Callable[[Arena], contextlib.AbstractContextManager[Running]]
    backlog_share: float
    """Slow peers get this share of the events."""
    tuning: dict[str, str]
    """The fastest settings found; `--tune` tries others."""


@contextlib.contextmanager
def _armstream(arena: Arena) -> Iterator[Running]:
    options = ["--broker", arena.broker, "--topic-prefix", arena.prefix]
    options += [f"--{name}={value}" for name, value in arena.tuning.items()]
    with Worker(arena.directory, arena.shape, options) as worker:

        def totals() -> Totals:
            return _totals_of([worker.status(name) for name in arena.shape.experiment_names])

        worker.wait_for("/readyz", worker.is_ready)
        yield Running(worker, totals)


def totals_by_segment(worker: Worker, shape: Shape) -> Totals:
    """Its rows are each experiment's segments in turn."""
    return _totals_of([each for name in shape.experiment_names for each in worker.status(name)["segments"]])


def _totals_of(statuses: list[Any]) -> Totals:
    rows = [[[arm["closed"], *map(arm["totals"].get, METRICS)] for arm in each["arms"]] for each in statuses]
    return np.array(rows, np.float64)


def _kafka_streams(arena: Arena) -> contextlib.AbstractContextManager[Running]:
    jars = classpath(PEERS / "kafka_streams/pom.xml", BUILD / "kafka-streams-jars")
    source = PEERS / "kafka_streams/Peer.java"
    subprocess.run(["javac", "-cp", jars, "-d", arena.directory, source], check=True)
    path = os.pathsep.join([str(arena.directory), jars])
    return _peer(arena, ["java", *arena.tuning["jvm"].split(), "-cp", path, "Peer"])


def _quix(arena: Arena) -> contextlib.AbstractContextManager[Running]:
    python = BUILD / "quix-venv/bin/python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", python.parents[1]], check=True)
    install = [
        "install",
        "--quiet",
        "--disable-pip-version-check",
        "-r",
        str(PEERS / "quix-requirements.txt"),
    ]
    subprocess.run([python, "-m", "pip", *install], check=True)
    return _peer(arena, [str(python), "-m", "tools.benchmarks.peers.quix_app"])


@contextlib.contextmanager
def _peer(arena: Arena, command: list[str]) -> Iterator[Running]:
    """Run a peer. It takes its settings as one JSON argument, and publishes running totals to a topic."""
    settings = {
        "broker": arena.broker,
        "prefix": PREFIX,
        "directory": str(arena.directory),
        "partitions": PARTITIONS,
        "experiments": arena.shape.experiment_names,
        "arms": arena.shape.arm_names,
        "window_ms": backlog.WINDOW_MS,
        "grace_ms": backlog.GRACE_MS,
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
                        cells = np.reshape(report["totals"], (*latest.shape[1:3], -1))
                        latest[report["partition"]] = cells[..., : 1 + len(METRICS)]
            return np.asarray(latest.sum(axis=0))

        yield Running(program, totals)


CONTESTANTS = {
    # The session, as long as Kafka Streams' default, must outlast the freeze while a backlog is loaded.
    "armstream": Contestant(_armstream, 1, {"shards": str(PARTITIONS), "session-timeout": "45"}),
    "kafka_streams": Contestant(
        _kafka_streams,
        1,
        {
            "store": "hash",
            "cache": "false",
            "compression.type": "none",
            "jvm": "-Xms4g -Xmx8g -Xmn2500m -XX:+UseParallelGC -XX:MaxTenuringThreshold=0 "
            "-XX:+UseTransparentHugePages -XX:+AlwaysPreTouch",
        },
    ),
    "quix": Contestant(_quix, 1 / 5, {"store": "rocksdb", "compression.type": "none"}),
}
