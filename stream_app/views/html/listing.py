"""The order of the list of experiments: those that need a decision first."""

from collections.abc import Callable, Iterable, Mapping
from enum import IntEnum

from stream_app.engine.log.rows import ExperimentRow
from stream_app.model.reasons import FINAL_STATES
from stream_app.model.status import Status
from stream_app.views.verdict_style import NEED_A_DECISION

StatusesOf = Callable[[Iterable[ExperimentRow]], dict[str, Status]]


class Group(IntEnum):
    NEED_A_DECISION = 0
    UNDER_WAY = 1
    ENDED = 2

    @property
    def heading(self) -> str:
        return self.name.replace("_", " ").capitalize()


def in_order(
    rows: Iterable[ExperimentRow], statuses: Mapping[str, Status]
) -> list[tuple[Group, ExperimentRow]]:
    """It needs no status of an experiment that has ended."""

    def place(row: ExperimentRow) -> tuple[Group, int, str]:
        name = row.config.name
        if row.state in FINAL_STATES:
            return Group.ENDED, 0, name
        status = statuses[name]
        is_decided = row.state == "shipping" and status.verdict.kind in ("ship", "good_enough")
        if status.verdict.kind in NEED_A_DECISION and not is_decided:
            return Group.NEED_A_DECISION, NEED_A_DECISION.index(status.verdict.kind), name
        needs_a_look = bool(status.warnings) or any(arm.disabled for arm in status.arms)
        return Group.UNDER_WAY, 0 if needs_a_look else 1, name

    placed = sorted(((place(row), row) for row in rows), key=lambda each: each[0])
    return [(group, row) for (group, _, _), row in placed]
