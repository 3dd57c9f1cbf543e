"""Takes events from callers who wait for an answer: all of a request is valid, or none of it is kept."""

import secrets
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

import msgspec

from stream_app.engine.route.admission import may_be_outdated
from stream_app.engine.route.decoded import DecodedExposures, DecodedOutcomes
from stream_app.engine.route.decoding import decode_exposures, decode_outcomes
from stream_app.engine.route.json_values import DECODE_ERRORS
from stream_app.engine.route.mapping import Mapped, Mappers
from stream_app.engine.route.unlogged import have_all_ended, unlogged_decisions
from stream_app.errors import UnavailableError
from stream_app.model.config import suggestion
from stream_app.model.events import BadEventError, encode, refuse_any
from stream_app.model.reasons import FINAL_STATES
from stream_app.service.backend import Backend
from stream_app.service.batcher import Batcher
from stream_app.service.patience import Patience
from stream_app.service.replies import RequestError

NOT_READY = "the worker is starting, rebalancing, stalled or stopping; retry shortly"

D = TypeVar("D", DecodedExposures, DecodedOutcomes, Mapped)


class _Named(msgspec.Struct):
    experiment: str


_read_named = msgspec.json.Decoder(_Named).decode


class Intake:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._exposures = Batcher(backend.assign, backend.call_spacing_s)
        # The backend checks a whole batch at once, which costs no more than checking one request.
        self._unchecked = Batcher(backend.assign, backend.call_spacing_s)
        self._outcomes = Batcher(backend.record, backend.call_spacing_s)
        self._mappers = Mappers()
        self._patience = Patience()
        self._was_ready = False

    def is_ready(self, *, partly: bool = False) -> bool:
        """For a probe. `partly` is enough for a worker that was ready once and can answer from memory."""
        backend = self._backend
        self._was_ready |= backend.ready
        states = (row.state for row in backend.table.experiments.values())
        return backend.ready or (partly and self._was_ready and any(each in FINAL_STATES for each in states))

    def require_ready(self) -> None:
        if not self._backend.ready:
            raise UnavailableError(NOT_READY)

    async def assign(self, exposures: Sequence[bytes]) -> list[bytes]:
        """Each exposure's decision, as JSON. Those of ended experiments do not depend on the log."""
        backend = self._backend

        def decode() -> DecodedExposures:
            return decode_exposures(exposures, backend.table.experiments)

        if backend.ready and self._starts_with_a_live_one(exposures):
            with suppress(BadEventError):  # perhaps of another request in the batch, none of which was kept
                return _answered(*await self._unchecked.submit(exposures))
        if backend.ready:
            if not have_all_ended(await self._checked(decode)):
                return await self._decide(exposures)
            if logged := await self._patience.decisions(lambda: self._decide(exposures), len(exposures)):
                return logged
        decoded = decode()  # a command may have come meanwhile
        if decoded.problems or not (backend.knows_experiments and have_all_ended(decoded)):
            raise UnavailableError(NOT_READY)
        backend.health.count({("unlogged_decisions",): len(exposures)})
        return unlogged_decisions(decoded, secrets.token_hex(8), time.time_ns() // 10**6)

    async def record(self, outcomes: Sequence[bytes]) -> None:
        await self._checked(lambda: decode_outcomes(outcomes, self._backend.table.experiments))
        await self._keep(outcomes)

    async def map(self, name: str, records: Sequence[bytes]) -> Mapped:
        """Keep the events that a source makes of these records. Decisions are published, not returned."""
        backend = self._backend
        self.require_ready()
        if name not in backend.table.sources.sources:
            await backend.refresh()
        if name not in (sources := backend.table.sources.sources):
            raise RequestError(404, f"there is no source {name!r}{suggestion(name, sources)}")
        if not all(records):
            raise RequestError(400, "the body is empty")
        mapper = self._mappers.of(sources[name])
        try:
            mapped = await self._checked(lambda: mapper.map(records, backend.table.experiments))
        except BadEventError:  # counted, since a webhook's sender may show nobody the answer
            backend.health.count({("source_records", name, "refused"): len(records)})
            raise
        if mapped.exposures:
            await self._decide(list(map(encode, mapped.exposures.events)))
        if mapped.outcomes:
            await self._keep(list(map(encode, mapped.outcomes.events)))
        backend.health.count(mapped.counts(name))
        return mapped

    async def _checked(self, decode: Callable[[], D]) -> D:
        """An experiment or an arm is unknown only once it is sure not to have just been created."""
        decoded = decode()
        if any(may_be_outdated(problem, of_a_source=False) for problem in decoded.problems):
            await self._backend.refresh()
            decoded = decode()
        refuse_any(decoded.problems)
        return decoded

    def _starts_with_a_live_one(self, exposures: Sequence[bytes]) -> bool:
        try:
            row = self._backend.table.experiments[_read_named(exposures[0]).experiment]
        except (LookupError, *DECODE_ERRORS):
            return False
        return row.state not in FINAL_STATES

    async def _decide(self, exposures: Sequence[bytes]) -> list[bytes]:
        """A command may spoil a checked request while it waits. Then each of its batch goes alone."""
        with suppress(BadEventError):
            return _answered(*await self._exposures.submit(exposures))
        return _answered(await self._backend.assign(exposures), slice(None))

    async def _keep(self, outcomes: Sequence[bytes]) -> None:
        """Likewise."""
        try:
            await self._outcomes.submit(outcomes)
        except BadEventError:
            await self._backend.record(outcomes)


def _answered(batch: Sequence[bytes | None], place: slice) -> list[bytes]:
    own = batch[place]
    decisions = [decision for decision in own if decision is not None]
    if len(decisions) < len(own):
        raise UnavailableError("a unit's shard did not answer in time; a retry is safe")
    return decisions
