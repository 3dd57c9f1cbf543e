import re

import numpy as np
import pytest
from msgspec.structs import replace
from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

from stream_app.engine.learn.status import status_of
from stream_app.model.status import AppendedMetric
from stream_app.service import segment_series, statuses
from stream_app.service.metrics import KEEP_FINISHED_S, ExperimentCollector
from stream_app.service.statuses import MAX_ARMS_FOR_ALL_PAIRS
from stream_app.views.piles import Pile
from tests.support.prometheus import promtool
from tests.support.statuses import FIRST_RESULTS_MS, Overruled, eventful
from tools.kafka.local import REPO
from tools.support.past import Past
from tools.support.segmented import backend_of, opposed, played

METRICS = [
    {"name": "purchase"},
    {"name": "revenue", "kind": "sum", "range": [0, 50]},
    {"name": "refund", "better": "lower"},
]
ODD = 'a "quoted" \\ {arm="x"} é'


def registry_of(backend, **overruled):
    backend.health.registry.register(ExperimentCollector(backend, Overruled(overruled)))
    return backend.health.registry


def scrape(registry):
    """Values by name, without the prefix, and then by their labels' values in the labels' order of name."""
    values = {}
    for family in text_string_to_metric_families(generate_latest(registry).decode()):
        for sample in family.samples:
            key = tuple(value for _, value in sorted(sample.labels.items()))
            values.setdefault(sample.name.removeprefix("armstream_"), {})[key] = sample.value
    return values


@pytest.fixture(scope="module")
def shop():
    rates = [[0.1, 0.2, 0.1], [0.2, 0.4, 0.02], [0.1, 0.3, 0.01]]
    past = Past().add("shop", ["control", "green", ODD], METRICS, exploration_decay=0, cycle="none")
    return past.run("shop", rates, 30_000, rounds=10, late=2, unmatched=3)


def test_series_hold_the_numbers_of_the_status(shop):
    values, status = scrape(registry_of(shop.backend())), status_of(shop.table.experiments["shop"])
    for part in ("estimate", "lower", "upper"):
        assert values[f"effect_{part}"] == {
            (e.arm, "shop", e.metric, e.versus): getattr(e, part) for e in status.effects
        }
        assert values[f"regret_{part}"] == {("shop",): getattr(status.regret, part)}
    for name, field in {
        "lift_estimate": "lift",
        "lift_lower": "lift_lower",
        "lift_upper": "lift_upper",
    }.items():
        assert values[name] == {
            (e.arm, "shop", e.metric): getattr(e, field) for e in status.effects if e.versus == "control"
        }
    assert values["propensity"] == {(arm.arm, "shop"): arm.propensity for arm in status.arms}
    assert values["winner"] == {(arm.arm, "shop"): arm.arm == status.winner for arm in status.arms}
    assert sum(values["units_total"].values()) == sum(values["closed_units_total"].values()) == 30_000
    assert values["conversions_total"]["shop", "purchase"] == sum(shop.table.experiments["shop"].sums[0])
    assert values["late_outcomes_total"] == {("shop",): 20}
    assert values["unmatched_outcomes_total"] == {(): 30}
    assert values["sample_ratio_mismatch"] == {("shop",): 0}


def test_series_hold_the_verdict_the_warnings_and_what_open_windows_show(shop):
    status = eventful(shop.table.experiments["shop"], "trade_off")
    status.arms[1].so_far["revenue"] = -12.5
    values = scrape(registry_of(shop.backend(), shop=status))
    assert values["verdict"] == {("green", "shop", "trade_off"): 1}
    assert values["verdict_info"] == {("shop", "It is trade_off", "Act on trade_off."): 1}
    assert [key for key, value in values["warning"].items() if value] == [("capped", "shop")]
    assert values["arm_disabled"] == {("control", "shop"): 0, ("green", "shop"): 0, (ODD, "shop"): 1}
    assert values["first_results_timestamp_seconds"] == {("shop",): FIRST_RESULTS_MS / 1000}
    assert (len(values["so_far"]), values["so_far"]["green", "shop", "revenue"]) == (9, -12.5)
    assert values["recent_effect_estimate"] == {
        key: -value for key, value in values["effect_estimate"].items()
    }
    assert values["recent_effect_lower"] == {key: -value for key, value in values["effect_upper"].items()}
    assert "recent_effect_upper" not in values


def test_harm_follows_the_direction_of_each_watched_metric(shop):
    assert scrape(registry_of(shop.backend()))["harmed"] == {
        ("green", "shop", "revenue"): 0,
        ("green", "shop", "refund"): 1,
        (ODD, "shop", "revenue"): 1,
        (ODD, "shop", "refund"): 0,
    }


