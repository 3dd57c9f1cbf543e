"""The HTTP API's description. `python -m stream_app.service.openapi FOLDER` writes it and the schemas."""

import functools
import json
import re
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Any

from stream_app.model.events import MAX_EVENT_BYTES, Decision, Exposure, Outcome
from stream_app.model.published import Receipt
from stream_app.model.segments import SEGMENTS_HEADER
from stream_app.model.status import Status
from stream_app.service import admin_description, ofrep
from stream_app.service.bodies import BODY_TIMEOUT_S, MAX_BODY_BYTES, MAX_EVENTS_A_REQUEST, MAX_NESTING
from stream_app.service.replies import Accepted, Listed, Refusal, SourceAnswer
from stream_app.service.schemas import EXAMPLES, described, schema_of

Json = dict[str, Any]

REFERENCE = "#/components/schemas/{name}"
FLAG_TYPES = [ofrep.FlagRequest, ofrep.FlagValue, ofrep.FlagFailure]
ERRORS = {
    400: f"Not JSON, nested more than {MAX_NESTING} deep, or a field is missing or wrong.",
    401: "The worker has a token, and the request lacks it.",
    403: "The worker has no token, and the request is from another origin or by another host name.",
    404: "There is no such experiment or source.",
    408: f"The body took more than {BODY_TIMEOUT_S} s to arrive.",
    413: f"Over {MAX_BODY_BYTES:,} bytes, even once inflated; over {MAX_EVENTS_A_REQUEST:,} events; "
    f"or an event of over {MAX_EVENT_BYTES:,} bytes.",
    415: "A Content-Encoding other than gzip or deflate.",
    429: "Too many events are waiting. None of these was kept; see Retry-After.",
    503: "Starting, rebalancing, or the log did not answer. The events may have been kept; see Retry-After.",
}
ACCESS_ERRORS = (401, 403)
BODY_ERRORS = (400, 408, 413, 415, 503)


@functools.cache
def description() -> Json:
    types = [*EXAMPLES, Accepted, Listed, Refusal, SourceAnswer, *FLAG_TYPES]
    types += [Receipt, *admin_description.TYPES]
    return {
        "openapi": "3.1.0",
        "info": {"title": "armstream", "version": version("armstream"), "license": {"name": "Apache-2.0"}},
        # A worker on loopback may have no token.
        "security": [{"bearer": []}, {}],
        "paths": _paths(),
        "components": {
            "securitySchemes": {name: {"type": "http", "scheme": "bearer"} for name in ("bearer", "admin")},
            "schemas": described(types, REFERENCE) | admin_description.definition_schemas(REFERENCE),
        },
    }


def files() -> dict[str, str]:
    documents = {f"{kind.__name__.lower()}.schema.json": schema_of(kind) for kind in EXAMPLES}
    documents["openapi.json"] = description()
    return {name: json.dumps(document, indent=2) + "\n" for name, document in documents.items()}


