"""Grafana itself is not run: this fills in the variables as it would, and asks a real Prometheus."""

import itertools
import json
import math
import re
import runpy
import time

import pytest
import yaml
from kafka import KafkaProducer

from tests.support.prometheus import Prometheus, promtool, scraping
from tools.kafka.local import REPO, free_ports
from tools.support.workers import Worker, armstream, eventually, new_prefix

GRAFANA = REPO / "deploy/grafana"
DASHBOARD = GRAFANA / "dashboards/armstream.json"
NAME, GREEN = 'Ann\'s "shop" (v2.1)', 'green "a|b"'
SHARDS, UNITS = 4, 3_000
ODD_SEGMENT = f"app={NAME}"
CONFIG = f"""
[experiments.{json.dumps(NAME)}]
arms = {json.dumps(["control", GREEN, "blue"])}
metrics = [{{ name = "purchase" }}, {{ name = "refund", kind = "sum", range = [0, 1], better = "lower" }}]
window = "100ms"
grace = "5s"
segments = {{ app = {json.dumps([NAME])} }}
"""


def test_the_dashboard_is_what_its_generator_writes():
    generated = runpy.run_path(str(GRAFANA / "generate.py"))["dashboard_json"]()
    assert DASHBOARD.read_text() == generated, "run python deploy/grafana/generate.py"


def test_the_provisioned_data_source_is_of_the_kind_that_the_dashboard_picks():
    (source,) = yaml.safe_load((GRAFANA / "provisioning/datasources/prometheus.yml").read_text())[
        "datasources"
    ]
    picker = json.loads(DASHBOARD.read_text())["templating"]["list"][0]
    assert (picker["name"], picker["query"]) == ("datasource", source["type"])


def filled(text, chosen):
    quoted = {name: '"{}"'.format(value.replace('"', '\\"')) for name, value in chosen.items()}
    return re.sub(r"\$\{(\w+):doublequote}", lambda m: quoted[m[1]], text).replace("$__rate_interval", "5m")


def picker_options(prometheus, board):
    options = {}
    for variable in board["templating"]["list"][1:]:
        series, label = re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]).groups()
        match = filled(series, {name: values[0] for name, values in options.items()})
        options[variable["name"]] = prometheus.api(f"label/{label}/values", **{"match[]": match})
    return options


def panel_lines(prometheus, board, options):
    """The last value of every line of every panel, by row, panel and legend, with repeats expanded."""
    lines, row = {}, None
    for panel in (each for outer in board["panels"] for each in (outer, *outer.get("panels", []))):
        row = panel if panel["type"] == "row" else row
        repeats = [each["repeat"] for each in (row, panel) if "repeat" in each]
        for target, values in itertools.product(
            panel.get("targets", []), itertools.product(*(options[name] for name in repeats))
        ):
            chosen = {name: options[name][0] for name in ("job", "experiment", "segment")}
            query, now = filled(target["expr"], chosen | dict(zip(repeats, values, strict=True))), time.time()
            found = prometheus.api("query_range", query=query, start=now - 2, end=now, step=1)["result"]
            own = lines.setdefault((panel["title"], target["legendFormat"], *values), {})
            for series in found:
                labels = re.findall(r"{{(\w+)}}", target["legendFormat"])
                legend = tuple(series["metric"][label] for label in labels)
                assert legend not in own, f"two lines of {panel['title']} have one legend"
                own[legend] = float(series["values"][-1][1])
    return lines


def owners(prometheus, name, label):
    """For each value of the label, the workers that export it."""
    found = {}
    for labels, _ in prometheus.query(f"armstream_{name}"):
        found.setdefault(labels[label], set()).add(int(labels["instance"].rpartition(":")[2]))
    return found


def firing(prometheus):
    return {labels["alertname"] for labels, _ in prometheus.query('ALERTS{alertstate="firing"}')}


def shop(worker):
    """Green sells most, and all that it sells comes back. For a third of the units, the control wins."""
    apps = [NAME if unit % 3 == 0 else "web" for unit in range(UNITS)]
    exposures = [{"experiment": NAME, "unit": n, "attributes": {"app": app}} for n, app in enumerate(apps)]
    decisions = eventually(lambda: (reply := worker.request("/v1/assign", exposures))[0] == 200 and reply[1])
    outcomes = [
        {"unit": decision["unit"], "metric": metric, "ts": decision["ts"], "value": 1}
        for unit, decision in enumerate(decisions)
        if unit % 10 < (8 if decision["arm"] == ("control" if apps[unit] == NAME else GREEN) else 1)
        for metric in ("purchase", "refund")
    ]
    assert worker.request("/v1/outcomes", outcomes)[0] == 202
    return worker.wait_status(NAME, closed=UNITS, winner=GREEN)


