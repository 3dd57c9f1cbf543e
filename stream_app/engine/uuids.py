"""One UUID is one unit, however it is spelt. iOS prints it in capitals, and most databases do not."""

import re

import numpy as np

from stream_app.engine.texts import Texts

_DASHED = rb"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
_UUID = re.compile(rb"(%s|[0-9a-f]{32})|\{(%s)\}|urn:uuid:(%s)" % (_DASHED, _DASHED, _DASHED))
_LENGTHS = frozenset({32, 36, 38, 45})
_IS_LENGTH = np.isin(np.arange(max(_LENGTHS) + 2), list(_LENGTHS))


def folded(unit: bytes) -> bytes:
    """A UUID in small letters and with nothing around it. Any other id stays as it is."""
    found = len(unit) in _LENGTHS and _UUID.fullmatch(unit.lower())
    return found[found.lastindex or 0] if found else unit


def may_have_one(units: Texts) -> bool:
    return len(units.joined) >= min(_LENGTHS) and bool(_IS_LENGTH.take(units.lengths, mode="clip").any())


def may_need_folding(units: Texts) -> bool:
    joined = units.joined
    return may_have_one(units) and (joined != joined.lower() or b"{" in joined or b":" in joined)


def spellings(unit: bytes) -> list[bytes]:
    """The folded one, and then those under which an experiment that does not fold may have drawn it."""
    plain = folded(unit)
    return list(dict.fromkeys([plain, plain.upper(), unit])) if _is_uuid(plain) else [unit]


def usual_spellings(unit: bytes) -> list[bytes]:
    """Those, and the ways in which programs wrap one. Letters of mixed case are too many to list."""
    own = spellings(unit)
    if not (_is_uuid(own[0]) and b"-" in unit):
        return own
    wrapped = [form % bare for form in (b"{%s}", b"urn:uuid:%s") for bare in (own[0], own[0].upper())]
    return list(dict.fromkeys([*own, *wrapped, wrapped[-1].upper()]))


def _is_uuid(plain: bytes) -> bool:
    return len(plain) in _LENGTHS and bool(_UUID.fullmatch(plain))
