"""A source's rules, from the file to events."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stream_app.engine.route.mapping import Mapper
from stream_app.errors import ArmstreamError
from stream_app.model.definitions import parse_definitions
from stream_app.model.events import Outcome
from tools.support.designs import experiments_named
from tools.support.rig import T0

RULE = '[[sources.web.outcomes]]\nwhere = { event = "paid" }\nunit = "user"\nmetric = "spend"\n'
SOURCE = """
[sources.web]
ts = "at"
id = "message"

[[sources.web.exposures]]
where = { event = "seen" }
unit = "user"
experiment = "about.test"

[[sources.web.outcomes]]
where = { event = ["paid", "renewed"], about.live = true }
unit = ["user", "device"]
metric = "spend"
value = "about.items.0.price"
"""
PAID = {
    "event": "paid",
    "user": "u",
    "at": T0,
    "message": "m",
    "about": {"live": True, "items": [{"price": 3}]},
}
SEEN = {"event": "seen", "user": "u", "at": T0, "about": {"test": "shop"}}


def mapped(text, *records, experiments=("shop",)):
    mapper = Mapper(parse_definitions(text).sources[0])
    values = [record if isinstance(record, bytes) else json.dumps(record).encode() for record in records]
    known = experiments and experiments_named(*experiments)
    return mapper.map(values, known)


def test_an_outcome_counts_for_each_id_that_is_there():
    records = [
        PAID | {"device": 7},
        PAID | {"user": None, "device": "d"},
        PAID | {"device": ""},
        PAID | {"device": "u"},
    ]
    result = mapped(SOURCE, *records, SEEN | {"device": "d"}, SEEN)
    assert result.outcomes.events == [
        Outcome(unit, "spend", 3, "m", T0) for unit in ("u", "7", "d", "u", "u")
    ]
    assert result.outcomes.indices.tolist() == [0, 0, 1, 2, 3]
    assert result.outcomes.index_in_record.tolist() == [0, 1, 0, 0, 0]
    assert [(each.experiment, each.unit, each.ts) for each in result.exposures.events] == [
        ("shop", "u", T0),
        ("shop", "u", T0),
    ]


def test_rules_that_overlap_count_a_value_once_and_two_values_both():
    text = '[sources.web]\nid = "id"\n' + 2 * (RULE + 'value = "goods"\n') + RULE + 'value = "shipping"\n'
    events = mapped(text, {"event": "paid", "user": "u", "id": 1, "goods": 5, "shipping": 2}).outcomes.events
    assert [(each.value, each.id) for each in events] == [(5, "1"), (2, "1#shipping")]
    events = mapped(text, {"event": "paid", "user": "u", "id": "", "goods": 5, "shipping": 2}).outcomes.events
    assert [each.id for each in events] == [None, None]


def test_half_an_emoji_costs_no_purchase_and_changes_no_other_text():
    cut = {"title": "Mugs \ud83d", "tail": "\ude00"}
    result = mapped(SOURCE, cut, PAID | cut | {"user": "😀 \\ud83d"})
    assert (result.skipped, [each.unit for each in result.outcomes.events]) == (1, ["😀 \\ud83d"])


@pytest.mark.parametrize(
    "record",
    [
        {},
        b"",
        PAID | {"event": "Paid"},
        PAID | {"event": ["paid"]},
        PAID | {"event": {"name": "paid"}},
        *(
            PAID | {"about": other}
            for other in (None, "text", 1, 1.5, True, [{"live": True}], {"live": "true"})
        ),
        {"event": "viewed", "user": {}, "at": "yesterday", "about": {"items": 3}, "padding": "x" * 500_000},
    ],
)
def test_a_record_that_matches_no_rule_is_skipped_whatever_else_it_holds(record):
    result = mapped(SOURCE, PAID, record, PAID)
    assert (result.matched, result.skipped, result.problems) == (2, 1, [])


@pytest.mark.parametrize(
    ("record", "reason", "message"),
    [
        (
            PAID | {"user": None},
            "invalid",
            "user or device: this field is missing (outcomes rule 1 of source 'web')",
        ),
        (
            PAID | {"about": {"live": True, "items": []}},
            "invalid",
            "about.items.0.price: this field is missing",
        ),
        (PAID | {"at": None}, "invalid", "at: this field is missing (outcomes rule 1"),
        (PAID | {"message": None}, "invalid", "message: this field is missing"),
        (PAID | {"at": 7}, "invalid", "at: 7 is no time from 2001 to 2100"),
        (
            PAID | {"device": {"id": 1}},
            "invalid",
            'device: {"id":1} is not an id',
        ),
        (
            SEEN | {"about": {"test": "shoe"}},
            "unknown_experiment",
            "about.test: there is no experiment 'shoe' (exposures rule 1",
        ),
        (json.dumps(PAID).encode().replace(b'"u"', b'"\xff"'), "malformed", "user: not valid JSON"),
        (b'{"event": "paid"', "malformed", "not valid JSON"),
        ([PAID], "invalid", "Expected `object`, got `array`"),
    ],
)
def test_a_bad_record_gives_no_event_and_names_its_rule_and_path(record, reason, message):
    result = mapped(SOURCE, SEEN, record, PAID)
    (problem,) = result.problems
    assert (problem.index, problem.reason, problem.describe()[: len(message)]) == (1, reason, message)
    assert (result.exposures.indices.tolist(), result.outcomes.indices.tolist()) == ([0], [2])


def test_an_arm_that_another_system_chose_is_refused_and_not_drawn_again():
    text = SOURCE.replace('experiment = "about.test"', 'experiment = "about.test"\narm = "variation"')
    (problem,) = mapped(text, SEEN | {"variation": "on"}).problems
    assert problem.describe().startswith("variation: armstream draws the arms of 'shop'")


def test_a_key_may_hold_a_dot_and_a_record_a_registrys_framing():
    text = RULE.replace('"user"', "'context.app\\.user'")
    record = b"\0\0\0\0\7" + json.dumps({"event": "paid", "context": {"app.user": "é"}}, indent=1).encode()
    assert mapped(text, record).outcomes.events == [Outcome("é", "spend")]


keys = st.sampled_from(["a", "b", "0"])
paths = st.lists(keys, min_size=1, max_size=3).map(".".join)
documents = st.recursive(
    st.sampled_from([None, "x", "y", 2]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(keys, inner),
    max_leaves=9,
)


def looked_up(document, path):
    for key in path.split("."):
        document = dict(zip("0", document, strict=False)) if isinstance(document, list) else document
        document = document.get(key) if isinstance(document, dict) else None
    return document


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(st.lists(st.dictionaries(keys, documents), max_size=6), st.lists(paths, min_size=1, max_size=3))
def test_conditions_agree_with_a_plain_look_up(records, asked):
    rule = '[[sources.web.outcomes]]\nwhere = {{ "{0}" = ["x", 2] }}\nunit = "{0}"\nmetric = "m{1}"\n'
    result = mapped("".join(rule.format(path, number) for number, path in enumerate(asked)), *records)
    found = [
        (looked_up(record, path), f"m{number}") for record in records for number, path in enumerate(asked)
    ]
    assert [(each.unit, each.metric) for each in result.outcomes.events] == [
        (str(unit), metric) for unit, metric in found if unit in ("x", 2)
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[sources.web]\n", "source 'web': the number of rules is 0"),
        (RULE * 201, "the number of rules is 201"),
        (RULE.replace("[[", "[").replace("]]", "]"), "in double brackets"),
        (RULE.replace("outcomes", "outcome"), "unknown key 'outcome'; did you mean 'outcomes'?"),
        (
            RULE + RULE.replace("metric", "metrics"),
            "outcomes rule 2: unknown key 'metrics'; did you mean 'metric'?",
        ),
        (RULE.replace('unit = "user"', ""), "outcomes rule 1: Object missing required field `unit`"),
        (RULE + "value = 1", "Expected `str | null`, got `int` - at `value`"),
        *(
            (RULE + f'value = "{path}"', "is not a path")
            for path in ("", "a..b", "items[0].price", " total", "$.a.")
        ),
        *(
            (RULE.replace('"paid"', bad), "where: event needs a string")
            for bad in ("[]", "{}", "[[1]]", "nan", "2027-01-01")
        ),
        (RULE.replace('"paid"', f'"{"x" * 70_000}"'), "the size of its definition"),
        ('[sources.web]\nformat = "xml"\n' + RULE, 'write "json", "avro" or "protobuf"'),
        ('[sources.web]\nlost_schemas = ["latest"]\n' + RULE, "write ids as the log gives them"),
        ('[sources.web]\nstart = "now"\n' + RULE, "Invalid enum value 'now' - at `start`"),
        ('[[sources.web.exposures]]\nunit = ["a", "b"]', "could be drawn twice"),
        ('[sources.web]\ntopic = "a b"\n' + RULE, "topic is 'a b'"),
        (
            '[[sources.web.exposures]]\nunit = "u"',
            "give either experiment, which is a path, or experiment_name",
        ),
    ],
)
def test_a_mistake_in_a_source_is_named(text, message):
    with pytest.raises(ArmstreamError, match=re.escape(message)):
        parse_definitions(text)
