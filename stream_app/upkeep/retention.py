"""Marks the logs at regular times, and has them cut at the marks that have grown old."""

import asyncio
import logging
import pickle
import sys
from asyncio.subprocess import PIPE
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from stream_app.engine.log.codec import pack
from stream_app.engine.log.records import Save
from stream_app.engine.log.rows import RetentionRow
from stream_app.errors import ArmstreamError
from stream_app.model.config import UNIT_MS, parse_duration_ms
from stream_app.runtime.clock import wall_ms
from stream_app.runtime.deployment import Deployment
from stream_app.service.backend import Backend

log = logging.getLogger(__name__)

# So the oldest record is six to seven eighths of the retention old, and a cut has the last eighth to run in.
SAVES_IN_A_RETENTION = 8
SAVES_BEFORE_A_CUT = 6
# Kafka frees whole segments, so they must be short beside that eighth.
SEGMENTS_IN_A_RETENTION = 16
MAX_DAYS = 36_500
POLL_S = 0.25
LONGEST_RETRY_PAUSE_S = 60.0


@dataclass(frozen=True)
class Retention:
    duration_ms: int  # with 0, nothing is cut

    @classmethod
    def parse(cls, text: str | None) -> "Retention":
        if text is None:
            return cls(0)
        duration_ms = parse_duration_ms("--retention", text)
        if not UNIT_MS["s"] <= duration_ms <= MAX_DAYS * UNIT_MS["d"]:
            raise ArmstreamError(
                f"--retention is {text!r}; give 1s to {MAX_DAYS}d, or leave it out to keep all"
            )
        return cls(duration_ms)

    def save_is_due(self, row: RetentionRow, now_ms: int) -> bool:
        if row.retention_ms != self.duration_ms:
            return True
        return bool(self.duration_ms) and now_ms - row.saves[-1][1] >= self._step_ms

    def place_to_cut(self, row: RetentionRow, now_ms: int) -> int:
        """The position of the newest `Save` that is old enough, or -1."""
        horizon_ms = now_ms - SAVES_BEFORE_A_CUT * self._step_ms
        old = (position for position, at_ms in row.saves if at_ms <= horizon_ms and self.duration_ms)
        return max(old, default=-1)

    def cut_deadline_ms(self, row: RetentionRow, cut_at: int) -> int | None:
        """The oldest events came a step before the first `Save` that is not cut at yet."""
        waiting = (at_ms for position, at_ms in row.saves if position > cut_at and self.duration_ms)
        return next((at_ms - self._step_ms + self.duration_ms for at_ms in waiting), None)

    @property
    def retry_pause_s(self) -> float:
        return min(self._step_ms / 1_000, LONGEST_RETRY_PAUSE_S) or LONGEST_RETRY_PAUSE_S

    @property
    def _step_ms(self) -> int:
        return self.duration_ms // SAVES_IN_A_RETENTION


class Keeper:
    """Runs beside a worker, and acts while that one runs learn."""

    def __init__(self, retention: Retention, worker: Backend, open_: Callable[[], Deployment]) -> None:
        """`open_` is sent to another process."""
        self._retention, self._worker, self._open = retention, worker, open_
        self._saved_at = self._cut_at = -1  # positions of the tally log
        self._has_tuned = not retention.duration_ms

    async def run(self) -> None:
        await asyncio.gather(self._repeat(self._save, "mark"), self._repeat(self._cut, "cut"))

    async def _repeat(self, step: Callable[[], Awaitable[None]], verb: str) -> None:
        while True:
            await asyncio.sleep(POLL_S)
            worker = self._worker
            deadline_ms = self._retention.cut_deadline_ms(worker.table.retention, self._cut_at)
            worker.health.cut_deadline_ms = deadline_ms if worker.learns else None
            try:
                if worker.learns and worker.ready:
                    await step()
            except ArmstreamError as error:
                log.error("cannot %s the logs for --retention, and will try again: %s", verb, error)
                await asyncio.sleep(self._retention.retry_pause_s)

    async def _save(self) -> None:
        row = self._worker.table.retention
        if row.position >= self._saved_at and self._retention.save_is_due(row, wall_ms()):
            self._saved_at = await asyncio.to_thread(self._append_save)

    def _append_save(self) -> int:
        duration_ms = self._retention.duration_ms
        with self._open() as deployment:
            if not self._has_tuned:
                deployment.shorten_segments(duration_ms // SEGMENTS_IN_A_RETENTION)
                self._has_tuned = True
            ends = deployment.removable_ends()
            return deployment.append(pack(Save(wall_ms(), duration_ms, ends)))

    async def _cut(self) -> None:
        """In a process of its own, so that no decision waits for it and its memory is given back."""
        position = self._retention.place_to_cut(self._worker.table.retention, wall_ms())
        if position <= self._cut_at:
            return
        command = sys.executable, "-P", "-m", "stream_app.upkeep"
        child = await asyncio.create_subprocess_exec(*command, stdin=PIPE, stderr=PIPE)
        try:
            _, complaint = await child.communicate(pickle.dumps((self._open, position)))
        finally:
            if child.returncode is None:
                child.kill()
                await child.wait()
        if child.returncode:
            raise ArmstreamError(complaint.decode(errors="replace").strip() or f"exit {child.returncode}")
        self._cut_at = position
        log.info("cut the logs at record %d of the tally log", position)
