"""Single events of an experiment that lives in memory, gathered into batches.

A batch of one costs twenty times what a row of a larger one does. Until a batch is handed over nothing else
reaches its shard, so the shard can say beforehand what it will decide.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import msgspec

from stream_app.engine.assign.decisions import NEW, STICKY
from stream_app.engine.route import forms
from stream_app.engine.route.blocks import MAX_BLOCK_BYTES
from stream_app.engine.route.scanning import MAX_DEPTH
from stream_app.model.audience import is_excluded
from stream_app.model.config import ExperimentConfig
from stream_app.model.events import Decision, Exposure, Outcome, encode
from stream_app.model.placeholders import is_placeholder
from stream_app.model.segments import id_of
from stream_app.model.uuids import folded
from stream_app.runtime.embedded.pipeline import Pipeline

# A batch's events all have the time of its first.
MAX_BATCH_MS = 10
# A longer event might be past a limit, which only the decoder judges.
MAX_GATHERED_BYTES = 2 * MAX_DEPTH
# More than a row takes beside its unit and its payload, and so much that a block's bytes run out first.
_ROW_BYTES = 128

T = TypeVar("T")

_decode_decision = msgspec.json.Decoder(Decision).decode
_decode = msgspec.json.Decoder().decode


class WriteBehind:
    """For a pipeline with one shard and one experiment. `flush` before anything else uses that."""

    def __init__(self, pipeline: Pipeline, experiment: str) -> None:
        self._pipeline, self._experiment = pipeline, experiment
        self._exposures: list[bytes] = []
        self._outcomes: list[bytes] = []
        self._at_ms = self._bytes = 0
        self._drawn: dict[bytes, int] = {}  # the epoch arms of the batch's new units
        # By epoch arm and reason: a decision that the shard has made, which others need only copy.
        self._models: dict[tuple[int, int], Decision] = {}

    def assign(self, unit: Any, arm: Any, attributes: dict[str, Any] | None, now_ms: int) -> Decision | None:
        """None for an exposure that is unusual in any way."""
        config = self._pipeline.table.experiments[self._experiment].config
        if not (_is_usual_id(unit) and _is_usual_arm(arm, config)):
            return None
        event = self._gathered(Exposure(config.name, unit, arm=arm, attributes=attributes), now_ms)
        if event is None:
            return None
        # A decision's id names its block, so a batch has to fit one. A unit may be there in two spellings.
        size = _ROW_BYTES + 2 * len(event)
        if config.payloads:
            size += max(len(each.encode()) for each in config.payloads.values())
        if self._bytes + size > MAX_BLOCK_BYTES:
            self._hand_over()
        text, shard = str(unit), self._pipeline.shard(0)
        key = folded(text.encode())
        if key in self._drawn:
            answer = self._drawn[key], STICKY
        else:
            given = _decode(event).get("attributes", {}) if attributes else {}  # as the decoder will see them
            segment = id_of(given, config.segments) if config.segments else 0
            arm_id = None if arm is None else config.arms.index(arm)
            is_left_out = bool(given) and is_excluded(given, config.exclude)
            answer = shard.foresee(config.name, key, arm_id, segment, is_left_out)
        self._exposures.append(event)
        self._bytes += size
        if answer[1] == NEW:
            self._drawn[key] = answer[0]
        model = self._models.get(answer)
        if model is None:
            model = self._models[answer] = _decode_decision(self._hand_over()[-1])
            return _like(model, model.id, text, model.ts)
        return _like(model, f"0-{shard.header.position}-{len(self._exposures) - 1}", text, self._at_ms)

    def track(self, outcome: Outcome, now_ms: int) -> bool:
        """False for one that is unusual in any way."""
        is_usual = (
            _is_usual_id(outcome.unit)
            and (outcome.id is None or _is_usual_id(outcome.id))
            and type(outcome.metric) is str
            and _reads(forms.read_name, outcome.metric)
            and type(outcome.value) in (float, int)
            and _reads(forms.read_value, outcome.value)
        )
        event = self._gathered(outcome, now_ms) if is_usual else None
        if event:
            self._outcomes.append(event)
        return bool(event)

    def flush(self) -> None:
        self._hand_over()
        self._models.clear()
        self._at_ms = 0

    def _gathered(self, event: Exposure | Outcome, now_ms: int) -> bytes | None:
        if not 0 <= now_ms - self._at_ms < MAX_BATCH_MS:
            self._hand_over()
            self._at_ms = now_ms
        try:
            encoded = encode(event)
        except UnicodeEncodeError:
            return None
        return encoded if len(encoded) <= MAX_GATHERED_BYTES else None

    def _hand_over(self) -> list[bytes]:
        decisions = self._log(self._exposures, self._pipeline.assign) if self._exposures else []
        if self._outcomes:
            self._log(self._outcomes, self._pipeline.record)
        return decisions

    def _log(self, events: list[bytes], write: Callable[[list[bytes], int], T]) -> T:
        """Their calls have returned, so they stay until the log has them, even if Ctrl-C comes meanwhile."""
        store = self._pipeline.store
        end = store.end("shard")
        try:
            return write(events, self._at_ms)
        finally:
            if store.end("shard") > end:
                events.clear()
                self._drawn.clear()
                self._bytes = 0


def _like(model: Decision, id_: str, unit: str, ts: int) -> Decision:
    payload = None if model.payload is None else _decode(encode(model.payload))  # a caller may change it
    return Decision(
        id_, model.experiment, unit, model.arm, model.propensity, model.epoch, model.reason, ts, payload
    )


def _is_usual_id(id_: Any) -> bool:
    return type(id_) is int or (type(id_) is str and _reads(forms.read_unit, id_) and not is_placeholder(id_))


def _is_usual_arm(arm: Any, config: ExperimentConfig) -> bool:
    if not config.is_external:
        return arm is None
    return bool(config.weights) and type(arm) is str and arm in config.arms


def _reads(read: Callable[[Any], Any], value: Any) -> bool:
    try:
        read(value)
    except forms.FormError:
        return False
    return True
