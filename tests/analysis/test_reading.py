"""One small log, as people save it: the same result, or a message with the line, the value and the fix."""

import gzip
import json
import re
from decimal import Decimal

import pyarrow as pa
import pytest

from stream_app.analysis import analyze
from stream_app.errors import ArmstreamError

PLAIN = "arm,reward\ncontrol,1\ngrün,1234.5\ncontrol,0\ngrün,0.5\n"
ARMS, REWARDS = ["control", "grün", "control", "grün"], [1, 1234.5, 0, 0.5]
EXPECTED = [("control", 2, pytest.approx(0.5)), ("grün", 2, pytest.approx(617.5))]


def means(analysis):
    return [(arm.arm, arm.units, arm.mean) for arm in analysis.arms]


def json_lines(arms=ARMS, rewards=REWARDS):
    return "".join(json.dumps({"arm": a, "reward": r}) + "\n" for a, r in zip(arms, rewards, strict=True))


SAVED = {
    "plain": (PLAIN, {}),
    "byte-order mark and CRLF": ("\ufeff" + PLAIN.replace("\n", "\r\n"), {}),
    "CR": (PLAIN.replace("\n", "\r"), {}),
    "semicolons under a sep line": ("sep=;\n" + PLAIN.replace(",", ";"), {}),
    "tabs": (PLAIN.replace(",", "\t"), {}),
    "titles": ("Export, week 3\n\nreward,by arm\n" + PLAIN, {}),
    "spaces and capitals": (PLAIN.replace(",", " , ").replace("reward", "Reward"), {}),
    "filler rows": (PLAIN.replace("control,0", "\n  \n,\ncontrol,0") + ",,,\n", {}),
    "decomposed accent": (PLAIN.replace("ü", "u\u0308", 1), {}),
    "booleans": (PLAIN.replace(",1\n", ",TRUE\n").replace(",0\n", ",no\n"), {}),
    "thousands commas": (PLAIN.replace("1234.5", '"1,234.5"'), {"decimal": "point"}),
    "decimal commas": ("arm;reward\ncontrol;1\ngrün;1.234,5\ncontrol;0\ngrün;0,5", {"decimal": "comma"}),
    "missing reward": (PLAIN.replace(",0\n", ",\n"), {"missing_reward": 0}),
    "UTF-16": (PLAIN.encode("utf-16"), {"encoding": "utf-16"}),
    "Windows-1252": (PLAIN.encode("cp1252"), {"encoding": "cp1252"}),
    "gzip": (gzip.compress(PLAIN.encode()), {"name": "log.csv.gz"}),
    "JSON Lines": (json_lines(), {"name": "log.txt"}),
    "JSON Lines, gzip": (gzip.compress(json_lines().encode()), {"name": "log.jsonl.gz"}),
    "JSON Lines, mixed types": (json_lines(rewards=[True, "1234.5", 0, 0.5]), {"name": "log.JSONL"}),
    "JSON Lines, absent key": (
        json_lines().replace(', "reward": 1}', "}"),
        {"name": "log.jsonl", "missing_reward": 1},
    ),
}


@pytest.mark.parametrize(("content", "options"), SAVED.values(), ids=SAVED)
def test_each_way_of_saving_gives_the_same_means(read, content, options):
    assert means(read(content, **options)) == EXPECTED


@pytest.mark.parametrize("kind", [pa.float32(), pa.decimal128(8, 2), pa.string(), pa.large_string()])
def test_parquet_types_give_the_same_means(study, kind):
    reward = pa.array([Decimal(str(r)) for r in REWARDS]).cast(kind)
    assert means(study({"arm": pa.array(ARMS).dictionary_encode(), "reward": reward})) == EXPECTED


@pytest.mark.parametrize(
    "words", ["t f", "T F", "Y N", "yes no", "TRUE FALSE", "True False", "on off", "b'1' b'0'"]
)
def test_booleans_as_databases_export_them(read, words):
    yes, no = words.split()
    text = f"arm,reward\ncontrol,{yes}\ncontrol,{no}\nnew,{yes}\nnew,{yes}\n"
    assert means(read(text)) == [("control", 2, 0.5), ("new", 2, 1)]


@pytest.mark.parametrize("null", ["\\N", "NULL", "(null)", "[NULL]", "<NA>", "nil", "."])
def test_nulls_as_databases_export_them_are_missing(read, null):
    text = f"arm,reward\na,t\na,{null}\nb,f\n"
    with pytest.raises(ArmstreamError, match=r"line 3: .*--missing-reward"):
        read(text)
    assert means(read(text, missing_reward=0)) == [("a", 2, 0.5), ("b", 1, 0)]


