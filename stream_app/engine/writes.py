"""What a stage returns: what to write, in order, and what may be committed once that is acknowledged.

Kafka, SQLite and the fault simulator only carry these out. They may write a record twice, but never let a
later record of a log pass an earlier one. A stage whose writes failed is started again.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from stream_app.model.events import Problem

if TYPE_CHECKING:  # reading a status should not wait for numba to load
    from stream_app.engine.assign.decisions import Decisions

Partition = tuple[str, int]  # a topic's name and a number
Commit = tuple[int, str]  # the offset before which all output is acknowledged, and the id of its topic


@dataclass(slots=True)
class DeadLetter:
    partition: Partition
    offset: int
    problem: Problem
    source: str | None
    format: str = "json"


@dataclass(slots=True)
class Round:
    """Writes to different logs, which may land in any order. The dicts are by shard."""

    dead_letters: list[DeadLetter] = field(default_factory=list)
    shard_records: dict[int, list[bytes]] = field(default_factory=dict)
    decisions: dict[int, list["Decisions"]] = field(default_factory=dict)
    tally_records: list[bytes] = field(default_factory=list)
    policy_rows: list[tuple[str, bytes]] = field(default_factory=list)
    snapshot_parts: dict[int, list[tuple[bytes, bytes | None]]] = field(default_factory=dict)  # None removes

    def __bool__(self) -> bool:
        return bool(
            self.shard_records
            or self.decisions
            or self.tally_records
            or self.dead_letters
            or self.policy_rows
            or self.snapshot_parts
        )


@dataclass(slots=True)
class Writes:
    rounds: list[Round]  # each waits until the one before is acknowledged
    input_commits: dict[Partition, Commit] = field(default_factory=dict)
    shard_commits: dict[int, int] = field(default_factory=dict)
    on_acknowledged: Callable[[], None] = lambda: None
    last_round: Callable[[int], Round] | None = None  # made of the time at which the others were acknowledged

    def in_order(self, now_ms: Callable[[], int]) -> Iterator[Round]:
        yield from self.rounds
        if self.last_round:
            yield self.last_round(now_ms())
