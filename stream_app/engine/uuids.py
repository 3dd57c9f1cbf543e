"""One UUID is one unit, however it is spelt. iOS prints it in capitals, and most databases do not."""

import re

_DASHED = rb"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
_UUID = re.compile(rb"(%s|[0-9a-f]{32})|\{(%s)\}|urn:uuid:(%s)" % (_DASHED, _DASHED, _DASHED))
_LENGTHS = frozenset({32, 36, 38, 45})


def folded(unit: bytes) -> bytes:
    """A UUID in small letters and with nothing around it. Any other id stays as it is."""
    found = len(unit) in _LENGTHS and _UUID.fullmatch(unit.lower())
    return found[found.lastindex or 0] if found else unit


def may_have_one(units: list[bytes]) -> bool:
    return not _LENGTHS.isdisjoint(map(len, units))


def all_folded(units: list[bytes]) -> list[bytes]:
    joined = b"".join(units)
    is_plain = joined == joined.lower() and b"{" not in joined and b"urn:" not in joined
    return list(map(folded, units)) if not is_plain and may_have_one(units) else units


def spellings(unit: bytes) -> list[bytes]:
    """The folded one, and then those under which an experiment that does not fold may have drawn it."""
    plain = folded(unit)
    is_uuid = len(plain) in _LENGTHS and _UUID.fullmatch(plain)
    return list(dict.fromkeys([plain, plain.upper(), unit])) if is_uuid else [unit]
