"""A shard may have payloads that its router did not know of when it cut the blocks."""

import json

from stream_app.engine.route.columns import exposure_columns
from stream_app.engine.route.decoding import decode_exposures
from stream_app.engine.route.direct import Request
from stream_app.engine.route.origins import Origins
from stream_app.runtime.kafka.replies import first_row_of, reply_pieces
from stream_app.runtime.kafka.topics import MIN_OUTPUT_RECORD_BYTES
from stream_app.runtime.kafka.wire.batches import batches_of, open_batches
from stream_app.runtime.kafka.wire.bulk import decision_batches
from tools.support.rig import T0, Rig, design

UNITS = 2_000
PAYLOADS = {"control": "c" * 8_190, "green": "g" * 8_190}


def test_a_block_of_any_size_fits_its_topics_and_is_put_together_again():
    rig = Rig(design(payloads=PAYLOADS), shards=1)
    exposures = [json.dumps({"experiment": "shop", "unit": unit}).encode() for unit in range(UNITS)]
    stale = decode_exposures(exposures, Rig().pipeline.table.experiments)
    request = Request(exposure_columns(stale, Origins.direct(UNITS, T0), 1), b"request")
    [block], stage = request.writes.rounds[0].shard_records[0], rig.pipeline._assign
    stage.offer(0, stage.positions[0], block)
    [decisions] = stage.step().rounds[-1].decisions[0]

    replies = batches_of(reply_pieces(decisions))
    assert max(map(len, replies + decision_batches([decisions]))) < MIN_OUTPUT_RECORD_BYTES
    for batch in [replies[0], *replies]:  # a retry may repeat one
        assert request.unanswered
        for record in open_batches(batch, 0, []).records():
            request.answer(record.key, record.value, first_row_of(record))
    assert not request.unanswered
    answers = list(map(json.loads, request.decisions))
    assert [each["unit"] for each in answers] == list(map(str, range(UNITS)))
    assert all(each["payload"] == PAYLOADS[each["arm"]] for each in answers)
