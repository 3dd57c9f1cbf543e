"""Finds where the members of JSON objects lie, and checks the syntax on the way. It builds no value.

A parser that makes Python objects takes longer for that than all the rest of a worker's job.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from stream_app.engine.compiled import allow_in_compiled, compiled_unchecked, inlined_unchecked
from stream_app.engine.instructions import VECTOR_BYTES, are_equal, first_special, pointer_to
from stream_app.engine.texts import Bytes, Integers, bounds_of

MAX_DEPTH = 512
REGISTRY_HEADER_BYTES = 5
# Past any buffer. Nothing is found there, so a fault passes through every later step.
BROKEN = 1 << 60
# The last bit of a set of keys stands for all that follow too.
LAST_BIT = 62

_OBJECT, _ARRAY, _OBJECT_END, _ARRAY_END, _COMMA, _COLON, _QUOTE, _BACKSLASH = b'{[}],:"\\'
_SPACE, _TAB, _NEWLINE, _RETURN, _MINUS, _PLUS, _POINT, _ZERO, _NINE = b" \t\n\r-+.09"
_SMALL_E, _CAPITAL_E, _SMALL_U = b"eEu"
_NULL, _TRUE, _FALSE = (np.frombuffer(word, np.uint8) for word in (b"null", b"true", b"false"))
_IS_ESCAPE = np.array([byte in b'"\\/bfnrt' for byte in range(256)])
_IS_HEX = np.array([byte in b"0123456789abcdefABCDEF" for byte in range(256)])

Pointer = Any  # to bytes. Unlike an array it costs nothing to pass or to index


def after_framing(text: Pointer, at: int, stop: int) -> int:
    """No JSON starts with a zero byte, so one is a registry's header. A byte-order mark may follow."""
    if at < stop and text[at] == 0:
        at += REGISTRY_HEADER_BYTES
    has_mark = at + 2 < stop and text[at] == 0xEF and text[at + 1] == 0xBB and text[at + 2] == 0xBF
    return at + 3 if has_mark else at


allow_in_compiled(after_framing)


@compiled_unchecked
def find_members(
    buffer: bytes,
    objects: Integers,
    max_bytes: int,
    joined_keys: bytes,
    key_lengths: bytes,
    found: Integers,
    others: Integers,
    lists_all: bool,
    broken: NDArray[np.bool_],
    open_brackets: Bytes,
) -> tuple[int, int, bool]:
    """Puts each value's bounds into `found`, by key and row, and flags the rows that are no valid object.

    `others` gets the key's bounds, the value's and the row of each member whose key has an escape, or with
    `lists_all` of each that is not wanted. Those that do not fit are only counted.
    `open_brackets` is room for MAX_DEPTH. An array made here would be freed once only its pointer is in use.
    Returns the keys that it found, as bits; that count; and whether it flagged a row.
    """
    text, size, keys = pointer_to(buffer), len(buffer), pointer_to(joined_keys)
    key_bounds = bounds_of(joined_keys, key_lengths)
    stack, present, listed, any_is_broken = pointer_to(open_brackets), 0, 0, False
    for row in range(len(objects)):
        start, stop, listed_before = objects[row, 0], objects[row, 1], listed
        at = _after_spaces(text, after_framing(text, start, stop), stop)
        at = _after(_OBJECT, text, at, stop) if stop - start <= max_bytes else BROKEN
        has_more = _byte(text, at, stop) != _OBJECT_END
        while has_more:
            key_start = at
            key_stop, is_escaped = _after_string(text, at, stop, size)
            value_start = _after(_COLON, text, _after_spaces(text, key_stop, stop), stop)
            value_stop = _after_value(text, value_start, stop, size, stack)
            if value_stop > stop:
                at = BROKEN
                break
            number, length = -1, key_stop - key_start - 2
            for each in range(0 if is_escaped else len(key_bounds) - 1):
                own = key_bounds[each]
                if key_bounds[each + 1] - own == length and are_equal(keys, own, text, key_start + 1, length):
                    number = each
                    break
            if number >= 0:
                found[number, row, 0], found[number, row, 1] = value_start, value_stop
                present |= 1 << min(number, LAST_BIT)
            elif lists_all or is_escaped:
                if listed < others.shape[1]:
                    others[0, listed, 0], others[0, listed, 1] = key_start, key_stop
                    others[1, listed, 0], others[1, listed, 1] = value_start, value_stop
                    others[2, listed, 0] = row
                listed += 1
            at = _after_spaces(text, value_stop, stop)
            has_more = _byte(text, at, stop) == _COMMA
            if has_more:
                at = _after_spaces(text, at + 1, stop)
        broken[row] = _after(_OBJECT_END, text, at, stop) != stop
        if broken[row]:
            found[:, row], listed, any_is_broken = 0, listed_before, True
    return present, listed, any_is_broken


