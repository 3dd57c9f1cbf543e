"""The JSON of values that JSON has no type for, alike in Avro and Protobuf."""

import math
from base64 import b64encode
from contextlib import suppress
from datetime import datetime, timedelta
from decimal import Decimal
from typing import Any

import msgspec
import numpy as np

from stream_app.engine.route.formats.shapes import Leaf

# Printing a longer number takes time by the square of its length.
MAX_DECIMAL_BYTES = 64
MAX_DECIMAL_SCALE = 200
EPOCH = datetime(1970, 1, 1)


def double(number: float) -> float | str:
    """Words, which a refusal can quote, for what JSON would turn into null."""
    if math.isfinite(number):
        return number
    return "NaN" if math.isnan(number) else "Infinity" if number > 0 else "-Infinity"


def single(number: float) -> float | str:
    """The 19.99 that was written, and not 19.989999771118164."""
    return double(float(str(np.float32(number))))


def binary(data: bytes) -> str:
    """Text stays text, since a schema may change a field from string to bytes and back."""
    with suppress(UnicodeDecodeError):
        if (text := data.decode()).isprintable():
            return text
    return b64encode(data).decode()


def decimal(unscaled: bytes, scale: int) -> Any:
    if len(unscaled) > MAX_DECIMAL_BYTES or abs(scale) > MAX_DECIMAL_SCALE:
        return "a decimal that is too long"
    return msgspec.Raw(format(Decimal(f"{int.from_bytes(unscaled, signed=True)}e{-scale}"), "f"))


def moment(microseconds: int, zone: str) -> str:
    """As text, so that its unit is never guessed from its size."""
    try:
        return (EPOCH + timedelta(microseconds=microseconds)).isoformat() + zone
    except OverflowError:
        return "a time outside the years 1 to 9999"


PLAIN, DOUBLE, SINGLE, BINARY = Leaf(lambda value: value), Leaf(double), Leaf(single), Leaf(binary)
