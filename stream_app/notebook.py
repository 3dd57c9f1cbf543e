"""An experiment inside your own process: the production stages, with no server."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import timedelta
from os import PathLike
from pathlib import Path
from typing import Any, Self

import msgspec

from stream_app.engine import pacing
from stream_app.engine.learn.status import status_of
from stream_app.engine.log.records import Apply, Change, Command, Restart, Switch
from stream_app.errors import ArmstreamError
from stream_app.model.config import ExperimentConfig, build_experiment, parse_duration_ms
from stream_app.model.encoding import (
    Arm,
    Attributes,
    Number,
    Unit,
    encode_exposures,
    encode_outcome,
    plain_attributes,
    plain_id,
)
from stream_app.model.events import Decision, Outcome
from stream_app.model.reasons import State
from stream_app.model.status import Status
from stream_app.runtime.clock import wall_ms
from stream_app.runtime.embedded.pipeline import Pipeline
from stream_app.runtime.embedded.store import Store
from stream_app.runtime.embedded.write_behind import WriteBehind
from stream_app.views.shipping import with_best_arms

_decode_decisions = msgspec.json.Decoder(Decision).decode_lines


class Experiment:
    """The arguments are the keys of the experiments file; a metric may be just its name.

    Time is the wall clock plus whatever `skip` has added. With `data_dir` everything is durable, and
    the `armstream` commands can read it; without, it lives in memory.
    """

    def __init__(
        self,
        name: str,
        arms: Sequence[str],
        metrics: Sequence[str | Mapping[str, Any]],
        window: str,
        *,
        data_dir: str | PathLike[str] | None = None,
        **settings: Any,
    ) -> None:
        self._keys = {"arms": arms, "metrics": metrics, "window": window, **settings}
        self.config = _config_of(name, self._keys)
        self._store = Store(None if data_dir is None else Path(data_dir), create=True)
        try:
            self._pipeline = Pipeline(self._store)
            self._gathering = WriteBehind(self._pipeline, self.config.name) if data_dir is None else None
            # Time that an earlier run skipped stays skipped.
            self._skipped_ms = max(0, *(at_ms - wall_ms() for at_ms in self._pipeline.watermarks_ms))
            self._advanced_at_ms = self._now_ms()
            self._pipeline.execute(Apply(self._now_ms(), [self.config], by="Python"))
        except BaseException:
            self._store.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._advance()
        self._gathering = None
        self._store.close()

    def assign(
        self, unit: Unit, *, attributes: Attributes = None, arm: Arm = None, propensity: Number = None
    ) -> Decision:
        """Only an external experiment takes an `arm`, and the `propensity` that it had."""
        if self._gathering and propensity is None:
            exposure = plain_id(unit), arm, plain_attributes(attributes)
            if usual := self._gathering.assign(*exposure, self._paced_now_ms()):
                return usual
        return self.assign_many([unit], attributes=[attributes], arms=[arm], propensities=[propensity])[0]

    def assign_many(
        self,
        units: Iterable[Unit],
        *,
        attributes: Attributes | Iterable[Attributes] = None,
        arms: Arm | Iterable[Arm] = None,
        propensities: Number | Iterable[Number] = None,
    ) -> list[Decision]:
        """Give `attributes`, `arms` or `propensities` once for all, or one for each unit."""
        exposures = encode_exposures(self.config.name, units, None, arms, propensities, attributes)
        self._flush()
        return _decode_decisions(b"\n".join(self._pipeline.assign(exposures, self._paced_now_ms())))

    def track(self, unit: Unit, metric: str, value: Number = 1.0, id: Unit | None = None) -> None:
        outcome = Outcome(plain_id(unit), metric, value, plain_id(id))  # type: ignore[arg-type]
        if not (self._gathering and self._gathering.track(outcome, self._now_ms())):
            self.track_many([outcome])

    def track_many(self, outcomes: Iterable[Outcome]) -> None:
        encoded = list(map(encode_outcome, outcomes))
        self._flush()
        self._pipeline.record(encoded, self._now_ms())

    def skip(self, duration: str | timedelta | None = None) -> None:
        """Move time on: by default far enough to close every open window."""
        if duration is None:
            self._skipped_ms += max(self.config.windows()) + self.config.grace_ms
        else:
            text = f"{duration.total_seconds():f}s" if isinstance(duration, timedelta) else duration
            self._skipped_ms += parse_duration_ms("duration", text)
        self._advance()

    def status(self) -> Status:
        self._advance()
        return status_of(self._pipeline.table.experiments[self.config.name])

    def pause(self) -> None:
        self._change("paused")

    def resume(self) -> None:
        self._change("running")

    def stop(self) -> None:
        self._change("stopped")

    def ship(
        self,
        arm: str,
        *,
        after_windows: bool = False,
        segments: Mapping[str, str] | None = None,
        by_segment: bool = False,
    ) -> None:
        """With `after_windows`, units whose windows are open keep their arms, and count first.

        `segments` gives some their own arms, as {"platform=ios": "green"} does. With `by_segment`, each of
        the others that has a closed unit gets its `best_arm`.
        """
        try:
            own = msgspec.convert(segments or {}, dict[str, str])
        except msgspec.ValidationError:
            example = {"platform=ios": "green"}
            raise ArmstreamError(f"segments is {segments!r}; give arms by label, such as {example}") from None
        if by_segment:
            self._advance()
            own = with_best_arms(self._pipeline.table.experiments[self.config.name], arm, own)
        state: State = "shipping" if after_windows else "shipped"
        self._execute(Change(self._now_ms(), self.config.name, state, arm, own, by="Python"))

    def apply(self, **settings: Any) -> None:
        """Changes these keys, such as `traffic`, or `arms` with more at its end."""
        config = _config_of(self.config.name, self._keys | settings)
        self._execute(Apply(self._now_ms(), [config], by="Python"))
        self.config, self._keys = config, self._keys | settings

    def restart(self) -> None:
        self._execute(Restart(self._now_ms(), self.config.name, by="Python"))

    def earlier_runs(self) -> list[Status]:
        """The results that restarts have set aside, oldest first."""
        return [run.status() for run in self._pipeline.table.experiments[self.config.name].earlier_runs]

    def disable(self, arm: str, why: str = "") -> None:
        self._execute(Switch(self._now_ms(), self.config.name, arm, disabled=True, why=why, by="Python"))

    def enable(self, arm: str) -> None:
        self._execute(Switch(self._now_ms(), self.config.name, arm, disabled=False, by="Python"))

    def _change(self, state: State) -> None:
        self._execute(Change(self._now_ms(), self.config.name, state, by="Python"))

    def _execute(self, command: Command) -> None:
        self._advance()
        self._pipeline.execute(command)

    def _flush(self) -> None:
        if self._gathering:
            self._gathering.flush()

    def _paced_now_ms(self) -> int:
        """The time, once the shard has been told it as often as a worker's is."""
        if not 0 <= (now_ms := self._now_ms()) - self._advanced_at_ms < pacing.BUSY_WATERMARK_MS:
            self._advance()
            return self._advanced_at_ms
        return now_ms

    def _advance(self) -> None:
        self._flush()
        self._advanced_at_ms = self._now_ms()
        self._pipeline.advance(self._advanced_at_ms)

    def _now_ms(self) -> int:
        return wall_ms() + self._skipped_ms


def _config_of(name: str, keys: Mapping[str, Any]) -> ExperimentConfig:
    metrics = keys["metrics"]
    if isinstance(metrics, str):
        raise ArmstreamError(f"metrics is {metrics!r}; give a list, such as [{metrics!r}]")
    tables = [{"name": metric} if isinstance(metric, str) else dict(metric) for metric in metrics]
    return build_experiment(name, {**keys, "metrics": tables})
