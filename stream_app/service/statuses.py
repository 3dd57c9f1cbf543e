"""Statuses that are recomputed only when their experiment has moved on."""

from stream_app.engine.learn.status import status_of
from stream_app.engine.log.rows import ExperimentRow
from stream_app.model.status import Status


class StatusCache:
    def __init__(self) -> None:
        self._cached: dict[str, tuple[int, Status]] = {}

    def of(self, row: ExperimentRow) -> Status:
        cached = self._cached.get(row.config.name)
        if cached is None or cached[0] != row.position:
            cached = self._cached[row.config.name] = row.position, status_of(row)
        return cached[1]
