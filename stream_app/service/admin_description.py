"""The admin API's part of the OpenAPI description."""

from typing import Any

import msgspec

from stream_app.model.config import ExperimentTable, MetricTable
from stream_app.service.admin import MAX_USER_CHARS, USER_HEADER, VERBS, CommandAnswer
from stream_app.service.bodies import BODY_TIMEOUT_S, MAX_BODY_BYTES

Json = dict[str, Any]

PATH = "/v1/experiments/{name}"
TYPES: list[type] = [CommandAnswer, *dict.fromkeys(verb.arguments for verb in VERBS.values())]
ERRORS = {
    400: "The body, the query or the name is wrong, or the experiment has no such arm or segment.",
    401: "The admin token is missing or wrong.",
    403: "The worker has no admin token, or this is the application's.",
    404: "There is no such experiment.",
    408: f"The body took more than {BODY_TIMEOUT_S} s to arrive.",
    409: "The experiment's state or design, or a limit, does not allow it. Nothing has changed.",
    413: f"The body has over {MAX_BODY_BYTES:,} bytes.",
    415: "A Content-Encoding other than gzip or deflate.",
    503: "The log or learn did not answer. `may_apply` says whether the command may still take effect.",
}
PARAMETERS = [
    {
        "name": "dry_run",
        "in": "query",
        "description": "Gives the answer or the refusal, and logs nothing.",
        "schema": {"type": "boolean"},
    },
    {
        "name": USER_HEADER,
        "in": "header",
        "description": f"The sender, cut to {MAX_USER_CHARS} characters; else its address.",
        "schema": {"type": "string"},
    },
]
EXAMPLE = {"arms": ["control", "green"], "metrics": [{"name": "purchase"}], "window": "1h", "traffic": 0.1}


def definition_schemas(reference: str) -> Json:
    """The file's tables leave some types open, so as to refuse a wrong one in words of their own."""
    _, schemas = msgspec.json.schema_components([ExperimentTable, MetricTable], ref_template=reference)
    experiment, metric = schemas[ExperimentTable.__name__], schemas[MetricTable.__name__]
    experiment["properties"]["metrics"]["items"] = {"$ref": reference.format(name=MetricTable.__name__)}
    for table in (experiment, metric):
        table["additionalProperties"] = False
        for key in table["properties"].keys() & {"window", "grace", "skew", "cycle", "ends"}:
            own = table["properties"][key]
            own["type"] = ["string", "null"] if own.get("default", "") is None else "string"
    experiment["description"], experiment["examples"] = "The keys of the experiments file.", [EXAMPLE]
    return schemas


def paths(reference: str) -> dict[str, Json]:
    def content(name: str) -> Json:
        return {"application/json": {"schema": {"$ref": reference.format(name=name)}}}

    def operation(name: str, summary: str, body: type[msgspec.Struct] | None = None) -> Json:
        done = {"description": "It has taken effect.", "content": content(CommandAnswer.__name__)}
        refusals = {
            str(code): {"description": why, "content": content("Refusal")} for code, why in ERRORS.items()
        }
        described = {
            "operationId": name,
            "summary": summary,
            "security": [{"admin": []}],
            "parameters": PARAMETERS,
            "responses": {"200": done} | refusals,
        }
        if body is None:
            return described
        return described | {
            "requestBody": {"required": bool(body.__struct_fields__), "content": content(body.__name__)}
        }

    define = "Creates the experiment, or replaces its definition. A key that is left out gets its default."
    return {
        PATH: {
            "put": operation("defineExperiment", define, ExperimentTable),
            "delete": operation("deleteExperiment", VERBS["delete"].summary),
        },
        **{
            f"{PATH}/{word}": {"post": operation(word, verb.summary, verb.arguments)}
            for word, verb in VERBS.items()
        },
    }
