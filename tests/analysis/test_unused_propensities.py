"""Logs of a bandit that are analysed as if the split had been fixed."""

import re

import duckdb
import numpy as np
import pytest

from stream_app.analysis import analyze
from stream_app.audit.export import export
from stream_app.errors import ArmstreamError
from tools.kafka.local import REPO
from tools.support.shop import PRICES_CENTS, RATES, folder_logs, run_shop

CHANGING = "arm,reward,{}\na,1,0.5\nb,0,0.5\na,1,0.9\nb,1,0.1\n"


@pytest.mark.parametrize(
    "name", ["propensity", "pscore", "propensity_score", "action_prob", "Assignment Probability", "p", "prob"]
)
def test_propensities_that_change_are_refused_by_name(read, name):
    with pytest.raises(ArmstreamError, match=f"column '{name}' looks like .*--propensity '{name}'"):
        read(CHANGING.format(name))
    assert read(CHANGING.format(name), propensity=name).design == "inverse-weighted"


@pytest.mark.parametrize(
    "text",
    [
        "arm;reward;pscore\na;1;0,5\nb;0;0,5\na;1;0,9\n",
        "arm,reward,pscore\na,1,NULL\na,1,0.5\nb,0,0.5\na,1,0.9\n",
        "arm,reward,propensity_pct\na,1,50\nb,0,50\na,1,90\n",
        '{"arm":"a","reward":1}\n{"arm":"b","reward":1,"pscore":0.5}\n{"arm":"b","reward":1,"pscore":0.2}',
    ],
)
def test_however_they_are_written(read, text):
    with pytest.raises(ArmstreamError, match="looks like propensities"):
        read(text)


@pytest.mark.parametrize(
    "text",
    [
        "arm,reward,propensity\na,1,0.6667\nb,0,0.3333\na,1,0.66667\nb,1,\n",
        "arm,reward,p\na,1,20\nb,0,5\na,1,0.5\nb,1,1\n",
        "arm,reward,propensity\na,1,high\nb,0,low\na,1,low\nb,1,low\n",
        CHANGING.format("churn_prob"),
    ],
)
def test_a_fixed_split_and_other_columns_are_harmless(read, text):
    assert [arm.mean for arm in read(text).arms] == [1, 0.5]


def test_a_split_that_is_given_is_believed_with_a_note(read):
    result = read(CHANGING.format("churn_propensity"), split="even")
    assert result.design == "known-split"
    assert any("'churn_propensity' looks like propensities" in note for note in result.notes)


def test_weights_remove_the_bias_that_the_refusal_is_about(study, tmp_path):
    random, late = np.random.default_rng(0), np.arange(40_000) >= 20_000
    chance = np.where(late, 0.9, 0.5)
    arm = random.random(len(late)) < chance
    reward = random.random(len(late)) + 3 * late + 0.8 * arm
    columns = {"arm": arm, "reward": reward}
    assert study(columns).effects[0].lower > 1
    (effect,) = study(columns | {"propensity": np.where(arm, chance, 1 - chance)}).effects
    assert effect.lower < 0.8 < effect.upper < 1.1
    with pytest.raises(ArmstreamError, match="column 'propensity'"):
        analyze(tmp_path / "log.parquet", arm="arm", reward="reward")


def test_an_export_is_analysed_as_the_manual_says(tmp_path, monkeypatch):
    books = run_shop(tmp_path / "data", units=200)
    with folder_logs(tmp_path / "data") as logs:
        export(logs, tmp_path / "archive")
    monkeypatch.chdir(tmp_path / "archive")
    duckdb.sql(re.search(r"```sql\n(.*?)```", (REPO / "docs/analyze.md").read_text(), re.S)[1])
    with pytest.raises(ArmstreamError, match="no row for a unit that scored 0"):
        analyze("rewards.parquet", arm="arm", reward="value", unit="unit")
    with pytest.raises(ArmstreamError, match="column 'propensity' looks like"):
        analyze("../closed.parquet", arm="arm", reward="value")

    result = analyze("../closed.parquet", arm="arm", reward="value", propensity="propensity")
    closed = duckdb.sql("FROM 'units.parquet' WHERE experiment = 'checkout' AND state = 'closed'")
    draws = closed.select("unit, arm, 1 / propensity").fetchall()
    price = np.mean(np.minimum(PRICES_CENTS, 5_000)) / 100
    for arm in result.arms:
        own = [(books[unit, "revenue"], weight) for unit, drawn, weight in draws if drawn == arm.arm]
        rewards, weights = zip(*own, strict=True)
        assert (arm.units, arm.mean) == (len(own), pytest.approx(np.average(rewards, weights=weights)))
        assert arm.lower < RATES[arm.arm] * price < arm.upper
