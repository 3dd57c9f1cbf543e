"""Events that a caller hands over itself, by HTTP or from Python. They go straight into the shard logs."""

from collections import defaultdict

from stream_app.engine.log.codec import pack
from stream_app.engine.log.records import DIRECT_INPUT, Exposures, InputTopic, Watermark
from stream_app.engine.route.blocks import Columns, split_into_blocks
from stream_app.engine.writes import Round, Writes

BLOCK_NUMBER_BYTES = 4


class Request:
    """Its blocks, and the decisions that come back for them, in the caller's order."""

    def __init__(self, columns: Columns, id_: bytes = b"") -> None:
        self.decisions: list[bytes | None] = [None] * len(columns.rows)
        self.unanswered: dict[bytes, list[int]] = {}  # each block's places in the request, by its `reply_to`
        blocks: dict[int, list[bytes]] = defaultdict(list)
        for number, routed in enumerate(split_into_blocks([columns], [DIRECT_INPUT])):
            if isinstance(routed.block, Exposures):
                routed.block.reply_to = id_ + number.to_bytes(BLOCK_NUMBER_BYTES)
                self.unanswered[routed.block.reply_to] = routed.picked.tolist()
            blocks[routed.shard].append(pack(routed.block))
        self.writes = Writes([Round(shard_records=blocks)])

    def answer(self, reply_to: bytes, lines: bytes) -> None:
        if reply_to in self.unanswered:
            for place, line in zip(self.unanswered.pop(reply_to), lines.splitlines(), strict=True):
                self.decisions[place] = line


def clock_watermark(shards: int, now_ms: int) -> Writes:
    """For a process that every event comes through: its clock alone is the watermark."""
    watermark = pack(Watermark(now_ms, [InputTopic("clock", 1, {0: now_ms})]))
    return Writes([Round(shard_records={shard: [watermark] for shard in range(shards)})])
