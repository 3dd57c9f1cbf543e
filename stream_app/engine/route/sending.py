"""Blocks and other records, as the bytes for each shard's log."""

from collections import defaultdict
from collections.abc import Iterable

from stream_app.engine.log.codec import pack
from stream_app.engine.log.records import ShardRecord
from stream_app.engine.pacing import Pacer
from stream_app.engine.route.blocks import Routed
from stream_app.engine.writes import Round

# Beside a larger block a watermark costs few bytes, and one report for several blocks costs less time.
MAX_REPORTING_ROWS = 64


def ask_for_reports(blocks: list[Routed], pacer: Pacer, now_ms: int) -> list[int]:
    """Flag each shard's last block if the pace allows. Returns the shards that need a watermark instead."""
    last = {each.shard: each for each in blocks}
    for shard, each in last.items():
        each.block.reports = len(each.picked) <= MAX_REPORTING_ROWS and pacer.may_report(shard, now_ms)
    return [shard for shard, each in last.items() if not each.block.reports]


def packed_by_shard(blocks: list[Routed]) -> defaultdict[int, list[bytes]]:
    records = defaultdict(list)
    for each in blocks:
        records[each.shard].append(pack(each.block))
    return records


def to_shards(shards: Iterable[int], record: ShardRecord | None) -> Round:
    if record is None:
        return Round()
    data = pack(record)
    return Round(shard_records={shard: [data] for shard in shards})