def _paths() -> Json:
    page = _text("text/html")
    flag_request: dict[str, Any] = {
        "body": _ref(ofrep.FlagRequest),
        "refusal": _json(_ref(ofrep.FlagFailure)),
    }
    flag_or_failure = {"oneOf": [_ref(ofrep.FlagValue), _ref(ofrep.FlagFailure)]}
    operations = {
        "/v1/assign": _operation(
            "assign",
            "The decision of an exposure, or those of an array in the same order.",
            _json(_one_or_many(_ref(Decision))),
            errors=(404, 429),
            body=_one_or_many(_ref(Exposure)),
        ),
        "/v1/outcomes": _operation(
            "track",
            "Answers once the outcomes are durable. A retry is safe if each has an id.",
            _json(_ref(Accepted)),
            success=202,
            errors=(404, 429),
            body=_one_or_many(_ref(Outcome)),
        ),
        "/v1/sources/{name}": _operation(
            "sendToSource",
            "Maps a record, or an array of them, by a source's rules. Answers once its events are durable.",
            _json(_ref(SourceAnswer)),
            success=202,
            errors=(404, 429),
            body=_one_or_many({"type": "object"}),
        ),
        "/v1/experiments": _operation(
            "listExperiments",
            "Every experiment.",
            _json({"type": "array", "items": _ref(Listed)}),
            errors=(503,),
        ),
        "/v1/experiments/{name}": _operation(
            "getStatus",
            "The verdict, traffic, outcomes so far and effects.",
            _json(_ref(Status)),
            errors=(400, 404, 503),
        ),
        "/v1/experiments/{name}/history": _operation(
            "getHistory",
            "The commands that it was given, oldest first, and why any was refused.",
            _json({"type": "array", "items": _ref(Receipt)}),
            errors=(404, 503),
        ),
        ofrep.PATH + "/{key}": _operation(
            "evaluateFlag",
            "OFREP: an exposure of the targeting key to the experiment.",
            _json(_ref(ofrep.FlagValue)),
            errors=(404, 429),
            **flag_request,
        ),
        ofrep.PATH: _operation(
            "evaluateFlags",
            "OFREP: the arms of stopped and shipped experiments, for this context. It enrols nobody.",
            _json(_object_with("flags", {"type": "array", "items": flag_or_failure})),
            **flag_request,
        ),
        "/metrics": _operation("getMetrics", "Series for Prometheus.", _text("text/plain")),
        "/": _operation("getReport", "The report page.", page, errors=(404, 503), refusal=page),
        "/openapi.json": _operation("getDescription", "This description.", _json({"type": "object"})),
        "/healthz": _probe("healthy", {200: "The process answers."}),
        "/readyz": _probe(
            "ready",
            {
                200: "It can decide; or, with ?partly, it can still answer for an ended experiment.",
                503: "It is starting, rebalancing, stalled or stopping.",
            },
        ),
    }
    run = {"name": "run", "in": "query", "description": "An earlier run.", "schema": {"type": "integer"}}
    operations["/v1/experiments/{name}"]["get"]["parameters"] = [run]
    unchanged = {"description": "The answer has the ETag that If-None-Match gave."}
    operations[ofrep.PATH]["post"]["responses"]["304"] = unchanged
    segmented = {
        "description": "If the first decision's experiment has segments, and any decision is `shipped`: "
        "the attributes that the arm may depend on, as a JSON array.",
        "schema": {"type": "string"},
    }
    operations["/v1/assign"]["post"]["responses"]["200"]["headers"] = {SEGMENTS_HEADER: segmented}
    for path, methods in admin_description.paths(REFERENCE).items():
        operations[path] = operations.get(path, {}) | methods
    for path, operation in operations.items():
        for name in re.findall(r"{(\w+)}", path):
            operation["parameters"] = [
                {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            ]
    return operations


def _operation(
    name: str,
    summary: str,
    content: Json,
    *,
    success: int = 200,
    errors: tuple[int, ...] = (),
    body: Any = None,
    refusal: Json | None = None,
) -> Json:
    responses = {str(success): {"description": "Success.", "content": content}}
    for code in sorted({*ACCESS_ERRORS, *errors, *(BODY_ERRORS if body else ())}):
        responses[str(code)] = {"description": ERRORS[code], "content": refusal or _json(_ref(Refusal))}
    operation = {"operationId": name, "summary": summary, "responses": responses}
    if body is None:
        return {"get": operation}
    return {"post": operation | {"requestBody": {"required": True, "content": _json(body)}}}


def _probe(field: str, meanings: dict[int, str]) -> Json:
    content = _json(_object_with(field, {"type": "boolean"}))
    responses = {str(code): {"description": text, "content": content} for code, text in meanings.items()}
    return {"get": {"operationId": f"is{field.title()}", "security": [], "responses": responses}}


def _ref(kind: type) -> Json:
    return {"$ref": REFERENCE.format(name=kind.__name__)}


def _object_with(field: str, schema: Json) -> Json:
    return {"type": "object", "properties": {field: schema}, "required": [field]}


def _one_or_many(schema: Json) -> Json:
    return {"oneOf": [schema, {"type": "array", "items": schema, "maxItems": MAX_EVENTS_A_REQUEST}]}


def _json(schema: Json) -> Json:
    return {"application/json": {"schema": schema}}


def _text(media_type: str) -> Json:
    return {media_type: {"schema": {"type": "string"}}}


if __name__ == "__main__":
    for file_name, text in files().items():
        Path(sys.argv[1], file_name).write_text(text)
