"""A block's decisions as records of the replies topic.

Route cuts blocks by the payloads that it knows, but a shard may have larger ones by the time it decides.
"""

from collections.abc import Iterator

from stream_app.engine.assign.decisions import Decisions
from stream_app.runtime.kafka.wire.records import KafkaRecord, Message

# Within one batch, and far more than the longest decision.
MAX_PIECE_BYTES = 850_000
FIRST_ROW = "armstream.first-row"


def reply_pieces(decisions: Decisions) -> Iterator[Message]:
    ends, row, start = decisions.line_ends, 0, 0
    while row < len(ends):
        next_row = int(ends.searchsorted(start + MAX_PIECE_BYTES, "right"))
        stop = int(ends[next_row - 1])
        headers = [(FIRST_ROW, b"%d" % row)] if row else []
        yield decisions.block.reply_to, decisions.lines[start:stop].tobytes(), headers
        row, start = next_row, stop


def first_row_of(record: KafkaRecord) -> int:
    return int(dict(record.headers).get(FIRST_ROW) or 0)
