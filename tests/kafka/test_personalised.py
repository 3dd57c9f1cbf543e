"""A personalised experiment with covariates and a ratio, on a real broker."""

import json

import msgspec

from stream_app.model.status import Status
from tests.audit.archived import rows_of
from tests.upkeep.stored import stored_bytes
from tools.support.app import CONFIG, NAMES, Visit, recount, visitors
from tools.support.queries import segment_totals, table_totals
from tools.support.workers import Worker, armstream, new_prefix

UNITS = 300


def visit(worker, round_):
    visits = visitors(round_, UNITS)
    code, decisions = worker.request("/v1/assign", list(map(Visit.exposure, visits)))
    for each, decision in zip(visits, decisions, strict=True):
        each.decision = decision
    outcomes = [outcome for each in visits for outcome in each.outcomes()]
    assert (code, worker.request("/v1/outcomes", outcomes)[0]) == (200, 202)
    return visits


def test_each_segment_is_drawn_counted_and_exported_by_itself(kafka, tmp_path):
    config, target = tmp_path / "app.toml", ("--broker", kafka.address, "--topic-prefix", new_prefix())
    config.write_text(CONFIG.replace('window = "100ms"', 'window = "3s"').replace('"1h"', '"3s"'))
    with Worker(*target, "--config", config, "--shards", 2) as worker:
        visits = visit(worker, 0)
        worker.wait_status(NAMES[0], closed=UNITS)
        visits += visit(worker, 1)
        statuses = [msgspec.convert(worker.wait_status(name, closed=2 * UNITS), Status) for name in NAMES]
    books = recount(visits)
    assert segment_totals(statuses) == books
    ios, android = (
        next(
            each.decision
            for each in reversed(visits)
            if (each.experiment, each.platform, each.decision["arm"]) == (NAMES[0], *liked)
        )
        for liked in (("ios", "green"), ("android", "control"))
    )
    assert min(ios["propensity"], android["propensity"]) > 0.6
    exported = armstream("export", *target, "--out", tmp_path / "out", "--json")
    assert json.loads(exported.stdout)["difference"] is None
    assert table_totals(tmp_path / "out", books, by_segment=True) == books
    kept = {row["unit"]: dict(row["covariates"] or ()) for row in rows_of(tmp_path / "out", "units")}
    assert kept == {each.unit: each.covariates for each in visits}
    assert not any(b"platinum" in data for data in stored_bytes(target).values())
