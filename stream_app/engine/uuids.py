"""Finds UUIDs among many ids, and lists the spellings of one."""

import numpy as np

from stream_app.engine.texts import Texts
from stream_app.model.uuids import LENGTHS, folded, is_uuid

__all__ = ["folded", "may_have_one", "may_need_folding", "spellings", "usual_spellings"]

_IS_LENGTH = np.isin(np.arange(max(LENGTHS) + 2), list(LENGTHS))


def may_have_one(units: Texts) -> bool:
    return len(units.joined) >= min(LENGTHS) and bool(_IS_LENGTH.take(units.lengths, mode="clip").any())


def may_need_folding(units: Texts) -> bool:
    joined = units.joined
    return may_have_one(units) and (joined != joined.lower() or b"{" in joined or b":" in joined)


def spellings(unit: bytes) -> list[bytes]:
    """The folded one, and then those under which an experiment that does not fold may have drawn it."""
    plain = folded(unit)
    return list(dict.fromkeys([plain, plain.upper(), unit])) if is_uuid(plain) else [unit]


def usual_spellings(unit: bytes) -> list[bytes]:
    """Those, and the ways in which programs wrap one. Letters of mixed case are too many to list."""
    own = spellings(unit)
    if not (is_uuid(own[0]) and b"-" in unit):
        return own
    wrapped = [form % bare for form in (b"{%s}", b"urn:uuid:%s") for bare in (own[0], own[0].upper())]
    return list(dict.fromkeys([*own, *wrapped, wrapped[-1].upper()]))
