"""What the HTTP service needs of a runtime."""

from collections.abc import Sequence
from typing import Protocol

from stream_app.engine.log.records import Command
from stream_app.engine.policy_table import PolicyTable
from stream_app.errors import UnavailableError
from stream_app.service.health import Health


class UnconfirmedError(UnavailableError):
    """A command may be in the log, and then it will apply."""


class Backend(Protocol):
    health: Health
    call_spacing_s: float
    """Under heavy traffic, how long requests gather for one `assign` or `record`."""

    @property
    def table(self) -> PolicyTable:
        """Every experiment, whichever worker learns."""

    @property
    def ready(self) -> bool: ...

    @property
    def knows_experiments(self) -> bool:
        """Whether `table` was ever complete. While it is first read, it passes through earlier states."""

    @property
    def learns(self) -> bool:
        """Whether this worker runs learn now, and so is the one that exports the experiments' series."""

    async def refresh(self) -> None:
        """Bring `table` up to date, so that an experiment that was just applied is known."""

    async def execute(self, command: Command) -> None:
        """Return once it has taken effect, or raise its refusal. `refresh` comes first."""

    async def assign(self, exposures: Sequence[bytes]) -> Sequence[bytes | None]:
        """A decision for each, or None where its shard did not answer in time. A bad one fails them all."""

    async def record(self, outcomes: Sequence[bytes]) -> None:
        """Return once these valid outcomes are durable."""
