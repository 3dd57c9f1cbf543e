"""The example shop and the integration guide, against a worker that runs examples/experiments.toml."""

import json
import os
import re
import subprocess
import sys
import uuid
from contextlib import contextmanager
from pathlib import Path

import pytest
import urllib3

from stream_app.client.kafka import EventProducer
from tests.support.programs import require
from tools.kafka.local import free_ports
from tools.support.workers import Worker, eventually, new_prefix

REPO = Path(__file__).parents[2]
GUIDE = (REPO / "docs/integration.md").read_text("utf-8")
BLOCKS = re.findall(r"```(sh|python)\n(.*?)```\n(?:```json\n(.*?)```)?", GUIDE, re.DOTALL)
DRAW = r"(control|green|blue) new\n"
# What each of the guide's examples prints, in order.
PRINTED = [
    r'\{"id":.*"reason":"new".*\}\{"accepted":1\}\{"experiment":"checkout",.*',
    r'\{"error":.*',
    DRAW,
    DRAW,
    DRAW,
    r"Checked 1 and sent 1\.\n",
    r"Sent [1-9]\d+ shoppers, who made \d+ purchases\.\n",
]


@pytest.fixture(scope="module")
def worker(kafka):
    prefix = new_prefix()
    target = "--broker", kafka.address, "--topic-prefix", prefix
    with Worker(*target, "--shards", 2, "--config", REPO / "examples/experiments.toml") as worker:
        worker.prefix = prefix
        with EventProducer(kafka.address) as producer:
            producer.send(f"{prefix}.outcomes", b'{"unit": "u42", "metric": "revenue", "value": "19,9"}')
        eventually(lambda: 'dead_letters_total{reason="invalid"} 1' in worker.request("/metrics")[1])
        yield worker


@pytest.mark.parametrize(
    ("block", "printed"), list(zip(BLOCKS, PRINTED, strict=True)), ids=range(len(BLOCKS))
)
def test_an_example_of_the_guide_runs(kafka, worker, tmp_path, block, printed):
    require("curl", "apt install curl")
    language, code, shown = block
    for written, here in {
        "127.0.0.1:6066": f"127.0.0.1:{worker.port}",
        "localhost:9092": kafka.address,
        '"armstream"': repr(worker.prefix),
        "timeout=1.0": "timeout=60",
    }.items():
        code = code.replace(written, here)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = os.environ | {"PATH": path, "ARMSTREAM_TOPIC_PREFIX": worker.prefix, "no_proxy": "127.0.0.1"}
    command = ["sh", "-ec", code] if language == "sh" else [sys.executable, "-c", code]
    output = subprocess.check_output(command, cwd=tmp_path, env=env, text=True, timeout=120)
    assert re.fullmatch(printed, output), output
    if shown:
        assert json.loads(output) == json.loads(shown)


@contextmanager
def shop(worker_url, timeout_s):
    [port] = free_ports(1)
    options = [f"--worker={worker_url}", f"--port={port}", f"--timeout={timeout_s}"]
    with subprocess.Popen([sys.executable, REPO / "examples/shop.py", *options]) as process:
        try:
            retries = urllib3.Retry(connect=300, backoff_factor=0.05, backoff_max=0.1)
            yield urllib3.HTTPConnectionPool("127.0.0.1", port, retries=retries, timeout=90)
        finally:
            process.terminate()


def buy(browser, shopper):
    """The button's colour."""
    headers = {"Cookie": f"theme=dark; shopper={shopper}"}
    page = browser.request("GET", "/", headers=headers).data.decode()
    assert b"Thanks" in browser.request("POST", re.search('action="(.*?)"', page)[1], headers=headers).data
    return re.search(r"background: (\w+)", page)[1]


def test_the_shop_shows_each_shopper_their_arm_and_tracks_orders(worker):
    def outcomes_routed():
        return float(re.search(r'events_total\{kind="outcome"\} (\S+)', worker.request("/metrics")[1])[1])

    before = outcomes_routed()
    with shop(worker.url, 60) as browser:
        assert re.match("shopper=[0-9a-f]{32};", browser.request("GET", "/").headers["Set-Cookie"])
        for shopper in (uuid.UUID(int=number).hex for number in range(1, 11)):
            colour = buy(browser, shopper)
            _, decision = worker.request("/v1/assign", {"experiment": "checkout", "unit": shopper})
            assert (decision["reason"], decision["arm"]) == ("sticky", colour.replace("grey", "control"))
    eventually(lambda: outcomes_routed() >= before + 20)


def test_the_shop_sells_while_no_worker_answers():
    with shop(f"http://127.0.0.1:{free_ports(1)[0]}", 0.1) as browser:
        assert buy(browser, uuid.uuid4().hex) == "grey"
