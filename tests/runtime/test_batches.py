"""Our framing of Kafka's record batches, against kafka-python's."""

import json
import struct

import google_crc32c
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from kafka.record import MemoryRecords
from kafka.record.default_records import DefaultRecordBatchBuilder
from kafka.record.legacy_records import LegacyRecordBatchBuilder

from stream_app.engine.assign.shard import Shard
from stream_app.engine.log.records import DIRECT_INPUT, Epoch, Epochs
from stream_app.engine.log.snapshots import ShardHeader
from stream_app.engine.route.blocks import split_into_blocks
from stream_app.engine.route.columns import exposure_columns
from stream_app.engine.route.decoding import decode_exposures
from stream_app.engine.route.origins import Origins
from stream_app.errors import FormatError, UnavailableError
from stream_app.runtime.kafka.wire.batches import batches_of, open_batches
from stream_app.runtime.kafka.wire.bulk import chunks, decision_batches
from tests.support.forms import unit_ids
from tools.support.rig import T0, design

SEEDED = settings(max_examples=60, deadline=None, derandomize=True, database=None)
KAFKA_DEFAULT_LIMIT = 1_048_588
CONTROL_FLAG = 0x20
ABORT, COMMIT = 0, 1


def decoded_by_kafka_python(batches):
    messages = []
    for data in batches:
        assert len(data) < KAFKA_DEFAULT_LIMIT
        [batch] = MemoryRecords(data)
        assert batch.validate_crc()
        records = list(batch)
        assert [record.offset for record in records] == list(range(batch.last_offset_delta + 1))
        messages += [(record.key, record.value, record.headers) for record in records]
    return messages


blobs = st.none() | st.binary(max_size=70)


@SEEDED
@given(st.lists(st.tuples(blobs, blobs, st.lists(st.tuples(st.text(max_size=5), blobs), max_size=2))))
@example([(None, bytes(size), []) for size in (1, 500_000, 500_000, 3_000_000, 1)])
def test_messages(messages):
    assert decoded_by_kafka_python(batches_of(messages)) == messages
    read = [record for batch in batches_of(messages) for record in open_batches(batch, 0, []).records()]
    assert [(record.key, record.value, record.headers) for record in read] == messages


@SEEDED
@given(st.lists(unit_ids(70), min_size=1, max_size=8), st.just(1), st.integers(0, 8))
@example(["u"], 20_000, 3)
@example(["\1" * 512, "😀" * 512, "x" * 63, "x" * 64], 300, 0)
def test_decisions_are_keyed_by_unit_and_repeated_rows_are_left_out(units, copies, repeated):
    units, blocks, shard = units * copies, [], Shard(ShardHeader(0))
    shard.apply(0, Epochs(0, 1, [Epoch("shop", 0, "running", [500_000_000] * 2, 0, design())]))
    lines = []
    for some in (units[:repeated], units):
        origins = Origins.direct(len(some), T0)
        origins.rows["offset"] = range(len(some))
        values = [json.dumps({"experiment": "shop", "unit": unit}).encode() for unit in some]
        for routed in split_into_blocks(
            [exposure_columns(decode_exposures(values, None), origins, 1)], [DIRECT_INPUT]
        ):
            decisions = shard.apply(shard.header.position, routed.block).decisions
            blocks.append(decisions)
            lines += decisions.lines.tobytes().splitlines()
    wanted = [(unit.encode(), line, []) for unit, line in zip(units, lines, strict=True)]
    assert decoded_by_kafka_python(decision_batches(blocks)) == wanted


def batch_at(offset, count=1, producer=None, marker=None, codec=0):
    """As a broker would serve it, with each record's offset as its value."""
    identity = (-1, -1, -1) if producer is None else (producer, 0, 0)
    builder = DefaultRecordBatchBuilder(2, codec, producer is not None, *identity, 10**6)
    key = None if marker is None else struct.pack(">hh", 0, marker)
    for delta in range(count):
        builder.append(delta, T0, key, b"%050d" % (offset + delta), [])
    data = bytearray(builder.build())
    data[:8] = offset.to_bytes(8)
    data[22] |= 0 if marker is None else CONTROL_FLAG
    data[17:21] = google_crc32c.value(bytes(data[21:])).to_bytes(4)
    return bytes(data)


steps = st.tuples(
    st.sampled_from([None, 1, 2]), st.sampled_from([None, None, ABORT, COMMIT]), st.integers(1, 3)
)


@SEEDED
@given(st.lists(steps, max_size=14), st.integers(0, 20), st.sampled_from([0, 1, 2, 3, 4]), st.integers(0, 70))
def test_a_fetch_gives_exactly_the_committed_records(steps, position, codec, torn_bytes):
    log, committed, aborted, pending, end = [], [], [], {}, 0
    for producer, marker, count in [*steps, (1, COMMIT, 1), (2, ABORT, 1)]:
        if producer is None or marker is None:
            offsets = committed if producer is None else pending.setdefault(producer, [])
            offsets += range(end, end + count)
            data = batch_at(end, count, producer, codec=codec)
        else:
            offsets, count, data = pending.pop(producer, []), 1, batch_at(end, 1, producer, marker)
            if marker == COMMIT:
                committed += offsets
            elif offsets and end >= position:
                aborted.append((producer, offsets[0]))
        end += count
        log += [data] * (end > position)
    opened = open_batches(b"".join(log) + batch_at(end)[:torn_bytes], position, aborted)
    wanted = [(offset, offset) for offset in sorted(committed) if offset >= position]
    assert [(record.offset, int(record.value)) for record in opened.records()] == wanted
    in_bulk = [zip(each.offset.tolist(), each.values.split(), strict=True) for each in chunks([opened])]
    assert [(offset, int(value)) for chunk in in_bulk for offset, value in chunk] == wanted
    assert opened.next_offset == max(end, position)


@pytest.mark.parametrize("magic", [0, 1])
@pytest.mark.parametrize("value", [b"{}", b"x" * 100])
def test_a_message_of_an_older_format_is_named(magic, value):
    builder = LegacyRecordBatchBuilder(magic, 0, 1_000)
    builder.append(7, None, None, value)
    with pytest.raises(FormatError, match=f"offset 7 is in message format {magic}"):
        open_batches(bytes(builder.build()), 7, [])


def test_a_damaged_batch_is_refused():
    with pytest.raises(UnavailableError, match="offset 7"):
        open_batches(batch_at(7)[:-2] + b"8\0", 7, [])