@inlined_unchecked
def _byte(text: Pointer, at: int, stop: int) -> int:
    return np.int64(text[at]) if at < stop else 0  # type: ignore[return-value]


@inlined_unchecked
def _after_spaces(text: Pointer, at: int, stop: int) -> int:
    while at < stop and text[at] <= _SPACE:
        if not (text[at] == _SPACE or text[at] == _NEWLINE or text[at] == _TAB or text[at] == _RETURN):
            break
        at += 1
    return at


@inlined_unchecked
def _after(mark: int, text: Pointer, at: int, stop: int) -> int:
    """And the spaces that follow it."""
    return _after_spaces(text, at + 1, stop) if _byte(text, at, stop) == mark else BROKEN


@inlined_unchecked
def _after_string(text: Pointer, at: int, stop: int, size: int) -> tuple[int, bool]:
    """And whether it has an escape."""
    if _byte(text, at, stop) != _QUOTE:
        return BROKEN, False
    at, is_escaped = at + 1, False
    while at < stop:
        if at + VECTOR_BYTES <= size:
            plain = first_special(text, at)
            at += plain
            if plain == VECTOR_BYTES:
                continue
        byte = _byte(text, at, stop)
        if byte == _QUOTE:
            return at + 1, is_escaped
        if byte == _BACKSLASH:
            at, is_escaped = _after_escape(text, at + 1, stop), True
        else:
            at = BROKEN if byte < _SPACE else at + 1
    return BROKEN, False


@compiled_unchecked
def _after_escape(text: Pointer, at: int, stop: int) -> int:
    if _byte(text, at, stop) != _SMALL_U:
        return at + 1 if _IS_ESCAPE[_byte(text, at, stop)] else BROKEN
    for digit in range(at + 1, at + 5):
        if not _IS_HEX[_byte(text, digit, stop)]:
            return BROKEN
    return at + 5


@inlined_unchecked
def _after_digits(text: Pointer, at: int, stop: int) -> int:
    """At least one."""
    start = at
    while _ZERO <= _byte(text, at, stop) <= _NINE:
        at += 1
    return at if at > start else BROKEN


@inlined_unchecked
def _after_scalar(text: Pointer, at: int, stop: int) -> int:
    first = _byte(text, at, stop)
    if first > _NINE:
        word = _NULL if first == _NULL[0] else _TRUE if first == _TRUE[0] else _FALSE
        is_whole = at + len(word) <= stop and are_equal(pointer_to(word), 0, text, at, len(word))
        return at + len(word) if is_whole else BROKEN
    at += first == _MINUS
    at = at + 1 if _byte(text, at, stop) == _ZERO else _after_digits(text, at, stop)
    if _byte(text, at, stop) == _POINT:
        at = _after_digits(text, at + 1, stop)
    if _byte(text, at, stop) == _SMALL_E or _byte(text, at, stop) == _CAPITAL_E:
        sign = _byte(text, at + 1, stop)
        at = _after_digits(text, at + (2 if sign in (_MINUS, _PLUS) else 1), stop)
    return at


@inlined_unchecked
def _after_value(text: Pointer, at: int, stop: int, size: int, stack: Pointer) -> int:
    """`stack` holds the bracket that will close each level."""
    depth = 0
    while at < stop:
        if depth and stack[depth - 1] == _OBJECT_END:
            at = _after(_COLON, text, _after_spaces(text, _after_string(text, at, stop, size)[0], stop), stop)
        first = _byte(text, at, stop)
        if first == _QUOTE:
            at = _after_string(text, at, stop, size)[0]
        elif first in (_OBJECT, _ARRAY):
            if depth == MAX_DEPTH:
                break
            stack[depth] = _OBJECT_END if first == _OBJECT else _ARRAY_END
            at = _after_spaces(text, at + 1, stop)
            if _byte(text, at, stop) != stack[depth]:
                depth += 1
                continue
            at += 1
        else:
            at = _after_scalar(text, at, stop)
        while depth:
            at = _after_spaces(text, at, stop)
            if _byte(text, at, stop) != stack[depth - 1]:
                break
            at, depth = at + 1, depth - 1
        if not depth:
            return at
        at = _after(_COMMA, text, at, stop)
    return BROKEN
