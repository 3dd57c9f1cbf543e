"""Partitions that wait for a schema. Their position and their mark stand still, so nothing is lost."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field

from stream_app.engine.route.formats.framing import SchemaId
from stream_app.model.sources import Source

# Damaged records can each have an id of their own.
MAX_IDS_A_HOLD = 50


@dataclass(slots=True)
class Hold:
    source: Source
    offset: int  # of the first record that cannot be read yet
    lacking: Counter[SchemaId] = field(default_factory=Counter)  # records by id, in the order that ids came
    end_offset: int = 0  # after the last of those records
    is_full: bool = False

    def note(self, id_: SchemaId, offset: int) -> None:
        self.is_full |= id_ not in self.lacking and len(self.lacking) == MAX_IDS_A_HOLD
        if not self.is_full:
            self.lacking[id_] += 1
            self.end_offset = offset + 1


@dataclass(frozen=True, slots=True)
class Missing:
    """Ids that the registry lacks. It may yet give them out, so for later records it is asked again."""

    ids: Collection[SchemaId] = ()
    end_offset: int = 0

    def covers(self, id_: SchemaId, offset: int) -> bool:
        return offset < self.end_offset and id_ in self.ids