def test_units_that_defy_their_propensities_are_a_mismatch():
    past = Past().add("e", "ab", policy="uniform").run("e", [[0.1, 0.1]], 20_000, shares=[0.55, 0.45])
    assert scrape(registry_of(past.backend()))["sample_ratio_mismatch"] == {("e",): 1}


def test_a_new_experiment_starts_at_zero_and_has_no_effect_yet():
    values = scrape(registry_of(Past().add("e", "ab", METRICS).backend()))
    assert values["units_total"] == {("a", "e"): 0, ("b", "e"): 0}
    assert set(values["harmed"].values()) == {0}
    assert (
        not {"effect_estimate", "effect_lower", "lift_upper", "next_close_timestamp_seconds"} & values.keys()
    )


def test_series_go_when_learn_leaves_the_worker(shop):
    backend = shop.backend()
    registry = registry_of(backend)
    assert scrape(registry)["learner"] == {(): 1}
    backend.learns = False
    values = scrape(registry)
    assert values["learner"] == {(): 0}
    assert not any("shop" in key for series in values.values() for key in series)
    assert "unmatched_outcomes_total" not in values


@pytest.mark.parametrize(("arms", "pairs"), [(MAX_ARMS_FOR_ALL_PAIRS, 45), (11, 10), (100, 99)])
def test_many_arms_have_only_their_pairs_against_the_control(arms, pairs):
    past = Past().add("e", map(str, range(arms))).run("e", [np.full(arms, 0.1)], 10_000, rounds=3)
    values = scrape(registry_of(past.backend()))
    assert len(values["effect_estimate"]) == len(values["pair_info"]) == pairs
    assert sum(key[-1] == "0" for key in values["effect_estimate"]) == arms - 1


def wide(*names):
    past, rates = Past(), np.full((5, 50), 0.5)
    rates[3, 7] = 0
    for name in names:
        past.add(name, map(str, range(50)), [{"name": f"m{n}"} for n in range(5)], policy="uniform")
        past.run(name, rates, 50_000, rounds=2)
    return past, rates


def test_a_wide_experiment_has_series_by_arm_for_its_optimised_metric_and_for_proven_harm():
    values = scrape(registry_of(wide("e")[0].backend()))
    for name in ("so_far", "effect_estimate", "lift_lower"):
        assert {key[2] for key in values[name]} == {"m0"}
    assert values["harmed"] == {("7", "e", "m3"): 1}
    assert len(values["conversions_total"]) == 5


def test_wide_experiments_take_turns_to_be_judged_but_units_and_commands_show_at_once(monkeypatch):
    monkeypatch.setattr(statuses, "CELLS_AN_OVERVIEW", 1)
    (past, rates), cache = wide(*"abc"), statuses.StatusCache()
    rows = past.table.experiments
    assert len(cache.overview(rows.values())["a"].effects) == 5 * 49
    for name in "abc":
        past.run(name, rates, 100, rounds=1)
    past.change("c", "paused")
    first, second = cache.overview(rows.values()), cache.overview(rows.values())
    assert [(each.units, each.closed) for each in first.values()] == [
        (50_100, n) for n in (50_100, 50_000, 50_100)
    ]
    assert (first["c"].state, second["b"].closed) == ("paused", 50_100)
    assert cache.of(rows["a"]) == status_of(rows["a"])


def test_a_finished_experiment_keeps_its_series_for_a_day(monkeypatch):
    past = Past(start_ms=10**12).add("done", "ab").add("live", "ab").change("done", "shipped", "b")
    registry = registry_of(past.backend())
    monkeypatch.setattr("time.time", lambda: 10**9 + KEEP_FINISHED_S - 1)
    values = scrape(registry)
    assert values["experiment_state"]["done", "shipped"] == values["propensity"]["b", "done"] == 1
    assert values["experiment_state"]["done", "running"] == 0
    monkeypatch.setattr("time.time", lambda: 10**9 + KEEP_FINISHED_S + 1)
    assert scrape(registry)["epoch"] == {("live",): 0}


def test_a_scrape_recomputes_only_the_experiments_that_moved(monkeypatch):
    past, computed = Past().add("still", "ab").add("moving", "ab"), []
    monkeypatch.setattr(
        statuses, "status_of", lambda row, **how: computed.append(row.config.name) or status_of(row, **how)
    )
    registry = registry_of(past.backend())
    scrape(registry)
    past.run("moving", [[0.1, 0.1]], 100, rounds=1)
    assert sum(scrape(registry)["units_total"].values()) == 100
    assert computed == ["still", "moving", "moving"]


@pytest.fixture(scope="module")
def split():
    return opposed(name="split")


