"""Finds the dead letters of forgotten units."""

import re
from collections.abc import Iterator
from contextlib import suppress

import msgspec

from stream_app.audit.forgotten import Forgotten
from stream_app.audit.logs import Entry
from stream_app.runtime.kafka.deployment import KafkaDeployment
from stream_app.runtime.kafka.resending import Letter

_STRING = re.compile(r'"(?:[^"\\]|\\.)*"')
_WORD = re.compile(r"""[^\s"',:;=&{}\[\]\\]+""")


class _Event(msgspec.Struct):
    unit: str | int


class ForgottenLetters:
    def __init__(self, deployment: KafkaDeployment) -> None:
        table, self._topics = deployment.table(), deployment.settings.topics
        # The receipts spare a read of the whole log.
        asked = [receipt.position for receipt in table.receipts() if receipt.command.startswith("forget ")]
        first, partition = min([*asked, table.checkpoint.position + 1]), (self._topics.tallies, 0)
        kept = deployment.admin.offset_ranges([partition])[partition]
        records = deployment.read(partition, range(max(first, kept.start), kept.stop))
        self._forgotten = Forgotten.read(Entry(record.offset, record.value or b"") for record in records)

    def __contains__(self, letter: Letter) -> bool:
        return bool(self._forgotten) and any(
            self._forgotten.has_id(text.encode(), letter.origin.timestamp) for text in self._ids_in(letter)
        )

    def _ids_in(self, letter: Letter) -> Iterator[str]:
        """Unless it is an event that names its unit, any of its strings and words may be one."""
        text = bytes(letter.event).decode()
        if letter.origin.topic in (self._topics.exposures, self._topics.outcomes):
            with suppress(msgspec.DecodeError):
                yield str(msgspec.json.decode(text, type=_Event).unit)
                return
        text = msgspec.json.decode(text) if text.startswith('"') else text
        yield from _WORD.findall(text)
        for string in _STRING.findall(text):
            with suppress(msgspec.DecodeError):
                yield msgspec.json.decode(string)
