"""The JSON form of a dead letter's Avro or Protobuf record."""

import msgspec

from stream_app.engine.route.formats.framing import SCHEMA_HEADER, SchemaId, UnreadableError, unframe
from stream_app.engine.route.formats.transcoding import PICKING_ERRORS, json_form, picking_fault
from stream_app.runtime.kafka.deployment import KafkaDeployment
from stream_app.runtime.kafka.registry.catalog import Catalog
from stream_app.runtime.kafka.registry.client import RegistryError
from stream_app.runtime.kafka.wire.records import KafkaRecord


class RecordShower:
    def __init__(self, deployment: KafkaDeployment) -> None:
        self._catalog = Catalog(deployment.settings.registry)
        self._sources = deployment.table().sources.by_topic()
        self._failures: dict[tuple[str, SchemaId], str] = {}
        self._outage = ""  # after which nothing more is asked, or each id would wait out a timeout

    def show(self, record: KafkaRecord, topic: str, format_: str) -> msgspec.Raw:
        """Or a sentence on why it cannot be shown. Its bytes are not, as they may hide a forgotten unit."""
        value = record.value or b""
        try:
            id_, data = unframe(value, dict(record.headers).get(SCHEMA_HEADER))
            self._load(format_, id_)
            shape, decoded = self._catalog.schemas[format_, id_].read(data)
            shown = json_form(self._sources.get(topic), shape, decoded)
        except UnreadableError as error:
            shown = f"{len(value):,} bytes that cannot be shown: {error}"
        except PICKING_ERRORS as error:
            shown = f"{len(value):,} bytes that cannot be shown: {picking_fault(error)}"
        return msgspec.Raw(msgspec.json.encode(shown))

    def _load(self, format_: str, id_: SchemaId) -> None:
        if (format_, id_) in self._catalog.schemas:
            return
        if failure := self._failures.get((format_, id_), self._outage):
            raise UnreadableError(failure)
        try:
            if self._catalog.load(format_, id_):
                return
            failure = f"the registry has no schema {id_}"
        except RegistryError as error:
            failure = str(error)
            self._outage = failure if error.cause in ("unavailable", "denied") else ""
        self._failures[format_, id_] = failure
        raise UnreadableError(failure)