@pytest.mark.parametrize(
    ("earlier", "later"),
    [
        ("2026-01-31 12:00:00+02", "2026-01-31 11:00:00.5+00"),
        ("2026-01-31 09:00:00", "2026-01-31 11:00:00.123456"),
        ("2026/01/31 09:00:00", "2026/02/01 08:00:00"),
        ("2026-01-31 09:00:00 UTC", "2026-01-31 11:00:00.123 UTC"),
        ("2026-01-31 12:00:00.000 +0100", "2026-01-31 11:00:00.000 -0800"),
        ("2026-01-31 12:00:00.1234567 +05:30", "2026-01-31 11:00:00.000 Z"),
        ("2026-01-31 12:00:00 +0200 EET", "2026-01-31 11:00:00 +0000 UTC"),
        ("2026-01-31T12:00+02:00[Europe/Riga]", "2026-01-31T11:00Z[UTC]"),
    ],
)
def test_times_as_databases_export_them_keep_their_order(read, earlier, later):
    text = f"id,arm,reward,t\n1,b,1,{later}\n1,a,0,{earlier}\n2,b,0,{later}\n"
    assert means(read(text, unit="id", order="t")) == [("a", 1, 1), ("b", 1, 0)]


def test_json_types_may_change_between_blocks(read):
    text = json_lines([0] * 60_000 + ["b", "0"], [1] * 60_000 + [0.5, True])
    assert means(read(text)) == [("0", 60_001, 1.0), ("b", 1, 0.5)]


REFUSED = {
    "missing reward": (PLAIN + "\ncontrol,\n", {}, "line 7: 'reward' is empty; .* --missing-reward 0"),
    "after a blank row": (PLAIN + ",\ncontrol,NaN\n", {}, "line 7: 'reward' is 'NaN'"),
    "after a quoted break": ('t\narm,reward,x\na,1,"2\n3"\nb,$4,\n', {}, r"line 5: .*'\$4'; write a plain"),
    "comma in a number": (PLAIN + 'control,"1,234"', {}, "line 6: 'reward' is '1,234'; .*--decimal point"),
    "point in a number": (
        "arm;reward\na;12\nb;1.234\n",
        {},
        "line 3: 'reward' is '1.234'; .*--decimal comma",
    ),
    "against --decimal": (
        "arm;reward\na;1,5\nb;0.125\n",
        {"decimal": "comma"},
        "line 3: 'reward' is '0.125'",
    ),
    "bad grouping": ("arm;reward\na;1\nb;12,5\n", {"decimal": "point"}, "line 3: 'reward' is '12,5'"),
    "unquoted comma": (PLAIN + "control,1,5\n", {}, "line 6: 'control,1,5' has 3 fields"),
    "open quote": ('arm,reward,x\na,1,\nb,1,"oh\na,0,\nb,0,\n', {}, "line 3: a quote is not closed"),
    "infinity": (PLAIN + "control,inf\n", {}, "line 6: 'reward' is 'inf'"),
    "arm's case": (PLAIN + "Control,1\n", {}, "line 6: 'arm' is 'Control'; .*'control': spell them alike"),
    "arm with a full stop": (PLAIN + "control.,1\n", {}, "line 6: .*spell them alike"),
    "arm in wide letters": (PLAIN + "\uff43ontrol,1\n", {}, "line 6: .*spell them alike"),
    "arm as a float": ("arm,reward\n1,0\n2,0\n1.0,1\n", {}, "line 4: 'arm' is '1.0'; an earlier row has '1'"),
    "missing arm": (PLAIN + ",1\n", {}, "line 6: 'arm' is empty"),
    "total row": (PLAIN + "Total,1236\n", {}, "line 6: 'arm' is 'Total'; remove rows of totals"),
    "escape code": (PLAIN + "\x1b[31m,1\n", {}, r"line 6: 'arm' is '\\x1b"),
    "arm outside the split": (PLAIN, {"split": {"control": 1, "grun": 1}}, "line 3: .*did you mean 'grun'"),
    "one arm": ("arm,reward\na,1\n", {}, "only the arm 'a'"),
    "units as arms": ("arm,reward\n" + "".join(f"u{i},1\n" for i in range(501)), {}, "limit is 500 arms"),
    "unknown column": (PLAIN, {"reward": "rewrd"}, "no column 'rewrd'.*did you mean 'reward'"),
    "repeated column": ("arm,reward,reward\na,1,2\n", {}, "2 columns are named 'reward'"),
    "no rows": ("arm,reward\n", {}, "no rows"),
    "empty": ("", {}, "is empty"),
    "Windows-1252": (PLAIN.encode("cp1252"), {}, "line 3: .*--encoding cp1252"),
    "UTF-16": (PLAIN.encode("utf-16"), {}, "line 1 .*--encoding utf-16"),
    "workbook": (b"PK\x03\x04....", {}, "save the table as CSV"),
    "cut Parquet": (b"PAR1....", {}, "cannot read"),
    "cut JSON": (json_lines() + '\n{"arm": "con', {}, "line 6: .* is not one JSON object"),
    "JSON null": (
        "\n" + json_lines(rewards=[1, None, 0, 0]),
        {"name": "a.jsonl"},
        "line 3: 'reward' is empty",
    ),
    "JSON list": (json_lines(rewards=[1, [2], 0, 0]), {}, r"line 2: 'reward' is '\[2\]'"),
    "JSON key": (json_lines(), {"reward": "click"}, "no column 'click', only 'arm', 'reward'"),
    "propensity 0": ("arm,reward,p\na,1,.5\nb,1,0\n", {"propensity": "p"}, "line 3: 'p' is '0'"),
    "percentage": ("arm,reward,p\na,1,50\nb,1,50\n", {"propensity": "p"}, "line 2: 'p' is '50'"),
    "below the floor": (
        "arm,reward,p\na,1,.95\nb,1,.05\n",
        {"propensity": "p", "min_propensity": 0.1},
        "line 3: 'p' is '.05'; .*from 0.1 to 1",
    ),
    "part of a unit": ("arm,reward,n\na,1,2\nb,1,1.5\n", {"count": "n"}, "line 3: 'n' is '1.5'"),
    "totals as means": ("arm,reward,n\na,68,2629\nb,63,2661\n", {"count": "n"}, "line 2: .*--totals"),
    "more clicks than units": (
        "arm,reward,n\na,1,5\nb,6,5\n",
        {"count": "n", "totals": True, "reward_range": (0, 1)},
        "line 3: 'reward' is '6'; .*widen --range",
    ),
    "local date": (
        "arm,reward,t\na,1,01/02/2026\nb,0,02/02/2026\n",
        {"order": "t", "split": "even"},
        "line 2: 't' is '01/02/2026'; .*like 2026-01-31",
    ),
}


