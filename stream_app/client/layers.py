"""Where a unit is in a layer, with no call to a worker."""

from xxhash import xxh3_64_intdigest, xxh3_128_intdigest

from stream_app.errors import ArmstreamError
from stream_app.model.encoding import Unit, plain_id
from stream_app.model.placeholders import is_placeholder
from stream_app.model.points import TICKETS, scrambled
from stream_app.model.uuids import folded


def layer_point(layer: str, unit: Unit) -> float:
    """From 0 to under 1. An experiment with the range [low, high] takes units with `low <= point < high`.

    >>> in_holdout = layer_point("checkout-page", "u42") >= 0.95
    """
    id_ = plain_id(unit)
    if type(id_) not in (str, int) or id_ == "" or is_placeholder(str(id_)):
        raise ArmstreamError(f'the unit is {unit!r}; give its id as text or an integer, such as "u42"')
    key = xxh3_128_intdigest(folded(str(id_).encode())) % 2**64
    salt = xxh3_64_intdigest(f"layer/{layer}".encode())
    return int(scrambled(key ^ salt)) % TICKETS / TICKETS
