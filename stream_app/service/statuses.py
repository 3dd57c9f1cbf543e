"""Statuses that are recomputed only when their experiment has moved on."""

from stream_app.engine.standing import Standing
from stream_app.engine.status import Status, status_of


class StatusCache:
    def __init__(self) -> None:
        self._cached: dict[str, tuple[int, Status]] = {}

    def of(self, standing: Standing) -> Status:
        cached = self._cached.get(standing.config.name)
        if cached is None or cached[0] != standing.position:
            cached = self._cached[standing.config.name] = standing.position, status_of(standing)
        return cached[1]