def check_panels(prometheus, status):
    board = json.loads(DASHBOARD.read_text())
    options = picker_options(prometheus, board)
    assert options == {
        "job": ["armstream"],
        "experiment": [NAME],
        "metric": ["purchase", "refund"],
        "pair": ["blue vs control", f"blue vs {GREEN}", f"{GREEN} vs control"],
        "segment": [ODD_SEGMENT, "app=other"],
    }
    lines = panel_lines(prometheus, board, options)
    blank = {key for key, own in lines.items() if not any(map(math.isfinite, own.values()))}
    stand_ins = {(title, "no data") for title in ("Verdict", "Next step", "State")}
    stand_ins |= {("Verdict for $segment", "no data"), ("Segments that disagree", "none")}
    assert blank == stand_ins | {("Warnings", "{{code}}"), ("Disabled arms", "{{arm}}")}
    for effect, part in itertools.product(status["effects"], ("estimate", "lower", "upper")):
        pair = f"{effect['arm']} vs {effect['versus']}"
        assert lines["$pair", part, effect["metric"], pair] == {(): effect[part]}
        assert lines["$pair", "recent", effect["metric"], pair] == {(): effect["recent"]["estimate"]}
    assert lines["Allocation", "{{arm}}"] == {(arm["arm"],): arm["propensity"] for arm in status["arms"]}
    assert lines["Regret", "even split"] == {(): pytest.approx(status["regret"]["even_split"])}
    orange = 3
    assert lines["Verdict", "{{headline}}"] == {(status["verdict"]["headline"],): orange}
    assert lines["Next step", "{{next_step}}"] == {(status["verdict"]["next_step"],): 1}
    assert lines["First results", "first results"] == {(): pytest.approx(status["first_results_ms"], abs=1)}
    assert lines["So far per unit entered (not yet evidence)", "{{arm}}", "purchase"] == {
        (arm["arm"],): pytest.approx(arm["so_far"]["purchase"] / arm["units"]) for arm in status["arms"]
    }
    assert lines["Watched metrics", "{{metric}}: {{arm}}"] == {("refund", GREEN): 1, ("refund", "blue"): 0}
    own, parts = status["segments"][0], ("estimate", "lower", "upper")
    assert lines["Segments that disagree", "{{segment}}: {{arm}}"] == {(ODD_SEGMENT, "control"): 1}
    assert lines["Verdict for $segment", "{{kind}}; best arm: {{best_arm}}"] == {("ship", "control"): 1}
    assert lines["Units of $segment", "{{arm}}"] == {(arm["arm"],): arm["units"] for arm in own["arms"]}
    assert len(lines["Effects by segment", "{{segment}}: {{arm}}"]) == 4
    for metric, part in itertools.product(options["metric"], parts):
        assert lines["Gain over the best single arm", part] == {(): status["segment_gain"][part]}
        assert lines["$metric in $segment", "{{arm}}: " + part, metric] == {
            (e["arm"],): e[part] for e in own["effects"] if (e["metric"], e["versus"]) == (metric, "control")
        }
    assert lines["Closed units", "closed"] == {(): UNITS}
    assert lines["Dead letters", "{{reason}}"]["malformed",] > 0
    assert (lines["Workers", "ready"], lines["Workers", "learning"]) == ({(): 2}, {(): 1})


def test_panels_and_alerts_follow_two_workers_through_an_experiment(kafka, tmp_path):
    (tmp_path / "experiments.toml").write_text(CONFIG)
    prefix, ports = new_prefix(), free_ports(2)
    target = "--broker", kafka.address, "--topic-prefix", prefix
    arguments = *target, "--shards", SHARDS, "--config", tmp_path / "experiments.toml"

    def shards_by_owner():
        found = owners(prometheus, "watermark_timestamp_seconds", "shard")
        return sorted(tuple(each) for each in found.values())

    with Prometheus(scraping(*ports)) as prometheus, Worker(*arguments, port=ports[0]) as first:
        eventually(lambda: shards_by_owner() == [(first.port,)] * SHARDS, what=shards_by_owner)
        with Worker(*arguments, port=ports[1]) as second:
            halved = sorted([(first.port,), (second.port,)] * (SHARDS // 2))
            eventually(lambda: shards_by_owner() == halved, what=shards_by_owner)
            assert firing(prometheus) == set()

            status = shop(first)
            producer = KafkaProducer(bootstrap_servers=kafka.address)
            producer.send(f"{prefix}.outcomes", b"not JSON").get(30)
            producer.close()
            alerts = {"ArmstreamTradeOff", "ArmstreamWatchedMetricHarmed", "ArmstreamDeadLetters"}
            alerts.add("ArmstreamSegmentsDisagree")
            closed = "sum(armstream_closed_units_total offset 2s)"
            eventually(lambda: prometheus.query(closed) == [({}, UNITS)] and firing(prometheus) == alerts)
            check_panels(prometheus, status)
            raised = {alert["labels"]["alertname"]: alert for alert in prometheus.api("alerts")["alerts"]}
            assert raised["ArmstreamTradeOff"]["annotations"] == {
                "summary": f"{NAME}: {status['verdict']['headline']}.",
                "next_step": status["verdict"]["next_step"],
            }
            # A worker's own counters come from both. Everything else must come from one.
            own = "events|dead_letters|expired|unlogged|notifications|decision_latency|http|ready|learner"
            series = prometheus.query(f'{{__name__=~"armstream_.+", __name__!~"armstream_({own}).*"}}')
            distinct = {frozenset((labels | {"instance": ""}).items()) for labels, _ in series}
            assert len(distinct) == len(series) > 50
            assert not prometheus.query("armstream_next_close_timestamp_seconds"), "no window is open"
            for worker in (first, second):
                assert promtool("check", "metrics", input=worker.request("/metrics")[1]).returncode == 0

            learner_ports = owners(prometheus, "epoch", "experiment")[NAME]
            learner, heir = sorted((first, second), key=lambda worker: worker.port not in learner_ports)
            assert learner.stop() == 0
            eventually(lambda: owners(prometheus, "effect_upper", "experiment") == {NAME: {heir.port}})
            assert armstream("experiment", "ship", NAME, GREEN, *target).returncode == 0
            eventually(lambda: prometheus.query('armstream_experiment_state{state="shipped"} == 1'))
            eventually(
                lambda: firing(prometheus) <= {"ArmstreamDeadLetters"}, what=lambda: firing(prometheus)
            )
