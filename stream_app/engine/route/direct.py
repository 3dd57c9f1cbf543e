"""Events that a caller hands over itself, by HTTP or from Python. They go straight into the shard logs."""

from collections.abc import Iterable

from stream_app.engine.log.records import DIRECT_INPUT, Exposures, InputTopic, Watermark
from stream_app.engine.pacing import Pacer
from stream_app.engine.route.blocks import split_into_blocks
from stream_app.engine.route.columns import Columns
from stream_app.engine.route.sending import ask_for_reports, packed_by_shard, to_shards
from stream_app.engine.writes import Round, Writes

BLOCK_NUMBER_BYTES = 4


class Request:
    """Its blocks, and the decisions that come back for them, in the caller's order."""

    def __init__(
        self, columns: Columns, id_: bytes = b"", pacer: Pacer | None = None, *, may_lag: bool = False
    ) -> None:
        """`may_lag` is for a runtime that decides in another write than the one that logs."""
        self.decisions: list[bytes | None] = [None] * len(columns.rows)
        self.unanswered: dict[bytes, list[int]] = {}  # each block's places in the request, by its `reply_to`
        blocks = split_into_blocks([columns], [DIRECT_INPUT], may_lag=may_lag)
        for number, routed in enumerate(blocks):
            if isinstance(routed.block, Exposures):
                routed.block.reply_to = id_ + number.to_bytes(BLOCK_NUMBER_BYTES)
                self.unanswered[routed.block.reply_to] = routed.picked.tolist()
        unreported = (
            ask_for_reports(blocks, pacer, int(columns.rows["arrival"][0])) if pacer and blocks else []
        )
        self.writes = Writes([Round(shard_records=packed_by_shard(blocks))])
        if pacer:
            self.writes.on_acknowledged = lambda: pacer.note_unreported(unreported)

    def answer(self, reply_to: bytes, lines: bytes, first_row: int = 0) -> None:
        """A block's decisions from `first_row` on. A piece may come twice."""
        if places := self.unanswered.get(reply_to):
            for row, line in enumerate(lines.splitlines(), first_row):
                self.decisions[places[row]] = line
            if all(self.decisions[place] for place in places):
                del self.unanswered[reply_to]


def clock_watermark(shards: int, now_ms: int, only: Iterable[int] | None = None) -> Writes:
    """For a process that every event comes through: its clock alone is the watermark."""
    watermark = Watermark(now_ms, [InputTopic.of("clock", 1, {0: now_ms}, now_ms)])
    return Writes([to_shards(range(shards) if only is None else only, watermark)])