@pytest.mark.parametrize(("content", "options", "message"), REFUSED.values(), ids=REFUSED)
def test_doubtful_input_is_refused_by_name(read, content, options, message):
    with pytest.raises(ArmstreamError, match=message):
        read(content, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"confidence": 95}, "--confidence is 95"),
        ({"reward_range": (1, 1)}, "--range's high end is 1"),
        ({"split": {"control": 1, "grün": 0}}, "share for 'grün' is 0"),
        ({"split": "even", "propensity": "p"}, "not both"),
        ({"control": "blue"}, "--control is 'blue'"),
        ({"totals": True}, "--totals needs --count"),
        ({"order": "t"}, "--order needs --split"),
        ({"reward": "arm"}, "a column of its own"),
        ({"encoding": "hex"}, "--encoding is 'hex'"),
        ({"encoding": "klingon"}, "--encoding is 'klingon'"),
    ],
)
def test_bad_settings_are_refused_by_name(read, options, message):
    with pytest.raises(ArmstreamError, match=re.escape(message)):
        read(PLAIN, **options)


def test_every_format_refuses_rows_past_the_limit(read, study, monkeypatch):
    monkeypatch.setattr("stream_app.analysis.reading.file_columns.MAX_ROWS", 3)
    for analyse, content in ((read, PLAIN), (read, json_lines()), (study, {"arm": ARMS, "reward": REWARDS})):
        with pytest.raises(ArmstreamError, match="over 3 rows"):
            analyse(content)


def test_absent_file_is_named(tmp_path):
    with pytest.raises(ArmstreamError, match=r"gone\.csv' does not exist"):
        analyze(tmp_path / "gone.csv", arm="arm", reward="reward")


def test_arms_that_differ_in_case_are_kept_apart_when_the_split_names_both(read):
    assert means(read("arm,reward\na,1\nA,0\n", split={"a": 1, "A": 1})) == [("a", 1, 1), ("A", 1, 0)]


def test_control_comes_first_and_the_rest_in_natural_order(read):
    text = "arm,reward\nv10,1\nv2,1\nControl,0\nblue,1\n"
    assert [arm.arm for arm in read(text).arms] == ["Control", "blue", "v2", "v10"]
    assert [arm.arm for arm in read(text, control="v2").arms] == ["v2", "Control", "blue", "v10"]
