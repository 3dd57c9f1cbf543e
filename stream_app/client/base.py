"""What the HTTP and Kafka clients share."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Self

from stream_app.client.events import Outcome
from stream_app.model.encoding import Number, Time, Unit


class Connection(ABC):
    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @abstractmethod
    def close(self) -> None: ...


class Tracker(Connection):
    def track(
        self,
        unit: Unit,
        metric: str,
        value: Number = 1.0,
        *,
        id: Unit | None = None,
        ts: Time = None,
        experiment: str | None = None,
    ) -> None:
        """Send one outcome, as `track_many` does. To call again after an error, give an `id`."""
        self.track_many([Outcome(unit, metric, value, id, ts, experiment)])

    @abstractmethod
    def track_many(self, outcomes: Iterable[Outcome]) -> None: ...
