"""Keeps the policy table up to date on every worker.

Faust brings each row as it is written. But it cannot say when the table is complete, it pauses for a
rebalance, and it drops what it has buffered then. So this also reads whatever Faust has not brought.
"""

import asyncio
from collections.abc import Callable

from stream_app.engine.log.rows import CHECKPOINT_KEY
from stream_app.engine.policy_table import PolicyTable
from stream_app.runtime.kafka.loop import Context, Loop, wait_at_most
from stream_app.runtime.kafka.pinning import check_pin
from stream_app.runtime.kafka.wire.connection import RETRY_PAUSE_S, connect
from stream_app.runtime.kafka.wire.records import Headers

CHECK_INTERVAL_S = 2.0


class Policies(Loop):
    def __init__(self, context: Context, table: PolicyTable) -> None:
        super().__init__(context)
        self.table = table
        self._check_wanted, self._changed = asyncio.Event(), asyncio.Event()
        self._checks_begun = self._checks_done = 0
        self._pin: Headers = []  # the newest checkpoint's

    @property
    def is_pinned(self) -> bool:
        return bool(self._pin)

    @property
    def has_caught_up(self) -> bool:
        return self._checks_done > 0

    def take(self, offset: int, key: bytes, value: bytes, headers: Headers) -> None:
        """From Faust. A gap before it is either compaction's or Faust's."""
        if offset > self.table.next_offset:
            self._check_wanted.set()
        else:
            self._follow(offset, key, value, headers)

    async def run(self) -> None:
        partition = self.topics.policies, 0
        async with connect(self.context.settings, [self.topics.policies]) as connection:
            while True:
                self._checks_begun += 1
                while (end := (await connection.ends([partition], readable=True)).get(partition)) is None:
                    await asyncio.sleep(RETRY_PAUSE_S)
                async for opened in connection.follow(partition, range(self.table.next_offset, end)):
                    for record in opened.records():
                        self._follow(record.offset, record.key or b"", record.value or b"", record.headers)
                check_pin(self.context.settings, self._pin)
                self._checks_done = self._checks_begun
                self._changed.set()
                await wait_at_most(self._check_wanted, CHECK_INTERVAL_S)

    async def catch_up(self) -> None:
        """Wait until the table has every row that was acknowledged before this call."""
        begun = self._checks_begun
        self._check_wanted.set()
        await self._until(lambda: self._checks_done > begun)

    async def reach_command(self, position: int) -> None:
        """Wait until the record at this position of the tally log has taken effect in every shard."""
        await self._until(lambda: self.table.checkpoint.position >= position)
        check_pin(self.context.settings, self._pin)  # a worker that started with this one may have set it

    def _follow(self, offset: int, key: bytes, value: bytes, headers: Headers) -> None:
        name = key.decode(errors="replace")
        if name == CHECKPOINT_KEY and offset >= self.table.next_offset:
            self._pin = headers
        self.table.follow(offset, name, value)
        self._changed.set()

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._changed.clear()
            await self._changed.wait()
