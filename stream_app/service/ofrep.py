"""OpenFeature's remote evaluation protocol: a flag is an experiment, and its value is an arm."""

from typing import Any, Literal

import msgspec
from aiohttp import web

from stream_app.engine.log.rows import ExperimentRow
from stream_app.model.events import BadEventError, Decision
from stream_app.model.reasons import FINAL_STATES
from stream_app.service.backend import Backend
from stream_app.service.bodies import body_of
from stream_app.service.intake import Intake
from stream_app.service.replies import RequestError, json_response

PATH = "/ofrep/v1/evaluate/flags"

ErrorCode = Literal["PARSE_ERROR", "TARGETING_KEY_MISSING", "INVALID_CONTEXT", "FLAG_NOT_FOUND", "GENERAL"]


class FlagContext(msgspec.Struct, rename="camel"):
    """`targetingKey` is the unit. Other attributes are ignored."""

    targeting_key: str | int | float | None = None


class FlagRequest(msgspec.Struct):
    context: FlagContext = msgspec.field(default_factory=FlagContext)


class FlagValue(msgspec.Struct):
    """`value` and `variant` are the arm. `metadata` has armstream's own reason, epoch and propensity."""

    key: str
    value: str
    variant: str
    # Never DISABLED, which a provider may take as an order to use the caller's default and not the arm.
    reason: Literal["SPLIT", "STATIC"]
    metadata: dict[str, str | int | float]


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
        unit = (await _context_of(request)).targeting_key
        if unit in (None, ""):
            raise FlagError("TARGETING_KEY_MISSING", "the context needs a targetingKey, which names the unit")
        name = request.match_info["key"]
        try:
            [answer] = await self._intake.assign([msgspec.json.encode({"experiment": name, "unit": unit})])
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
        reason: Literal["SPLIT", "STATIC"] = "STATIC" if decision.propensity is None else "SPLIT"
        return json_response(FlagValue(decision.experiment, decision.arm, decision.arm, reason, facts))

    async def evaluate_all(self, request: web.Request) -> web.Response:
        await _context_of(request)
        self._intake.require_ready()
        return json_response({"flags": list(map(_prefetched, self._backend.table.experiments.values()))})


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


def _prefetched(row: ExperimentRow) -> FlagValue | FlagFailure:
    """Only an ended experiment has an arm that needs no draw and that no later decision can contradict."""
    name = row.config.name
    if row.config.is_external:
        return FlagFailure("GENERAL", _chosen_elsewhere(name), name)
    if row.state not in FINAL_STATES:
        details = f"the experiment is {row.state}; evaluate this flag alone when the unit sees it"
        return FlagFailure("GENERAL", details, name)
    arm = row.config.arms[row.shipped_arm]
    return FlagValue(name, arm, arm, "STATIC", {"reason": row.state, "epoch": row.epoch})


def _chosen_elsewhere(name: str) -> str:
    return (
        f"{name!r} is external: another system chooses its arms, so evaluate the flag there, "
        "and send each exposure with its arm to /v1/assign"
    )


async def _context_of(request: web.Request) -> FlagContext:
    try:
        return msgspec.json.decode(await body_of(request) or b"{}", type=FlagRequest).context
    except msgspec.ValidationError as error:
        raise FlagError("INVALID_CONTEXT", str(error)) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise FlagError("PARSE_ERROR", f"the body is not valid JSON: {error}") from None