def test_series_hold_each_segments_numbers_and_a_ratios_effects(split):
    values, status = scrape(registry_of(backend_of(split))), split.status()
    own = dict(zip(("platform=ios", "platform=android"), status.segments, strict=False))
    for part in ("estimate", "lower", "upper"):
        assert values[f"segment_effect_{part}"] == {
            ("green", "split", e.metric, label): getattr(e, part) for label in own for e in own[label].effects
        }
        assert values[f"segment_gain_{part}"] == {("split",): getattr(status.segment_gain, part)}
    for name, field in (("segment_units_total", "units"), ("segment_propensity", "propensity")):
        assert values[name] == {(a.arm, "split", x): getattr(a, field) for x in own for a in own[x].arms}
    assert set(values["segment_verdict"]) == {
        ("green", "green", "split", "trade_off", "platform=ios"),
        ("control", "control", "split", "ship", "platform=android"),
    }
    assert values["segment_dissent"] == {("control", "split", "platform=android"): 1}
    assert values["segments_left_out"] == {("split", "all"): 0, ("split", "watched"): 0}
    ratio = "green", "split", "order_value"
    assert values["effect_lower"][*ratio, "control"] < -10 < values["effect_upper"][*ratio, "control"]
    assert (values["harmed"][ratio], ratio in values["so_far"]) == (1, False)


@pytest.mark.parametrize(
    ("each", "in_all", "left_out"),
    [
        (80, 150, {"few": (0, 0), "many": (0, 7)}),
        (80, 80, {"few": (0, 0), "many": (3, 5)}),
        (10, 80, {"few": (1, 1), "many": (7, 1)}),
        (80, 10, {"few": (2, 0), "many": (8, 0)}),
    ],
)
def test_past_a_bound_the_smallest_segments_lose_their_series_and_are_counted(
    monkeypatch, each, in_all, left_out
):
    """A segment has up to 9 series, and 6 more for its watched metrics."""
    monkeypatch.setattr(segment_series, "MAX_SERIES", in_all)
    monkeypatch.setattr(segment_series, "MAX_SERIES_AN_EXPERIMENT", each)
    rates = {f"p{n}": [0.5, 0.5] for n in range(8)}
    many = played(rates, 800, 1, np.arange(1, 9) ** 2 / 204, name="many")
    values = scrape(registry_of(backend_of(opposed(name="few"), many)))
    labelled = [key for name in values for key in values[name] if key and key[-1].startswith("platform=")]
    assert len(labelled) <= in_all
    for name, (lacking_all, lacking_watched) in left_out.items():
        assert sum(name in key for key in labelled) <= each
        assert [values["segments_left_out"][name, x] for x in ("all", "watched")] == [
            lacking_all,
            lacking_watched,
        ]
    shown = {key[-1] for key in labelled if "many" in key}
    assert shown == {f"platform=p{n}" for n in range(left_out["many"][0], 8)}
    if left_out["few"][0] == 1:
        assert {key[-1] for key in labelled if "few" in key} == {"platform=android"}, "since it disagrees"


def test_promtool_finds_no_fault(shop, split):
    backend = backend_of(split)
    backend.table.experiments |= shop.table.experiments
    checked = promtool("check", "metrics", input=generate_latest(registry_of(backend)).decode())
    assert (checked.returncode, checked.stdout + checked.stderr) == (0, "")


def test_the_reference_lists_every_metric_with_its_labels(shop, split):
    backend, status = backend_of(split), eventful(shop.table.experiments["shop"])
    backend.table.experiments |= shop.table.experiments
    backend.table.checkpoint = replace(shop.table.checkpoint, next_close_ms={0: 1})
    status.effects[0].recent.upper = 1
    status.appended_metrics = [AppendedMetric("refund", 1, {"green": 1})]
    backend.health.lag["topic", 0] = backend.health.watermarks_ms[0] = backend.health.cut_deadline_ms = 1
    backend.health.count({("source_records", "web", "skipped"): 1})
    backend.health.held["web", "unavailable"] = 1
    backend.health.piles = [Pile("topic", None, 5, False, 1, "they are too large", False)]
    backend.health.request_latency.labels("/", 200).observe(1)
    exported = {}
    for family in registry_of(backend, shop=status).collect():
        name = family.name + ("_total" if family.type == "counter" else "")
        if name.startswith("armstream_"):
            exported[name] = {label for sample in family.samples for label in sample.labels} - {"le"}
    rows = re.findall(r"^\| (`armstream_.*?) \|(.*?)\|", (REPO / "docs/monitoring.md").read_text(), re.M)
    documented = {
        name: set(re.findall(r"\w+", labels)) for names, labels in rows for name in re.findall(r"\w+", names)
    }
    assert documented == exported
