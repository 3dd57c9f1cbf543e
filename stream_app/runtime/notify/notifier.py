"""Follows the policy table, and has its news stored and then delivered."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, suppress
from itertools import islice

from stream_app.engine.log.rows import ExperimentRow
from stream_app.engine.policy_table import PolicyTable
from stream_app.errors import ArmstreamError, FormatError, NewerFormatError
from stream_app.model.notification import Notification
from stream_app.runtime.clock import wall_ms
from stream_app.runtime.notify import news
from stream_app.runtime.notify.agenda import Agenda, Turn
from stream_app.runtime.notify.courier import GIVE_UP_AFTER_MS, Courier, Sink
from stream_app.runtime.notify.ledger import Entry, Ledger, Undelivered, pack_entry, read_entry
from stream_app.runtime.notify.webhook import Webhook, posting_to
from stream_app.service.health import Health

log = logging.getLogger(__name__)

POLL_S = 0.25
ROWS_AT_ONCE = 100  # between two turns of the event loop
TURNS_A_POLL = 1_000  # those of ended experiments cost nothing, and do not yield
LAST_SAVE_TIMEOUT_S = 0.5
FIRST_RESTART_PAUSE_S, LONGEST_RESTART_PAUSE_S = 1.0, 60.0

# Gives a runtime's ledger, and any sinks of its own.
Opening = Callable[[], AbstractAsyncContextManager[tuple[Ledger, list[Sink]]]]


async def keep_notifying(
    opening: Opening, webhook: Webhook | None, table: Callable[[], PolicyTable], health: Health
) -> None:
    """Until it is cancelled. After any error it starts again from the ledger, since decisions must go on."""
    pause_s = FIRST_RESTART_PAUSE_S
    while True:
        started_s = time.monotonic()
        try:
            async with opening() as (ledger, sinks), AsyncExitStack() as held:
                posts = [await held.enter_async_context(posting_to(webhook))] if webhook else []
                await Notifier(ledger, [*sinks, *posts], table, health).run()
        except Exception as error:
            cause = error.exceptions[0] if isinstance(error, ExceptionGroup) else error
            is_a_bug = not isinstance(cause, ArmstreamError)
            log.error("notifications wait, and will start again: %s", cause, exc_info=is_a_bug)
        if time.monotonic() - started_s > LONGEST_RESTART_PAUSE_S:
            pause_s = FIRST_RESTART_PAUSE_S
        await asyncio.sleep(pause_s)
        pause_s = min(2 * pause_s, LONGEST_RESTART_PAUSE_S)


class Notifier:
    def __init__(
        self, ledger: Ledger, sinks: Sequence[Sink], table: Callable[[], PolicyTable], health: Health
    ) -> None:
        self._ledger, self._table, self._agenda = ledger, table, Agenda()
        self._couriers = {sink.name: Courier(sink, health, self._on_done) for sink in sinks}
        self._entries: dict[str, Entry] = {}
        self._table_version: tuple[int, int] | None = None
        self._unsaved: set[str] = set()
        self._unfollowed: set[str] = set()  # their entries go once nothing of theirs is undelivered

    async def run(self) -> None:
        await self._load()
        try:
            async with asyncio.TaskGroup() as tasks:
                for courier in self._couriers.values():
                    tasks.create_task(courier.run())
                await self._follow()
        except asyncio.CancelledError:
            # So that a clean stop repeats nothing that was delivered.
            with suppress(TimeoutError, ArmstreamError):
                async with asyncio.timeout(LAST_SAVE_TIMEOUT_S):
                    await self._save()
            raise

    async def _load(self) -> None:
        for count, (name, data) in enumerate((await self._ledger.load()).items()):
            try:
                self._entries[name] = entry = read_entry(name, data)
            except NewerFormatError:
                raise
            except FormatError as error:
                log.warning("%s; its verdict may be announced again", error)
                continue
            for each in list(entry.outbox):
                for sink in list(each.sinks):
                    if sink in self._couriers:
                        self._couriers[sink].add(each.notification)
                    elif wall_ms() - each.notification.ts >= GIVE_UP_AFTER_MS:  # another worker may have it
                        self._on_done(sink, each.notification)
            if count % ROWS_AT_ONCE == 0:
                await asyncio.sleep(0)

    async def _follow(self) -> None:
        polled_s = time.monotonic()
        while True:
            await self._note_rows()
            last_s, polled_s = polled_s, time.monotonic()
            self._agenda.pass_time(polled_s - last_s, wall_ms())
            found: list[Notification] = []
            for turn in islice(iter(self._agenda.next_turn, None), TURNS_A_POLL):
                found += await self._look_at(turn)
            self._forget_unfollowed()
            # Stored first, so that whatever a crash makes it send again is the same.
            await self._save()
            for notification in found:
                for courier in self._couriers.values():
                    courier.add(notification)
            await asyncio.sleep(POLL_S)

    async def _note_rows(self) -> None:
        table = self._table()
        # On Kafka a row that was held back may come with no checkpoint.
        if (version := (table.checkpoint.position, table.next_offset)) != self._table_version:
            self._table_version, rows = version, list(table.experiments.values())
            for start in range(0, len(rows), ROWS_AT_ONCE):
                self._agenda.note(rows[start : start + ROWS_AT_ONCE])
                await asyncio.sleep(0)

    async def _look_at(self, turn: Turn) -> list[Notification]:
        name = turn.name
        row = self._table().experiments.get(name)
        if row is None or not news.is_followed(row, self._entries.get(name), wall_ms()):
            self._unfollowed |= {name} & self._entries.keys()
            return []
        self._unfollowed.discard(name)
        if not (judgement := await asyncio.to_thread(_judge, row, turn)):
            return []
        entry = self._entries.setdefault(name, Entry())
        before = pack_entry(entry)
        found = news.take_news(entry, judgement, wall_ms())
        if self._couriers:
            entry.outbox += [Undelivered(each, list(self._couriers)) for each in found.notifications]
        if found.held_until_ms:
            self._agenda.remind(name, found.held_until_ms)
        if pack_entry(entry) != before:
            self._unsaved.add(name)
        return found.notifications

    def _forget_unfollowed(self) -> None:
        experiments = self._table().experiments
        deleted = {name for name in self._entries if name not in experiments}
        for name in deleted | self._unfollowed:
            if not self._entries[name].outbox:
                del self._entries[name]
                self._unfollowed.discard(name)
                self._unsaved.add(name)

    def _on_done(self, sink: str, notification: Notification) -> None:
        entry = self._entries[notification.experiment]
        for each in entry.outbox:
            if each.notification is notification:
                each.sinks.remove(sink)
        entry.outbox = [each for each in entry.outbox if each.sinks]
        self._unsaved.add(notification.experiment)

    async def _save(self) -> None:
        names, self._unsaved = self._unsaved, set()
        packed = {name: pack_entry(self._entries[name]) if name in self._entries else None for name in names}
        try:
            if packed:
                await self._ledger.save(packed)
        except BaseException:
            self._unsaved |= names
            raise


def _judge(row: ExperimentRow, turn: Turn) -> news.Judgement | None:
    started_s = time.thread_time()
    try:
        return news.judge(row)
    except Exception:  # one experiment must not silence the others
        log.exception("cannot judge experiment %r for notifications", row.config.name)
        return None
    finally:
        turn.charge(time.thread_time() - started_s)
