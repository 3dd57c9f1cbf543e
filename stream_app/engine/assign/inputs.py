"""What a shard knows of its sources: which rows it has seen, and how far time has come."""

import msgspec
import numpy as np
from numpy.typing import NDArray

from stream_app.engine.assign import loops
from stream_app.engine.log.records import Exposures, Outcomes, Source, Watermark


class Sources(msgspec.Struct):
    watermark_ms: int = 0
    declared_at_ms: int = 0
    partitions: dict[str, int] = {}  # by topic id: the sources that hold the watermark
    slots: dict[Source, int] = {}
    packed_progress: bytearray = msgspec.field(default_factory=bytearray)

    def admit(self, block: Exposures | Outcomes) -> NDArray[np.int64]:
        slots = np.array([self._slot(source) for source in block.sources], np.int64)
        return loops.admit(block.rows, slots, self._progress(), self.watermark_ms)

    def advance(self, watermark: Watermark) -> None:
        # A zombie's view of the topics is older, and must not bring back one that was deleted.
        if watermark.at_ms >= self.declared_at_ms:
            self.declared_at_ms = watermark.at_ms
            self.partitions = {topic.id: self.partitions.get(topic.id, 0) for topic in watermark.topics}
        marks: dict[int, int] = {}
        for topic in watermark.topics:
            if topic.id in self.partitions:
                self.partitions[topic.id] = max(self.partitions[topic.id], topic.partitions)
            marks |= {self._slot((topic.id, partition)): mark for partition, mark in topic.marks_ms.items()}
        holding = [self._slot((id_, p)) for id_, count in self.partitions.items() for p in range(count)]
        marks_ms = self._progress()[:, loops.MARK_MS]
        for slot, mark in marks.items():
            marks_ms[slot] = max(marks_ms[slot], mark)
        if holding:
            self.watermark_ms = max(self.watermark_ms, int(marks_ms[holding].min()))

    def _slot(self, source: Source) -> int:
        if source not in self.slots:
            self.slots[source] = len(self.slots)
            self.packed_progress = self.packed_progress + bytes(16)
        return self.slots[source]

    def _progress(self) -> NDArray[np.int64]:
        return np.frombuffer(self.packed_progress, "<i8").reshape(-1, 2)
