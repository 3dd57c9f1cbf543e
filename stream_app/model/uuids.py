"""One UUID is one unit, however it is spelt. iOS prints it in capitals, and most databases do not."""

import re

_DASHED = rb"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
_UUID = re.compile(rb"(%s|[0-9a-f]{32})|\{(%s)\}|urn:uuid:(%s)" % (_DASHED, _DASHED, _DASHED))
LENGTHS = frozenset({32, 36, 38, 45})


def folded(unit: bytes) -> bytes:
    """A UUID in small letters and with nothing around it. Any other id stays as it is."""
    found = len(unit) in LENGTHS and _UUID.fullmatch(unit.lower())
    return found[found.lastindex or 0] if found else unit


def is_uuid(plain: bytes) -> bool:
    return len(plain) in LENGTHS and bool(_UUID.fullmatch(plain))
