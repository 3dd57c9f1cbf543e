"""The scanner against Python's own JSON parser."""

import json
import math
import os
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stream_app.engine.route.coded import Coded
from stream_app.engine.route.json_values import decimals, plain_ids
from stream_app.engine.route.members import MemberFinder
from stream_app.engine.route.scanning import MAX_DEPTH
from stream_app.engine.route.spans import Spans

SEEDED = settings(max_examples=200, deadline=None, derandomize=True, database=None)
KEYS = ["a", "ab", "é", 'q"', "a/b", "\\b", "😀", "k" * 40]
FINDER = MemberFinder(KEYS, lists_others=True)

keys = st.sampled_from([*KEYS, "b", "\b", "", "k" * 41])
values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text('x"\\\né😀{,', max_size=70),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3),
    max_leaves=6,
)
records = st.builds(
    lambda members, is_ascii, indent: json.dumps(members, ensure_ascii=is_ascii, indent=indent).encode(),
    st.dictionaries(keys, values, max_size=5),
    st.booleans(),
    st.sampled_from([None, 1, "\t"]),
)


def parsed(text):
    """None unless it is an object. Bytes that are not UTF-8 matter only to whoever reads that value."""

    def refuse(word):
        raise ValueError(word)

    try:
        value = json.loads(text.decode(errors="surrogateescape"), parse_constant=refuse)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None


def found_in(texts):
    members = FINDER.find(Spans.of(texts))
    found = [None if row in members.broken else {} for row in range(len(texts))]
    for key, column in members.columns.items():
        for row, text in enumerate(column.split()):
            if text:
                found[row][key] = json.loads(text.decode(errors="surrogateescape"))
    return found


def wanted_of(text):
    members = parsed(text)
    return members and {key: value for key, value in members.items() if key in KEYS}


@SEEDED
@given(st.lists(records, max_size=4))
def test_it_finds_each_wanted_member_and_lists_the_others(texts):
    assert found_in(texts) == list(map(wanted_of, texts))
    others = FINDER.find(Spans.of(texts)).others
    listed = (
        zip(others.rows.tolist(), others.keys.tolist(), others.values.split(), strict=True) if others else []
    )
    assert [(row, key, json.loads(text)) for row, key, text in listed if key not in KEYS] == [
        (row, key, value)
        for row, text in enumerate(texts)
        for key, value in parsed(text).items()
        if key not in KEYS
    ]


def test_every_damaged_record_is_judged_as_python_does_and_spoils_no_neighbour():
    sound = rb'{"a": [0, -1.5e+3, {"b": null}, [], {}], '
    sound += rb'"ab":"more than 32 bytes of text, \u00e9\n","x":true,"y":false}'
    inserts = [b"", *(bytes([byte]) for byte in b'{}[],:"\\ \n\x01\xff0-+.eEuna'), b"00", b'"a":1,', b"NaN"]
    texts = [
        sound[:at] + inserted + sound[at + removed :]
        for at in range(len(sound) + 1)
        for removed in (0, 1, 2, len(sound))
        for inserted in inserts
    ]
    expected = list(map(wanted_of, texts))
    assert 1_000 < expected.count(None) < len(texts) - 1_000
    assert found_in(texts) == expected
    assert [found_in([text])[0] for text in texts[::7]] == expected[::7]  # at the end of the buffer


def test_of_two_members_with_one_key_the_later_counts():
    texts = [rb'{"a":1,"a":2}', rb'{"\u0061":1,"a":22}', rb'{"a":11,"\u0061":2}', rb'{"a\/b":3}']
    assert found_in(texts) == [{"a": 2}, {"a": 22}, {"a": 2}, {"a/b": 3}]


def test_nesting_has_a_limit_that_is_named():
    texts = Spans.of([b'{"a":%b%b}' % (b"[" * depth, b"]" * depth) for depth in (MAX_DEPTH, MAX_DEPTH + 1)])
    [problem] = FINDER.problems(texts, FINDER.find(texts))
    assert (problem.index, problem.cause) == (1, f"it is nested over {MAX_DEPTH} levels deep")


def test_any_number_of_keys_can_be_wanted():
    names = [f"key{number}" for number in range(100)]
    members = MemberFinder(names).find(Spans.encoding([{"key99": 1}, {"key3": 2}]))
    assert [members[name].split() for name in ("key99", "key3", "key62")] == [
        [b"1", b""],
        [b"", b"2"],
        [b""] * 2,
    ]


@SEEDED
@given(st.lists(st.from_regex(r"-?(0|[1-9][0-9]{0,16})(\.[0-9]{1,16})?(e1)?", fullmatch=True), min_size=1))
def test_a_decimal_is_the_float_that_python_makes_or_is_left_to_read(texts):
    numbers, left = decimals(Spans.of([text.encode() for text in texts]), -math.inf, math.inf)
    assert left == [row for row, text in enumerate(texts) if "e" in text or sum(map(str.isdigit, text)) > 15]
    assert np.delete(numbers, left).tolist() == [
        float(text) for row, text in enumerate(texts) if row not in left
    ]


@pytest.mark.parametrize(
    "odd", [rb'"a\"b"', '"é"'.encode(), b"-1", b"1.0", b"true", b"{}", b'""', b"null", b""]
)
def test_only_plain_ids_are_taken_as_they_lie(odd):
    assert plain_ids(Spans.of([b'"u1"', b"42"]), required=True).split() == [b"u1", b"42"]
    assert plain_ids(Spans.of([b'"u1"', odd]), required=True) is None


@SEEDED
@given(st.lists(st.tuples(st.binary(max_size=1), st.sampled_from([b"", b"x", b"y"]))), st.integers(1, 3))
def test_coded_columns_keep_each_rows_values_and_no_others(pairs, step):
    first, second = (Coded.of(Spans.of([pair[side] for pair in pairs])) for side in (0, 1))
    some = first.paired(second).take(np.arange(0, len(pairs), step))
    assert some.tolist() == pairs[::step]
    assert sorted(some.values) == sorted(set(pairs[::step]))


def test_threads_can_scan_at_once_with_an_allocator_that_shares_what_is_freed():
    script = """
from concurrent.futures import ThreadPoolExecutor
from stream_app.engine.route.members import MemberFinder
from stream_app.engine.route.spans import Spans

def broken(value):
    records = Spans.of([b'{"a":%b}' % value] * 1_000)
    return sum(len(MemberFinder(["a"]).find(records).broken) for _ in range(50))

values = [b"[" * 200 + b"]" * 200, b'{"b":' * 200 + b"1" + b"}" * 200]
print(broken(b"1"), *ThreadPoolExecutor(4).map(broken, values * 2))
"""
    env = os.environ | {"MALLOC_ARENA_MAX": "1", "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0"}
    assert subprocess.check_output([sys.executable, "-c", script], env=env) == b"0 0 0 0 0\n"
