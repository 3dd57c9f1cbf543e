"""Logs with several rows a unit."""

import json
import uuid

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

from stream_app.analysis import analyze
from stream_app.errors import ArmstreamError

TWO_USERS = "user_id,arm,reward\n" + "u1,control,0\n" * 100 + "u2,new,1\n" * 100
UUID = "7d1e9b3c-2f4a-4b8d-a5c6-e7f8a9b0c1d2"


def means(analysis):
    return [(arm.units, pytest.approx(arm.mean)) for arm in analysis.arms]


def is_significant(analysis):
    (effect,) = analysis.effects
    return not effect.lower <= 0 <= effect.upper


@pytest.fixture(params=["csv", "jsonl", "parquet"])
def saved(request, read, tmp_path):
    """Analyses columns in each format."""

    def saved(columns, **options):
        rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
        if request.param == "parquet":
            pyarrow.parquet.write_table(pa.table(columns), tmp_path / "log.parquet")
            return analyze(tmp_path / "log.parquet", arm="arm", reward="reward", **options)
        if request.param == "jsonl":
            kept = ({key: value for key, value in row.items() if value is not None} for row in rows)
            return read("\n".join(map(json.dumps, kept)), **options)
        lines = [columns, *(["" if value is None else str(value) for value in row.values()] for row in rows)]
        return read("\n".join(map(",".join, lines)), **options)

    return saved


def test_two_users_prove_nothing_however_many_rows_they_have(read):
    with pytest.raises(ArmstreamError, match=r"line 3: 'user_id' is 'u1'; .* 100 rows.*--unit 'user_id'"):
        read(TWO_USERS)
    by_user = read(TWO_USERS, unit="user_id")
    assert (means(by_user), is_significant(by_user)) == ([(1, 0), (1, 1)], False)
    assert means(read(TWO_USERS, independent_rows=True)) == [(100, 0), (100, 1)]


def test_intervals_cover_when_users_return_and_rows_alone_would_not(study):
    random, runs, missed = np.random.default_rng(0), 60, {"unit": 0, "rows": 0}
    for _ in range(runs):
        unit = random.permutation(np.arange(200).repeat(20))
        arm, habit = random.integers(2, size=200), random.beta(0.2, 0.4, 200)
        rows = {"arm": arm[unit], "reward": random.random(len(unit)) < habit[unit]}
        missed["rows"] += is_significant(study(rows))
        missed["unit"] += is_significant(study(rows | {"unit": unit}, reward_range=(0, 20)))
        missed["unit"] += is_significant(study(rows | {"unit": unit}))
    assert missed["unit"] <= 0.05 * runs < 0.25 * runs < missed["rows"]


@pytest.mark.parametrize(
    ("reward", "reward_range", "expected", "capped"),
    [
        ([1, 1, 0, 0, 0, 1], None, [(2, 0.5), (1, 1)], 0),
        ([1, 1, 0, 0, 0, 1], (0, 1), [(2, 0.5), (1, 1)], 0),
        ([1, 1, 0, 0, 0, 1], (0, 5), [(2, 1), (1, 1)], 0),
        ([60, 70, 5, 0, 30, -10], None, [(2, 67.5), (1, 20)], 0),
        ([60, 70, 5, 0, 130, -50], (0, 100), [(2, 52.5), (1, 80)], 1),
    ],
)
def test_a_conversion_is_any_and_an_amount_is_summed_and_then_capped(
    saved, reward, reward_range, expected, capped
):
    columns = {"who": [7, 7, 8, 8, 9, 9], "arm": list("aaaabb"), "reward": reward}
    result = saved(columns, unit="who", reward_range=reward_range)
    assert (means(result), result.capped_units) == (expected, capped)


@pytest.mark.parametrize(
    ("one", "other", "units"),
    [
        (UUID, UUID.upper(), 1),
        (UUID, f"{{{UUID}}}", 1),
        ("u1", " u1 ", 1),
        ("42", "42.0", 1),
        ("aB", "Ab", 2),
        ("007", "7", 2),
        (2**62, 2**62 + 1, 2),
    ],
)
def test_spellings_of_one_id_are_one_unit(saved, one, other, units):
    columns = {"uid": [one, other, type(one)(5)], "arm": list("aab"), "reward": [0, 1, 0]}
    assert saved(columns, unit="uid").arms[0].units == units


@pytest.mark.parametrize(
    "ids",
    [
        pa.array([uuid.UUID(UUID).bytes] * 2 + [uuid.UUID(int=2**127).bytes], pa.uuid()),
        pa.array(["x", "x", "y"]).dictionary_encode(),
        pa.array([12345678901234.0, 12345678901234.0, 5.0]),
    ],
    ids=["uuid", "dictionary", "float"],
)
def test_parquet_types_of_id(study, ids):
    assert means(study({"unit": ids, "arm": list("aab"), "reward": [0, 1, 0]})) == [(1, 1), (1, 0)]


