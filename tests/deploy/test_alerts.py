import re

import yaml
from prometheus_client import generate_latest

from stream_app.service.metrics import ExperimentCollector
from stream_app.service.statuses import StatusCache
from stream_app.views.verdict_style import NEED_A_DECISION
from tests.support.prometheus import RULES, promtool
from tools.kafka.local import REPO
from tools.support.past import Past

CASES = RULES.with_name("rules_test.yml")
ALERTS = {rule["alert"] for group in yaml.safe_load(RULES.read_text())["groups"] for rule in group["rules"]}


def test_the_rules_pass_their_cases():
    for command in (("check", "rules", "--lint-fatal", RULES), ("test", "rules", CASES)):
        ran = promtool(*command)
        assert ran.returncode == 0, ran.stdout + ran.stderr


def test_every_alert_has_a_case_that_fires_and_one_that_does_not():
    cases = [
        case
        for test in yaml.safe_load(CASES.read_text())["tests"]
        for case in test.get("alert_rule_test", [])
    ]
    covered = {(case["alertname"], "exp_alerts" in case) for case in cases}
    assert covered == {(alert, fires) for alert in ALERTS for fires in (True, False)}


def test_every_verdict_that_needs_a_decision_has_one_alert_and_no_other_has_any():
    assert sorted(re.findall(r'armstream_verdict{kind="(\w+)"}', RULES.read_text())) == sorted(
        NEED_A_DECISION
    )


def test_every_alert_has_a_runbook():
    assert set(re.findall(r"^### (Armstream\w+)", (REPO / "docs/monitoring.md").read_text(), re.M)) == ALERTS


def test_the_rules_read_only_metrics_that_a_worker_exports():
    backend = Past().backend()
    backend.health.cut_deadline_ms = 1
    backend.health.registry.register(ExperimentCollector(backend, StatusCache()))
    exported = re.findall(r"^# TYPE (\w+)", generate_latest(backend.health.registry).decode(), re.M)
    assert set(re.findall(r"armstream_\w+", RULES.read_text())) <= set(exported)
