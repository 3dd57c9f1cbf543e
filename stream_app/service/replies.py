"""JSON replies, and how an error becomes one."""

from collections.abc import Mapping
from typing import Any

import msgspec
from aiohttp import web

from stream_app.errors import ArmstreamError, UnavailableError
from stream_app.model.events import BadEventError, Problem
from stream_app.model.reasons import Fault, State
from stream_app.service.batcher import OverloadedError

STATUS_OF_FAULT = {"malformed": 400, "invalid": 400, "oversized": 413, "unknown_experiment": 404}


class Accepted(msgspec.Struct):
    """How many outcomes are now durable."""

    accepted: int


class SourceAnswer(msgspec.Struct):
    """Of the `accepted` records, `skipped` matched no rule. The others' events are now durable."""

    accepted: int
    skipped: int
    exposures: int
    outcomes: int


class Listed(msgspec.Struct):
    experiment: str
    state: State


class Refusal(msgspec.Struct, omit_defaults=True):
    """Why a request failed. A bad event has `index` to `cause`, and a command's 503 has `may_apply`."""

    error: str
    index: int | msgspec.UnsetType = msgspec.UNSET
    reason: Fault | msgspec.UnsetType = msgspec.UNSET
    field: str | msgspec.UnsetType | None = msgspec.UNSET
    cause: str | msgspec.UnsetType = msgspec.UNSET
    may_apply: bool | msgspec.UnsetType = msgspec.UNSET


class RequestError(ArmstreamError):
    def __init__(
        self,
        status: int,
        message: str,
        headers: Mapping[str, str] | None = None,
        problem: Problem | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.headers, self.problem = status, headers, problem

    def refusal(self) -> Refusal:
        return Refusal(str(self), **(msgspec.structs.asdict(self.problem) if self.problem else {}))


EXPECTED_ERRORS = (RequestError, BadEventError, UnavailableError, web.HTTPClientError)


def as_request_error(
    error: RequestError | BadEventError | UnavailableError | web.HTTPClientError,
) -> RequestError:
    match error:
        case RequestError():
            return error
        case BadEventError():
            return RequestError(STATUS_OF_FAULT[error.problem.reason], str(error), problem=error.problem)
        case UnavailableError():
            status = 429 if isinstance(error, OverloadedError) else 503
            return RequestError(status, str(error), {"Retry-After": "1"})
        case web.HTTPMethodNotAllowed():
            allowed = ", ".join(sorted(error.allowed_methods))
            return RequestError(error.status, f"this path takes {allowed}", {"Allow": allowed})
        case web.HTTPNotFound():
            return RequestError(error.status, "there is no such path; /openapi.json lists them")
        case _:
            return RequestError(error.status, error.text or error.reason)


def json_response(value: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> web.Response:
    body = msgspec.json.encode(value)
    return web.Response(body=body, status=status, headers=headers, content_type="application/json")
