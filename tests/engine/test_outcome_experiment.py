"""An outcome that names an experiment counts for that one alone."""

import pyarrow.parquet as pq
import pytest

from stream_app.audit.explain import explain
from stream_app.audit.export import export
from stream_app.audit.folder import FolderLogs
from stream_app.engine.route.mapping import Mapper
from stream_app.model.definitions import parse_definitions
from stream_app.model.events import BadEventError
from tools.support.rig import Rig, design, total


@pytest.fixture
def rig():
    rig = Rig(design("checkout"), design("banner"))
    for name in ("checkout", "banner"):
        rig.expose("f0", experiment=name)
    return rig


def so_far(status, metric):
    return sum(arm.so_far[metric] for arm in status.arms)


def test_it_counts_there_and_nowhere_else(rig):
    rig.record("f0", "purchase", experiment="banner")
    rig.record("f0", "revenue", value=5, experiment="checkout")
    rig.record("f0", "revenue", value=20)
    for at, figure in ((1, so_far), (10**6, total)):
        rig.advance(at)
        found = [
            [figure(rig.status(name), m) for m in ("purchase", "revenue")] for name in ("checkout", "banner")
        ]
        assert found == [[0, 25], [1, 20]]
    assert rig.unmatched == 0


def test_an_id_counts_once_in_each_experiment_however_it_was_sent(rig):
    for experiment in ({"experiment": "banner"}, {"experiment": "checkout"}, {}, {"experiment": "banner"}):
        rig.record("f0", "revenue", value=7, id="order", **experiment)
    for at, figure in ((1, so_far), (10**6, total)):
        rig.advance(at)
        assert [figure(rig.status(name), "revenue") for name in ("checkout", "banner")] == [7, 7]


def test_it_waits_for_its_exposure(rig):
    rig.record("new", "purchase", experiment="checkout", ts=1_767_225_600_500)
    rig.advance(100)
    rig.expose("new", at=200)
    assert total(rig.advance(), "purchase") == 1


def test_an_unknown_experiment_is_refused(rig):
    with pytest.raises(BadEventError, match="experiment: there is no experiment 'baner'"):
        rig.record("f0", "purchase", experiment="baner")


def test_a_misspelt_metric_is_told_to_the_named_experiment_alone(rig):
    rig.record_all([{"unit": "f0", "metric": "Purchase", "experiment": "banner"}] * 30)
    rig.advance(1)
    assert "came as 'Purchase'" in rig.status("banner").warnings[0].text
    assert rig.status("checkout").warnings == []


def test_the_audit_tells_where_it_counted(rig, tmp_path):
    rig.record("f0", "purchase", experiment="banner")
    rig.advance()
    logs = FolderLogs(rig.store)
    assert export(logs, tmp_path / "archive").ok
    rows = pq.read_table(tmp_path / "archive/outcomes.parquet").to_pylist()
    assert [(row["experiment"], row["metric"], row["fate"]) for row in rows] == [
        ("banner", "purchase", "counted")
    ]
    told = [explain(logs, name, "f0").outcomes[0] for name in ("banner", "checkout")]
    assert [(each.metric, each.fate) for each in told] == [
        ("purchase", "counted"),
        ("purchase", "other_experiment"),
    ]


def test_text_that_was_not_set_names_no_experiment_and_no_arm(rig):
    assert rig.expose("f0", experiment="banner", arm="")["reason"] == "sticky"
    rig.record("f0", "purchase", experiment="")
    rig.advance(1)
    assert [so_far(rig.status(name), "purchase") for name in ("checkout", "banner")] == [1, 1]


def test_a_rule_that_asks_for_the_experiment_needs_one():
    rules = '[sources.web]\noutcomes = [{ unit = "user", metric = "purchase", experiment = "test" }]'
    (source,) = parse_definitions(rules).sources
    mapped = Mapper(source).map([b'{"user": "f0", "test": ""}'], None)
    assert (mapped.outcomes.events, [problem.field for problem in mapped.problems]) == ([], ["test"])
