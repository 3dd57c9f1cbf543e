"""Decisions of shipped and stopped experiments, made from the policy table alone."""

import math

import msgspec

from stream_app.engine.log.rows import ExperimentRow
from stream_app.engine.route.admission import arm_id
from stream_app.engine.route.decoded import DecodedExposures
from stream_app.model.events import Decision, Exposure, encode
from stream_app.model.reasons import FINAL_STATES, Reason

ID_PREFIX = "unlogged-"


def have_all_ended(decoded: DecodedExposures) -> bool:
    rows = map(decoded.experiments.get, decoded.experiment.values)
    return len(decoded) > 0 and all(row is not None and row.state in FINAL_STATES for row in rows)


def unlogged_decisions(decoded: DecodedExposures, request_id: str, now_ms: int) -> list[bytes]:
    """What the shards would say, but for the ids. It is for exposures that `have_all_ended`."""
    decisions = []
    for place, (event, ts_ms) in enumerate(zip(decoded.events, decoded.ts_ms.tolist(), strict=True)):
        row = decoded.experiments[event.experiment]
        arm = _arm_of(event, row)
        reason: Reason = "shipped" if row.state == "shipped" else "stopped"
        payload = row.config.payloads.get(arm)
        decision = Decision(
            id=f"{ID_PREFIX}{request_id}-{place}",
            experiment=event.experiment,
            unit=str(event.unit),
            arm=arm,
            propensity=None,
            epoch=row.epoch,
            reason=reason,
            ts=now_ms if math.isnan(ts_ms) else int(ts_ms),
            payload=None if payload is None else msgspec.Raw(payload),
        )
        decisions.append(encode(decision))
    return decisions


def _arm_of(event: Exposure, row: ExperimentRow) -> str:
    """An external experiment's decision repeats the arm that was shown."""
    given = None if event.arm is None else arm_id(row.config, event.arm)
    return row.config.arms[row.shipped_arm_for(event.attributes) if given is None else given]
