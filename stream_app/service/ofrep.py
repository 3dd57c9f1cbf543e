"""OpenFeature's remote evaluation protocol: a flag is an experiment, and its variant is an arm."""

import hashlib
from contextlib import suppress
from http import HTTPStatus
from typing import Any, Literal

import msgspec
from aiohttp import web

from stream_app.engine.log.rows import ExperimentRow
from stream_app.errors import UnavailableError
from stream_app.model.config import ExperimentConfig
from stream_app.model.events import BadEventError, Decision
from stream_app.model.reasons import FINAL_STATES, Reason
from stream_app.service.backend import Backend
from stream_app.service.bodies import body_of
from stream_app.service.intake import NOT_READY, Intake
from stream_app.service.replies import RequestError, json_response

PATH = "/ofrep/v1/evaluate/flags"

ErrorCode = Literal["PARSE_ERROR", "TARGETING_KEY_MISSING", "INVALID_CONTEXT", "FLAG_NOT_FOUND", "GENERAL"]
# Never DISABLED, which a provider may take as an order to use the caller's default and not the arm.
FlagReason = Literal["SPLIT", "TARGETING_MATCH", "STATIC"]

FLAG_REASONS: dict[Reason, FlagReason] = {
    "new": "SPLIT",
    "sticky": "SPLIT",
    "override": "TARGETING_MATCH",
    "excluded": "TARGETING_MATCH",
}


class FlagContext(msgspec.Struct, rename="camel"):
    """`targetingKey` is the unit. The other keys are the exposure's attributes."""

    targeting_key: str | int | float | None = None


class FlagRequest(msgspec.Struct):
    context: FlagContext = msgspec.field(default_factory=FlagContext)


class _WholeRequest(msgspec.Struct):
    context: dict[str, msgspec.Raw] = {}


class FlagValue(msgspec.Struct):
    """`variant` is the arm, and `metadata` has armstream's own reason, epoch and propensity.

    `value` is the arm's payload, or the arm if no arm has one. If only others have, it is left out,
    which tells a provider to use the caller's default.
    """

    key: str
    variant: str
    reason: FlagReason
    metadata: dict[str, str | int | float]
    value: Any = msgspec.UNSET


class FlagFailure(msgspec.Struct, rename="camel", omit_defaults=True):
    error_code: ErrorCode
    error_details: str
    key: str | None = None


class FlagError(RequestError):
    def __init__(self, code: ErrorCode, message: str) -> None:
        super().__init__(400, message)
        self.code = code


class Ofrep:
    def __init__(self, backend: Backend, intake: Intake) -> None:
        self._backend, self._intake = backend, intake

    async def evaluate(self, request: web.Request) -> web.Response:
        unit, attributes = await _context_of(request)
        if unit in (None, ""):
            raise FlagError("TARGETING_KEY_MISSING", "the context needs a targetingKey, which names the unit")
        name = request.match_info["key"]
        exposure = {"experiment": name, "unit": unit, "attributes": attributes}
        try:
            [answer] = await self._intake.assign([msgspec.json.encode(exposure)])
        except BadEventError as error:
            if error.problem.field == "arm":
                raise FlagError("GENERAL", _chosen_elsewhere(name)) from None
            if error.problem.field == "unit":
                raise FlagError("INVALID_CONTEXT", f"targetingKey: {error.problem.cause}") from None
            raise
        decision = msgspec.json.decode(answer, type=Decision)
        facts: dict[str, Any] = {"id": decision.id, "reason": decision.reason, "epoch": decision.epoch}
        if decision.propensity is not None:
            facts["propensity"] = decision.propensity
        row = self._backend.table.experiments.get(name)
        value = _value_of(decision.arm, decision.payload, row.config if row else None)
        reason = FLAG_REASONS.get(decision.reason, "STATIC")
        if row and decision.reason == "shipped":
            reason = _reason_of_the_end(row)
        return json_response(FlagValue(name, decision.arm, reason, facts, value))

    async def evaluate_all(self, request: web.Request) -> web.Response:
        _, context = await _context_of(request)
        if not self._backend.knows_experiments:
            raise UnavailableError(NOT_READY)
        flags = [_prefetched(row, context) for row in self._backend.table.experiments.values()]
        body = msgspec.json.encode({"flags": flags})
        # Of the answer, since a provider keeps its tag when its context changes.
        tag = hashlib.sha256(body).hexdigest()[:32]
        headers = {"ETag": f'"{tag}"'}
        if any(each.value == tag for each in request.if_none_match or ()):
            return web.Response(status=HTTPStatus.NOT_MODIFIED, headers=headers)
        return web.Response(body=body, content_type="application/json", headers=headers)


def failure(request: web.Request, error: RequestError) -> FlagFailure:
    code: ErrorCode = "GENERAL"
    if isinstance(error, FlagError):
        code = error.code
    elif error.problem:
        code = "FLAG_NOT_FOUND" if error.problem.field == "experiment" else "INVALID_CONTEXT"
    elif error.status == 400:
        code = "PARSE_ERROR"
    details = error.problem.describe() if error.problem else str(error)
    return FlagFailure(code, details, request.match_info.get("key"))


def _prefetched(row: ExperimentRow, context: dict[str, msgspec.Raw]) -> FlagValue | FlagFailure:
    """Only an ended experiment's arm needs no draw. A rollback shows in the next prefetch."""
    name = row.config.name
    if row.config.is_external:
        return FlagFailure("GENERAL", _chosen_elsewhere(name), name)
    if row.state not in FINAL_STATES:
        details = f"the experiment is {row.state}; evaluate this flag alone when the unit sees it"
        return FlagFailure("GENERAL", details, name)
    attributes = {}
    for key in row.config.segments.keys() & context.keys():
        with suppress(msgspec.DecodeError, UnicodeDecodeError):  # such as 1e999, which is no declared value
            attributes[key] = msgspec.json.decode(context[key])
    arm = row.config.arms[row.shipped_arm_for(attributes)]
    value = _value_of(arm, msgspec.json.decode(row.config.payloads.get(arm, "null")), row.config)
    return FlagValue(name, arm, _reason_of_the_end(row), {"reason": row.state, "epoch": row.epoch}, value)


def _reason_of_the_end(row: ExperimentRow) -> FlagReason:
    """A provider may keep a STATIC value for every context."""
    return "TARGETING_MATCH" if row.shipped_segments else "STATIC"


def _value_of(arm: str, payload: Any, config: ExperimentConfig | None) -> Any:
    """A request does not say which type it wants, so all of a flag's values must be of one type."""
    payloads = config.payloads if config else {}
    if payload is None:
        return msgspec.UNSET if payloads else arm
    # Python's provider refuses 1 where it wants a float.
    if type(payload) is int and any(type(msgspec.json.decode(each)) is float for each in payloads.values()):
        return float(payload)
    return payload


def _chosen_elsewhere(name: str) -> str:
    return (
        f"{name!r} is external: another system chooses its arms, so evaluate the flag there, "
        "and send each exposure with its arm to /v1/assign"
    )


async def _context_of(request: web.Request) -> tuple[str | int | float | None, dict[str, msgspec.Raw]]:
    """The unit and its attributes."""
    body = await body_of(request) or b"{}"
    try:
        unit = msgspec.json.decode(body, type=FlagRequest).context.targeting_key
        context = msgspec.json.decode(body, type=_WholeRequest).context
        return unit, {key: value for key, value in context.items() if key != "targetingKey"}
    except msgspec.ValidationError as error:
        raise FlagError("INVALID_CONTEXT", str(error)) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise FlagError("PARSE_ERROR", f"the body is not valid JSON: {error}") from None
