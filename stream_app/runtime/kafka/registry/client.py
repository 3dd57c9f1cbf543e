"""The few calls of Confluent's REST API that a reader needs. Every one blocks."""

from typing import Literal
from urllib.parse import quote

import msgspec
import urllib3

from stream_app.engine.route.formats.framing import SchemaId
from stream_app.errors import ArmstreamError
from stream_app.runtime.kafka.settings import RegistrySettings

TIMEOUT_S = 5.0
MAX_ANSWER_BYTES = 8 * 1024 * 1024
# Of a subject, a version and a schema. A web server at a wrong URL answers 404 without one.
NOT_FOUND_CODES = (40401, 40402, 40403)

Cause = Literal["no_registry", "no_library", "unavailable", "denied", "missing_schema", "bad_schema"]


class RegistryError(ArmstreamError):
    """A schema cannot be had now, and the records are not at fault. It never quotes the URL or an answer."""

    def __init__(self, cause: Cause, message: str) -> None:
        super().__init__(message)
        self.cause = cause


class Reference(msgspec.Struct, frozen=True):
    name: str
    subject: str
    version: int


class Registered(msgspec.Struct, rename="camel"):
    schema: str
    schema_type: str | None = None
    references: list[Reference] | None = None

    @property
    def format(self) -> str:
        return (self.schema_type or "avro").lower()


class _Refusal(msgspec.Struct):
    error_code: int = 0


class RegistryClient:
    def __init__(self, settings: RegistrySettings) -> None:
        self._url = settings.address
        self._headers = {
            "Accept": "application/vnd.schemaregistry.v1+json, application/json",
            # Schemas are asked for so rarely that an idle connection would be dead by the next time.
            "Connection": "close",
            **urllib3.make_headers(basic_auth=settings.credentials, basic_auth_encoding="utf-8"),
        }
        self._http = urllib3.PoolManager(
            ssl_context=settings.ssl_context(), timeout=urllib3.Timeout(TIMEOUT_S), retries=False
        )

    def by_id(self, id_: SchemaId, format_: str) -> Registered | None:
        """Each of these gives None if the registry says that it has no such thing."""
        return self._get(f"/schemas/{'ids' if isinstance(id_, int) else 'guids'}/{id_}", [], format_)

    def referenced(self, reference: Reference, format_: str) -> Registered | None:
        path = f"/subjects/{quote(reference.subject, safe='')}/versions/{reference.version}"
        return self._get(path, ["deleted=true"], format_)  # old records outlive a soft deletion

    def of_topic(self, topic: str) -> Registered | None:
        """The latest under the subject that serializers use by default."""
        return self._get(f"/subjects/{topic}-value/versions/latest", [], None)

    def _get(self, path: str, query: list[str], format_: str | None) -> Registered | None:
        if format_ == "protobuf":
            status, body = self._ask(path, [*query, "format=serialized"])
        # Some registries fail to give descriptors, and still give the text.
        if format_ != "protobuf" or status == 400 or status >= 500:
            status, body = self._ask(path, query)
        if status in (401, 403):
            raise RegistryError(
                "denied", f"the schema registry answered {status}; see --schema-registry-login"
            )
        if status not in (200, 404):
            raise RegistryError("unavailable", f"the schema registry answered {status}")
        try:
            if status == 200:
                return msgspec.json.decode(body, type=Registered)
            if msgspec.json.decode(body, type=_Refusal).error_code in NOT_FOUND_CODES:
                return None
        except (msgspec.DecodeError, UnicodeDecodeError):
            pass
        raise RegistryError(
            "unavailable",
            f"--schema-registry answered {status} to {path}, but not as a schema registry does; "
            "check the URL, which for Apicurio ends in /apis/ccompat/v7",
        )

    def _ask(self, path: str, query: list[str]) -> tuple[int, bytes]:
        url = self._url + path + ("?" + "&".join(query) if query else "")
        try:
            with self._http.urlopen(
                "GET", url, headers=self._headers, redirect=False, preload_content=False
            ) as response:
                return response.status, response.read(MAX_ANSWER_BYTES)
        except urllib3.exceptions.SSLError:
            raise RegistryError(
                "unavailable",
                "the schema registry is not trusted, or does not speak TLS; see --schema-registry-ca-file",
            ) from None
        except urllib3.exceptions.HTTPError as error:
            raise RegistryError(
                "unavailable", f"the schema registry does not answer ({type(error).__name__})"
            ) from None
