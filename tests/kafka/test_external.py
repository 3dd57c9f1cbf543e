"""An experiment whose arms another system chose, over HTTP to a worker on a real broker."""

import html
import random
from collections import Counter
from uuid import UUID

from tools.support.workers import Worker, armstream, eventually, new_prefix

CONFIG = """
[experiments.shadow]
arms = ["a", "b"]
policy = "external"
weights = [80, 20]
metrics = [{ name = "purchase" }]
window = "4s"
grace = "1s"

[experiments.own]
arms = ["a", "b"]
metrics = [{ name = "purchase" }]
window = "4s"
grace = "1s"
"""
IDS = [str(UUID(int=random.Random(seed).getrandbits(128))) for seed in range(500)]
ARMS = ["b" if number % 5 == 0 else "a" for number in range(len(IDS))]
BUYERS = range(0, len(IDS), 3)


def test_it_is_counted_measured_shown_and_replayed(kafka, tmp_path):
    config, target = (
        tmp_path / "experiments.toml",
        ("--broker", kafka.address, "--topic-prefix", new_prefix()),
    )
    config.write_text(CONFIG)
    shown = [
        {"experiment": "shadow", "unit": u.upper(), "arm": arm} for u, arm in zip(IDS, ARMS, strict=True)
    ]
    crossing = [{"experiment": "shadow", "unit": unit, "arm": "b", "propensity": 0.5} for unit in IDS[1:4]]
    own = [{"experiment": "own", "unit": unit} for unit in IDS]
    with Worker(*target, "--config", config, "--shards", 2) as worker:
        code, decisions = worker.request("/v1/assign", shown + crossing + own)
        outcomes = [{"unit": IDS[n], "metric": "purchase", "experiment": "shadow"} for n in BUYERS]
        assert (code, worker.request("/v1/outcomes", outcomes)[0]) == (200, 202)
        assert [(d["unit"], d["arm"], d["propensity"], d["reason"]) for d in decisions[: -len(own)]] == [
            *((each["unit"], each["arm"], {"a": 0.8, "b": 0.2}[each["arm"]], "new") for each in shown),
            *((each["unit"], "a", 0.8, "sticky") for each in crossing),
        ]
        for path, event, field in [
            ("/v1/assign", own[0] | {"experiment": "shadow"}, "arm"),
            ("/v1/assign", own[0] | {"arm": "a"}, "arm"),
            ("/v1/outcomes", outcomes[0] | {"experiment": "shade"}, "shade"),
        ]:
            code, body = worker.request(path, event)
            assert (code // 100, field in str(body)) == (4, True), body

        status = worker.wait_status("shadow", closed=len(IDS), units_in_two_arms=3)
        bought = Counter(ARMS[number] for number in BUYERS)
        assert [(arm["closed"], arm["totals"]["purchase"]) for arm in status["arms"]] == [
            (400, bought["a"]),
            (100, bought["b"]),
        ]
        assert not any(
            arm["totals"]["purchase"] for arm in worker.wait_status("own", closed=len(IDS))["arms"]
        )
        eventually(lambda: 'units_in_two_arms_total{experiment="shadow"} 3' in worker.request("/metrics")[1])
        (warning,) = (each for each in status["warnings"] if each["code"] == "two_arms")
        code, page = worker.request("/?experiment=shadow")
        assert (code, warning["text"] in html.unescape(page)) == (200, True)
    replayed = armstream("replay", *target)
    assert replayed.returncode == 0, replayed.stdout + replayed.stderr
