"""Takes events from callers who wait for an answer: all of a request is valid, or none of it is kept."""

from collections.abc import Sequence

from stream_app.engine.route.decoding import decode_exposures, decode_outcomes
from stream_app.errors import UnavailableError
from stream_app.model.events import refuse_any
from stream_app.service.backend import Backend
from stream_app.service.batcher import Batcher


class Intake:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._exposures = Batcher(backend.assign)
        self._outcomes = Batcher(backend.record)

    def require_ready(self) -> None:
        if not self._backend.ready:
            raise UnavailableError("the worker is starting, rebalancing or stopping; retry shortly")

    async def assign(self, exposures: Sequence[bytes]) -> list[bytes]:
        """Each exposure's decision, as JSON."""
        backend = self._backend
        self.require_ready()
        problems = decode_exposures(exposures, backend.table.experiments).problems
        if any(problem.reason == "unknown_experiment" for problem in problems):
            await backend.refresh()
            problems = decode_exposures(exposures, backend.table.experiments).problems
        refuse_any(problems)
        batch, place = await self._exposures.submit(exposures)
        decisions = [decision for decision in batch[place] if decision is not None]
        if len(decisions) < len(exposures):
            raise UnavailableError("a unit's shard did not answer in time; a retry is safe")
        return decisions

    async def record(self, outcomes: Sequence[bytes]) -> None:
        refuse_any(decode_outcomes(outcomes).problems)
        await self._outcomes.submit(outcomes)
