"""Finds UUIDs among many ids, and lists the spellings of one."""

import numpy as np

from stream_app.engine.compiled import compiled, compiled_unchecked
from stream_app.engine.log.records import PackedTexts
from stream_app.model.uuids import LENGTHS, folded, is_uuid

__all__ = ["folded", "may_have_one", "may_need_folding", "spellings", "usual_spellings"]

_LENGTHS = tuple(sorted(LENGTHS))
_A, _Z, _BRACE, _COLON = b"AZ{:"


def may_have_one(units: PackedTexts) -> bool:
    return _has_length_of_one(units.packed_lengths)


def may_need_folding(units: PackedTexts) -> bool:
    return _is_unfolded(units.joined) and may_have_one(units)


@compiled
def _has_length_of_one(packed_lengths: bytes) -> bool:
    for length in np.frombuffer(packed_lengths, np.uint16):  # noqa: SIM110 - numba has no generators
        if length in _LENGTHS:
            return True
    return False


@compiled_unchecked
def _is_unfolded(joined: bytes) -> bool:
    text, found = np.frombuffer(joined, np.uint8), np.uint8(0)
    for at in range(len(text)):
        byte = text[at]
        found = np.uint8(found | (np.uint8(byte - _A) <= _Z - _A) | (byte == _BRACE) | (byte == _COLON))
    return bool(found)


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
