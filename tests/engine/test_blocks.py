"""Blocks hold every event once, fit a Kafka record, and are refused when damaged."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stream_app.engine.assign.shard import Shard
from stream_app.engine.learn.learning import Learn
from stream_app.engine.log.codec import pack
from stream_app.engine.log.framing import ENVELOPE_VERSION, MAGIC, Kind, seal
from stream_app.engine.log.records import DIRECT_INPUT, InputTopic, Tick, Watermark, read_shard_record
from stream_app.engine.log.snapshots import ShardHeader
from stream_app.engine.policy_table import PolicyTable
from stream_app.engine.route.blocks import split_into_blocks
from stream_app.engine.route.columns import outcome_columns
from stream_app.engine.route.decoding import decode_outcomes
from stream_app.engine.route.origins import Origins
from stream_app.errors import FormatError, NewerFormatError
from tests.support.forms import unit_ids
from tools.simulator.oracle import shard_of
from tools.support.rig import T0

SEEDED = settings(max_examples=80, deadline=None, derandomize=True, database=None)
texts = unit_ids(9)
outcomes = st.fixed_dictionaries(
    {
        "unit": texts | st.integers(),
        "metric": texts,
        "value": st.floats(-1e15, 1e15),
        "id": texts | st.integers(),
        "ts": st.integers(10**11, 10**14 - 1),
    }
)


def stored_blocks(events, shards):
    decoded = decode_outcomes([json.dumps(event).encode() for event in events], None)
    routed = split_into_blocks(
        [outcome_columns(decoded, Origins.direct(len(events), T0), shards)], [DIRECT_INPUT]
    )
    return [(each.shard, pack(each.block)) for each in routed]


def read_back(blocks):
    for shard, data in blocks:
        block = read_shard_record(data, shard, 0)
        for row, unit, id_, metric in zip(block.rows, *(each.split() for each in block.texts), strict=True):
            yield shard, unit.decode(), metric.decode(), row["value"], id_.decode(), row["ts"]


def by_shard(events, shards):
    rows = [(str(e["unit"]), e["metric"], e["value"], str(e["id"]), e["ts"]) for e in events]
    return sorted(((shard_of(row[0], shards), *row) for row in rows), key=lambda row: row[0])


@SEEDED
@given(st.lists(outcomes, max_size=12), st.sampled_from([1, 3, 8, 1024]))
def test_each_shard_reads_back_its_events_in_order(events, shards):
    assert list(read_back(stored_blocks(events, shards))) == by_shard(events, shards)


@pytest.mark.parametrize(
    ("count", "text"), [(20_000, "x"), (1_000, "😀" * 200), (150, 10**4_000)], ids=["many", "wide", "digits"]
)
def test_a_large_fetch_is_split_into_blocks_under_a_megabyte(count, text):
    events = [
        {"unit": text, "metric": str(text)[:200], "value": n, "id": text, "ts": T0} for n in range(count)
    ]
    blocks = stored_blocks(events, 1)
    assert max(len(data) for _, data in blocks) < 900_000
    assert list(read_back(blocks)) == by_shard(events, 1)


def test_a_small_block_names_only_its_own_inputs():
    origins, inputs = Origins.direct(2, T0), [("topic", number) for number in range(5)]
    origins.rows["input"] = 4, 1
    columns = outcome_columns(decode_outcomes([b'{"unit":1,"metric":"m"}'] * 2, None), origins, 1)
    block = split_into_blocks([columns], inputs)[0].block
    assert (block.inputs, block.rows["input"].tolist()) == ([("topic", 4), ("topic", 1)], [0, 1])


RECORDS = [
    stored_blocks([{"unit": "u", "metric": "m", "id": "order"}], 1)[0][1],
    pack(Watermark(T0, [InputTopic("topic", 2, {0: T0})])),
]


@pytest.mark.parametrize("data", RECORDS, ids=["block", "watermark"])
def test_every_flipped_bit_and_every_cut_is_refused_by_name(data):
    flips = [(int.from_bytes(data) ^ 1 << bit).to_bytes(len(data)) for bit in range(8 * len(data))]
    for damaged in [*flips, *(data[:length] for length in range(len(data))), data + b"\0"]:
        with pytest.raises(FormatError, match="record 7 of shard 3"):
            read_shard_record(damaged, 3, 7)


@pytest.mark.parametrize(
    ("newer", "complaint"),
    [
        (
            MAGIC + bytes([ENVELOPE_VERSION + 1]) + RECORDS[0][3:],
            f"has format version {ENVELOPE_VERSION + 1}",
        ),
        (
            seal(Kind.WATERMARK, Watermark.version + 1, b"", False),
            f"has format version {Watermark.version + 1}",
        ),
        (seal(max(Kind) + 1, 1, b"", False), "is of a kind that this release does not know"),
    ],
)
def test_a_newer_envelope_version_or_kind_is_refused_by_name(newer, complaint):
    with pytest.raises(NewerFormatError, match=f"record 0 of shard 0 {complaint}.*upgrade armstream"):
        read_shard_record(newer, 0, 0)


def test_a_record_of_another_log_is_refused():
    with pytest.raises(FormatError, match="does not belong there"):
        read_shard_record(pack(Tick(T0)), 0, 0)


def test_a_missing_record_is_fatal_to_both_stages():
    with pytest.raises(FormatError, match="shard 3 has record 1 where record 0 should be"):
        Shard(ShardHeader(3)).apply(1, Watermark(T0, []))
    with pytest.raises(FormatError, match="tally log has record 1 where record 0 should be"):
        Learn(PolicyTable()).apply(1, Tick(T0))
