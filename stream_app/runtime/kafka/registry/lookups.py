"""Asks the registry for the schemas that held partitions wait for, while route's loop goes on."""

import asyncio
import logging
import math
import time
from collections import Counter, OrderedDict
from dataclasses import dataclass

from stream_app.engine.route.formats.framing import SchemaId
from stream_app.engine.route.formats.holds import Hold
from stream_app.engine.route.stage import RouteStage
from stream_app.engine.writes import Partition
from stream_app.model.sources import Source
from stream_app.runtime.kafka.registry.catalog import Catalog
from stream_app.runtime.kafka.registry.client import Cause, RegistryError
from stream_app.service.health import Health

log = logging.getLogger(__name__)

RETRY_PAUSE_S = 2.0
REQUEST_PAUSE_S = 0.02
LOG_INTERVAL_S = 60.0
# A registry's follower may not have a new schema yet, so an id has to be missing for this long.
CONFIRM_S = 2.0
# More records than this of one missing id are not damage, but a producer whose schema the registry has lost.
MAX_LETTERS_AN_ID = 1_000
MAX_MISSING_IDS = 50_000
_WAY_OUT = "restore it, or list its id in the source's lost_schemas to make dead letters of its records"


@dataclass(slots=True)
class _MissingId:
    since_s: float
    letters: int = 0


@dataclass(slots=True)
class _Trouble:
    source: str
    cause: Cause
    offset: int


Answers = dict[tuple[str, SchemaId], bool | RegistryError]  # whether the registry has the id, by format too


class Lookups:
    def __init__(self, catalog: Catalog, health: Health) -> None:
        self.schemas, self._catalog, self._health = catalog.schemas, catalog, health
        self._missing: OrderedDict[SchemaId, _MissingId] = OrderedDict()
        self._troubles: dict[Partition, _Trouble] = {}
        self._logged_s: dict[tuple[str, Cause], float] = {}
        self._round: asyncio.Task[None] | None = None

    def attend(self, stage: RouteStage) -> None:
        """After each of the stage's steps."""
        if self._round and self._round.done():
            done, self._round = self._round, None
            done.result()
        if stage.holds and not self._round:
            self._round = asyncio.create_task(self._go_round(stage))
        if self._troubles:
            self._forget_troubles(stage.positions())

    def stop(self) -> None:
        if self._round:
            self._round.cancel()
        self._round, self._troubles, self._health.held = None, {}, {}

    async def _go_round(self, stage: RouteStage) -> None:
        answers: Answers = {}
        waiting, to_read_again = False, {}
        for partition, hold in list(stage.holds.items()):
            try:
                missing = await self._settle(hold, answers)
            except RegistryError as error:
                missing = None
                if (hold.source.format, next(iter(hold.lacking))) in self.schemas:
                    stage.release(partition, hold, ())  # as far as the record that is in trouble
                    continue
                self._note_trouble(partition, hold, error)
                if error.cause == "missing_schema":
                    to_read_again[partition] = hold  # newer records may show that it is the right registry
            if missing is None:
                waiting = True
            else:
                stage.release(partition, hold, missing)
        if waiting:
            await asyncio.sleep(RETRY_PAUSE_S)
        for partition, hold in to_read_again.items():
            stage.release(partition, hold, ())

    async def _settle(self, hold: Hold, answers: Answers) -> list[SchemaId] | None:
        """The ids whose records are dead letters, once all the others are loaded. None if it is too soon."""
        missing = [id_ for id_ in hold.lacking if not await self._is_registered(hold.source, id_, answers)]
        if not missing:
            return []
        if not await asyncio.to_thread(self._catalog.is_right_for, hold.source):
            raise RegistryError(
                "missing_schema",
                f"the registry has no schema {missing[0]}, and may be the wrong one or have lost its data; "
                f"check --schema-registry, {_WAY_OUT}",
            )
        known = {id_: self._missing_id(id_) for id_ in missing}
        for id_, each in known.items():
            if each.letters + hold.lacking[id_] > MAX_LETTERS_AN_ID:
                raise RegistryError(
                    "missing_schema",
                    f"the registry has no schema {id_}, which over {MAX_LETTERS_AN_ID:,} records use; "
                    + _WAY_OUT,
                )
        if any(time.monotonic() - each.since_s < CONFIRM_S for each in known.values()):
            return None
        for id_, each in known.items():
            each.letters += hold.lacking[id_]
        return missing

    async def _is_registered(self, source: Source, id_: SchemaId, answers: Answers) -> bool:
        """Many partitions wait for the same id, and a round asks once."""
        key = source.format, id_
        if key in self.schemas:
            return True
        if key not in answers:
            try:
                answers[key] = bool(await asyncio.to_thread(self._catalog.load, *key))
            except RegistryError as error:
                answers[key] = error
            await asyncio.sleep(REQUEST_PAUSE_S)
        if isinstance(answer := answers[key], RegistryError):
            raise answer
        return answer

    def _missing_id(self, id_: SchemaId) -> _MissingId:
        found = self._missing.setdefault(id_, _MissingId(time.monotonic()))
        self._missing.move_to_end(id_)
        if len(self._missing) > MAX_MISSING_IDS:
            self._missing.popitem(last=False)
        return found

    def _note_trouble(self, partition: Partition, hold: Hold, error: RegistryError) -> None:
        source, now_s = hold.source.name, time.monotonic()
        self._troubles[partition] = _Trouble(source, error.cause, hold.offset)
        self._publish()
        if now_s - self._logged_s.get((source, error.cause), -math.inf) >= LOG_INTERVAL_S:
            self._logged_s[source, error.cause] = now_s
            log.error("source %r is held back, and no window closes: %s", source, error)

    def _forget_troubles(self, positions: dict[Partition, int]) -> None:
        before = {trouble.source for trouble in self._troubles.values()}
        self._troubles = {at: each for at, each in self._troubles.items() if positions.get(at) == each.offset}
        self._publish()
        for source in before - {trouble.source for trouble in self._troubles.values()}:
            log.info("source %r is read again", source)
            self._logged_s = {key: at_s for key, at_s in self._logged_s.items() if key[0] != source}

    def _publish(self) -> None:
        self._health.held = dict(Counter((each.source, each.cause) for each in self._troubles.values()))
