"""An upgrader turns one version of one kind of record into the next version.

It works on plain lists and dicts, and uses none of today's types, so it never has to change.
"""

from typing import Any

from stream_app.engine.log.framing import Kind
from stream_app.engine.log.upgraders import from_1

_BY_VERSION = {1: from_1.UPGRADERS}


def upgraded(kind: Kind, versions: range, plain: Any) -> Any:
    for version in versions:
        plain = _BY_VERSION[version][kind](plain)
    return plain
