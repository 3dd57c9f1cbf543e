import json
from pathlib import Path
from unittest.mock import Mock

import msgspec
import pytest
from jsonschema import Draft202012Validator
from openapi_spec_validator import validate

from stream_app.engine.route.decoding import decode_exposures, decode_outcomes
from stream_app.model.events import Exposure, Outcome
from stream_app.service import openapi
from stream_app.service.health import Health
from stream_app.service.routes import Api
from stream_app.service.schemas import EXAMPLES

FOLDER = Path(__file__).parents[2] / "schemas"
FLAGS = "/ofrep/v1/evaluate/flags"
VALUES = [
    *(None, True, [], {}, "", "x", "x" * 200, "é" * 201, "é" * 512, "x" * 513),
    *(
        0,
        -1,
        2**70,
        1.5,
        1e15 + 0.5,
        -1e15 - 0.5,
        1767225600,
        1767225600000,
        1767225600000.5,
        1767225600000000,
    ),
    *(10**11 - 1, 10**11, 10**14 - 1, 10**14, 10**15),
    *("2026-01-01T00:05:00Z", "2026-01-01T01:05:00.5+01:00", "2026-01-01T00:05:00", "2026-01-01"),
]


def stored(name):
    return json.loads((FOLDER / name).read_text())


def validator(schema):
    return Draft202012Validator(schema, format_checker=Draft202012Validator.FORMAT_CHECKER)


def test_the_stored_files_are_current():
    assert {path.name: path.read_text() for path in FOLDER.iterdir()} == openapi.files(), "run `make schemas`"


@pytest.mark.parametrize("kind", EXAMPLES)
def test_a_schema_is_valid_and_so_are_its_examples(kind):
    schema = stored(f"{kind.__name__.lower()}.schema.json")
    Draft202012Validator.check_schema(schema)
    assert schema["examples"]
    for example in schema["examples"]:
        validator(schema).validate(example)
        msgspec.convert(example, kind)


def is_of_type(text, kind):
    try:
        return bool(msgspec.json.decode(text, type=kind))
    except msgspec.DecodeError:
        return False


@pytest.mark.parametrize("kind", [Exposure, Outcome])
def test_a_schema_accepts_just_the_usual_forms(kind):
    schema = validator(stored(f"{kind.__name__.lower()}.schema.json"))
    good = EXAMPLES[kind][-1]
    events = [good | {field: value} for field in [*good, "unknown"] for value in VALUES]
    events += [{field: good[field] for field in good if field != absent} for absent in good]
    texts = [json.dumps(event).encode() for event in events]
    decoded = decode_exposures(texts, None) if kind is Exposure else decode_outcomes(texts, None)
    valid = [at for at, event in enumerate(events) if schema.is_valid(event)]
    assert valid == [at for at, text in enumerate(texts) if is_of_type(text, kind)]
    assert valid
    assert set(valid) < set(decoded.indices)


def test_the_description_is_valid_and_has_every_route():
    description = stored("openapi.json")
    validate(description)
    routes = Api(Mock(health=Health())).application().router.routes()
    served = {(route.resource.canonical, route.method.lower()) for route in routes if route.method != "HEAD"}
    paths = description["paths"]
    assert served == {(path, key) for path in paths for key in paths[path] if key != "parameters"}


def test_real_responses_are_as_described(worker):
    _, description = worker.request("/openapi.json")
    assert description == stored("openapi.json")
    exposure, context = (
        {"experiment": "checkout", "unit": "described"},
        {"context": {"targetingKey": "described"}},
    )
    for path, name, body, headers, code in [
        ("/v1/assign", "", exposure, {}, 200),
        ("/v1/assign", "", [exposure, exposure | {"experiment": "paused"}], {}, 200),
        ("/v1/assign", "", {}, {}, 400),
        ("/v1/assign", "", exposure, {"Origin": "null"}, 403),
        ("/v1/assign", "", exposure | {"experiment": "absent"}, {}, 404),
        ("/v1/assign", "", [0] * 10_001, {}, 413),
        ("/v1/outcomes", "", EXAMPLES[Outcome], {}, 202),
        ("/v1/outcomes", "", b"?", {}, 400),
        ("/v1/outcomes", "", {}, {"Content-Encoding": "br"}, 415),
        ("/v1/experiments", "", None, {}, 200),
        ("/v1/experiments/{name}", "checkout", None, {}, 200),
        ("/v1/experiments/{name}", "quick", None, {}, 200),
        ("/v1/experiments/{name}", "absent", None, {}, 404),
        (FLAGS, "", context, {}, 200),
        (FLAGS, "", b"?", {}, 400),
        (FLAGS + "/{key}", "checkout", context, {}, 200),
        (FLAGS + "/{key}", "checkout", {}, {}, 400),
        (FLAGS + "/{key}", "absent", context, {}, 404),
        ("/healthz", "", None, {}, 200),
        ("/readyz", "", None, {}, 200),
    ]:
        status, answer = worker.request(path.format(name=name, key=name), body, headers)
        assert status == code, (path, answer)
        response = description["paths"][path]["get" if body is None else "post"]["responses"][str(code)]
        schema = response["content"]["application/json"]["schema"]
        validator(schema | {"components": description["components"]}).validate(answer)