@pytest.mark.parametrize(
    "nobody", ["undefined", "null", "NULL", "\\N", "None", "[object Object]", "", None, "1.23457E+15"]
)
def test_a_placeholder_is_no_unit(saved, nobody):
    columns = {"user_id": ["u1", nobody, nobody, "u2"], "arm": list("aabb"), "reward": [0, 1, 0, 1]}
    with pytest.raises(ArmstreamError, match="; that is a placeholder") as refusal:
        saved(columns, unit="user_id")
    assert f"'user_id' is {repr(nobody) if nobody else 'empty'};" in str(refusal.value)
    assert saved(columns).units == 4


def test_a_unit_in_two_arms_counts_for_its_first_if_that_is_known(read):
    text = "id,arm,reward,t\n1,b,1,9\n1,a,0,3\n2,b,0,4\n"
    with pytest.raises(ArmstreamError, match=r"line 3: 'id' is '1'; .* another arm .*give --order"):
        read(text, unit="id")
    with pytest.raises(ArmstreamError, match=r"line 3: .*break the tie"):
        read(text.replace(",9", ",3"), unit="id", order="t")
    result = read(text, unit="id", order="t")
    assert means(result) == [(1, 1), (1, 0)]
    assert any("more than one arm, which count with their first: 1." in note for note in result.notes)


def test_a_unit_is_weighted_by_its_first_propensity(read):
    text = "id,arm,reward,p,t\n1,a,1,1,9\n1,a,0,0.25,1\n2,a,0,0.5,2\n3,b,0,0.5,3\n"
    with pytest.raises(ArmstreamError, match="another propensity"):
        read(text, unit="id", propensity="p")
    assert read(text, unit="id", propensity="p", order="t").arms[0].mean == pytest.approx(4 / 6)


def test_units_are_in_the_order_of_their_first_rows(study):
    random = np.random.default_rng(1)
    units = {"arm": random.integers(2, size=300), "reward": random.random(300), "order": np.arange(300)}
    later = units | {"reward": np.zeros(300), "order": 300 + random.permutation(300)}
    rows = {name: np.concatenate([later[name], units[name]]) for name in units}
    by_unit = study(rows | {"unit": np.arange(600) % 300}, split="even")
    assert by_unit.effects == study(units, split="even").effects


IDS = (
    "user_id,userId,User ID,uid,visitor,customer_id,unit,anonymous_id,email,E-Mail,id,user_pseudo_id,"
    "fullVisitorId,$distinct_id,device_id,hashed_user_id,username,session_id"
)
NOT_IDS = (
    "experiment_id,variant_id,campaign_id,item_id,country,user_feature_0,user_type,new_user,is_customer,"
    "device,ad_unit_id,unit_price,opened_email,users,user_agent,paid,customer_segment_id"
)


@pytest.mark.parametrize("name", IDS.split(","))
def test_an_id_column_is_refused_by_name_only_if_it_repeats(saved, name):
    columns = {"arm": list("aabbb"), "reward": [0, 1, 0, 1, 1]}
    assert saved(columns | {name: [None, "x", "y", "z", None]}).units == 5
    with pytest.raises(ArmstreamError, match="is on 2 rows") as refusal:
        saved(columns | {name: [None, "x", "y", "y", "z"]})
    assert f"--unit {name!r}" in str(refusal.value)


def test_other_columns_may_repeat(saved):
    columns = {name: list("xxyy") for name in NOT_IDS.split(",")}
    assert saved(columns | {"account_id": [7] * 4, "arm": list("aabb"), "reward": [0, 1, 0, 1]}).units == 4


def test_a_nested_column_is_not_taken_for_ids(tmp_path):
    columns = {"user": [{"plan": plan} for plan in "xyxy"], "arm": list("aabb"), "reward": [0, 1, 0, 1]}
    pyarrow.parquet.write_table(pa.table(columns), tmp_path / "log.parquet")
    assert analyze(tmp_path / "log.parquet", arm="arm", reward="reward").units == 4


def test_a_unit_is_found_across_the_blocks_of_a_large_file(read):
    rows = "".join(f"user-{i % 100_000},{'ab'[i % 2]},{int(i >= 100_000)}\n" for i in range(150_000))
    assert means(read("id,arm,reward\n" + rows, unit="id")) == [(50_000, 0.5), (50_000, 0.5)]


def test_ids_that_a_float_has_rounded_are_refused(study):
    with pytest.raises(ArmstreamError, match=r"row 1: 'unit' is 1e\+18; .*rounded"):
        study({"unit": [1e18, 1e18, 2e18], "arm": list("aab"), "reward": [0, 1, 0]})


@pytest.mark.parametrize("other", [{"count": "n"}, {"independent_rows": True}])
def test_a_row_is_one_thing(read, other):
    with pytest.raises(ArmstreamError, match="--unit cannot go with"):
        read(TWO_USERS, unit="user_id", **other)
