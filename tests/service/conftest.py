"""Real workers that the HTTP tests share. Each test uses units of its own."""

import pytest

from tools.support.workers import Worker, eventually, new_prefix

TOKEN = "s3cret-0f-the-tests"
ADMIN_TOKEN = "s3cret-0f-the-admin"
NAMES = ("checkout", "shipped", "paused", "stopped", "prefetch", "mapped", "page", "switch", "a b{ü}")
CONFIG = "".join(
    f'[experiments."{name}"]\narms = ["control", "green"]\n'
    'metrics = [{ name = "purchase" }]\nwindow = "1h"\n'
    for name in NAMES
)
CONFIG += """
[experiments.quick]
arms = ["control", "green"]
metrics = [{ name = "revenue", kind = "sum", range = [0, 100] }]
window = "1s"
grace = "2s"

[sources.web]
exposures = [{ where = { event = "seen" }, unit = "user", experiment_name = "mapped" }]
outcomes = [{ where = { event = "paid" }, unit = "user", metric = "purchase", value = "total" }]
"""


@pytest.fixture(scope="session")
def config(tmp_path_factory):
    path = tmp_path_factory.mktemp("config") / "experiments.toml"
    path.write_text(CONFIG, "utf-8")
    return path


@pytest.fixture(scope="package")
def embedded(config, tmp_path_factory):
    target = "--data-dir", tmp_path_factory.mktemp("data")
    with Worker(*target, "--config", config) as worker:
        worker.target = target
        yield worker


@pytest.fixture(scope="package")
def guarded(config, tmp_path_factory):
    folder = tmp_path_factory.mktemp("guarded")
    (folder / "token").write_text(TOKEN + "\n")
    arguments = "--data-dir", folder / "data", "--token-file", folder / "token", "--log-level", "debug"
    (folder / "admin").write_text(ADMIN_TOKEN + "\n")
    with Worker(*arguments, "--admin-token-file", folder / "admin", "--config", config) as worker:
        worker.token = TOKEN
        yield worker


@pytest.fixture(scope="package")
def pair(kafka, config):
    """Two workers of one Kafka deployment, once each of them has a shard."""
    target = "--broker", kafka.address, "--topic-prefix", new_prefix()
    arguments = *target, "--shards", 2, "--config", config
    workers = Worker(*arguments), Worker(*arguments)

    def has_one_shard(worker):
        return worker.is_ready() and worker.request("/metrics")[1].count('.shards"}') == 1

    try:
        for worker in workers:
            worker.target = target
        eventually(lambda: all(map(has_one_shard, workers)), what=lambda: [each.log() for each in workers])
        yield workers
    finally:
        for worker in workers:
            worker.stop()


@pytest.fixture(params=["embedded", "kafka"])
def worker(request):
    if request.param == "embedded":
        return request.getfixturevalue("embedded")
    return request.getfixturevalue("pair")[0]
