"""The schemas that have been fetched. An id never changes its schema, so each is kept for good."""

import os
import subprocess
from collections.abc import Iterable
from importlib.util import find_spec
from typing import NoReturn

from stream_app.engine.route.formats.framing import Schema, SchemaId, UnreadableError
from stream_app.errors import ArmstreamError
from stream_app.model.sources import Source
from stream_app.runtime.kafka.registry.client import Reference, Registered, RegistryClient, RegistryError
from stream_app.runtime.kafka.settings import RegistrySettings

MAX_REFERENCES = 200
LIBRARIES = {"avro": ["fastavro"], "protobuf": ["google.protobuf", "google.type", "grpc_tools"]}
# Nulls take no bytes in an array, and fastavro by itself lets a record of five bytes ask for ten million.
MAX_EMPTY_ITEMS = 1_000


class _OtherFormat:
    def __init__(self, found: str, wanted: str) -> None:
        self._cause = f"it is a schema of {found[:20]}, and the source's format is {wanted}"

    def read(self, data: bytes) -> NoReturn:
        raise UnreadableError(self._cause)


class Catalog:
    """Its methods block. `schemas` may be read from another thread."""

    def __init__(self, settings: RegistrySettings | None) -> None:
        self.schemas: dict[tuple[str, SchemaId], Schema] = {}
        self._client = RegistryClient(settings) if settings else None
        self._latest: tuple[SchemaId, Registered] | None = None

    def client_for(self, format_: str) -> RegistryClient:
        """Raises unless this process has all that the format needs."""
        if not all(map(_is_installed, LIBRARIES[format_])):
            raise RegistryError(
                "no_library", f"armstream was installed without its extra: pip install '.[{format_}]'"
            )
        if self._client is None:
            raise RegistryError("no_registry", f"format {format_} needs --schema-registry URL")
        return self._client

    def load(self, format_: str, id_: SchemaId) -> Schema | None:
        """None if the registry says that it has no such id."""
        if (format_, id_) not in self.schemas:
            client = self.client_for(format_)
            if (registered := client.by_id(id_, format_)) is None:
                return None
            if registered.format != format_:
                self.schemas[format_, id_] = _OtherFormat(registered.format, format_)
            else:
                self.schemas[format_, id_] = _build(client, id_, registered)
                self._latest = id_, registered
        return self.schemas[format_, id_]

    def is_right_for(self, source: Source) -> bool:
        """An empty registry, or another team's, also says of each id that it does not have it."""
        client = self.client_for(source.format)
        if self._latest is None:
            return client.of_topic(source.topic) is not None
        id_, registered = self._latest
        return client.by_id(id_, registered.format) == registered


def refuse_unreadable(sources: Iterable[Source], settings: RegistrySettings | None) -> None:
    """For a worker's own file. It asks nothing of the registry, which may be down when a worker starts."""
    catalog = Catalog(settings)
    for source in filter(lambda source: source.needs_registry, sources):
        try:
            catalog.client_for(source.format)
        except RegistryError as error:
            raise ArmstreamError(f"source {source.name!r}: {error}") from None


def cautions(sources: Iterable[Source], settings: RegistrySettings | None) -> list[str]:
    """Before sources are applied. Raises if the registry is unusable or has another format for a topic."""
    found = []
    for source in filter(lambda source: source.needs_registry, sources):
        what = f"source {source.name!r}"
        if settings is None:
            found.append(
                f"{what} is not checked without --schema-registry; every worker needs that option and "
                f"the extra {source.format!r}, or no window closes"
            )
            continue
        try:
            latest = RegistryClient(settings).of_topic(source.topic)
        except RegistryError as error:
            raise ArmstreamError(f"{what}: {error}") from None
        if latest is None:
            found.append(f"{what}: the registry has no subject {source.topic}-value; is it the right one?")
        elif latest.format != source.format:
            raise ArmstreamError(
                f"{what}: format is {source.format!r}, but the registry has a schema of "
                f"{latest.format[:20]!r} for topic {source.topic}"
            )
    return found


def _is_installed(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except ModuleNotFoundError:  # of the package above it
        return False


def _build(client: RegistryClient, id_: SchemaId, registered: Registered) -> Schema:
    """The libraries are imported only here, since they are extras."""
    try:
        references = _references(client, registered, {}, set())
        if registered.format == "avro":
            os.environ.setdefault("FASTAVRO_MAX_ZERO_BYTE_ITEMS", str(MAX_EMPTY_ITEMS))  # read on its import
            from stream_app.engine.route.formats.avro import AvroSchema

            return AvroSchema(registered.schema, list(references.values()))
        from stream_app.engine.route.formats.protobuf import ProtobufSchema
        from stream_app.runtime.kafka.registry.descriptors import files_of

        return ProtobufSchema(files_of(references | {f"schema-{id_}.proto": registered.schema}))
    except (ValueError, OSError, subprocess.TimeoutExpired) as error:
        raise RegistryError("bad_schema", f"schema {id_} cannot be used: {error}") from None


def _references(
    client: RegistryClient, schema: Registered, found: dict[str, str], asked: set[Reference]
) -> dict[str, str]:
    """By name, each after those that it refers to."""
    for reference in schema.references or ():
        if reference in asked:
            continue
        asked.add(reference)
        if len(asked) > MAX_REFERENCES:
            raise ValueError(f"it has more than {MAX_REFERENCES} references")
        if (referenced := client.referenced(reference, schema.format)) is None:
            raise ValueError(f"the registry lacks version {reference.version} of {reference.subject!r}")
        _references(client, referenced, found, asked)
        found[reference.name] = referenced.schema
    return found
