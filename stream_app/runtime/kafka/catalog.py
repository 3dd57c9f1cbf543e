"""Every worker's copy of the policy table, kept by following its changelog."""

import asyncio

from stream_app.engine.log.rows import PolicyTable
from stream_app.engine.route.decoding import Decoded, Values, decode_exposures
from stream_app.model.events import Exposure
from stream_app.runtime.kafka.stage import Context, Stage
from stream_app.runtime.kafka.wire.connection import ENDLESS, connect


class Catalog(Stage):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.table = PolicyTable()
        # Keys whose last row in the changelog is a zombie's. Compaction would keep only that one.
        self.overwritten: set[str] = set()
        self._partition = self.topics.policies, 0
        self._position = 0
        self._asking = asyncio.Lock()
        self._end = self._ends_asked = self._end_answered = 0
        self._moved = asyncio.Condition()

    async def run(self) -> None:
        async with connect(self.context.settings, [self.topics.policies]) as connection:
            async for records in connection.follow(self._partition, range(self._position, ENDLESS)):
                for record in records:
                    key, self._position = record.key.decode(), record.offset + 1
                    (
                        self.overwritten.discard
                        if self.table.offer(key, record.value)
                        else self.overwritten.add
                    )(key)
                async with self._moved:
                    self._moved.notify_all()

    async def decode_exposures(self, values: Values) -> Decoded[Exposure]:
        """Calls an experiment unknown only after making sure that it was not just created."""
        decoded = decode_exposures(values, self.table.experiments)
        if any(problem.reason == "unknown_experiment" for problem in decoded.problems):
            known = len(self.table.experiments)
            await self.reach_end()
            if len(self.table.experiments) > known:
                return decode_exposures(values, self.table.experiments)
        return decoded

    async def reach_end(self) -> None:
        # Callers that come while the end is being asked for share the next question.
        asked_before = self._ends_asked
        async with self._asking:
            if self._end_answered <= asked_before:
                self._ends_asked += 1
                ranges = await asyncio.to_thread(self.context.admin.offset_ranges, [self._partition])
                self._end, self._end_answered = ranges[self._partition].stop, self._ends_asked
            end = self._end
        async with self._moved:
            await self._moved.wait_for(lambda: self._position >= end)

    async def reach_command(self, position: int) -> None:
        """Wait until the record at this position of the tally log has taken effect in every shard."""
        async with self._moved:
            await self._moved.wait_for(lambda: self.table.checkpoint.position >= position)
