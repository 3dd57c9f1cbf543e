import json
import os
import signal
import subprocess
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest
from kafka import KafkaAdminClient

from stream_app.demo import trickle
from stream_app.demo.shop import CONFIG, Shop
from stream_app.errors import UnavailableError
from stream_app.model.definitions import parse_definitions
from tools.kafka.local import free_ports
from tools.support.workers import ARMSTREAM, armstream, eventually, new_prefix


def test_it_ends_with_the_estimates_beside_the_truth(tmp_path):
    # Settings for a real worker must not reach the demo's.
    env = os.environ | {"TMPDIR": str(tmp_path), "ARMSTREAM_HOST": "unused", "ARMSTREAM_TOKEN": "unused"}
    result = armstream("demo", "--seconds", 1, cwd=tmp_path, env=env)
    assert result.returncode == 0, result.stderr
    [row] = [line for line in result.stdout.splitlines() if line.split()[:2] == ["revenue", "green"]]
    assert row.split()[-1] == "+1.41"
    assert "of 9 intervals hold the truth" in result.stdout
    assert "\x1b" not in result.stdout + result.stderr
    assert not list(tmp_path.iterdir())


def test_on_kafka_it_counts_what_it_sent_and_removes_only_its_own_topics(kafka):
    prefix = new_prefix()
    real = f"{prefix}.exposures"
    with KafkaAdminClient(bootstrap_servers=kafka.address) as admin:
        admin.create_topics({real: {"num_partitions": 1, "replication_factor": 1}})
        target = "--broker", kafka.address, "--topic-prefix", prefix, "--exposures-topic", real
        result = armstream("demo", *target, "--seconds", 1, "--json")
        assert result.returncode == 0, result.stderr
        eventually(lambda: [topic for topic in admin.list_topics() if topic.startswith(prefix)] == [real])
        assert prefix not in str(admin.list_groups())
    status = json.loads(result.stdout)
    assert status["closed"] == status["sent"]["units"] > 0
    assert sum(arm["totals"]["purchase"] for arm in status["arms"]) == status["sent"]["purchases"]
    assert status["effects"][0]["truth"] == pytest.approx(0.06)


@pytest.mark.parametrize(("number", "send"), [(signal.SIGINT, os.killpg), (signal.SIGTERM, os.kill)])
def test_an_interruption_leaves_no_process_and_no_file(tmp_path, number, send):
    env = os.environ | {"TMPDIR": str(tmp_path)}
    command = [*ARMSTREAM, "demo"]
    with subprocess.Popen(
        command, env=env, stderr=subprocess.PIPE, text=True, start_new_session=True
    ) as demo:
        awaited = "Shoppers buy" if number == signal.SIGINT else "Starting a worker"
        assert any(awaited in line for line in demo.stderr)
        [worker] = psutil.Process(demo.pid).children()
        send(demo.pid, number)
        assert "Traceback" not in demo.stderr.read()
    assert demo.returncode == 130
    assert not worker.is_running()
    assert not list(tmp_path.iterdir())


def test_it_never_writes_into_a_folder_that_exists(tmp_path):
    result = armstream("demo", "--data-dir", tmp_path)
    assert (result.returncode, "only in a new folder" in result.stderr) == (2, True)
    assert not list(tmp_path.iterdir())


def test_traffic_that_no_worker_takes_is_tried_again_and_then_an_error(monkeypatch, capsys):
    monkeypatch.setattr(trickle, "REQUEST_TIMEOUT_S", 0.01)
    with ExitStack() as cleanup, pytest.raises(UnavailableError, match="no answer from"):
        trickle.run(f"http://127.0.0.1:{free_ports(1)[0]}", None, None, Shop(0), 1, cleanup)
    assert "trying again" in capsys.readouterr().err


def test_the_example_file_has_the_demos_experiment():
    [own] = parse_definitions(CONFIG).experiments
    [example] = parse_definitions(
        (Path(__file__).parents[2] / "examples/experiments.toml").read_text()
    ).experiments
    assert (own.name, own.arms, own.metrics) == (example.name, example.arms, example.metrics)
